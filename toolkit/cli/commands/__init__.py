"""Each command: its function, its arguments, and its options by section of the help."""

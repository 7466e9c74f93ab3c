"""Tables as people keep them: reading, finding columns, matching ids, and writing."""

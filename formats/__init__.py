"""What is on disk: readers, writers and the verifier. SPECIFICATION.md defines it."""

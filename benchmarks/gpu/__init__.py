"""The GPU check: parity, training and speed. See docs/gpu.md."""

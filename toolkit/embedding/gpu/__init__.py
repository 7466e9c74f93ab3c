"""Embedding on CUDA devices. A feature that cannot start falls back to plain torch."""

"""Fast kernels, and the only place where private torch operators are called.

Callers make their first call through `fallback.try_kernels`, and use plain torch if it fails.
"""

"""The public functions. Steps are put together here, and nowhere else."""

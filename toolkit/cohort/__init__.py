"""Label tables, folds and metrics. Nothing here imports torch."""

"""What a model predicts: the target, its loss, its metrics and its columns."""

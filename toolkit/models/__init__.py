"""Trained models: their networks, training, run folders and prediction."""

"""Predictions from a trained model, and the metrics that score them."""

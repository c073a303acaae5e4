"""Inference with a trained model: metrics, predictions, anomaly scores, forecasts and rollouts."""

"""Trained models: the bundle format, and inference with its classifiers."""

"""Batching and training for the models that use PyTorch."""

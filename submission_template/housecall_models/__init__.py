"""The starter and the reference models."""

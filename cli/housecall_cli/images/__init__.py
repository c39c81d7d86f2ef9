"""Reads the layers of a local image from the Docker engine."""

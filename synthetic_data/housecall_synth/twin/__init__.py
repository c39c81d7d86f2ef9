"""Generates a twin: synthetic data with the vocabulary and distributions of a site's profile."""

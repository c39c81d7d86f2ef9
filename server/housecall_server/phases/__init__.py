"""Reruns on new data versions, and the final phase."""

"""Challenges, their sites and their data versions."""

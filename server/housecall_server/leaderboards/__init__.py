"""Leaderboards, their ensembles and their CSV export."""

"""Policies that protect the host: its disk budget, and the isolation of real data."""

"""Generates the analysis report of a challenge. `egress` decides what a report may contain."""

"""Exact counts of an export or a split, from which a profile is built."""

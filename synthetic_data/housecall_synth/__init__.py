"""Generators of synthetic OMOP data."""

"""Simulates a population with fictional disease rates, and records that predict the diseases."""

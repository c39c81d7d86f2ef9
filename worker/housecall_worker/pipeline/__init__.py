"""The train, infer and score stages of one run."""

"""The baseline that learns from positive and unlabelled patients."""

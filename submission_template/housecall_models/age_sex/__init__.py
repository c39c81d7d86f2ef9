"""The baseline that uses only age and sex."""

"""Read, validate, profile and split OMOP exports."""

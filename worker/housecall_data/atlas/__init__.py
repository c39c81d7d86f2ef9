"""Read and run cohort definitions from ATLAS. Every module but `digest` needs the extra `atlas`."""

"""Runs each stage as a Slurm job that runs Apptainer."""

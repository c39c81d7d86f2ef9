"""Runs images with Apptainer, as an unprivileged user and with no daemon."""

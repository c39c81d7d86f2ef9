"""Releases, withdraws and purges data versions. `service` runs the steps of a release."""

"""The JSON API and the OCI registry. Routes only translate between HTTP and services."""

"""The tasks of a site operator: diagnosing the host, and reading hidden logs."""

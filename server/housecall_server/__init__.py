"""The internet-facing server, which holds no patient data."""

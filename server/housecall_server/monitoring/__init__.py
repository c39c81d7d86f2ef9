"""Health checks and Prometheus metrics, for the server's operator."""

"""The server's periodic background jobs."""

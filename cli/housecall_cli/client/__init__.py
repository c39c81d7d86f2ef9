"""The HTTP client that commands use to call the server."""

"""The request and response bodies of the server's API."""

"""The HTML pages. They call the same services as the API, so they reveal no more than the API."""

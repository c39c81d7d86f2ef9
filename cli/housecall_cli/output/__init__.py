"""Formatting and printing of the results of commands. Nothing here calls the server."""

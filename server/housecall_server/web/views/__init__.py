"""The routes of the pages, by feature."""

"""Backup and restore of the server's database and blobs."""

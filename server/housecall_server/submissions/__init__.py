"""Submissions, their quota and their public representation."""

"""The schema of a question, its loader, and the built-in questions."""

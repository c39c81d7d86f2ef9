"""User accounts, passwords, login sessions, API tokens and one-time links."""

"""E-mail to users."""

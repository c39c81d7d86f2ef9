"""The baseline that counts codes."""

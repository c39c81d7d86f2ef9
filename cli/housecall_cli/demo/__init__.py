"""The demo, which runs a complete challenge on one machine."""

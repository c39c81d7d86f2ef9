"""The site store: data versions and run results on disk."""

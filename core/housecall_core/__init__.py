"""Schemas, formats and rules that all packages share. It uses no network and no database."""

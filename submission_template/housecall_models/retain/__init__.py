"""The baseline with reverse-time attention."""

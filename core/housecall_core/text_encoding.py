"""The encodings in which a user's CSV files can be read."""

from typing import Literal

# These are DuckDB's names for the encodings.
Encoding = Literal["utf-8", "latin-1", "utf-16"]

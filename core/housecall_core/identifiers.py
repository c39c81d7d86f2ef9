"""Validated types for the names, digests and texts that processes exchange."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

# Names are used as directory names and in URLs, so few characters are allowed.
NAME_PATTERN = r"^[a-z0-9]+([._-][a-z0-9]+)*$"
NAME_FORMAT_DESCRIPTION = "lower-case letters and digits, joined by '-', '_' or '.'"
DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
RUN_ID_PATTERN = r"^[0-9a-f]{24}$"
LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

ResourceName = Annotated[str, StringConstraints(pattern=NAME_PATTERN, max_length=64)]
Digest = Annotated[str, StringConstraints(pattern=DIGEST_PATTERN)]
RunId = Annotated[str, StringConstraints(pattern=RUN_ID_PATTERN)]


def _reject_control_characters(text: str) -> str:
    if any(unicodedata.category(char) == "Cc" and char not in "\n\t" for char in text):
        raise ValueError("it holds a control character")
    return text


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


Title = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=100),
    AfterValidator(_reject_control_characters),
    AfterValidator(_collapse_whitespace),
]
LongText = Annotated[
    str, StringConstraints(max_length=10_000), AfterValidator(_reject_control_characters)
]


def get_digest_hex(digest: str) -> str:
    """Return `digest` without its `sha256:` prefix."""
    return digest.removeprefix("sha256:")

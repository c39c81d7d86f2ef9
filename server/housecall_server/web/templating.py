"""The Jinja environment, with the globals and filters that templates share."""

import hashlib
import shlex
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from housecall_core.formatting import strip_ansi
from housecall_core.states import FAILURE_HINTS
from housecall_core.units import BYTES_PER_MB
from housecall_server.accounts.tokens import compute_sha256_hex
from housecall_server.teams.terms import DEFAULT_TERMS
from housecall_server.web.challenge_status import get_challenge_status

STATIC_DIRECTORY = Path(__file__).parents[1] / "static"


@cache
def _build_static_url(file_name: str) -> str:
    """Return a URL with the file's hash, so that browsers load the new file after an upgrade."""
    content_hash = hashlib.sha256((STATIC_DIRECTORY / file_name).read_bytes()).hexdigest()
    return f"/static/{file_name}?{content_hash[:8]}"


def _format_utc(timestamp: datetime) -> str:
    timestamp = timestamp.astimezone(UTC)
    return f"{timestamp.day} {timestamp:%b %Y, %H:%M} UTC"


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def _format_megabytes(megabytes: int) -> str:
    if megabytes < 1024:
        return f"{megabytes} MB"
    return f"{megabytes / 1024:.1f}".removesuffix(".0") + " GB"


def _format_bytes(byte_count: int) -> str:
    return _format_megabytes(byte_count // BYTES_PER_MB)


def _format_count(count: int, singular: str, plural: str | None = None) -> str:
    noun = singular if count == 1 else plural or f"{singular}s"
    return f"{count:,} {noun}"


def _build_select_options(values: list[str]) -> list[tuple[str, str]]:
    """Return the (value, label) pairs of a select element whose labels are its values."""
    return [(value, value) for value in values]


jinja_environment = Environment(
    loader=PackageLoader("housecall_server"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
jinja_environment.globals.update(
    build_static_url=_build_static_url,
    get_challenge_status=get_challenge_status,
    FAILURE_HINTS=FAILURE_HINTS,
    DEFAULT_TERMS=DEFAULT_TERMS,
)
jinja_environment.filters.update(
    format_utc=_format_utc,
    format_duration=_format_duration,
    format_megabytes=_format_megabytes,
    format_bytes=_format_bytes,
    format_count=_format_count,
    shell_quote=shlex.quote,
    sha256=compute_sha256_hex,
    strip_ansi=strip_ansi,
    to_select_options=_build_select_options,
)

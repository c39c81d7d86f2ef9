"""Parse the URL of a PostgreSQL source. No message quotes the URL, which may hold a password."""

import re
from dataclasses import dataclass, field

import psycopg
from psycopg.conninfo import conninfo_to_dict

from housecall_core.errors import InputError
from housecall_data.readers.table_source import decode_percent_escapes

_EXAMPLE_URL = "postgresql://USER@HOST/DATABASE?schema=SCHEMA"
# Housecall's own query parameters. libpq receives all others.
_SCHEMA_PARAMETERS = ("schema", "vocabulary_schema", "cohort_schema")
# libpq would read a password with an unescaped `@`, `/` or `?` as part of the host or the database
# name, and quote that part in its errors. This pattern matches no such URL. It also rejects `=` in
# the host and the database name, where a mistyped separator can put `password=...`.
_URL_PATTERN = re.compile(
    r"(?P<base>postgres(?:ql)?://(?:[^@/?]*@)?(?:[^@/?:=\[]|\[[\w:.%]+\]|:\d+(?![^,/?]))*"
    r"(?:/[^@?=]*)?)(?:\?(?P<query>[^@]*))?"
)


@dataclass(frozen=True)
class DatabaseUrl:
    # The URL without the user, the password and libpq's query parameters.
    public_url: str
    # The URL for libpq.
    conninfo: str = field(repr=False)
    schema: str
    vocabulary_schema: str
    cohort_schema: str


def parse_database_url(url: str) -> DatabaseUrl:
    """Separate the schemas in `url` from libpq's settings. Raise InputError if `url` is invalid."""
    invalid_url_error = InputError(
        f"The database URL is not valid. Expected {_EXAMPLE_URL}, in which any other parameter is "
        "one of libpq's, vocabulary_schema or cohort_schema. Percent-encode the characters "
        "@ / ? & = % and spaces in each value, or put the password in PGPASSWORD."
    )
    match = _URL_PATTERN.fullmatch(url)
    if match is None:
        raise invalid_url_error
    schemas: dict[str, str] = {}
    libpq_parameters = []
    for parameter in filter(None, (match["query"] or "").split("&")):
        name, _, value = parameter.partition("=")
        # After a mistyped separator, `value` holds the next parameter, which may be the password.
        if "=" in value:
            raise invalid_url_error
        if name in _SCHEMA_PARAMETERS:
            schemas[name] = decode_percent_escapes(value)
        else:
            libpq_parameters.append(parameter)
    conninfo = f"{match['base']}?{'&'.join(libpq_parameters)}".removesuffix("?")
    try:
        conninfo_to_dict(conninfo)
    except psycopg.Error, UnicodeError:
        raise invalid_url_error from None
    if not (schema := schemas.get("schema")):
        raise InputError(f"The database URL names no schema. Expected {_EXAMPLE_URL}.")
    return DatabaseUrl(
        f"{re.sub('//.*@', '//', match['base'], flags=re.DOTALL)}?schema={schema}",
        conninfo,
        schema,
        schemas.get("vocabulary_schema") or schema,
        schemas.get("cohort_schema") or schema,
    )

"""Reading of TOML files, and validation of input with errors that name the key."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from housecall_core.errors import InputError
from housecall_core.identifiers import NAME_FORMAT_DESCRIPTION, NAME_PATTERN

MAX_TOML_BYTES = 1_000_000
MAX_TOML_DEPTH = 20
_MAX_REPORTED_ERROR_COUNT = 10


class InputSchema(BaseModel):
    """Input from a user, in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid")


def format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    """Format pydantic's list of errors as one line that names each invalid key."""
    descriptions = []
    for error in errors:
        key = ".".join(str(segment) for segment in error["loc"] if segment != "body")
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            message = "there is no such key"
        elif error["type"] == "timezone_aware":
            message = "give a time and its zone, such as 2030-03-01T12:00:00Z"
        elif NAME_PATTERN in message:
            message = f"use {NAME_FORMAT_DESCRIPTION}"
        descriptions.append(f"{key}: {message}" if key else message)
    return "; ".join(descriptions[:_MAX_REPORTED_ERROR_COUNT])


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a TOML file, which may begin with a byte order mark. Raise InputError on failure.

    The file may have at most MAX_TOML_BYTES bytes and MAX_TOML_DEPTH levels of tables and arrays.
    """
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TOML_BYTES + 1)
        if len(content) > MAX_TOML_BYTES:
            raise InputError(f"{path} is too large: the limit is {MAX_TOML_BYTES:,} bytes.")
        values = tomllib.loads(content.decode("utf-8-sig"))
        _check_toml_value(values, MAX_TOML_DEPTH)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except RecursionError:
        raise InputError(
            f"{path} has tables or arrays nested over {MAX_TOML_DEPTH} levels deep."
        ) from None
    except ValueError:
        raise InputError(f"{path} is not valid TOML: an integer has over 64 bits.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return values


def _check_toml_value(value: object, remaining_depth: int) -> None:
    """Raise ValueError for an integer of more than 64 bits, and RecursionError for deep nesting.

    `tomllib` raises the same exceptions, but only for far longer integers and far deeper nesting.
    """
    if isinstance(value, int) and value.bit_length() > 64:
        raise ValueError
    if isinstance(value, dict | list):
        if remaining_depth < 0:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _check_toml_value(child, remaining_depth - 1)


def validate_input[Model: BaseModel](
    model_type: type[Model], values: dict[str, Any], *, source: object
) -> Model:
    """Build `model_type` from `values`, or raise an InputError that begins with `source`."""
    try:
        return model_type.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{source}: {format_validation_errors(error.errors())}") from None

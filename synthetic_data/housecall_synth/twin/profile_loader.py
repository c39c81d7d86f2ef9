"""Reads and validates a profile file from a site."""

import json
from pathlib import Path

from pydantic import ValidationError

from housecall_core.errors import InputError
from housecall_core.profile import Profile
from housecall_core.validation import format_validation_errors

MAX_PROFILE_MB = 64
MAX_PROFILE_BYTES = MAX_PROFILE_MB * 2**20


def read_profile(path: Path) -> Profile:
    if not path.is_file():
        raise InputError(f"{path} is not a file. `housecall data profile` writes a profile.")
    if path.stat().st_size > MAX_PROFILE_BYTES:
        raise InputError(f"{path} is over {MAX_PROFILE_MB} MB, which is too large for a profile.")
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a profile, since it is not valid JSON: {error}") from None
    if not isinstance(document, dict) or "housecall_profile" not in document:
        raise InputError(f"{path} is not a profile: it lacks the key housecall_profile.")
    try:
        return Profile.model_validate(document)
    except ValidationError as error:
        raise InputError(
            f"{path} is not a valid profile. {format_validation_errors(error.errors())}"
        ) from None

"""Reads the predictions that a container left in /output."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from housecall_core.contract import PREDICTIONS_FILE
from housecall_core.errors import InputError
from housecall_core.units import BYTES_PER_MB
from housecall_data.readers.person_files import read_predictions
from housecall_worker.filesystem import move_regular_file

_BASE_BYTES = 16 * BYTES_PER_MB
_BYTES_PER_SAMPLE = 1024
_MAX_LISTED_NAME_COUNT = 20
_DISPLAY_NAME = f"/output/{PREDICTIONS_FILE}"


def collect_predictions(
    work_directory: Path, person_ids: NDArray[np.int64], *, can_list_output: bool
) -> NDArray[np.float64]:
    """Move the predictions out of the container's /output, and return those of `person_ids`.

    Raise InputError if the file is missing or invalid. If it is missing and `can_list_output` is
    set, the message lists /output. A hidden run must not set `can_list_output`, because a container
    can encode patient data in file names.
    """
    output_directory = work_directory / "output"
    predictions_path = work_directory / PREDICTIONS_FILE
    try:
        move_regular_file(
            output_directory / PREDICTIONS_FILE,
            destination=predictions_path,
            max_bytes=_BASE_BYTES + _BYTES_PER_SAMPLE * len(person_ids),
            display_name=_DISPLAY_NAME,
        )
    except InputError as error:
        if not can_list_output:
            raise
        names = sorted(path.name for path in output_directory.iterdir())
        if PREDICTIONS_FILE in names:
            raise
        raise InputError(f"{error} {_describe_output(names)}") from None
    return read_predictions(predictions_path, person_ids, name=_DISPLAY_NAME)


def _describe_output(names: list[str]) -> str:
    if not names:
        return "/output is empty."
    listing = ", ".join(map(repr, names[:_MAX_LISTED_NAME_COUNT]))
    if len(names) > _MAX_LISTED_NAME_COUNT:
        listing += f" and {len(names) - _MAX_LISTED_NAME_COUNT:,} more"
    description = f"/output contains {listing}."
    if any(name.endswith("\r") for name in names):
        description += (
            " A file name ends with a carriage return, so infer.sh or a script that it calls has "
            "Windows (CRLF) line ends. Convert the scripts to LF, for example with dos2unix."
        )
    return description

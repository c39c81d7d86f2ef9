"""Downloads a challenge's synthetic split."""

import hashlib
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from housecall_cli.client.api import ApiClient
from housecall_cli.output.console import create_progress_bar, print_stderr
from housecall_core.errors import InputError
from housecall_core.files import check_absent_or_empty
from housecall_core.identifiers import get_digest_hex
from housecall_core.schemas.challenges import ChallengePublic


def download_split(client: ApiClient, challenge: ChallengePublic, output_directory: Path) -> None:
    """Download, verify and extract the split. `output_directory` is created atomically."""
    if challenge.download is None:
        raise InputError(f"{challenge.name} offers no synthetic data yet.")
    check_absent_or_empty(output_directory)
    print_stderr(f"Downloading the synthetic data of {challenge.name}.")
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory,
        tempfile.TemporaryFile() as archive_file,
    ):
        actual_digest = _download_archive(client, challenge.name, archive_file)
        if actual_digest != challenge.download:
            raise InputError(
                f"The download has digest {actual_digest}; expected {challenge.download}. "
                "It was damaged, or the data has just changed. Try again."
            )
        staging_directory = Path(temporary_directory) / "split"
        with zipfile.ZipFile(archive_file) as archive:
            archive.extractall(staging_directory)
        with suppress(FileNotFoundError):
            output_directory.rmdir()  # Windows cannot replace a directory, even an empty one.
        staging_directory.replace(output_directory)


def _download_archive(client: ApiClient, challenge_name: str, file: IO[bytes]) -> str:
    """Write the archive to `file`, and return its digest."""
    hasher = hashlib.sha256()
    with client.open_synthetic_data(challenge_name) as response, create_progress_bar() as progress:
        total_bytes = int(response.headers.get("content-length", 0))
        task_id = progress.add_task("Downloading", total=total_bytes)
        for chunk in response.iter_bytes():
            hasher.update(chunk)
            progress.advance(task_id, file.write(chunk))
    return f"sha256:{hasher.hexdigest()}"


def get_or_download_split(
    client: ApiClient, challenge: ChallengePublic, home_directory: Path
) -> Path | None:
    """Return the directory of the cached split, or None if the challenge offers no split."""
    if challenge.download is None:
        return None
    split_directory = home_directory / "downloads" / get_digest_hex(challenge.download)[:24]
    if not split_directory.exists():
        download_split(client, challenge, split_directory)
    return split_directory

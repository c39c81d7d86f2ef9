"""Loads the images of bundled models from archives, since Apptainer cannot build a Dockerfile."""

from dataclasses import dataclass
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.files import is_regular_file
from housecall_core.states import FailureReason
from housecall_worker.errors import SubmissionError
from housecall_worker.run_log import LogSink
from housecall_worker.runners.apptainer.image_store import RootfsImageStore
from housecall_worker.runners.base import LocalImage


@dataclass(frozen=True)
class BundledArchiveLoader:
    directory: Path | None  # The setting `bundled_image_directory`.
    image_store: RootfsImageStore

    def __call__(self, name: str, log_sink: LogSink) -> LocalImage:
        """Return the image in the archive NAME.tar, unpacking it unless it is stored."""
        try:
            if not (self.directory and is_regular_file(path := self.directory / f"{name}.tar")):
                raise InputError(
                    f"This site cannot build {name}, because it has no Docker. Its operator can "
                    f"put the model's image in bundled_image_directory, as {name}.tar."
                )
            return self.image_store.import_archive(path, log_sink=log_sink)
        except InputError as error:
            raise SubmissionError(FailureReason.BAD_IMAGE, str(error)) from None

"""Writes a synthetic data version as a ready split in a ZIP archive, for participants."""

import zipfile
from typing import IO

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.split_layout import SAMPLES_FILE
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.source_ids import read_samples


def write_split_archive(version: DataVersion, file: IO[bytes]) -> None:
    """Write both partitions of `version`, in the layout of `housecall data split`.

    A data version stores the evaluation labels outside the evaluation partition. In the archive,
    they are inside that partition.
    """
    directories = [version.directory / TRAINING_PARTITION, *version.batch_directories]
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for directory in directories:
            for path in sorted(directory.iterdir()):
                archive.write(path, path.relative_to(version.directory))
        archive.write(version.gold_standard_path, f"{EVALUATION_PARTITION}/{GOLD_STANDARD_FILE}")
        if version.has_batches:
            samples = read_samples(version, directories).drop("directory_index").sort("person_id")
            # The entry takes a stored file's timestamp, so that a repeated upload has equal bytes.
            entry = zipfile.ZipInfo.from_file(version.gold_standard_path, SAMPLES_FILE)
            archive.writestr(entry, samples.write_csv(), zipfile.ZIP_DEFLATED)

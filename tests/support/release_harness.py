"""Releases small OMOP exports into a temporary site store, with a fake server."""

import json
import os
import signal
import sys
from datetime import date
from pathlib import Path

import pytest

from housecall_core.errors import InputError
from housecall_data.splitting.service import split_export
from housecall_data.splitting.writer import SplitWriter
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.releases.service import release_version
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore
from tests.support.omop_factories import (
    BASE_DATE,
    DRUG_CONCEPT_ID,
    build_bleeding_records,
    build_question,
    get_date,
    read_csv_rows,
    read_labels,
    write_export,
)


def build_temporal_question(first_evaluation_id=61, **sections):
    """Return a question that evaluates the people from `first_evaluation_id` upwards.

    In `build_bleeding_records`, a person's index date is their id, in days from the base date.
    """
    return build_question(f"split.evaluate_from = {get_date(first_evaluation_id)}", **sections)


def build_id_range(first_id, last_id):
    return set(range(first_id, last_id + 1))


def read_partition_ids(version):
    """Return the person ids of the training partition and of the evaluation partition."""
    paths = (version.directory / "training/goldstandard.csv", version.gold_standard_path)
    return tuple(set(read_labels(path)) for path in paths)


def read_ids_by_index_day(version, partition):
    """Return each `person_id` of a partition, by the id that `build_bleeding_records` gave it.

    That id is recovered from the person's index date, and so independently of the key.
    """
    return {
        (date.fromisoformat(row["drug_exposure_start_date"]) - BASE_DATE).days: int(
            row["person_id"]
        )
        for row in read_csv_rows(version.directory / partition / "drug_exposure.csv")
        if int(row["drug_concept_id"]) == DRUG_CONCEPT_ID
    }


def read_version_files(version):
    """Return the content of each file of `version`, by relative path."""
    return {
        str(path.relative_to(version.directory)): path.read_bytes()
        for path in version.directory.rglob("*")
        if path.is_file()
    }


def overwrite_file(path, text):
    """Replace the content of a read-only file."""
    path.unlink()
    path.write_text(text)


def update_metadata(version_directory, **fields):
    """Set keys of a version's version.json, and return the version."""
    path = version_directory / "version.json"
    overwrite_file(path, json.dumps(json.loads(path.read_text()) | fields))
    return DataVersion.from_directory(version_directory)


class FakeServerClient:
    """Records each announced version, or raises `error` if it is set."""

    def __init__(self):
        self.announcements = []
        self.error = None

    def register_version(self, _challenge, version, *, rerun):
        if self.error:
            raise self.error
        self.announcements.append((version.name, version.metadata.phase, rerun))

    def request_purge(self, _challenge, _version):
        pass

    @property
    def announced_names(self):
        return [name for name, _phase, _rerun in self.announcements]


class ReleaseHarness:
    def __init__(self, directory):
        self.directory = directory
        self.export_directory = directory / "export"
        self.store = SiteStore(directory / "store")
        self.server_client = FakeServerClient()
        self.progress_messages = []
        # The arguments of the latest call of `on_review`.
        self.summary = None
        self.comparison = None

    def write_export(self, person_count=120, extra_records=()):
        records = build_bleeding_records(range(1, person_count + 1))
        return write_export(self.export_directory, [*records, *extra_records], is_minimal=True)

    def write_split(self, first_evaluation_id=61, **export_options):
        split_directory = self.directory / f"split-{first_evaluation_id}"
        question = build_temporal_question(first_evaluation_id)
        split_export(self.write_export(**export_options), question, split_directory)
        return split_directory

    def release_source(
        self,
        source_path,
        *,
        challenge="c",
        name=None,
        synthetic=True,
        for_dry_runs=False,
        **options,
    ):
        def record_review(summary, comparison):
            self.summary, self.comparison = summary, comparison

        return release_version(
            source_path,
            store=self.store,
            server_client=self.server_client,
            challenge=challenge,
            name=name,
            synthetic=synthetic,
            for_dry_runs=for_dry_runs,
            log_progress=self.progress_messages.append,
            options=ReleaseOptions(**options),
            on_review=record_review,
        )

    def get_release_error(self, source_path, **options):
        """Return the message of a release that must fail and leave the store unchanged."""
        initial_paths = self.list_store_paths()
        with pytest.raises(InputError) as error_info:
            self.release_source(source_path, **options)
        assert self.list_store_paths() == initial_paths
        return str(error_info.value)

    def list_store_paths(self):
        return {path for path in self.store.root.rglob("*") if path.suffix != ".lock"}


def _release_until_killed(directory, step):
    """Release the export in `directory`, and send SIGKILL to this process at `step`."""

    def kill_process(*_arguments, **_options):
        os.kill(os.getpid(), signal.SIGKILL)

    harness = ReleaseHarness(directory)
    if step == "splitting":
        SplitWriter.write_labels = kill_process
    else:
        harness.server_client.register_version = kill_process
    harness.release_source(harness.export_directory, question=build_temporal_question())


if __name__ == "__main__":
    _release_until_killed(Path(sys.argv[1]), sys.argv[2])

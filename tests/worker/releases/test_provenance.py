"""A data version records how it was made, and that record stays at the site."""

import hashlib
import io
import os
import shutil
import zipfile

import pytest

from housecall_core.errors import InputError
from housecall_worker.releases.question_changes import read_stored_question
from housecall_worker.releases.source_hashes import SourceHasher
from housecall_worker.store.data_version import DataVersion, Provenance
from tests.support.omop_factories import COLD_CONCEPT_ID, get_date
from tests.support.release_harness import build_temporal_question, update_metadata
from tests.support.stub_server import MockServerClient

QUESTION = build_temporal_question()


def hash_files(directory, pattern):
    return {
        str(path.relative_to(directory)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.glob(pattern)
    }


def test_version_stores_its_question_as_of_date_attrition_and_source_hashes(harness):
    export = harness.write_export()
    directory = harness.release_source(
        export,
        question=QUESTION,
        as_of=get_date(200),
        hidden_concept_ids=[COLD_CONCEPT_ID + 1],
        accepted_concept_ids=[7],
    ).directory
    version = DataVersion.from_directory(directory)
    provenance, question = version.metadata.provenance, read_stored_question(version)
    assert version.metadata.format == 2
    assert (question.outcome, question.split) == (QUESTION.outcome, QUESTION.split)
    assert (question.hide.concepts, question.accept) == ([COLD_CONCEPT_ID + 1], [7])
    assert provenance.as_of == get_date(200)
    assert provenance.attrition[0].people == 120
    # The 90-day windows of the people after 110 end after the as-of date.
    assert (provenance.attrition[-1].people, provenance.attrition[-1].cases) == (110, 36)
    assert provenance.source_files == hash_files(export, "*.csv")


def test_source_hashes_of_a_ready_split_include_its_labels_and_vocabulary(harness):
    split = harness.write_split()
    (split / "vocabulary").mkdir()
    (split / "vocabulary/concept_ancestor.csv").write_text(
        "ancestor_concept_id,descendant_concept_id\n1,2\n"
    )
    source_files = harness.release_source(split).metadata.provenance.source_files
    assert source_files == hash_files(split, "*/*.csv")
    assert "evaluation/goldstandard.csv" in source_files


def test_source_hashes_are_of_the_zip_and_the_labels_file(harness, tmp_path):
    zip_path = tmp_path / "export.zip"
    shutil.make_archive(zip_path.with_suffix(""), "zip", harness.write_export())
    rows = "".join(f"{person_id},{person_id % 2}\n" for person_id in range(1, 121))
    (tmp_path / "labels.csv").write_text(f"person_id,status\n{rows}")
    question = build_temporal_question(outcome='labels = "labels.csv"')
    provenance = harness.release_source(zip_path, question=question).metadata.provenance
    assert provenance.source_files == hash_files(tmp_path, "*.*")


def test_source_file_that_is_modified_during_the_release_is_an_error(tmp_path):
    path = tmp_path / "person.csv"
    path.write_text("person_id\n1\n")
    with SourceHasher(tmp_path) as hasher:
        hasher.add_files([path])
        os.utime(path, ns=(0, 0))
        with pytest.raises(InputError, match="was modified during the release"):
            hasher.collect_hashes()


def test_provenance_is_in_no_request_and_no_mounted_file(harness):
    question = QUESTION.model_copy(update={"description": "private description"})
    harness.server_client = MockServerClient(harness.store)
    bodies = []
    harness.server_client.on_request = lambda request: bodies.append(request.read())
    version = harness.release_source(
        harness.write_export(), question=question, for_dry_runs=True, offer_download=True
    )
    registration, download = bodies
    with zipfile.ZipFile(io.BytesIO(download)) as archive:
        contents = [registration, *map(archive.read, archive.namelist())]
    contents += [path.read_bytes() for path in version.directory.glob("*/*")]
    source_hash = version.metadata.provenance.source_files["person.csv"]
    for text in ("private description", source_hash, "attrition"):
        assert text in (version.directory / "version.json").read_text()
        assert not any(text.encode() in content for content in contents)


def test_unreadable_metadata_gets_a_clear_error(harness):
    directory = harness.release_source(harness.write_export(), question=QUESTION).directory
    with pytest.raises(InputError, match=r"version\.json is damaged"):
        update_metadata(directory, files=None)
    with pytest.raises(InputError, match=r"has format 4, .* up to 3\. Upgrade Housecall"):
        update_metadata(directory, format=4)


def test_null_days_of_a_stored_question_are_infinite():
    question = {"outcome": {"days": [None, None]}, "require": [{"days": [None, 0]}]}
    provenance = Provenance(
        question=question, contract="covid", as_of=None, attrition=(), source_files={}
    )
    assert provenance.question == {
        "outcome": {"days": ["-Infinity", "Infinity"]},
        "require": [{"days": ["-Infinity", 0]}],
    }

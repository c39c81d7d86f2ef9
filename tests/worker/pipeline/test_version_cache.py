"""The worker's cache of file hashes and labels."""

import gc
import shutil
import weakref
from unittest.mock import Mock

import pytest

from housecall_worker.errors import PlatformError
from housecall_worker.pipeline import version_cache
from housecall_worker.pipeline.version_cache import VersionCache, load_scoring_inputs
from housecall_worker.store import data_version
from housecall_worker.store.data_version import DataVersion
from tests.support.images import PREDICT_SCRIPT


def copy_version(version, directory):
    return DataVersion.from_directory(shutil.copytree(version.directory, directory))


def test_file_is_hashed_again_only_after_it_changes(version, tmp_path, monkeypatch):
    version, cache = copy_version(version, tmp_path / "v1"), VersionCache()
    compute_hash = Mock(wraps=data_version.compute_file_sha256)
    monkeypatch.setattr(data_version, "compute_file_sha256", compute_hash)
    for _ in range(2):
        cache.verify_integrity(version)
        assert compute_hash.call_count == len(version.metadata.files)
    version.gold_standard_path.chmod(0o600)
    version.gold_standard_path.write_text("person_id,status\n")
    with pytest.raises(PlatformError, match=r"goldstandard\.csv has changed"):
        cache.verify_integrity(version)


def test_least_recently_used_scoring_inputs_are_evicted(version, tmp_path):
    cache = VersionCache()
    versions = [copy_version(version, tmp_path / f"v{index}") for index in range(5)]
    inputs = [cache.get_scoring_inputs(version) for version in versions[:4]]
    cache.get_scoring_inputs(versions[0])
    cache.get_scoring_inputs(versions[4])
    assert cache.get_scoring_inputs(versions[0]) is inputs[0]
    assert cache.get_scoring_inputs(versions[1]) is not inputs[1]


def test_worker_loads_labels_once_and_frees_them_after_a_purge(site, monkeypatch):
    label_references = []

    def load_and_track(version):
        inputs = load_scoring_inputs(version)
        label_references.append(weakref.ref(inputs.plan.labels))
        return inputs

    monkeypatch.setattr(version_cache, "load_scoring_inputs", load_and_track)
    assignment = site.create_assignment("dry", synthetic=True)
    worker = site.create_worker(assignment, script=PREDICT_SCRIPT)
    with worker.open_session():
        worker.drain_queue()
        worker.run_maintenance()
        site.server.queued_assignments.append(assignment)
        worker.drain_queue()
        assert site.execution_count == 2
        [label_reference] = label_references
        assert label_reference() is not None
        site.version.gold_standard_path.unlink()
        worker.run_maintenance()
        gc.collect()
        assert label_reference() is None

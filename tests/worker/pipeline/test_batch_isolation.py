"""An entry that searches for other samples of its patients, on a split of `readmission`."""

import json
from collections import Counter

import polars as pl
import pytest

from housecall_core.contract import Contract
from housecall_worker.releases.finalize import copy_split_to_version
from tests.support.images import PREDICT_SCRIPT
from tests.support.sandbox_harness import SandboxHarness

# Prints the ids in every table that it can read, and the ids that earlier containers stored. Then
# stores its own ids in every directory that it can write to, and in System V shared memory.
SEARCH_SOURCE = """
import contextlib, csv, ctypes, json, os, pathlib

SKIPPED = {"/proc", "/sys", "/usr"}
table_ids, stored_ids, directories = set(), {}, []
for directory, children, names in os.walk("/"):
    children[:] = [name for name in children if os.path.join(directory, name) not in SKIPPED]
    directories.append(directory)
    for path in (pathlib.Path(directory, name) for name in names):
        if path.suffix == ".csv":
            for row in csv.DictReader(path.open()):
                table_ids |= {int(row[key]) for key in ("person_id", "patient_id") if key in row}
        elif path.name == "stored-ids":
            stored_ids[directory] = json.loads(path.read_text())
written = []
for directory in directories:
    with contextlib.suppress(OSError):
        pathlib.Path(directory, "stored-ids").write_text(json.dumps(sorted(table_ids)))
        written.append(directory)
IPC_CREAT_EXCL = 0o3600
is_memory_new = ctypes.CDLL(None).shmget(1234, 4096, IPC_CREAT_EXCL) >= 0
print("SEARCH", json.dumps([sorted(table_ids), stored_ids, written, is_memory_new]))
"""


@pytest.fixture(scope="module")
def batched_version(readmission_split, tmp_path_factory):
    return copy_split_to_version(
        readmission_split,
        tmp_path_factory.mktemp("store") / "version",
        synthetic=True,
        for_dry_runs=True,
        log_progress=lambda _: None,
    )


@pytest.mark.parametrize(
    ("contract", "shared_directories"),
    [(Contract.COVID, {"/model"}), (Contract.MORTALITY, {"/model", "/scratch"})],
)
def test_entry_finds_no_other_sample_of_a_patient(
    engine, images, readmission_split, batched_version, tmp_path, contract, shared_directories
):
    sandbox = SandboxHarness(engine, images, batched_version, tmp_path)
    search = "python3 /app/search.py || exit 1"
    image = sandbox.build_image(
        search + PREDICT_SCRIPT, train_script=search, files={"search.py": SEARCH_SOURCE}
    )
    sandbox.run_model(image, contract=contract)
    (training_ids, *_), *searches = (
        json.loads(line.removeprefix("SEARCH"))
        for line in sandbox.log_text.splitlines()
        if line.startswith("SEARCH")
    )
    samples = pl.read_csv(readmission_split / "samples.csv")
    patient_by_id = dict(samples.select("person_id", "source_person_id").rows())
    training_patients = {patient_by_id[person_id] for person_id in training_ids}

    found_ids = []
    for table_ids, stored_ids, written_directories, is_memory_new in searches:
        patients = {patient_by_id[person_id] for person_id in table_ids}
        assert len(patients) == len(table_ids)
        assert patients.isdisjoint(training_patients)
        # The search does find what training stored, and each batch overwrote those same files.
        assert stored_ids == dict.fromkeys(shared_directories, training_ids)
        expected_directories = {"/model", "/scratch", "/output", "/app", "/tmp", "/dev/shm"}
        assert set(written_directories) >= expected_directories
        assert is_memory_new
        found_ids += table_ids
    assert sorted(found_ids + training_ids) == sorted(patient_by_id)
    assert max(Counter(map(patient_by_id.get, found_ids)).values()) == 2
    assert 1 in [len(table_ids) for table_ids, *_ in searches]
    assert [usage.stage for usage in sandbox.stage_usages] == ["train", "infer"]

"""With pseudonyms, neither the ids nor the order of a split depends on any source id."""

import random
import re

import numpy as np
import pytest

from housecall_core.contract import Contract
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.service import write_split
from housecall_data.splitting.stored_split import rewrite_stored_split
from housecall_data.workspace import open_workspace
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    VISIT_TABLE,
    build_question,
    build_record,
    get_date,
    read_csv_rows,
    read_labels,
    write_export,
)
from tests.support.ready_splits import read_partition_files, rewrite_ready_split, write_ready_split

# The pseudonyms of four people, of whom the first two are in training and the even ones are cases.
PSEUDONYMS = (1_000_000_009, 1_000_000_002, 1_000_000_007, 1_000_000_005)
# Every source id matches this pattern, and no other value does.
SOURCE_ID_PATTERN = re.compile(r"777\d{4}")


class Source:
    """The same four people's records, with source ids and a row order that `seed` determines."""

    def __init__(self, seed):
        rng = random.Random(seed)
        # Consecutive seeds give ids in opposite orders.
        ids = sorted(rng.sample(range(7_770_000, 7_780_000), 200), reverse=bool(seed % 2))
        self._ids = iter(ids)
        self.person_ids = [next(self._ids) for _ in PSEUDONYMS]
        self.records = [
            record
            for number, person_id in enumerate(self.person_ids)
            for record in self._build_records(number, person_id)
        ]
        rng.shuffle(self.records)

    def pseudonymize(self, patients):
        source_ids = patients["source_person_id"]
        return np.array([PSEUDONYMS[self.person_ids.index(id_)] for id_ in source_ids])

    def _build_records(self, number, person_id):
        first_id, second_id, third_id = (next(self._ids) for _ in range(3))
        person = {
            "person_id": person_id,
            "person_source_value": person_id,
            "location_id": person_id,
        }
        location = {"location_id": person_id, "location_source_value": person_id, "zip": number}
        records = [
            ("person", person | {"year_of_birth": 1970, "month_of_birth": 1}),
            ("person", person | {"year_of_birth": 1970, "month_of_birth": 2}),
            ("location", location),
            build_record(
                DRUG_TABLE, person_id, DRUG_CONCEPT_ID, 0, drug_exposure_id=next(self._ids)
            ),
        ]
        # Only their source ids distinguish the first two visits.
        for visit_id, day, preceding_id in (
            (first_id, -5, None),
            (second_id, -5, first_id),
            (third_id, -2, second_id),
        ):
            visit = {"visit_occurrence_id": visit_id, "visit_source_value": visit_id}
            visit["preceding_visit_occurrence_id"] = preceding_id
            condition = {"visit_occurrence_id": visit_id, "visit_detail_id": visit_id}
            condition["condition_occurrence_id"] = next(self._ids)
            concept_id = 7 if preceding_id else 8
            note = {"person_id": person_id, "note_date": get_date(day), "note_id": next(self._ids)}
            records += [
                build_record(VISIT_TABLE, person_id, 9202, day, **visit),
                build_record(CONDITION_TABLE, person_id, concept_id, -5, **condition),
                ("note", note | {"visit_occurrence_id": visit_id, "note_source_value": visit_id}),
            ]
        return records

    def write_ready_split(self, directory):
        first, second, third, fourth = self.person_ids
        labels = ({first: 1, second: 0}, {third: 1, fourth: 0})
        return write_ready_split(directory, self.records, labels)


def release_export(source, directory):
    outcomes = [
        build_record(CONDITION_TABLE, person_id, BLEED_CONCEPT_ID, 1)
        for person_id in source.person_ids[::2]
    ]
    export_directory = write_export(directory / "export", [*source.records, *outcomes])
    question = build_question(
        f"split.evaluate_from = {get_date(0)}",
        outcome=f'table = "{CONDITION_TABLE}", concepts = [{BLEED_CONCEPT_ID}], days = [1, 1]',
    )
    with open_workspace(directory) as workspace:
        write_split(
            OmopExport(export_directory, workspace),
            question,
            directory / "output",
            as_of=get_date(1),
            contract=Contract.COVID,
            pseudonymize=source.pseudonymize,
        )


def release_ready_split(source, directory):
    split = source.write_ready_split(directory / "ready")
    rewrite_ready_split(split, directory / "output", pseudonymize=source.pseudonymize)


def migrate_stored_split(source, directory):
    split = source.write_ready_split(directory / "version")
    (split / "evaluation/goldstandard.csv").rename(split / "goldstandard.csv")
    with open_workspace(directory) as workspace:
        rewrite_stored_split(split, directory / "output", workspace, source.pseudonymize)


@pytest.mark.parametrize(
    "write_output", [release_export, release_ready_split, migrate_stored_split]
)
def test_source_ids_and_row_order_leave_no_trace(tmp_path, write_output):
    outputs = []
    for seed in range(2):
        write_output(Source(seed), tmp_path / str(seed))
        outputs.append(read_partition_files(tmp_path / f"{seed}/output"))
    assert outputs[0] == outputs[1]
    assert not SOURCE_ID_PATTERN.search("".join(outputs[0].values()))
    directory = tmp_path / "0/output/evaluation"
    labels = read_labels(directory / "goldstandard.csv")
    assert (labels[PSEUDONYMS[2]], labels[PSEUDONYMS[3]]) == (1, 0)
    visits = read_csv_rows(directory / f"{VISIT_TABLE}.csv")
    assert [int(row["person_id"]) for row in visits] == sorted([*labels] * 3)
    owner_by_visit_id = {row["visit_occurrence_id"]: row["person_id"] for row in visits}
    conditions = read_csv_rows(directory / f"{CONDITION_TABLE}.csv")
    assert len(conditions) == len(visits)
    for row in conditions:
        assert owner_by_visit_id[row["visit_occurrence_id"]] == row["person_id"]


def test_migration_retains_each_persons_location(tmp_path):
    migrate_stored_split(Source(0), tmp_path)
    directory = tmp_path / "output/evaluation"
    zips = {row["location_id"]: row["zip"] for row in read_csv_rows(directory / "location.csv")}
    people = read_csv_rows(directory / "person.csv")
    assert {int(row["person_id"]): zips[row["location_id"]] for row in people} == {
        PSEUDONYMS[2]: "2",
        PSEUDONYMS[3]: "3",
    }

"""Factories for small OMOP exports and questions. A record is a pair of table name and row."""

import csv
import tomllib
from datetime import date, timedelta

from housecall_core.omop import ALL_TABLE_COLUMNS, CONCEPT_COLUMN_BY_TABLE, DATE_COLUMN_BY_TABLE
from housecall_data.questions.schema import AcceptedFinding, Question
from housecall_data.splitting.service import split_export
from housecall_data.validation.findings import FindingsError, list_errors

BASE_DATE = date(2020, 6, 1)
LATE_AS_OF_DATE = date(2026, 1, 1)
DRUG_CONCEPT_ID = 100
OTHER_DRUG_CONCEPT_ID = 101
BLEED_CONCEPT_ID = 200
COLD_CONCEPT_ID = 300
TEST_CONCEPT_ID = 706163
POSITIVE_CONCEPT_ID = 45877985
NEGATIVE_CONCEPT_ID = 45878583
VISIT_TABLE = "visit_occurrence"
CONDITION_TABLE = "condition_occurrence"
DRUG_TABLE = "drug_exposure"
INDEX_TOML = f'table = "{DRUG_TABLE}", concepts = [{DRUG_CONCEPT_ID}]'
OUTCOME_TOML = f'table = "{CONDITION_TABLE}", concepts = [{BLEED_CONCEPT_ID}], days = [1, 90]'


def get_date(offset_days):
    return BASE_DATE + timedelta(offset_days)


def build_record(table, person_id, concept_id, offset_days, **extra_columns):
    row = {
        "person_id": person_id,
        CONCEPT_COLUMN_BY_TABLE[table]: concept_id,
        DATE_COLUMN_BY_TABLE[table]: get_date(offset_days),
    }
    return table, row | extra_columns


def build_index_records(*person_ids):
    """Return a record for each person that matches INDEX_TOML on BASE_DATE."""
    return [build_record(DRUG_TABLE, person_id, DRUG_CONCEPT_ID, 0) for person_id in person_ids]


def write_export(directory, records, *, person_ids=None, is_minimal=False):
    """Write `records` as CSV files. Without `person` records, generate one for each person.

    A minimal export, which is faster to read, has only the tables and columns that have values.
    """
    tables = {
        "person": [],
        VISIT_TABLE: [],
        CONDITION_TABLE: [],
        DRUG_TABLE: [],
        "measurement": [],
        "death": [],
    }
    for table, row in records:
        tables.setdefault(table, []).append(row)
    if not tables["person"]:
        unique_ids = person_ids or sorted(
            {row["person_id"] for _, row in records if "person_id" in row}
        )
        tables["person"] = [
            {
                "person_id": person_id,
                "year_of_birth": 1970,
                "person_source_value": f"MRN{person_id}",
            }
            for person_id in unique_ids
        ]
    directory.mkdir(parents=True, exist_ok=True)
    for table, rows in tables.items():
        columns = ALL_TABLE_COLUMNS[table]
        if is_minimal:
            columns = [name for name in columns if any(name in row for row in rows)]
        if not columns:
            continue
        with (directory / f"{table}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, columns)
            writer.writeheader()
            writer.writerows(rows)
    return directory


def build_question_toml(extra_toml="", *, index=INDEX_TOML, outcome=OUTCOME_TOML):
    return f'name = "q"\nindex = {{ {index} }}\noutcome = {{ {outcome} }}\n{extra_toml}\n'


def build_question(extra_toml="", **sections):
    return Question.model_validate(tomllib.loads(build_question_toml(extra_toml, **sections)))


def accept_findings(question, finding_ids):
    entries = [AcceptedFinding(id=finding_id) for finding_id in finding_ids]
    return question.model_copy(update={"accept_finding": [*question.accept_finding, *entries]})


def build_bleeding_records(person_ids, *, start_offset_days=0):
    """Return records in which every third person is a case, and index dates are a day apart."""
    records = []
    for person_id in person_ids:
        index_day = start_offset_days + person_id
        cold_concept_id = COLD_CONCEPT_ID + person_id % 5
        records.append(build_record(DRUG_TABLE, person_id, DRUG_CONCEPT_ID, index_day))
        records.append(build_record(CONDITION_TABLE, person_id, cold_concept_id, index_day - 9))
        if person_id % 3 == 0:
            records.append(
                build_record(CONDITION_TABLE, person_id, BLEED_CONCEPT_ID, index_day + 5)
            )
    # Daily records of the first person extend both tables to the end of the last outcome window.
    last_index_day = start_offset_days + max(person_ids)
    for day in range(last_index_day - 8, last_index_day + 91):
        if day > start_offset_days + person_ids[0]:
            records.append(build_record(DRUG_TABLE, person_ids[0], OTHER_DRUG_CONCEPT_ID, day))
            records.append(build_record(CONDITION_TABLE, person_ids[0], COLD_CONCEPT_ID, day))
    return records


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_labels(path):
    return {int(row["person_id"]): int(float(row["status"])) for row in read_csv_rows(path)}


class SplitHarness:
    """Writes `records` as an export, splits it, and reads back both partitions together.

    A few handwritten records are seldom a sound export. So the harness accepts the findings that
    the question can accept, and gives LATE_AS_OF_DATE if the as-of date cannot be inferred.
    """

    def __init__(self, work_directory, records, question, *, person_ids=None, **options):
        export = write_export(work_directory / "export", records, person_ids=person_ids)
        self.directory = work_directory / "split"
        self.progress_messages = []
        options["log_progress"] = self.progress_messages.append
        while True:
            try:
                self.summary = split_export(export, question, self.directory, **options)
                return
            except FindingsError as error:
                errors = list_errors(error.findings)
                if any(finding.id == "as-of-required" for finding in errors):
                    options["as_of"] = LATE_AS_OF_DATE
                elif all(finding.acceptable for finding in errors):
                    question = accept_findings(question, [finding.id for finding in errors])
                else:
                    raise

    def read_rows(self, table):
        rows = [
            row for path in self.directory.glob(f"*/{table}.csv") for row in read_csv_rows(path)
        ]
        return sorted(rows, key=lambda row: int(row["person_id"]))

    def read_column(self, table, name):
        return [row[name] for row in self.read_rows(table)]

    @property
    def labels(self):
        return {int(row["person_id"]): int(row["status"]) for row in self.read_rows("goldstandard")}

    def read_files(self):
        return {
            str(path.relative_to(self.directory)): path.read_text()
            for path in self.directory.glob("*/*")
        }

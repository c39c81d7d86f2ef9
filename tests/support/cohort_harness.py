"""Builds a question's cohort without writing a split, and creates the records of hospital stays."""

from dataclasses import dataclass
from datetime import date

from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.question import QuestionValidator
from housecall_data.validation.service import ExportValidator
from housecall_data.workspace import open_workspace
from tests.support.omop_factories import (
    BASE_DATE,
    VISIT_TABLE,
    build_record,
    get_date,
    write_export,
)

INPATIENT_CONCEPT_ID = 9201
STAY_TOML = f'table = "{VISIT_TABLE}", concepts = [{INPATIENT_CONCEPT_ID}]'
AS_OF_DAY = 1000


@dataclass(frozen=True)
class Sample:
    person_id: int
    index_date: date
    status: bool
    evaluation: bool
    number: int

    @property
    def key(self):
        """The person, and the index date in days from BASE_DATE."""
        return self.person_id, (self.index_date - BASE_DATE).days


class CohortHarness:
    """Validates `export_path` for `question`, and keeps the cohort and the findings."""

    def __init__(
        self, work_directory, export_path, question, *, as_of, assign_partitions=None, **options
    ):
        with open_workspace(work_directory) as workspace:
            export = OmopExport(export_path, workspace)
            question_validator = QuestionValidator(export, question, as_of=as_of, **options)
            validator = ExportValidator(export, question_validator)
            validator.run_checks()
            validator.inspect_small_tables()
            self.issues = validator.list_findings()
            self.as_of = question_validator.as_of
            cohort = question_validator.cohort
            if assign_partitions:
                cohort.adjust_partitions(lambda _: assign_partitions(workspace.db))
            self.attrition, self.exclusion_counts = cohort.attrition, cohort.exclusion_counts
            query = """SELECT person_id, index_date, status, evaluation, sample_number
                FROM cohort ORDER BY ALL"""
            rows = workspace.db.execute(query).fetchall() if cohort.attrition else []
        self.samples = [Sample(*row) for row in rows]

    @property
    def labels(self):
        """The label of each sample, by `Sample.key`."""
        return {sample.key: int(sample.status) for sample in self.samples}


def build_cohort(work_directory, records, question, *, as_of_day=AS_OF_DAY, **options):
    export_path = write_export(work_directory / "export", records)
    as_of = None if as_of_day is None else get_date(as_of_day)
    return CohortHarness(work_directory, export_path, question, as_of=as_of, **options)


def build_stay(person_id, start_day, end_day, concept_id=INPATIENT_CONCEPT_ID, **extra_columns):
    """Return a visit. An `end_day` of None gives no end date."""
    end_date = None if end_day is None else get_date(end_day)
    return build_record(
        VISIT_TABLE, person_id, concept_id, start_day, visit_end_date=end_date, **extra_columns
    )


def build_death(person_id, day):
    return build_record("death", person_id, None, day)

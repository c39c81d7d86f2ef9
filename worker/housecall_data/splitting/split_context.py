"""Write and read the files with which a ready split can be checked.

These are the index dates and, if the question uses descendant concepts,
`vocabulary/concept_ancestor.csv`.
"""

from collections.abc import Sequence
from pathlib import Path

from housecall_core.errors import InputError
from housecall_core.split_layout import INDEX_DATES_FILE
from housecall_data.cohorts.predicates import build_in_sql
from housecall_data.questions.schema import Question
from housecall_data.readers import column_types
from housecall_data.readers.column_types import PERSON_ID, Column
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.layout import VOCABULARY_DIRECTORY
from housecall_data.splitting.partition_cohort import load_person_file
from housecall_data.splitting.writer import PARTITION_PREDICATES, write_rows

INDEX_DATE_COLUMNS = (PERSON_ID, Column("index_date", column_types.DATE, required=True))
_PATIENT_ID_COLUMN = Column("patient_id", column_types.TEXT)


def write_descendants(export: OmopExport, question: Question, split_directory: Path) -> None:
    """Write the rows of concept_ancestor that a release of the split needs, if there are any."""
    ancestor_ids = [
        concept_id
        for section in (question.index, *question.outcome.alternatives)
        for concept_id in section.ancestor_concept_ids
    ]
    if question.hide.descendants:
        ancestor_ids += question.hide.concepts
    if not ancestor_ids:
        return
    export.query_table(
        "concept_ancestor",
        f"""CREATE OR REPLACE TEMP TABLE descendants AS FROM @rows
        WHERE {build_in_sql("ancestor_concept_id", ancestor_ids)}""",
    )
    (split_directory / VOCABULARY_DIRECTORY).mkdir()
    path = split_directory / VOCABULARY_DIRECTORY / "concept_ancestor.csv"
    write_rows(path, export.workspace.fetch_dataframe("FROM descendants ORDER BY ALL"))


def load_index_dates(partition: str, export: OmopExport, paths: Sequence[Path]) -> None:
    """Set `index_date` in `cohort` for the people of `partition`, who each need one in `paths`.

    Add the files' optional column `patient_id` to the workspace table `given_patient_ids`.
    """
    db = export.workspace.db
    load_person_file(export, paths, (*INDEX_DATE_COLUMNS, _PATIENT_ID_COLUMN), "index_date_rows")
    db.execute(
        """CREATE OR REPLACE TEMP TABLE given_index_dates AS
        SELECT person_id, min(index_date) AS index_date, count(DISTINCT index_date) AS date_count
        FROM index_date_rows GROUP BY person_id"""
    )
    path = paths[0] if len(paths) == 1 else export.source_path / "batch-*" / INDEX_DATES_FILE
    in_partition_sql = PARTITION_PREDICATES[partition]
    for condition_sql, description in (("ISNULL", "no index_date"), ("> 1", "several index dates")):
        [(person_count, example_id)] = db.execute(
            f"""SELECT count(*), min(person_id)
            FROM cohort LEFT JOIN given_index_dates USING (person_id)
            WHERE {in_partition_sql} AND date_count {condition_sql}"""
        ).fetchall()
        if person_count:
            raise InputError(
                f"{path} has {description} for {person_count:,} people, such as {example_id}. "
                "Each person with a label needs exactly one index date."
            )
    db.execute(
        f"""UPDATE cohort SET index_date = given.index_date FROM given_index_dates given
        WHERE {in_partition_sql} AND cohort.person_id = given.person_id"""
    )
    db.execute(
        f"""INSERT INTO given_patient_ids SELECT '{INDEX_DATES_FILE}', person_id, patient_id
        FROM index_date_rows WHERE patient_id NOTNULL"""
    )

"""Load a cohort that exists already: an ATLAS definition, or rows of the `cohort` table."""

import re
from types import ModuleType

from housecall_core.errors import build_missing_extra_error
from housecall_core.omop import CONCEPT_COLUMN_BY_TABLE
from housecall_data.cohorts.criteria import Criterion, list_criteria
from housecall_data.questions.schema import Question, RecordFilter
from housecall_data.readers.omop_export import OmopExport
from housecall_data.readers.part_checks import find_missing_parts
from housecall_data.readers.schema import COHORT_TABLE
from housecall_data.validation.columns import check_column
from housecall_data.validation.findings import Finding, build_error, enforce_findings

_MAX_LISTED_ID_COUNT = 20
# A file that is named like a copy of the table, or that is in the table's directory.
_COHORT_FILE_PATTERN = re.compile(r"(^|/)cohorts?([ (/]|\.(?!json|toml|sql|md|pdf))", re.IGNORECASE)


def load_cohort_entries(
    export: OmopExport, question: Question, criterion: Criterion
) -> list[Finding]:
    """Create the workspace table `cohort_entries (person_id, start_date, end_date)`.

    Return the findings about the criterion's cohort. Raise InputError if it cannot be loaded.
    """
    if criterion.record_filter.cohort_id is None:
        return list(_import_atlas_cohorts().load_atlas_entries(export, criterion))
    findings = _load_table_entries(export, criterion)
    if criterion.section == "index" and question.uses_index_end_dates:
        findings += check_column(
            export, COHORT_TABLE, "cohort_end_date", criterion.key, criterion.label
        )
    return findings


def check_atlas_definitions(question: Question) -> None:
    """Raise InputError if an ATLAS definition has an error that can be found without data."""
    findings: list[Finding] = []
    for criterion in list_criteria(question):
        if criterion.record_filter.cohort:
            findings += _import_atlas_cohorts().check_definition(criterion)
    enforce_findings(findings, question)


def list_source_tables(record_filter: RecordFilter) -> list[str]:
    """Return the tables of dated records that the filter's ATLAS definition reads, if any."""
    if record_filter.cohort is None:
        return []
    tables = _import_atlas_cohorts().list_event_tables(record_filter)
    return [table for table in tables if table in CONCEPT_COLUMN_BY_TABLE]


def _import_atlas_cohorts() -> ModuleType:
    try:
        from housecall_data.validation import atlas_cohorts
    except ModuleNotFoundError as error:
        raise build_missing_extra_error("An ATLAS definition", error, "atlas") from None
    return atlas_cohorts


def _load_table_entries(export: OmopExport, criterion: Criterion) -> list[Finding]:
    cohort_id = criterion.record_filter.cohort_id
    export.add_cohort_table()
    export.require_table(
        COHORT_TABLE,
        f", which cohort_id in {criterion.label} needs. Add the table to the export or, for a "
        "database, add &cohort_schema=NAME to the URL",
    )
    export.query_table(
        COHORT_TABLE,
        f"""CREATE OR REPLACE TEMP TABLE cohort_entries AS SELECT DISTINCT subject_id AS person_id,
            cohort_start_date AS start_date, cohort_end_date AS end_date
        FROM @rows WHERE cohort_definition_id = {cohort_id}""",
    )
    parts = export.table_sources[COHORT_TABLE]
    findings = [
        build_error(problem.finding_id, problem.message, COHORT_TABLE)
        for problem in find_missing_parts(COHORT_TABLE, parts)
    ]
    findings += [
        build_error(
            f"unread-file:{file.relative_path}",
            f"{file.source.name} is not read, but may hold rows of {COHORT_TABLE}. Rename the file "
            "as a numbered part of the table, or move it out of the export.",
            COHORT_TABLE,
        )
        for file in export.unread_files
        if file.source not in parts and _COHORT_FILE_PATTERN.search(file.relative_path)
    ]
    if not export.workspace.count_rows("cohort_entries"):
        findings.append(_build_unknown_id_error(export, criterion))
    return findings


def _build_unknown_id_error(export: OmopExport, criterion: Criterion) -> Finding:
    cohort_id = criterion.record_filter.cohort_id
    [(known_ids,)] = export.query_table(
        COHORT_TABLE, "SELECT list_sort(list(DISTINCT cohort_definition_id)) FROM @rows"
    ).fetchall()
    ids_text = ", ".join(map(str, (known_ids or ["none"])[:_MAX_LISTED_ID_COUNT]))
    return build_error(
        f"cohort-id-unknown:{criterion.key}:{cohort_id}",
        f"{criterion.label} has cohort_id = {cohort_id}, but no row of {COHORT_TABLE} has that "
        f"cohort_definition_id. The table's lowest ids are: {ids_text}.",
        COHORT_TABLE,
    )

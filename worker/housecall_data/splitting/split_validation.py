"""Validate an export while it is split, so that each large table is read only once."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from housecall_core.errors import InputError
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation.findings import Finding
from housecall_data.validation.question import QuestionValidator
from housecall_data.validation.service import ExportValidator


class SplitValidation:
    """The steps of a split's validation, in order. A step raises InputError if it finds errors."""

    def __init__(self, export: OmopExport, question_validator: QuestionValidator) -> None:
        self._log_progress = export.workspace.log_progress
        self._question_validator = question_validator
        self._validator = ExportValidator(export, question_validator)

    def check_before_writing(self, *, is_as_of_given: bool) -> None:
        """Build the cohort, and make the checks that need no scan of a large table."""
        self._validator.run_checks()
        self._validator.inspect_small_tables()
        self._validator.enforce_findings()
        if not is_as_of_given and self._question_validator.as_of:
            self._log_progress(
                f"The records appear to end on {self._question_validator.as_of}. "
                "To use another date, give --as-of."
            )

    def check_cohort_not_empty(self) -> None:
        if message := self._question_validator.cohort.describe_empty_cohort():
            raise InputError(message)

    @contextmanager
    def report_all_errors(self) -> Iterator[None]:
        """If the block finds an invalid value, report every error, as `data check` does."""
        try:
            yield
        except InputError:
            self._validator.inspect_all_tables()
            self._validator.enforce_findings()
            raise

    def check_after_writing(
        self, unknown_row_counts: Mapping[str, int], tables_with_watched_concepts: set[str]
    ) -> tuple[Finding, ...]:
        """Check what `PatientRowReader` found in the tables, and log and return the warnings."""
        self._validator.inspect_tables_with_unknown_people(unknown_row_counts)
        self._validator.search_for_concepts(tables_with_watched_concepts)
        findings = self._validator.enforce_findings()
        for finding in findings:
            self._log_progress(f"Warning: {finding.message}")
        if large_tables := self._validator.list_uninspected_tables():
            self._log_progress(
                "To count duplicate keys and similar warnings in the large tables "
                f"({', '.join(large_tables)}), run `housecall data check`."
            )
        return findings

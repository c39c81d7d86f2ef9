"""Check a question against an export. The checks also build the question's cohort."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date

from housecall_core.errors import InputError
from housecall_core.gold_standard import GoldStandard
from housecall_data.cohorts.builder import CohortBuilder
from housecall_data.cohorts.criteria import Criterion
from housecall_data.cohorts.predicates import PredicateBuilder
from housecall_data.cohorts.record_dates import create_entry_dates_table, create_record_dates_table
from housecall_data.questions.conflicts import describe_index_conflict
from housecall_data.questions.loading import resolve_labels_path
from housecall_data.questions.schema import Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.validation import index_records, labels, outcomes, people
from housecall_data.validation.as_of import AsOfChecker
from housecall_data.validation.columns import (
    check_criterion_columns,
    check_follow_up_columns,
    check_index_columns,
)
from housecall_data.validation.concepts import MatchChecker, check_descendants
from housecall_data.validation.empty_periods import check_empty_periods
from housecall_data.validation.external_cohorts import load_cohort_entries
from housecall_data.validation.findings import (
    Finding,
    build_error,
    build_warning,
    list_errors,
    resolve_findings,
)
from housecall_data.validation.hiding import find_unmatched_hide_entries
from housecall_data.validation.other_tables import OtherTableSearch


class QuestionValidator:
    """Runs every check that its inputs allow, so that one error does not hide another.

    With `for_prediction`, the cohort has no labels, and the checks of the outcome are skipped.
    """

    def __init__(
        self,
        export: OmopExport,
        question: Question,
        *,
        as_of: date | None,
        hidden_concept_ids: Sequence[int] = (),
        for_prediction: bool = False,
    ) -> None:
        self._export = export
        self._workspace = export.workspace
        self.question = question
        self._hidden_concept_ids = hidden_concept_ids
        self._for_prediction = for_prediction
        self._labels: GoldStandard | None = None
        self.predicate_builder = PredicateBuilder(export, require_concept_ancestor=False)
        self.cohort = CohortBuilder(export, question, for_prediction=for_prediction)
        self.other_tables = OtherTableSearch(export, question, self.predicate_builder)
        # The given date or, after `run_checks`, the inferred one.
        self.as_of = as_of
        self.findings: list[Finding] = []
        # The messages of the InputErrors that stopped a check.
        self.read_errors: list[str] = []

    def run_checks(self, *, has_people: bool) -> None:
        """Fill `findings`, and build the cohort if its inputs can be read.

        `has_people` is whether the workspace has the tables `person` and `birth_dates`.
        """
        export, question, criteria = self._export, self.question, self.cohort.criteria
        with self._record_read_error():
            self.findings += check_index_columns(export, question)
        with self._record_read_error():
            hide = question.with_hidden_concepts(self._hidden_concept_ids).hide
            self.findings += check_descendants(export, criteria, hide, self.predicate_builder)
        if not self._for_prediction:
            with self._record_read_error():
                self._check_outcome_definition()
        for criterion in criteria:
            with self._record_read_error():
                self._check_criterion(criterion, has_people=has_people)
        if not (self._for_prediction or question.index.is_from_labels):
            with self._record_read_error():
                self._check_labels_file()
        has_tables = all(map(self._has_table, criteria))
        if has_people and has_tables and not self.read_errors:
            with self._record_read_error():
                self._check_cohort()
        with self._record_read_error():
            self.findings += find_unmatched_hide_entries(
                [export],
                question.hide,
                self._hidden_concept_ids,
                predicate_builder=self.predicate_builder,
            )
        # These tables can have as many rows as their OMOP tables, and censoring needs the memory.
        for criterion in criteria:
            self._workspace.db.execute(f"DROP TABLE IF EXISTS {criterion.records_table}")

    @contextmanager
    def _record_read_error(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.read_errors.append(str(error))

    def _has_table(self, criterion: Criterion) -> bool:
        return criterion.table is None or criterion.table in self._export.table_sources

    def _check_outcome_definition(self) -> None:
        question = self.question
        self.findings += check_follow_up_columns(self._export, question.outcome)
        self.findings += outcomes.check_outcome_removal(question)
        self.findings += index_records.check_era_end(question.index)
        if message := describe_index_conflict(question, self.predicate_builder.expand_concepts):
            self.findings.append(build_error("index-is-outcome", message, acceptable=False))

    def _check_criterion(self, criterion: Criterion, *, has_people: bool) -> None:
        export = self._export
        self.findings += check_criterion_columns(export, criterion)
        if not self._has_table(criterion):
            return
        with self._workspace.track_step(
            f"Searching {criterion.record_filter.source_name} for the question's {criterion.label}"
        ):
            self._load_records(criterion)
        # An export for prediction need not have any outcome.
        if self._for_prediction and criterion.section == "outcome":
            return
        checker = MatchChecker(export, self.question, self.predicate_builder, criterion)
        self.findings += checker.check_matches()
        self.other_tables.add_criterion(criterion)
        if has_people:
            self.findings += people.check_matching_records(self._workspace, criterion)

    def _load_records(self, criterion: Criterion) -> None:
        """Create the criterion's `records_table`, from a table, a cohort or the labels file."""
        export, question = self._export, self.question
        if criterion.table:
            create_record_dates_table(
                export,
                self.predicate_builder,
                criterion.table,
                criterion.record_filter,
                output_table=criterion.records_table,
                includes_end_dates=criterion.section == "index" and question.uses_index_end_dates,
            )
            return
        labels_path = resolve_labels_path(question, export.source_path)
        if labels_path and not criterion.record_filter.is_cohort:
            self.findings += labels.load_dated_labels(export, labels_path)
            entries_sql = """SELECT person_id, index_date AS start_date, index_date AS end_date
                FROM dated_labels"""
        else:
            self.findings += load_cohort_entries(export, question, criterion)
            entries_sql = "FROM cohort_entries"
        create_entry_dates_table(self._workspace, entries_sql, output_table=criterion.records_table)

    def _check_labels_file(self) -> None:
        if path := resolve_labels_path(self.question, self._export.source_path):
            self._labels = labels.read_labels(self._export, path)
            self.findings += labels.find_unread_date_columns(self._export, path)

    def _check_cohort(self) -> None:
        question, cohort = self.question, self.cohort
        result = AsOfChecker(
            self._export, question, cohort.criteria, self.as_of, for_prediction=self._for_prediction
        ).determine_as_of()
        self.findings += result.findings
        self.as_of = result.as_of
        # If the as-of date is wrong, the other checks use the last date that the records cover.
        as_of = result.covered_date if self._has_errors(result.findings) else result.as_of
        cohort.build_table(as_of, self._labels)
        self.findings += people.check_birth_years(cohort)
        self.findings += index_records.check_washout(cohort.washout_counts)
        if not self._for_prediction:
            self._check_labels(as_of)
        # An earlier error is the more likely cause of an empty cohort.
        if (message := cohort.describe_empty_cohort()) and not self._has_errors(self.findings):
            self.findings.append(build_error("cohort-empty", message, acceptable=False))

    def _check_labels(self, as_of: date | None) -> None:
        workspace, question = self._workspace, self.question
        self.findings += outcomes.check_death_dates(workspace, question)
        self.findings += outcomes.check_hospital_deaths(self._export, question)
        self.findings += outcomes.check_outcomes_as_index_records(workspace, question)
        if as_of:
            self.findings += index_records.check_end_dates(workspace, question, as_of)
            self.findings += check_empty_periods(workspace, question, as_of)
        self.findings += outcomes.check_follow_up(question.outcome, self.cohort.follow_up_counts)
        if self._labels is not None:
            self.findings += labels.check_labelled_people(workspace, self._labels)
        elif question.index.is_from_labels and (
            unused_count := workspace.count_rows("dated_labels") - workspace.count_rows("cohort")
        ):
            message = f"{unused_count:,} labelled samples are not in the cohort."
            self.findings.append(build_warning(f"labels-unused:{unused_count}", message))

    def _has_errors(self, findings: Sequence[Finding]) -> bool:
        return bool(list_errors(resolve_findings(findings, self.question)))

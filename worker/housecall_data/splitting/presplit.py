"""Check a ready split, and rewrite it in the container contract's format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from housecall_core.contract import EVALUATION_PARTITION, TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.files import is_directory
from housecall_core.split_layout import INDEX_DATES_FILE, SAMPLES_FILE
from housecall_core.text_encoding import Encoding
from housecall_data.cohorts.predicates import PredicateBuilder
from housecall_data.questions.schema import HideSpec, Question, RecordFilter
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting import presplit_leakage
from housecall_data.splitting.censoring import Censor, CutoffCensor, can_precede_index_date
from housecall_data.splitting.column_availability import COLUMN_AVAILABILITY
from housecall_data.splitting.keyed_ids import Pseudonymizer
from housecall_data.splitting.layout import VOCABULARY_DIRECTORY
from housecall_data.splitting.numbering import NumberingOptions
from housecall_data.splitting.partitions import rewrite_partitions
from housecall_data.splitting.presplit_files import find_file_errors
from housecall_data.splitting.presplit_index_dates import (
    check_given_index_dates,
    derive_index_dates,
)
from housecall_data.splitting.presplit_input import NO_LABEL_RULE, PresplitInput
from housecall_data.splitting.presplit_samples import build_missing_samples_error
from housecall_data.splitting.service import SplitSummary
from housecall_data.splitting.writer import PARTITION_PREDICATES
from housecall_data.validation.findings import Finding, build_warning, enforce_findings
from housecall_data.validation.hiding import find_unmatched_hide_entries
from housecall_data.validation.tables import find_unknown_people_error
from housecall_data.workspace import Workspace


def is_split_directory(source_path: Path) -> bool:
    return any(is_directory(source_path / partition) for partition in PARTITION_PREDICATES)


class PresplitDataset:
    """A training and an evaluation partition that another tool, or `data split`, has written.

    The constructor creates the workspace table `cohort`, with the people who have a label. Like
    `service.write_split`, the method `write_split` leaves the tables of `ConceptCounter` in the
    workspace. The checks of `data release` read those tables.

    With `accepts_all_findings`, every error that a question's `[[accept_finding]]` could accept is
    a warning. The option is for `housecall test`, which has no question and publishes no score.
    """

    def __init__(
        self,
        split_directory: Path,
        workspace: Workspace,
        *,
        encoding: Encoding = "utf-8",
        accepts_all_findings: bool = False,
    ) -> None:
        self._accepts_all_findings = accepts_all_findings
        self._split_directory = split_directory
        self._workspace = workspace
        self.input = PresplitInput(split_directory, workspace, encoding)
        self.partition_exports = self.input.partition_exports
        self.vocabulary = (
            OmopExport(split_directory / VOCABULARY_DIRECTORY, workspace, encoding=encoding)
            if is_directory(split_directory / VOCABULARY_DIRECTORY)
            else self.partition_exports[TRAINING_PARTITION]
        )

    def write_split(
        self,
        output_directory: Path,
        *,
        question: Question | None = None,
        hidden_concept_ids: Sequence[int] = (),
        is_real_data: bool,
        pseudonymize: Pseudonymizer | None = None,
        for_dry_runs: bool = False,
    ) -> SplitSummary:
        """Check the split, and write it without the records that the question hides.

        The records of `hidden_concept_ids` are removed too. If the index dates are known, the
        tables are censored as those of an export are.
        """
        censor, findings = self.check_split(
            question=question, hidden_concept_ids=hidden_concept_ids, is_real_data=is_real_data
        )
        options = NumberingOptions(
            pseudonymize, has_batches=self.input.has_samples_file, for_dry_runs=for_dry_runs
        )
        written = rewrite_partitions(self.partition_exports, censor, output_directory, options)
        findings += self._enforce_findings(
            self._find_unknown_people_errors(written.unknown_row_counts), question
        )
        for finding in findings:
            self._workspace.log_progress(f"Warning: {finding.message}")
        for table, row_count in written.unknown_row_counts.items():
            self._workspace.log_progress(
                f"Left out {row_count:,} rows of {table}: their person_id is not in person."
            )
        unlabelled_count = self.input.unlabelled_count
        return SplitSummary(
            written.training,
            written.evaluation,
            exclusion_counts={NO_LABEL_RULE: unlabelled_count} if unlabelled_count else {},
            attrition=self.input.attrition,
            findings=findings,
        )

    def check_split(
        self, *, question: Question | None, hidden_concept_ids: Sequence[int], is_real_data: bool
    ) -> tuple[Censor, tuple[Finding, ...]]:
        """Raise InputError if the split cannot be released. Return its censor and its warnings.

        A check that cannot be made is an error if `is_real_data`, and is otherwise logged.
        """
        hide = HideSpec(concepts=list(hidden_concept_ids))
        if question:
            self._check_samples_match_question(question)
            question = question.with_hidden_concepts(hidden_concept_ids)
            hide = question.hide
        # Only `hidden_concept_ids` must match a record. The question's own `[hide]` is exempt,
        # because the split may already omit the records that `[hide]` matches.
        unused_hide_errors = find_unmatched_hide_entries(
            list(self.partition_exports.values()), HideSpec(), hidden_concept_ids
        )
        findings = self._enforce_findings(
            [
                *find_file_errors(self.input.directory_exports, self.input.person_files),
                *unused_hide_errors,
            ],
            question,
        )
        presplit_leakage.check_no_label_columns(self.partition_exports[EVALUATION_PARTITION])
        predicate_builder = PredicateBuilder(self.vocabulary, require_concept_ancestor=False)
        if question and is_real_data:
            self._check_descendants_available(question)
        unknown_dates_reason = self._resolve_index_dates(question, predicate_builder)
        # The evaluation partition is checked first, since a leak in it would inflate the scores.
        for partition, export in reversed(self.partition_exports.items()):
            if question:
                presplit_leakage.check_no_outcome_records(
                    partition, export, predicate_builder, question.outcome
                )
            for table in COLUMN_AVAILABILITY:
                if table in export.table_sources:
                    with self._workspace.track_step(f"Checking {partition}/{table}"):
                        is_hidden_sql = predicate_builder.build_hide_predicate(table, hide)
                        presplit_leakage.check_table_rows(partition, export, table, is_hidden_sql)
        if unknown_dates_reason is None:
            outcome = question.outcome if question else None
            return CutoffCensor(predicate_builder, hide, outcome), findings
        if is_real_data:
            raise InputError(
                f"{self._split_directory} cannot be checked for records after the index date: "
                f"{unknown_dates_reason}. Add {INDEX_DATES_FILE}, with the columns person_id and "
                f"index_date, to each partition{'' if question else ', or give --question'}."
            )
        self._workspace.log_progress(f"Not checked for later records: {unknown_dates_reason}.")
        return Censor(predicate_builder, hide), findings

    def _enforce_findings(
        self, findings: Iterable[Finding], question: Question | None
    ) -> tuple[Finding, ...]:
        if self._accepts_all_findings:
            findings = [
                build_warning(finding.id, finding.message, finding.table)
                if finding.acceptable
                else finding
                for finding in findings
            ]
        return enforce_findings(findings, question)

    def _find_unknown_people_errors(self, row_counts: Mapping[str, int]) -> Iterator[Finding]:
        """Yield an error for each table that has too many rows of people who are not in person."""
        for table, row_count in row_counts.items():
            total_count = sum(
                export.query_table(table, "SELECT count(*) FROM @rows").fetchall()[0][0]
                for export in self.partition_exports.values()
            )
            if error := find_unknown_people_error(table, row_count, total_count):
                yield error

    def _check_samples_match_question(self, question: Question) -> None:
        if question.has_several_samples and not self.input.has_samples_file:
            raise build_missing_samples_error(
                self._split_directory, 'the question\'s [index] has record = "each"'
            )
        if self.input.has_repeated_patients and not question.has_several_samples:
            raise InputError(
                f"{self._split_directory / SAMPLES_FILE} has several samples for a patient, but "
                f'the question\'s [index] has record = "{question.index.record}". Give the '
                'question that made the split, which has record = "each".'
            )

    def _resolve_index_dates(
        self, question: Question | None, predicate_builder: PredicateBuilder
    ) -> str | None:
        """Check or derive the index dates. If any is unknown, return a clause that says why."""
        if not self.input.has_index_dates:
            if question is None:
                return "its index dates are unknown"
            return derive_index_dates(self.partition_exports, predicate_builder, question)
        if question:
            check_given_index_dates(self.partition_exports, predicate_builder, question.index)
        return None

    def _check_descendants_available(self, question: Question) -> None:
        """Raise InputError if a check or `[hide]` needs a concept_ancestor table that is absent."""
        sections: list[tuple[str, RecordFilter | HideSpec]] = [("hide", question.hide)]
        if not self.input.has_index_dates:
            sections.append(("index", question.index))
        # `check_table_rows` rejects a record after the index date, whatever its concept. So the
        # outcome's descendants are needed only if the outcome can be on or before the index date.
        if can_precede_index_date(question.outcome):
            sections += [("outcome", section) for section in question.outcome.alternatives]
        for name, section in sections:
            if section.descendants and "concept_ancestor" not in self.vocabulary.table_sources:
                raise InputError(
                    f"The question's [{name}] has descendants = true, but {self._split_directory} "
                    "has no concept_ancestor table. Add that table in the directory "
                    f"{self._split_directory / VOCABULARY_DIRECTORY}."
                )

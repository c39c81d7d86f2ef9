"""Write the split that a question specifies for an export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from housecall_core.contract import Contract
from housecall_core.errors import InputError
from housecall_core.files import check_absent_or_empty, path_exists
from housecall_core.temporary_directories import remove_abandoned_directories
from housecall_core.text_encoding import Encoding
from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.cohorts.builder import CohortBuilder
from housecall_data.questions.schema import Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.keyed_ids import Pseudonymizer
from housecall_data.splitting.numbering import NumberingOptions
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.splitting.partitions import write_partitions
from housecall_data.splitting.split_context import write_descendants
from housecall_data.splitting.split_validation import SplitValidation
from housecall_data.validation.findings import Finding
from housecall_data.validation.question import QuestionValidator
from housecall_data.workspace import ProgressLogger, open_workspace


@dataclass(frozen=True)
class SplitSummary:
    training: PartitionSize
    evaluation: PartitionSize
    as_of: date | None = None
    # The number of samples removed from the cohort, by reason.
    exclusion_counts: dict[str, int] = field(default_factory=dict)
    attrition: tuple[AttritionStep, ...] = ()
    # The warnings, and the errors that the question accepts.
    findings: tuple[Finding, ...] = ()


def split_export(
    source_path: Path,
    question: Question,
    output_directory: Path,
    *,
    as_of: date | None = None,
    contract: Contract = Contract.COVID,
    encoding: Encoding = "utf-8",
    log_progress: ProgressLogger = lambda _: None,
) -> SplitSummary:
    """Split the export at `source_path` into `output_directory`, which must be absent or empty.

    The split is written to a staging directory first, so a failure leaves no partial output.
    """
    output_directory = output_directory.resolve()
    remove_abandoned_directories(output_directory)
    check_absent_or_empty(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # An existing directory may be a mount point. A mount point cannot be replaced, and files cannot
    # be renamed into it from outside. So if `output_directory` exists, the staging directory goes
    # inside it.
    workspace_parent = (
        output_directory if path_exists(output_directory) else output_directory.parent
    )
    with open_workspace(workspace_parent, log_progress=log_progress) as workspace:
        staging_directory = workspace.directory / "split"
        export = OmopExport(source_path, workspace, encoding=encoding)
        summary = write_split(export, question, staging_directory, as_of=as_of, contract=contract)
        write_descendants(export, question, staging_directory)
        if path_exists(output_directory):
            for path in staging_directory.iterdir():
                path.rename(output_directory / path.name)
        else:
            staging_directory.rename(output_directory)
    return summary


def write_split(
    export: OmopExport,
    question: Question,
    output_directory: Path,
    *,
    as_of: date | None,
    contract: Contract,
    hidden_concept_ids: Sequence[int] = (),
    assign_partitions: Callable[[CohortBuilder], None] = lambda _: None,
    pseudonymize: Pseudonymizer | None = None,
    for_dry_runs: bool = False,
) -> SplitSummary:
    """Validate `export`, and write the cohort's censored tables directly into `output_directory`.

    Raise FindingsError if the validation finds errors. Some tables may already be written by then.
    `hidden_concept_ids` are hidden in addition to the question's `[hide]`. `assign_partitions` runs
    after the question's own assignment. It may move people to the other partition, or exclude them.
    """
    includes_deaths = contract is Contract.MORTALITY
    if includes_deaths and not question.outcome.is_death:
        raise InputError(
            "Under the mortality contract, models read the training labels from death.csv, but "
            f"the outcome of the question {question.name} is not death."
        )
    question_validator = QuestionValidator(
        export, question, as_of=as_of, hidden_concept_ids=hidden_concept_ids
    )
    validation = SplitValidation(export, question_validator)
    validation.check_before_writing(is_as_of_given=as_of is not None)
    cohort = question_validator.cohort
    cohort.adjust_partitions(assign_partitions)
    validation.check_cohort_not_empty()
    with validation.report_all_errors():
        written = write_partitions(
            export,
            question.with_hidden_concepts(hidden_concept_ids),
            question_validator.predicate_builder,
            output_directory,
            NumberingOptions(
                pseudonymize, has_batches=question.has_several_samples, for_dry_runs=for_dry_runs
            ),
            includes_deaths=includes_deaths,
            watched_concept_ids=question_validator.other_tables.concept_ids_by_table,
        )
    findings = validation.check_after_writing(
        written.unknown_row_counts, written.tables_with_watched_concepts
    )
    return SplitSummary(
        written.training,
        written.evaluation,
        question_validator.as_of,
        cohort.exclusion_counts,
        tuple(cohort.attrition),
        findings,
    )

"""Write a cohort without labels in the form of an evaluation partition."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path

import polars as pl

from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.questions.schema import Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.keyed_ids import Pseudonymizer
from housecall_data.splitting.numbering import NumberingOptions
from housecall_data.splitting.partitions import write_censored_tables
from housecall_data.splitting.split_validation import SplitValidation
from housecall_data.splitting.writer import SplitWriter
from housecall_data.validation.findings import Finding
from housecall_data.validation.question import QuestionValidator


@dataclass(frozen=True)
class PredictionBatches:
    # The directories that inference mounts, by batch number and in ascending order.
    directories: dict[int, Path]
    # The columns `person_id` (the id in the tables), `source_person_id`, `index_date` and `batch`,
    # sorted by source id and index date.
    samples: pl.DataFrame
    as_of: date | None
    exclusion_counts: dict[str, int]
    attrition: tuple[AttritionStep, ...]
    findings: tuple[Finding, ...]


def write_prediction_batches(
    export: OmopExport,
    question: Question,
    output_directory: Path,
    *,
    as_of: date | None,
    pseudonymize: Pseudonymizer | None,
) -> PredictionBatches:
    """Validate `export`, and write the history of every sample that needs a prediction.

    With the same `pseudonymize`, a sample has the id, the batch, the rows and the row order that it
    has in an evaluation partition. No labels and no data dictionary are written.
    """
    question_validator = QuestionValidator(export, question, as_of=as_of, for_prediction=True)
    validation = SplitValidation(export, question_validator)
    validation.check_before_writing(is_as_of_given=as_of is not None)
    cohort = question_validator.cohort
    validation.check_cohort_not_empty()
    options = NumberingOptions(pseudonymize, has_batches=question.has_several_samples)
    writer = SplitWriter(export.workspace, output_directory, options, has_training=False)
    with validation.report_all_errors():
        reader = write_censored_tables(
            writer,
            export,
            question,
            question_validator.predicate_builder,
            question_validator.other_tables.concept_ids_by_table,
        )
    findings = validation.check_after_writing(
        reader.unknown_row_counts, reader.tables_with_watched_concepts
    )
    samples = writer.samples.select("person_id", "source_person_id", "index_date", "batch")
    return PredictionBatches(
        writer.batch_directories,
        samples.sort("source_person_id", "index_date"),
        question_validator.as_of,
        cohort.exclusion_counts,
        tuple(cohort.attrition),
        findings,
    )

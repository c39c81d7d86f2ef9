"""Generates a twin from a profile, with an artificial signal in its labels."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.profile import Profile
from housecall_core.split_layout import INDEX_DATES_FILE, format_batch_name
from housecall_synth import omop_tables
from housecall_synth.sampling import IntArray, Rng
from housecall_synth.twin import distributions, samples
from housecall_synth.twin.comparison import Comparison
from housecall_synth.twin.comparison_report import render_comparison_report
from housecall_synth.twin.demographics import add_required_concepts, list_required_concept_ids
from housecall_synth.twin.records import simulate_tables
from housecall_synth.twin.signal import Marker, select_markers, simulate_risk
from housecall_synth.writer import (
    FileFormat,
    ProgressCallback,
    Tables,
    plan_chunks,
    stage_directory,
    write_tables,
)

COMPARISON_FILENAME = "comparison.html"
# Changing the chunk size changes the data that a seed generates.
CHUNK_ROW_COUNT = 1_000_000
MAX_ROW_COUNT = 2**31 - 1
MIN_SPLIT_PATIENT_COUNT = 20
# The maximum number of days from a patient's last record to their death.
MAX_DAYS_TO_DEATH = 30
_DOMAIN_BY_TABLE = {table: domain for domain, table in omop_tables.TABLE_BY_DOMAIN.items()}


class _Partition(NamedTuple):
    """The sizes of one partition or batch of a split, or of a whole data set."""

    directory_name: str
    patient_count: int
    case_count: int | None
    death_count: int | None
    # False for a batch after the first, which can be too small to have every demographic concept.
    has_required_concepts: bool = True


def write_twin(
    output_directory: Path,
    profile: Profile,
    *,
    seed: int,
    patient_count: int,
    file_format: FileFormat = FileFormat.CSV,
    advance_progress: ProgressCallback | None = None,
) -> dict[str, int]:
    """Write a twin and its comparison report, and return each table's row count.

    `output_directory` must be new or empty. The twin of a split is also a split.
    """
    if profile.split and file_format is not FileFormat.CSV:
        raise InputError(f"The twin of a split is always CSV, so --format cannot be {file_format}.")
    rows_per_patient = 1 + sum(
        distributions.compute_mean(table.rows_per_person) for table in profile.tables.values()
    )
    samples_per_patient = max(1, distributions.compute_mean(profile.samples_per_person))
    if patient_count * samples_per_patient * rows_per_patient > MAX_ROW_COUNT:
        raise InputError(
            f"A twin of {patient_count:,} patients would have over {MAX_ROW_COUNT:,} rows. "
            "Ask for fewer --patients."
        )
    partitions = _plan_partitions(profile, patient_count)
    training_sample_counts = None
    if profile.samples_per_person:
        partitions, training_sample_counts = _plan_samples(profile, *partitions)
    chunks_by_partition = [
        plan_chunks(
            partition.patient_count,
            max(1, int(CHUNK_ROW_COUNT / rows_per_patient)),
            seed=seed,
            stream=stream,
        )
        for stream, partition in enumerate(partitions)
    ]
    markers, comparison = select_markers(profile), Comparison(profile)
    row_counts: Counter[str] = Counter()
    with stage_directory(output_directory) as directory:
        for partition, chunks in zip(partitions, chunks_by_partition, strict=True):
            (directory / partition.directory_name).mkdir(parents=True, exist_ok=True)
            partition_row_counts = write_tables(
                directory / partition.directory_name,
                _simulate_chunks(profile, partition, chunks, markers, comparison),
                reference_tables=_build_reference_tables(profile),
                file_format=file_format,
                advance_progress=advance_progress,
                first_person_id=1 + row_counts["person"],
            )
            row_counts.update(partition_row_counts)
        if training_sample_counts is not None:
            batch_names = [partition.directory_name for partition in partitions[1:]]
            samples.write_sample_files(directory, training_sample_counts, batch_names)
        (directory / COMPARISON_FILENAME).write_text(
            render_comparison_report(comparison, markers), encoding="utf-8"
        )
    return dict(row_counts)


def _plan_partitions(profile: Profile, patient_count: int) -> list[_Partition]:
    if not profile.split:
        death_count = profile.deaths and round(profile.deaths * patient_count / profile.people)
        return [_Partition("", patient_count, None, death_count)]
    min_partition_size = max(map(len, list_required_concept_ids(profile).values()))
    min_patient_count = max(MIN_SPLIT_PATIENT_COUNT, 2 * min_partition_size)
    if patient_count < min_patient_count:
        raise InputError(
            f"A split needs at least {min_patient_count} patients, not {patient_count}."
        )
    training, evaluation = profile.split.training, profile.split.evaluation
    evaluation_count = round(
        patient_count * evaluation.people / (training.people + evaluation.people)
    )
    evaluation_count = min(
        max(evaluation_count, min_partition_size), patient_count - min_partition_size
    )
    partitions = []
    for name, partition_profile, partition_size in (
        (TRAINING_PARTITION, training, patient_count - evaluation_count),
        (EVALUATION_PARTITION, evaluation, evaluation_count),
    ):
        case_count, death_count = (
            _scale_count(count, partition_profile.people, partition_size)
            for count in (partition_profile.cases, partition_profile.deaths)
        )
        partitions.append(_Partition(name, partition_size, case_count, death_count))
    return partitions


def _plan_samples(
    profile: Profile, training: _Partition, evaluation: _Partition
) -> tuple[list[_Partition], IntArray]:
    """Return the training partition and each batch, and each training patient's sample count.

    In the returned partitions, `patient_count` counts samples. A partition has as many cases as it
    had patients with a case.
    """
    training_counts, evaluation_counts = (
        samples.plan_sample_counts(profile.samples_per_person, partition.patient_count)
        for partition in (training, evaluation)
    )
    partitions = [training._replace(patient_count=int(training_counts.sum()))]
    sample_count, planned_count = int(evaluation_counts.sum()), 0
    for number, batch_size in enumerate(samples.list_batch_sizes(evaluation_counts), start=1):
        case_count, death_count = (
            count and _apportion_count(count, planned_count, batch_size, sample_count)
            for count in (evaluation.case_count, evaluation.death_count)
        )
        name = f"{EVALUATION_PARTITION}/{format_batch_name(number)}"
        partitions.append(_Partition(name, batch_size, case_count, death_count, number == 1))
        planned_count += batch_size
    return partitions, training_counts


def _apportion_count(count: int, start: int, size: int, total_size: int) -> int:
    """Return the share of `count` for `size` items from index `start`, among `total_size` items.

    The share is the difference between two rounded cumulative counts, so the shares of consecutive
    ranges sum exactly to `count`.
    """
    return count * (start + size) // total_size - count * start // total_size


def _scale_count(count: int | None, source_size: int, target_size: int) -> int | None:
    """Scale a positive `count` to `target_size`, clamped to between 1 and `target_size - 1`."""
    if not count:
        return count
    return min(max(round(count * target_size / source_size), 1), target_size - 1)


def _simulate_chunks(
    profile: Profile,
    partition: _Partition,
    chunks: list[tuple[Rng, int]],
    markers: list[Marker],
    comparison: Comparison,
) -> Iterator[Tables]:
    generated_count = 0
    for rng, chunk_size in chunks:
        tables = simulate_tables(rng, profile, chunk_size)
        if partition.has_required_concepts and not generated_count:
            tables["person"] = add_required_concepts(tables["person"], profile)
        rank = np.argsort(np.argsort(-simulate_risk(rng, tables, markers)))
        case_count, death_count = (
            _apportion_count(count or 0, generated_count, chunk_size, partition.patient_count)
            for count in (partition.case_count, partition.death_count)
        )
        if partition.case_count is not None:
            status = (rank < case_count).astype(np.int8)
            tables[GOLD_STANDARD_FILE] = pl.DataFrame(
                {"person_id": np.arange(chunk_size), "status": status}
            )
            tables[INDEX_DATES_FILE] = tables["observation_period"].select(
                "person_id", index_date="observation_period_end_date"
            )
        if partition.death_count is not None:
            deceased = np.flatnonzero(rank < death_count)
            end_dates = tables["observation_period"]["observation_period_end_date"]
            days_to_death = rng.integers(1, MAX_DAYS_TO_DEATH + 1, len(deceased))
            day = end_dates.to_physical().to_numpy()[deceased] + days_to_death
            tables["death"] = omop_tables.build_death_table(deceased, day)
        comparison.add_chunk(tables, case_count=case_count)
        generated_count += chunk_size
        yield tables


def _build_reference_tables(profile: Profile) -> Tables:
    rows = pl.DataFrame(
        [
            (concept.id, concept.name or f"Concept {concept.id}", name)
            for name, table in profile.tables.items()
            for concept in table.concepts
        ],
        schema={"concept_id": pl.Int64, "concept_name": pl.String, "table": pl.String},
        orient="row",
    )
    if profile.split:
        return {"data_dictionary.csv": rows}
    rows = rows.unique("concept_id", keep="first", maintain_order=True).with_columns(
        domain_id=pl.col("table").replace_strict(_DOMAIN_BY_TABLE, default="Visit"),
        vocabulary_id=pl.lit("Housecall"),
        concept_code=pl.col("concept_id").cast(pl.String),
    )
    return {"concept": omop_tables.build_concept_table(rows)}

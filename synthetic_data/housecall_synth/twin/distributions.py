"""Samples values that follow the distributions in a profile."""

from collections.abc import Mapping, Sequence

import numpy as np

from housecall_core.profile import ConceptProfile, HistogramBin, Profile
from housecall_synth.sampling import (
    DAYS_PER_YEAR,
    BoolArray,
    FloatArray,
    IntArray,
    Rng,
    select_weighted_indices,
)

_REARRANGEMENT_PASS_COUNT = 5
# `_correct_patient_count` is applied to this many of a table's most common concepts.
_CORRECTED_CONCEPT_COUNT = 20
# Each patient has one standard normal latent factor, which correlates the patient's row counts
# across tables. Each table adds noise with this standard deviation to that factor.
_TABLE_NOISE_STANDARD_DEVIATION = 0.6


def sample_stratified_uniform(rng: Rng, sample_size: int) -> FloatArray:
    """Return sorted uniform samples, one from each of `sample_size` equal parts of [0, 1)."""
    return (np.arange(sample_size) + rng.random(sample_size)) / sample_size


def _compute_cdf(bins: Sequence[HistogramBin]) -> tuple[FloatArray, FloatArray]:
    """Return the edges of `bins`, and the fraction of patients below each edge."""
    table = np.array(bins, dtype=np.float64)
    cumulative_share = np.concatenate([[0], table[:, 2].cumsum()]) / table[:, 2].sum()
    return table[:, :2].ravel(), cumulative_share.repeat(2)[1:-1]


def compute_quantiles(bins: Sequence[HistogramBin], uniform: FloatArray) -> FloatArray:
    edges, cumulative_share = _compute_cdf(bins)
    return np.asarray(np.interp(uniform, cumulative_share, edges))


def compute_mean(bins: Sequence[HistogramBin]) -> float:
    if not bins:
        return 0
    midpoints = [(histogram_bin.low + histogram_bin.high) / 2 for histogram_bin in bins]
    weights = [histogram_bin.person_count for histogram_bin in bins]
    return float(np.average(midpoints, weights=weights))


def _years_to_epoch_days(years: FloatArray) -> IntArray:
    return np.floor((years - 1970) * DAYS_PER_YEAR).astype(np.int64)


def sample_birth_days(rng: Rng, profile: Profile, patient_count: int) -> IntArray:
    # The last bin of birth years may extend past the year of the last record, so truncate the bin.
    *earlier_bins, last_bin = profile.born
    end_years = [table.years[-1].high for table in profile.tables.values() if table.years]
    last_bin = last_bin._replace(
        high=np.clip(max(end_years, default=last_bin.high), last_bin.low, last_bin.high)
    )
    uniform = rng.permutation(sample_stratified_uniform(rng, patient_count))
    return _years_to_epoch_days(compute_quantiles([*earlier_bins, last_bin], uniform))


def sample_record_days(rng: Rng, years: Sequence[HistogramBin], birth_day: IntArray) -> IntArray:
    """Sample a day from the histogram `years` for each `birth_day`, on or after that birth."""
    share_before_birth = np.interp(1970 + birth_day / DAYS_PER_YEAR, *_compute_cdf(years))
    record_years = compute_quantiles(years, rng.uniform(share_before_birth, 1))
    return _years_to_epoch_days(record_years).clip(min=birth_day)


def select_concept_ids(
    count_by_concept_id: Mapping[int, int], uniform: FloatArray, *, total_patient_count: int = 0
) -> IntArray:
    """Convert uniform samples to concept ids, in proportion to their counts.

    If `total_patient_count` exceeds the sum of the counts, the remainder is the count of concept 0.
    Concept 0 represents the patients whose concept the profile omits.
    """
    unlisted_count = max(
        0 if count_by_concept_id else 1, total_patient_count - sum(count_by_concept_id.values())
    )
    indices = select_weighted_indices([*count_by_concept_id.values(), unlisted_count], uniform)
    return np.array([*count_by_concept_id, 0])[indices]


def sample_row_counts(rng: Rng, profile: Profile, patient_count: int) -> dict[str, IntArray]:
    """Sample each patient's row count in each table.

    Each table follows its own histogram. The counts are then rearranged between patients, so that
    their sums also follow the profile's histogram of total rows.
    """

    def sample_sorted_counts(bins: Sequence[HistogramBin]) -> IntArray:
        return compute_quantiles(
            bins or [HistogramBin(0, 0, 1)], sample_stratified_uniform(rng, patient_count)
        ).astype(np.int64)

    def arrange_by_rank(sort_keys: FloatArray, values: IntArray) -> IntArray:
        arranged = np.empty_like(values)
        arranged[np.argsort(sort_keys, kind="stable")] = values
        return arranged

    sorted_counts = {
        name: sample_sorted_counts(table.rows_per_person) for name, table in profile.tables.items()
    }
    totals = sample_sorted_counts(profile.rows_per_person)
    latent_factors = rng.standard_normal(patient_count)
    counts = {
        name: arrange_by_rank(
            latent_factors + rng.normal(0, _TABLE_NOISE_STANDARD_DEVIATION, patient_count),
            table_counts,
        )
        for name, table_counts in sorted_counts.items()
    }
    for name in [*sorted_counts] * _REARRANGEMENT_PASS_COUNT:
        total = np.sum(list(counts.values()), axis=0) + rng.random(patient_count)
        # The patient with the nth lowest current total has the nth lowest of `totals` as a target.
        # Each table corrects a fraction of the difference between the target and the current total.
        # That fraction is proportional to the standard deviation of the table's counts.
        correction = (
            (arrange_by_rank(total, totals) - np.floor(total))
            * sorted_counts[name].std()
            / (totals.std() + 1)
        )
        counts[name] = arrange_by_rank(
            counts[name] + correction + rng.random(patient_count), sorted_counts[name]
        )
    return counts


def assign_concepts(
    rng: Rng, concepts: Sequence[ConceptProfile], sample_fraction: float, person_indices: IntArray
) -> IntArray:
    """Return an index into `concepts` for each record.

    `person_indices` is sorted, and holds the patient of each record. Patients are generated in
    chunks, and `sample_fraction` is this chunk's patient count divided by `Profile.people`.

    Each concept is assigned to segments of consecutive records, one segment per patient who should
    have it. A segment's length is proportional to the concept's mean record count per patient. The
    segments are spaced evenly over the patients who have at least that mean number of records, so
    that a patient rarely gets two segments of the same concept.
    """
    patient_counts = np.array([concept.people for concept in concepts])
    segment_length = np.array([concept.records for concept in concepts]) / patient_counts
    # Round each expected count up or down at random, so that the chunks have no bias.
    expected_segment_counts = patient_counts * sample_fraction
    segment_counts = (expected_segment_counts + rng.random(len(patient_counts))).astype(np.int64)
    segment_counts[patient_counts.argmax()] = max(1, segment_counts[patient_counts.argmax()])
    segment_concepts = np.repeat(np.arange(len(segment_counts)), segment_counts)
    segment_index = (
        np.arange(len(segment_concepts))
        - (segment_counts.cumsum() - segment_counts)[segment_concepts]
    )
    patient_row_count = np.bincount(person_indices)[person_indices]
    rows_by_patient_size = np.argsort(-patient_row_count, kind="stable")
    eligible_row_count = 1 + np.searchsorted(
        -patient_row_count[rows_by_patient_size], -segment_length, side="right"
    )
    position = (
        (segment_index + rng.random(len(segment_concepts)))
        / segment_counts[segment_concepts]
        * eligible_row_count[segment_concepts]
    )
    segment_concepts = segment_concepts[np.argsort(position, kind="stable")]
    assignments = np.empty_like(person_indices)
    midpoints = (np.arange(len(person_indices)) + 0.5) / len(person_indices)
    assignments[rows_by_patient_size] = segment_concepts[
        select_weighted_indices(segment_length[segment_concepts].tolist(), midpoints)
    ]
    is_fixed = np.zeros(len(person_indices), dtype=np.bool_)
    for concept_index in np.argsort(-patient_counts, kind="stable")[:_CORRECTED_CONCEPT_COUNT]:
        _correct_patient_count(
            rng,
            assignments,
            person_indices,
            is_fixed,
            concept_index=concept_index,
            target_patient_count=segment_counts[concept_index],
        )
    return assignments


def _correct_patient_count(
    rng: Rng,
    assignments: IntArray,
    person_indices: IntArray,
    is_fixed: BoolArray,
    *,
    concept_index: int,
    target_patient_count: int,
) -> None:
    """Increase the number of patients who have a concept, up to `target_patient_count`.

    Each swap exchanges the concepts of two rows: a duplicate row of a patient who has the concept,
    and a row of a patient who lacks the concept. The correction is needed because the segments of
    `assign_concepts` omit patients with few records. If every real patient has a concept, a
    submission may rely on every patient of the twin having that concept too.
    """

    def is_first_of_patient(rows: IntArray) -> BoolArray:
        return np.diff(person_indices[rows], prepend=-1) > 0

    rows = np.flatnonzero(assignments == concept_index)
    is_first = is_first_of_patient(rows)
    is_fixed[rows[is_first]] = True
    if (missing_count := target_patient_count - is_first.sum()) <= 0:
        return
    available_rows = np.flatnonzero(
        ~is_fixed & ~np.isin(person_indices, person_indices[rows], kind="table")
    )
    target_rows = rng.permutation(available_rows[is_first_of_patient(available_rows)])
    source_rows = rng.permutation(rows[~is_first])
    swap_count = min(missing_count, len(target_rows), len(source_rows))
    assignments[source_rows[:swap_count]] = assignments[target_rows[:swap_count]]
    assignments[target_rows[:swap_count]] = concept_index
    is_fixed[target_rows[:swap_count]] = True

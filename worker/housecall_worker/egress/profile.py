"""Builds a profile: noisy aggregate counts of a data set, from which a synthetic twin is generated.

No code sends a profile. The operator reads the exported file and decides whether to share it.

Rounding alone would not protect patients. Suppose that one person is added to a data set. If the
rounded count for a concept increases, that person must have the concept. Every count therefore has
random noise. So does every suppression threshold, the minimum size of a group that is published.
The noise is seeded by the exact counts (see `profile_seed`):

- Any change to the counts redraws all of the noise, so subtracting one profile from another does
  not cancel the noise.
- The same data always gets the same noise, so repeated exports cannot be averaged.

All draws come from one generator, so their sequence must never change: reordering, adding or
removing a draw gives the same data new noise.
"""

from pathlib import Path

import numpy as np
import polars as pl

from housecall_core.disclosure import (
    LAPLACE_SCALE,
    MIN_CELL_COUNT,
    MIN_LOCAL_CONCEPT_ID,
    add_noise_and_round,
)
from housecall_core.errors import InputError
from housecall_core.profile import (
    PROFILE_NOTES,
    ConceptProfile,
    HistogramBin,
    PartitionProfile,
    Profile,
    SplitProfile,
    TableProfile,
)
from housecall_core.text_encoding import Encoding
from housecall_data.profiling.counts import (
    CONCEPT_PERSON_COUNT_THRESHOLD,
    ConceptCounts,
    CountsByConcept,
    DatasetCounts,
    HistogramBins,
    PartitionCounts,
    TableCounts,
)
from housecall_data.profiling.service import compute_dataset_counts
from housecall_data.readers.export_path import describe_source
from housecall_data.workspace import ProgressLogger, open_workspace
from housecall_worker.egress.audit_log import check_export_path_unused, export_audited_file
from housecall_worker.egress.profile_seed import compute_noise_seed
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_id_mapping

_TARGET_BIN_COUNT = 40
_MAX_THRESHOLD_NOISE = 4 * LAPLACE_SCALE
_MAX_CONCEPT_NAME_CHARS = 255


def find_version_to_profile(
    store: SiteStore, challenge: str | None, version_name: str | None
) -> DataVersion:
    """Return the named version or, by default, the latest version that hidden runs can use.

    `challenge` may be None if only one challenge has such a version. Raise InputError if the
    version's files differ from their hashes.
    """
    versions = [
        version
        for version in store.list_versions()
        if challenge in (None, version.challenge)
        and (
            version.name == version_name
            if version_name
            else not (version.metadata.for_dry_runs or version.is_withdrawn or version.is_purged)
        )
    ]
    if not versions:
        raise InputError(
            f"This site has no data version {version_name or 'for hidden runs'}"
            f"{f' of {challenge}' if challenge else ''}. See `housecall data list`."
        )
    if len(challenges := sorted({version.challenge for version in versions})) > 1:
        raise InputError(f"Give --challenge, as one of: {', '.join(challenges)}.")
    if not versions[-1].is_purged:
        versions[-1].require_integrity()
    return versions[-1]


def export_profile(
    store: SiteStore,
    source_path: Path,
    output_path: Path,
    *,
    log_progress: ProgressLogger,
    encoding: Encoding = "utf-8",
) -> Profile:
    """Write the profile of an export, a split or a data version to a new file, and audit it."""
    check_export_path_unused(output_path)
    id_mapping = _find_id_mapping(store, source_path)
    # The workspace holds patient data, so it is created in the store. It must not be created beside
    # `output_path`, because the operator may share the files in that directory.
    with open_workspace(store.root, log_progress=log_progress) as workspace:
        counts = compute_dataset_counts(
            source_path, workspace, encoding=encoding, id_mapping=id_mapping
        )
    profile = build_profile(counts)
    export_audited_file(
        store,
        "exported a profile",
        profile.to_formatted_json(),
        output_path=output_path,
        source=describe_source(source_path),
    )
    return profile


def _find_id_mapping(store: SiteStore, source_path: Path) -> pl.DataFrame | None:
    """Map pseudonyms to source ids, if `source_path` is inside a pseudonymized data version.

    The noise is seeded by counts that depend on the person ids. If those counts were computed from
    pseudonyms, the same records would get different noise than they get with their source ids. A
    reader could average the two profiles to reduce the noise.
    """
    for version in store.list_versions():
        if source_path.resolve().is_relative_to(version.directory):
            if version.is_purged:
                raise InputError(f"The data version {version.name} was purged, so it has no data.")
            return read_id_mapping(version)
    return None


def build_profile(counts: DatasetCounts) -> Profile:
    """Apply suppression, noise and rounding to exact `counts`, so that they may leave the site."""
    birth_year_count = _count_people(counts.birth_year_histogram)
    if birth_year_count <= CONCEPT_PERSON_COUNT_THRESHOLD:
        raise InputError(
            f"A profile needs more than {CONCEPT_PERSON_COUNT_THRESHOLD} people with a year of "
            f"birth, but the data has {birth_year_count}."
        )
    perturber = _CountPerturber(counts)
    noisy_person_count = perturber.perturb_count(counts.person_count)
    partitions = {
        name: _build_partition_profile(perturber, name, partition)
        for name, partition in counts.partitions.items()
    }
    return Profile(
        housecall_profile=1,
        about=PROFILE_NOTES,
        people=noisy_person_count,
        deaths=perturber.perturb_death_count(counts.death_count, noisy_person_count),
        split=SplitProfile(**partitions) if partitions else None,
        born=perturber.build_histogram(counts.birth_year_histogram),
        genders=perturber.perturb_concept_counts(counts.gender_counts),
        races=perturber.perturb_concept_counts(counts.race_counts),
        ethnicities=perturber.perturb_concept_counts(counts.ethnicity_counts),
        missing=perturber.perturb_missing_rates(counts.non_null_counts, counts.person_count),
        rows_per_person=perturber.build_histogram(counts.rows_per_person),
        tables={
            name: _build_table_profile(perturber, table, noisy_person_count)
            for name, table in counts.tables.items()
        },
        samples_per_person=perturber.build_histogram(counts.samples_per_person),
    )


def _build_partition_profile(
    perturber: _CountPerturber, name: str, partition: PartitionCounts
) -> PartitionProfile:
    non_case_count = partition.person_count - partition.case_count
    if min(partition.case_count, non_case_count) < MIN_CELL_COUNT:
        raise InputError(
            f"The {name} partition has fewer than {MIN_CELL_COUNT} cases or non-cases, "
            "so a profile cannot include its prevalence."
        )
    noisy_case_count = perturber.perturb_count(partition.case_count)
    noisy_person_count = noisy_case_count + perturber.perturb_count(non_case_count)
    # Under the mortality contract the cases are the patients who died, so a twin needs equal counts
    # of deaths and cases.
    noisy_death_count = (
        noisy_case_count
        if partition.death_count == partition.case_count
        else perturber.perturb_death_count(partition.death_count, noisy_person_count)
    )
    return PartitionProfile(
        people=noisy_person_count, cases=noisy_case_count, deaths=noisy_death_count
    )


def _build_table_profile(
    perturber: _CountPerturber, table: TableCounts, noisy_total_count: int
) -> TableProfile:
    """Return the table's profile, which is empty if too few people have records in it."""
    year_histogram = perturber.build_histogram(table.year_histogram)
    if not year_histogram:
        return TableProfile()
    return TableProfile(
        rows_per_person=perturber.build_histogram(table.rows_per_person),
        years=year_histogram,
        types=perturber.perturb_concept_counts(table.type_counts),
        missing=perturber.perturb_missing_rates(table.non_null_counts, table.person_count),
        concepts=[
            _build_concept_profile(perturber, concept, noisy_total_count)
            for concept in table.concepts
            if concept.person_count > CONCEPT_PERSON_COUNT_THRESHOLD
        ],
    )


def _build_concept_profile(
    perturber: _CountPerturber, concept: ConceptCounts, noisy_total_count: int
) -> ConceptProfile:
    person_count = concept.person_count
    noisy_person_count = min(noisy_total_count, perturber.perturb_concept_count(person_count))
    # A repeat is any record of the concept after a person's first record of it. The noise on
    # `repeat_count` is scaled by the largest number of repeats that one person can contribute.
    noisy_repeat_count = 0
    if repeat_count := concept.record_count - person_count:
        noisy_repeat_count = perturber.perturb_count(
            repeat_count, sensitivity=concept.max_records_per_person - 1
        )
    # The name of a local concept is free text that the site wrote, so it is omitted.
    name = None
    if concept.name and concept.id < MIN_LOCAL_CONCEPT_ID:
        name = concept.name[:_MAX_CONCEPT_NAME_CHARS]
    return ConceptProfile(
        id=concept.id,
        name=name,
        people=noisy_person_count,
        records=noisy_person_count + noisy_repeat_count,
        without_value=perturber.perturb_missing_rate(concept.numeric_value_count, person_count),
        values=perturber.build_histogram(concept.value_histogram),
        units=perturber.perturb_concept_counts(concept.unit_counts),
        without_answer=perturber.perturb_missing_rate(concept.value_concept_count, person_count),
        answers=perturber.perturb_concept_counts(concept.counts_by_value_concept),
    )


class _CountPerturber:
    """Draws all of one profile's noise from a generator that `counts` seeds."""

    def __init__(self, counts: DatasetCounts) -> None:
        self._rng = np.random.default_rng(compute_noise_seed(counts))

    def perturb_count(self, exact_count: int, *, sensitivity: int = 1) -> int:
        return add_noise_and_round(exact_count, self._rng, sensitivity=sensitivity)

    def perturb_death_count(self, death_count: int | None, noisy_person_count: int) -> int | None:
        """Return the noisy count, 0 if there are too few deaths to publish, or None if unknown."""
        if death_count is None:
            return None
        if death_count < self._draw_threshold():
            return 0
        return min(noisy_person_count, self.perturb_count(death_count))

    def perturb_missing_rate(self, non_null_count: int, person_count: int) -> float:
        """Return the noisy proportion of `person_count` people whose value is missing."""
        noisy_non_null_count = self._perturb_subset_count(non_null_count, person_count)
        if noisy_non_null_count == person_count:
            return 0.0
        # The denominator has noise too, since the ratio would otherwise reveal `person_count`.
        return round(max(0.0, 1 - noisy_non_null_count / self.perturb_count(person_count)), 2)

    def perturb_missing_rates(
        self, non_null_counts: dict[str, int], person_count: int
    ) -> dict[str, float]:
        return {
            column: self.perturb_missing_rate(non_null_count, person_count)
            for column, non_null_count in non_null_counts.items()
        }

    def perturb_concept_count(self, person_count: int) -> int:
        return max(CONCEPT_PERSON_COUNT_THRESHOLD, self.perturb_count(person_count))

    def perturb_concept_counts(self, person_counts: CountsByConcept) -> CountsByConcept:
        """Return the noisy counts of the concepts that enough people have. Omit the others."""
        return {
            concept_id: self.perturb_concept_count(person_count)
            for concept_id, person_count in person_counts.items()
            if person_count > CONCEPT_PERSON_COUNT_THRESHOLD
        }

    def build_histogram(self, exact_bins: HistogramBins) -> list[HistogramBin]:
        """Merge adjacent bins until each has enough people, and perturb the merged counts."""
        exact_bins = self._winsorize_bins(exact_bins)
        remaining_count = total_count = _count_people(exact_bins)
        noisy_bins: list[HistogramBin] = []
        pending_bins: list[HistogramBin] = []

        def flush_pending_bins(*, low: float) -> None:
            noisy_count = self.perturb_count(_count_people(pending_bins))
            noisy_bins.append(HistogramBin(low, pending_bins[-1].high, noisy_count))
            pending_bins.clear()

        for exact_bin in exact_bins:
            # `target_count` is the number of people that a merged bin needs. It decreases towards
            # the upper tail, where a few people have many of the records.
            target_count = max(
                self._draw_threshold(), min(total_count / _TARGET_BIN_COUNT, remaining_count / 3)
            )
            remaining_count -= exact_bin.person_count
            if exact_bin.person_count >= target_count or not remaining_count:
                # `exact_bin` is large enough alone, or is the last bin. It keeps its own edges, so
                # that a peak is not spread across neighbouring bins. If `pending_bins` have too few
                # people to publish, those people are counted in `exact_bin`.
                if _count_people(pending_bins) >= self._draw_threshold():
                    flush_pending_bins(low=pending_bins[0].low)
                pending_bins.append(exact_bin)
                flush_pending_bins(low=exact_bin.low)
            else:
                pending_bins.append(exact_bin)
                if _count_people(pending_bins) >= target_count:
                    flush_pending_bins(low=pending_bins[0].low)
        return noisy_bins

    def _draw_threshold(self) -> int:
        """Return a random suppression threshold that is at least `MIN_CELL_COUNT`."""
        return MIN_CELL_COUNT + int(min(self._rng.exponential(LAPLACE_SCALE), _MAX_THRESHOLD_NOISE))

    def _perturb_subset_count(self, subset_count: int, total_count: int) -> int:
        """Return the noisy size of a subset of `total_count` people.

        Return 0 if the subset is too small to publish. Return `total_count` if the people outside
        the subset are too few to publish.
        """
        if subset_count < self._draw_threshold():
            return 0
        if total_count - subset_count < self._draw_threshold():
            return total_count
        return min(total_count, self.perturb_count(subset_count))

    def _winsorize_bins(self, bins: HistogramBins) -> HistogramBins:
        """Merge the bins at each end inwards, until the first and last bins have enough people.

        As a result, the histogram's range reveals no individual's extreme value. Return an empty
        list if there are too few people in total.
        """
        person_counts = np.array([bin_.person_count for bin_ in bins])
        first_index = int(np.searchsorted(person_counts.cumsum(), self._draw_threshold()))
        upper_tail_size = int(np.searchsorted(person_counts[::-1].cumsum(), self._draw_threshold()))
        last_index = len(bins) - 1 - upper_tail_size
        if first_index > last_index:
            return []
        clipped_indices = np.arange(len(bins)).clip(first_index, last_index)
        clipped_counts = np.bincount(clipped_indices, person_counts)
        return [
            bins[index]._replace(person_count=int(clipped_counts[index]))
            for index in range(first_index, last_index + 1)
        ]


def _count_people(bins: HistogramBins) -> int:
    return sum(bin_.person_count for bin_ in bins)

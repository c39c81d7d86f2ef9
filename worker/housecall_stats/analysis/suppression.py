"""Decide which subgroups a report may publish.

The rules assume an attacker who knows every published count exactly, in this report and in all
previously approved reports. That assumption is conservative, because
`housecall_worker.egress.report_precision` also adds noise to each count.

A cell is the counts of cases and non-cases in one group. A cell, or a difference between two cells,
is small if it has fewer than MIN_CELL_COUNT patients with a case, or fewer than MIN_CELL_COUNT
patients with a non-case. To suppress a cell is to omit it from the report.

A patient's samples can be in several groups, so numbers of patients do not add up over cells. A sum
of cells is therefore small if MIN_CELL_COUNT - 1 patients could have all of its cases, or all of
its non-cases.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from housecall_core.disclosure import MIN_CELL_COUNT
from housecall_stats.analysis.grouping import NOT_RECORDED, Grouping
from housecall_stats.patients import count_patients, count_patients_by_label

_NEGLIGIBLE_FRACTION = 0.01


class SampleCounts(NamedTuple):
    cases: int
    non_cases: int

    def is_below(self, minimum: SampleCounts) -> bool:
        """Return whether either count is under its value in `minimum`."""
        return self.cases < minimum.cases or self.non_cases < minimum.non_cases


class Cell(BaseModel):
    """The exact counts of one group. The field names are keys in the site store's `reports/`."""

    cases: int
    non_cases: int
    # The number of patients with a case, and with a non-case. A stored cell that lacks these keys
    # has one sample for each patient.
    case_patients: int = Field(default_factory=lambda fields: fields["cases"])
    non_case_patients: int = Field(default_factory=lambda fields: fields["non_cases"])
    shown: bool = True

    @classmethod
    def from_labels(
        cls,
        labels: NDArray[np.bool_],
        patient_ids: NDArray[np.int64] | None = None,
        sample_indexes: NDArray[np.intp] | None = None,
    ) -> Cell:
        """Count the samples at `sample_indexes`, or all samples if `sample_indexes` is None."""
        cases, non_cases = count_patients_by_label(labels, None, sample_indexes)
        case_patients, non_case_patients = count_patients_by_label(
            labels, patient_ids, sample_indexes
        )
        return cls(
            cases=cases,
            non_cases=non_cases,
            case_patients=case_patients,
            non_case_patients=non_case_patients,
        )

    @property
    def is_below_min_count(self) -> bool:
        return min(self.case_patients, self.non_case_patients) < MIN_CELL_COUNT

    def has_small_difference(self, other: Cell) -> bool:
        case_difference = abs(self.case_patients - other.case_patients)
        non_case_difference = abs(self.non_case_patients - other.non_case_patients)
        return min(case_difference, non_case_difference) < MIN_CELL_COUNT

    def was_shown_in(self, previous_cells: Sequence[Cell]) -> bool:
        """Return whether a cell with these counts was published in `previous_cells`."""
        return self.model_copy(update={"shown": True}) in previous_cells


class Disclosure(BaseModel):
    """The cells that one report publishes and suppresses. The counts are exact, and stay on site.

    `everyone` is the whole cohort. `groups` is keyed by attribute, and then by group name.
    """

    everyone: Cell
    groups: dict[str, dict[str, Cell]]
    # Any set of this many cases, or of this many non-cases, has at least MIN_CELL_COUNT patients.
    min_sum: SampleCounts = SampleCounts(MIN_CELL_COUNT, MIN_CELL_COUNT)


def compute_min_sample_count(
    selection: NDArray[np.bool_], patient_ids: NDArray[np.int64] | None
) -> int:
    """Return a count of samples in `selection` that MIN_CELL_COUNT - 1 patients cannot reach."""
    if patient_ids is None:
        return MIN_CELL_COUNT
    sample_counts = np.sort(np.unique_counts(patient_ids[selection]).counts)
    return max(int(sample_counts[-(MIN_CELL_COUNT - 1) :].sum()) + 1, MIN_CELL_COUNT)


def merge_small_missing_group(
    grouping: Grouping, labels: NDArray[np.bool_], *, patient_ids: NDArray[np.int64] | None = None
) -> Grouping:
    """Merge a negligible NOT_RECORDED group into the largest group.

    Without the merge, the NOT_RECORDED group would be suppressed. Its counts could then be derived
    by subtracting the other groups from the total, so a second group would have to be suppressed
    too.
    """
    groups = dict(grouping.groups)
    missing_indexes = groups.pop(NOT_RECORDED, None)
    if (
        missing_indexes is None
        or not groups
        or not Cell.from_labels(labels, patient_ids, missing_indexes).is_below_min_count
    ):
        return grouping
    largest_name = max(groups, key=lambda name: len(groups[name]))
    largest_size = count_patients(groups[largest_name], patient_ids)
    size_limit = max(MIN_CELL_COUNT, _NEGLIGIBLE_FRACTION * largest_size)
    if count_patients(missing_indexes, patient_ids) >= size_limit:
        return grouping
    return replace(
        grouping, groups=groups | {largest_name: np.union1d(groups[largest_name], missing_indexes)}
    )


def decide_disclosure(
    labels: NDArray[np.bool_],
    groupings: Sequence[Grouping],
    previous_disclosures: Sequence[Disclosure] = (),
    *,
    patient_ids: NDArray[np.int64] | None = None,
) -> Disclosure:
    """Decide which cells to publish.

    `previous_disclosures` has one entry for each approved report whose cohort overlaps the cohort
    of `labels`.
    """
    previous_disclosures = [
        disclosure for disclosure in previous_disclosures if disclosure.everyone.shown
    ]
    everyone = _apply_primary_suppression(
        Cell.from_labels(labels, patient_ids),
        [disclosure.everyone for disclosure in previous_disclosures],
    )
    min_sum = SampleCounts(
        *(compute_min_sample_count(selection, patient_ids) for selection in (labels, ~labels))
    )
    # A difference between two reports can consist of either report's samples.
    min_sums = [
        min_sum,
        *(
            SampleCounts(*map(max, min_sum, previous.min_sum, strict=True))
            for previous in previous_disclosures
        ),
    ]
    groups = {}
    for grouping in groupings:
        previous_cell_maps = [
            disclosure.groups.get(grouping.attribute, {}) for disclosure in previous_disclosures
        ]
        cells, candidates = {}, []
        for name, sample_indexes in grouping.groups.items():
            previous_cells = [cell_map[name] for cell_map in previous_cell_maps if name in cell_map]
            cells[name] = cell = _apply_primary_suppression(
                Cell.from_labels(labels, patient_ids, sample_indexes), previous_cells
            )
            # Suppressing a cell that an earlier report published would protect nothing.
            if cell.shown and not cell.was_shown_in(previous_cells):
                candidates.append(cell)
        # Complementary suppression: suppress further cells, smallest first, until no suppressed
        # count can be derived. If `candidates` runs out first, suppress the whole report.
        candidates.sort(key=lambda cell: (cell.cases, cell.non_cases), reverse=True)
        while any(
            _is_disclosed_by_differencing(cells, cell_map, minimum)
            or _is_disclosed_by_total_change(cells, cell_map, minimum)
            for cell_map, minimum in zip(({}, *previous_cell_maps), min_sums, strict=True)
        ):
            if not candidates:
                everyone.shown = False
                break
            candidates.pop().shown = False
        groups[grouping.attribute] = cells
    for cell in (cell for cells in groups.values() for cell in cells.values()):
        cell.shown &= everyone.shown
    return Disclosure(everyone=everyone, groups=groups, min_sum=min_sum)


def _apply_primary_suppression(cell: Cell, previous_cells: Sequence[Cell]) -> Cell:
    """Suppress `cell` if it is small, or if its difference from any of `previous_cells` is small.

    Publishing a cell with a small difference would reveal the few patients who changed, or would
    reveal the previous count if that count was suppressed. A cell that was already published with
    the same counts stays published.
    """
    has_small_change = any(map(cell.has_small_difference, previous_cells))
    cell.shown = cell.was_shown_in(previous_cells) or not (
        cell.is_below_min_count or has_small_change
    )
    return cell


def _is_disclosed_by_differencing(
    current: dict[str, Cell], previous: dict[str, Cell], min_sum: SampleCounts
) -> bool:
    """Return whether subtraction reveals one suppressed cell, or a small sum of suppressed cells.

    In each report, the whole cohort's counts minus the published cells give the sum of the
    suppressed cells. A reader can subtract one report's sum from the other's. A cell cancels out of
    that difference if both reports suppress it and its counts are unchanged.
    """
    uncancelled = [
        [cell for name, cell in cells.items() if not cell.shown and other_cells.get(name) != cell]
        for cells, other_cells in ((current, previous), (previous, current))
    ]
    if all(uncancelled) or not any(uncancelled):
        return False
    remainder = uncancelled[0] or uncancelled[1]
    return len(remainder) == 1 or _sum_cells(remainder).is_below(min_sum)


def _is_disclosed_by_total_change(
    current: dict[str, Cell], previous: dict[str, Cell], min_sum: SampleCounts
) -> bool:
    """Return whether the sum of the suppressed cells has a small nonzero change between reports.

    A reader can derive that change: it is the change in the whole cohort's counts minus the change
    in the published cells.
    """
    suppressed_names = [
        {name for name, cell in cells.items() if not cell.shown} for cells in (current, previous)
    ]
    for names in (
        [suppressed_names[0] | suppressed_names[1]]
        if suppressed_names[0] & suppressed_names[1]
        else suppressed_names
    ):
        current_sum, previous_sum = (
            _sum_cells([cells[name] for name in names & cells.keys()])
            for cells in (current, previous)
        )
        change = SampleCounts(
            abs(current_sum.cases - previous_sum.cases),
            abs(current_sum.non_cases - previous_sum.non_cases),
        )
        if any(change) and change.is_below(min_sum):
            return True
    return False


def _sum_cells(cells: Sequence[Cell]) -> SampleCounts:
    return SampleCounts(
        cases=sum(cell.cases for cell in cells), non_cases=sum(cell.non_cases for cell in cells)
    )

"""Decide which groups of a partition a report may show, and combine two partitions' counts.

A reader can add the training and evaluation counts of a report. If patients change partition
between two reports, that sum can reveal a small group that neither partition reveals alone.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from housecall_core.gold_standard import GoldStandard
from housecall_stats.analysis import suppression
from housecall_stats.analysis.grouping import Grouping
from housecall_stats.analysis.suppression import Cell, Disclosure, SampleCounts

_EMPTY_CELL = Cell(cases=0, non_cases=0)


@dataclass(frozen=True)
class PartitionDescription:
    gold_standard: GoldStandard
    groupings: list[Grouping]
    disclosure: Disclosure


def describe_partition(
    gold_standard: GoldStandard,
    groupings: Sequence[Grouping],
    previous_disclosures: Sequence[Disclosure] = (),
    *,
    is_exact: bool = False,
) -> PartitionDescription:
    """Apply the suppression rules to `groupings`. With `is_exact`, show every group unchanged."""
    labels, patient_ids = gold_standard.labels, gold_standard.patient_ids
    if not is_exact:
        groupings = [
            suppression.merge_small_missing_group(grouping, labels, patient_ids=patient_ids)
            for grouping in groupings
        ]
    disclosure = suppression.decide_disclosure(
        labels, groupings, previous_disclosures, patient_ids=patient_ids
    )
    if is_exact:
        disclosure.everyone.shown = True
        for cell in (cell for cells in disclosure.groups.values() for cell in cells.values()):
            cell.shown = True
    return PartitionDescription(gold_standard, list(groupings), disclosure)


def add_disclosures(first: Disclosure, second: Disclosure) -> Disclosure:
    """Return the counts that a reader gets by adding those of two disjoint cohorts."""
    return _combine_disclosures(first, second, operator.add)


def subtract_disclosures(total: Disclosure, part: Disclosure) -> Disclosure:
    """Return the counts that a reader gets by subtracting `part` from `total`."""
    return _combine_disclosures(total, part, operator.sub)


def _combine_disclosures(
    first: Disclosure, second: Disclosure, combine: Callable[[int, int], int]
) -> Disclosure:
    def combine_cells(left: Cell, right: Cell) -> Cell:
        counts = left.model_dump(exclude={"shown"})
        cell = Cell(**{key: combine(count, getattr(right, key)) for key, count in counts.items()})
        # A later report may repeat a shown cell, so a small cell must not count as shown.
        cell.shown = left.shown and right.shown and not cell.is_below_min_count
        return cell

    groups = {}
    for attribute in first.groups.keys() & second.groups.keys():
        left_cells, right_cells = first.groups[attribute], second.groups[attribute]
        groups[attribute] = {
            name: combine_cells(
                left_cells.get(name, _EMPTY_CELL), right_cells.get(name, _EMPTY_CELL)
            )
            for name in left_cells | right_cells
        }
    return Disclosure(
        everyone=combine_cells(first.everyone, second.everyone),
        groups=groups,
        min_sum=SampleCounts(*map(max, first.min_sum, second.min_sum, strict=True)),
    )

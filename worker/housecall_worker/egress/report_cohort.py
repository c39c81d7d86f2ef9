"""Builds a report's tables of counts: partitions, characteristics, subgroups and attrition.

Each group of patients gets one noisy count. Every table that shows the group repeats that count,
and every total is a sum of such counts, so comparing tables does not reduce the noise.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from housecall_core.formatting import build_natural_sort_key
from housecall_data.cohorts.attrition import AttritionStep
from housecall_stats.analysis.attrition import AttritionDisclosure, Removal, merge_attrition_steps
from housecall_stats.analysis.grouping import NOT_RECORDED
from housecall_stats.analysis.partitions import PartitionDescription
from housecall_worker.egress.report_precision import ReportPrecision, ReportRow

_DATE_PATTERN = r"\d{4}-\d\d-\d\d"
# These rules remove the patients of other data versions. A reader can take the number of those
# patients from the reports on those versions.
_DERIVABLE_RULES = ("evaluated in an earlier version", "kept for the final phase")
# Replacements for the stored rule names that refer to the syntax of a question's file. The numbers
# are those that `describe_question` gives to requirements and exclusions.
_RULE_WORDINGS = {
    r"by require (\d+)": r"requirement \1 not met",
    r"by exclude (\d+)": r"exclusion \1",
    r"outside the ages": "outside the age limits",
}


@dataclass(frozen=True)
class CohortAttrition:
    """A data version's attrition table, and the steps into which a report merges its rules."""

    rows: Sequence[AttritionStep]
    disclosure: AttritionDisclosure
    # A secret that is the same for every data version of the challenge.
    noise_key: bytes


def describe_attrition(
    rows: Sequence[AttritionStep],
    previous_disclosures: Sequence[AttritionDisclosure],
    *,
    noise_key: bytes,
    is_exact: bool,
) -> CohortAttrition:
    """Merge the rules in `rows` into steps. With `is_exact`, each rule is a step."""
    removals = {
        _get_rule_key(after): Removal(before.people - after.people, before.samples - after.samples)
        for before, after in pairwise(rows)
    }
    disclosure = merge_attrition_steps(
        removals, previous_disclosures, derivable_rules=_DERIVABLE_RULES
    )
    if is_exact:
        disclosure.steps = [[rule] for rule in removals]
    return CohortAttrition(rows, disclosure, noise_key)


def build_partition_rows(
    partitions: Mapping[str, PartitionDescription], precision: ReportPrecision
) -> list[ReportRow]:
    rows = []
    for name, partition in partitions.items():
        gold_standard = partition.gold_standard
        counts = precision.count_by_label(gold_standard)
        patient_count = sample_count = sum(counts.values())
        if gold_standard.patient_ids is not None:
            patient_ids = np.unique(gold_standard.patient_ids)
            noise_key = b"patients" + np.sort(gold_standard.person_ids).tobytes()
            # Noise could otherwise give more patients than samples.
            patient_count = min(precision.round_count(len(patient_ids), noise_key), sample_count)
        rows.append(
            {"partition": name, "patients": patient_count, "samples": sample_count} | counts
        )
    return rows


def build_group_rows(
    partition: PartitionDescription, precision: ReportPrecision
) -> list[ReportRow]:
    """Return the size of each subgroup that may be shown, and blank rows for the others.

    A suppressed group has patients, but may not be shown. Revealing that it has patients could
    expose one person, so it must look the same as an empty group. If an attribute has a suppressed
    group, the attribute's blank rows depend on the source of its group names:

    - If the analysis settings define the names (`declared_group_names`), each name that is not
      shown gets a blank row, whether or not its group has patients.
    - If the names come from the data, one blank row with no name replaces all suppressed groups.
    """
    rows = []
    for grouping in partition.groupings:
        cells = partition.disclosure.groups[grouping.attribute]
        sizes: dict[str | None, ReportRow] = {
            name: precision.count_by_label(partition.gold_standard, indices)
            for name, indices in grouping.groups.items()
            if cells[name].shown
        }
        if len(sizes) < len(cells):
            for declared_name in grouping.declared_group_names or (None,):
                sizes.setdefault(declared_name, {"cases": None, "non_cases": None})
        rows += [
            {"attribute": grouping.attribute, "group": name, "suppressed": size["cases"] is None}
            | size
            for name, size in sizes.items()
        ]
    return rows


def build_characteristic_rows(
    partitions: Mapping[str, PartitionDescription], precision: ReportPrecision
) -> list[ReportRow]:
    """Return a row for each group and partition, if some partition may show that group.

    The counts are None where the group is suppressed or empty. `percent` is the group's share of
    the partition, computed from the published counts.
    """
    declared_names = {
        grouping.attribute: grouping.declared_group_names
        for partition in partitions.values()
        for grouping in partition.groupings
    }
    group_rows = {
        (row["attribute"], row["group"], name): row
        for name, partition in partitions.items()
        for row in build_group_rows(partition, precision)
        if not row["suppressed"]
    }
    totals = {
        name: sum(precision.count_by_label(partition.gold_standard).values())
        for name, partition in partitions.items()
    }
    rows = []
    for attribute, ordered_names in declared_names.items():
        shown_names = {group for key, group, _ in group_rows if key == attribute}
        for group in ordered_names or sorted(
            shown_names, key=lambda name: (name == NOT_RECORDED, build_natural_sort_key(name))
        ):
            for name in partitions if group in shown_names else ():
                row = dict.fromkeys(["samples", "percent", "cases"])
                if counts := group_rows.get((attribute, group, name)):
                    sample_count = counts["cases"] + counts["non_cases"]
                    percent = min(100 * sample_count / totals[name], 100)
                    row = {
                        "samples": sample_count,
                        "percent": round(percent, 1 if precision.is_exact else None),
                        "cases": counts["cases"],
                    }
                rows.append({"attribute": attribute, "group": group, "partition": name} | row)
    return rows


def build_attrition_rows(
    attrition: CohortAttrition, partition_rows: Sequence[ReportRow], precision: ReportPrecision
) -> list[ReportRow]:
    """Return the patients and samples that each step removes, and those that remain after it.

    The first row has no rules, and gives the counts before any step. The result is empty if no step
    may be published.
    """
    rule_texts = {_get_rule_key(row): _format_rule(row.rule) for row in attrition.rows}
    patient_count = sum(row["patients"] for row in partition_rows)
    sample_count = sum(row["samples"] for row in partition_rows)
    has_several_samples = any(row.samples != row.people for row in attrition.rows)
    rows = []
    # The steps are added to the partitions' published counts, from the last step to the first.
    for rules in reversed(attrition.disclosure.steps):
        removal = attrition.disclosure.sum_removals(rules)
        noise_key = attrition.noise_key + repr((rules, *removal)).encode()
        removed_patients = removed_samples = precision.round_count(removal.patients, noise_key)
        if has_several_samples:
            # The noise should scale with the most samples of one patient. The attrition table lacks
            # that number, so the mean number of samples for a patient replaces it.
            sensitivity = -(-attrition.rows[0].samples // attrition.rows[0].people)
            removed_samples = max(
                precision.round_count(removal.samples, noise_key + b"s", sensitivity=sensitivity),
                removed_patients,
            )
        rows.append(
            {
                "rules": "; ".join(rule_texts[rule] for rule in rules),
                "removed_patients": removed_patients,
                "removed_samples": removed_samples,
                "patients": patient_count,
                "samples": sample_count,
            }
        )
        patient_count += removed_patients
        sample_count += removed_samples
    if not rows:
        return []
    first_row = dict.fromkeys(rows[0]) | {"patients": patient_count, "samples": sample_count}
    return [first_row, *reversed(rows)]


def _get_rule_key(row: AttritionStep) -> str:
    """Return the rule's name without its date, which differs between data versions."""
    return re.sub(_DATE_PATTERN, "DATE", row.rule)


def _format_rule(rule: str) -> str:
    for pattern, wording in _RULE_WORDINGS.items():
        if match := re.fullmatch(pattern, rule):
            return match.expand(wording)
    return rule

"""Print the summary of a split, as text or as JSON."""

from collections.abc import Sequence
from itertools import pairwise

from housecall_cli.output.console import print_stdout, print_table
from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.splitting.service import SplitSummary


def serialize_split_summary(summary: SplitSummary) -> dict[str, object]:
    """Return the keys that `data split --json` and `data release --json` share."""
    return {
        "training": summary.training.model_dump(),
        "evaluation": summary.evaluation.model_dump(),
        "as_of": summary.as_of.isoformat() if summary.as_of else None,
        "left_out": summary.exclusion_counts,
        "attrition": summary.attrition,
        "problems": summary.findings,
    }


def print_split_summary(summary: SplitSummary) -> None:
    """Print the as-of date, the attrition table, and the size of each partition."""
    if summary.as_of:
        print_stdout(f"As of {summary.as_of}.")
    print_attrition(summary.attrition)
    for label, size in (("Training", summary.training), ("Evaluation", summary.evaluation)):
        samples_text = "" if size.samples is None else f"{size.samples:,} samples of "
        batches_text = f" Batches: {size.batches:,}." if size.batches else ""
        cases_text = "them" if size.samples is None else "the samples"
        print_stdout(
            f"{label}: {samples_text}{size.people:,} people, {size.cases:,} of {cases_text} cases "
            f"({size.prevalence:.1%}).{batches_text}"
        )


def print_attrition(steps: Sequence[AttritionStep]) -> None:
    """Print each rule, how many samples it removes, and how many samples, people and cases remain.

    The column of samples is omitted if each person has one sample.
    """
    if not steps:
        return
    columns = {
        "Rule": [step.rule for step in steps],
        "Left out": ["", *(f"{old.samples - new.samples:,}" for old, new in pairwise(steps))],
        "Samples": [f"{step.samples:,}" for step in steps],
        "People": [f"{step.people:,}" for step in steps],
        "Cases": [f"{step.cases:,}" for step in steps],
    }
    if columns["Samples"] == columns["People"]:
        del columns["Samples"]
    print_table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])

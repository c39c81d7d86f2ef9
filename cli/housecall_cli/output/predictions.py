"""Formats the summary of `housecall predict`, as text or as JSON."""

from pathlib import Path

from housecall_cli.output.console import print_stdout, print_table
from housecall_worker.deployment.input_drift import FeatureShift, InputDrift
from housecall_worker.deployment.prediction import PredictionSummary
from housecall_worker.deployment.predictors import Predictor

_MAX_PRINTED_SHIFT_COUNT = 10


def serialize_prediction_summary(
    summary: PredictionSummary, predictor: Predictor, output_path: Path
) -> dict[str, object]:
    cohort = summary.cohort
    return {
        "file": str(output_path),
        "challenge": predictor.version.challenge,
        "version": predictor.version.name,
        "models": [model.audit_details for model in predictor.models],
        "as_of": cohort.as_of,
        "people": cohort.samples["source_person_id"].n_unique(),
        "samples": len(cohort.samples),
        "left_out": cohort.exclusion_counts,
        "problems": cohort.findings,
        "drift": summary.drifts,
    }


def print_prediction_summary(
    summary: PredictionSummary, predictor: Predictor, output_path: Path
) -> None:
    cohort = summary.cohort
    person_count = cohort.samples["source_person_id"].n_unique()
    as_of_suffix = f", as of {cohort.as_of}" if cohort.as_of else ""
    print_stdout(
        f"Scored {len(cohort.samples):,} samples of {person_count:,} people{as_of_suffix}, with "
        f"{predictor.description}."
    )
    for rule, count in cohort.exclusion_counts.items():
        print_stdout(f"  Left out: {count:,} ({rule})")
    for drift in summary.drifts:
        _print_drift(drift)
    print_stdout(f"The scores are in {output_path}. It is patient data, and only you can read it.")


def _print_drift(drift: InputDrift) -> None:
    print_stdout(
        f"Drift from the training data of {drift.since}: {drift.new_concepts:,} concepts are new, "
        f"and {drift.lost_concepts:,} do not occur."
    )
    if not drift.shifts:
        print_stdout("No table, concept, measured value or age has a large and significant shift.")
        return
    print_table(
        ["Feature", "Training", "New"], map(_format_shift, drift.shifts[:_MAX_PRINTED_SHIFT_COUNT])
    )
    if (omitted_count := len(drift.shifts) - _MAX_PRINTED_SHIFT_COUNT) > 0:
        print_stdout(f"--json also lists {omitted_count:,} smaller shifts.")


def _format_shift(shift: FeatureShift) -> list[str]:
    name = shift.source
    if shift.concept_id is not None:
        name += f" {shift.concept_id}" + (f" ({shift.concept_name})" if shift.concept_name else "")
    if shift.statistic == "median":
        return [f"{name}, median", f"{shift.training:.4g}", f"{shift.new:.4g}"]
    if shift.concept_id is None:
        name += ", any record"
    return [name, f"{shift.training:.1%}", f"{shift.new:.1%}"]

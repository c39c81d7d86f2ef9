"""Formats data versions and the review of a release, as text or as JSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter

from housecall_cli.output.console import format_local_time, print_stdout, print_table
from housecall_cli.output.splits import print_split_summary, serialize_split_summary
from housecall_core.analysis_spec import AnalysisSpec
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.splitting.service import SplitSummary
from housecall_worker.releases.catalog import VersionStatus
from housecall_worker.releases.drift import PatientChanges, VersionComparison
from housecall_worker.releases.precision import TYPICAL_AUROC, estimate_precision
from housecall_worker.store.data_version import DataVersion

# The keys of version.json that commands print unchanged. `seed` is omitted, because the seed of the
# resamples is secret.
_PRINTED_METADATA_KEYS = {
    "synthetic",
    "for_dry_runs",
    "phase",
    "final",
    "training",
    "evaluation",
    "released_at",
}


def serialize_version_status(status: VersionStatus) -> dict[str, object]:
    """Return one row of `data list`. Its keys are JSON keys and table headings."""
    version, metadata = status.version, status.version.metadata
    return {
        "name": version.name,
        "released": f"{metadata.released_at:%Y-%m-%d}",
        "data": _format_data_kind(version),
        "use": "dry runs" if metadata.for_dry_runs else metadata.phase or "board",
        "people": metadata.training.people + metadata.evaluation.people,
        "current": status.is_current,
        "withdrawn": version.is_withdrawn,
        "purged": version.is_purged,
    }


def print_version_table(rows: Sequence[Mapping[str, object]], challenge_name: str) -> None:
    if not rows:
        print_stdout(f"This site has released nothing to {challenge_name}.")
        return
    print_table(
        [key.capitalize() for key in rows[0]],
        [[_format_cell(value) for value in row.values()] for row in rows],
    )


def serialize_release_review(
    summary: SplitSummary, comparison: VersionComparison | None, analysis: AnalysisSpec
) -> dict[str, Any]:
    precision = estimate_precision(summary.evaluation, analysis)
    return {
        **serialize_split_summary(summary),
        "change": TypeAdapter(VersionComparison | None).dump_python(
            comparison, mode="json", exclude={"patients"}
        ),
        "patients": _get_patient_changes(summary, comparison),
        "resolution": {
            "auroc_width": precision.auroc_interval_width,
            "sensitivity_width": precision.sensitivity_interval_width,
            "charts_needed": precision.required_sample_size,
        },
    }


def print_release_review(
    summary: SplitSummary,
    comparison: VersionComparison | None,
    analysis: AnalysisSpec,
    *,
    for_dry_runs: bool,
) -> None:
    """Print the partition sizes, the precision of scores, and the change since the last version."""
    print_split_summary(summary)
    if not for_dry_runs:
        _print_precision(summary.evaluation, analysis)
    if comparison:
        _print_comparison(summary, comparison)
    else:
        print_stdout(f"First version: {_format_patient_changes(summary, None)}")


def serialize_version_metadata(version: DataVersion) -> dict[str, Any]:
    """Return the keys that `data release --json` and `data show --json` share."""
    return {
        "name": version.name,
        "digest": version.metadata.digest,
        **version.metadata.model_dump(mode="json", include=_PRINTED_METADATA_KEYS),
        "pseudonymized": version.metadata.pseudonymization is not None,
    }


def serialize_version_details(version: DataVersion) -> dict[str, Any]:
    provenance = version.metadata.provenance
    return {
        **serialize_version_metadata(version),
        "provenance": provenance and json.loads(provenance.model_dump_json()),
    }


def print_version_details(version: DataVersion) -> None:
    """Print a version's kind and digest, and the record of how it was made."""
    metadata, provenance = version.metadata, version.metadata.provenance
    print_stdout(
        f"{version.name} was released to {version.challenge} on "
        f"{format_local_time(metadata.released_at)}, as {_format_data_use(version)}."
    )
    print_stdout(f"Digest: {metadata.digest}")
    if version.is_purged:
        print_stdout("Its patient data is deleted.")
    elif metadata.pseudonymization:
        print_stdout("Its person ids are pseudonyms.")
    elif version.needs_migration:
        print_stdout("No submission can run on it until a worker replaces its ids with pseudonyms.")
    if provenance is None:
        print_split_summary(SplitSummary(metadata.training, metadata.evaluation))
        print_stdout("It was released in format 1, which records no question and no source.")
        return
    print_split_summary(
        SplitSummary(
            metadata.training,
            metadata.evaluation,
            as_of=provenance.as_of,
            attrition=provenance.attrition,
        )
    )
    if provenance.question is None:
        print_stdout("It was released without a question.")
    else:
        print_stdout(f"Question, under the {provenance.contract} contract:")
        for line in _format_question_lines(provenance.question):
            print_stdout(f"  {line}")
    print_stdout("SHA-256 of the source files:")
    for name, file_hash in provenance.source_files.items():
        print_stdout(f"  {file_hash}  {name}")


def format_release_result(version: DataVersion, challenge_name: str, *, check_only: bool) -> str:
    return (
        f"{version.name} {'would be' if check_only else 'is'} released to {challenge_name}, "
        f"as {_format_data_use(version)}."
    )


def _format_question_lines(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield `key = value` for each setting of a stored question, with dotted keys."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _format_question_lines(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            for number, item in enumerate(value, start=1):
                yield from _format_question_lines(item, f"{prefix}{key}[{number}].")
        elif key == "days":
            yield f"{prefix}{key} = [{', '.join(f'{float(day):g}' for day in value)}]"
        else:
            yield f"{prefix}{key} = {json.dumps(value, ensure_ascii=False)}"


def _format_data_use(version: DataVersion) -> str:
    if version.metadata.for_dry_runs:
        purpose = "dry runs"
    elif version.metadata.phase:
        purpose = f"the phase {version.metadata.phase}"
    else:
        purpose = "hidden runs"
    return f"{_format_data_kind(version)} data for {purpose}"


def _format_data_kind(version: DataVersion) -> str:
    return "synthetic" if version.metadata.synthetic else "real"


def _format_cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else ""
    return value


def _print_precision(evaluation_size: PartitionSize, analysis: AnalysisSpec) -> None:
    precision = estimate_precision(evaluation_size, analysis)
    noun = "cases" if evaluation_size.samples is None else "patients who have a case"
    print_stdout(
        f"With {evaluation_size.case_patient_count:,} evaluation {noun}, a 95% interval is about "
        f"{precision.auroc_interval_width:.3f} wide for an AUROC of {TYPICAL_AUROC}, and "
        f"{precision.sensitivity_interval_width:.3f} for a sensitivity of "
        f"{analysis.expected_sensitivity:g}."
    )
    print_stdout(
        f"A width of {analysis.interval_width:g} for that sensitivity needs "
        f"{precision.required_sample_size:,} labelled patients at this prevalence. "
        f"There are {evaluation_size.people:,}."
    )


def _get_patient_changes(
    summary: SplitSummary, comparison: VersionComparison | None
) -> PatientChanges | None:
    if comparison:
        return comparison.patients
    patient_count = summary.training.people + summary.evaluation.people
    return PatientChanges(joined=patient_count, left=0, seen_before=0)


def _format_patient_changes(summary: SplitSummary, comparison: VersionComparison | None) -> str:
    changes = _get_patient_changes(summary, comparison)
    if changes is None:
        return "The numbers of patients who joined and left are unknown."
    text = f"{changes.joined:,} patients joined, and {changes.left:,} left."
    if comparison and changes.seen_before is not None:
        text += (
            f" {changes.seen_before:,} of the {summary.evaluation.people:,} evaluation patients "
            "are in an earlier version."
        )
    return text


def _print_comparison(summary: SplitSummary, comparison: VersionComparison) -> None:
    print_stdout(f"Since {comparison.since}:")
    print_stdout(f"  {_format_patient_changes(summary, comparison)}")
    for label, old_size, new_size in (
        ("Training", comparison.training, summary.training),
        ("Evaluation", comparison.evaluation, summary.evaluation),
    ):
        print_stdout(
            f"  {label}: {new_size.people - old_size.people:+,} people, "
            f"{new_size.cases - old_size.cases:+,} cases; "
            f"prevalence from {old_size.prevalence:.1%} to {new_size.prevalence:.1%}."
        )
    drift = comparison.drift
    if drift is None:
        print_stdout(f"  Drift is unknown, because {comparison.since} was purged.")
        return
    print_stdout(
        f"  Drift: {drift.new_concepts:,} concepts are new, "
        f"and {drift.lost_concepts:,} no longer occur."
    )
    for shift in drift.largest_shifts:
        print_stdout(f"    {shift.concept}: from {shift.before:.1%} to {shift.after:.1%} of people")

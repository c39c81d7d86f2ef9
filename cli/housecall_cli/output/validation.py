"""Print the validation report of an export, as text or as JSON."""

from housecall_cli.output.console import print_stdout, print_table
from housecall_cli.output.splits import print_attrition
from housecall_data.validation.service import ValidationReport


def serialize_validation_report(report: ValidationReport) -> dict[str, object]:
    return {
        "tables": {table: {"rows": row_count} for table, row_count in report.row_counts.items()},
        "problems": report.issues,
        "as_of": report.as_of,
        "attrition": report.attrition,
    }


def print_validation_report(report: ValidationReport) -> None:
    """Print the row counts and the attrition table, then the warnings, and last the errors."""
    print_table(
        ["Table", "Rows"],
        [[table, f"{row_count:,}"] for table, row_count in report.row_counts.items()],
    )
    if report.as_of:
        print_stdout(f"\nAs of {report.as_of}.")
    print_attrition(report.attrition)
    for finding in sorted(report.issues, key=lambda finding: finding.severity == "error"):
        print_stdout(f"{finding.severity.capitalize()}: {finding.message}")
    if report.error_count:
        print_stdout(f"Errors to fix: {report.error_count:,}.")
    elif report.attrition:
        print_stdout("No errors: the export can be split for this question.")
    else:
        print_stdout("No errors in the export. To check a question against it, add --question.")

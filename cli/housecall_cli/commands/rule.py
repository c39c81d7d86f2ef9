"""`housecall rule`: reviews and exports the case definition that a hidden run learned."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from housecall_cli.output.console import JsonFlag, emit_result, print_stderr
from housecall_cli.settings import load_settings
from housecall_core.disclosure import COUNT_ROUNDING_MULTIPLE, MIN_CELL_COUNT
from housecall_models.case_definition.rules import Rule
from housecall_worker.egress.case_definition import export_rule
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore


def export_case_definition(
    submission_id: Annotated[
        int, typer.Argument(metavar="SUBMISSION", help="The submission's number.")
    ],
    version_name: Annotated[
        str | None,
        typer.Option(
            "--version",
            metavar="NAME",
            help="The data version. By default, the newest that the submission was trained on.",
        ),
    ] = None,
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="A new file.")] = Path(
        "rule.json"
    ),
    as_json: JsonFlag = False,
) -> None:
    """Review the case definition that a hidden run learned, and export it if you approve."""

    def confirm_export(version: DataVersion, text: str) -> None:
        print_stderr(
            f"Submission {submission_id} learned this rule on {version.name}. "
            "The exported file would contain only this:"
        )
        print_stderr(text)
        print_stderr(
            f"Counts are rounded to a multiple of {COUNT_ROUNDING_MULTIPLE}, "
            f"and null means fewer than {MIN_CELL_COUNT}."
        )
        typer.confirm(f"Write the rule to {output_path}?", abort=True, err=True)

    exported_rule = export_rule(
        SiteStore(load_settings().store_directory),
        submission_id,
        output_path,
        version_name=version_name,
        format_rule=_format_rule,
        require_approval=confirm_export,
    )
    emit_result(
        {"file": str(output_path), "rule": exported_rule},
        f"Written to {output_path}. Nothing was sent.",
        as_json=as_json,
    )


def _format_rule(rule_fields: Mapping[str, Any], concept_names: Mapping[str, str]) -> str:
    return Rule.from_json(rule_fields).format_description(concept_names)

"""`housecall data profile`: exports noisy aggregate counts of a data set."""

from pathlib import Path
from typing import Annotated

import typer

from housecall_cli.commands.encoding_option import EncodingOption
from housecall_cli.commands.source_options import SOURCE_HELP, open_export
from housecall_cli.output.console import ChallengeOption, JsonFlag, emit_result, print_stderr
from housecall_cli.settings import load_settings
from housecall_core.files import path_exists
from housecall_worker.egress.audit_log import check_export_path_unused
from housecall_worker.egress.profile import export_profile, find_version_to_profile
from housecall_worker.store.site_store import SiteStore


def write_profile(
    source: Annotated[
        str, typer.Argument(metavar="SOURCE", help=f"{SOURCE_HELP} Or a split or a data version.")
    ],
    output_path: Annotated[Path, typer.Option("--out", metavar="FILE", help="A new file.")] = Path(
        "profile.json"
    ),
    challenge_name: ChallengeOption = None,
    encoding: EncodingOption = "utf-8",
    as_json: JsonFlag = False,
) -> None:
    """Write the aggregates from which `housecall synth --like` makes a twin. Nothing is sent."""
    check_export_path_unused(output_path)
    store = SiteStore(load_settings().store_directory)
    is_version_name = any(version.name == source for version in store.list_versions())
    if is_version_name and not path_exists(Path(source)):
        source = str(find_version_to_profile(store, challenge_name, source).directory)
    with open_export(source, None, store.root) as source_path:
        profile = export_profile(
            store, source_path, output_path, log_progress=print_stderr, encoding=encoding
        )
    concept_count = sum(len(table.concepts) for table in profile.tables.values())
    emit_result(
        {"profile": str(output_path), "people": profile.people, "concepts": concept_count},
        f"{output_path} describes about {profile.people:,} people and {concept_count:,} concepts.\n"
        "Nothing was sent. Read the file, and share it only if you approve all of its content.",
        as_json=as_json,
    )

"""Asks the server about hidden runs whose results the site stores."""

from collections.abc import Sequence
from itertools import batched

from housecall_core.schemas.reports import ReportManifestRequest
from housecall_core.schemas.stored_models import (
    MAX_REQUESTED_RUN_COUNT,
    EnsembleManifest,
    RunDescription,
    RunDescriptionRequest,
)
from housecall_worker.egress.client import ServerClient
from housecall_worker.store import run_results
from housecall_worker.store.site_store import SiteStore


def fetch_run_descriptions(
    server_client: ServerClient, run_ids: Sequence[str]
) -> dict[str, RunDescription]:
    """Return the descriptions by run ID. A run that the server does not know is omitted."""
    descriptions = (
        RunDescription.model_validate(fields)
        for batch in batched(run_ids, MAX_REQUESTED_RUN_COUNT, strict=False)
        for fields in server_client.send_message("/models", RunDescriptionRequest(runs=list(batch)))
    )
    return {description.run: description for description in descriptions}


def backfill_run_settings(store: SiteStore, server_client: ServerClient) -> None:
    """Store the settings of each trained model that was saved without them, as 0.3.0 did."""
    runs = run_results.list_models_without_settings(store)
    descriptions = fetch_run_descriptions(server_client, [run.run_id for run in runs])
    for run in runs:
        description = descriptions.get(run.run_id)
        run_results.write_run_settings(run.directory, description.settings if description else None)


def fetch_ensemble_manifest(
    server_client: ServerClient, challenge: str, version_name: str | None
) -> EnsembleManifest:
    """Fetch the approved ensemble of `version_name`, by default the site's latest ensemble."""
    request = ReportManifestRequest(challenge=challenge, version=version_name)
    return EnsembleManifest.model_validate(
        server_client.send_message("/ensembles/manifest", request)
    )

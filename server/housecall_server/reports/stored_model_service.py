"""The service functions with which a site uses the models that its hidden runs have stored."""

from sqlmodel import col, select

from housecall_core.schemas.reports import ReportManifestRequest
from housecall_core.schemas.stored_models import (
    EnsembleCandidate,
    EnsembleManifest,
    RunDescription,
    RunDescriptionRequest,
    RunSettings,
)
from housecall_core.states import RunKind, RunState
from housecall_server.accounts.authorization import require_site_id
from housecall_server.accounts.principal import Principal
from housecall_server.challenges import repository as challenge_repository
from housecall_server.errors import ConflictError, NotFoundError
from housecall_server.infrastructure.unit_of_work import UnitOfWork
from housecall_server.leaderboards.ensembles import find_leaderboard_ensemble
from housecall_server.models.reports import Ensemble
from housecall_server.models.runs import Run
from housecall_server.registry import images
from housecall_server.registry.blob_store import BlobStore
from housecall_server.reports.manifest import list_reportable_versions
from housecall_server.runs import dispatch, lifecycle
from housecall_server.visibility import build_visibly_scored_filter


def describe_runs(
    unit_of_work: UnitOfWork, principal: Principal, request: RunDescriptionRequest
) -> list[RunDescription]:
    """Describe each requested run. A name that is not one of the site's hidden runs is omitted."""
    site_id = require_site_id(principal)
    query = select(Run).where(
        col(Run.name).in_(request.runs), Run.site_id == site_id, Run.kind == RunKind.HIDDEN
    )
    with unit_of_work.begin_read() as transaction:
        visible_runs_query = query.where(build_visibly_scored_filter(transaction.now))
        visible_run_ids = {run.id for run in transaction.session.exec(visible_runs_query)}
        return [
            RunDescription(
                run=run.name,
                settings=RunSettings(**dict(dispatch.build_assignment(transaction.session, run))),
                team=run.submission.team.name,
                description=run.submission.description,
                is_score_public=run.id in visible_run_ids and not run.version.sealed,
            )
            for run in transaction.session.exec(query).all()
        ]


def authorize_model_blob_download(
    unit_of_work: UnitOfWork,
    principal: Principal,
    blob_store: BlobStore,
    run_name: str,
    digest: str,
) -> None:
    """Raise NotFoundError unless the blob is in the image of a run that may have a stored model."""
    site_id = require_site_id(principal)
    with unit_of_work.begin_read() as transaction:
        run = lifecycle.get_site_run(transaction.session, site_id, run_name)
    image_digest = run.submission.image
    # A run can store its model at the site before a cancellation reaches the worker.
    may_have_model = run.state is RunState.SCORED or (run.cancelled and run.attempt > 0)
    if (
        run.kind is not RunKind.HIDDEN
        or not may_have_model
        or not image_digest
        or digest not in images.read_image_blob_digests(blob_store, image_digest)
    ):
        raise NotFoundError(f"Blob {digest} is not part of the image of a scored hidden run.")


def get_ensemble_manifest(
    unit_of_work: UnitOfWork, principal: Principal, request: ReportManifestRequest
) -> EnsembleManifest:
    """Return the approved ensemble of `request.version`, by default the site's latest ensemble."""
    site_id = require_site_id(principal)
    with unit_of_work.begin_read() as transaction:
        session, now = transaction.session, transaction.now
        challenge = challenge_repository.get_challenge_for_site(session, site_id, request.challenge)
        versions = [
            version
            for version in list_reportable_versions(session, challenge, site_id, now)
            if request.version in (None, version.name)
            and find_leaderboard_ensemble(session, version, now)
        ]
        if not versions:
            version_suffix = f" on the data version {request.version}" if request.version else ""
            raise ConflictError(
                f"{challenge.name} has no approved ensemble{version_suffix}. To approve an "
                "ensemble, run `housecall ensemble --send`."
            )
        version = versions[-1]
        ensemble = session.get_one(Ensemble, version.id)
        runs = session.exec(select(Run).where(col(Run.name).in_(ensemble.runs)))
        return EnsembleManifest(
            version=version.name,
            digest=version.digest,
            method=ensemble.method,
            teams=ensemble.teams,
            candidates=[
                EnsembleCandidate(submission=run.submission_id, run=run.name, attempt=run.attempt)
                for run in sorted(runs, key=lambda run: ensemble.runs.index(run.name))
            ],
        )

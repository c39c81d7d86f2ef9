"""Rebuilds an approved ensemble from the stored predictions of its data version."""

from housecall_core.errors import InputError
from housecall_stats.analysis.ensemble import EnsembleConfig
from housecall_stats.analysis.fitted_ensemble import fit_ensemble
from housecall_stats.analysis.study import Study, StudySubmission
from housecall_worker.deployment.model_host import Site
from housecall_worker.deployment.predictors import Predictor
from housecall_worker.deployment.stored_models import load_stored_model, read_run_predictions
from housecall_worker.egress.run_descriptions import fetch_ensemble_manifest
from housecall_worker.store import run_results
from housecall_worker.store.source_ids import read_evaluation_labels


def load_ensemble_predictor(site: Site, challenge: str, version_name: str | None) -> Predictor:
    """Fit the approved method and size on the whole evaluation partition of its data version.

    `version_name` defaults to the site's latest version that has an approved ensemble.
    """
    store = site.store
    manifest = fetch_ensemble_manifest(site.server_client, challenge, version_name)
    versions = {version.metadata.digest: version for version in store.list_versions(challenge)}
    version = versions.get(manifest.digest)
    if version is None or version.is_purged:
        raise InputError(
            f"The ensemble needs the data version {challenge}/{manifest.version}, which was "
            f"purged or is not in {store.root}."
        )
    runs = [
        run_results.ScoredRun(
            run_results.get_predictions_path(
                store,
                version,
                submission_id=candidate.submission,
                run_id=candidate.run,
                attempt=candidate.attempt,
            ).parent
        )
        for candidate in manifest.candidates
    ]
    study = Study(
        title=challenge,
        data_description=version.name,
        gold_standard=read_evaluation_labels(version).gold_standard,
        submissions=[
            StudySubmission(
                name=run.run_id,
                scores=read_run_predictions(run, version),
                submission_order=run.submission_id,
                model_description=run.run_id,
            )
            for run in runs
        ],
        seed=version.metadata.seed,
    )
    ensemble = fit_ensemble(study, EnsembleConfig(manifest.teams, manifest.method))
    models = [
        load_stored_model(store, site.server_client, runs[index])
        for index in ensemble.member_indexes
    ]
    submission_ids = ", ".join(str(model.submission_id) for model in models)
    description = (
        f"the ensemble of {version.name} ({manifest.method} of submissions {submission_ids})"
    )
    return Predictor(description, models, ensemble.combine_scores)

"""Releases a data version: adds it to the site store atomically, and registers it on the server."""

from collections.abc import Callable
from pathlib import Path

from housecall_core.challenge_spec import ChallengeSpec, Phase
from housecall_core.errors import InputError
from housecall_data.splitting.service import SplitSummary
from housecall_data.workspace import ProgressLogger, open_workspace
from housecall_worker import migration
from housecall_worker.egress.client import RequestRejectedError, ServerClient
from housecall_worker.host.isolation import check_no_dry_run_workers
from housecall_worker.releases import checks
from housecall_worker.releases.builder import VersionBuilder
from housecall_worker.releases.drift import VersionComparison
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore

_DEFAULT_OPTIONS = ReleaseOptions()


def get_phase(spec: ChallengeSpec, phase_name: str) -> Phase:
    """Return the challenge's phase named `phase_name`, or raise InputError if it has none."""
    phases = {phase.name: phase for phase in spec.phases}
    if phase_name not in phases:
        raise InputError(
            f"{spec.name} has no phase {phase_name}. Its phases are: {', '.join(phases) or 'none'}."
        )
    return phases[phase_name]


def release_version(
    source_path: Path,
    *,
    store: SiteStore,
    server_client: ServerClient,
    challenge: str,
    name: str | None,
    synthetic: bool,
    for_dry_runs: bool,
    log_progress: ProgressLogger,
    options: ReleaseOptions = _DEFAULT_OPTIONS,
    on_review: Callable[[SplitSummary, VersionComparison | None], None] = lambda *_: None,
) -> DataVersion:
    """Release the split or OMOP export at `source_path` as the challenge's next data version.

    `on_review` is called after the checks pass and before the version is stored. It receives the
    split's summary and the comparison with the previous version, if there is one.

    This function is idempotent: repeating the latest release registers the stored version again.
    If the server is unavailable, the version stays in the store for such a retry. If the server
    rejects a new version, that version is removed from the store.
    """
    if for_dry_runs and not synthetic:
        raise InputError(
            "Participants read the logs of dry runs, and so can copy out their data. "
            "If the split contains no real patient, add --synthetic."
        )
    if for_dry_runs and options.phase:
        raise InputError("The data of dry runs is used in every phase. Omit --phase.")
    if options.new_patients_only and (for_dry_runs or options.reuse_patients):
        conflicting_flag = "--for-dry-runs" if for_dry_runs else "--reuse-patients"
        raise InputError(f"--new-patients-only cannot be combined with {conflicting_flag}.")
    if not synthetic:
        check_no_dry_run_workers(store)
    if not options.check_only:
        # Migrate first. New real data gets pseudonyms, so it can be recognized as a duplicate only
        # of a stored version that also has pseudonyms.
        migration.migrate_versions(store, log_progress)
    with store.acquire_lock("release", blocking=True):
        migration.finish_interrupted_migrations(store)
        with open_workspace(store.root, log_progress=log_progress) as workspace:
            builder = VersionBuilder(
                source_path,
                workspace,
                options,
                store,
                challenge,
                synthetic=synthetic,
                for_dry_runs=for_dry_runs,
            )
            staged_version, summary = builder.stage_version()
            checks.check_source_is_not_pseudonymized(staged_version, store)
            checks.check_synthetic_flag_consistency(staged_version, store)
            duplicate_version = builder.find_duplicate_version(staged_version, name)
            version = duplicate_version or DataVersion(
                builder.choose_version_directory(name), staged_version.metadata
            )
            on_review(summary, builder.compare_with_previous_version(staged_version))
            if options.check_only:
                return version
            if not duplicate_version:
                builder.commit_version(staged_version, version)
        try:
            server_client.register_version(challenge, version, rerun=options.rerun)
        except RequestRejectedError:
            if not duplicate_version:
                builder.roll_back_version(version)
            raise
    if for_dry_runs and options.offer_download:
        log_progress("Uploading the synthetic split, for participants to download.")
        server_client.upload_synthetic_data(challenge, version)
    return version

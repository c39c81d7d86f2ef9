"""Queries for a challenge's data versions: all of them, the current ones and the visible ones."""

from collections.abc import Iterable
from datetime import datetime

from sqlmodel import Session, col, select

from housecall_core.schemas.worker import DataVersionRegistration
from housecall_server.errors import ConflictError, NotFoundError
from housecall_server.models.challenges import Challenge, DataVersion


def list_data_versions(session: Session, challenge: Challenge) -> list[DataVersion]:
    """Return the versions ordered by site, then by phase, then oldest first.

    A version that follows its site's final (see `find_preceding_final`) sorts after every phase.
    """
    spec = challenge.spec
    query = select(DataVersion).where(DataVersion.challenge_id == challenge.id)
    versions = session.exec(query).all()
    final_versions = [version for version in versions if version.final]
    return sorted(
        versions,
        key=lambda version: (
            spec.site_names.index(version.site.name),
            find_preceding_final(challenge, version, final_versions) is not None,
            spec.get_phase_index(version.phase),
            version.id,
        ),
    )


def is_released_after_final_phase(challenge: Challenge, version: DataVersion) -> bool:
    """Return whether `version` is non-final data, released after the final phase had closed."""
    phase = challenge.spec.final_phase
    return phase is not None and not version.final and phase.has_closed(version.released_at)


def find_preceding_final(
    challenge: Challenge, version: DataVersion, final_versions: Iterable[DataVersion]
) -> DataVersion | None:
    """Return the one of `final_versions` that `version` follows, or None.

    A version follows a final if its site released it after both the final's data and the close of
    the final phase. A withdrawn final is ignored.
    """
    if not is_released_after_final_phase(challenge, version):
        return None
    return next(
        (
            final
            for final in final_versions
            if final.site_id == version.site_id and final.id < version.id and not final.withdrawn
        ),
        None,
    )


def list_site_versions(session: Session, challenge: Challenge, site_id: int) -> list[DataVersion]:
    return [
        version for version in list_data_versions(session, challenge) if version.site_id == site_id
    ]


def find_data_version(
    session: Session, challenge: Challenge, site_id: int, name: str
) -> DataVersion | None:
    query = select(DataVersion).filter_by(challenge_id=challenge.id, site_id=site_id, name=name)
    return session.exec(query).first()


def get_data_version(
    session: Session, challenge: Challenge, site_id: int, name: str
) -> DataVersion:
    version = find_data_version(session, challenge, site_id, name)
    if version is None:
        raise NotFoundError(f"{challenge.name} has no data version {name}.")
    return version


def _select_latest_per_site(candidates: Iterable[DataVersion]) -> list[DataVersion]:
    return list(
        {version.site_id: version for version in candidates if not version.withdrawn}.values()
    )


def _select_active_versions(candidates: Iterable[DataVersion]) -> list[DataVersion]:
    """Return each site's latest version that is not withdrawn, unless that version is purged.

    So withdrawing the latest version reactivates the previous version, whereas purging the latest
    version leaves the site with no active version.
    """
    return [version for version in _select_latest_per_site(candidates) if not version.purged]


def find_dry_run_version(session: Session, challenge: Challenge) -> DataVersion | None:
    """Return the active dry-run version of the first site that has one.

    That site executes all of the challenge's dry runs.
    """
    candidates = (
        version for version in list_data_versions(session, challenge) if version.for_dry_runs
    )
    return next(iter(_select_active_versions(candidates)), None)


def find_downloadable_version(session: Session, challenge: Challenge) -> DataVersion | None:
    candidates = (version for version in list_data_versions(session, challenge) if version.download)
    return next(iter(_select_active_versions(candidates)), None)


def list_final_versions(session: Session, challenge: Challenge) -> list[DataVersion]:
    """Return each site's final version, including a purged one, whose scores remain valid."""
    return _select_latest_per_site(
        version for version in list_data_versions(session, challenge) if version.final
    )


def list_phase_versions(
    session: Session, challenge: Challenge, phase: str | None
) -> list[DataVersion]:
    """Return each site's data version for the hidden runs of `phase`.

    A site that has no version for `phase` uses its latest version from an earlier phase.
    """
    spec = challenge.spec
    hidden_versions = [
        version
        for version in list_data_versions(session, challenge)
        if not version.for_dry_runs and not version.final
    ]
    return _select_active_versions(
        version
        for version in hidden_versions
        if spec.get_phase_index(version.phase) <= spec.get_phase_index(phase)
    )


def get_current_phase_name(challenge: Challenge, now: datetime) -> str | None:
    phase = challenge.spec.get_latest_phase(now)
    return phase.name if phase else None


def list_current_versions(
    session: Session, challenge: Challenge, now: datetime
) -> list[DataVersion]:
    return list_phase_versions(session, challenge, get_current_phase_name(challenge, now))


def list_leaderboard_versions(
    session: Session, challenge: Challenge, site_id: int, now: datetime
) -> list[DataVersion]:
    """Return the site's versions whose leaderboards are public."""
    spec = challenge.spec
    current_phase_index = spec.get_phase_index(get_current_phase_name(challenge, now))
    return [
        version
        for version in list_site_versions(session, challenge, site_id)
        if not version.for_dry_runs and not version.sealed
        if version.final or spec.get_phase_index(version.phase) <= current_phase_index
    ]


def has_real_data(session: Session, site_id: int) -> bool:
    real_data_query = select(DataVersion.id).where(
        DataVersion.site_id == site_id, ~col(DataVersion.synthetic)
    )
    return session.exec(real_data_query.limit(1)).first() is not None


def insert_data_version(
    session: Session,
    challenge: Challenge,
    site_id: int,
    registration: DataVersionRegistration,
    now: datetime,
) -> None:
    """Register a released data version. Repeating the same registration has no effect."""
    immutable_fields = registration.model_dump(
        include={"name", "digest", "synthetic", "for_dry_runs"}
    )
    if existing_version := find_data_version(session, challenge, site_id, registration.name):
        if (
            existing_version.withdrawn
            or existing_version.model_dump(include=set(immutable_fields)) != immutable_fields
        ):
            raise ConflictError(
                f"The data version {registration.name} exists, and cannot change. Use a new name."
            )
        return
    phase = next((p for p in challenge.spec.phases if p.name == registration.phase), None)
    if registration.phase and (phase is None or registration.for_dry_runs):
        raise ConflictError(
            f"{challenge.name} has no phase {registration.phase} that takes such data."
        )
    is_final = bool(phase and phase.final)
    earlier_final = next(
        (
            version
            for version in list_final_versions(session, challenge)
            if version.site_id == site_id
        ),
        None,
    )
    if is_final and earlier_final and earlier_final.has_final_started:
        raise ConflictError(
            f"The final phase is scored once, and has been, on {earlier_final.name}. "
            "If that data was wrong, withdraw it first."
        )
    phase_name = registration.phase or get_current_phase_name(challenge, now)
    session.add(
        DataVersion(
            challenge_id=challenge.id,
            site_id=site_id,
            released_at=now,
            phase=None if registration.for_dry_runs else phase_name,
            final=is_final,
            sealed=is_final,
            rerun=registration.rerun,
            **immutable_fields,
        )
    )

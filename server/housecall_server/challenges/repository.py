"""Stores and queries challenges and their sites."""

import json
from datetime import UTC, datetime

from sqlmodel import Session, col, select

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.challenge_spec import ChallengeSpec
from housecall_core.errors import InputError
from housecall_core.schemas.challenges import ChallengePublic, DataVersionPublic, SitePublic
from housecall_core.states import RunState
from housecall_server.challenges import data_versions
from housecall_server.errors import ConflictError, ForbiddenError, NotFoundError
from housecall_server.models.challenges import Challenge, DataVersion, Site
from housecall_server.models.runs import Run, Submission
from housecall_server.models.teams import Team
from housecall_server.visibility import build_visible_state_column

# The other keys of `[analysis]` are used only to plan a release.
_REPORT_AFFECTING_ANALYSIS_KEYS = (
    "subgroups",
    "age_bands",
    "period",
    "threshold",
    "prevalence",
    "ensemble_teams",
)


def get_or_create_site(session: Session, name: str) -> Site:
    """Return the site named `name`, creating it if necessary.

    Creating a site grants no access, because a site can make no request until it has a token.
    """
    site = session.exec(select(Site).where(Site.name == name)).first() or Site(name=name)
    session.add(site)
    session.flush()
    return site


def get_challenge(session: Session, name: str) -> Challenge:
    challenge = session.exec(select(Challenge).where(Challenge.name == name)).first()
    if challenge is None:
        raise NotFoundError(f"There is no challenge named {name}.")
    return challenge


def list_all_challenges(session: Session) -> list[Challenge]:
    return list(session.exec(select(Challenge).order_by(col(Challenge.id))))


def _set_rules(session: Session, challenge: Challenge, spec: ChallengeSpec) -> None:
    for phase in spec.phases:
        try:
            for timestamp in filter(None, (phase.opens, phase.closes)):
                timestamp.astimezone(UTC)  # Pages and messages display UTC.
        except OverflowError:
            raise InputError(
                f"The phase {phase.name} has a date outside the years 1 to 9999 in UTC. "
                "For no deadline, leave `closes` out."
            ) from None
    sites = [get_or_create_site(session, name) for name in spec.site_names]
    challenge.rules, challenge.site = spec.model_dump(mode="json"), sites[0]


def insert_challenge(session: Session, spec: ChallengeSpec) -> Challenge:
    if session.exec(select(Challenge.id).where(Challenge.name == spec.name)).first():
        raise ConflictError(f"The challenge {spec.name} exists. Use `housecall challenge update`.")
    challenge = Challenge(name=spec.name, rules={})
    _set_rules(session, challenge, spec)
    session.add(challenge)
    session.flush()
    return challenge


def update_challenge_rules(
    session: Session, name: str, spec: ChallengeSpec, now: datetime
) -> Challenge:
    """Replace the rules, or raise ConflictError if existing data depends on a changed rule."""
    challenge = get_challenge(session, name)
    reasons_by_fixed_key = {"name": "in links and tokens"}
    if released_versions := data_versions.list_data_versions(session, challenge):
        reasons_by_fixed_key["site"] = "by the data that was released there"
    submissions_query = select(Submission.id).join(Team).where(Team.challenge_id == challenge.id)
    if session.exec(submissions_query.limit(1)).first():
        reasons_by_fixed_key["contract"] = reasons_by_fixed_key["auprc"] = (
            "by submissions, whose scores must stay comparable"
        )
    for key, reason in reasons_by_fixed_key.items():
        if getattr(spec, key) != getattr(challenge.spec, key):
            raise ConflictError(f"The challenge's {key} cannot change: it is fixed {reason}.")
    for version in released_versions:
        if version.site.name not in spec.site_names:
            raise ConflictError(f"The site {version.site.name} has released data, so it must stay.")
    submission_phases_query = (
        select(Submission.phase).join(Team).where(Team.challenge_id == challenge.id)
    )
    used_phase_names = {version.phase for version in released_versions} | set(
        session.exec(submission_phases_query.distinct())
    )
    new_phase_keys = {(phase.name, phase.final) for phase in spec.phases}
    for phase in challenge.spec.phases:
        if phase.name in used_phase_names and (phase.name, phase.final) not in new_phase_keys:
            raise ConflictError(
                f"The phase {phase.name} has data or submissions, so it cannot be removed, renamed "
                "or made final."
            )
    _require_final_phase_unchanged(session, challenge, spec, now)
    # Rules that were stored before `[analysis]` existed have no "analysis" key. Their organizers
    # may declare an analysis once, even if there are scores. A migration that filled in the
    # defaults would instead commit the organizers to an analysis that they never chose.
    if is_analysis_declared := "analysis" in challenge.rules:
        _require_analysis_unchanged(session, challenge, spec.analysis, released_versions, now)
    _set_rules(session, challenge, spec)
    if not is_analysis_declared and spec.analysis == AnalysisSpec():
        del challenge.rules["analysis"]
    return challenge


def _require_final_phase_unchanged(
    session: Session, challenge: Challenge, spec: ChallengeSpec, now: datetime
) -> None:
    """Reject changes to a final phase that has started.

    Finalists are selected once. If the phase reopened, a new submission or a team's new choice of
    finalist would be silently ignored.
    """
    started_version_names = [
        version.name
        for version in data_versions.list_final_versions(session, challenge)
        if version.has_final_started
    ]
    old_phase, new_phase = challenge.spec.final_phase, spec.final_phase
    if not (started_version_names and old_phase and new_phase):
        return
    message_prefix = (
        f"The finalists have been selected and queued to run on {started_version_names[0]}"
    )
    if new_phase.finalists != old_phase.finalists:
        raise ConflictError(f"{message_prefix}, so its `finalists` cannot change.")
    if old_phase.has_closed(now) and not new_phase.has_closed(now):
        raise ConflictError(
            f"{message_prefix}, so its phase cannot open again unless the site withdraws that data."
        )


def _require_analysis_unchanged(
    session: Session,
    challenge: Challenge,
    new_analysis: AnalysisSpec,
    released_versions: list[DataVersion],
    now: datetime,
) -> None:
    """Reject changes to the analysis once a hidden score is visible.

    Only visible scores count. Otherwise the error would reveal that a held run had ended before its
    result time.
    """
    old_analysis, required_settings = challenge.spec.analysis, []
    for key in _REPORT_AFFECTING_ANALYSIS_KEYS:
        old_value, new_value = getattr(old_analysis, key), getattr(new_analysis, key)
        if (
            sorted(old_value) != sorted(new_value)
            if isinstance(old_value, list)
            else old_value != new_value
        ):
            required_settings.append(
                f"{key} = {json.dumps(old_value)}" if old_value is not None else f"no {key}"
            )
    leaderboard_version_ids = [
        version.id
        for version in released_versions
        if not (version.for_dry_runs or version.sealed or version.withdrawn)
    ]
    scored_runs_query = select(Run.id).where(
        col(Run.version_id).in_(leaderboard_version_ids),
        build_visible_state_column(now) == RunState.SCORED.value,
    )
    if required_settings and session.exec(scored_runs_query.limit(1)).first():
        raise ConflictError(
            "The analysis cannot change: it is declared before the results, and there are hidden "
            f"scores. Keep {'; '.join(required_settings)}."
        )


def list_challenge_sites(session: Session, challenge: Challenge) -> list[Site]:
    """Return the sites in the order in which the rules list them."""
    site_names = challenge.spec.site_names
    sites = session.exec(select(Site).where(col(Site.name).in_(site_names)))
    return sorted(sites, key=lambda site: site_names.index(site.name))


def get_challenge_site(session: Session, challenge: Challenge, name: str | None) -> Site:
    """Return the challenge's site named `name`, or its first site if `name` is None."""
    if name is None:
        return challenge.site
    if name not in (site_names := challenge.spec.site_names):
        raise NotFoundError(
            f"{challenge.name} has no such site. Choose from: {', '.join(site_names)}."
        )
    return session.exec(select(Site).where(Site.name == name)).one()


def get_challenge_for_site(session: Session, site_id: int, challenge_name: str) -> Challenge:
    """Return the challenge, or raise ForbiddenError if it is not scored at the site."""
    challenge = get_challenge(session, challenge_name)
    if session.get_one(Site, site_id).name not in (site_names := challenge.spec.site_names):
        raise ForbiddenError(
            f"The challenge {challenge.name} is scored at {', '.join(site_names)}, "
            "and this token is another site's. "
            "See `site` and `further_sites` in its challenge.toml."
        )
    return challenge


def serialize_challenge(session: Session, challenge: Challenge, now: datetime) -> ChallengePublic:
    current_versions = data_versions.list_current_versions(session, challenge, now)
    current_version_names = {version.site_id: version.name for version in current_versions}
    sites = [
        SitePublic(
            name=site.name,
            versions=[
                DataVersionPublic.model_validate(version, from_attributes=True)
                for version in data_versions.list_leaderboard_versions(
                    session, challenge, site.id, now
                )
            ],
            current_version=current_version_names.get(site.id),
        )
        for site in list_challenge_sites(session, challenge)
    ]
    downloadable_version = data_versions.find_downloadable_version(session, challenge)
    return ChallengePublic(
        **challenge.rules,
        platform=challenge.site.platform,
        sites=sites,
        versions=[version.name for version in sites[0].versions],
        current_version=sites[0].current_version,
        download=downloadable_version.download if downloadable_version else None,
    )

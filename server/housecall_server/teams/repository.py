"""Stores and queries teams.

A baseline is stored as a team that has no token. Organizers submit on that team's behalf.
"""

import itertools
import re
import unicodedata
from typing import Any

from sqlmodel import Session, col, select

from housecall_core.schemas.accounts import Role
from housecall_core.schemas.teams import TeamPublic, TeamWithToken
from housecall_server.accounts import tokens
from housecall_server.errors import ConflictError, NotFoundError
from housecall_server.models.challenges import Challenge
from housecall_server.models.teams import Team


def list_challenge_teams(session: Session, challenge: Challenge) -> list[Team]:
    query = select(Team).where(Team.challenge_id == challenge.id).order_by(col(Team.id))
    return list(session.exec(query))


def _find_team_by_name(session: Session, challenge: Challenge, name: str) -> Team | None:
    def normalize_name(text: str) -> str:
        return unicodedata.normalize("NFKC", text).casefold()

    return next(
        (
            team
            for team in list_challenge_teams(session, challenge)
            if normalize_name(team.name) == normalize_name(name)
        ),
        None,
    )


def get_team(
    session: Session, challenge: Challenge, slug: str, *, include_baselines: bool = False
) -> Team:
    query = select(Team).where(Team.challenge_id == challenge.id, Team.slug == slug)
    team = session.exec(query).first()
    if team is None or (team.baseline and not include_baselines):
        raise NotFoundError(f"{challenge.name} has no team {slug}. See `housecall team list`.")
    return team


def _generate_unique_slug(session: Session, name: str) -> str:
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lower()
    stem = "-".join(re.findall("[a-z0-9]+", ascii_name))[:40].strip("-") or "team"
    existing_slugs = set(session.exec(select(Team.slug).where(col(Team.slug).startswith(stem))))
    candidates = itertools.chain([stem], (f"{stem}-{suffix}" for suffix in itertools.count(2)))
    return next(slug for slug in candidates if slug not in existing_slugs)


def insert_team(session: Session, challenge: Challenge, name: str, **column_values: Any) -> Team:
    if _find_team_by_name(session, challenge, name):
        raise ConflictError(f"{challenge.name} already has a team named {name}.")
    team = Team(
        challenge=challenge, name=name, slug=_generate_unique_slug(session, name), **column_values
    )
    session.add(team)
    session.flush()
    return team


def get_or_create_baseline_team(session: Session, challenge: Challenge, name: str) -> Team:
    team = _find_team_by_name(session, challenge, name)
    return team if team and team.baseline else insert_team(session, challenge, name, baseline=True)


def serialize_team(team: Team) -> TeamPublic:
    return TeamPublic(
        challenge=team.challenge.name,
        **team.model_dump(include={"name", "slug", "baseline", "description", "standing"}),
    )


def revoke_and_reissue_team_token(session: Session, team: Team) -> TeamWithToken:
    tokens.revoke_tokens(session, Role.TEAM, team_id=team.id)
    token = tokens.issue_token(session, Role.TEAM, team_id=team.id)
    return TeamWithToken(**serialize_team(team).model_dump(), token=token)

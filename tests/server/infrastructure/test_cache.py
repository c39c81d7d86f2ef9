from contextlib import closing
from datetime import timedelta

import pytest

from housecall_server.errors import NotFoundError
from housecall_server.infrastructure.cache import (
    CACHE_TTL_SECONDS,
    MAX_ENTRY_COUNT,
    TickAlignedCache,
)
from housecall_server.infrastructure.database import Database
from housecall_server.leaderboards import ranking
from housecall_server.models.challenges import Site
from housecall_server.models.teams import Team
from housecall_server.scores import round_scores
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient

pytestmark = on_sqlite


def fill_namespaces(cache):
    for namespace in (cache.rankings, cache.responses):
        namespace.get_or_create("key", lambda: "value")


def list_cached_values(cache):
    return [namespace.get("key") for namespace in (cache.rankings, cache.responses)]


def test_a_visible_commit_invalidates_only_the_cache_of_its_own_database(server, settings):
    with closing(Database(settings.resolved_database_url)) as other_database:
        other_cache = TickAlignedCache(other_database, lambda: server.now)
        fill_namespaces(server.context.cache)
        fill_namespaces(other_cache)
        TeamClient(server, "A")
        assert list_cached_values(server.context.cache) == [None] * 2
        assert list_cached_values(other_cache) == ["value"] * 2


def test_a_rollback_or_a_change_to_another_model_invalidates_nothing(server):
    TeamClient(server, "A")
    fill_namespaces(server.context.cache)
    with pytest.raises(RuntimeError), server.database.open_write_session() as session:
        session.get_one(Team, 1).description = "Never committed"
        session.flush()
        raise RuntimeError
    with server.database.open_write_session() as session:
        session.add(Site(name="north"))
    assert list_cached_values(server.context.cache) == ["value"] * 2


def test_the_end_of_a_held_run_invalidates_nothing(server):
    TeamClient(server, "A").create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    fill_namespaces(server.context.cache)
    server.worker.report_scores(run)
    assert list_cached_values(server.context.cache) == ["value"] * 2


def test_entries_expire_at_a_multiple_of_the_ttl_whatever_their_age(server):
    server.now += timedelta(seconds=CACHE_TTL_SECONDS - 0.2)
    fill_namespaces(server.context.cache)
    server.advance_clock(seconds=0.1)
    assert list_cached_values(server.context.cache) == ["value"] * 2
    server.advance_clock(seconds=0.1)
    assert list_cached_values(server.context.cache) == [None] * 2


def test_a_full_namespace_leaves_the_other_its_capacity(server):
    cache = server.context.cache
    for key in range(MAX_ENTRY_COUNT):
        cache.responses.get_or_create(key, lambda: "response")
    fill_namespaces(cache)
    assert list_cached_values(cache) == ["value", None]


def test_failed_lookups_use_no_capacity(server):
    def raise_not_found():
        raise NotFoundError("No such key.")

    for key in range(MAX_ENTRY_COUNT):
        with pytest.raises(NotFoundError):
            server.context.cache.rankings.get_or_create(key, raise_not_found)
    fill_namespaces(server.context.cache)
    assert list_cached_values(server.context.cache) == ["value"] * 2


def test_a_new_score_does_not_recompute_the_intervals_of_other_teams(server, monkeypatch):
    rounded_aurocs = []

    def record_and_round(score):
        rounded_aurocs.append(score.auroc)
        return round_scores(score)

    monkeypatch.setattr(ranking, "round_scores", record_and_round)
    for team_name, auroc in [("A", 0.7), ("B", 0.8)]:
        server.submit_and_score(TeamClient(server, team_name), auroc)
        server.list_leaderboard_entries()
    assert rounded_aurocs == [700_000, 800_000]

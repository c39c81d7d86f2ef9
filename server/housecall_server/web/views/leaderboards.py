"""The pages of a leaderboard: its ranking, comparisons, history and submissions."""

from dataclasses import dataclass
from itertools import groupby
from math import ceil
from urllib.parse import urlencode

from fastapi import APIRouter, Response
from markupsafe import Markup

from housecall_core.schemas.challenges import ChallengePublic, SitePublic
from housecall_core.schemas.leaderboards import Leaderboard, LeaderboardEntry
from housecall_core.schemas.submissions import RoundedScores
from housecall_server.http.dependencies import (
    AppContextDep,
    ChallengeNamePathParam,
    NumberPathParam,
    OptionalNameQuery,
    RankQuery,
)
from housecall_server.infrastructure.cache import TickAlignedCache
from housecall_server.leaderboards import service as leaderboard_service
from housecall_server.leaderboards.service import MAX_COMPARED_SUBMISSION_COUNT
from housecall_server.teams.authorization import get_challenge_access
from housecall_server.web import charts
from housecall_server.web.context import RequestContextDep
from housecall_server.web.templating import jinja_environment

router = APIRouter(prefix="/challenges/{name}")

PAGE_ROW_COUNT = 100
MAX_TREND_LINE_COUNT = 6
_MAX_CACHED_PLOT_COUNT = 32


@dataclass(frozen=True)
class LeaderboardSelection:
    """The site that a page shows, and the query parameters that selected its leaderboard.

    Links omit the parameters that the request omitted. A link without `version` thus leads to
    whichever data version is current when the link is opened.
    """

    site: SitePublic
    query_params: dict[str, str | None]

    def build_query_string(self, **overrides: object) -> str:
        values = {key: value for key, value in (self.query_params | overrides).items() if value}
        return f"?{urlencode(values)}" if values else ""


@dataclass(frozen=True)
class TieGroup:
    """The `rows` of a tie that are on one page. The other fields describe the whole tie."""

    size: int
    first_rank: int
    rows: list[LeaderboardEntry]


def _get_site(challenge: ChallengePublic, site_name: str) -> SitePublic:
    return next(site for site in challenge.sites if site.name == site_name)


def _get_first_rank_of_page(leaderboard: Leaderboard, rank: int) -> int:
    """Return the first rank of the page that contains `rank`, or of the last page if none does."""
    row_index = max(min(rank, len(leaderboard.entries)) - 1, 0)
    return row_index // PAGE_ROW_COUNT * PAGE_ROW_COUNT + 1


def _build_tie_groups(leaderboard: Leaderboard, page_ranks: range) -> list[TieGroup]:
    tie_groups = []
    for _, group in groupby(leaderboard.entries, lambda row: row.tie_group):
        tied_rows = list(group)
        if page_rows := [row for row in tied_rows if row.rank in page_ranks]:
            tie_groups.append(TieGroup(len(tied_rows), tied_rows[0].rank, page_rows))
    return tie_groups


def _render_table(cache: TickAlignedCache, leaderboard: Leaderboard, first_rank: int) -> Markup:
    if not leaderboard.entries:
        return Markup()
    tie_groups = _build_tie_groups(leaderboard, range(first_rank, first_rank + PAGE_ROW_COUNT))
    rows: list[tuple[RoundedScores, str]] = [
        (row, "baseline" if row.baseline else "team") for group in tie_groups for row in group.rows
    ]
    if leaderboard.ensemble:
        rows.insert(0, (leaderboard.ensemble, "ensemble"))
    aurocs = tuple(charts.Estimate(row.auroc, row.auroc_ci, css_class) for row, css_class in rows)
    auprcs = tuple(charts.Estimate(row.auprc, row.auprc_ci, css_class) for row, css_class in rows)
    draw_plot = cache.memoize(charts.draw_forest_plot, max_entry_count=_MAX_CACHED_PLOT_COUNT)
    plots = {"auroc": draw_plot(aurocs, width=300), "auprc": draw_plot(auprcs, width=190)}
    template = jinja_environment.get_template("leaderboards/table.html")
    return Markup(
        template.render(leaderboard=leaderboard, tie_groups=tie_groups, plots=plots, charts=charts)
    )


@router.get("")
def show_leaderboard(
    challenge_name: ChallengeNamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    version: OptionalNameQuery = None,
    site: OptionalNameQuery = None,
    start: RankQuery = 1,
) -> Response:
    unit_of_work, cache = context.unit_of_work, context.cache
    access = get_challenge_access(unit_of_work, page.account, challenge_name)

    def get_leaderboard() -> Leaderboard:
        return leaderboard_service.get_leaderboard(
            unit_of_work, cache, challenge_name, site, version
        )

    # The cache key contains `page_start`, so all values of `start` on one page share a cache entry.
    # `render_table` must use `page_start` too. The leaderboard can grow before `render_table` reads
    # it again, and in that case `start` could select a page that does not match the cache key.
    page_start = _get_first_rank_of_page(get_leaderboard(), start)

    def render_table() -> tuple[Leaderboard, int, Markup]:
        # The leaderboard is read after the cache entry is created, so that the entry cannot hold
        # a table from before an invalidation.
        leaderboard = get_leaderboard()
        first_rank = _get_first_rank_of_page(leaderboard, page_start)
        return leaderboard, first_rank, _render_table(cache, leaderboard, first_rank)

    cache_key = "table", challenge_name, site, version, page_start
    leaderboard, first_rank, table = cache.rankings.get_or_create(cache_key, render_table)
    return page.render_challenge_template(
        "leaderboards/leaderboard.html",
        access,
        leaderboard=leaderboard,
        selection=LeaderboardSelection(
            _get_site(access.challenge, leaderboard.site), {"site": site, "version": version}
        ),
        table=table,
        leaders=[row for row in leaderboard.entries if row.tie_group == 1],
        own_row=next((row for row in leaderboard.entries if row.slug == access.team_slug), None),
        first_rank=first_rank,
        page_row_count=PAGE_ROW_COUNT,
    )


@router.get("/comparisons")
def show_comparisons(
    challenge_name: ChallengeNamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    version: OptionalNameQuery = None,
    site: OptionalNameQuery = None,
    start: RankQuery = 1,
) -> Response:
    unit_of_work, cache = context.unit_of_work, context.cache
    access = get_challenge_access(unit_of_work, page.account, challenge_name)
    leaderboard = leaderboard_service.get_leaderboard(
        unit_of_work, cache, challenge_name, site, version
    )
    comparisons = None
    if leaderboard.closed:
        comparisons = leaderboard_service.get_comparisons(
            unit_of_work, cache, challenge_name, site, version, first_rank=start
        )
    return page.render_challenge_template(
        "leaderboards/comparisons.html",
        access,
        leaderboard=leaderboard,
        comparisons=comparisons,
        selection=LeaderboardSelection(
            _get_site(access.challenge, leaderboard.site), {"site": site, "version": version}
        ),
        first_rank=start,
        window_size=MAX_COMPARED_SUBMISSION_COUNT,
        window_step=ceil(MAX_COMPARED_SUBMISSION_COUNT / 2),
    )


@router.get("/history")
def show_history(
    challenge_name: ChallengeNamePathParam,
    page: RequestContextDep,
    context: AppContextDep,
    site: OptionalNameQuery = None,
) -> Response:
    unit_of_work, cache = context.unit_of_work, context.cache
    access = get_challenge_access(unit_of_work, page.account, challenge_name)
    site_name = leaderboard_service.get_leaderboard(unit_of_work, cache, challenge_name, site).site
    selection = LeaderboardSelection(_get_site(access.challenge, site_name), {"site": site})
    version_names = [version.name for version in selection.site.versions if not version.withdrawn]
    leaderboards = [
        leaderboard_service.get_leaderboard(
            unit_of_work, cache, challenge_name, site_name, version_name
        )
        for version_name in version_names
    ]
    # Each column maps a team's slug to the team's result on one data version.
    columns = [{row.slug: row for row in leaderboard.entries} for leaderboard in leaderboards]
    team_slugs = dict.fromkeys(slug for column in reversed(columns) for slug in column)
    team_histories = [[column.get(slug) for column in columns] for slug in team_slugs]
    series = [
        [result.auroc if result else None for result in history]
        for history in team_histories[:MAX_TREND_LINE_COUNT]
    ]
    has_trend = series and len(version_names) > 1
    return page.render_challenge_template(
        "leaderboards/history.html",
        access,
        selection=selection,
        version_names=version_names,
        team_histories=team_histories,
        line_count=len(series),
        chart=charts.draw_trend_chart(version_names, series) if has_trend else None,
    )


@router.get("/entries/{number}")
def show_ranked_submission(
    challenge_name: ChallengeNamePathParam,
    submission_id: NumberPathParam,
    page: RequestContextDep,
    context: AppContextDep,
) -> Response:
    access = get_challenge_access(context.unit_of_work, page.account, challenge_name)
    submission = leaderboard_service.get_ranked_submission(
        context.unit_of_work, context.cache, challenge_name, submission_id
    )
    return page.render_challenge_template(
        "leaderboards/submission.html", access, submission=submission
    )

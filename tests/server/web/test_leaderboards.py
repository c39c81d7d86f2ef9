"""The leaderboard pages and exports, and what they must not reveal."""

import csv
import io
import re

import pytest

from housecall_server.leaderboards import ranking
from housecall_server.web import charts
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, format_day_timestamp
from tests.support.web_client import WebClient, set_team_status

UNVERSIONED_PATHS = [
    "/",
    "/api/challenges",
    "/api/challenges/c",
    "/challenges/c/about",
    "/challenges/c/history",
]
VERSIONED_PATHS = [
    "/api/challenges/c/leaderboard",
    "/api/challenges/c/leaderboard.csv",
    "/api/challenges/c/comparisons",
    "/challenges/c",
    "/challenges/c/comparisons",
]
PHASES = [
    {"name": "open", "closes": format_day_timestamp(2)},
    {"name": "final", "closes": format_day_timestamp(3), "final": True},
]


def fetch_visible_content(server, user, organizer, submission_id):
    """Return the text of every page and export, without values that differ per request."""
    paths = [
        *UNVERSIONED_PATHS,
        *VERSIONED_PATHS,
        f"/challenges/c/entries/{submission_id}",
        f"/api/challenges/c/entries/{submission_id}",
    ]
    paths += [f"{path}?version=last" for path in VERSIONED_PATHS]
    paths += ["/challenges/c/team", f"/submissions/{submission_id}"]
    bodies = [user.get(path).text for path in paths]
    bodies += [
        organizer.get(f"/challenges/c/manage{path_suffix}").text
        for path_suffix in ("", "/submissions")
    ]
    return [re.sub(r'name="(key|form_token)" value="\w+"', "", text) for text in bodies]


def test_the_matrix_has_the_bayes_factor_band_of_each_pair(server):
    for name, auroc, seed in [("A", 0.80, 1), ("B", 0.77, 2), ("C", 0.60, 3)]:
        server.submit_and_score(TeamClient(server, name), auroc, auroc, seed=seed)
    server.update_rules(phases=[{"name": "open", "closes": format_day_timestamp(0)}])
    server.reconcile_runs()
    comparisons = server.anonymous_client.request_json("GET", "/api/challenges/c/comparisons")
    assert comparisons["bands"] == [
        ["under 3", "under 19", "19 or more"],
        ["under 3", "under 3", "19 or more"],
        ["under 3", "under 3", "under 3"],
    ]
    assert "1 A itself 3+ 19+ 2 B <3 itself 19+" in WebClient(server).get_page_text(
        "/challenges/c/comparisons"
    )
    from_second_rank = server.anonymous_client.request_json(
        "GET", "/api/challenges/c/comparisons?start=2"
    )
    assert (from_second_rank["entries"][0]["name"], from_second_rank["bands"][0][1]) == (
        "B",
        "19 or more",
    )


@on_sqlite
def test_the_page_describes_ties(server):
    for name, auroc, auprc in [("A", 0.80, 0.3), ("B", 0.795, 0.4), ("C", 0.6, 0.9)]:
        server.submit_and_score(TeamClient(server, name), auroc, auprc, seed=ord(name))
    page_text = WebClient(server).get_page_text("/challenges/c")
    assert "B is first, in a tie with 1 other team" in page_text
    assert re.search(r"Ranks 1 and 2 are a tie .* 1 B 0.795 .* 2 A 0.800 .* 3 C 0.600", page_text)


@on_sqlite
def test_a_tie_that_spans_two_pages_is_named_on_both(server, monkeypatch):
    monkeypatch.setattr("housecall_server.web.views.leaderboards.PAGE_ROW_COUNT", 2)
    for name in "ABC":
        server.submit_and_score(TeamClient(server, name))
    pages = [WebClient(server).get_page_text(f"/challenges/c?start={rank}") for rank in (2, 3, 999)]
    assert all("Ranks 1 to 3 are a tie" in page for page in pages)
    assert [re.findall(r"(\d [ABC]) 0.700", page) for page in pages] == [
        ["1 A", "2 B"],
        ["3 C"],
        ["3 C"],
    ]


def test_the_forest_plot_puts_each_interval_in_its_row_and_to_scale():
    estimates = [charts.Estimate(0.8, (0.7, 0.9), "team"), charts.Estimate(0.6, (0.5, 0.7), "team")]
    svg = charts.draw_forest_plot(estimates, width=300).svg_markup
    ticks = {text: float(x) for x, text in re.findall(r'x="([\d.]+)"[^>]*>([\d.]+)<', svg)}

    def parse_coordinates(css_class):
        path = re.search(f'd="([^"]*)" class="{css_class}"', svg)[1]
        return [float(value) for value in re.findall(r"[\d.]+", path)]

    first_y, second_y = (
        charts.AXIS_HEIGHT_PIXELS + charts.ROW_HEIGHT_PIXELS * row for row in (0.5, 1.5)
    )
    assert parse_coordinates("interval team") == pytest.approx(
        [
            ticks["0.70"],
            first_y,
            ticks["0.90"],
            first_y,
            ticks["0.50"],
            second_y,
            ticks["0.70"],
            second_y,
        ]
    )
    assert parse_coordinates("dots team")[::4] == pytest.approx([ticks["0.80"], ticks["0.60"]])


def test_a_submission_is_public_only_while_it_is_on_a_leaderboard(server):
    team = TeamClient(server, "A")
    best_id, worse_id = server.submit_and_score(team, 0.8), server.submit_and_score(team, 0.7)
    failed_id = team.create_submission()
    server.worker.report_failure(server.worker.start_run("dry"))
    team.request_json("PUT", f"/api/submissions/{best_id}/description", {"description": "Trees"})

    def fetch_status_codes():
        return [
            WebClient(server).get(f"/challenges/c/entries/{submission_id}").status_code
            for submission_id in (best_id, worse_id, failed_id)
        ]

    assert fetch_status_codes() == [200, 404, 404]
    assert "Trees" in WebClient(server).get_page_text(f"/challenges/c/entries/{best_id}")
    set_team_status(server, team.slug, "disqualified")
    assert (fetch_status_codes(), server.list_leaderboard_entries()) == ([404, 404, 404], [])


@on_sqlite
def test_history_has_each_teams_score_on_each_version_and_no_rank_without_a_score(server):
    server.submit_and_score(TeamClient(server, "A"), 0.8)
    server.release_data_version("v2", rerun="none")
    server.submit_and_score(TeamClient(server, "B"), 0.6)
    page_text = WebClient(server).get_page_text("/challenges/c/history")
    assert "Team v1 v2 B No score 0.600 #1 A 0.800 #1 No score" in page_text


@on_sqlite
def test_the_csv_export_has_rounded_scores_and_escapes_formulas(server):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\uff1d1", 'x;=1,"y"', "Équipe"]
    for name in names:
        server.submit_and_score(TeamClient(server, name), 0.776543, 0.123456, spread=0.0001)
    content = server.anonymous_client("GET", "/api/challenges/c/leaderboard.csv").content
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    assert [row["name"] for row in rows] == [*(f"'{name}" for name in names[:5]), *names[5:]]
    assert [rows[0][key] for key in ("auroc", "auroc_low", "auroc_high")] == [
        "0.777",
        "0.77",
        "0.78",
    ]


@on_sqlite
def test_html_in_names_and_descriptions_is_escaped_on_every_page(server):
    markup = '"><x-trap a=1>'
    server.update_rules(title=markup, description=f"</textarea>{markup}", terms=markup)
    user, organizer = (
        WebClient(server, "a").create_team(markup),
        WebClient(server, "b").grant_organizer_role(),
    )
    user.submit_form("/account/profile", name=markup)
    user.submit_form("/challenges/c/team/about", team_description=f"</textarea>{markup}")
    user.submit_form("/challenges/c/team/tokens", token_name=markup)
    team = user.create_team_client()
    submission_id = server.submit_and_score(team)
    server.submit_and_score(TeamClient(server, f"{markup}2"))
    server.release_data_version("v2")
    server.score_queued_runs(0.7, 0.6)
    user.submit_form(
        f"/submissions/{submission_id}/description", description=f"</textarea>{markup}"
    )
    failed_id = team.create_submission()
    server.worker.report_failure(
        server.worker.start_run("dry"), detail=markup, log={"number": 0, "text": markup}
    )
    team.create_submission()
    team_suffixes = [
        "",
        "/about",
        "/start",
        "/history",
        "/comparisons",
        "/team",
        f"/entries/{submission_id}",
    ]
    admin_paths = [
        f"/challenges/c/manage{path_suffix}"
        for path_suffix in ("", "/teams", "/submissions", "/rules")
    ]
    paths = ["/", "/account", user.create_invitation(), f"/submissions/{failed_id}"]
    pages = [
        user.get(path).text
        for path in paths + [f"/challenges/c{path_suffix}" for path_suffix in team_suffixes]
    ]
    for text in pages + [organizer.get(path).text for path in [*admin_paths, "/server"]]:
        assert "&lt;x-trap" in text
        assert "<x-trap" not in text


@on_sqlite
def test_scores_that_round_alike_look_alike_in_every_page_chart_and_export(server):
    """Check that no page, chart or export uses unrounded scores."""
    user, organizer = (
        WebClient(server, "a").create_team("A"),
        WebClient(server, "b").grant_organizer_role("c"),
    )
    submission_id = server.submit_and_score(
        user.create_team_client(), 0.776543, 0.123456, spread=0.0001
    )
    server.submit_and_score(TeamClient(server, "B"), 0.6)
    server.release_data_version("v2")
    server.score_queued_runs(0.751234, 0.6)
    initial_content = fetch_visible_content(server, user, organizer, submission_id)

    def shift_stored_scores(offset):
        with server.database.open_write_session() as session:
            sql = f"UPDATE score SET auroc = auroc + {offset}, auprc = auprc - {offset}"
            session.connection().exec_driver_sql(sql)
        server.advance_clock(seconds=5)

    shift_stored_scores(200)
    assert fetch_visible_content(server, user, organizer, submission_id) == initial_content
    shift_stored_scores(1000)
    assert fetch_visible_content(server, user, organizer, submission_id) != initial_content


def test_nothing_that_anyone_sees_changes_while_a_sealed_final_is_scored(server):
    server.update_rules(phases=PHASES).raise_for_status()
    user, organizer = (
        WebClient(server, "a").create_team("A"),
        WebClient(server, "b").grant_organizer_role("c"),
    )
    submission_id = server.submit_and_score(user.create_team_client(), 0.8)
    server.advance_clock(days=4)
    server.release_data_version("last", phase="final")
    server.worker.register_worker()
    initial_content = fetch_visible_content(server, user, organizer, submission_id)
    assert len(server.score_queued_runs(0.654)) == 1
    server.worker.register_worker()
    assert fetch_visible_content(server, user, organizer, submission_id) == initial_content
    organizer.submit_form("/challenges/c/manage/unseal")
    assert re.search("Final leaderboard .* 0.654", user.get_page_text("/challenges/c"))


@on_sqlite
def test_a_held_result_changes_no_page_and_causes_no_cache_miss_until_its_tick(server, monkeypatch):
    user, organizer = (
        WebClient(server, "a").create_team("A"),
        WebClient(server, "b").grant_organizer_role("c"),
    )
    submission_id = user.create_team_client().create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    initial_content = fetch_visible_content(server, user, organizer, submission_id)
    with monkeypatch.context() as patch:
        patch.delattr(ranking, "compute_ranked_leaderboard")
        server.worker.report_scores(run)
        assert server.list_leaderboard_entries() == []
    assert fetch_visible_content(server, user, organizer, submission_id) == initial_content
    server.advance_clock(minutes=15)
    assert len(server.list_leaderboard_entries()) == 1


def test_a_score_that_is_not_held_is_on_the_leaderboard_immediately(server):
    server.worker.register_worker(hold_seconds=0)
    TeamClient(server, "A").create_submission()
    server.worker.pass_dry_run()
    run = server.worker.start_run("hidden")
    assert server.list_leaderboard_entries() == []
    server.worker.report_scores(run)
    assert len(server.list_leaderboard_entries()) == 1


@on_sqlite
def test_a_cached_page_is_served_only_to_the_same_user(server):
    member, visitor = WebClient(server, "secret-name").create_team("A"), WebClient(server)
    for _ in range(2):
        assert "secret-name" in member.get_page_text("/challenges/c")
        assert "secret-name" not in visitor.get_page_text("/challenges/c")
    assert not visitor.cookies


@on_sqlite
def test_an_unchanged_leaderboard_is_not_sent_again(server):
    visitor = WebClient(server)
    response = visitor.get("/challenges/c", headers={"Accept-Encoding": "gzip"})
    assert response.headers["content-encoding"] == "gzip"
    assert response.text == visitor.get("/challenges/c").text
    conditional_headers = {"If-None-Match": response.headers["etag"]}
    server.advance_clock(minutes=1)
    assert visitor.get("/challenges/c", headers=conditional_headers).status_code == 304
    server.submit_and_score(TeamClient(server, "A"))
    assert visitor.get("/challenges/c", headers=conditional_headers).status_code == 200

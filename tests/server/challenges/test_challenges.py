import pytest
from alembic import command

from housecall_core.errors import InputError
from housecall_server.app import open_database
from housecall_server.challenges import repository as challenge_repository
from housecall_server.infrastructure.database import build_alembic_config
from tests.support.server_harness import TeamClient


def test_the_migrations_match_the_models(settings):
    database = open_database(settings)
    with database.engine.connect() as connection:
        command.check(build_alembic_config(connection))  # This raises if they differ.
        assert connection.exec_driver_sql("SELECT count(*) FROM run").scalar() == 0
    database.engine.dispose()


def test_a_database_from_a_later_release_is_rejected(settings):
    database = open_database(settings)
    with database.open_write_session() as session:
        session.connection().exec_driver_sql("UPDATE alembic_version SET version_num = 'later'")
    database.engine.dispose()
    with pytest.raises(InputError, match="newer Housecall"):
        open_database(settings)


def test_the_metric_cannot_change_once_there_are_submissions(server):
    assert server.update_rules(auprc="prroc").status_code == 200
    TeamClient(server, "A").create_submission()
    assert "auprc cannot change" in server.update_rules().json()["detail"]
    assert server.update_rules(auprc="prroc", quota={"day": 9}).json()["quota"]["day"] == 9


def test_the_analysis_is_fixed_by_the_first_visible_score(server):
    def declare_analysis(**analysis):
        return server.update_rules(analysis={"subgroups": ["sex", "age"]} | analysis)

    TeamClient(server, "A").create_submission()
    server.worker.pass_dry_run()
    server.worker.report_scores(server.worker.start_run("hidden"))
    declare_analysis(threshold=0.2).raise_for_status()  # The score is not visible yet.
    server.advance_clock(minutes=15)
    error_message = declare_analysis(subgroups=["race"], prevalence=0.1).json()["detail"]
    assert 'Keep subgroups = ["sex", "age"]; threshold = 0.2; no prevalence.' in error_message
    declare_analysis(subgroups=["age", "sex"], threshold=0.2, interval_width=0.2).raise_for_status()
    server.site.request_json("POST", "/api/site/versions/c/v1/withdraw")
    assert declare_analysis(threshold=0.3).json()["analysis"]["threshold"] == 0.3


def test_a_challenge_that_predates_the_analysis_key_may_declare_it_once(server):
    server.submit_and_score(TeamClient(server, "A"))
    with server.database.open_write_session() as session:
        challenge_repository.get_challenge(session, "c").rules = {"name": "c", "title": "T"}
    server.update_rules(quota={"day": 9}).raise_for_status()
    responses = [server.update_rules(analysis={"threshold": value}) for value in (0.2, 0.3)]
    assert [response.status_code for response in responses] == [200, 409]


def test_a_data_versions_name_cannot_be_reused_for_other_data(server):
    with pytest.raises(AssertionError, match="cannot change"):
        server.release_data_version("v1")


def test_a_challenge_without_data_says_that_it_is_not_open(server):
    server.organizer.request_json("POST", "/api/challenges", {"name": "new", "title": "New"})
    assert "not open yet" in TeamClient(server, "A", "new").post_submission().json()["detail"]


def test_team_names_differ_by_more_than_case_and_each_gets_its_own_slug(server):
    names = ["Équipe Ré", "equipe re!", "数据", "团队"]
    assert [TeamClient(server, name).slug for name in names] == [
        "equipe-re",
        "equipe-re-2",
        "team",
        "team-2",
    ]
    assert (
        server.organizer("POST", "/api/challenges/c/teams", {"name": "ÉQUIPE  ré"}).status_code
        == 409
    )


def test_a_baseline_cannot_take_a_teams_name(server):
    TeamClient(server, "age-sex")
    response = server.organizer(
        "POST", "/api/challenges/c/submissions", {"bundled_model": "age-sex"}
    )
    assert response.status_code == 409


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"name": "My Challenge"}, "name: use lower-case letters"),
        ({"title": "\x1c"}, "title: it holds a control character"),
        ({"phases": [{"name": "a", "closes": "9999-12-31T23:59:59-05:00"}]}, "leave `closes` out"),
        ({"qouta": {}}, "qouta: there is no such key"),
        ({"limits": {"seconds": 0}}, "limits.seconds: Input should be greater"),
        ({"title": "a\x1b[2Jb"}, "title: it holds a control character"),
    ],
)
def test_a_validation_error_names_the_invalid_rule(server, rules, message):
    response = server.organizer("POST", "/api/challenges", {"name": "x", "title": "X"} | rules)
    assert message in response.json()["detail"]


def test_stored_phases_without_the_optional_keys_are_served_with_their_defaults(server):
    with server.database.open_write_session() as session:
        challenge = challenge_repository.get_challenge(session, "c")
        challenge.rules = challenge.rules | {"phases": [{"name": "open"}]}
    [phase] = server.anonymous_client.request_json("GET", "/api/challenges/c")["phases"]
    assert (phase["ladder"], phase["finalists"]) == (False, "chosen")

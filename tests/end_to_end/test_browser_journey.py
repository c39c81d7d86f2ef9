"""A whole challenge in Chromium, with a real server, worker, PostgreSQL, Redis and Docker.

The hidden data is released as real, so results are held. The test steps the server's clock.
"""

import re
import subprocess
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score
from sqlmodel import select

from housecall_cli.sample_data import write_synthetic_split
from housecall_server.infrastructure.database import Database
from housecall_server.models.runs import Run
from tests.support.browser import BrowserTab
from tests.support.images import PREDICT_SCRIPT
from tests.support.offset_clock import OffsetClock
from tests.support.stack import CliUser, Stack, wait_until
from tests.support.web_client import PASSWORD

expect.set_options(timeout=60_000)

TEAM = "<b>=Night Shift"


class Visitor:
    def __init__(self, browser, stack):
        self.tab = BrowserTab(browser, stack.url)
        self.page = self.tab.page

    def click(self, name):
        roles = [self.page.get_by_role(role, name=name) for role in ("link", "button")]
        roles[0].or_(roles[1]).first.click()

    def confirm(self, name):
        self.click(name)
        self.click(f"Yes, {name}")

    def fill(self, **fields):
        for label, text in fields.items():
            self.page.locator("form").get_by_label(label.replace("_", " ")).first.fill(text)

    def expect_text(self, text):
        expect(self.page.locator("main")).to_contain_text(text)

    def register(self, name):
        self.click("Register")
        self.fill(Name=name, mail=f"{name}@example.org", Password=PASSWORD)
        self.page.get_by_role("button", name="Register").click()

    def read_one_time_secret(self):
        return self.page.get_by_role("status").locator("pre").first.inner_text()

    def set_phase(self, index, name, closes):
        self.page.locator("summary").nth(index).click()
        self.page.locator(f'[name="phases.{index}.name"]').fill(name)
        timestamp = f"{closes:%Y-%m-%dT%H:%M}"
        self.page.locator(f'[name="phases.{index}.closes"]').fill(timestamp)


@pytest.fixture
def stack(engine, redis_url, settings, tmp_path):
    stack = Stack(tmp_path, redis_url)
    stack.organizer.settings["database_url"] = settings.database_url
    stack.clock = OffsetClock(tmp_path / "offset")
    with (
        stack.start_services(stack.clock.build_server_command()),
        Database.open_existing(settings.database_url) as stack.database,
    ):
        yield stack


def wait_for_scored_runs(stack, expected_count):
    """Wait until `expected_count` hidden runs are scored, whether or not they are shown."""

    def count_scored_runs():
        with stack.database.open_read_session() as session:
            return len(session.exec(select(Run.id).filter_by(kind="hidden", state="scored")).all())

    wait_until(lambda: count_scored_runs() == expected_count, timeout_seconds=120)


def show_held_results(stack, *visitors):
    stack.clock.step(timedelta(hours=3).total_seconds())
    for visitor in visitors:
        visitor.page.reload()


def compute_age_auroc(split_directory):
    """Return the AUROC of the test image, which ranks patients by age."""
    people, labels = (
        pl.read_csv(split_directory / "evaluation" / name, infer_schema_length=None)
        for name in ("person.csv", "goldstandard.csv")
    )
    rows = people.join(labels, on="person_id")
    return f"{roc_auc_score(rows['status'], -rows['year_of_birth']):.3f}"


@pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
def test_a_challenge_is_run_from_first_visit_to_final_leaderboard_and_report(
    stack, browser, images, small_split, tmp_path
):
    organizer, participant, teammate = (Visitor(browser, stack) for _ in range(3))
    now = datetime.now(UTC)

    # The server's operator invites the first organizer, who creates the challenge.
    organizer.page.goto(stack.organizer.run_json("organizer", "invite", "--server-wide")["url"])
    organizer.register("organizer")
    organizer.click("Accept")
    organizer.click("New challenge")
    organizer.fill(Title="Admission", Name_in_links="c", Terms="Be kind.", Site=stack.site_name)
    organizer.set_phase(0, "open", now + timedelta(days=1))
    organizer.set_phase(1, "final", now + timedelta(days=2))
    organizer.page.get_by_label("This is the final phase").nth(1).check()
    organizer.click("Create the challenge")
    organizer.expect_text("No worker has registered")
    for seed, name in enumerate(["hidden", "final"], start=2):
        write_synthetic_split(tmp_path / name, patient_count=600, seed=seed)
    stack.operator("data", "release", small_split, "--synthetic", "--for-dry-runs")
    stack.operator("data", "release", tmp_path / "hidden")
    stack.start_worker()
    organizer.expect_text("online")

    # A participant registers, makes a team, invites a teammate and pushes an image.
    participant.page.goto("/")
    participant.click("Take part")
    participant.register("participant")
    participant.click("make a team")
    participant.expect_text("Be kind.")
    participant.fill(Team_name=TEAM)
    participant.page.get_by_label("I accept").check()
    participant.click("Make the team")
    participant.click("Invite someone")
    teammate.page.goto(participant.read_one_time_secret())
    teammate.register("mate")
    teammate.page.get_by_label("I accept").check()
    teammate.click("Join the team")
    participant.fill(Name_of_the_token="laptop")
    participant.click("Make a token")
    token = participant.read_one_time_secret()
    terminal = CliUser(tmp_path / "laptop")
    terminal("login", stack.url, input=token)

    # Nothing is pushed or run until the organizer approves the team, and then each new member.
    participant.expect_text("cannot push or submit")
    organizer.click("1 team awaits")
    organizer.click(f"Approve {TEAM}")
    organizer.expect_text("The team is approved")
    teammate.page.reload()
    teammate.expect_text("you await approval")
    with organizer.page.expect_navigation():
        organizer.click("Approve member mate")
    teammate.page.reload()
    teammate.expect_text("participant@example.org")
    participant.page.goto("/challenges/c/team")
    participant.click("First submission")
    image_reference = re.search(r"docker push (\S+)", participant.page.inner_text("main"))[1]
    docker = ["docker", "--config", tmp_path / "docker"]
    image = images.build_image(f"echo first line; sleep 4; echo second line\n{PREDICT_SCRIPT}")
    for command in [
        ["login", image_reference.partition("/")[0], "-u", "x", "-p", token],
        ["tag", image, image_reference],
        ["push", image_reference],
        ["rmi", image_reference],
    ]:
        subprocess.run([*docker, *command], check=True, capture_output=True)

    # The dry run is shown immediately, and the hidden run's result is held.
    participant.click("Your team")
    participant.page.get_by_label("Dry run only").uncheck()
    participant.fill(Description="Older is sicker.")
    participant.page.get_by_role("button", name="Submit").click()
    participant.expect_text("second line")
    participant.expect_text("Memory to infer")
    wait_for_scored_runs(stack, 1)
    hidden_auroc = compute_age_auroc(tmp_path / "hidden")
    participant.page.reload()
    participant.expect_text("Results appear only at fixed times")
    assert terminal.run_json("status", 1)["hidden_run"]["scores"] is None
    teammate.click("Leaderboard")
    teammate.expect_text("No submission has a score yet")
    show_held_results(stack, participant, teammate)
    participant.expect_text(hidden_auroc)
    participant.click("Choose for the final")
    participant.expect_text("final submission")
    teammate.expect_text(f"{TEAM} is the only team with a score")
    teammate.click(TEAM)
    teammate.expect_text("Older is sicker.")
    assert TEAM in terminal("leaderboard").stdout

    # The organizer cancels, refunds, reruns, disqualifies and reinstates.
    slow_submission_id = terminal.run_json(
        "submit", images.build_image("sleep 600"), "--no-follow"
    )["id"]
    organizer.page.goto(f"/submissions/{slow_submission_id}")
    organizer.confirm("Cancel")
    organizer.expect_text("Dry run on synthetic data cancelled")
    organizer.click("Manage")
    organizer.click("Submissions")
    organizer.click("No. 1")
    organizer.click("Refund quota")
    organizer.expect_text("has its quota back")
    assert terminal.run_json("status")["quota"]["day"]["left"] == 3
    organizer.click("Rerun")
    wait_for_scored_runs(stack, 2)
    show_held_results(stack, organizer)
    organizer.expect_text(re.compile(r"Rerun on \S+ scored"))
    organizer.click("Manage")
    organizer.click("Teams")
    organizer.confirm("Disqualify")
    organizer.expect_text("removed from every leaderboard")
    assert terminal.run_json("leaderboard")["entries"] == []
    organizer.confirm("Reinstate")
    organizer.expect_text("The team is approved")

    # A rotation reruns the team's best submission on the new data version, and holds that result.
    table = tmp_path / "hidden/training/measurement.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    stack.operator("data", "release", tmp_path / "hidden", "--name", "rotated")
    wait_for_scored_runs(stack, 3)
    assert terminal.run_json("leaderboard", "--version", "rotated")["entries"] == []
    show_held_results(stack, participant)
    participant.expect_text("Rerun on rotated scored")
    participant.click("See the leaderboard of rotated")
    participant.expect_text(hidden_auroc)

    # The final is scored after its phase closes, and stays sealed until the organizer unseals it.
    stack.operator("data", "release", tmp_path / "final", "--phase", "final", "--reuse-patients")
    stack.clock.step(timedelta(days=2).total_seconds())
    wait_for_scored_runs(stack, 4)
    show_held_results(stack)
    organizer.click("Overview")
    organizer.expect_text("Final leaderboard sealed")
    final_auroc = compute_age_auroc(tmp_path / "final")
    teammate.click("Leaderboard")
    teammate.expect_text(hidden_auroc)
    assert final_auroc not in teammate.page.inner_text("main")
    with organizer.page.expect_navigation():
        organizer.confirm("Open the final leaderboard")
    teammate.expect_text("Final leaderboard")
    teammate.expect_text("Your team has rank 1 of 1")
    teammate.expect_text(final_auroc)

    # The team can read the site's report once the site's operator has approved it.
    stack.operator("report", "--out", tmp_path / "report")
    teammate.page.goto("/challenges/c/team")
    assert "The analysis of" not in teammate.page.inner_text("main")
    stack.operator("report", "--send", tmp_path / "report", input="y\n")
    teammate.page.reload()
    teammate.click("The analysis of")
    for expected_text in (TEAM, final_auroc):
        expect(teammate.page.locator("body")).to_contain_text(expected_text)
    assert [visitor.tab.errors for visitor in (organizer, participant, teammate)] == [[], [], []]

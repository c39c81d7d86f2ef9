"""Prints a report with 30 entries and long names in several scripts, and its exact copy, to PDF.

    python -m tests.tools.print_report DIRECTORY

The machine needs Chromium, and fonts such as Debian's fonts-noto-core and fonts-noto-cjk.
"""

import sys
import tempfile
from datetime import timedelta
from pathlib import Path

from housecall_data.questions.loading import load_question
from housecall_server.settings import ServerSettings
from housecall_worker.releases.question_changes import serialize_question
from tests.support.browser import launch_browser
from tests.support.long_names import LONG_NAMES
from tests.support.report_site import CLOSE_TIME, PHASES, SiteHarness
from tests.support.server_harness import ServerHarness

ENTRY_COUNT = 30
REMOVALS = {
    "index record before birth": 0,
    "not in the person table": 2,
    "outside the ages": 140,
    "by exclude 1": 412,
    "outcome window not ended by 2020-12-31": 95,
    "evaluated in an earlier version": 3000,
}


def run_challenge(server, site):
    """Score every team on a leaderboard, in the final, and frozen on later patients."""
    title = "Admission after a positive COVID-19 test"
    server.update_rules(title=title, phases=PHASES, analysis={"threshold": 0.4}).raise_for_status()
    site.question = serialize_question(load_question("covid-admission"))
    names = [*LONG_NAMES, *(f"Team {number}" for number in range(len(LONG_NAMES), ENTRY_COUNT))]
    site.release_version("week-1", range(1500))
    for index, name in enumerate(names):
        site.add_scored_team(name, 1.5 - 0.04 * index)

    def rerun_all(signal):
        while run := server.worker.claim_run():
            server.worker.send_heartbeat(run, starting=True)
            site.report_scores(run, signal - 0.04 * run["submission"])

    server.now = CLOSE_TIME + timedelta(days=2)
    site.release_version("cumulative", range(1500, 3000), phase="final")
    rerun_all(1.4)
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    site.release_version("spring-2021", range(4500, 6000), rerun="frozen", removals=REMOVALS)
    rerun_all(1.3)


def main():
    output_directory = Path(sys.argv[1]).absolute()
    with (
        tempfile.TemporaryDirectory() as home,
        ServerHarness(ServerSettings(home=home)).run_server() as server,
    ):
        server.create_default_challenge()
        site = SiteHarness(server, Path(home) / "at-site")
        run_challenge(server, site)
        site.run_command("report", "--out", output_directory / "report")
        site.run_command("report", "--out", output_directory / "exact", "--exact")
    with launch_browser() as browser:
        page = browser.new_page()
        for name in ("report", "exact"):
            page.goto((output_directory / name / "report.html").as_uri())
            page.pdf(path=output_directory / f"{name}.pdf", format="A4")


if __name__ == "__main__":
    main()

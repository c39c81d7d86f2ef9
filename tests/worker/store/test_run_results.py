"""What hidden runs and killed commands leave in the site store, and when it is deleted."""

import os
import time

import pytest

from housecall_core.temporary_directories import create_temporary_directory
from housecall_core.units import SECONDS_PER_DAY
from housecall_worker.egress import audit_log
from housecall_worker.releases import retirement
from tests.support.images import PREDICT_SCRIPT
from tests.support.stack import CliUser
from tests.support.stub_server import MockServerClient


def list_stored_results(site):
    """List the stored results other than logs, as ATTEMPT/NAME."""
    paths = site.store.root.glob("results/c/v1/*/*")
    return sorted(f"{path.parent.name[-1]}/{path.name}" for path in paths if path.suffix != ".txt")


def test_only_the_last_attempt_at_a_run_keeps_predictions_and_a_model(site):
    first = site.create_assignment("hidden", synthetic=True)
    second = first.model_copy(update={"attempt": 2})
    # A restored server repeats the second attempt. The first, which lost its lease, then ends late.
    steps = [(first, "scored"), (second, "scored"), (second, "scored"), (first, "cancelled")]
    for attempt, expected_state in steps:
        assert site.run_assignment(attempt, PREDICT_SCRIPT)[-1]["state"] == expected_state
    assert list_stored_results(site) == [
        "2/predictions.npy",
        "2/runtime",
        "2/settings.json",
        "2/trained",
    ]


def test_no_model_is_stored_in_the_results_until_the_run_is_scored(site):
    script = f"find {site.store.root}/results -name trained > {site.directory}/matches; exit 1"
    site.run_assignment(site.create_assignment("hidden", synthetic=True), script)
    assert ((site.directory / "matches").read_text(), list_stored_results(site)) == ("", [])
    assert list(site.store.root.glob("work/*/*")) == []


def test_hidden_log_is_readable_until_it_expires_and_other_results_remain(site):
    site.run_assignment(
        site.create_assignment("hidden", synthetic=True), f"printf 'a \\e[2Jsecret'{PREDICT_SCRIPT}"
    )
    operator = CliUser(site.directory, site_store=site.store.root)
    assert "a secret" in operator("data", "log", 1).stdout
    assert list(audit_log.read_audit_records(site.store))[-1].action == "read a hidden log"
    [results_directory] = site.store.root.glob("results/c/v1/*")
    for age_days, expected_logs in ((29, {"log.txt"}), (31, set())):
        for path in results_directory.iterdir():
            os.utime(path, (time.time() - age_days * SECONDS_PER_DAY,) * 2)
        site.create_worker().run_maintenance()
        expected_names = {"predictions.npy", "runtime", "settings.json", "trained", *expected_logs}
        assert {path.name for path in results_directory.iterdir()} == expected_names
    assert "for 30 days" in operator("data", "log", 1, expected_exit_code=1).stderr


@pytest.mark.parametrize("removed_by", ["worker", "purge"])
def test_stale_workspaces_are_removed_and_active_ones_remain(site, removed_by):
    def remove_workspaces():
        if removed_by == "worker":
            site.create_worker().run_maintenance()
        else:
            retirement.purge_version(site.store, MockServerClient(site.store), "c", site.version)

    site.create_assignment("hidden", synthetic=True)
    (staging_directory := site.store.root / "releasing").mkdir()
    # The second directory has the name of a workspace of release 0.3.0.
    abandoned_directory = site.store.root / ".housecall-tmp-abandoned"
    unlocked_directory = site.store.root / ".housecall-a1b2c3d4"
    unlocked_directory.mkdir()
    with create_temporary_directory(site.store.root) as active_directory:
        (abandoned_directory / "contents").mkdir(parents=True)
        with site.store.acquire_lock("release"):
            remove_workspaces()
        assert staging_directory.exists() and unlocked_directory.exists()
        assert not abandoned_directory.exists()
        for directory in (unlocked_directory, active_directory.parent):
            os.utime(directory, (time.time() - SECONDS_PER_DAY - 1,) * 2)
        remove_workspaces()
        assert not staging_directory.exists() and not unlocked_directory.exists()
        assert active_directory.exists()

"""Every name that 0.3.0's users type, send or store still exists. Additions are allowed."""

import subprocess
import sys

import pytest

from tests.released.assertions import assert_superset
from tests.released.installation import Installation, load_expected
from tests.released.scenarios import collect_interface

EXPECTED = load_expected("interface")
# Migrations drop or replace these names. The tests in tests/server/migrations cover the data.
DROPPED_NAMES = [
    "column score.auprc_resamples",
    "column ensemble.auprc_resamples",
    "column worker.no_dry_runs_until",
    "constraint uq_worker_site_id_name",
]


@pytest.fixture(scope="module")
def interface(tmp_path_factory):
    return collect_interface(Installation(tmp_path_factory.mktemp("interface")))


@pytest.mark.parametrize("section", ["cli", "settings", "database"])
def test_released_names_exist(interface, section):
    assert_superset(interface[section], set(EXPECTED[section]) - set(DROPPED_NAMES))


def test_released_api_operations_and_keys_exist(interface):
    def list_keys(api):
        return [f"{operation} {key}" for operation, keys in api.items() for key in ("", *keys)]

    # AUPRC's resamples stay at the site, and workers are upgraded together with the server.
    expected_keys = [key for key in list_keys(EXPECTED["api"]) if "auprc_resamples" not in key]
    assert_superset(list_keys(interface["api"]), expected_keys)


def test_settings_are_read_from_config_file_and_nested_variables(tmp_path):
    (tmp_path / "settings.toml").write_text("slots = 0\n")
    run_command = Installation(tmp_path).run_command
    assert "slots" in run_command("status", check=False, HOUSECALL_CONFIG="settings.toml").stderr
    assert "caps.cpus" in run_command("doctor", check=False, HOUSECALL_CAPS__CPUS="0").stderr


@pytest.mark.parametrize("module", ["housecall_cli.compose", "housecall_models.conan.explain"])
def test_module_that_users_run_imports(module):
    """0.3.0's compose.yaml and docs/models.md run these with `python -m`."""
    subprocess.run([sys.executable, "-P", "-c", f"import {module}"], check=True)

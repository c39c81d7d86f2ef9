"""The precedence of the sources of settings, and the errors that name a source."""

import pytest

from housecall_cli.client.settings_loader import load_client_settings
from housecall_cli.client_settings import ClientSettings
from housecall_cli.settings import load_settings
from housecall_core.errors import InputError


@pytest.fixture
def settings_path(tmp_path, monkeypatch):
    path = tmp_path / "housecall.toml"
    monkeypatch.setenv("HOUSECALL_CONFIG", str(path))
    return path


def test_option_overrides_variable_which_overrides_file(settings_path, monkeypatch):
    settings_path.write_text("slots = 2\n")
    monkeypatch.setenv("HOUSECALL_SLOTS", "")
    assert load_settings().slots == 2
    monkeypatch.setenv("HOUSECALL_SLOTS", "3")
    assert load_settings(slots=None).slots == 3
    assert load_settings(slots=4).slots == 4


def test_nested_variable_is_merged_into_the_file_table(settings_path, monkeypatch):
    settings_path.write_text("[caps]\ncpus = 2\nseconds = 60\n")
    monkeypatch.setenv("HOUSECALL_CAPS__CPUS", "3")
    caps = load_settings().caps
    assert (caps.cpus, caps.seconds) == (3, 60)


def test_invalid_value_in_the_file_is_reported_even_if_overridden(settings_path, monkeypatch):
    settings_path.write_text("slots = 0\n")
    monkeypatch.setenv("HOUSECALL_SLOTS", "1")
    with pytest.raises(InputError, match=r"housecall\.toml: slots"):
        load_settings()


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [("SLOTS", "0", "variable: slots"), ("CAPS", "{", "variable cannot be read.*caps")],
)
def test_invalid_variable_is_reported(monkeypatch, name, value, expected_message):
    monkeypatch.setenv(f"HOUSECALL_{name}", value)
    with pytest.raises(InputError, match=expected_message):
        load_settings()


@pytest.mark.parametrize("has_file", [False, True])
def test_client_settings_equal_the_full_settings(settings_path, monkeypatch, has_file):
    settings_path.write_text('build_network = "host"\ntoken = "from_file"\n')
    if not has_file:
        monkeypatch.delenv("HOUSECALL_CONFIG")
    for name, value in {"TOKEN": "a", "SITE_TOKEN": "", "HOME": "~/h", "SERVER_URL": "b"}.items():
        monkeypatch.setenv(f"HOUSECALL_{name}", value)
    for server_url in (None, "https://option"):
        expected = load_settings(server_url=server_url).extract_settings(ClientSettings)
        assert dict(load_client_settings(server_url=server_url)).items() >= dict(expected).items()

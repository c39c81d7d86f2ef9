"""The table of commands, and the output that all commands share."""

import json
import math
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from typer.testing import CliRunner

from housecall_cli.main import COMMANDS, build_app
from housecall_cli.output.console import emit_result, strip_control_characters
from housecall_core.schemas.teams import QuotaWindow


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_loads_and_has_help(name):
    result = CliRunner().invoke(build_app(name), [name, "--help"], catch_exceptions=False)
    assert result.exit_code == 0


def test_emit_result_serializes_nested_models_and_keeps_infinity(capsys):
    window = QuotaWindow(limit=3, left=1, renews_at=datetime(2030, 1, 7, tzinfo=UTC))
    emit_result({"windows": [window], "factor": math.inf}, "text", as_json=True)
    expected = {"windows": [window.model_dump(mode="json")], "factor": math.inf}
    assert capsys.readouterr().out == json.dumps(expected, indent=2) + "\n"


def test_terminal_control_sequences_are_removed():
    assert strip_control_characters("\x1b[31ma\x1b[2K\x07\r\nb\tc") == "a\nb\tc"


def test_participants_commands_import_no_slow_library():
    script = (
        "import sys; from housecall_cli import main\n"
        "for name in ('status', 'submit', 'login', 'leaderboard', 'storage'):\n"
        "    main._build_app_quickly(name)\n"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "httpx" in modules
    assert {"click", "numpy", "pydantic_settings", "rich"}.isdisjoint(modules)


def test_the_servers_commands_import_no_library_of_the_worker_extra():
    modules = ", ".join(f"housecall_cli.commands.{name}" for name in ("audit", "backup", "serve"))
    script = f"import sys, {modules}; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"docker", "duckdb", "numba", "polars"}.isdisjoint(imported_modules)

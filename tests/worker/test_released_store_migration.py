"""Commands on the site store that 0.3.0 wrote, with its data versions marked as real data."""

import hashlib
import json
from collections import Counter

import pytest
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.errors import InputError
from housecall_core.omop import ALL_TABLE_COLUMNS
from housecall_worker import migration
from housecall_worker.reports import figures
from housecall_worker.store.site_store import SiteStore
from tests.released.assertions import assert_includes
from tests.released.installation import Installation, extract_archive, load_expected
from tests.support.omop_factories import (
    build_bleeding_records,
    build_question_toml,
    get_date,
    read_csv_rows,
    read_labels,
    write_export,
)
from tests.support.release_harness import update_metadata

EXPECTED = load_expected("outputs")["values"]
ROW_ID_COLUMNS = {"preceding_visit_occurrence_id", *(f"{name}_id" for name in ALL_TABLE_COLUMNS)}


def count_records(version_directory):
    """Count the distinct rows of each mounted file, without the columns that are renumbered."""
    return {
        path: Counter(
            tuple(value for name, value in row.items() if name not in ROW_ID_COLUMNS)
            for row in read_csv_rows(path)
        )
        for path in version_directory.glob("*/*")
    }


class Site:
    """Runs commands in this process, against the installation's server."""

    def __init__(self, installation):
        self.directory = installation.directory
        self.store = SiteStore(installation.home / "site")
        self._environment = installation.environment

    def run_command(self, *arguments):
        command_line = list(map(str, arguments))
        app = build_app(command_line[0])
        result = CliRunner().invoke(
            app, command_line, "y", self._environment, catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    def run_json(self, *arguments):
        stdout = self.run_command(*arguments, "--json")
        return json.loads(stdout[stdout.index("{") :])

    def generate_report(self, version_name, *options):
        output_directory = self.directory / f"report-{version_name}"
        return self.run_json(
            "report", "--version", version_name, "--out", output_directory, *options
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    installation = Installation(extract_archive(tmp_path_factory.mktemp("released")))
    for name in ("v1", "v2"):
        update_metadata(installation.home / "site/versions/admission" / name, synthetic=False)
    with installation.run_server():
        yield Site(installation)


def test_migration_changes_no_report_ensemble_or_stored_result(site, monkeypatch):
    monkeypatch.setattr(figures, "_render_svg", lambda _: "<svg/>")
    versions = {version.name: version for version in site.store.list_versions()}
    source_ids = read_labels(versions["v1"].gold_standard_path)
    weights_path = site.directory / "weights.csv"
    rows = "".join(f"{person_id},{1 + person_id % 3}\n" for person_id in source_ids)
    weights_path.write_text(f"person_id,weight\n{rows}")

    def collect_outputs():
        return {
            "weighted report": site.generate_report("v1", "--weights", weights_path),
            # The approved report on v1 restricts this one, because they share patients.
            "later report": site.generate_report("v2"),
            "ensemble": site.run_json("ensemble", "--version", "v1"),
            "records": count_records(versions["v1"].directory),
            "results": {
                path: path.read_bytes()
                for path in site.store.root.glob("results/**/*")
                if path.is_file()
            },
        }

    expected_outputs = collect_outputs()
    migration.ensure_version_migrated(site.store, versions["v1"], print)
    assert site.generate_report("v2") == expected_outputs["later report"]
    migration.migrate_versions(site.store, print)
    assert read_labels(versions["v1"].gold_standard_path).keys().isdisjoint(source_ids)
    assert collect_outputs() == expected_outputs
    assert_includes(site.generate_report("v1")["tables"], EXPECTED["report"]["tables"])
    for name, expected_leaderboard in EXPECTED["leaderboards"].items():
        assert_includes(site.run_json("leaderboard", "--version", name), expected_leaderboard)
    draft_result = site.run_json("report", "--send", site.directory / "draft-report")
    assert_includes(draft_result, EXPECTED["pending draft"])
    assert site.run_json("audit", "verify", "--site")["intact"]


def test_operator_sees_how_a_version_was_made(site):
    assert "format 1, which records no question" in site.run_command("data", "show", "v1")
    export = write_export(
        site.directory / "export", build_bleeding_records(range(1, 121)), is_minimal=True
    )
    person_path = export / "person.csv"
    person_path.write_bytes(person_path.read_text().replace("MRN", "Nº").encode("latin-1"))
    question_path = site.directory / "q.toml"
    question_toml = build_question_toml(f"split.evaluate_from = {get_date(61)}")
    question_path.write_text(question_toml)
    command = (
        *("data", "release", export, "--question", question_path, "--as-of", get_date(210)),
        *("--encoding=latin-1", "--synthetic", "--moving-window", "--rerun=none"),
    )
    release_text = site.run_command(*command)
    show_text = site.run_command("data", "show", "v3")
    provenance = site.run_json("data", "show", "v3")["provenance"]
    assert provenance["as_of"] == str(get_date(210))
    assert provenance["attrition"][-1]["cases"] == 40
    for step in provenance["attrition"]:
        assert step["rule"] in release_text
        assert step["rule"] in show_text
    assert "outcome.days = [1, 90]" in show_text
    assert f"{hashlib.sha256(person_path.read_bytes()).hexdigest()}  person.csv" in show_text
    question_path.write_text(question_toml.replace("[1, 90]", "[1, 60]"))
    with pytest.raises(InputError, match="add --new-question"):
        site.run_command(*command)
    stdout = site.run_command(*command, "--new-question")
    assert stdout.endswith("v4 is released to admission, as synthetic data for hidden runs.\n")

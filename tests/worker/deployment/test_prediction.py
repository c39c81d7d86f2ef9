"""`housecall predict` with the process runner, from the release to the output file."""

import hashlib
import json
import shutil
import stat

import polars as pl
import psycopg
import pytest

from housecall_worker.deployment.model_card import render_model_card
from housecall_worker.deployment.stored_models import find_stored_model
from housecall_worker.egress.run_descriptions import fetch_run_descriptions
from housecall_worker.store import run_results
from tests.support.model_site import INFER_SCRIPT, assert_includes_scores, open_model_site
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    build_bleeding_records,
    build_question,
    build_question_toml,
    build_record,
    get_date,
    write_export,
)
from tests.support.release_harness import overwrite_file
from tests.support.server_fixtures import create_postgres_database
from tests.support.source_database import add_password, load_table

SPLIT_TOML = "split.evaluation_share = 0.5"
PERSON_IDS = range(1, 161)
NEW_PERSON_IDS = range(1001, 1081)
# The release evaluates people with an index day up to 140, whose outcome windows have ended.
AS_OF_DATE = get_date(230)


@pytest.fixture(scope="module")
def model_site(tmp_path_factory, migrated_server_directory):
    """Submission 1 is trained on v1, retrained on v2, and rerun frozen on v3."""
    directory = tmp_path_factory.mktemp("predict")
    with open_model_site(directory, migrated_server_directory, runner="process") as site:
        site.export = write_export(directory / "export", build_bleeding_records(PERSON_IDS))
        question = build_question(SPLIT_TOML)
        site.release_export(site.export, question=question, for_dry_runs=True)
        site.versions = {}
        for as_of_day, rerun in ((210, "retrain"), (220, "retrain"), (230, "frozen")):
            version = site.release_export(
                site.export, question=question, as_of=get_date(as_of_day), rerun=rerun
            )
            site.versions[version.name] = version
            if version.name == "v1":
                site.submit_scripts("sound")
                crash_script = '[[ $(wc -l < "$DATA_DIR/person.csv") -lt 150 ]] || exit 1'
                site.submit_scripts("fragile", f"echo secret; {crash_script}\n{INFER_SCRIPT}")
            site.run_worker()
        yield site


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "scores.csv"


@pytest.mark.parametrize(
    ("options", "version_name", "trained_on"),
    [((), "v2", "v2"), (("--version", "v1"), "v1", "v1"), (("--version", "v3"), "v3", "v2")],
)
def test_scores_equal_those_of_the_run(model_site, output_path, options, version_name, trained_on):
    rows, summary = model_site.predict(1, model_site.export, output_path, *options)
    assert_includes_scores(rows, model_site.read_run_scores(1, model_site.versions[version_name]))
    assert rows.columns == ["person_id", "index_date", "score"]
    assert rows.drop("score").rows() == [(number, get_date(number)) for number in PERSON_IDS]
    assert [model["trained_on"] for model in summary["models"]] == [trained_on]
    assert summary["drift"][0]["shifts"] == []
    assert stat.S_IMODE(output_path.stat().st_mode) == 0o600
    record = model_site.list_audit_details("predicted")[-1]
    assert record["sha256"] == hashlib.sha256(output_path.read_bytes()).hexdigest()
    assert (record["source"], record["models"]) == (str(model_site.export), summary["models"])


def test_new_patients_need_no_outcome_table_and_its_loss_is_drift(model_site, tmp_path):
    records = [build_record(DRUG_TABLE, number, DRUG_CONCEPT_ID, 400) for number in NEW_PERSON_IDS]
    export = write_export(tmp_path / "new", records, is_minimal=True)
    output_path = tmp_path / "missing" / "scores.csv"
    result = model_site.run_command("predict", 1, export, "--out", output_path)
    assert pl.read_csv(output_path)["person_id"].to_list() == list(NEW_PERSON_IDS)
    assert "Scored 80 samples of 80 people" in result.stdout
    drift_line = next(line for line in result.stdout.splitlines() if "any record" in line)
    assert drift_line.split() == [f"{CONDITION_TABLE},", "any", "record", "100.0%", "0.0%"]


def test_records_after_the_index_date_change_no_score(model_site, tmp_path):
    records = build_bleeding_records(PERSON_IDS)
    records += [build_record(CONDITION_TABLE, number, 999, number + 1) for number in PERSON_IDS]
    rows, _ = model_site.predict(1, write_export(tmp_path / "later", records), tmp_path / "s.csv")
    assert_includes_scores(rows, model_site.read_run_scores(1, model_site.versions["v2"]))


def test_a_failed_model_is_audited_and_leaves_only_its_log(model_site, output_path):
    error = model_site.get_command_error("predict", 2, model_site.export, "--out", output_path)
    assert error.startswith("Submission 2 failed: crashed.")
    log_path = model_site.store.root / "results/c/v2/predict-submission-2/log.txt"
    assert str(log_path) in error
    assert "secret" in log_path.read_text()
    assert "secret" not in error
    assert model_site.list_audit_details("failed to predict")[-1]["models"][0]["submission"] == 2
    assert list(output_path.parent.iterdir()) == []
    assert list(model_site.store.root.glob(".housecall-*")) == []
    assert list(model_site.store.root.glob("work/*/*")) == []


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["best"], "must be a number or `ensemble`"),
        ([99], "Submission 99 has no trained model"),
        ([1, "--version", "v9"], "Choose --version from: v1, v2, v3"),
        ([1, "--challenge", "other"], "belongs to c"),
        ([1, "--question", "mortality"], "--question differs from the question of v2"),
        (["ensemble"], "has no approved ensemble"),
    ],
)
def test_bad_arguments_are_refused(model_site, output_path, arguments, expected_message):
    submission, *options = arguments
    assert expected_message in model_site.get_command_error(
        "predict", submission, model_site.export, "--out", output_path, *options
    )
    assert not output_path.exists()


def test_an_existing_file_is_not_replaced(model_site, output_path):
    output_path.write_text("mine")
    error = model_site.get_command_error("predict", 1, model_site.export, "--out", output_path)
    assert ("already a file" in error, output_path.read_text()) == (True, "mine")


def test_an_output_path_below_a_file_is_refused(model_site, output_path):
    output_path.touch()
    arguments = ("predict", 1, model_site.export, "--out", output_path / "scores.csv")
    assert "is not a writable directory" in model_site.get_command_error(*arguments)


def test_a_failed_write_is_audited(model_site, output_path, monkeypatch):
    def create_file(*_):
        output_path.touch()
        return []

    monkeypatch.setattr("housecall_worker.deployment.prediction._measure_drifts", create_file)
    record_count = len(model_site.list_audit_details("failed to predict"))
    error = model_site.get_command_error("predict", 1, model_site.export, "--out", output_path)
    assert "already a file" in error
    assert len(model_site.list_audit_details("failed to predict")) == record_count + 1


@pytest.mark.parametrize("is_score_public", [True, False])
def test_a_model_card_has_only_a_public_score(model_site, is_score_public):
    model = find_stored_model(model_site.store, model_site.server_client, 1, None)
    [description] = fetch_run_descriptions(
        model_site.server_client, [model.scored_run.run_id]
    ).values()
    assert description.is_score_public
    description.is_score_public = is_score_public
    card = render_model_card(
        model, build_question(), description, limits=model.settings.limits, platform="linux/amd64"
    )
    assert ("| AUROC |" in card) == is_score_public


def test_a_model_of_the_process_runner_is_not_exported(model_site, output_path):
    error = model_site.get_command_error("model", "export", 1, "--out", output_path)
    assert "has no image to export" in error


@pytest.fixture
def store_copy(model_site, tmp_path, monkeypatch):
    """Make commands use a copy of the site store, and return the copy's directory."""
    shutil.copytree(model_site.store.root, tmp_path / "store")
    monkeypatch.setenv("HOUSECALL_SITE_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


def test_format_1_needs_the_question_and_the_settings_from_the_server(
    model_site, store_copy, tmp_path, output_path
):
    metadata_path = store_copy / "versions/c/v2/version.json"
    metadata = json.loads(metadata_path.read_text())
    del metadata["provenance"], metadata["format"]
    overwrite_file(metadata_path, json.dumps(metadata))
    for path in store_copy.glob("results/*/*/*/settings.json"):
        path.unlink()
    error = model_site.get_command_error("predict", 1, model_site.export, "--out", output_path)
    assert "does not record its question" in error
    (question_path := tmp_path / "q.toml").write_text(build_question_toml())
    rows, _ = model_site.predict(1, model_site.export, output_path, "--question", question_path)
    assert_includes_scores(rows, model_site.read_run_scores(1, model_site.versions["v2"]))


def test_a_model_is_used_without_the_server(model_site, output_path):
    sent_count = len(model_site.list_audit_details("sent"))
    model_site.predict(1, model_site.export, output_path)
    assert len(model_site.list_audit_details("sent")) == sent_count


def test_models_of_withdrawn_or_purged_versions_are_not_used(model_site, store_copy, output_path):
    arguments = ("predict", 1, model_site.export, "--out", output_path, "--version", "v3")
    (store_copy / "versions/c/.v2.withdrawn").touch()
    assert "v2 was withdrawn" in model_site.get_command_error(*arguments)
    shutil.rmtree(store_copy / "results/c/v2")
    assert "is no longer in" in model_site.get_command_error(*arguments)
    assert model_site.predict(1, model_site.export, output_path)[1]["version"] == "v1"


def test_changed_code_is_not_run(model_site, store_copy, output_path):
    [results_directory] = store_copy.glob("results/c/v2/submission-1-*")
    (run_results.get_code_directory(results_directory) / "infer.sh").write_text("true")
    error = model_site.get_command_error("predict", 1, model_site.export, "--out", output_path)
    assert "no longer has the image or code" in error


def test_last_records_have_the_index_dates_of_the_release(tmp_path, migrated_server_directory):
    """The release's as-of date precedes each even person's second index record."""
    records = build_bleeding_records(PERSON_IDS)
    records += [
        build_record(DRUG_TABLE, number, DRUG_CONCEPT_ID, 240) for number in PERSON_IDS[1::2]
    ]
    question = build_question(SPLIT_TOML, index=f'{INDEX_TOML}, record = "last"')
    with open_model_site(tmp_path, migrated_server_directory, runner="process") as site:
        export = write_export(tmp_path / "export", records)
        options = {"question": question, "as_of": AS_OF_DATE}
        site.release_export(export, for_dry_runs=True, **options)
        version = site.release_export(export, **options)
        site.submit_scripts("sound")
        site.run_worker()
        rows, _ = site.predict(1, export, tmp_path / "same.csv")
        assert_includes_scores(rows, site.read_run_scores(1, version))
        write_export(export, [*records, build_record(CONDITION_TABLE, 2, BLEED_CONCEPT_ID, 245)])
        rows, _ = site.predict(1, export, tmp_path / "newer.csv")
        assert (rows["index_date"] == get_date(240)).sum() == len(PERSON_IDS) // 2


def test_postgresql_is_a_source_for_predict_and_release(model_site, output_path, tmp_path):
    (tmp_path / "question.toml").write_text(build_question_toml(SPLIT_TOML))
    with create_postgres_database() as url, psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE SCHEMA cdm")
        for path in model_site.export.iterdir():
            load_table(connection, path)
        source, password = add_password(f"{url}?schema=cdm")
        rows, summary = model_site.predict(1, source, output_path)
        result = model_site.run_command(
            *("data", "release", source, "--question", tmp_path / "question.toml"),
            *("--as-of", AS_OF_DATE, "--rerun", "frozen", "--synthetic"),
        )
    assert_includes_scores(rows, model_site.read_run_scores(1, model_site.versions["v2"]))
    assert model_site.list_audit_details("predicted")[-1]["source"].endswith("?schema=cdm")
    # The database has the rows of the latest version, so the release registers that version again.
    assert "v3" in result.stdout
    assert [version.name for version in model_site.store.list_versions()][-1] == "v3"
    assert password not in f"{result.output} {summary}"
    assert password not in model_site.get_command_error("predict", source, 1, "--out", "a.csv")
    for path in model_site.store.root.rglob("*"):
        assert not path.is_file() or password.encode() not in path.read_bytes()

"""The design of the COVID-19 EHR DREAM Challenge's paper, from the first release to the report.

The server, the releases, the worker and the commands are real. Python functions replace the images.
"""

import pickle
from contextlib import closing
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from housecall_cli.sample_data import write_synthetic_export
from housecall_worker.daemon.worker import Worker
from housecall_worker.egress.client import ServerClient
from housecall_worker.settings import SiteSettings
from housecall_worker.store.source_ids import read_evaluation_labels, read_patient_ids
from tests.support.images import build_fake_image
from tests.support.in_process_runner import InProcessRunner
from tests.support.report_site import SiteHarness
from tests.support.server_fixtures import on_sqlite
from tests.support.server_harness import TeamClient, build_two_phases

FIRST_AS_OF_DATE = date(2020, 9, 7)
CUMULATIVE_AS_OF_DATE, PROSPECTIVE_AS_OF_DATE = date(2020, 10, 19), date(2020, 12, 31)


@dataclass(frozen=True)
class CountModel:
    """A logistic regression on a patient's age, or on their counts of the commonest concepts."""

    table: str
    column: str

    def build_features(self, data_directory, concept_ids):
        people = pl.read_csv(data_directory / "person.csv", columns=["person_id", "year_of_birth"])
        if self.table == "person":
            return people["person_id"], (people.select(self.column).to_numpy() - 1970) / 20
        counts = (
            pl.read_csv(data_directory / f"{self.table}.csv", columns=["person_id", self.column])
            .group_by("person_id")
            .agg((pl.col(self.column) == key).sum().alias(str(key)) for key in concept_ids)
        )
        rows = people.join(counts, on="person_id", how="left", maintain_order="left").fill_null(0)
        return people["person_id"], np.log1p(rows.drop(people.columns).to_numpy())

    def train(self, directories):
        data_directory = directories["/data"]
        concepts = pl.read_csv(data_directory / f"{self.table}.csv", columns=[self.column])
        concept_ids = concepts[self.column].value_counts().top_k(20, by=["count", self.column])
        concept_ids = concept_ids[self.column].to_list()
        person_ids, features = self.build_features(data_directory, concept_ids)
        labels = dict(pl.read_csv(data_directory / "goldstandard.csv").rows())
        regression = LogisticRegression().fit(features, [labels[key] for key in person_ids])
        content = pickle.dumps((concept_ids, regression, len(person_ids)))
        (directories["/model"] / "model.pickle").write_bytes(content)

    def predict(self, model_directory, data_directory):
        concept_ids, regression, _ = pickle.loads((model_directory / "model.pickle").read_bytes())
        person_ids, features = self.build_features(data_directory, concept_ids)
        return pl.DataFrame(
            [person_ids, pl.Series("score", regression.predict_proba(features)[:, 1])]
        )

    def infer(self, directories):
        predictions = self.predict(directories["/model"], directories["/data"])
        predictions.write_csv(directories["/output"] / "predictions.csv")


MODELS = {
    "age": CountModel("person", "year_of_birth"),
    "conditions": CountModel("condition_occurrence", "condition_concept_id"),
    "drugs": CountModel("drug_exposure", "drug_concept_id"),
    "visits": CountModel("visit_occurrence", "visit_concept_id"),
}


@on_sqlite
def test_the_study_of_the_paper_runs_from_weekly_versions_to_later_patients(
    server, small_split, tmp_path
):
    phases = build_two_phases(final_overrides={"finalists": "best-ever"})
    phases[0]["closes"], phases[1]["closes"] = (
        (server.now + timedelta(days=days)).isoformat() for days in (13, 14)
    )
    server.update_rules(phases=phases, analysis={"threshold": 0.2}).raise_for_status()
    site, export_directory = SiteHarness(server, tmp_path / "at-site"), tmp_path / "export"
    write_synthetic_export(
        export_directory, question_name="covid-admission", patient_count=4000, seed=2
    )
    models_by_digest, models_by_submission = {}, {}

    def submit_model(team, model_name):
        digest = team.push_image(build_fake_image()).digest
        models_by_digest[digest] = models_by_submission[team.create_submission()] = MODELS[
            model_name
        ]

    def release_version(name, as_of, *options):
        options = ["--question", "covid-admission", "--as-of", as_of, "--name", name, *options]
        site.run_command("data", "release", export_directory, "--synthetic", *options)

    def run_queue():
        server.reconcile_runs()
        with closing(ServerClient(server.url, server.site.token, site.store)) as server_client:
            worker = Worker(
                SiteSettings(allow_shared_host=True, hold_seconds=0),
                store=site.store,
                runner=InProcessRunner(models_by_digest),
                server_client=server_client,
                load_bundled_model=None,
            )
            with worker.open_session():
                worker.drain_queue()
        server.advance_clock(minutes=1)

    # Teams submit to two weekly versions.
    site.run_command("data", "release", small_split, "--synthetic", "--for-dry-runs")
    teams = {name: TeamClient(server, name) for name in "ABC"}
    weekly_submissions = [{"A": "visits", "B": "age"}, {"A": "conditions", "C": "drugs"}]
    best_scores = {}
    for week, model_names in enumerate(weekly_submissions):
        release_version(f"week-{week + 1}", FIRST_AS_OF_DATE + timedelta(weeks=week))
        for team_name, model_name in model_names.items():
            submit_model(teams[team_name], model_name)
        run_queue()
        for entry in server.list_leaderboard_entries():
            best_scores.setdefault(entry["name"], []).append((entry["auroc"], entry["submission"]))
        server.advance_clock(days=7)

    # Each team's best submission on any version is retrained on the cumulative data.
    release_version("cumulative", CUMULATIVE_AS_OF_DATE, "--phase", "final", "--reuse-patients")
    server.advance_clock(days=2)
    run_queue()
    server.organizer.request_json("POST", "/api/challenges/c/unseal")
    finalists = {entry["name"]: entry["submission"] for entry in server.list_leaderboard_entries()}
    assert finalists == {name: max(scores)[1] for name, scores in best_scores.items()}
    tables = site.generate_report()
    assert {row["attribute"] for row in tables["subgroups"]} >= {"age", "sex", "index date"}
    assert all(row["bayes_factor_value"] for row in tables["ranking"])
    assert {row["version"] for row in tables["versions"]} == {
        "week-1", "week-2", "cumulative"
    }  # fmt: skip
    site.send_report()
    ensemble = site.run_command("ensemble", "--send")
    leaderboard = server.anonymous_client.request_json("GET", "/api/challenges/c/leaderboard")
    assert leaderboard["ensemble"]["auroc"] == ensemble["auroc"] > 0.6

    # The same models are scored on patients who are in no earlier version.
    release_version("later", PROSPECTIVE_AS_OF_DATE, "--rerun", "frozen", "--new-patients-only")
    run_queue()
    *_, cumulative_version, later_version = site.store.list_versions("c")
    later_labels = read_evaluation_labels(later_version).gold_standard
    assert not np.isin(later_labels.person_ids, read_patient_ids(cumulative_version)).any()
    report = site.run_command("report", "--out", site.report_directory)
    rows = {(row["name"], row["version"]): row for row in report["tables"]["frozen"]}
    assert rows.keys() == {(name, version) for name in "ABC" for version in ("cumulative", "later")}
    for name, submission_id in finalists.items():
        [model_path] = site.store.root.glob(
            f"results/c/cumulative/submission-{submission_id}-*/trained/model/model.pickle"
        )
        assert (
            pickle.loads(model_path.read_bytes())[2] == cumulative_version.metadata.training.people
        )
        predictions = models_by_submission[submission_id].predict(
            model_path.parent, later_version.directory / "evaluation"
        )
        row = rows[name, "later"]
        assert (row["submission"], row["trained_on"]) == (submission_id, "cumulative")
        expected_auroc = roc_auc_score(later_labels.labels, predictions.sort("person_id")["score"])
        assert row["auroc"] == pytest.approx(expected_auroc, abs=0.00051)
        assert row["intercept_low"] < row["intercept"] < row["intercept_high"]

    # The supplement describes the study, and the teams can read it once the site approves it.
    assert "within 21 days" in report["question"]["Question"][0]
    assert "evaluated in an earlier version" in report["tables"]["attrition"][-1]["rules"]
    assert {"characteristics", "calibration", "decision-curves", "drop"} <= report["tables"].keys()
    site.send_report()
    assert "Frozen models over time" in teams["A"]("GET", "/api/challenges/c/reports/later").text

"""A site with a real store and server. Tests supply the predictions; no container runs."""

import json
from contextlib import closing
from datetime import timedelta

import numpy as np
import polars as pl
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.schemas.worker import RunAssignment
from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.splitting.partition_size import PartitionSize
from housecall_data.splitting.service import SplitSummary
from housecall_stats.bootstrap.evaluation import draw_bootstrap_plan, evaluate_predictions
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.run_reporter import serialize_scores
from housecall_worker.releases.finalize import finalize_version
from housecall_worker.releases.service import release_version
from housecall_worker.store import run_results
from housecall_worker.store.data_version import Provenance
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels
from tests.support.server_harness import START_TIME, TeamClient

PATIENT_COUNT = 6000
RNG = np.random.default_rng(0)
LABELS = RNG.random(PATIENT_COUNT) < 0.2
IS_FEMALE = RNG.random(PATIENT_COUNT) < 0.5
CLOSE_TIME = START_TIME + timedelta(days=5)
PHASES = [
    {"name": "open", "closes": CLOSE_TIME.isoformat()},
    {"name": "final", "closes": (CLOSE_TIME + timedelta(days=1)).isoformat(), "final": True},
]


def simulate_scores(submission_id, signal):
    noise = np.random.default_rng(submission_id).normal(size=PATIENT_COUNT)
    return 1 / (1 + np.exp(1 - noise - signal * LABELS))


def _write_partition(directory, rows):
    directory.mkdir(parents=True)
    for table_name, columns in {
        "goldstandard": {"status": LABELS[rows].astype(int)},
        "person": {
            "gender_concept_id": np.where(IS_FEMALE[rows], 8532, 8507),
            "year_of_birth": 1940 + rows % 60,
        },
        "visit_occurrence": {
            "visit_concept_id": 9202,
            "visit_start_date": [f"2020-{1 + row // 250 % 12:02}-01" for row in rows],
        },
    }.items():
        pl.DataFrame({"person_id": rows + 1} | columns).write_csv(directory / f"{table_name}.csv")
    return PartitionSize(people=len(rows), cases=LABELS[rows].sum())


class SiteHarness:
    def __init__(self, server, home):
        self.server, self.home = server, home
        self.store, self.report_directory = SiteStore(home / "site"), home / "report"
        self._released = {}
        self.question = None

    def release_version(
        self, name, rows, *, training_rows=range(3000, 4500), removals=None, **registration_fields
    ):
        """Release `rows` for evaluation. `removals` has the patients that each rule removed."""
        version_directory, rows = self.store.get_versions_directory("c") / name, np.array(rows)
        sizes = [
            _write_partition(version_directory / partition, np.array(partition_rows))
            for partition, partition_rows in (("training", training_rows), ("evaluation", rows))
        ]
        attrition, patient_count = [], sum(size.people for size in sizes)
        for rule, removed_count in reversed(({"start": 0} | (removals or {})).items()):
            attrition.insert(0, AttritionStep(rule=rule, people=patient_count, cases=0))
            patient_count += removed_count
        provenance = Provenance(
            question=self.question,
            contract="covid",
            as_of=None,
            attrition=attrition,
            source_files={},
        )
        version = finalize_version(
            version_directory,
            SplitSummary(*sizes),
            synthetic=False,
            for_dry_runs=False,
            build_provenance=lambda: provenance,
        )
        self._released[name] = rows, draw_bootstrap_plan(LABELS[rows], version.metadata.seed)
        self.server.release_data_version(
            name, digest=version.metadata.digest, **registration_fields
        )

    def release_export(self, export_directory, options):
        """Release an OMOP export as real data. Its simulated scores are unrelated to its labels."""
        with closing(ServerClient(self.server.url, self.server.site.token, self.store)) as client:
            version = release_version(
                export_directory,
                store=self.store,
                server_client=client,
                challenge="c",
                name="export",
                synthetic=False,
                for_dry_runs=False,
                log_progress=lambda _: None,
                options=options,
            )
        gold_standard = read_evaluation_labels(version).gold_standard
        plan = draw_bootstrap_plan(
            gold_standard.labels, version.metadata.seed, patient_ids=gold_standard.patient_ids
        )
        self._released[version.name] = np.arange(len(gold_standard.labels)), plan
        return version

    def report_scores(self, run, signal, **score_overrides):
        rows, plan = self._released[run["version"]]
        scores = simulate_scores(run["submission"], signal)[rows]
        np.save(
            run_results.ensure_results_directory(self.store, RunAssignment(**run))
            / "predictions.npy",
            scores,
        )
        encoded_scores = serialize_scores(evaluate_predictions(plan, scores)).model_dump()
        self.server.worker.report_result(
            run, state="scored", scores=encoded_scores | score_overrides
        )
        self.server.advance_clock(minutes=30)

    def start_run(self, team):
        team.create_submission()
        self.server.worker.pass_dry_run()
        return self.server.worker.start_run("hidden")

    def add_scored_team(self, name, signal):
        team = TeamClient(self.server, name)
        self.report_scores(self.start_run(team), signal)
        return team

    def rerun_all(self, signal=0.8):
        while run := self.server.worker.claim_run():
            self.server.worker.send_heartbeat(run, starting=True)
            self.report_scores(run, signal)

    def run_command(self, *arguments, answer="y"):
        environment = {
            "HOUSECALL_HOME": str(self.home),
            "HOUSECALL_SERVER_URL": self.server.url,
            "HOUSECALL_SITE_TOKEN": self.server.site.token,
        }
        command_line = [*map(str, arguments), "--json"]
        app = build_app(command_line[0])
        result = CliRunner().invoke(app, command_line, answer, environment, catch_exceptions=False)
        return (
            json.loads(result.stdout[result.stdout.index("{") :]) if not result.exit_code else None
        )

    def generate_report(self, *options):
        return self.run_command("report", "--out", self.report_directory, *options)["tables"]

    def send_report(self, **options):
        return self.run_command("report", "--send", self.report_directory, **options)


def score_final_phase(server, site):
    server.now = CLOSE_TIME + timedelta(days=2)
    site.release_version("last", range(2000, 3000), phase="final")
    site.rerun_all()

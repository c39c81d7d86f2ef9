"""A server, a site and a worker in one process, on which small models are trained and scored."""

import io
import json
import re
import shutil
import subprocess
import tarfile
from contextlib import closing, contextmanager

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from housecall_cli.main import build_app
from housecall_core.errors import InputError
from housecall_server.settings import ServerSettings
from housecall_worker.daemon.worker import Worker
from housecall_worker.egress.audit_log import read_audit_records
from housecall_worker.egress.client import ServerClient
from housecall_worker.releases.options import ReleaseOptions
from housecall_worker.releases.service import release_version
from housecall_worker.runners.base import ModelDirectory
from housecall_worker.runners.factory import create_runner
from housecall_worker.settings import SiteSettings
from housecall_worker.store import run_results
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels
from tests.support.images import build_fake_image
from tests.support.server_harness import ServerHarness

# The scripts use only what is built into bash. The model is the number of training rows. A score
# depends on the model, on the sample's `person_id`, and on each of the sample's conditions.
TRAIN_SCRIPT = """
mapfile rows < "$DATA_DIR/person.csv"
echo "${#rows[@]}" > "$MODEL_DIR/weight"
"""
INFER_SCRIPT = """
set -e
read -r weight < "$MODEL_DIR/weight"
# A second use of this directory would give other scores.
echo 0 > "$MODEL_DIR/weight"
[[ -s $DATA_DIR/data_dictionary.csv && ! -e $DATA_DIR/goldstandard.csv ]]
: > written-to-working-directory
declare -A sums
while IFS=, read -r id _ concept _; do
  [[ $id == person_id ]] || sums[$id]=$(( ${sums[$id]:-0} + concept ))
done < "$DATA_DIR/condition_occurrence.csv"
while IFS=, read -r id _; do
  if [[ $id == person_id ]]; then echo person_id,score; continue; fi
  printf '%s,0.%04d\\n' "$id" $(( (weight + 7 * id + ${sums[$id]:-0}) % 9973 ))
done < "$DATA_DIR/person.csv" > "$OUTPUT_DIR/predictions.csv"
"""


def build_bash_image(infer_script=INFER_SCRIPT):
    """Build an image of a few MB that has only the host's bash and the model's scripts."""
    bash_path = shutil.which("bash")
    ldd_output = subprocess.check_output(["ldd", bash_path], text=True)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        archive.add(bash_path, "bin/bash")
        for library_path in re.findall(r"(/\S+) \(0x", ldd_output):
            archive.add(library_path)
        for name, script in {"train.sh": TRAIN_SCRIPT, "infer.sh": infer_script}.items():
            member = tarfile.TarInfo(f"app/{name}")
            member.size = len(script)
            archive.addfile(member, io.BytesIO(script.encode()))
    return build_fake_image(
        uncompressed_layer=buffer.getvalue(),
        container_config={"Env": ["PATH=/bin"], "WorkingDir": "/app"},
    )


class ModelSite:
    """The challenge is named `c`. Commands find the site through HOUSECALL_* variables."""

    def __init__(self, directory, server, settings):
        self.directory, self.server, self.settings = directory, server, settings
        self.store = SiteStore(settings.store_directory)
        self.server_client = ServerClient(server.url, server.site.token, self.store)
        self.runner = create_runner(
            settings,
            owner_id=self.store.get_owner_id(settings.worker_name),
            layer_cache_directory=self.store.layer_cache_directory,
        )

    def release_export(self, export, *, synthetic=True, for_dry_runs=False, **options):
        return release_version(
            export,
            store=self.store,
            server_client=self.server_client,
            challenge="c",
            name=None,
            synthetic=synthetic,
            for_dry_runs=for_dry_runs,
            log_progress=lambda _: None,
            options=ReleaseOptions(**options),
        )

    def submit_scripts(self, name, infer_script=INFER_SCRIPT):
        """Submit a bundled model with the given infer.sh, and return the submission's ID."""
        (model_directory := self.directory / "models" / name).mkdir(parents=True)
        (model_directory / "train.sh").write_text(TRAIN_SCRIPT)
        (model_directory / "infer.sh").write_text(infer_script)
        body = {"bundled_model": name}
        return self.server.organizer.request_json("POST", "/api/challenges/c/submissions", body)[
            "id"
        ]

    def run_worker(self):
        """Execute every run that is queued or due."""
        self.server.reconcile_runs()
        worker = Worker(
            self.settings,
            store=self.store,
            runner=self.runner,
            server_client=self.server_client,
            load_bundled_model=lambda name, _: ModelDirectory(self.directory / "models" / name),
        )
        with worker.open_session():
            worker.drain_queue()

    def run_command(self, *arguments, input_text=None):
        arguments = [str(argument) for argument in arguments]
        app = build_app(arguments[0])
        return CliRunner().invoke(app, arguments, input=input_text, catch_exceptions=False)

    def get_command_error(self, *arguments):
        with pytest.raises(InputError) as error_info:
            self.run_command(*arguments)
        return str(error_info.value)

    def predict(self, submission, export, output_path, *options):
        """Return the rows of the output file, and the command's summary."""
        result = self.run_command(
            "predict", submission, export, "--out", output_path, "--json", *options
        )
        return pl.read_csv(output_path, try_parse_dates=True), json.loads(result.stdout)

    def read_run_scores(self, submission_id, version):
        """Return the scores of a run, with both ids and the index date of each sample."""
        [run] = [
            run
            for run in run_results.list_scored_runs(self.store, submission_id)
            if run.version_name == version.name
        ]
        labels = read_evaluation_labels(version)
        index_dates = pl.read_csv(
            [directory / "index_dates.csv" for directory in version.batch_directories],
            try_parse_dates=True,
        )
        scores = pl.DataFrame(
            {
                "person_id": labels.gold_standard.person_ids,
                "table_id": labels.table_person_ids,
                "score": np.load(run.predictions_path),
            }
        )
        return scores.join(index_dates.rename({"person_id": "table_id"}), on="table_id")

    def list_audit_details(self, action):
        records = read_audit_records(self.store)
        return [record.details for record in records if record.action == action]


@contextmanager
def open_model_site(directory, migrated_server_directory, *, runner, **rules):
    server_settings = ServerSettings(home=directory)
    shutil.copytree(migrated_server_directory, server_settings.server_directory)
    with (
        ServerHarness(server_settings).run_server() as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.create_organizer_and_site()
        server.organizer.request_json(
            "POST", "/api/challenges", {"name": "c", "title": "A title", **rules}
        )
        patch.setenv("HOUSECALL_HOME", str(directory))
        patch.setenv("HOUSECALL_SERVER_URL", server.url)
        patch.setenv("HOUSECALL_SITE_TOKEN", server.site.token)
        patch.setenv("HOUSECALL_ALLOW_SHARED_HOST", "true")
        settings = SiteSettings(
            home=directory, runner=runner, hold_seconds=0, allow_shared_host=True, gpus="none"
        )
        site = ModelSite(directory, server, settings)
        with closing(site.server_client):
            yield site


def assert_includes_scores(predictions, run_scores):
    """Assert that `predictions` has exactly the score of each sample in `run_scores`."""
    columns = ["person_id", "index_date", "score"]
    assert run_scores["score"].n_unique() > 10
    assert set(run_scores.select(columns).rows()) <= set(predictions.select(columns).rows())

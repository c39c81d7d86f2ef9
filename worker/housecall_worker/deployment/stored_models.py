"""Finds a submission's trained model in the site store, with its question and its code."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from housecall_core.contract import TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.schemas.stored_models import RunSettings
from housecall_core.states import RetrainReason
from housecall_data.questions.schema import Question
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.run_descriptions import fetch_run_descriptions
from housecall_worker.releases import question_changes
from housecall_worker.runners.base import ModelSource, PushedImage, Runner
from housecall_worker.runtimes import ProcessRuntime
from housecall_worker.store import run_results
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.run_results import ScoredRun
from housecall_worker.store.site_store import SiteStore

# The path of the data dictionary, relative to a data version.
DICTIONARY_PATH = f"{TRAINING_PARTITION}/data_dictionary.csv"


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """The model that `scored_run` used. A frozen rerun used the model of an earlier run."""

    scored_run: ScoredRun
    version: DataVersion  # The data version of `scored_run`.
    settings: RunSettings  # The settings of `scored_run`.
    training_run: ScoredRun
    training_version: DataVersion

    @property
    def submission_id(self) -> int:
        return self.scored_run.submission_id

    @property
    def trained_directory(self) -> Path:
        return run_results.get_trained_directory(self.training_run.directory)

    @property
    def needs_process_runner(self) -> bool:
        return isinstance(run_results.read_runtime(self.training_run.directory), ProcessRuntime)

    @property
    def audit_details(self) -> dict[str, object]:
        return {
            "submission": self.submission_id,
            "trained_on": self.training_version.name,
            "run": self.training_run.run_id,
            "model": self.settings.image or self.settings.bundled_model,
        }

    def resolve_source(self, runner: Runner, server_client: ServerClient) -> ModelSource:
        """Return the image or the code that trained the model, or raise InputError."""
        if self.settings.image:
            fetch_blob = partial(server_client.fetch_model_blob, self.training_run.run_id)
            return PushedImage(self.settings.image, fetch_blob)
        directory = self.training_run.directory
        source: ModelSource | RetrainReason = RetrainReason.RUNTIME_UNRECORDED
        if runtime := run_results.read_runtime(directory):
            source = runner.resolve_runtime(runtime, run_results.get_code_directory(directory))
        if isinstance(source, RetrainReason):
            raise InputError(
                f"Submission {self.submission_id} cannot be loaded, because {source.description}. "
                f"To retrain it, ask an organizer to run `housecall rerun {self.submission_id}`."
            )
        return source


def find_stored_model(
    store: SiteStore, server_client: ServerClient, submission_id: int, version_name: str | None
) -> StoredModel:
    """Return the model of the submission's latest run on `version_name`.

    If `version_name` is None, return the model last trained on any version that is not withdrawn.
    """
    runs = run_results.list_scored_runs(store, submission_id)
    if version_name is None:
        candidates = [
            run for run in runs if run.has_model and not _read_version(store, run).is_withdrawn
        ]
    else:
        candidates = [run for run in runs if run.version_name == version_name]
    if candidates:
        return load_stored_model(store, server_client, candidates[-1])
    if version_name and runs:
        version_names = ", ".join(dict.fromkeys(run.version_name for run in runs))
        raise InputError(
            f"Submission {submission_id} has no scored run on {version_name} in {store.root}. "
            f"Choose --version from: {version_names}."
        )
    raise InputError(
        f"Submission {submission_id} has no trained model in {store.root}. Each scored hidden run "
        "stores a model, which can be used until its data version is withdrawn or purged. "
        "`housecall leaderboard --json` lists the submissions' numbers."
    )


def load_stored_model(store: SiteStore, server_client: ServerClient, run: ScoredRun) -> StoredModel:
    """Return the model that `run` used. The server is asked only if `run` has no settings."""
    settings = run_results.read_run_settings(run.directory) or _fetch_settings(server_client, run)
    training_run = run
    if not run.has_model:
        origin = settings.frozen_from
        training_runs = [
            candidate
            for candidate in run_results.list_scored_runs(store, run.submission_id)
            if origin and (candidate.run_id, candidate.attempt) == (origin.run, origin.attempt)
        ]
        if not (training_runs and training_runs[0].has_model):
            raise InputError(
                f"The model that submission {run.submission_id} used on {run.version_name} is no "
                f"longer in {store.root}. A purge deletes the models trained on a data version."
            )
        training_run = training_runs[0]
    version, training_version = _read_version(store, run), _read_version(store, training_run)
    for used_version in (version, training_version):
        if used_version.is_withdrawn:
            raise InputError(
                f"The data version {used_version.name} was withdrawn, so its models are not used. "
                "Choose another with --version."
            )
    return StoredModel(
        scored_run=run,
        version=version,
        settings=settings,
        training_run=training_run,
        training_version=training_version,
    )


def resolve_question(version: DataVersion, given_question: Question | None) -> Question:
    """Return the version's stored question, or `given_question` if the two mean the same."""
    if changes := question_changes.list_changes(version, given_question):
        lines = [
            f"--question differs from the question of {version.name}:",
            *(f"  {change}" for change in changes),
            "The model's inputs must be cut as in training. Omit --question.",
        ]
        raise InputError("\n".join(lines))
    if question := given_question or question_changes.read_stored_question(version):
        return question
    raise InputError(
        f"The data version {version.name} does not record its question. Give the question that "
        "made the version with --question, including any concepts that its release hid."
    )


def read_run_predictions(run: ScoredRun, version: DataVersion) -> NDArray[np.float64]:
    """Return the scores of `run`, in the order of the evaluation labels of its `version`."""
    try:
        scores: NDArray[np.float64] = np.load(run.predictions_path)
        return scores.reshape(version.metadata.evaluation.sample_count)
    except OSError, ValueError, EOFError:
        raise InputError(
            f"{run.predictions_path} is missing or damaged. Restore it from a backup."
        ) from None


def read_concept_names(version: DataVersion) -> dict[int, str]:
    """Return the names in the version's data dictionary. A rare concept's name is patient data."""
    dictionary = pl.read_csv(version.directory / DICTIONARY_PATH, infer_schema=False, glob=False)
    rows = dictionary.select("concept_id", "concept_name").drop_nulls().rows()
    return {int(concept_id): name for concept_id, name in rows}


def _read_version(store: SiteStore, run: ScoredRun) -> DataVersion:
    directory = store.get_versions_directory(run.challenge) / run.version_name
    return DataVersion.from_directory(directory)


def _fetch_settings(server_client: ServerClient, run: ScoredRun) -> RunSettings:
    description = fetch_run_descriptions(server_client, [run.run_id]).get(run.run_id)
    if description is None:
        raise InputError(
            f"{run.directory} does not record its image and limits, and the server does not know "
            f"the run {run.run_id}. Log in to the server that scored the submission."
        )
    run_results.write_run_settings(run.directory, description.settings)
    return description.settings

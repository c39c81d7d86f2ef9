"""The files that hidden runs leave in the site store. All of them are patient data.

No other module knows this layout:

results/CHALLENGE/VERSION/submission-ID-RUN-attempt-N/
    log.txt           the run's output, until `keep_logs_days` have passed
    predictions.npy   the scores, in the order of the patients' source ids
    settings.json     the image, contract and limits of the run, for `predict` and `model export`
    trained/          the directories that training wrote, for frozen reruns
    runtime/          the code and libraries that trained a bundled model
results/CHALLENGE/VERSION/predict-submission-ID/
    log.txt           the output of the submission's latest `predict`, with the same retention

The attempt whose result the server accepts keeps all these files. Other attempts keep only the log.
"""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError

from housecall_core.files import is_directory, path_exists, write_atomically
from housecall_core.schemas.stored_models import RunSettings
from housecall_core.schemas.worker import RunAssignment
from housecall_core.units import SECONDS_PER_DAY
from housecall_worker.errors import RunCancelledError
from housecall_worker.filesystem import copy_tree, remove_tree
from housecall_worker.runtimes import Runtime, parse_runtime
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore

_RESULTS_DIRECTORY = "results"
_LOG_FILE = "log.txt"
_PREDICTIONS_FILE = "predictions.npy"
_SETTINGS_FILE = "settings.json"
_TRAINED_DIRECTORY = "trained"
_RUNTIME_DIRECTORY = "runtime"
_RUNTIME_RECORD_FILE = "runtime.json"
_RUNTIME_CODE_DIRECTORY = "code"
# The settings are `null` if the run was saved without them, and the server does not know the run.
_SETTINGS_ADAPTER: TypeAdapter[RunSettings | None] = TypeAdapter(RunSettings | None)


@dataclass(frozen=True)
class HiddenLog:
    path: Path
    version_name: str


@dataclass(frozen=True)
class ScoredRun:
    """An attempt whose predictions are stored."""

    directory: Path

    @property
    def challenge(self) -> str:
        return self.directory.parent.parent.name

    @property
    def version_name(self) -> str:
        return self.directory.parent.name

    @property
    def submission_id(self) -> int:
        return int(self.directory.name.split("-")[1])

    @property
    def run_id(self) -> str:
        return self.directory.name.split("-")[2]

    @property
    def attempt(self) -> int:
        return _get_attempt_number(self.directory)

    @property
    def predictions_path(self) -> Path:
        return self.directory / _PREDICTIONS_FILE

    @property
    def has_model(self) -> bool:
        """Whether the run stored a model of its own. A frozen rerun does not."""
        return is_directory(get_trained_directory(self.directory))


def ensure_results_directory(store: SiteStore, assignment: RunAssignment) -> Path:
    """Create and return the directory of the attempt in `assignment`."""
    name = _format_attempt_name(assignment.submission, assignment.run, assignment.attempt)
    directory = _get_version_directory(store, assignment.challenge, assignment.version) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def get_log_path(results_directory: Path) -> Path:
    return results_directory / _LOG_FILE


def get_trained_directory(results_directory: Path) -> Path:
    return results_directory / _TRAINED_DIRECTORY


def get_code_directory(results_directory: Path) -> Path:
    """Return the path of the copy of a bundled model's code. Only the process runner saves one."""
    return results_directory / _RUNTIME_DIRECTORY / _RUNTIME_CODE_DIRECTORY


def get_predictions_path(
    store: SiteStore, version: DataVersion, *, submission_id: int, run_id: str, attempt: int
) -> Path:
    """Return the path of an attempt's predictions, as a NumPy file. It may not exist."""
    directory = _get_version_directory(store, version.challenge, version.name)
    return directory / _format_attempt_name(submission_id, run_id, attempt) / _PREDICTIONS_FILE


def list_scored_runs(store: SiteStore, submission_id: int) -> list[ScoredRun]:
    """List the submission's scored runs on every data version, oldest first."""
    pattern = f"{_RESULTS_DIRECTORY}/*/*/submission-{submission_id}-*/{_PREDICTIONS_FILE}"
    paths = sorted(store.root.glob(pattern), key=_get_modification_time)
    return [ScoredRun(path.parent) for path in paths]


def list_models_without_settings(store: SiteStore) -> list[ScoredRun]:
    return [run for run in _list_models(store) if not path_exists(run.directory / _SETTINGS_FILE)]


def find_required_image_digests(store: SiteStore) -> set[str] | None:
    """Return the pushed images that stored models need, or None if a model has no settings yet."""
    digests = set()
    for run in _list_models(store):
        if settings := read_run_settings(run.directory):
            if settings.image:
                digests.add(settings.image)
        elif not path_exists(run.directory / _SETTINGS_FILE):
            return None
    return digests


def read_run_settings(results_directory: Path) -> RunSettings | None:
    """Return the settings in `results_directory`, or None if they are absent or invalid."""
    try:
        return _SETTINGS_ADAPTER.validate_json((results_directory / _SETTINGS_FILE).read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def write_run_settings(results_directory: Path, settings: RunSettings | None) -> None:
    content = _SETTINGS_ADAPTER.dump_json(settings, indent=2)
    write_atomically(results_directory / _SETTINGS_FILE, content, mode=0o644)


def create_prediction_log(run: ScoredRun) -> Path:
    """Create an empty log for a use of the model of `run`, and return the log's path."""
    directory = run.directory.with_name(f"predict-submission-{run.submission_id}")
    directory.mkdir(exist_ok=True)
    get_log_path(directory).write_text("")
    return get_log_path(directory)


def find_model_directory(store: SiteStore, version: DataVersion, submission_id: int) -> Path | None:
    """Return the newest /model directory that the submission's scored runs on `version` stored."""
    version_directory = _get_version_directory(store, version.challenge, version.name)
    paths = version_directory.glob(f"submission-{submission_id}-*/{_PREDICTIONS_FILE}")
    for predictions_path in sorted(paths, key=_get_modification_time, reverse=True):
        model_directory = get_trained_directory(predictions_path.parent) / "model"
        if is_directory(model_directory):
            return model_directory
    return None


def find_latest_hidden_log(
    store: SiteStore, submission_id: int, *, version_name: str | None
) -> HiddenLog | None:
    """Return the submission's newest log on `version_name`, or on any version if it is None."""
    paths = store.root.glob(f"{_RESULTS_DIRECTORY}/*/*/submission-{submission_id}-*/{_LOG_FILE}")
    logs = [
        HiddenLog(path, version_name=path.parent.parent.name)
        for path in sorted(paths, key=_get_modification_time)
    ]
    return next((log for log in reversed(logs) if version_name in (None, log.version_name)), None)


def read_runtime(results_directory: Path) -> Runtime | None:
    """Return the runtime record in `results_directory`, or None if it is absent or invalid."""
    try:
        content = (results_directory / _RUNTIME_DIRECTORY / _RUNTIME_RECORD_FILE).read_bytes()
    except FileNotFoundError:
        return None
    return parse_runtime(content)


def save_run_results(
    results_directory: Path,
    predictions: NDArray[np.float64],
    model_directory: Path | None,
    *,
    settings: RunSettings | None = None,
    runtime: Runtime | None = None,
    code_directory: Path | None = None,
) -> None:
    """Store the predictions, model and runtime of a scored attempt: all of them, or none.

    Raise RunCancelledError if a later attempt exists. A later attempt proves that this attempt has
    lost its lease, even if no heartbeat response has said so yet.
    """
    try:
        if settings:
            write_run_settings(results_directory, settings)
        if runtime:
            _write_runtime(results_directory, runtime, code_directory)
        if model_directory:
            try:
                model_directory.rename(get_trained_directory(results_directory))
            except OSError:  # The work directory is on another file system.
                copy_tree(model_directory, get_trained_directory(results_directory))
        np.save(results_directory / _PREDICTIONS_FILE, predictions)
        attempt_numbers = map(_get_attempt_number, _list_attempt_directories(results_directory))
        if max(attempt_numbers) > _get_attempt_number(results_directory):
            raise RunCancelledError
    except BaseException:
        _discard_run_results(results_directory)
        raise


def discard_earlier_attempts(results_directory: Path) -> None:
    """Delete the predictions and model of the attempt in `results_directory` and earlier attempts.

    The server reassigns a run only if it has accepted no result, so those files are not needed.
    `results_directory` itself can hold old files, because a server that was restored from a backup
    can reuse attempt numbers.
    """
    for directory in _list_attempt_directories(results_directory):
        if _get_attempt_number(directory) <= _get_attempt_number(results_directory):
            _discard_run_results(directory)


def delete_expired_logs(store: SiteStore, *, retention_days: int) -> int:
    """Delete logs older than `retention_days`, and return their count. Other results remain."""
    deleted_count = 0
    cutoff_time = time.time() - retention_days * SECONDS_PER_DAY
    for path in store.root.glob(f"{_RESULTS_DIRECTORY}/*/*/*/{_LOG_FILE}"):
        with suppress(FileNotFoundError):  # Another worker has deleted the file.
            if path.stat().st_mtime < cutoff_time:
                path.unlink()
                deleted_count += 1
    return deleted_count


def delete_version_results(store: SiteStore, version: DataVersion) -> None:
    """Delete the logs, predictions and models of every run on `version`."""
    remove_tree(_get_version_directory(store, version.challenge, version.name))


def _list_models(store: SiteStore) -> list[ScoredRun]:
    paths = store.root.glob(f"{_RESULTS_DIRECTORY}/*/*/submission-*/{_TRAINED_DIRECTORY}")
    return [ScoredRun(path.parent) for path in paths]


def _get_version_directory(store: SiteStore, challenge: str, version_name: str) -> Path:
    return store.root / _RESULTS_DIRECTORY / challenge / version_name


def _format_attempt_name(submission_id: int, run_id: str, attempt: int) -> str:
    return f"submission-{submission_id}-{run_id}-attempt-{attempt}"


def _list_attempt_directories(results_directory: Path) -> list[Path]:
    """List the directories of all attempts at the run that `results_directory` belongs to."""
    run_prefix = results_directory.name.rpartition("-")[0]
    return list(results_directory.parent.glob(f"{run_prefix}-*"))


def _get_attempt_number(results_directory: Path) -> int:
    return int(results_directory.name.rpartition("-")[2])


def _get_modification_time(path: Path) -> int:
    return path.stat().st_mtime_ns


def _write_runtime(results_directory: Path, runtime: Runtime, code_directory: Path | None) -> None:
    runtime_directory = results_directory / _RUNTIME_DIRECTORY
    runtime_directory.mkdir()
    if code_directory:
        shutil.copytree(code_directory, get_code_directory(results_directory))
    (runtime_directory / _RUNTIME_RECORD_FILE).write_text(runtime.model_dump_json(indent=2))


def _discard_run_results(results_directory: Path) -> None:
    (results_directory / _PREDICTIONS_FILE).unlink(missing_ok=True)
    remove_tree(get_trained_directory(results_directory))
    remove_tree(results_directory / _RUNTIME_DIRECTORY)
    (results_directory / _SETTINGS_FILE).unlink(missing_ok=True)

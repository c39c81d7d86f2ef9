"""Scores the patients of an OMOP export with a stored model or an approved ensemble."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import polars as pl

from housecall_core.contract import TRAINING_PARTITION
from housecall_core.errors import InputError
from housecall_core.temporary_directories import create_temporary_directory
from housecall_core.text_encoding import Encoding
from housecall_data.questions.schema import Question
from housecall_data.readers.export_path import describe_source
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.prediction_batches import PredictionBatches, write_prediction_batches
from housecall_data.splitting.presplit import is_split_directory
from housecall_data.workspace import ProgressLogger, open_workspace
from housecall_worker.deployment.input_drift import InputDrift, compare_profiles, profile_tables
from housecall_worker.deployment.model_host import Site, open_model_host
from housecall_worker.deployment.predictors import Predictor
from housecall_worker.deployment.private_files import stage_private_file
from housecall_worker.deployment.stored_models import DICTIONARY_PATH, read_concept_names
from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.pipeline.batches import InferenceBatch
from housecall_worker.releases.source_hashes import SourceHasher, list_export_files
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.pseudonyms import PseudonymAssigner
from housecall_worker.store.site_store import SiteStore


@dataclass(frozen=True, kw_only=True)
class PredictionOptions:
    question: Question
    # The last day that the export covers. By default, it is inferred from the export's records.
    as_of: date | None = None
    encoding: Encoding = "utf-8"
    # Replaces the challenge's memory limit.
    memory_mb: int | None = None


@dataclass(frozen=True)
class PredictionSummary:
    cohort: PredictionBatches
    # The drift from each data version that trained one of the predictor's models.
    drifts: list[InputDrift]


def predict_export(
    site: Site,
    predictor: Predictor,
    source_path: Path,
    output_path: Path,
    options: PredictionOptions,
    log_progress: ProgressLogger,
) -> PredictionSummary:
    """Write `person_id,index_date,score` for each sample of the export, with the source's ids.

    The audit log records the use of the models, even if a model or the write fails.
    """
    if is_split_directory(source_path):
        raise InputError(
            f"{source_path} is a split, whose tables are already cut. Give the OMOP export."
        )
    store, version = site.store, predictor.version
    audit_details: dict[str, object] = {
        "challenge": version.challenge,
        "version": version.name,
        "models": [model.audit_details for model in predictor.models],
        "source": describe_source(source_path),
    }
    with (
        open_model_host(site, predictor.models, log_progress) as host,
        create_temporary_directory(store.root) as directory,
        ThreadPoolExecutor(1) as executor,
    ):
        for model in predictor.models:
            host.check_model(model)
        used_versions = [version, *predictor.training_versions]
        host.require_sandbox(is_real_data=not all(v.metadata.synthetic for v in used_versions))
        cohort = _write_batches(
            store, version, source_path, directory / "batches", options, log_progress
        )
        samples = cohort.samples.sort("batch", "person_id")
        batches = [
            InferenceBatch(cohort.directories[number], batch_samples["person_id"].to_numpy())
            for (number,), batch_samples in samples.group_by("batch", maintain_order=True)
        ]
        # Drift is measured while the models run.
        drift_future = executor.submit(_measure_drifts, predictor, [*cohort.directories.values()])
        member_scores = []
        try:
            for model in predictor.models:
                log_progress(f"Running submission {model.submission_id}")
                member_scores.append(host.infer_scores(model, batches, memory_mb=options.memory_mb))
            drifts = drift_future.result()
            rows = samples.select(
                person_id="source_person_id",
                index_date="index_date",
                score=pl.Series(predictor.combine_scores(member_scores)),
            )
            with (
                stage_private_file(store, output_path, "predicted", audit_details) as staged_path,
                staged_path.open("wb") as file,
            ):
                rows.sort("person_id", "index_date").write_csv(file)
        except BaseException:
            AuditLog(store).append_record("failed to predict", audit_details)
            raise
    return PredictionSummary(cohort, drifts)


def _write_batches(
    store: SiteStore,
    version: DataVersion,
    source_path: Path,
    output_directory: Path,
    options: PredictionOptions,
    log_progress: ProgressLogger,
) -> PredictionBatches:
    """Cut the export as `version` was cut, with that version's pseudonyms and data dictionary."""
    version.require_file_integrity(DICTIONARY_PATH)
    # The assigner's ledger is never saved, so a prediction changes no later release.
    assigner = None if version.metadata.synthetic else PseudonymAssigner(store, version.challenge)
    with open_workspace(store.root, log_progress=log_progress) as workspace:
        export = OmopExport(source_path, workspace, encoding=options.encoding)
        as_of = options.as_of
        if as_of is None and options.question.index.record == "last":
            as_of = _find_released_as_of(version, export)
        cohort = write_prediction_batches(
            export,
            options.question,
            output_directory,
            as_of=as_of,
            pseudonymize=assigner.assign_pseudonyms if assigner else None,
        )
    for directory in cohort.directories.values():
        shutil.copy(version.directory / DICTIONARY_PATH, directory)
    return cohort


def _find_released_as_of(version: DataVersion, export: OmopExport) -> date | None:
    """Return the version's as-of date if `export` is the export that made the version.

    A person's last record depends on the as-of date, and a release infers that date partly from the
    outcomes. Another date would give some of the version's patients another index date.
    """
    provenance = version.metadata.provenance
    if provenance is None or provenance.as_of is None:
        return None
    with SourceHasher(export.source_path) as hasher:
        # The smallest files come first, so a different export is usually detected quickly.
        for path in sorted(list_export_files(export), key=lambda path: path.stat().st_size):
            hasher.add_files([path])
            if not set(hasher.collect_hashes().values()) <= set(provenance.source_files.values()):
                return None
    export.workspace.log_progress(
        f"This export made {version.name}, so its as-of date {provenance.as_of} applies. "
        "To use another date, give --as-of."
    )
    return provenance.as_of


def _measure_drifts(predictor: Predictor, batch_directories: list[Path]) -> list[InputDrift]:
    new_profile = profile_tables(batch_directories)
    return [
        compare_profiles(
            profile_tables([version.directory / TRAINING_PARTITION]),
            new_profile,
            version_name=version.name,
            concept_names=read_concept_names(version),
        )
        for version in predictor.training_versions
    ]

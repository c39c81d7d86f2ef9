"""Loads what a report says besides its study: the question, the cohort and the frozen models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.contract import EVALUATION_PARTITION, GOLD_STANDARD_FILE, TRAINING_PARTITION
from housecall_core.files import path_exists
from housecall_core.schemas.reports import ReportManifest
from housecall_data.readers.person_files import read_gold_standard
from housecall_stats.analysis.partitions import PartitionDescription, describe_partition
from housecall_worker.egress.report_approval import SupplementDisclosure
from housecall_worker.egress.report_cohort import describe_attrition
from housecall_worker.egress.report_overlap import ApprovedDisclosures
from housecall_worker.egress.report_tables import ReportContext
from housecall_worker.reports.frozen_models import follow_frozen_models
from housecall_worker.reports.subgroup_loading import load_groupings_from_tables, read_patient_ids
from housecall_worker.store.data_version import DataVersion
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.training_labels import read_training_labels
from housecall_worker.store.version_question import describe_version_question


def load_site_context(
    store: SiteStore,
    manifest: ReportManifest,
    version: DataVersion,
    evaluation: PartitionDescription,
    approved_disclosures: ApprovedDisclosures,
    *,
    is_exact: bool,
) -> tuple[ReportContext, SupplementDisclosure]:
    """Return the context of a report on `version`, and what that context discloses."""
    history = follow_frozen_models(
        store, manifest, evaluation, approved_disclosures, is_exact=is_exact
    )
    context = ReportContext(
        manifest, describe_version_question(version), frozen_models=history.results
    )
    supplement = SupplementDisclosure(versions=history.disclosed_cohorts)
    if not evaluation.disclosure.everyone.shown:
        return context, supplement
    analysis = manifest.rules.analysis
    gold_standard, table_person_ids = read_training_labels(version)
    training = describe_partition(
        gold_standard,
        load_groupings_from_tables(
            version.directory / TRAINING_PARTITION,
            table_person_ids,
            analysis,
            scratch_directory=store.root,
        ),
        approved_disclosures.list_for_training(gold_standard.person_ids, evaluation, analysis),
        is_exact=is_exact,
    )
    # The attrition diagram adds up to both partitions, so it would reveal a suppressed partition.
    if not training.disclosure.everyone.shown:
        return context, supplement
    attrition, provenance = None, version.metadata.provenance
    if provenance and provenance.attrition:
        attrition = describe_attrition(
            provenance.attrition,
            approved_disclosures.list_attrition(),
            noise_key=_get_noise_key(store.list_versions(version.challenge), version),
            is_exact=is_exact,
        )
    supplement.training = training.disclosure
    if attrition and attrition.disclosure.steps:
        supplement.attrition = attrition.disclosure
    return replace(context, training=training, attrition=attrition), supplement


def load_local_context(
    tables_directory: Path | None,
    analysis: AnalysisSpec,
    *,
    scratch_directory: Path,
    is_exact: bool,
) -> ReportContext:
    """Describe the training partition, if `tables_directory` is a split's evaluation partition."""
    if tables_directory is None or tables_directory.resolve().name != EVALUATION_PARTITION:
        return ReportContext()
    directory = tables_directory.resolve().with_name(TRAINING_PARTITION)
    if not all(path_exists(directory / name) for name in (GOLD_STANDARD_FILE, "person.csv")):
        return ReportContext()
    gold_standard = read_gold_standard(directory / GOLD_STANDARD_FILE)
    person_ids = gold_standard.person_ids
    groupings = load_groupings_from_tables(
        directory, person_ids, analysis, scratch_directory=scratch_directory
    )
    gold_standard = replace(gold_standard, patient_ids=read_patient_ids(directory, person_ids))
    return ReportContext(training=describe_partition(gold_standard, groupings, is_exact=is_exact))


def _get_noise_key(versions: Sequence[DataVersion], version: DataVersion) -> bytes:
    """Return a secret that every data version of a challenge shares: the first hidden one's seed.

    That seed never leaves the site, and a purge keeps it.
    """
    hidden_versions = (other for other in versions if not other.metadata.for_dry_runs)
    return str(next(hidden_versions, version).metadata.seed).encode()

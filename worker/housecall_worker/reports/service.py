"""Generates a report from the site store or from local files, and sends an approved report.

A disclosure records what one report reveals about its patients. A site's `DisclosureLedger` stores
the disclosures, so that each new report can take the approved reports into account.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

from housecall_core.contract import EVALUATION_PARTITION
from housecall_core.errors import InputError
from housecall_core.files import is_regular_file, path_exists
from housecall_data.readers.person_files import read_weights
from housecall_data.splitting.layout import list_batch_directories
from housecall_stats.analysis.results import analyze_study
from housecall_stats.analysis.study import Study
from housecall_worker.egress.audit_log import AuditLog
from housecall_worker.egress.client import ServerClient
from housecall_worker.egress.report_approval import DisclosureLedger, ReportPage
from housecall_worker.egress.report_overlap import ApprovedDisclosures
from housecall_worker.egress.report_precision import ReportPrecision
from housecall_worker.egress.report_tables import PublishedReport, build_published_report
from housecall_worker.reports.context_loading import load_local_context, load_site_context
from housecall_worker.reports.html import REPORT_FILENAME, is_exact_copy, write_report_files
from housecall_worker.reports.study_loading import load_site_study
from housecall_worker.reports.subgroup_loading import (
    load_groupings_from_file,
    load_groupings_from_tables,
)
from housecall_worker.store.site_store import SiteStore
from housecall_worker.store.source_ids import read_evaluation_labels

# Receives the fraction of the analysis completed since the last call. The sum is at most 1.
ProgressCallback = Callable[[float], None]


class WrittenReport(NamedTuple):
    content: PublishedReport
    # The HTML page, followed by its tables and figures.
    file_paths: list[Path]

    @property
    def page_path(self) -> Path:
        return self.file_paths[0]


def write_site_report(
    store: SiteStore,
    server_client: ServerClient,
    challenge_name: str,
    output_directory: Path,
    *,
    version_name: str | None = None,
    weights_path: Path | None = None,
    is_exact: bool = False,
    advance_progress: ProgressCallback = lambda _: None,
) -> WrittenReport:
    """Write a draft report on one of the site's data versions. No part of it is sent.

    With `is_exact`, write an exact copy instead. The disclosure ledger has no draft of an exact
    copy, so that copy cannot be sent.
    """
    manifest, version, study = load_site_study(store, server_client, challenge_name, version_name)
    ledger = DisclosureLedger(store, challenge_name)
    # The draft can be sent only while this hash is unchanged. The hash is computed before the
    # disclosures are read, so approving another report between those steps invalidates the draft.
    other_reports_hash = ledger.compute_other_reports_hash(version.name)
    approved_disclosures = ApprovedDisclosures(
        {} if is_exact else ledger.read_approved_reports(),
        {stored.name: stored for stored in store.list_versions(challenge_name)},
    )
    person_ids = study.gold_standard.person_ids
    results = analyze_study(
        study,
        load_groupings_from_tables(
            version.directory / EVALUATION_PARTITION,
            read_evaluation_labels(version).table_person_ids,
            study.analysis,
            scratch_directory=store.root,
        ),
        sampling_weights=read_weights(weights_path, person_ids) if weights_path else None,
        previous_disclosures=approved_disclosures.list_overlapping(person_ids, study.analysis),
        is_exact=is_exact,
        advance_progress=advance_progress,
    )
    context, supplement = load_site_context(
        store, manifest, version, results.evaluation, approved_disclosures, is_exact=is_exact
    )
    content = build_published_report(results, context, ReportPrecision(is_exact))
    if is_exact:
        AuditLog(store).append_record(
            "wrote an exact report",
            {
                "challenge": challenge_name,
                "version": version.name,
                "directory": str(output_directory.absolute()),
            },
        )
    report = WrittenReport(content, write_report_files(content, output_directory))
    if not is_exact:
        ledger.add_draft(
            report.page_path.read_bytes(),
            manifest,
            results.evaluation.disclosure,
            supplement,
            other_reports_hash,
        )
    return report


def write_local_report(
    study: Study,
    output_directory: Path,
    *,
    gold_standard_path: Path,
    tables_directory: Path | None = None,
    groups_path: Path | None = None,
    weights_path: Path | None = None,
    is_exact: bool = False,
    advance_progress: ProgressCallback = lambda _: None,
) -> WrittenReport:
    """Write a report on a study from local files. With `is_exact`, write an exact copy.

    The report cannot be sent, because it is not recorded in the disclosure ledger.

    Subgroups come from the OMOP tables in `tables_directory`. The default is the directory of
    `gold_standard_path`, if that directory has a person table. Each column of the CSV file at
    `groups_path` adds a subgroup attribute, or replaces the attribute of the same name.
    """
    default_directory, scratch_directory = gold_standard_path.parent, Path(gettempdir())
    if not tables_directory and path_exists(
        list_batch_directories(default_directory)[0] / "person.csv"
    ):
        tables_directory = default_directory
    person_ids = study.gold_standard.person_ids
    groupings = []
    if tables_directory:
        groupings += load_groupings_from_tables(
            tables_directory, person_ids, study.analysis, scratch_directory=scratch_directory
        )
    context = load_local_context(
        tables_directory, study.analysis, scratch_directory=scratch_directory, is_exact=is_exact
    )
    if groups_path:
        groupings += load_groupings_from_file(groups_path, person_ids)
    results = analyze_study(
        study,
        list({grouping.attribute: grouping for grouping in groupings}.values()),
        sampling_weights=read_weights(weights_path, person_ids) if weights_path else None,
        is_exact=is_exact,
        advance_progress=advance_progress,
    )
    content = build_published_report(results, context, ReportPrecision(is_exact))
    return WrittenReport(content, write_report_files(content, output_directory))


def send_site_report(
    store: SiteStore,
    server_client: ServerClient,
    report_path: Path,
    *,
    require_approval: Callable[[ReportPage], object],
) -> ReportPage:
    """Send a draft report. `report_path` is the report's HTML page or its directory.

    `require_approval` is called before anything is sent, and must raise if the operator declines.
    """
    page_path = report_path if is_regular_file(report_path) else report_path / REPORT_FILENAME
    if not is_regular_file(page_path):
        raise InputError(f"There is no report in {report_path}. Write one with `housecall report`.")
    if is_exact_copy(page_path):
        raise InputError(
            f"{page_path} is an exact copy. It has no suppression, so it cannot be sent. Write the "
            "report to send with `housecall report`, without --exact."
        )
    page = ReportPage.from_file(store, page_path)
    require_approval(page)
    DisclosureLedger(store, page.draft.subject.challenge).send_report(server_client, page)
    return page

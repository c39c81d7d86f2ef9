"""Sends a report or an ensemble's scores, once the site's operator has approved them.

If two reports share patients, subtracting one from the other can reveal a small group. The site
therefore keeps a ledger of what each approved report disclosed. A later report suppresses the cells
that such a subtraction could exploit. A cell is a group's counts of cases and non-cases, and a
draft is the record of a report that has been generated for the operator to approve. The ledger
holds exact counts, and never leaves the site store:

reports/CHALLENGE/drafts/HASH.json       What the page with that SHA-256 digest would disclose.
reports/CHALLENGE/approved/VERSION.json  What approved reports on that data version have disclosed.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from housecall_core.analysis_spec import AnalysisSpec
from housecall_core.errors import InputError
from housecall_core.files import create_directory_durably, write_atomically
from housecall_core.schemas.reports import (
    MAX_REPORT_BYTES,
    ApprovedArtifact,
    ApprovedEnsemble,
    ApprovedReport,
    ReportManifest,
    ReportManifestRequest,
)
from housecall_core.units import BYTES_PER_MB
from housecall_stats.analysis.attrition import AttritionDisclosure
from housecall_stats.analysis.ensemble import EnsembleResult
from housecall_stats.analysis.suppression import Cell, Disclosure
from housecall_worker.egress.client import RequestRejectedError, ServerClient
from housecall_worker.egress.run_reporter import serialize_scores
from housecall_worker.store.site_store import SiteStore

# These fields cannot change once a report is approved. If two reports on the same patients differ
# in one of the fields, subtracting one from the other can disclose a count below `MIN_CELL_COUNT`.
_IMMUTABLE_ANALYSIS_FIELDS = ("age_bands", "period", "threshold")
_LEDGER_FILE_MODE = 0o644


class SupplementDisclosure(BaseModel):
    """What a report discloses besides its evaluation partition. The field names are JSON keys."""

    # None if the report does not show that part.
    training: Disclosure | None = None
    attrition: AttritionDisclosure | None = None
    # The evaluation cohort of each other data version on which the report shows calibration.
    versions: dict[str, Cell] = {}

    def merge_previous(self, previous: Self) -> None:
        """Add what an earlier report on the same data version disclosed."""
        if self.training and previous.training:
            self.training.groups |= previous.training.groups
        if self.attrition and previous.attrition:
            steps = self.attrition.steps
            steps += [step for step in previous.attrition.steps if step not in steps]
        self.training = self.training or previous.training
        self.attrition = self.attrition or previous.attrition
        self.versions |= previous.versions


class ReportDraft(BaseModel):
    """One file of the ledger. The field names are the file's JSON keys."""

    subject: ApprovedArtifact
    analysis: AnalysisSpec
    disclosure: Disclosure
    # The value of `DisclosureLedger.compute_other_reports_hash` when the report was generated.
    others: str
    supplement: SupplementDisclosure = SupplementDisclosure()


@dataclass(frozen=True)
class ReportPage:
    """A report's HTML, verified to be exactly the bytes that this site generated."""

    path: Path
    html: str
    digest: str
    draft: ReportDraft

    @classmethod
    def from_file(cls, store: SiteStore, path: Path) -> Self:
        """Read the page at `path`. Raise InputError unless the ledger has a draft of it."""
        if path.stat().st_size > MAX_REPORT_BYTES:
            raise InputError(
                f"{path} is over {MAX_REPORT_BYTES // BYTES_PER_MB} MB, so it cannot be sent."
            )
        html = path.read_bytes()
        digest = hashlib.sha256(html).hexdigest()
        draft_path = next(store.root.glob(f"reports/*/drafts/{digest}.json"), None)
        if draft_path is None:
            raise InputError(
                f"{path} was not generated from this site's store, or it has been changed since. "
                "Generate it again with `housecall report`."
            )
        return cls(path, html.decode(), f"sha256:{digest}", _read_draft(draft_path))


def fetch_report_manifest(
    server_client: ServerClient, challenge: str, version_name: str | None
) -> ReportManifest:
    """Fetch a data version's leaderboard, and the runs whose scores are on it.

    If `version_name` is None, the server selects this site's latest version with a leaderboard.
    """
    request = ReportManifestRequest(challenge=challenge, version=version_name)
    return ReportManifest.model_validate(server_client.send_message("/rosters", request))


def send_ensemble(
    server_client: ServerClient,
    manifest: ReportManifest,
    ensemble: EnsembleResult,
    *,
    require_approval: Callable[[], object],
) -> None:
    """Send an ensemble's method, size and scores, in the same form as a run's scores.

    `require_approval` is called before anything is sent, and must raise if the operator declines.
    """
    team_count, method = ensemble.most_selected_config
    if team_count == 1:
        raise InputError(
            "No combination scored higher than the top submission alone, so there is no ensemble "
            "to send."
        )
    message = ApprovedEnsemble(
        **dict(_build_approval_subject(manifest)),
        method=method,
        teams=team_count,
        scores=serialize_scores(ensemble.evaluation),
    )
    require_approval()
    server_client.send_message("/ensembles", message)


class DisclosureLedger:
    """Records what the draft and approved reports of one challenge disclose."""

    def __init__(self, store: SiteStore, challenge: str) -> None:
        self._store = store
        self._challenge = challenge
        self._directory = store.root / "reports" / challenge

    def compute_other_reports_hash(self, version_name: str) -> str:
        """Return a hash of the approved disclosures of every data version except `version_name`.

        A draft's suppression takes those disclosures into account, so the draft is safe to send
        only while this hash is unchanged.
        """
        reports = self.read_approved_reports()
        reports.pop(version_name, None)
        text = _serialize_disclosures({name: report.disclosure for name, report in reports.items()})
        # A report from 0.3.0 has an empty supplement, which must leave the hash unchanged.
        for report in reports.values():
            if report.supplement != SupplementDisclosure():
                text += report.supplement.model_dump_json()
        return hashlib.sha256(text.encode()).hexdigest()

    def add_draft(
        self,
        html: bytes,
        manifest: ReportManifest,
        disclosure: Disclosure,
        supplement: SupplementDisclosure,
        other_reports_hash: str,
    ) -> None:
        """Record that this site generated `html`, so that the operator can approve it later."""
        draft = ReportDraft(
            subject=_build_approval_subject(manifest),
            analysis=manifest.rules.analysis,
            disclosure=disclosure,
            others=other_reports_hash,
            supplement=supplement,
        )
        _write_draft(self._directory / "drafts" / f"{hashlib.sha256(html).hexdigest()}.json", draft)

    def send_report(self, server_client: ServerClient, page: ReportPage) -> None:
        """Record `page` as approved, and then send it.

        The record is written to disk first, because a report can reach the server even if the
        response is lost. The record is rolled back only if the server explicitly rejects the
        report.
        """
        draft, version_name = page.draft, page.draft.subject.version
        with self._store.acquire_lock("report", blocking=True):
            if draft.others != self.compute_other_reports_hash(version_name):
                raise InputError(
                    "Another version's report was approved after this one was generated, and the "
                    "two together might reveal a small group. Generate this report again."
                )
            previous_report = self.read_approved_reports().get(version_name)
            if previous_report:
                check_analysis_unchanged(version_name, previous_report.analysis, draft.analysis)
                # A disclosure cannot be undone, so the new record includes the previous one.
                if previous_report.disclosure.everyone.shown:
                    draft.disclosure.everyone.shown = True
                    draft.disclosure.groups |= previous_report.disclosure.groups
                draft.supplement.merge_previous(previous_report.supplement)
            record_path = self._directory / "approved" / f"{version_name}.json"
            _write_draft(record_path, draft)
            try:
                server_client.send_message(
                    "/reports/approved", ApprovedReport(**dict(draft.subject), html=page.html)
                )
            except RequestRejectedError:
                if previous_report:
                    _write_draft(record_path, previous_report)
                else:
                    record_path.unlink()
                raise

    def read_approved_reports(self) -> dict[str, ReportDraft]:
        """Return the record of each approved report, by the name of its data version."""
        paths = sorted(self._directory.glob("approved/*.json"))
        return {path.stem: _read_draft(path) for path in paths}


def _build_approval_subject(manifest: ReportManifest) -> ApprovedArtifact:
    return ApprovedArtifact(
        challenge=manifest.rules.name, version=manifest.version, state=manifest.state
    )


def check_analysis_unchanged(
    version_name: str, approved_analysis: AnalysisSpec, analysis: AnalysisSpec
) -> None:
    for field_name in _IMMUTABLE_ANALYSIS_FIELDS:
        approved_value = getattr(approved_analysis, field_name)
        value = getattr(analysis, field_name)
        if value != approved_value:
            raise InputError(
                f"The approved report on {version_name} has analysis.{field_name} = "
                f"{approved_value}, but this report has {value}. Two values for the same patients "
                "would reveal those between them, so an organizer must restore the approved value."
            )


def _read_draft(path: Path) -> ReportDraft:
    return ReportDraft.model_validate_json(path.read_bytes())


def _write_draft(path: Path, draft: ReportDraft) -> None:
    create_directory_durably(path.parent)
    write_atomically(path, draft.model_dump_json().encode(), mode=_LEDGER_FILE_MODE)


def _serialize_disclosures(disclosures: Mapping[str, Disclosure]) -> str:
    """Return the text whose SHA-256 digest a draft stores under the key `others`.

    The text must equal what `repr(disclosures)` returned in Housecall 0.3.0, since any change
    invalidates every pending draft. So when a class or field is renamed, keep the old name in the
    string literals of the functions below.
    """
    return _serialize_mapping(disclosures, _serialize_disclosure)


def _serialize_disclosure(disclosure: Disclosure) -> str:
    groups = _serialize_mapping(
        disclosure.groups, lambda cells: _serialize_mapping(cells, _serialize_cell)
    )
    return f"Disclosure(everyone={_serialize_cell(disclosure.everyone)}, groups={groups})"


def _serialize_cell(cell: Cell) -> str:
    return f"Cell(cases={cell.cases}, non_cases={cell.non_cases}, shown={cell.shown})"


def _serialize_mapping[T](mapping: Mapping[str, T], serialize_value: Callable[[T], str]) -> str:
    items = (f"{key!r}: {serialize_value(value)}" for key, value in mapping.items())
    return f"{{{', '.join(items)}}}"

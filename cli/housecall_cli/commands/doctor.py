"""The `housecall doctor` command."""

from typing import Any

import typer

from housecall_cli.output.console import JsonFlag, emit_result, print_stderr
from housecall_cli.settings import load_settings
from housecall_worker.host.sandbox_policy import format_failure_detail
from housecall_worker.operations.doctor import ChecksBySection, diagnose_site
from housecall_worker.runners.base import CheckResult
from housecall_worker.settings import SiteSettings

_SECTION_HEADINGS = {
    "sandbox": "The sandbox",
    "cluster": "The cluster's policy",
    "gpus": "GPUs",
    "site": "The site",
}


def check_host(as_json: JsonFlag = False) -> None:
    """Run a probe container, and check each guarantee of the sandbox on this host or cluster."""
    settings = load_settings().extract_settings(SiteSettings)
    sections = diagnose_site(settings, log_progress=print_stderr)
    emit_result(
        _serialize_checks(sections, settings), _format_checks(sections, settings), as_json=as_json
    )
    if _list_failed_sections(sections, settings):
        raise typer.Exit(1)


def _list_failed_sections(sections: ChecksBySection, settings: SiteSettings) -> list[str]:
    """Return the section of each check that failed and whose gap the operator has not accepted."""
    return [
        section
        for section, checks in sections.items()
        for check in checks
        if check.is_blocking(settings.accepted_gaps)
    ]


def _serialize_checks(sections: ChecksBySection, settings: SiteSettings) -> dict[str, Any]:
    serialized_checks = [
        {
            "section": section,
            "promise": check.description,
            "holds": check.passed,
            "found": check.detail,
            "gap": check.gap,
            "accepted": not (check.passed or check.is_blocking(settings.accepted_gaps)),
        }
        for section, checks in sections.items()
        for check in checks
    ]
    return {"passed": not _list_failed_sections(sections, settings), "checks": serialized_checks}


def _format_check(check: CheckResult, settings: SiteSettings) -> str:
    if check.passed:
        status, detail = "ok", check.detail
    elif check.is_blocking(settings.accepted_gaps):
        status, detail = "FAIL", format_failure_detail(check)
    else:
        status, detail = "gap", f"{check.detail}. accepted_gaps has {check.gap}"
    return f"  {status:<4}  {check.description}: {detail}"


def _format_checks(sections: ChecksBySection, settings: SiteSettings) -> str:
    lines = []
    for section, checks in sections.items():
        heading = _SECTION_HEADINGS[section]
        lines.append(heading if checks else f"{heading}: none found")
        lines += (_format_check(check, settings) for check in checks)
    all_checks = [check for checks in sections.values() for check in checks]
    failed_sections = _list_failed_sections(sections, settings)
    if failed_sections:
        lines.append(f"{len(failed_sections)} of {len(all_checks)} checks failed.")
    elif all(check.passed for check in all_checks):
        lines.append("Every check passed.")
    else:
        lines.append("Every check passed, apart from the accepted gaps.")
    if {"sandbox", "cluster"} & set(failed_sections):
        lines.append("A worker takes no hidden run on this host until the sandbox's checks pass.")
        lines.append("Stop any running worker: it may not notice the failure for 10 minutes.")
    return "\n".join(lines)

"""Writes a report as one self-contained HTML page, with copies of its tables and figures."""

import base64
import csv
import io
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from housecall_core.disclosure import COUNT_ROUNDING_MULTIPLE, MIN_CELL_COUNT
from housecall_core.errors import InputError
from housecall_core.files import is_absent_or_empty, is_regular_file, path_exists
from housecall_core.formatting import escape_spreadsheet_formula
from housecall_core.ranking import BAYES_FACTOR_TIE_THRESHOLD, RESAMPLE_COUNT
from housecall_stats.analysis.calibration import SCORE_EPSILON
from housecall_stats.analysis.ensemble import FOLD_COUNT
from housecall_stats.analysis.subgroups import FAMILYWISE_ERROR_RATE, MAX_PAIRWISE_GROUP_COUNT
from housecall_worker.egress.report_precision import MAX_CALIBRATION_MAGNITUDE, ReportRow
from housecall_worker.egress.report_tables import PublishedReport
from housecall_worker.reports import figures
from housecall_worker.reports.figure_layout import MAX_PLOTTED_SUBMISSION_COUNT

REPORT_FILENAME = "report.html"
# Within the first _PAGE_HEAD_BYTES bytes of a file, these tags identify a report's page and an
# exact copy's page.
_GENERATOR_META_TAG = b'<meta name="generator" content="Housecall'
_EXACT_COPY_META_TAG = b'<meta name="housecall-copy" content="exact">'
_PAGE_HEAD_BYTES = 1000
_PRIVATE_DIRECTORY_MODE = 0o700


def check_report_directory(output_directory: Path) -> None:
    """Raise InputError unless `output_directory` is absent, empty, or holds an earlier report."""
    page_path = output_directory / REPORT_FILENAME
    if (
        is_regular_file(page_path)
        and _GENERATOR_META_TAG in page_path.read_bytes()[:_PAGE_HEAD_BYTES]
    ):
        return
    if not is_absent_or_empty(output_directory):
        raise InputError(
            f"{output_directory} exists, and is not a report. Choose another directory with --out."
        )


def is_exact_copy(page_path: Path) -> bool:
    with page_path.open("rb") as file:
        return _EXACT_COPY_META_TAG in file.read(_PAGE_HEAD_BYTES)


def write_report_files(report: PublishedReport, output_directory: Path) -> list[Path]:
    """Write the page, tables and figures of `report`, and return their paths, page first.

    Every file of an exact copy has a notice, and only its owner can open the directory.
    """
    check_report_directory(output_directory)
    notice_column = {"notice": figures.EXACT_COPY_NOTICE} if report.is_exact else {}
    attachments = {
        f"tables/{name}.csv": render_csv([row | notice_column for row in rows])
        for name, rows in report.tables.items()
    }
    attachments |= {
        f"figures/{name}.svg": svg.encode() for name, svg in figures.render_figures(report).items()
    }
    contents_by_name = {REPORT_FILENAME: _render_html(report, attachments), **attachments}
    _remove_earlier_attachments(output_directory)
    if report.is_exact:
        output_directory.mkdir(parents=True, exist_ok=True)
        output_directory.chmod(_PRIVATE_DIRECTORY_MODE)
    for name, content in contents_by_name.items():
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (output_directory / name).write_bytes(content)
    return [output_directory / name for name in contents_by_name]


def render_csv(rows: Sequence[ReportRow]) -> bytes:
    """Return `rows` as a CSV file that is safe to open in a spreadsheet."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(rows[0])
    writer.writerows([escape_spreadsheet_formula(value) for value in row.values()] for row in rows)
    # Excel needs the byte order mark to recognize UTF-8.
    return buffer.getvalue().encode("utf-8-sig", errors="replace")


def _remove_earlier_attachments(output_directory: Path) -> None:
    """Delete the tables and figures that an earlier page in `output_directory` links to.

    The new report may not overwrite all of those files, and a leftover file could show values that
    the new report suppresses.
    """
    page_path = output_directory / REPORT_FILENAME
    earlier_page = page_path.read_bytes() if path_exists(page_path) else b""
    for path in (*output_directory.glob("tables/*.csv"), *output_directory.glob("figures/*.svg")):
        if f'download="{path.name}"'.encode(errors="replace") in earlier_page:
            path.unlink()


def _format_bayes_factor(bayes_factor: float | str) -> str:
    """Format two significant digits, such as `1.0`, `19` or `330`. The string is "inf"."""
    if isinstance(bayes_factor, str):
        return "∞"
    rounded_value = float(f"{bayes_factor:.2g}")
    return f"{rounded_value:,.0f}" if rounded_value >= 10 else f"{rounded_value:#.2g}"


def _render_html(report: PublishedReport, attachments: dict[str, bytes]) -> bytes:
    def build_data_url(name: str) -> str:
        media_type = "text/csv" if name.endswith(".csv") else "image/svg+xml"
        return f"data:{media_type};base64,{base64.b64encode(attachments[name]).decode()}"

    environment = Environment(
        loader=PackageLoader(__package__, "templates"), autoescape=True, undefined=StrictUndefined
    )
    html = environment.get_template("report.html").render(
        **vars(report),
        build_data_url=build_data_url,
        format_bayes_factor=_format_bayes_factor,
        subgroup_figures=figures.get_subgroup_figures(report),
        exact_copy_notice=figures.EXACT_COPY_NOTICE,
        max_calibration_magnitude=MAX_CALIBRATION_MAGNITUDE,
        score_epsilon=SCORE_EPSILON,
        housecall_version=metadata.version("housecall"),
        max_plotted_count=MAX_PLOTTED_SUBMISSION_COUNT,
        max_listed_count=figures.MAX_LISTED_SUBMISSION_COUNT,
        min_cell_count=MIN_CELL_COUNT,
        count_rounding_multiple=COUNT_ROUNDING_MULTIPLE,
        resample_count=RESAMPLE_COUNT,
        tie_threshold=BAYES_FACTOR_TIE_THRESHOLD,
        max_pairwise_group_count=MAX_PAIRWISE_GROUP_COUNT,
        fold_count=FOLD_COUNT,
        inverse_error_rate=round(1 / FAMILYWISE_ERROR_RATE),
    )
    return re.sub(r"\n\s*\n", "\n", html).strip().encode(errors="replace")

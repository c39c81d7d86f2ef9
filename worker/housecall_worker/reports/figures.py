"""Renders a report's figures as SVG.

The figures are drawn only from the report's published tables, so they reveal no additional data.
"""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from housecall_worker.egress.report_precision import METRICS, ReportRow
from housecall_worker.egress.report_tables import PublishedReport
from housecall_worker.reports import supplement_figures
from housecall_worker.reports.figure_layout import (
    AXIS_COLOR,
    MATPLOTLIB_STYLE,
    MAX_PLOTTED_SUBMISSION_COUNT,
    REFERENCE_LINE_STYLE,
    SERIES_COLORS,
    add_legend,
    create_panels,
    filter_rows,
    format_label,
    get_column,
    get_series_style,
    reserve_margin,
    set_row_labels,
    set_version_ticks,
    shade_row,
    truncate_name,
)

# The number of top submissions in a figure that has one row for each submission.
MAX_LISTED_SUBMISSION_COUNT = 30
EXACT_COPY_NOTICE = "EXACT COPY: patient data, not approved to leave the site"
# A figure with more subgroups would not fit on a printed page.
_MAX_GROUPS_PER_FIGURE = 14


def render_figures(report: PublishedReport) -> dict[str, str]:
    """Return the SVG text of each figure, by its file name without the suffix."""
    with matplotlib.style.context(MATPLOTLIB_STYLE, after_reset=True), warnings.catch_warnings():
        # The SVG contains text and not outlines, so the browser's fonts supply missing glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        svg_by_name = {}
        for name, figure in _iterate_figures(report):
            if report.is_exact:
                reserve_margin(figure, top_inches=0.25)
                figure.text(0.995, 0.995, EXACT_COPY_NOTICE, ha="right", va="top", color="#b3261e")
            svg_by_name[name] = _render_svg(figure)
        return svg_by_name


def get_subgroup_figures(report: PublishedReport) -> dict[str, dict[str, tuple[str, ...]]]:
    """Return the groups in each figure, by attribute and then by a unique, safe file name."""
    attributes = dict.fromkeys(get_column(report.tables.get("groups", []), "attribute"))
    figures_by_attribute = {}
    for number, attribute in enumerate(attributes, start=1):
        name = "-".join(["subgroups", str(number), *re.findall("[a-z0-9]+", attribute[:40])])
        rows = filter_rows(report.tables.get("subgroups", []), attribute=attribute, rank=1)
        parts = batched(get_column(rows, "group"), _MAX_GROUPS_PER_FIGURE, strict=False)
        figures_by_attribute[attribute] = {
            f"{name}-part-{index + 1}" if index else name: groups
            for index, groups in enumerate(parts)
        }
    return figures_by_attribute


def _iterate_figures(report: PublishedReport) -> Iterator[tuple[str, Figure]]:
    tables = report.tables
    top_rows = tables["ranking"][:MAX_PLOTTED_SUBMISSION_COUNT]
    yield "ranking", _plot_ranking(tables["ranking"][:MAX_LISTED_SUBMISSION_COUNT])
    if "attrition" in tables:
        yield "attrition", supplement_figures.plot_attrition(report)
    if "curves" in tables:
        yield "curves", _plot_curves(tables["curves"], top_rows)
    if rows := tables.get("decision-curves"):
        yield "decision-curves", supplement_figures.plot_decision_curves(rows, top_rows)
    for attribute, groups_by_name in get_subgroup_figures(report).items():
        for name, groups in groups_by_name.items():
            rows = filter_rows(tables["subgroups"], attribute=attribute)
            yield name, _plot_subgroups([row for row in rows if row["group"] in groups], top_rows)
    if "frozen" in tables:
        version_rows = [*tables.get("versions", []), *tables["frozen"]]
        version_names = list(dict.fromkeys(get_column(version_rows, "version")))
        yield "frozen", supplement_figures.plot_frozen_models(tables["frozen"], version_names)
    if "versions" in tables:
        yield "versions", _plot_versions(tables["versions"], top_rows)
    if "drop" in tables:
        yield "drop", _plot_final_score_changes(tables["drop"][:MAX_LISTED_SUBMISSION_COUNT])
    if report.ensemble:
        yield "ensemble", _plot_ensemble(tables["ensemble"], report.ensemble)
    if "failures" in tables:
        yield "failures", _plot_failures(tables["failures"])


def _render_svg(figure: Figure) -> str:
    buffer = io.StringIO()
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
    )
    return buffer.getvalue()


def _plot_intervals(
    axes: Axes, rows: Sequence[ReportRow], metric: str, y_positions: Sequence[float], **style: Any
) -> None:
    bounds = get_column(rows, f"{metric}_low"), get_column(rows, f"{metric}_high")
    axes.hlines(y_positions, *bounds, color=style["color"], linewidth=1.2)
    axes.plot(get_column(rows, metric), y_positions, linestyle="none", **style)
    axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))


def _plot_ranking(rows: Sequence[ReportRow]) -> Figure:
    figure, panels = create_panels(2, 0.7 + 0.24 * len(rows), sharey=True)
    for axes, metric in zip(panels, METRICS, strict=True):
        _plot_intervals(axes, rows, metric, range(len(rows)), **get_series_style(0))
        axes.set_xlabel(metric.upper())
        for row_index, row in enumerate(rows):
            if row["tie_group"] % 2:
                shade_row(axes, row_index)
    set_row_labels(figure, [format_label(row) for row in rows])
    return figure


def _plot_curves(rows: Sequence[ReportRow], top_rows: Sequence[ReportRow]) -> Figure:
    figure, (roc_axes, precision_recall_axes, calibration_axes) = create_panels(3, 3.2)
    calibration_limit = 0.0
    for series_index, ranking_row in enumerate(top_rows):
        bins = filter_rows(rows, rank=ranking_row["rank"])
        style = get_series_style(series_index)
        style.update(markersize=3.5, clip_on=False, zorder=10 - series_index)
        sensitivities = get_column(bins, "sensitivity")
        # A perfect submission has one bin, at (1, 1). A line from the origin to that point would
        # look like the ROC curve of random predictions.
        origin = [0] if len(bins) > 1 else []
        false_positive_rates = get_column(bins, "false_positive_rate")
        roc_axes.plot(
            origin + false_positive_rates,
            origin + sensitivities,
            label=format_label(ranking_row),
            **style,
        )
        precision_recall_axes.plot(sensitivities, get_column(bins, "precision"), **style)
        calibrated_bins = [row for row in bins if row["observed"] is not None]
        mean_scores = get_column(calibrated_bins, "mean_score")
        observed_rates = get_column(calibrated_bins, "observed")
        calibration_axes.plot(mean_scores, observed_rates, **style)
        calibration_limit = max([calibration_limit, *mean_scores, *observed_rates])
    calibration_limit = min(1.0, max(0.01, 1.08 * calibration_limit))
    roc_axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    precision_recall_axes.axhline(rows[-1]["precision"], **REFERENCE_LINE_STYLE)
    calibration_axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
    max_precision = max(
        row["precision"] for row in rows if row["rank"] <= MAX_PLOTTED_SUBMISSION_COUNT
    )
    roc_axes.set(
        title="ROC", xlabel="1 - specificity", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1)
    )
    precision_recall_axes.set(
        title="Precision and recall", xlabel="Recall", ylabel="Precision", xlim=(0, 1)
    )
    precision_recall_axes.set_ylim(0, min(1.0, max(0.01, 1.15 * max_precision)))
    calibration_axes.set(title="Calibration", xlabel="Mean score", ylabel="Proportion of cases")
    calibration_axes.set(xlim=(0, calibration_limit), ylim=(0, calibration_limit))
    for axes in figure.axes:
        axes.set_box_aspect(1)
        axes.grid()
        axes.locator_params(nbins=5)
    add_legend(figure, roc_axes)
    return figure


def _plot_subgroups(rows: Sequence[ReportRow], top_rows: Sequence[ReportRow]) -> Figure:
    groups = get_column(filter_rows(rows, rank=1), "group")
    figure, panels = create_panels(
        2, 0.7 + (0.16 + 0.085 * max(len(top_rows), 3)) * len(groups), sharey=True
    )
    for axes, metric in zip(panels, METRICS, strict=True):
        for series_index, ranking_row in enumerate(top_rows):
            y_offset = (series_index - (len(top_rows) - 1) / 2) * 0.8 / len(top_rows)
            y_positions = [row_index + y_offset for row_index in range(len(groups))]
            series_rows = filter_rows(rows, rank=ranking_row["rank"])
            _plot_intervals(
                axes,
                series_rows,
                metric,
                y_positions,
                label=format_label(ranking_row),
                **get_series_style(series_index),
            )
        axes.set_xlabel(metric.upper())
        for row_index in range(0, len(groups), 2):
            shade_row(axes, row_index)
    set_row_labels(figure, [truncate_name(group) for group in groups])
    add_legend(figure, panels[0])
    return figure


def _plot_versions(rows: Sequence[ReportRow], top_rows: Sequence[ReportRow]) -> Figure:
    versions = list(dict.fromkeys(get_column(rows, "version")))
    series_indices = {
        ranking_row["name"]: series_index for series_index, ranking_row in enumerate(top_rows)
    }
    figure, panels = create_panels(2, 2.9)
    for axes, metric in zip(panels, METRICS, strict=True):
        for name in dict.fromkeys([*series_indices, *get_column(rows, "name")]):
            series_rows = filter_rows(rows, name=name)
            style: dict[str, Any] = {"color": "#c5cfd0", "marker": ".", "zorder": 1.5}
            if name in series_indices:
                series_index = series_indices[name]
                style = get_series_style(series_index) | {
                    "label": format_label(top_rows[series_index])
                }
            axes.plot(
                [versions.index(row["version"]) for row in series_rows],
                get_column(series_rows, metric),
                **style,
            )
        set_version_ticks(axes, versions, panel_count=len(panels))
        axes.set_ylabel(metric.upper())
    add_legend(figure, panels[0])
    return figure


def _plot_final_score_changes(rows: Sequence[ReportRow]) -> Figure:
    figure, (axes,) = create_panels(1, 0.7 + 0.24 * len(rows))
    y_positions = range(len(rows))
    leaderboard_aurocs, final_aurocs = (
        get_column(rows, "leaderboard_auroc"),
        get_column(rows, "final_auroc"),
    )
    axes.hlines(y_positions, leaderboard_aurocs, final_aurocs, color=AXIS_COLOR, linewidth=1.2)
    axes.plot(
        leaderboard_aurocs,
        y_positions,
        "o",
        color=AXIS_COLOR,
        mfc="white",
        markersize=6,
        label="Leaderboard",
    )
    axes.plot(final_aurocs, y_positions, "o", color=SERIES_COLORS[0], markersize=6, label="Final")
    set_row_labels(figure, [format_label(row) for row in rows])
    axes.set_xlabel("AUROC")
    add_legend(figure, axes)
    return figure


def _plot_ensemble(rows: Sequence[ReportRow], summary: ReportRow) -> Figure:
    figure, panels = create_panels(2, 2.9)
    for axes, metric in zip(panels, METRICS, strict=True):
        for series_index, method in enumerate(dict.fromkeys(get_column(rows, "method"))):
            series_rows = filter_rows(rows, method=method)
            team_counts = get_column(series_rows, "teams")
            axes.plot(
                team_counts,
                get_column(series_rows, metric),
                label=method.capitalize(),
                **get_series_style(series_index),
            )
        axes.set(xlabel="Submissions combined", ylabel=metric.upper())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(axis="y")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
        # The axis spans at least 0.05, so that a difference of 0.001 does not look large.
        padding = max(0.0, 0.05 - (high - low)) / 2
        axes.set_ylim(low - padding, high + padding)
    best_single_auroc = summary["best_single_auroc"]
    panels[0].axhline(best_single_auroc, label="Best single submission", **REFERENCE_LINE_STYLE)
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(min(low, best_single_auroc - 0.002), max(high, best_single_auroc + 0.002))
    add_legend(figure, panels[0])
    return figure


def _plot_failures(rows: Sequence[ReportRow]) -> Figure:
    figure, (axes,) = create_panels(1, 0.7 + 0.28 * len(rows))
    bars = axes.barh(range(len(rows)), get_column(rows, "runs"), height=0.6, color=SERIES_COLORS[0])
    axes.bar_label(bars, padding=4)
    set_row_labels(figure, [reason.capitalize() for reason in get_column(rows, "reason")])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("Hidden runs")
    return figure

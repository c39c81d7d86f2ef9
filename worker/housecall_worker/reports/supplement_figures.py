"""Draws a report's attrition diagram, decision curves and frozen models."""

from collections.abc import Sequence
from textwrap import wrap

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from housecall_worker.egress.report_precision import ReportRow
from housecall_worker.egress.report_tables import PublishedReport
from housecall_worker.reports.figure_layout import (
    AXIS_COLOR,
    FIGURE_WIDTH_INCHES,
    MAX_PLOTTED_SUBMISSION_COUNT,
    REFERENCE_LINE_STYLE,
    STRIPE_COLOR,
    TEXT_COLOR,
    add_legend,
    create_panels,
    filter_rows,
    format_label,
    get_column,
    get_series_style,
    set_version_ticks,
    truncate_name,
)

# The attrition diagram's coordinates are inches, from its top left corner.
_LINE_HEIGHT, _BOX_PADDING, _BOX_GAP = 0.18, 0.07, 0.08
_COHORT_CENTER, _COHORT_WIDTH = 2.3, 3.4
_EXCLUSION_CENTER, _EXCLUSION_WIDTH, _EXCLUSION_LINE_CHARS = 6.6, 4.6, 62
_PARTITION_CENTERS = (_COHORT_CENTER, _EXCLUSION_CENTER)


def plot_attrition(report: PublishedReport) -> Figure:
    """Draw the cohort from top to bottom, with each step's exclusions on the right."""
    figure, (axes,) = create_panels(1, 1)
    first_row, *step_rows = report.tables["attrition"]

    def format_counts(row: ReportRow, prefix: str = "") -> str:
        text = f"{'' if report.is_exact else 'about '}{row[f'{prefix}patients']:,} patients"
        if first_row["samples"] != first_row["patients"]:
            text += f", {row[f'{prefix}samples']:,} samples"
        return text

    lines = ["Before any exclusion", format_counts(first_row)]
    bottom = _draw_box(axes, lines, _COHORT_CENTER, _COHORT_WIDTH, top=0)
    for row in step_rows:
        rules = row["rules"][0].upper() + row["rules"][1:]
        lines = [f"Excluded: {format_counts(row, 'removed_')}", *wrap(rules, _EXCLUSION_LINE_CHARS)]
        # The exclusions are beside the cohort's boxes, so they may overlap those boxes vertically.
        exclusion_top = bottom - _BOX_GAP
        exclusion_bottom = _draw_box(
            axes, lines, _EXCLUSION_CENTER, _EXCLUSION_WIDTH, top=exclusion_top, color="white"
        )
        middle, top = (exclusion_top + exclusion_bottom) / 2, exclusion_bottom - _BOX_GAP
        _draw_arrow(axes, _COHORT_CENTER, middle, _EXCLUSION_CENTER - _EXCLUSION_WIDTH / 2, middle)
        _draw_arrow(axes, _COHORT_CENTER, bottom, _COHORT_CENTER, top)
        lines = ["The cohort"] * (row is step_rows[-1]) + [format_counts(row)]
        lines[0] = lines[0].capitalize()
        bottom = _draw_box(axes, lines, _COHORT_CENTER, _COHORT_WIDTH, top=top)
    branch, top = bottom + 0.15, bottom + 0.4
    axes.plot(
        [_COHORT_CENTER, *_PARTITION_CENTERS], [bottom, branch, branch], color=AXIS_COLOR, lw=1
    )
    for row, center in zip(report.tables["partitions"], _PARTITION_CENTERS, strict=True):
        lines = [row["partition"].capitalize(), format_counts(row), f"{row['cases']:,} cases"]
        _draw_arrow(axes, center, branch, center, top)
        bottom = _draw_box(axes, lines, center, _COHORT_WIDTH, top=top)
    axes.set(xlim=(0, FIGURE_WIDTH_INCHES), ylim=(bottom + _BOX_GAP, -_BOX_GAP))
    axes.set_axis_off()
    figure.set_figheight(bottom + 4 * _BOX_GAP)
    return figure


def plot_decision_curves(rows: Sequence[ReportRow], top_rows: Sequence[ReportRow]) -> Figure:
    figure, (axes,) = create_panels(1, 3.3)
    plotted_rows = [row for row in rows if row["rank"] <= MAX_PLOTTED_SUBMISSION_COUNT]
    for series_index, ranking_row in enumerate(top_rows):
        if points := filter_rows(rows, rank=ranking_row["rank"]):
            axes.plot(
                get_column(points, "threshold"),
                get_column(points, "net_benefit"),
                label=format_label(ranking_row),
                zorder=10 - series_index,
                **get_series_style(series_index),
            )
    # The net benefit of treating everyone is 1 - (1 - prevalence) / (1 - threshold).
    lowest_row = min(rows, key=lambda row: row["threshold"])
    non_case_share = (1 - lowest_row["treat_all"]) * (1 - lowest_row["threshold"])
    max_threshold = max(0.01, *get_column(plotted_rows or rows, "threshold"))
    thresholds = [min(1.05 * max_threshold, 0.999) * step / 100 for step in range(101)]
    treat_all = [1 - non_case_share / (1 - threshold) for threshold in thresholds]
    axes.plot(thresholds, treat_all, label="Treat everyone", **REFERENCE_LINE_STYLE)
    axes.axhline(0, color=TEXT_COLOR, linewidth=0.8, label="Treat nobody")
    limit = 1.08 * max([0.005, treat_all[0], *get_column(plotted_rows, "net_benefit")])
    axes.set(xlabel="Threshold", ylabel="Net benefit", xlim=(0, thresholds[-1]))
    axes.set_ylim(-0.25 * limit, limit)
    axes.grid()
    add_legend(figure, axes)
    return figure


def plot_frozen_models(rows: Sequence[ReportRow], version_names: Sequence[str]) -> Figure:
    """Plot the first models in `rows`. `version_names` has every data version, oldest first."""
    models = list(dict.fromkeys((row["submission"], row["trained_on"]) for row in rows))
    version_names = [name for name in version_names if name in get_column(rows, "version")]
    figure, panels = create_panels(3, 3.0)
    titles = {"auroc": "AUROC", "slope": "Calibration slope", "intercept": "Calibration intercept"}
    for axes, (metric, title) in zip(panels, titles.items(), strict=True):
        for series_index, model in enumerate(models[:MAX_PLOTTED_SUBMISSION_COUNT]):
            model_rows = filter_rows(rows, submission=model[0], trained_on=model[1])
            points = [row for row in model_rows if row[metric] is not None]
            # The offset keeps the models' intervals apart.
            offset = 0.05 * (
                series_index - (min(len(models), MAX_PLOTTED_SUBMISSION_COUNT) - 1) / 2
            )
            positions = [version_names.index(row["version"]) + offset for row in points]
            style = get_series_style(series_index)
            bounds = get_column(points, f"{metric}_low"), get_column(points, f"{metric}_high")
            axes.vlines(positions, *bounds, color=style["color"], linewidth=0.8)
            # The name is last, because Matplotlib omits a label that starts with an underscore.
            label = (
                f"Trained on {truncate_name(model[1], 8)}: {truncate_name(model_rows[0]['name'])}"
            )
            axes.plot(positions, get_column(points, metric), label=label, **style)
        axes.set_title(title)
        set_version_ticks(axes, version_names, panel_count=len(panels))
    panels[1].axhline(1, **REFERENCE_LINE_STYLE)
    panels[2].axhline(0, **REFERENCE_LINE_STYLE)
    add_legend(figure, panels[0])
    return figure


def _draw_box(
    axes: Axes,
    lines: Sequence[str],
    center: float,
    width: float,
    *,
    top: float,
    color: str = STRIPE_COLOR,
) -> float:
    """Draw a box whose first line is bold, and return the position of its bottom edge."""
    height = len(lines) * _LINE_HEIGHT + 2 * _BOX_PADDING
    axes.add_patch(
        Rectangle((center - width / 2, top), width, height, fc=color, ec=AXIS_COLOR, lw=0.8)
    )
    for index, line in enumerate(lines):
        axes.text(
            center,
            top + _BOX_PADDING + (index + 0.5) * _LINE_HEIGHT,
            line,
            ha="center",
            va="center",
            weight="bold" if index == 0 and len(lines) > 1 else "normal",
            in_layout=False,
        )
    return top + height


def _draw_arrow(axes: Axes, start_x: float, start_y: float, end_x: float, end_y: float) -> None:
    style = {"arrowstyle": "-|>", "color": AXIS_COLOR, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (end_x, end_y), (start_x, start_y), arrowprops=style, in_layout=False)

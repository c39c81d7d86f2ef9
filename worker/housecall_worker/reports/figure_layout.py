"""The style, labels and legends that a report's figures share.

A figure's SVG has text and not outlines, so the browser draws a name with its own fonts. Matplotlib
lacks fonts for most scripts, and so cannot measure such a name. Names are therefore kept out of
Matplotlib's automatic layout: each name is truncated to an estimated width, and has reserved space.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from math import ceil
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.ft2font import LoadFlags
from matplotlib.layout_engine import ConstrainedLayoutEngine

from housecall_worker.egress.report_precision import ReportRow

# The number of top submissions in a figure that draws all their series on the same axes.
MAX_PLOTTED_SUBMISSION_COUNT = 5

# The Okabe-Ito palette is colour-blind safe, and the markers distinguish the series in greyscale.
SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")
_SERIES_MARKERS = "osD^v"
TEXT_COLOR, AXIS_COLOR, _GRID_COLOR, STRIPE_COLOR = "#172224", "#7d8c8e", "#e3e9ea", "#f3f6f6"
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": AXIS_COLOR, "linestyle": "--", "linewidth": 0.8}
FIGURE_WIDTH_INCHES = 9.0
_FONT_NAME, _FONT_POINTS = "DejaVu Sans", 9
# An em is the font's size. Text widths are in ems.
_INCHES_PER_EM = _FONT_POINTS / 72
_MAX_NAME_EMS = 19
# The assumed width of a character that the font lacks, if East Asian text has it at full width, and
# otherwise.
_WIDE_CHARACTER_EMS, _OTHER_CHARACTER_EMS = 1.2, 0.8
# Persian, Indic scripts and emoji need these invisible characters between visible ones.
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"
_LEGEND_MARKER_EMS, _LEGEND_ROW_INCHES = 5, 0.22
_MARGIN_INCHES = 0.1

MATPLOTLIB_STYLE: Any = {
    "svg.fonttype": "none",
    # With a fixed salt, the same results give the same bytes.
    "svg.hashsalt": "housecall",
    # A team's name may contain a dollar sign.
    "text.parse_math": False,
    "font.sans-serif": [_FONT_NAME, "Verdana", "Arial"],
    "font.size": _FONT_POINTS,
    "text.color": TEXT_COLOR,
    "axes.edgecolor": AXIS_COLOR,
    "axes.labelcolor": TEXT_COLOR,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "figure.constrained_layout.wspace": 0.06,
    "figure.constrained_layout.h_pad": 0.06,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "grid.color": _GRID_COLOR,
    "xtick.color": AXIS_COLOR,
    "ytick.color": AXIS_COLOR,
    "xtick.labelcolor": TEXT_COLOR,
    "ytick.labelcolor": TEXT_COLOR,
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
}


def create_panels(
    panel_count: int, height_inches: float, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height_inches), layout="constrained")
    return figure, list(figure.subplots(1, panel_count, squeeze=False, **subplot_options)[0])


def filter_rows(rows: Sequence[ReportRow], **expected_values: object) -> list[ReportRow]:
    return [row for row in rows if expected_values.items() <= row.items()]


def get_column(rows: Sequence[ReportRow], column: str) -> list[Any]:
    return [row[column] for row in rows]


def get_series_style(series_index: int) -> dict[str, Any]:
    return {"color": SERIES_COLORS[series_index], "marker": _SERIES_MARKERS[series_index]}


def format_label(row: ReportRow) -> str:
    return f"{row['rank']}. {truncate_name(row['name'])}"


def truncate_name(name: str, max_ems: float = _MAX_NAME_EMS) -> str:
    """Truncate `name` in the middle, since paths differ at the end and team names at the start.

    A name with right-to-left text is isolated, so that it cannot reorder the text around it.
    """
    # Each cluster is a character with the marks that combine with it.
    clusters: list[str] = []
    for character in name:
        if clusters and (character in _JOINERS or unicodedata.category(character)[0] == "M"):
            clusters[-1] += character
        else:
            clusters.append(character if character.isprintable() else " ")
    widths = [estimate_text_ems(cluster) for cluster in clusters]
    if sum(widths) > max_ems:
        part_ems = (max_ems - estimate_text_ems("…")) / 2
        head_count, tail_count = (
            sum(total <= part_ems for total in accumulate(part)) for part in (widths, widths[::-1])
        )
        clusters[head_count : len(clusters) - tail_count] = ["…"]
    text = "".join(clusters)
    if any(unicodedata.bidirectional(character) in ("R", "AL") for character in text):
        return f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"
    return text


def estimate_text_ems(text: str) -> float:
    return sum(map(_estimate_character_ems, text))


@cache
def _estimate_character_ems(character: str) -> float:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    if unicodedata.east_asian_width(character) in ("W", "F"):
        return _WIDE_CHARACTER_EMS
    font = get_font(findfont(_FONT_NAME))
    if not font.get_char_index(ord(character)):
        return _OTHER_CHARACTER_EMS
    return font.load_char(ord(character), LoadFlags.NO_SCALE).horiAdvance / font.units_per_EM


def add_legend(figure: Figure, axes: Axes) -> None:
    """Make `figure` taller, and put the legend of `axes` below the panels, in equal columns."""
    handles, labels = axes.get_legend_handles_labels()
    entry_inches = _INCHES_PER_EM * (max(map(estimate_text_ems, labels)) + _LEGEND_MARKER_EMS)
    row_count = ceil(len(labels) / max(1, int(FIGURE_WIDTH_INCHES / entry_inches)))
    column_count = ceil(len(labels) / row_count)
    reserve_margin(figure, bottom_inches=row_count * _LEGEND_ROW_INCHES + _MARGIN_INCHES)
    left_inches = (FIGURE_WIDTH_INCHES - column_count * entry_inches) / 2
    for index, (handle, label) in enumerate(zip(handles, labels, strict=True)):
        row_index, column_index = divmod(index, column_count)
        position_inches = (
            left_inches + column_index * entry_inches,
            (row_count - row_index - 0.5) * _LEGEND_ROW_INCHES + _MARGIN_INCHES / 2,
        )
        legend = figure.legend(
            [handle],
            [label],
            loc="center left",
            bbox_to_anchor=position_inches,
            bbox_transform=figure.dpi_scale_trans,
            borderaxespad=0,
        )
        legend.set_in_layout(False)


def set_row_labels(figure: Figure, labels: Sequence[str]) -> None:
    """Give every panel one row for each of `labels`, and write the labels left of the panels."""
    for axes in figure.axes:
        axes.set_yticks([])
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
    for row_index, label in enumerate(labels):
        figure.axes[0].annotate(
            label,
            (0, row_index),
            (-4, 0),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
            ha="right",
            va="center",
            in_layout=False,
        )
    label_inches = _INCHES_PER_EM * max(map(estimate_text_ems, labels))
    reserve_margin(figure, left_inches=label_inches + _MARGIN_INCHES)


def shade_row(axes: Axes, row_index: int) -> None:
    axes.axhspan(row_index - 0.5, row_index + 0.5, color=STRIPE_COLOR, linewidth=0, zorder=0)


def set_version_ticks(axes: Axes, version_names: Sequence[str], *, panel_count: int) -> None:
    """Label the x axis, whose values are indexes into `version_names`, with at most 12 names."""
    positions = range(0, len(version_names), ceil(len(version_names) / 12))
    labels = [truncate_name(version_names[position], 12) for position in positions]
    label_inches = _INCHES_PER_EM * (max(map(estimate_text_ems, labels)) + 1)
    is_crowded = len(labels) * label_inches > 0.8 * FIGURE_WIDTH_INCHES / panel_count
    label_style: dict[str, Any] = {"rotation": 45, "ha": "right"} if is_crowded else {}
    axes.set_xticks(positions, labels, **label_style)
    axes.set_xlabel("Data version")
    axes.grid(axis="y")


def reserve_margin(
    figure: Figure, *, left_inches: float = 0, bottom_inches: float = 0, top_inches: float = 0
) -> None:
    """Keep the panels out of further space at an edge. The figure's height grows to match."""
    engine = figure.get_layout_engine()
    assert isinstance(engine, ConstrainedLayoutEngine)
    left, bottom, width, height = engine.get()["rect"]
    old_height_inches = figure.get_figheight()
    new_height_inches = old_height_inches + bottom_inches + top_inches
    figure.set_figheight(new_height_inches)
    left_fraction = left_inches / FIGURE_WIDTH_INCHES
    engine.set(
        rect=(
            left + left_fraction,
            (bottom * old_height_inches + bottom_inches) / new_height_inches,
            width - left_fraction,
            height * old_height_inches / new_height_inches,
        )
    )

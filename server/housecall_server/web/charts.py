"""Draws the API's rounded scores with Matplotlib, as SVG to embed in a page.

The Content-Security-Policy forbids inline styles, so this module removes them from the SVG. The
website's style sheet colours each element by its CSS class instead, and thus also gives the charts
a dark theme. The charts contain no text that a team supplied.
"""

import io
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox, BboxTransform, Transform

Point = tuple[float, float]

# Each row of the leaderboard table shows one row of the forest plot, cropped to the height of the
# table row. ROW_HEIGHT_PIXELS is greater than that height, so that the grid lines have no gaps
# between table rows.
ROW_HEIGHT_PIXELS = 96
AXIS_HEIGHT_PIXELS = 20
_MATPLOTLIB_RC_PARAMS = {"svg.fonttype": "none", "path.simplify": False}
_GAP_POINT = (math.nan, math.nan)
_GEOMETRY_ATTRIBUTES = {"d", "x", "y"}
_MAX_LABEL_LENGTH = 11
# Matplotlib's settings are global to the process.
_matplotlib_lock = threading.Lock()


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    svg_markup: Markup


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]
    css_class: str


class _Canvas:
    """A Matplotlib figure without `Axes`. Creating `Axes` is too slow for a leaderboard page."""

    def __init__(self, width: int, height: int, *, data_bounds: Bbox, figure_bounds: Bbox) -> None:
        self._size = width, height
        self._figure = Figure((width / 72, height / 72), dpi=72, frameon=False)
        self._data_to_figure_transform: Transform = BboxTransform(data_bounds, figure_bounds)
        self._element_count = 0

    def _generate_element_id(self, css_classes: str) -> str:
        """Return a unique element ID that contains `css_classes`.

        Matplotlib copies the ID to the SVG, where `render_chart` converts it to a `class`
        attribute.
        """
        self._element_count += 1
        return f"{self._element_count}:{css_classes}"

    def draw_lines(self, css_classes: str, lines: Sequence[Sequence[Point]]) -> None:
        if points := [point for line in lines for point in (*line, _GAP_POINT)]:
            x, y = zip(*points, strict=True)
            line = Line2D(
                x,
                y,
                transform=self._data_to_figure_transform,
                gid=self._generate_element_id(css_classes),
                clip_on=False,
            )
            self._figure.add_artist(line)

    def draw_points(self, css_classes: str, points: Sequence[Point]) -> None:
        # A line of zero length with round caps is a dot.
        self.draw_lines(f"dots {css_classes}", [[point, point] for point in points])

    def draw_label(self, css_classes: str, point: Point, text: str) -> None:
        self._figure.add_artist(
            Text(
                *point,
                text,
                transform=self._data_to_figure_transform,
                gid=self._generate_element_id(css_classes),
                ha="center",
            )
        )

    def render_chart(self) -> Chart:
        svg_file = io.StringIO()
        with _matplotlib_lock, rc_context(_MATPLOTLIB_RC_PARAMS):  # type: ignore[arg-type]
            FigureCanvasSVG(self._figure).print_svg(svg_file)  # type: ignore[no-untyped-call]
        fragments = []
        for group in ElementTree.fromstring(svg_file.getvalue()).iterfind("{*}g/{*}g"):
            for element in group:
                element.tag = element.tag.rpartition("}")[2]
                element.attrib = {
                    name: value
                    for name, value in element.attrib.items()
                    if name in _GEOMETRY_ATTRIBUTES
                }
                element.set("class", group.attrib["id"].partition(":")[2])
                markup = ElementTree.tostring(element, encoding="unicode")
                fragments.append(" ".join(markup.split()))
        return Chart(*self._size, Markup("".join(fragments)))


def _compute_axis(
    values: Sequence[float], *, max_interval_count: int
) -> tuple[float, float, list[float]]:
    """Return an axis's limits and tick marks.

    The limits are far enough apart that tick marks differ by at least 0.01, so two decimals are
    enough for their labels.
    """
    margin = max((max_interval_count / 100 - (max(values) - min(values))) / 2, 0.01)
    low, high = min(values) - margin, max(values) + margin
    ticks = MaxNLocator(max_interval_count, steps=[1, 2, 5, 10]).tick_values(low, high)
    # abs() turns -0.0 into 0.0.
    return (
        low,
        high,
        [abs(float(tick)) for tick in ticks if max(low, 0) <= round(tick, 2) <= min(high, 1)],
    )


def draw_forest_plot(estimates: Sequence[Estimate], *, width: int) -> Chart:
    """Draw an axis and one row per estimate. Each leaderboard row shows one of these rows."""
    values = [value for estimate in estimates for value in (estimate.value, *estimate.interval)]
    low, high, ticks = _compute_axis(values, max_interval_count=width // 45)
    height = AXIS_HEIGHT_PIXELS + ROW_HEIGHT_PIXELS * len(estimates)
    canvas = _Canvas(
        width,
        height,
        data_bounds=Bbox.from_extents(low, height, high, 0),
        figure_bounds=Bbox.from_extents(16, 0, width - 16, height),
    )
    canvas.draw_lines("grid", [[(tick, AXIS_HEIGHT_PIXELS), (tick, height)] for tick in ticks])
    for tick in ticks:
        canvas.draw_label("tick", (tick, AXIS_HEIGHT_PIXELS - 6), f"{tick:.2f}")
    for css_class in dict.fromkeys(estimate.css_class for estimate in estimates):
        rows = [
            (estimate, AXIS_HEIGHT_PIXELS + ROW_HEIGHT_PIXELS * (row_index + 0.5))
            for row_index, estimate in enumerate(estimates)
            if estimate.css_class == css_class
        ]
        intervals = [[(x, y) for x in estimate.interval] for estimate, y in rows]
        canvas.draw_lines(f"interval {css_class}", intervals)
        canvas.draw_points(css_class, [(estimate.value, y) for estimate, y in rows])
    return canvas.render_chart()


def draw_trend_chart(
    version_names: Sequence[str], series: Sequence[Sequence[float | None]]
) -> Chart:
    """Draw a line for each series. A line has a gap at each data version whose score is None."""
    width, height = 760, 320
    version_count = len(version_names)
    left, right = -0.5, version_count - 0.5
    scores = [score for values in series for score in values if score is not None]
    low, high, ticks = _compute_axis(scores, max_interval_count=5)
    canvas = _Canvas(
        width,
        height,
        data_bounds=Bbox.from_extents(left, low, right, high),
        figure_bounds=Bbox.from_extents(60, 40, width, height - 16),
    )
    canvas.draw_lines("grid", [[(left, tick), (right, tick)] for tick in ticks])
    score_range = high - low
    for tick in ticks:
        position = (left - version_count / 24, tick - score_range / 60)
        canvas.draw_label("tick", position, f"{tick:.2f}")
    for version_index in range(version_count - 1, -1, -math.ceil(version_count / 5)):
        label = version_names[version_index]
        if len(label) > _MAX_LABEL_LENGTH:
            label = f"{label[:_MAX_LABEL_LENGTH]}…"
        canvas.draw_label("tick", (version_index, low - score_range / 10), label)
    for series_index, values in reversed(list(enumerate(series))):
        points = [_GAP_POINT if value is None else (x, value) for x, value in enumerate(values)]
        canvas.draw_lines(f"trend series-{series_index}", [points])
        canvas.draw_points(f"series-{series_index}", points)
    return canvas.render_chart()

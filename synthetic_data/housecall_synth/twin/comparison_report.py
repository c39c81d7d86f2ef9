"""Renders a self-contained HTML report that compares a twin with its profile."""

import io
from collections.abc import Iterable, Sequence
from html import escape

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from housecall_synth.twin.comparison import Comparison, HistogramComparison
from housecall_synth.twin.signal import Marker

PROFILE_COLOUR, TWIN_COLOUR = "#a9c4e0", "#b3430b"
_PLOT_STYLE = {
    "svg.fonttype": "none",
    # Without a fixed salt, the ids in the SVG are random.
    "svg.hashsalt": "housecall",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_HTML_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>A twin and its profile</title><style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere }
svg { width: 100%; height: auto } th, td { padding: 0 1.5rem 0 0; text-align: left }
</style><h1>A twin and its profile</h1>
<p>The twin is made from the profile's aggregates alone. No person in it is real.</p>"""


def render_comparison_report(comparison: Comparison, markers: Sequence[Marker]) -> str:
    with matplotlib.rc_context(_PLOT_STYLE):  # type: ignore[arg-type]
        rows = map(
            _render_histogram,
            (comparison.total_rows_per_person, *comparison.rows_per_person_by_table.values()),
        )
        sections = [
            _render_summary(comparison),
            _render_plot_section(
                "People and concepts",
                [
                    _render_histogram(comparison.birth_years),
                    _render_concept_frequencies(comparison),
                ],
            ),
            _render_plot_section("Rows per person", rows),
            _render_plot_section(
                "Values of the commonest measures",
                map(_render_histogram, comparison.values_by_concept.values()),
            ),
            _render_markers(markers),
        ]
    return "\n".join([_HTML_HEAD, *sections, "</html>\n"])


def _render_summary(comparison: Comparison) -> str:
    profile = comparison.profile
    profile_concepts = [
        (name, concept.id) for name, table in profile.tables.items() for concept in table.concepts
    ]
    present_count = sum(key in comparison.patient_count_by_concept for key in profile_concepts)
    rows = [
        ("People", f"{profile.people:,}", f"{comparison.patient_count:,}"),
        ("Concepts of the profile", f"{len(profile_concepts):,}", f"{present_count:,}"),
    ]
    if split := profile.split:
        partitions = (split.training, split.evaluation)
        case_count = sum(partition.cases for partition in partitions)
        prevalence = case_count / sum(partition.people for partition in partitions)
        twin_prevalence = comparison.case_count / comparison.patient_count
        rows.append(("Prevalence", f"{prevalence:.1%}", f"{twin_prevalence:.1%}"))
    cells = "".join("<tr><th>{}<td>{}<td>{}".format(*row) for row in rows)
    return f"<table><tr><td><th>Profile<th>Twin{cells}</table>"


def _render_markers(markers: Sequence[Marker]) -> str:
    items = "".join(
        f"<li>{escape(concept.name or 'Unnamed concept')} ({concept.id}), in {table}"
        for table, concept in markers
    )
    return (
        "<h2>The made-up signal</h2><p>Labels and deaths go to those at highest risk. Risk rises "
        "with age and with each concept below. The concepts were chosen by their frequency, so a "
        f"score on the twin says nothing about a score on the real data.</p><ul>{items}</ul>"
    )


def _render_plot_section(title: str, figures: Iterable[str]) -> str:
    figures_html = "".join(figures)
    return f'<h2>{title}</h2><div class="plots">{figures_html}</div>' if figures_html else ""


def _create_axes() -> Axes:
    figure = Figure(figsize=(3.8, 2.5))
    return figure.add_axes((0.17, 0.19, 0.79, 0.77))


def _render_figure(axes: Axes, caption: str) -> str:
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    axes.figure.figure.savefig(buffer, format="svg", metadata=no_metadata)
    svg = buffer.getvalue()
    return f"<figure><figcaption>{escape(caption)}</figcaption>{svg[svg.index('<svg') :]}</figure>"


def _render_histogram(histogram: HistogramComparison) -> str:
    low, high, profile_counts = np.array(histogram.bins, dtype=np.float64).T
    edges = np.column_stack([low, high]).ravel()
    axes = _create_axes()
    for label, counts, style in (
        ("Profile", profile_counts, {"color": PROFILE_COLOUR, "linewidth": 5}),
        ("Twin", histogram.twin_counts, {"color": TWIN_COLOUR, "linewidth": 1.3}),
    ):
        cumulative_share = np.concatenate([[0], counts.cumsum()]) / max(1, counts.sum())
        axes.plot(edges, cumulative_share.repeat(2)[1:-1], label=label, **style)  # type: ignore[arg-type]
    if histogram.is_integer:
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylabel("Share below")
    axes.legend(loc="lower right")
    return _render_figure(axes, histogram.title)


def _render_concept_frequencies(comparison: Comparison) -> str:
    profile = comparison.profile
    shares = {
        (
            concept.people / profile.people,
            comparison.patient_count_by_concept[name, concept.id] / comparison.patient_count,
        )
        for name, table in profile.tables.items()
        for concept in table.concepts
    }
    points = np.array(sorted(pair for pair in shares if pair[1]))
    if not len(points):
        return ""
    axes = _create_axes()
    axes.loglog(*[[points.min(), 1]] * 2, color=PROFILE_COLOUR, linewidth=5)
    axes.loglog(*points.T, ".", color=TWIN_COLOUR, markersize=3)
    for axis, name in ((axes.xaxis, "Profile"), (axes.yaxis, "Twin")):
        axis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
        axis.set_minor_formatter("")
        axis.set_label_text(name)
    return _render_figure(axes, "Share of people with each concept")

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from housecall_stats.analysis.grouping import Grouping
from housecall_stats.analysis.results import analyze_study
from housecall_worker.egress.report_tables import build_published_report
from housecall_worker.reports.figure_layout import estimate_text_ems, truncate_name
from housecall_worker.reports.html import write_report_files
from housecall_worker.reports.supplement_figures import plot_frozen_models
from tests.support.long_names import LONG_NAMES
from tests.support.simulated_cohorts import simulate_study

TEXT_BOXES_SCRIPT = """() => ["svg", "text"].map(tag => [...document.querySelectorAll(tag)].map(
    element => ({text: element.textContent, ...element.getBoundingClientRect().toJSON()})))"""
# The width of A4 paper between the margins, in CSS pixels.
PRINTED_WIDTH = 680


@pytest.fixture(scope="module")
def file_paths(tmp_path_factory):
    study = simulate_study([1] * 5, seed=0, labels=np.arange(3000) % 3 == 0)
    submissions = [
        replace(submission, name=name)
        for submission, name in zip(study.submissions, LONG_NAMES, strict=False)
    ]
    names = [*LONG_NAMES, *map(str, range(9))]
    groups = dict(zip(names, np.array_split(np.arange(3000), len(names)), strict=True))
    results = analyze_study(replace(study, submissions=submissions), [Grouping("site", groups)])
    return write_report_files(build_published_report(results), tmp_path_factory.mktemp("report"))


def test_long_names_stay_inside_each_figure_and_overlap_no_text(browser, file_paths):
    page, name_count = browser.new_page(), 0
    for path in (path for path in file_paths if path.suffix == ".svg"):
        page.goto(path.as_uri())
        [figure], boxes = page.evaluate(TEXT_BOXES_SCRIPT)
        for box in boxes:
            assert figure["left"] <= box["left"] <= box["right"] <= figure["right"], box
        name_count += sum("…" in box["text"] for box in boxes)
        for first, second in combinations(boxes, 2):
            # A box is taller than its glyphs, so boxes overlap only if they share a line.
            if "…" in first["text"] + second["text"] and abs(first["top"] - second["top"]) < 8:
                assert first["right"] <= second["left"] or second["right"] <= first["left"]
    assert name_count > 25


def test_every_table_is_printed_and_fits_the_width_of_the_paper(browser, file_paths):
    page = browser.new_page(viewport={"width": PRINTED_WIDTH, "height": 1000})
    page.emulate_media(media="print")
    page.goto(file_paths[0].as_uri())
    tables = page.eval_on_selector_all(
        "table", "tables => tables.map(table => [table.checkVisibility(), table.offsetWidth])"
    )
    assert tables == [[True, PRINTED_WIDTH]] * 8


@pytest.mark.parametrize("name", LONG_NAMES)
def test_a_long_name_keeps_both_ends_and_a_short_name_is_unchanged(name):
    head, tail = truncate_name(name).strip("\u2068\u2069").split("…")
    assert name.startswith(head) and name.endswith(tail)
    assert 15 < estimate_text_ems(f"{head}…{tail}") <= 19
    assert name[:10] in truncate_name(name[:10])


def test_a_frozen_model_whose_name_starts_with_an_underscore_is_in_the_legend():
    row = {"name": "_team", "submission": 1, "trained_on": "v1", "version": "v2"}
    figure = plot_frozen_models([row | dict.fromkeys(["auroc", "slope", "intercept"])], ["v2"])
    assert [legend.texts[0].get_text() for legend in figure.legends] == ["Trained on v1: _team"]

"""Text formatting for pages, terminals and spreadsheets."""

from datetime import UTC, datetime

import pytest

from housecall_core.formatting import (
    build_natural_sort_key,
    escape_spreadsheet_formula,
    format_alternative_times,
    format_score,
    strip_ansi,
)


@pytest.mark.parametrize("cell", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t1", "\uff1d1"])
def test_formula_is_escaped(cell):
    assert escape_spreadsheet_formula(cell) == f"'{cell}"


@pytest.mark.parametrize("cell", ["a=1", "", -1, -0.5, None])
def test_other_cells_are_unchanged(cell):
    assert escape_spreadsheet_formula(cell) == cell


def test_strip_ansi_removes_colour_and_cursor_sequences_and_converts_carriage_returns():
    assert strip_ansi("\x1b[1;31mred\x1b[0m\x1b[?25l\r\n1%\r\x1b[2K2% [ok]") == "red\n1%\n2% [ok]"


def test_natural_order_compares_numbers_by_value_and_uses_case_only_for_ties():
    names = ["v10", "v9", "V9", "a", "B"]
    assert sorted(names, key=build_natural_sort_key) == ["a", "B", "V9", "v9", "v10"]


def test_score_has_three_decimals_and_its_interval_two():
    assert format_score(0.8, (0.7, 1)) == "0.800 (0.70-1.00)"


def test_alternative_times_name_each_date_once():
    times = [
        datetime(2030, 1, *values, tzinfo=UTC) for values in [(7, 23, 45), (8, 0, 15), (8, 1, 45)]
    ]
    assert format_alternative_times(times, UTC) == (
        "23:45 UTC on 7 Jan, or 00:15 or 01:45 UTC on 8 Jan"
    )

"""Comparisons that allow later releases to add keys, but not to remove or change any."""

import math


def assert_includes(actual, expected, path="$"):
    """Assert that JSON value `actual` equals `expected`, apart from additional object keys."""
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{path}: expected an object, got {actual!r}"
        for key, item in expected.items():
            assert key in actual, f"{path}: key {key!r} is missing from {list(actual)}"
            assert_includes(actual[key], item, f"{path}.{key}")
    elif isinstance(expected, list):
        if ".csv_columns." in path:
            # A later release may append columns, which leaves existing indexes unchanged.
            actual = actual[: len(expected)]
        assert len(actual) == len(expected), f"{path}: expected {expected!r}, got {actual!r}"
        for index, item in enumerate(expected):
            assert_includes(actual[index], item, f"{path}[{index}]")
    elif isinstance(expected, float) and isinstance(actual, float):
        assert math.isclose(actual, expected), f"{path}: expected {expected}, got {actual}"
    else:
        assert actual == expected, f"{path}: expected {expected!r}, got {actual!r}"


def assert_superset(actual, expected):
    missing = sorted(set(expected) - set(actual))
    assert not missing, f"Names from 0.3.0 are missing: {missing}"

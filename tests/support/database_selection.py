"""The option `--one-database`, which runs most server tests on one database instead of both."""

import zlib
from collections import defaultdict

from tests.support.paths import ROOT

SERVER_TESTS = ROOT / "tests" / "server"
# These tests are about the database itself: its schema and its locks.
BOTH_DATABASE_PATHS = [
    SERVER_TESTS / path
    for path in (
        "accounts/test_revocation.py",
        "infrastructure",
        "migrations",
        "runs/test_lifecycle.py",
        "submissions/test_quota.py",
    )
]


def pytest_addoption(parser):
    parser.addoption(
        "--one-database",
        action="store_true",
        help="Run half of the server's tests on SQLite and the other half on PostgreSQL.",
    )


def pytest_collection_modifyitems(config, items):
    """Deselect one database of each test that has both. A hash of the test's name picks which."""
    if not config.getoption("--one-database"):
        return
    variants_by_test = defaultdict(lambda: defaultdict(set))
    for item in items:
        database = item.callspec.params.get("settings") if hasattr(item, "callspec") else None
        if (
            database in ("sqlite", "postgresql")
            and item.path.is_relative_to(SERVER_TESTS)
            and not any(map(item.path.is_relative_to, BOTH_DATABASE_PATHS))
        ):
            variants_by_test[item.path, item.originalname][database].add(item)
    deselected = set()
    for (_, test_name), variants in variants_by_test.items():
        if len(variants) == 2:
            deselected |= variants["sqlite" if zlib.crc32(test_name.encode()) % 2 else "postgresql"]
    config.hook.pytest_deselected(items=list(deselected))
    items[:] = [item for item in items if item not in deselected]

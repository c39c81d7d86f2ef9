import re

from tests.support.paths import ROOT

TEST_MODULE_IMPORT = re.compile(r"^\s*(from|import) tests\b.*\b(conftest|test_\w+)\b", re.MULTILINE)


def test_no_test_module_or_conftest_is_imported():
    paths = (ROOT / "tests").rglob("*.py")
    assert [path for path in paths if TEST_MODULE_IMPORT.search(path.read_text())] == []

"""On an installation that 0.3.0 wrote, the current code gives the outputs that 0.3.0 gave."""

import pytest

from tests.released.assertions import assert_includes, assert_superset
from tests.released.installation import Installation, extract_archive, load_expected
from tests.released.scenarios import collect_outputs

EXPECTED = load_expected("outputs")


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    return collect_outputs(Installation(extract_archive(tmp_path_factory.mktemp("released"))))


@pytest.mark.parametrize("name", EXPECTED["values"])
def test_output_has_released_values(outputs, name):
    """A changed profile means a second noise draw for the same data, which is a privacy leak."""
    assert_includes(outputs["values"][name], EXPECTED["values"][name])


@pytest.mark.parametrize("name", EXPECTED["keys"])
def test_output_has_released_keys(outputs, name):
    assert_superset(outputs["keys"][name], EXPECTED["keys"][name])


@pytest.mark.usefixtures("engine")
def test_doctor_has_released_keys(tmp_path):
    result = Installation(tmp_path).run_json("doctor", check=False)
    assert_superset(result, ["passed", "checks"])
    assert_superset(result["checks"][0], ["section", "promise", "holds", "found"])
    assert_superset([check["section"] for check in result["checks"]], ["sandbox", "site"])

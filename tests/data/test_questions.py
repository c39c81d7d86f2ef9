"""Loading and validating a question."""

import re
import tomllib
from contextlib import nullcontext

import pytest

from housecall_core.errors import InputError
from housecall_data.questions.loading import load_question
from housecall_data.questions.schema import Question
from tests.support.omop_factories import (
    INDEX_TOML,
    OUTCOME_TOML,
    build_question_toml,
)
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_question_toml("acept = [1]"), "acept: there is no such key"),
        (build_question_toml(index='table = "drugs"'), "index.table: use one of"),
        (
            build_question_toml(index=f"{INDEX_TOML}, value_at_most = 1"),
            "only measurement and observation",
        ),
        (
            build_question_toml(outcome=OUTCOME_TOML.replace("1, 90", "90, 1")),
            "the earlier day first",
        ),
        (build_question_toml(outcome=INDEX_TOML), "give days"),
        (build_question_toml(f"exclude = [{{ {OUTCOME_TOML} }}]"), "must not select the cohort"),
        (build_question_toml("split.evaluate_from = 2020"), "give a date"),
        ("name = ", "not valid TOML"),
        (build_question_toml(index=f"{INDEX_TOML}, offset_days = -1"), "use 0 or more, not -1"),
        (build_question_toml(index=f"{INDEX_TOML}, max_per_person = 3"), 'record = "each"'),
        (build_question_toml(index='table = "measurement", anchor = "end"'), "with end dates"),
        (build_question_toml(index='record = "first"'), "index: give table, cohort or cohort_id"),
        (build_question_toml(index=f"{INDEX_TOML}, cohort_id = 1"), "only one of table and"),
        (build_question_toml(index="cohort_id = 1, concepts = [1]"), "concepts requires table"),
        (build_question_toml(index='cohort = "absent.json"'), "cannot read the cohort"),
        (build_question_toml(index='cohort = "q.toml"'), "not valid JSON"),
        (
            build_question_toml(index=f"{INDEX_TOML}, excluded_concepts = [100]"),
            "100 is in both concepts and excluded_concepts",
        ),
        (
            build_question_toml(outcome=f"{OUTCOME_TOML}, distinct_dates = true"),
            "requires min_records",
        ),
        (
            build_question_toml(outcome=f"{OUTCOME_TOML}, any_of = [{{ {INDEX_TOML} }}]"),
            "give exactly one of",
        ),
        (
            build_question_toml(outcome=f"any_of = [{{ {OUTCOME_TOML} }}], days = [1, 2]"),
            "outcome.any_of.0.days: there is no such key",
        ),
        (
            build_question_toml(index=f'{INDEX_TOML}, record = "each"', outcome='labels = "a.csv"'),
            "needs a label for each index date",
        ),
        (
            build_question_toml(
                index=f'{INDEX_TOML}, anchor = "end"',
                outcome=f"{OUTCOME_TOML}, until_index_end = true",
            ),
            "leaves no window",
        ),
        (
            build_question_toml(
                index='table = "measurement"', outcome=f"{OUTCOME_TOML}, until_index_end = true"
            ),
            "until_index_end needs index records with end dates",
        ),
        (
            build_question_toml(
                index=f'{INDEX_TOML}, anchor = "end"', outcome=f"{INDEX_TOML}, days = [0, 30]"
            ),
            "is its own outcome",
        ),
        (
            build_question_toml(
                index=f'{INDEX_TOML}, anchor = "end"',
                outcome=f'{INDEX_TOML}, days = [1, 30], already_present = "case"',
            ),
            "is its own outcome",
        ),
        (
            build_question_toml(outcome=f"{INDEX_TOML}, days = [0, 0], until_index_end = true"),
            "requires days that end after day 0",
        ),
    ],
)
def test_invalid_question_is_rejected_with_its_key(tmp_path, text, message):
    (tmp_path / "q.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_question(str(tmp_path / "q.toml"))


@pytest.mark.parametrize(
    ("index", "outcome", "is_refused"),
    [
        ('table = "visit_occurrence"', 'table = "visit_occurrence", concepts = [9201]', True),
        ('table = "drug_era", concepts = [100, 101]', INDEX_TOML, True),
        ("cohort_id = 1", "cohort_id = 1", True),
        (INDEX_TOML, f'any_of = [{{ table = "death" }}, {{ {INDEX_TOML} }}]', True),
        ('table = "measurement"', 'table = "measurement", value_at_least = 5', True),
        ("cohort_id = 1", "cohort_id = 2", False),
        (INDEX_TOML, 'table = "drug_exposure", concepts = [101]', False),
        ('table = "drug_exposure"', f'{INDEX_TOML}, already_present = "case"', False),
        ('table = "drug_exposure", excluded_concepts = [100]', INDEX_TOML, False),
        (
            'table = "measurement", value_at_most = 4',
            'table = "measurement", value_at_least = 5',
            False,
        ),
    ],
)
def test_last_record_is_refused_if_an_outcome_could_be_the_index_record(
    tmp_path, index, outcome, is_refused
):
    path = tmp_path / "q.toml"
    path.write_text(
        build_question_toml(index=f'{index}, record = "last"', outcome=f"{outcome}, days = [1, 30]")
    )
    expectation = pytest.raises(InputError, match="would itself become the index record")
    with expectation if is_refused else nullcontext():
        assert load_question(str(path)).index.record == "last"


def test_unknown_name_lists_the_builtin_questions_and_each_loads():
    with pytest.raises(InputError) as error_info:
        load_question("nope")
    names = str(error_info.value).rpartition(": ")[2].removesuffix(".").split(", ")
    assert [load_question(name).name for name in names] == names


def test_examples_in_the_docs_are_valid():
    page = (ROOT / "docs/reference/questions.md").read_text()
    examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert len({Question.model_validate(tomllib.loads(text)).name for text in examples}) == 7

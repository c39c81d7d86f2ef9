"""A release cannot change the meaning of the question by accident."""

import re

import pytest

from housecall_data.questions.loading import load_question
from housecall_worker.releases.question_changes import (
    list_changes,
    read_stored_question,
    serialize_question,
)
from housecall_worker.store.data_version import DataVersion
from tests.support.omop_factories import (
    COLD_CONCEPT_ID,
    INDEX_TOML,
    OUTCOME_TOML,
    build_question,
)
from tests.support.release_harness import ReleaseHarness, build_temporal_question, update_metadata

QUESTION = build_temporal_question()
SHORTER_QUESTION = build_temporal_question(outcome=OUTCOME_TOML.replace("90", "30"))
UNBOUNDED_QUESTION = build_question(
    'require = [{ table = "measurement", days = [-inf, -1] }]',
    outcome=OUTCOME_TOML.replace("90", "inf"),
)
LABELS_TOML = 'labels = "a.csv"'


@pytest.fixture(scope="module")
def store_question(tmp_path_factory):
    """Return a function that gives a version whose version.json holds a question."""
    harness = ReleaseHarness(tmp_path_factory.mktemp("questions"))
    version = harness.release_source(harness.write_export(), question=QUESTION)

    def build_version(question):
        metadata = version.metadata.model_copy(deep=True)
        metadata.provenance.question = serialize_question(question)
        stored_metadata = metadata.model_validate_json(metadata.model_dump_json())
        return DataVersion(version.directory, stored_metadata)

    return build_version


def build_criteria(*concept_lists):
    items = (f'{{ table = "measurement", concepts = {concepts} }}' for concepts in concept_lists)
    return build_question(f"require = [{', '.join(items)}]")


def build_alternatives(*cohort_ids):
    items = (f"{{ cohort_id = {cohort_id} }}" for cohort_id in cohort_ids)
    return build_question(outcome=f"any_of = [{', '.join(items)}], days = [1, 9]")


def build_atlas_question(file_name, definition):
    return build_question(index=f"cohort = '{file_name}', cohort_definition = '{definition}'")


@pytest.mark.parametrize(
    "name",
    [
        "covid-admission",
        "covid-test",
        "hospital-mortality",
        "mortality",
        "rare-lung-disease",
        "readmission",
        "rheumatoid-arthritis",
    ],
)
def test_stored_question_equals_the_released_question(store_question, name):
    assert read_stored_question(store_question(load_question(name))) == load_question(name)


def test_stored_null_day_equals_the_infinite_day(store_question):
    version = store_question(UNBOUNDED_QUESTION)
    content = re.sub('"-?Infinity"', "null", version.metadata.model_dump_json())
    assert '"days":[null,-1.0]' in content
    version = DataVersion(version.directory, version.metadata.model_validate_json(content))
    assert read_stored_question(version) == UNBOUNDED_QUESTION


@pytest.mark.parametrize(
    ("old_question", "new_question"),
    [
        (QUESTION, QUESTION.model_copy(update={"name": "other", "description": "Reworded."})),
        (QUESTION, build_question("split.evaluation_share = 0.5\naccept = [1]")),
        (QUESTION, build_question('accept_finding = [{ id = "x", reason = "Known." }]')),
        (QUESTION, build_question(index=f"{INDEX_TOML}, from = 2020-01-01, until = 2021-01-01")),
        (QUESTION, build_question(index=f'{INDEX_TOML}, record = "first", concept_set = true')),
        (QUESTION, build_question(outcome=f'{OUTCOME_TOML}, incomplete_follow_up = "non-case"')),
        (QUESTION, build_question(index=f'{INDEX_TOML}, anchor = "start", offset_days = 0')),
        (QUESTION, build_question(index=f'{INDEX_TOML}, overlapping = "separate"')),
        (build_alternatives(1, 2), build_alternatives(2, 1)),
        (UNBOUNDED_QUESTION, UNBOUNDED_QUESTION),
        (build_atlas_question("a.json", '{"A": 1}'), build_atlas_question("b.json", '{"A":1}')),
        (build_criteria([1, 2], [3]), build_criteria([3], [2, 1, 1])),
        (build_question("hide.concepts = [1]"), build_question("hide.concepts = [2, 1]")),
        (build_question(outcome=LABELS_TOML), build_question(outcome='labels = "b.csv"')),
    ],
)
def test_same_meaning_is_no_change(store_question, old_question, new_question):
    assert list_changes(store_question(old_question), new_question) == []


@pytest.mark.parametrize(
    ("old_question", "new_question", "expected_change"),
    [
        (QUESTION, SHORTER_QUESTION, "outcome.days was [1, 90], and is [1, 30]"),
        (
            QUESTION,
            build_question(outcome=OUTCOME_TOML.replace("200", "200, 201")),
            "outcome.concepts also has 201",
        ),
        (
            QUESTION,
            build_question(index=f"{INDEX_TOML}, min_age = 0"),
            "index.min_age was not set, and is 0",
        ),
        (
            QUESTION,
            build_question(outcome=f'{OUTCOME_TOML}, incomplete_follow_up = "exclude"'),
            "outcome.incomplete_follow_up was non-case, and is exclude",
        ),
        (
            build_criteria([1], [2]),
            build_criteria([1]),
            "require no longer has (table = measurement, concepts = [2], days = [-inf, 0])",
        ),
        *(
            (
                QUESTION,
                build_question(index=f"{INDEX_TOML}, {key} = {value}"),
                f"index.{key} {text}",
            )
            for key, value, text in (
                ("record", '"each"', "was first, and is each"),
                ("anchor", '"end"', "was start, and is end"),
                ("offset_days", 2, "was 0, and is 2"),
                ("overlapping", '"merge"', "was separate, and is merge"),
                ("min_observation_days", 365, "was 0, and is 365"),
                ("excluded_concepts", [5], "was not set, and is 5"),
            )
        ),
        (
            QUESTION,
            build_question(outcome=f"{OUTCOME_TOML}, until_index_end = true"),
            "outcome.until_index_end was false, and is true",
        ),
        (
            build_question(),
            build_question('exclude = [{ table = "measurement", min_records = 2 }]'),
            "exclude also has (table = measurement, min_records = 2, days = [-inf, 0])",
        ),
        (
            build_alternatives(1, 2),
            build_alternatives(1),
            "outcome.any_of no longer has (cohort_id = 2)",
        ),
        (QUESTION, build_question("hide.last_days = 7"), "hide.last_days was 0, and is 7"),
        (build_question("hide.concepts = [1]"), QUESTION, "hide.concepts no longer has 1"),
        (
            build_question(outcome=LABELS_TOML),
            build_question(outcome=LABELS_TOML).model_copy(update={"name": "other"}),
            "name was q, and is other",
        ),
    ],
)
def test_different_meaning_is_described(
    store_question, old_question, new_question, expected_change
):
    assert list_changes(store_question(old_question), new_question) == [expected_change]


def test_edited_atlas_definition_is_a_change(store_question):
    version = store_question(build_atlas_question("a.json", '{"A": 1}'))
    [change] = list_changes(version, build_atlas_question("a.json", '{"A": 2}'))
    assert change.startswith("index.cohort was the definition ")


def test_different_question_needs_the_option_even_if_the_tables_are_the_same(harness):
    export = harness.write_export()
    harness.release_source(export, question=QUESTION)
    message = harness.get_release_error(export, question=SHORTER_QUESTION, check_only=True)
    assert "differs from the question of v1" in message
    assert "--new-question" in message
    version = harness.release_source(export, question=SHORTER_QUESTION, new_question=True)
    assert (version.name, read_stored_question(version)) == ("v2", SHORTER_QUESTION)
    assert harness.release_source(export, question=SHORTER_QUESTION) == version
    version.withdrawal_marker_path.touch()
    assert "question of v1" in harness.get_release_error(export, question=SHORTER_QUESTION)


def test_forgotten_hide_option_is_a_change(harness):
    export = harness.write_export()
    harness.release_source(export, question=QUESTION, hidden_concept_ids=[COLD_CONCEPT_ID + 1])
    message = harness.get_release_error(export, question=QUESTION)
    assert f"hide.concepts no longer has {COLD_CONCEPT_ID + 1}" in message


def test_ready_split_without_a_question_needs_the_option_after_a_question(harness):
    harness.release_source(harness.write_export(), question=QUESTION)
    split = harness.write_split(person_count=150)
    assert "v1 was released with a question" in harness.get_release_error(split)
    version = harness.release_source(split, new_question=True)
    assert version.name == "v2"
    assert harness.release_source(split) == version


def test_any_question_may_follow_format_1_or_data_for_dry_runs(harness):
    export = harness.write_export()
    version = harness.release_source(export, question=QUESTION)
    update_metadata(version.directory, format=1, provenance=None)
    harness.release_source(export, question=QUESTION, for_dry_runs=True)
    export = harness.write_export(150)
    assert harness.release_source(export, question=SHORTER_QUESTION).name == "v2"
    assert any("v1 does not record one" in message for message in harness.progress_messages)
    dry_run_version = harness.release_source(export, question=SHORTER_QUESTION, for_dry_runs=True)
    assert dry_run_version.name == "dry-run-2"

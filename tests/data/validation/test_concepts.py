"""The question against the data: columns, concepts, descendants, hidden terms and labels."""

import pytest

from housecall_core.errors import InputError
from housecall_data.questions.loading import load_question
from housecall_data.validation import hiding
from housecall_data.validation.service import validate_export
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    OUTCOME_TOML,
    POSITIVE_CONCEPT_ID,
    TEST_CONCEPT_ID,
    VISIT_TABLE,
    build_question,
    build_record,
    get_date,
    write_export,
)
from tests.support.release_harness import ReleaseHarness
from tests.support.validation_harness import (
    SOUND_END_DAY,
    build_sound_records,
    get_cohort_size,
    get_errors,
    get_warnings,
    validate_records,
)

AS_OF = get_date(SOUND_END_DAY)
HIGH_VALUE_EXCLUSION = 'exclude = [{ table = "measurement", value_at_least = 5 }]'
MEASUREMENT_HEADER = "person_id,measurement_concept_id,measurement_date"


def build_ancestor(ancestor_id, descendant_id):
    row = {"ancestor_concept_id": ancestor_id, "descendant_concept_id": descendant_id}
    return "concept_ancestor", row


@pytest.mark.parametrize("has_complete_part", [False, True])
def test_column_that_any_file_lacks_is_an_error(tmp_path, has_complete_part):
    export = write_export(tmp_path / "export", build_sound_records(), is_minimal=True)
    (export / "measurement_1.csv").write_text(f"{MEASUREMENT_HEADER}\n1,7,2020-01-01\n")
    if has_complete_part:
        (export / "measurement_2.csv").write_text(
            f"{MEASUREMENT_HEADER},value_as_number\n2,7,2020-01-01,6\n"
        )
    question = build_question(HIGH_VALUE_EXCLUSION)
    errors = get_errors(validate_export(export, tmp_path, question=question, as_of=AS_OF))
    [(finding_id, message)] = errors.items()
    assert finding_id == "column-absent:exclude-1:measurement.value_as_number:1"
    assert "[[exclude]] 1 uses value_as_number" in message
    assert "measurement_1.csv" in message


def test_mistyped_concept_and_concept_of_another_table_are_reported_together(tmp_path):
    question = build_question(
        f'exclude = [{{ table = "{DRUG_TABLE}", concepts = [{COLD_CONCEPT_ID}] }}]',
        index=f'table = "{DRUG_TABLE}", concepts = [{DRUG_CONCEPT_ID}, 1000]',
    )
    errors = get_errors(validate_records(tmp_path, build_sound_records(), question))
    mistyped_id, misplaced_id = errors
    assert mistyped_id == "concept-unmatched:index:drug_exposure:1000"
    assert "No other table has the concept" in errors[mistyped_id]
    assert misplaced_id == f"concept-unmatched:exclude-1:drug_exposure:{COLD_CONCEPT_ID}"
    assert "is in condition_occurrence.condition_concept_id" in errors[misplaced_id]


@pytest.mark.parametrize(
    ("table", "record_count", "option_toml", "expected_severities"),
    [
        ("observation", 20, "", ["error"]),
        ("observation", 20, ", concept_set = true", []),
        ("death", 20, "", []),
    ],
)
def test_concept_that_is_partly_in_another_table_is_reported(
    tmp_path, table, record_count, option_toml, expected_severities
):
    misplaced_records = [
        build_record(table, 1 + number, BLEED_CONCEPT_ID, 100) for number in range(record_count)
    ]
    question = build_question(outcome=OUTCOME_TOML + option_toml)
    report = validate_records(tmp_path, [*build_sound_records(), *misplaced_records], question)
    finding_id = f"concept-in-other-table:outcome:{BLEED_CONCEPT_ID}:{table}"
    assert [(finding.severity, finding.id) for finding in report.issues] == [
        (severity, finding_id) for severity in expected_severities
    ]


def test_concept_may_be_excluded_in_two_tables(tmp_path):
    observations = [build_record("observation", 2, COLD_CONCEPT_ID, -day) for day in range(20)]
    question = build_question(
        "".join(
            f'[[exclude]]\ntable = "{table}"\nconcepts = [{COLD_CONCEPT_ID}]\n'
            for table in (CONDITION_TABLE, "observation")
        )
    )
    records = [*build_sound_records(), *observations]
    assert not validate_records(tmp_path, records, question, as_of=AS_OF).issues


def test_value_filter_must_match_a_record(tmp_path):
    measurement = build_record("measurement", 2, 7, 0, value_as_number=4, value_as_concept_id=8)
    filters_toml = (
        "value_at_least = 4",
        "value_at_least = 400",
        "value_concepts = [8, 9]",
        "value_concepts = [8]\nvalue_at_most = 1",
    )
    question = build_question(
        "".join(f'[[exclude]]\ntable = "measurement"\n{toml}\n' for toml in filters_toml)
    )
    report = validate_records(
        tmp_path, [*build_sound_records(), measurement], question, as_of=AS_OF
    )
    assert list(get_errors(report)) == [
        "no-match:exclude-2:measurement",
        "value-unmatched:exclude-3:measurement:9",
        "no-match:exclude-4:measurement",
    ]


def test_concept_set_fails_only_if_a_required_criterion_matches_nothing(tmp_path):
    sections = (
        ("require", [COLD_CONCEPT_ID, 5]),
        ("exclude", [5]),
        ("require", [5, DRUG_CONCEPT_ID]),
    )
    question = build_question(
        "".join(
            f'[[{section}]]\ntable = "{CONDITION_TABLE}"\nconcepts = {ids}\nconcept_set = true\n'
            for section, ids in sections
        )
    )
    errors = get_errors(validate_records(tmp_path, build_sound_records(), question))
    [(finding_id, message)] = errors.items()
    assert finding_id == f"no-match:require-2:{CONDITION_TABLE}"
    assert "is in drug_exposure.drug_concept_id" in message


@pytest.mark.parametrize(
    ("ancestors", "expected_ids"),
    [
        ([], ["hierarchy-absent:index"]),
        ([(DRUG_CONCEPT_ID, DRUG_CONCEPT_ID)], ["hierarchy-absent:index"]),
        ([(5, 6)], [f"descendants-unknown:index:{DRUG_CONCEPT_ID}"]),
        ([(5, DRUG_CONCEPT_ID)], []),
        ([(DRUG_CONCEPT_ID, 6)], []),
    ],
)
def test_descendants_need_the_concept_in_concept_ancestor(tmp_path, ancestors, expected_ids):
    records = [*build_sound_records(), *(build_ancestor(*pair) for pair in ancestors)]
    question = build_question(index=f"{INDEX_TOML}, descendants = true")
    assert list(get_errors(validate_records(tmp_path, records, question))) == expected_ids


def test_concept_is_matched_through_a_descendant(tmp_path):
    records = [*build_sound_records(), build_ancestor(5, BLEED_CONCEPT_ID)]
    question = build_question(
        outcome=f'table = "{CONDITION_TABLE}", concepts = [5], descendants = true, days = [1, 90]'
    )
    assert get_cohort_size(validate_records(tmp_path, records, question)) == (120, 40)


def test_hidden_term_must_occur_in_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(hiding, "_SAMPLE_ROW_COUNT", 2)
    last_record = build_record(
        DRUG_TABLE, 1, 7, 9, drug_source_concept_id=8, drug_source_value="Aspirin"
    )
    question = build_question('hide = { concepts = [8, 9], source_text = ["aspirin", "asprin"] }')
    report = validate_records(tmp_path, [*build_sound_records(), last_record], question)
    assert list(get_errors(report)) == ["hide-unused:concept:9", "hide-unused:text:asprin"]


def test_hide_option_must_match_even_if_the_question_hides_a_concept_set(tmp_path):
    harness = ReleaseHarness(tmp_path)
    question = build_question("hide = { concepts = [8], concept_set = true }")
    with pytest.raises(InputError, match=r"^--hide names the concept 9, [^\0]*concept:9\"$"):
        harness.release_source(harness.write_export(), question=question, hidden_concept_ids=[9])


def test_date_column_of_a_labels_file_is_an_error(tmp_path):
    export = write_export(tmp_path / "export", build_sound_records(), is_minimal=True)
    values = ",2020-03-01,01MAR2020,12.5"
    (export / "review.csv").write_text(
        f"person_id,status,index_date,reviewed,onset,candidate\n1,1,{values}\n2,0,{values}\n"
    )
    question = build_question(outcome='labels = "review.csv"')
    report = validate_export(export, tmp_path, question=question)
    assert list(get_errors(report)) == [
        f"labels-date-unread:{column}" for column in ("index_date", "reviewed", "onset")
    ]
    assert "other-files" not in get_warnings(report)


def test_labels_of_many_unknown_people_are_an_error(tmp_path):
    export = write_export(tmp_path / "export", build_sound_records(), is_minimal=True)
    rows = "".join(f"{person_id},{person_id % 2}\n" for person_id in range(101, 141))
    (export / "review.csv").write_text(f"person_id,status\n{rows}")
    question = build_question(outcome='labels = "review.csv"')
    report = validate_export(export, tmp_path, question=question)
    assert list(get_errors(report)) == ["labels-of-unknown-people:20"]


def test_builtin_question_takes_every_inpatient_visit_concept(tmp_path):
    """Of 1,200 people who test positive, 600 are admitted. Half of those have the concept 8717."""
    records = []
    for person_id in range(1200):
        day = person_id // 6
        visit_concept_id = (9201, 9202, 8717, 9202)[person_id % 4]
        records += [
            build_record(
                "measurement",
                person_id,
                TEST_CONCEPT_ID,
                day,
                value_as_concept_id=POSITIVE_CONCEPT_ID,
            ),
            build_record(VISIT_TABLE, person_id, visit_concept_id, day + 5),
            build_record("measurement", person_id, 7, day + 21),
            build_record(VISIT_TABLE, person_id, 9202, day + 21),
        ]
    report = validate_records(tmp_path, records, load_question("covid-admission"))
    assert get_cohort_size(report) == (1200, 600)

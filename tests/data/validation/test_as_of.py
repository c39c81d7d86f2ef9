"""The as-of date against the end of each table."""

import numpy as np
import pytest

from housecall_cli.sample_data import write_synthetic_export
from housecall_core.omop import DATE_COLUMN_BY_TABLE
from housecall_data.questions.loading import load_question
from housecall_data.validation.service import validate_export
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    COLD_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    VISIT_TABLE,
    accept_findings,
    build_index_records,
    build_question,
    build_record,
    get_date,
)
from tests.support.validation_harness import (
    SOUND_END_DAY,
    build_sound_records,
    get_cohort_size,
    get_errors,
    validate_records,
)

ADMISSION_TOML = f'table = "{VISIT_TABLE}", concepts = [9201], days = [1, 90]'


def remove_days(records, table, first_day, last_day=10_000):
    return [
        (name, row)
        for name, row in records
        if name != table
        or not get_date(first_day) <= row[DATE_COLUMN_BY_TABLE[table]] <= get_date(last_day)
    ]


def format_early_end_id(table, end_day, as_of_day):
    return f"table-ends-early:{table}:{as_of_day - end_day}"


def build_daily_visits(last_day, visits_per_day=3):
    return [
        build_record(VISIT_TABLE, 1 + number, 9202 if day else 9201, day)
        for day in range(last_day + 1)
        for number in range(visits_per_day)
    ]


def build_mortality_records():
    """Return a last visit on each of 1,000 days. Every sixth person dies 20 days later."""
    visits = [build_record(VISIT_TABLE, day, 9202, day) for day in range(1000)]
    return visits + [build_record("death", day, 0, day + 20) for day in range(0, 980, 6)]


@pytest.mark.parametrize("stray_days", [[2000] * 500, [240, 400, 700, 900, 30_000]])
def test_stray_dates_neither_set_the_as_of_date_nor_hide_the_end(tmp_path, stray_days):
    strays = [
        build_record(table, 1, COLD_CONCEPT_ID, day)
        for day in stray_days
        for table in (CONDITION_TABLE, DRUG_TABLE)
    ]
    records = [*build_sound_records(), *strays]
    report = validate_records(tmp_path, records)
    assert (report.as_of, get_cohort_size(report)) == (get_date(SOUND_END_DAY), (120, 40))
    errors = get_errors(validate_records(tmp_path, records, as_of=get_date(2000)))
    assert format_early_end_id(CONDITION_TABLE, SOUND_END_DAY, 2000) in errors


@pytest.mark.parametrize(("gap_days", "error_count"), [(13, 0), (14, 2)])
def test_gap_under_14_days_is_never_an_error(tmp_path, gap_days, error_count):
    as_of = get_date(SOUND_END_DAY + gap_days)
    errors = get_errors(validate_records(tmp_path, build_sound_records(), as_of=as_of))
    assert len(errors) == error_count
    assert all(f"Give --as-of {get_date(SOUND_END_DAY)}" in text for text in errors.values())


def test_inferred_as_of_date_is_the_end_of_an_outcome_table_that_lags_briefly(tmp_path):
    report = validate_records(tmp_path, remove_days(build_sound_records(), CONDITION_TABLE, 201))
    assert (report.as_of, get_cohort_size(report)) == (get_date(200), (110, 36))


@pytest.mark.parametrize(("as_of", "stray_days"), [(None, [995, 5000]), (get_date(999), [995])])
def test_stray_deaths_do_not_hide_a_lagging_death_table(tmp_path, as_of, stray_days):
    question = load_question("mortality")
    strays = [build_record("death", 1, 0, day) for day in stray_days]
    records = [*remove_days(build_mortality_records(), "death", 700), *strays]
    errors = get_errors(validate_records(tmp_path, records, question, as_of=as_of))
    [(finding_id, message)] = errors.items()
    assert finding_id == format_early_end_id("death", 698, 999)
    assert "a copy of" in message
    assert "mortality.toml" in message


@pytest.mark.parametrize("as_of", [None, get_date(999)])
def test_death_table_that_loses_28_of_116_cases_is_an_error(tmp_path, as_of):
    """People die at random dates, 20 days after a last visit. 116 are cases as of day 999."""
    rng = np.random.default_rng(0)
    case_ids = sorted(rng.choice(820, 116, replace=False).tolist())
    later_ids = sorted(rng.choice(range(820, 980), 22, replace=False).tolist())
    visits = [build_record(VISIT_TABLE, day, 9202, day) for day in range(1000)]
    deaths = [build_record("death", day, 0, day + 20) for day in case_ids + later_ids]
    question = load_question("mortality")
    report = validate_records(tmp_path, visits + deaths, question, as_of=as_of)
    assert get_cohort_size(report)[1] == 116
    report = validate_records(tmp_path, visits + deaths[:88], question, as_of=as_of)
    [(finding_id, message)] = get_errors(report).items()
    assert finding_id == format_early_end_id("death", case_ids[87] + 20, 999)
    assert f"Give --as-of {get_date(case_ids[87] + 20)}" in message


@pytest.mark.parametrize("does_index_table_decline", [True, False])
def test_outcome_table_may_decline_only_with_the_index_table(tmp_path, does_index_table_decline):
    def build_declining_records(table, concept_id):
        days = [day for day in range(100) for _ in range(round(40 * 2 ** (-day / 14)))]
        return [build_record(table, day, concept_id, day) for day in [*days, *range(100, 400, 9)]]

    records = build_declining_records(CONDITION_TABLE, BLEED_CONCEPT_ID)
    if does_index_table_decline:
        records += build_declining_records(DRUG_TABLE, DRUG_CONCEPT_ID)
    else:
        records += [build_record(DRUG_TABLE, day, DRUG_CONCEPT_ID, day) for day in range(400)]
    errors = get_errors(validate_records(tmp_path, records, as_of=get_date(399)))
    expected_prefixes = [] if does_index_table_decline else [f"table-ends-early:{CONDITION_TABLE}"]
    assert [finding_id.rpartition(":")[0] for finding_id in errors] == expected_prefixes


def test_accepted_gap_covers_later_releases_until_it_doubles(tmp_path):
    finding_ids = [
        format_early_end_id(table, SOUND_END_DAY, 300) for table in (DRUG_TABLE, CONDITION_TABLE)
    ]
    question = accept_findings(build_question(), finding_ids)
    for as_of_day, error_count in ((390, 0), (391, 2)):
        report = validate_records(
            tmp_path, build_sound_records(), question, as_of=get_date(as_of_day)
        )
        assert report.error_count == error_count


def test_index_table_is_needed_only_up_to_until(tmp_path):
    records = remove_days(build_sound_records(), DRUG_TABLE, 121)
    errors = get_errors(validate_records(tmp_path, records))
    assert list(errors) == [format_early_end_id(DRUG_TABLE, 120, SOUND_END_DAY)]
    question = build_question(index=f"{INDEX_TOML}, until = {get_date(120)}")
    assert get_cohort_size(validate_records(tmp_path, records, question)) == (120, 40)


def test_few_records_require_an_as_of_date_and_it_is_believed(tmp_path):
    records = [*build_index_records(1, 2, 3), build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, 5)]
    assert list(get_errors(validate_records(tmp_path, records))) == ["as-of-required"]
    assert get_cohort_size(validate_records(tmp_path, records, as_of=get_date(999))) == (3, 1)


@pytest.mark.parametrize("scheduled_days", [[400] * 200, range(211, 400, 2), range(215, 400, 9)])
def test_scheduled_visits_neither_set_the_as_of_date_nor_hide_the_end(tmp_path, scheduled_days):
    scheduled_visits = [build_record(VISIT_TABLE, 1, 9202, day) for day in scheduled_days]
    records = [*build_sound_records(), *build_daily_visits(SOUND_END_DAY), *scheduled_visits]
    question = build_question(index=f'table = "{VISIT_TABLE}"', outcome=ADMISSION_TOML)
    assert validate_records(tmp_path, records, question).as_of == get_date(SOUND_END_DAY)
    errors = get_errors(validate_records(tmp_path, records, question, as_of=get_date(390)))
    assert list(errors) == [format_early_end_id(VISIT_TABLE, SOUND_END_DAY, 390)]


def test_visits_at_full_rate_after_all_other_tables_require_an_as_of_date(tmp_path):
    records = [*build_sound_records(), *build_daily_visits(300)]
    question = build_question(index=f'table = "{VISIT_TABLE}"', outcome=ADMISSION_TOML)
    assert list(get_errors(validate_records(tmp_path, records, question))) == ["as-of-required"]
    assert not validate_records(tmp_path, records, question, as_of=get_date(300)).error_count


@pytest.mark.parametrize(("first_day", "last_day"), [(-100, 99), (100, 199)])
def test_outcome_table_that_starts_late_or_lacks_a_period_is_an_error(
    tmp_path, first_day, last_day
):
    records = []
    for person_id in range(400):
        concept_id = COLD_CONCEPT_ID if person_id % 3 else BLEED_CONCEPT_ID
        records.append(build_record(DRUG_TABLE, person_id, DRUG_CONCEPT_ID, person_id))
        records.append(build_record(CONDITION_TABLE, person_id, concept_id, person_id + 1))
    assert not validate_records(tmp_path, records).error_count
    report = validate_records(tmp_path, remove_days(records, CONDITION_TABLE, first_day, last_day))
    assert list(get_errors(report)) == [
        f"empty-period:{CONDITION_TABLE}:{get_date(max(first_day, 0))}:{get_date(last_day)}:1"
    ]


def test_generated_export_whose_first_death_is_late_is_sound(tmp_path):
    export = tmp_path / "export"
    write_synthetic_export(export, question_name="mortality", patient_count=1000, seed=9)
    assert not validate_export(export, tmp_path, question=load_question("mortality")).error_count

"""ATLAS definitions, the `cohort` table and dated labels select the right samples."""

import sys

import pytest

from housecall_core.errors import InputError
from housecall_data import validation
from housecall_data.cohorts.criteria import list_criteria
from housecall_data.questions.loading import load_question
from housecall_data.readers.export_path import ExportPath
from housecall_data.readers.omop_export import OmopExport
from housecall_data.splitting.service import split_export
from housecall_data.validation.atlas_cohorts import check_definition
from housecall_data.validation.external_cohorts import check_atlas_definitions, load_cohort_entries
from housecall_data.workspace import open_workspace
from tests.support.atlas_factories import (
    BLEED_QUERY,
    DRUG_SET,
    build_concept_set,
    build_definition,
    build_group,
    build_window,
    write_atlas_export,
    write_question,
)
from tests.support.export_files import write_files
from tests.support.omop_factories import (
    BLEED_CONCEPT_ID,
    CONDITION_TABLE,
    DRUG_CONCEPT_ID,
    DRUG_TABLE,
    INDEX_TOML,
    VISIT_TABLE,
    accept_findings,
    build_bleeding_records,
    build_index_records,
    build_question,
    build_record,
    get_date,
    read_csv_rows,
    read_labels,
)
from tests.support.release_harness import ReleaseHarness
from tests.support.sample_factories import read_files

PERSON_IDS = range(1, 121)
AS_OF_DATE = get_date(210)
CHILD_CONCEPT_ID = 77
COHORT_HEADER = "cohort_definition_id,subject_id,cohort_start_date,cohort_end_date\n"


def load_entries(directory, source_path, question):
    """Return the person and start date of each entry of the first cohort, and the findings."""
    criterion = next(item for item in list_criteria(question) if item.record_filter.is_cohort)
    with open_workspace(directory) as workspace:
        export = OmopExport(source_path, workspace)
        findings = load_cohort_entries(export, question, criterion)
        rows = workspace.db.execute("SELECT person_id, start_date FROM cohort_entries ORDER BY ALL")
        return rows.fetchall(), {finding.id: finding for finding in findings}


def run_definition(directory, definition, records, **options):
    export = write_atlas_export(directory / "export", records, **options)
    return load_entries(directory, export, write_question(directory, definition))


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Return an export whose cohort 1 is the drug's records, and cohort 2 the bleeds."""
    directory = tmp_path_factory.mktemp("export")
    rows = [f"1,{id_},{get_date(id_)},\n" for id_ in PERSON_IDS]
    rows += [f"2,{id_},{get_date(id_ + 5)},\n" for id_ in PERSON_IDS if id_ % 3 == 0]
    (directory / "cohort.csv").write_text(COHORT_HEADER + "".join(rows))
    return write_atlas_export(directory, build_bleeding_records(PERSON_IDS))


def write_split(export, question, directory):
    split_export(export, question, directory, as_of=AS_OF_DATE)
    return read_files(directory)


@pytest.mark.parametrize(
    ("name", "person_count"), [("celecoxib", 1800), ("diclofenac", 830), ("gi-bleed", 479)]
)
def test_public_definitions_give_the_published_counts(shared_data, tmp_path, name, person_count):
    path = tmp_path / "question.toml"
    path.write_text(
        f'name = "q"\nindex.cohort = "{shared_data}/atlas/{name}.json"\noutcome.labels = "a.csv"'
    )
    entries, findings = load_entries(
        tmp_path, shared_data / "omop/gibleed", load_question(str(path))
    )
    assert len({person_id for person_id, _ in entries}) == person_count
    assert findings == {}


def test_each_kind_of_cohort_gives_the_split_of_the_equivalent_table(export, tmp_path):
    expected_files = write_split(export, build_question(), tmp_path / "table")
    assert not any("cohort" in name for name in expected_files)
    questions = {
        "index": write_question(tmp_path, build_definition()),
        "outcome": write_question(
            tmp_path,
            build_definition(BLEED_QUERY),
            index=INDEX_TOML,
            outcome='cohort = "cohort.json", days = [1, 90]',
        ),
        "ids": accept_findings(
            build_question(index="cohort_id = 1", outcome="cohort_id = 2, days = [1, 90]"),
            ["table-ends-early:cohort 1:90", "table-ends-early:cohort 2:85"],
        ),
    }
    for name, question in questions.items():
        assert write_split(export, question, tmp_path / name) == expected_files


@pytest.mark.parametrize(("section", "is_kept"), [("require", True), ("exclude", False)])
def test_a_definition_requires_or_excludes_people(export, tmp_path, section, is_kept):
    before_day_61 = {"Op": "lt", "Value": str(get_date(61))}
    query = {"DrugExposure": {"CodesetId": DRUG_SET, "OccurrenceStartDate": before_day_61}}
    toml = f'[[{section}]]\ncohort = "cohort.json"'
    question = write_question(tmp_path, build_definition(query), toml, index=INDEX_TOML)
    write_split(export, question, tmp_path / "split")
    paths = tmp_path.glob("split/*/goldstandard.csv")
    assert {id_ for path in paths for id_ in read_labels(path)} == {
        id_ for id_ in PERSON_IDS if (id_ < 61) == is_kept
    }


@pytest.mark.parametrize(
    ("toml", "sections", "key", "expected_severity"),
    [
        ("", {}, "index", "error"),
        ("", {"index": 'cohort = "cohort.json", offset_days = 3'}, "index", None),
        ('require = [{ cohort = "cohort.json" }]', {"index": INDEX_TOML}, "require-1", "error"),
        ('exclude = [{ cohort = "cohort.json" }]', {"index": INDEX_TOML}, "exclude-1", "error"),
        (
            'exclude = [{ cohort = "cohort.json", days = [-9, -3] }]',
            {"index": INDEX_TOML},
            "exclude-1",
            None,
        ),
        (
            "",
            {"index": INDEX_TOML, "outcome": 'cohort = "cohort.json", days = [1, 9]'},
            "outcome",
            "warning",
        ),
    ],
)
def test_a_cohort_that_looks_ahead_is_reported(tmp_path, toml, sections, key, expected_severity):
    question = write_question(tmp_path, build_definition(post_days=3), toml, **sections)
    [criterion] = (item for item in list_criteria(question) if item.record_filter.is_cohort)
    assert [(finding.id, finding.severity) for finding in check_definition(criterion)] == (
        [(f"cohort-looks-ahead:{key}", expected_severity)] if expected_severity else []
    )


def test_a_cohort_that_looks_ahead_is_split_only_if_the_question_accepts_that(export, tmp_path):
    question = write_question(tmp_path, build_definition(post_days=3))
    with pytest.raises(InputError, match="ObservationWindow requires 3 later days"):
        write_split(export, question, tmp_path / "split")
    question = accept_findings(question, ["cohort-looks-ahead:index"])
    check_atlas_definitions(question)
    assert "training/person.csv" in write_split(export, question, tmp_path / "split")


def test_text_stays_text(tmp_path):
    expected_ids_by_operator = {
        "startsWith": [1],
        "endsWith": [2],
        "contains": [1, 2],
        "!startsWith": [2, 3],
        "!endsWith": [1, 3],
        "!contains": [3],
    }
    text = "it's'); -- @indexId #x {1}?{é} \\ GETDATE()"
    records = [
        build_record(DRUG_TABLE, person_id, DRUG_CONCEPT_ID, 0, stop_reason=reason)
        for person_id, reason in enumerate([f"{text} a", f"a {text}", "a"], start=1)
    ]
    # The date of an entry identifies the operator that selected the entry.
    queries, expected_entries = [], []
    for day, (operator, person_ids) in enumerate(expected_ids_by_operator.items()):
        filters = {
            "StopReason": {"Op": operator, "Text": text},
            "DateAdjustment": {"StartOffset": day},
        }
        queries.append({"DrugExposure": filters})
        expected_entries += [(person_id, get_date(day)) for person_id in person_ids]
    rule = {"name": text, "description": text, "expression": {"Type": "ALL"}}
    definition = build_definition(Title=text, InclusionRules=[rule])
    definition["PrimaryCriteria"]["CriteriaList"] = queries
    entries, _ = run_definition(tmp_path, definition, records)
    assert entries == sorted(expected_entries)


def test_an_end_window_applies_to_end_dates_by_default(tmp_path):
    records = build_index_records(1, 2) + [
        build_record(CONDITION_TABLE, id_, BLEED_CONCEPT_ID, -9, condition_end_date=get_date(day))
        for id_, day in ((1, -1), (2, -8))
    ]
    group = build_group(None, 0, EndWindow=build_window(-3, 0))
    entries, _ = run_definition(tmp_path, build_definition(AdditionalCriteria=group), records)
    assert entries == [(1, get_date(0))]


@pytest.mark.parametrize(
    ("table", "query_name", "record_id"),
    [
        (DRUG_TABLE, "DrugExposure", None),
        (DRUG_TABLE, "DrugExposure", 7),
        (VISIT_TABLE, "VisitOccurrence", None),
    ],
)
def test_nested_criteria_apply_to_records_without_unique_ids(
    tmp_path, table, query_name, record_id
):
    columns = {f"{table}_id": record_id} if record_id else {}
    records = [build_record(table, 1, DRUG_CONCEPT_ID, day, **columns) for day in (0, 50)]
    records.append(build_record(CONDITION_TABLE, 1, BLEED_CONCEPT_ID, 45))
    query = {query_name: {"CorrelatedCriteria": build_group(-10, 0)}}
    entries, _ = run_definition(tmp_path, build_definition(query), records)
    assert entries == [(1, get_date(50))]


def test_a_date_adjustment_derives_a_missing_end_date_from_days_supply(tmp_path):
    records = [build_record(DRUG_TABLE, 1, DRUG_CONCEPT_ID, 0, days_supply=30)]
    query = {"DrugExposure": {"DateAdjustment": {"StartWith": "END_DATE"}}}
    entries, _ = run_definition(tmp_path, build_definition(query), records)
    assert entries == [(1, get_date(30))]


def test_an_unknown_source_concept_is_reported(tmp_path):
    records = [build_record(DRUG_TABLE, 1, 5, 0, drug_source_concept_id=DRUG_CONCEPT_ID)]
    definition = build_definition({"DrugExposure": {"DrugSourceConcept": DRUG_SET}})
    _, findings = run_definition(tmp_path, definition, records, concept_ids=[5])
    assert findings["concept-unknown:index:drug_exposure:1"].severity == "error"


def test_an_outside_vocabulary_gives_descendants_and_mapped_concepts(tmp_path):
    source_concept_id = 88
    records = [
        build_record(DRUG_TABLE, person_id, concept_id, 0)
        for person_id, concept_id in enumerate([CHILD_CONCEPT_ID, source_concept_id, 99], start=1)
    ]
    export = write_atlas_export(tmp_path / "export", records)
    concept_set = build_concept_set(0, DRUG_CONCEPT_ID, includeDescendants=True, includeMapped=True)
    question = write_question(tmp_path, build_definition(ConceptSets=[concept_set]))
    with pytest.raises(InputError, match=r"no concept_ancestor or concept_relationship.*--vocab"):
        load_entries(tmp_path, export, question)
    vocabulary = write_files(
        tmp_path / "athena",
        {
            "CONCEPT.csv": f'concept_id\tconcept_name\n{DRUG_CONCEPT_ID}\t5" tube\n77\tb\n88\tc\n',
            "CONCEPT_ANCESTOR.csv": "ancestor_concept_id\tdescendant_concept_id\n"
            f"{DRUG_CONCEPT_ID}\t{CHILD_CONCEPT_ID}\n",
            "CONCEPT_RELATIONSHIP.csv": "concept_id_1\tconcept_id_2\trelationship_id\n"
            f"{source_concept_id}\t{CHILD_CONCEPT_ID}\tMaps to\n99\t{CHILD_CONCEPT_ID}\tIs a\n",
        },
    )
    entries, findings = load_entries(
        tmp_path, ExportPath(export, vocabulary_path=vocabulary), question
    )
    assert ([person_id for person_id, _ in entries], findings) == ([1, 2], {})


@pytest.mark.parametrize(
    ("definition", "concept_ids", "expected_id", "expected_severity"),
    [
        (build_definition(), [1], "concept-unknown:index:drug_exposure:1", "error"),
        (
            build_definition({"DrugExposure": {"Refills": {"Op": "gt", "Value": 0}}}),
            [DRUG_CONCEPT_ID],
            "column-absent:index:drug_exposure.refills:1",
            "error",
        ),
        (
            build_definition({"ConditionOccurrence": {"CodesetId": DRUG_SET}}),
            [DRUG_CONCEPT_ID],
            "concept-set-unmatched:index:0",
            "error",
        ),
        (
            build_definition(BLEED_QUERY),
            [BLEED_CONCEPT_ID],
            "concept-set-unmatched:index:1",
            "warning",
        ),
    ],
)
def test_what_a_definition_needs_is_checked(
    tmp_path, definition, concept_ids, expected_id, expected_severity
):
    records = [*build_index_records(1), build_record(CONDITION_TABLE, 1, 5, 0)]
    _, findings = run_definition(tmp_path, definition, records, concept_ids=concept_ids)
    assert findings.pop(expected_id).severity == expected_severity
    assert all(finding.severity == "warning" for finding in findings.values())


def test_a_missing_extra_is_named(export, tmp_path, monkeypatch):
    monkeypatch.delattr(validation, "atlas_cohorts", raising=False)
    monkeypatch.setitem(sys.modules, "housecall_data.validation.atlas_cohorts", None)
    with pytest.raises(InputError, match=r'pip install ".\[atlas\]"'):
        load_entries(tmp_path, export, write_question(tmp_path, build_definition()))


def test_a_changed_definition_stops_a_release(export, tmp_path):
    harness = ReleaseHarness(tmp_path)
    question = write_question(tmp_path, build_definition(), "split.evaluation_share = 0.5")
    version = harness.release_source(export, question=question, as_of=AS_OF_DATE)
    assert "PrimaryCriteria" in version.metadata.provenance.question["index"]["cohort_definition"]
    assert "cohort.csv" in version.metadata.provenance.source_files
    assert not any("cohort" in name for name in version.metadata.files)
    changed_question = write_question(tmp_path, build_definition(limit="First"))
    with pytest.raises(InputError, match=r"index.cohort was the definition \w+, and is the def"):
        harness.release_source(export, question=changed_question, as_of=AS_OF_DATE)


@pytest.mark.parametrize(
    ("file_names", "cohort_id", "expected_ids"),
    [
        (["COHORT_1.csv", "COHORT_2.csv", "cohort_definition.csv"], 1, []),
        (["cohort.csv"], 4, ["cohort-id-unknown:index:4"]),
        (["cohort_1.csv", "cohort_3.csv"], 1, ["part-missing:cohort_3.csv:2:1"]),
        (["cohort.csv", "cohort (2).csv"], 1, ["unread-file:cohort (2).csv"]),
    ],
)
def test_the_files_of_the_cohort_table_are_checked(tmp_path, file_names, cohort_id, expected_ids):
    files = dict.fromkeys(file_names, f"{COHORT_HEADER}1,5,2020-01-02,\n")
    question = build_question(index=f"cohort_id = {cohort_id}")
    entries, findings = load_entries(tmp_path, write_files(tmp_path / "export", files), question)
    assert list(findings) == expected_ids
    assert len(entries) == (cohort_id == 1)


def write_labels_question(directory, rows):
    (directory / "labels.csv").write_text("person_id,index_date,status\n" + "".join(rows))
    (directory / "question.toml").write_text('name = "q"\noutcome.labels = "labels.csv"')
    return load_question(str(directory / "question.toml"))


def test_a_labels_file_gives_each_sample_its_date_and_label(export, tmp_path):
    expected_samples = {
        (id_, str(get_date(id_ + offset_days)), int((id_ + offset_days) % 4 == 0))
        for id_ in PERSON_IDS
        for offset_days in (-3, 2)
    }
    rows = [f"{id_},{day},{status}\n" for id_, day, status in expected_samples]
    write_split(export, write_labels_question(tmp_path, rows), tmp_path / "split")
    labels = {}
    for path in tmp_path.glob("split/*/goldstandard.csv"):
        labels |= read_labels(path)
    assert expected_samples == {
        (int(row["source_person_id"]), row["index_date"], labels[int(row["person_id"])])
        for row in read_csv_rows(tmp_path / "split/samples.csv")
    }


@pytest.mark.parametrize(
    ("last_row", "expected_message"),
    [
        ("1,2020-01-01,0\n", "row 4: an earlier row already has person_id 1 and index_date 2020-"),
        ("3,,0\n", "row 4, column index_date"),
        ("3,03/04/2020,0\n", "row 4, column index_date"),
    ],
)
def test_an_invalid_dated_label_is_rejected(export, tmp_path, last_row, expected_message):
    question = write_labels_question(tmp_path, ["1,2020-01-01,1\n", "2,2020-01-01,0\n", last_row])
    with pytest.raises(InputError, match=expected_message):
        write_split(export, question, tmp_path / "split")


def test_the_filters_of_a_visit_apply(tmp_path):
    records = [
        build_record(
            VISIT_TABLE, id_, concept_id, 0, visit_occurrence_id=id_, visit_end_date=get_date(day)
        )
        for id_, concept_id, day in ((1, DRUG_CONCEPT_ID, 5), (2, DRUG_CONCEPT_ID, 1), (3, 9, 5))
    ]
    filters = {
        "CodesetId": DRUG_SET,
        "First": True,
        "Age": {"Op": "bt", "Value": 18, "Extent": 65},
        "VisitLength": {"Op": "gt", "Value": 3},
    }
    entries, _ = run_definition(tmp_path, build_definition({"VisitOccurrence": filters}), records)
    assert entries == [(1, get_date(0))]

"""`housecall rule`, on valid and malicious rule files in /model."""

import json
import os

import polars as pl
import pytest

from housecall_core.errors import InputError
from housecall_data.splitting.service import split_export
from housecall_models.case_definition.rules import Rule
from housecall_worker.egress.case_definition import StoredModel, build_exportable_rule
from housecall_worker.releases.finalize import copy_split_to_version
from housecall_worker.store.site_store import SiteStore
from tests.support.cohort_factories import CohortBuilder, build_planted_cohort
from tests.support.omop_factories import CONDITION_TABLE, build_record, get_date, write_export
from tests.support.sample_factories import AS_OF_DATE, build_sample_question, build_sample_records
from tests.support.stack import CliUser, Stack, wait_until

LOCAL_CONCEPT_ID = 2_000_000_001
RARE_WORD = "quimby"


def build_criterion(term, source="diagnoses"):
    return {"place": source, "term": term, "seen": "once"}


def build_rule(*criteria, **overrides):
    fields = {"criteria": list(criteria) or [build_criterion("gout")], "joined_by": "or"}
    return fields | {"text": "source", "true_positives": 47, "false_positives": 10} | overrides


def format_rule(rule_fields, concept_names):
    return Rule.from_json(rule_fields).format_description(concept_names)


@pytest.fixture(scope="module")
def split_directory(tmp_path_factory):
    """Return a split whose training partition has 200 people, of whom 58 are cases."""
    directory = tmp_path_factory.mktemp("split")
    cohort = CohortBuilder([True] * 58 + [False] * 142)
    for person_id in range(11):
        cohort.add_diagnosis(person_id, "Gout, acute", concept=7)
        cohort.add_record(person_id, "drug_exposure", LOCAL_CONCEPT_ID)
    for person_id in [*range(10)] * 3:
        cohort.add_diagnosis(person_id, f"{RARE_WORD} gout", concept=8)
    data_dictionary = (
        f"concept_id,concept_name\n7,Podagra\n8,Rare\n{LOCAL_CONCEPT_ID},Dr Local's mix\n"
    )
    (directory / "evaluation").mkdir()
    for partition_directory in (cohort.write(directory / "training"), directory / "evaluation"):
        (partition_directory / "data_dictionary.csv").write_text(data_dictionary)
    (directory / "evaluation" / "person.csv").write_text("person_id\n900\n901\n")
    (directory / "evaluation" / "goldstandard.csv").write_text("person_id,status\n900,0\n901,1\n")
    return directory


class RuleHarness:
    def __init__(self, home, split_directory):
        self.operator = CliUser(home)
        self.store = SiteStore(home / "site")
        self.split_directory = split_directory
        self.rule_path = self.add_scored_run("v1")

    def add_scored_run(self, version_name):
        """Add a data version with a scored run of submission 3, and return its rule's path."""
        directory = self.store.get_versions_directory("c") / version_name
        copy_split_to_version(
            self.split_directory,
            directory,
            synthetic=False,
            for_dry_runs=False,
            log_progress=lambda _: None,
        )
        results_directory = (
            self.store.root / "results" / "c" / version_name / "submission-3-run-attempt-1"
        )
        (results_directory / "trained" / "model").mkdir(parents=True)
        (results_directory / "predictions.npy").touch()
        return results_directory / "trained" / "model" / "rule.json"

    def review_rule(self, rule_fields=None):
        if rule_fields:
            self.rule_path.write_text(json.dumps(rule_fields))
        model = StoredModel.from_submission(self.store, 3, version_name=None)
        return build_exportable_rule(self.store, model, format_rule=format_rule)


@pytest.fixture
def harness(tmp_path, split_directory):
    return RuleHarness(tmp_path, split_directory)


def test_counts_are_rounded_and_those_under_11_are_suppressed(harness):
    assert list(harness.review_rule(build_rule())["training"].values()) == [40, None, 20, 140]


def test_rule_counts_patients_if_a_patient_has_several_samples(tmp_path):
    # Patients 2, 5, 8, ... have three training samples each. The concept 910 is in the samples of
    # 10 of those patients, and the concept 911 is in the samples of 11.
    records = build_sample_records() + [
        build_record(CONDITION_TABLE, 2 + 3 * number, 900 + patient_count, 0)
        for patient_count in (10, 11)
        for number in range(patient_count)
    ]
    export = write_export(tmp_path / "export", records, is_minimal=True)
    question = build_sample_question(f"split.evaluate_from = {get_date(100)}")
    split_export(export, question, tmp_path / "split", as_of=AS_OF_DATE)
    samples = pl.read_csv(tmp_path / "split" / "training" / "goldstandard.csv")
    harness = RuleHarness(tmp_path, tmp_path / "split")

    def review_concept(concept_id, false_positives):
        criterion = build_criterion(str(concept_id), CONDITION_TABLE)
        rule = build_rule(criterion, true_positives=0, false_positives=false_positives)
        return harness.review_rule(rule)["training"]

    with pytest.raises(InputError, match="fewer than 11 people"):
        review_concept(910, 31)
    counts = review_concept(911, 31)
    non_case_count = len(samples.filter(status=0))
    assert counts["false_positives"] == 40
    assert counts["true_negatives"] == 20 * round((non_case_count - 31) / 20)
    assert review_concept(911, 20)["false_positives"] is None


def test_concept_names_come_from_the_site_and_local_names_are_omitted(harness):
    code_criteria = (
        build_criterion("7", "condition_occurrence"),
        build_criterion(str(LOCAL_CONCEPT_ID), "drug_exposure"),
    )
    assert harness.review_rule(build_rule(*code_criteria))["in_words"] == (
        "A person is a case if concept 7 (Podagra) is in condition_occurrence at least once, "
        f"or concept {LOCAL_CONCEPT_ID} is in drug_exposure at least once."
    )


@pytest.mark.parametrize(("term", "text_source"), [("gout acute", "source"), ("podagra", "names")])
def test_words_that_11_people_have_can_be_exported(harness, term, text_source):
    assert (
        f'"{term}"'
        in harness.review_rule(build_rule(build_criterion(term), text=text_source))["in_words"]
    )


@pytest.mark.parametrize(
    ("rule_fields", "expected_message"),
    [
        (
            build_rule(build_criterion("gout"), build_criterion(RARE_WORD)),
            "fewer than 11.*criterion 2",
        ),
        (build_rule(build_criterion("acute gout")), "fewer than 11"),
        (build_rule(build_criterion("gou")), "fewer than 11"),
        (build_rule(build_criterion("GoUt")), "fewer than 11"),
        (build_rule(build_criterion("gout"), text="names"), "fewer than 11"),
        (build_rule(build_criterion("8", "condition_occurrence")), "fewer than 11"),
        (build_rule(build_criterion("7", "measurement")), "fewer than 11"),
        (build_rule(build_criterion(f"gout\x1b{RARE_WORD}")), "not a rule. criteria"),
        (build_rule(build_criterion("gout", RARE_WORD)), "not a rule. criteria"),
        (build_rule(*[build_criterion("gout")] * 3), "not a rule. criteria"),
        (build_rule(**{RARE_WORD: 1}), "not a rule. Extra"),
        (build_rule(true_positives=47.123), "not a rule. true_positives"),
        (build_rule(true_positives=59), "more people"),
        (build_rule(false_positives=143), "more people"),
    ],
)
def test_rare_terms_and_invalid_rules_are_rejected_without_quoting_them(
    harness, rule_fields, expected_message
):
    with pytest.raises(InputError, match=expected_message) as error_info:
        harness.review_rule(rule_fields)
    assert RARE_WORD not in str(error_info.value).replace(str(harness.rule_path), "")


@pytest.mark.parametrize(
    ("create_file", "expected_message"),
    [
        (lambda path, valid_path: path.symlink_to(valid_path), "regular file"),
        (lambda path, valid_path: path.hardlink_to(valid_path), "regular file"),
        (lambda path, valid_path: os.mkfifo(path), "regular file"),
        (lambda path, valid_path: path.mkdir(), "regular file"),
        (
            lambda path, valid_path: path.write_text(valid_path.read_text() + " " * 4096),
            "at most 4,096",
        ),
        (lambda path, valid_path: path.write_bytes(b"\x80\x04N."), "Invalid JSON"),
        (lambda path, valid_path: None, "wrote no rule.json"),
    ],
    ids=["link", "hard link", "pipe", "directory", "large", "pickle", "absent"],
)
def test_only_a_small_regular_json_file_is_read(harness, tmp_path, create_file, expected_message):
    (tmp_path / "valid.json").write_text(json.dumps(build_rule()))
    create_file(harness.rule_path, tmp_path / "valid.json")
    with pytest.raises(InputError, match=expected_message):
        harness.review_rule()


def test_the_newest_version_is_reviewed_unless_one_is_named(harness):
    harness.add_scored_run("v2")
    for requested_name, expected_name in ((None, "v2"), ("v1", "v1")):
        assert (
            StoredModel.from_submission(harness.store, 3, version_name=requested_name).version.name
            == expected_name
        )
    with pytest.raises(InputError, match="No scored hidden run of submission 30"):
        StoredModel.from_submission(harness.store, 30, version_name=None)


def test_no_rule_is_exported_from_a_withdrawn_version(harness):
    harness.add_scored_run("v2")
    harness.store.list_versions("c")[-1].withdrawal_marker_path.touch()
    assert StoredModel.from_submission(harness.store, 3, version_name=None).version.name == "v1"
    with pytest.raises(InputError, match="Withdrawn versions do not count"):
        StoredModel.from_submission(harness.store, 3, version_name="v2")


def test_modified_version_is_rejected_before_words_are_counted(harness):
    conditions_path = (
        harness.store.list_versions("c")[0].directory / "training" / "condition_occurrence.csv"
    )
    conditions_path.chmod(0o644)
    conditions_path.write_text(conditions_path.read_text().replace("acute", RARE_WORD))
    with pytest.raises(InputError, match=r"condition_occurrence\.csv"):
        harness.review_rule(build_rule(build_criterion(RARE_WORD)))


@pytest.mark.parametrize("confirmation_input", ["n\n", "\n", ""])
def test_nothing_is_written_without_approval(harness, tmp_path, confirmation_input):
    harness.rule_path.write_text(json.dumps(build_rule()))
    result = harness.operator(
        "rule", 3, "--out", tmp_path / "out.json", input=confirmation_input, expected_exit_code=1
    )
    assert "gout" in result.stderr
    assert not (tmp_path / "out.json").exists()


def test_rule_exported_from_a_real_run_is_exactly_what_the_operator_reviewed(tmp_path, small_split):
    output_path, hidden_split = tmp_path / "out.json", tmp_path / "hidden"
    for seed, partition in enumerate(("training", "evaluation"), start=1):
        build_planted_cohort(lambda zebra, *_: zebra, seed=seed).write(
            hidden_split / partition, first_id=seed * 10**6
        )
    with Stack(tmp_path).start_services() as stack:
        stack.create_challenge(dry_run_split=small_split, hidden_split=None)
        stack.operator("data", "release", hidden_split, "--synthetic")
        stack.start_worker(runner="process")
        stack.organizer("submit", "--bundled", "case-definition")
        wait_until(
            lambda: list(stack.store_directory.rglob("predictions.npy")), timeout_seconds=180
        )
        result = stack.operator("rule", 1, "--out", output_path, "--json", input="y\n")
        assert (
            "already a file"
            in stack.operator("rule", 1, "--out", output_path, expected_exit_code=1).stderr
        )
    assert output_path.read_text() in result.stderr
    exported_rule = json.loads(output_path.read_text())
    assert json.loads(result.stdout)["rule"] == exported_rule
    assert exported_rule["criteria"] == [build_criterion("zebra") | {"seen": "twice"}]

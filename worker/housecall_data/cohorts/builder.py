"""Select a question's cohort, and assign each sample its index date, label and partition."""

import json
import math
from collections.abc import Callable, Iterable
from datetime import date
from typing import Self

from housecall_core.gold_standard import GoldStandard
from housecall_data.cohorts.attrition import AttritionStep
from housecall_data.cohorts.criteria import (
    list_criteria,
    list_outcome_criteria,
    list_prior_outcome_criteria,
)
from housecall_data.cohorts.index_dates import build_index_dates_query
from housecall_data.cohorts.observation import (
    PERIOD_TABLE,
    CoverageCounts,
    build_coverage_sql,
    measure_follow_up,
    measure_washout,
)
from housecall_data.cohorts.outcome_window import (
    build_in_outcome_window_sql,
    build_is_window_open_sql,
    build_window_end_sql,
)
from housecall_data.cohorts.predicates import build_between_sql, build_window_sql
from housecall_data.questions.schema import CohortCriterion, Question
from housecall_data.readers.omop_export import OmopExport
from housecall_data.workspace import quote_sql_literal

# A subquery for the person ids that `build_id_parameters` binds.
ID_LIST_SQL = "(SELECT unnest(from_json($ids, '[\"BIGINT\"]')))"
# The names of rules are keys of `left_out` in the JSON output, so their wording is fixed.
NO_BIRTH_YEAR_RULE = "no year of birth"


def build_id_parameters(person_ids: Iterable[int]) -> dict[str, object]:
    """Return the parameters of ID_LIST_SQL. DuckDB binds a JSON string much faster than a list."""
    return {"ids": json.dumps([int(person_id) for person_id in person_ids])}


class CohortBuilder:
    """Builds the workspace table `cohort`, which has one row for each sample.

    The columns are `person_id`, `index_date`, `index_end_date`, `status`, `evaluation` and
    `sample_number`. `index_end_date` can follow the index date, so it must not reach a model.

    `sample_number` orders a person's samples from 1. The numbers, the limit `max_per_person` and
    the partition are assigned before any rule that reads a record after the index date. They
    therefore reveal nothing about a label, and a person's numbers can have gaps.

    The workspace must already have the tables `person` and `birth_dates`, and the `records_table`
    of each of `criteria`. The table `candidates` keeps every sample that `[index]` gives, including
    those that a rule excludes.

    With `for_prediction`, only the rules that can be decided on the index date apply. Every sample
    is then an evaluation sample with a false `status`, and `max_per_person` does not apply.
    """

    def __init__(
        self, export: OmopExport, question: Question, *, for_prediction: bool = False
    ) -> None:
        self._export = export
        self._question = question
        self._for_prediction = for_prediction
        self._db = export.workspace.db
        # The criteria whose records the cohort depends on.
        self.criteria = [
            criterion
            for criterion in list_criteria(question)
            if not for_prediction or criterion.section != "outcome"
        ]
        if for_prediction:
            self.criteria += [
                criterion
                for criterion in list_prior_outcome_criteria(question)
                if criterion.table is None or criterion.table in export.table_sources
            ]
        # Every rule that was applied, in order.
        self.attrition: list[AttritionStep] = []
        # The number of samples removed, for each rule that removed any.
        self.exclusion_counts: dict[str, int] = {}
        # None if the export has no observation periods, or the outcome window ends on or before the
        # index date. Also None with a labels file, or without an as-of date.
        self.follow_up_counts: CoverageCounts | None = None
        # None if the question has no `min_observation_days`, or the export has no periods.
        self.washout_counts: CoverageCounts | None = None
        self._has_late_sample_rule = False

    def build_table(self, as_of: date | None, labels: GoldStandard | None) -> None:
        """Create `cohort`. `labels` are the contents of a labels file that has no index dates.

        The labels of a file with index dates must be in the workspace table `dated_labels`.
        """
        question = self._question
        index_dates_query = build_index_dates_query(
            question.index,
            matches_table="index_records",
            as_of=as_of,
            has_end_dates=question.uses_index_end_dates,
        )
        self._db.execute(
            f"""CREATE OR REPLACE TEMP TABLE candidates AS {index_dates_query};
            CREATE OR REPLACE TEMP TABLE cohort AS SELECT *, false AS status FROM candidates"""
        )
        # Labels come first, so that the attrition table can count the cases after each rule.
        if not self._for_prediction:
            self._assign_labels(as_of, labels)
        self._record_attrition("with a record that matches [index]")
        self._apply_index_rules(as_of)
        self._apply_age_limits()
        self._apply_washout()
        self._apply_criteria()
        self._number_samples()
        if self._for_prediction:
            self._exclude_prior_outcomes()
            return
        if question.has_several_samples:
            limit = question.index.max_per_person
            self.exclude_patients(
                f"beyond the first {limit} samples of a person", f"sample_number > {limit}"
            )
        if question.outcome.labels is None:
            self._apply_outcome_rules(as_of)
        elif labels is not None:
            self.exclude_patients("no label", f"person_id NOT IN {ID_LIST_SQL}", labels.person_ids)
        self._exclude_late_training_samples()

    def adjust_partitions(self, assign_partitions: Callable[[Self], None]) -> None:
        """Call `assign_partitions`, which may move people to the other partition or exclude them.

        The training samples from `evaluate_from` on are restored before the call, and are excluded
        again after it, because a person who moves to the evaluation partition keeps them.
        """
        if self._has_late_sample_rule:
            self.exclusion_counts.pop(self.attrition.pop().rule, None)
            self._db.execute("INSERT INTO cohort FROM late_training_samples")
        assign_partitions(self)
        self._exclude_late_training_samples()

    def exclude_patients(
        self, reason: str, condition: str, person_ids: Iterable[int] | None = None
    ) -> None:
        """Delete the samples that match the SQL `condition`, and record the rule as `reason`.

        `person_ids` is required if `condition` contains ID_LIST_SQL.
        """
        parameters = None if person_ids is None else build_id_parameters(person_ids)
        [(sample_count,)] = self._db.execute(
            f"DELETE FROM cohort WHERE {condition}", parameters
        ).fetchall()
        if sample_count:
            self.exclusion_counts[reason] = sample_count
        self._record_attrition(reason)

    def describe_empty_cohort(self) -> str | None:
        """Return a message that says why the cohort has no people, or None if it has some."""
        if self.attrition[-1].people:
            return None
        if not self.exclusion_counts:
            return (
                f"No person in {self._export.source_path} has a record in "
                f"{self._question.index.source_name} that matches the question's [index], up to "
                "the as-of date. Check the dates in [index], and --as-of."
            )
        reasons = "; ".join(f"{rule}: {count:,}" for rule, count in self.exclusion_counts.items())
        return f"Every person was excluded from the cohort ({reasons})."

    def _record_attrition(self, rule: str) -> None:
        [(person_count, sample_count, case_count, case_person_count)] = self._db.execute(
            """SELECT count(DISTINCT person_id), count(*), count(*) FILTER (status),
                count(DISTINCT person_id) FILTER (status) FROM cohort"""
        ).fetchall()
        self.attrition.append(
            AttritionStep(
                rule=rule,
                people=person_count,
                samples=sample_count,
                cases=case_count,
                people_with_case=case_person_count,
            )
        )

    def _assign_labels(self, as_of: date | None, labels: GoldStandard | None) -> None:
        parameters = None
        if labels is not None:
            is_case_sql = f"person_id IN {ID_LIST_SQL}"
            parameters = build_id_parameters(labels.person_ids[labels.labels])
        elif self._question.index.is_from_labels:
            is_case_sql = """EXISTS (FROM dated_labels label WHERE label.status
                AND label.person_id = cohort.person_id AND label.index_date = cohort.index_date)"""
        else:
            in_window_sql = f"""{build_in_outcome_window_sql(self._question.outcome)}
                AND {build_between_sql("record_date", None, as_of)}"""
            is_case_sql = " OR ".join(
                criterion.build_is_met_sql(in_window_sql)
                for criterion in list_outcome_criteria(self._question)
            )
        self._db.execute(f"UPDATE cohort SET status = {is_case_sql}", parameters)

    def _apply_index_rules(self, as_of: date | None) -> None:
        index, outcome = self._question.index, self._question.outcome
        self.exclude_patients("index record before birth", "index_date ISNULL")
        self.exclude_patients(
            "not in the person table", "person_id NOT IN (SELECT person_id FROM person)"
        )
        if index.anchor == "end":
            self.exclude_patients("index record has no valid end date", "index_end_date ISNULL")
        if as_of and index.offset_days:
            self.exclude_patients("index date after the as-of date", f"index_date > '{as_of}'")
        if outcome.until_index_end:
            # Only an end that is known on the index date excludes a sample. A sample whose record
            # ends later, but before the window starts, is a non-case.
            min_remaining_days = 1 if outcome.days[0] > 0 else 0
            self.exclude_patients(
                "index record ended before the outcome window",
                f"index_end_date < index_date + {min_remaining_days}",
            )

    def _apply_age_limits(self) -> None:
        index = self._question.index
        if not index.has_age_limit:
            return
        age_sql = build_between_sql(
            "year(index_date) - year_of_birth", index.min_age, index.max_age
        )
        for rule, is_eligible_sql in (
            (NO_BIRTH_YEAR_RULE, "year_of_birth > 0"),
            ("outside the ages", age_sql),
        ):
            self.exclude_patients(
                rule,
                f"""NOT EXISTS (FROM person
                WHERE person.person_id = cohort.person_id AND {is_eligible_sql})""",
            )

    def _apply_washout(self) -> None:
        index = self._question.index
        if index.min_observation_days and PERIOD_TABLE in self._export.table_sources:
            self.washout_counts = measure_washout(self._export, index)
            self.exclude_patients(
                f"observed for fewer than {index.min_observation_days} days",
                f"NOT {build_coverage_sql('is_complete')}",
            )

    def _apply_criteria(self) -> None:
        for criterion in self.criteria:
            if isinstance(criterion.record_filter, CohortCriterion):
                is_met_sql = criterion.build_is_met_sql(
                    build_window_sql("record_date - index_date", criterion.record_filter.days)
                )
                self.exclude_patients(
                    f"by {criterion.section} {criterion.number}",
                    f"NOT {is_met_sql}" if criterion.section == "require" else is_met_sql,
                )

    def _number_samples(self) -> None:
        """Add the columns `evaluation` and `sample_number`."""
        split = self._question.split
        if self._for_prediction:
            is_evaluation_sql = "true"
        elif split.evaluate_from:
            is_evaluation_sql = f"min(index_date) OVER samples >= '{split.evaluate_from}'"
        else:
            # The hash depends only on the seed and the person, so a person's partition does not
            # change when the export grows.
            seed_sql = quote_sql_literal(f"{split.seed}:")
            uniform_sql = f"('0x' || md5({seed_sql} || person_id)[:8])::BIGINT / 2 ** 32"
            is_evaluation_sql = f"{uniform_sql} < {split.evaluation_share}"
        self._db.execute(
            f"""CREATE OR REPLACE TEMP TABLE cohort AS
            SELECT person_id, index_date, status, {is_evaluation_sql} AS evaluation,
                (row_number() OVER samples)::INTEGER AS sample_number, index_end_date
            FROM cohort WINDOW samples AS (PARTITION BY person_id ORDER BY index_date)"""
        )

    def _apply_outcome_rules(self, as_of: date | None) -> None:
        outcome = self._question.outcome
        if as_of and (is_open_sql := build_is_window_open_sql(outcome, as_of)):
            self.exclude_patients(f"outcome window not ended by {as_of}", is_open_sql)
        self._exclude_prior_outcomes()
        if as_of and outcome.days[1] > 0 and PERIOD_TABLE in self._export.table_sources:
            self.follow_up_counts = measure_follow_up(
                self._export, build_window_end_sql(outcome, as_of)
            )
            if outcome.incomplete_follow_up == "exclude":
                self.exclude_patients("incomplete follow-up", build_coverage_sql("NOT is_complete"))

    def _exclude_prior_outcomes(self) -> None:
        first_day = self._question.outcome.case_window_days[0]
        predicates = []
        for criterion in list_prior_outcome_criteria(self._question):
            if first_day == -math.inf or criterion not in self.criteria:
                continue
            # A person who dies before the outcome window, even after the index date, cannot die
            # within the window. For any other outcome, only a record on or before the index date
            # excludes a sample.
            looks_ahead = criterion.table == "death" and not self._for_prediction
            last_prior_day = first_day - 1 if looks_ahead else min(first_day - 1, 0)
            predicates.append(
                criterion.build_is_met_sql(f"record_date - index_date <= {int(last_prior_day)}")
            )
        if predicates:
            self.exclude_patients("outcome already present", " OR ".join(predicates))

    def _exclude_late_training_samples(self) -> None:
        """Exclude the training samples from `evaluate_from` on, so that no model trains on them."""
        evaluate_from = self._question.split.evaluate_from
        if not (evaluate_from and self._question.has_several_samples):
            return
        is_late_sql = f"NOT evaluation AND index_date >= '{evaluate_from}'"
        self._db.execute(
            f"CREATE OR REPLACE TEMP TABLE late_training_samples AS FROM cohort WHERE {is_late_sql}"
        )
        self.exclude_patients(f"training patient's sample from {evaluate_from} on", is_late_sql)
        self._has_late_sample_rule = True

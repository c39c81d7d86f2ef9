"""List the criteria of a question. A criterion is a section that selects records."""

from dataclasses import dataclass
from typing import Literal

from housecall_data.questions.schema import CountedFilter, Question, RecordFilter


@dataclass(frozen=True)
class Criterion:
    section: Literal["index", "outcome", "require", "exclude"]
    record_filter: RecordFilter
    # The position among the `[[require]]`, `[[exclude]]` or `[[outcome.any_of]]` sections, from 1.
    number: int | None = None

    @property
    def table(self) -> str | None:
        """The OMOP table that has the records. None for a cohort or a labels file."""
        return self.record_filter.table

    @property
    def key(self) -> str:
        """The criterion's name in a finding's id."""
        return f"{self.section}-{self.number}" if self.number else self.section

    @property
    def source_key(self) -> str:
        """The name of the records' source in a finding's id."""
        return self.table or ("cohort" if self.record_filter.is_cohort else "labels")

    @property
    def label(self) -> str:
        """The criterion's name in a message."""
        if self.number is None:
            return f"[{self.section}]"
        return (
            f"[[{'outcome.any_of' if self.section == 'outcome' else self.section}]] {self.number}"
        )

    @property
    def records_table(self) -> str:
        """The workspace table that `create_record_dates_table` creates for the criterion."""
        return f"{self.key.replace('-', '_')}_records"

    def build_is_met_sql(self, in_window_sql: str) -> str:
        """Return a predicate on `cohort`: the sample has enough records that are in its window.

        `in_window_sql` is a predicate on `record_date` and on the columns of `cohort`.
        """
        record_filter = self.record_filter
        matches_sql = f"""FROM {self.records_table} matches
            WHERE matches.person_id = cohort.person_id AND {in_window_sql}"""
        if not isinstance(record_filter, CountedFilter) or record_filter.min_records == 1:
            return f"EXISTS ({matches_sql})"
        count_sql = (
            "count(DISTINCT record_date)" if record_filter.distinct_dates else "sum(record_count)"
        )
        return f"(coalesce((SELECT {count_sql} {matches_sql}), 0) >= {record_filter.min_records})"


def list_criteria(question: Question) -> list[Criterion]:
    """Return `[index]`, each `[[require]]` and `[[exclude]]`, and the outcome's criteria."""
    criteria = [Criterion("index", question.index)]
    for number, required in enumerate(question.require, start=1):
        criteria.append(Criterion("require", required, number))
    for number, excluded in enumerate(question.exclude, start=1):
        criteria.append(Criterion("exclude", excluded, number))
    return criteria + list_outcome_criteria(question)


def list_outcome_criteria(question: Question) -> list[Criterion]:
    """Return `[outcome]` or each `[[outcome.any_of]]`. A labels file has no criterion."""
    outcome = question.outcome
    return [
        Criterion("outcome", alternative, number if outcome.any_of else None)
        for number, alternative in enumerate(outcome.alternatives, start=1)
    ]


def list_prior_outcome_criteria(question: Question) -> list[Criterion]:
    """Return the outcome's criteria that exclude a sample if it meets them before its window."""
    outcome = question.outcome
    return [
        criterion
        for criterion in list_outcome_criteria(question)
        if outcome.already_present == "exclude"
        or (criterion.table == "death" and outcome.already_present != "case")
    ]

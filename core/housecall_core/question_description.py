"""Describes a question in plain words, for reports and model cards.

The input is a question as a data version stores it: the keys of its TOML file, as JSON values. A
key that the file omits is absent, so the defaults here must equal those of the question's schema.

The text may leave the site. It therefore has no path, and none of the site's notes on accepted
findings.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import inf
from pathlib import PurePath
from typing import Any

type QuestionValues = Mapping[str, Any]

_RECORD_NOUNS = {
    "visit_occurrence": "visit",
    "condition_occurrence": "condition",
    "device_exposure": "device exposure",
    "procedure_occurrence": "procedure",
}
# Standard concepts that many questions use, and that a split's data dictionary may lack.
_COMMON_CONCEPT_NAMES = {
    262: "Emergency Room and Inpatient Visit",
    9189: "Negative",
    9191: "Positive",
    9201: "Inpatient Visit",
    9202: "Outpatient Visit",
    9203: "Emergency Room Visit",
    4126681: "Detected",
    45877985: "Detected",
    45884084: "Positive",
}
_ALREADY_PRESENT_SENTENCES = {
    "history": "An outcome up to the index date and before the window is an input to models.",
    "exclude": "An outcome up to the index date and before the window excludes the {unit}.",
    "case": "An outcome before the window also makes a case.",
}


def describe_question(
    question: QuestionValues,
    concept_names: Mapping[int, str] | None = None,
    *,
    is_presplit: bool = False,
) -> dict[str, list[str]]:
    """Return sentences under the headings Question, Cohort, Outcome, Inputs and Partitions.

    A concept is given by its id, and also by its name if `concept_names` has one. `is_presplit`
    means that the data was released as a ready split, to which `[split]` does not apply.
    """
    describer = _QuestionDescriber(question, _COMMON_CONCEPT_NAMES | dict(concept_names or {}))
    return {
        "Question": [question.get("description") or f"The question is named {question['name']}."],
        "Cohort": [*describer.describe_index(), *describer.describe_eligibility()],
        "Outcome": list(describer.describe_outcome()),
        "Inputs": list(describer.describe_inputs()),
        "Partitions": (
            ["The site supplied the training and evaluation partitions."]
            if is_presplit
            else list(describer.describe_partitions())
        ),
    }


class _QuestionDescriber:
    def __init__(self, question: QuestionValues, concept_names: Mapping[int, str]) -> None:
        self._question = question
        self._concept_names = concept_names
        self._index: QuestionValues = question.get("index", {})
        self._outcome: QuestionValues = question["outcome"]
        self._alternatives = self._outcome.get("any_of") or [self._outcome]
        self._outcome_tables = {alternative.get("table") for alternative in self._alternatives}
        self._first_day, self._last_day = map(float, self._outcome.get("days", (0, 0)))
        self._already_present = self._outcome.get("already_present", "history")
        self._is_index_from_labels = not any(
            self._index.get(key) is not None for key in ("table", "cohort", "cohort_id")
        )
        self._record = self._index.get("record", "each" if self._is_index_from_labels else "first")
        self._unit = "sample" if self._record == "each" else "patient"

    def describe_index(self) -> Iterator[str]:
        index = self._index
        which = "each" if self._record == "each" else f"a patient's {self._record}"
        if self._is_index_from_labels:
            event = f"{which} date in the site's file of labels"
        else:
            event = f"the {index.get('anchor', 'start')} of {which} {self._describe_records(index)}"
        if offset_days := index.get("offset_days"):
            event = f"{_format_count(offset_days, 'day')} after {event}"
        yield f"The prediction is made on the index date: {event}."
        if overlapping := index.get("overlapping"):
            result = "count as one record" if overlapping == "merge" else "count separately"
            yield f"Index records that overlap or share a day, such as transfers, {result}."
        if period := _format_bounds(index.get("from"), index.get("until"), "from {}", "up to {}"):
            yield f"Only records {period} set an index date."
        if self._record == "each":
            yield (
                "Each index date of a patient is one sample. A patient's earliest "
                f"{_format_count(index.get('max_per_person', 10), 'sample')} can be included."
            )

    def describe_eligibility(self) -> Iterator[str]:
        index = self._index
        if ages := _format_bounds(index.get("min_age"), index.get("max_age")):
            yield f"The patient's age in the year of the index date is {ages}."
        if observation_days := index.get("min_observation_days"):
            yield (
                f"The patient was observed for at least {_format_count(observation_days, 'day')} "
                "before the index date."
            )
        for section, label in (("require", "Requirement"), ("exclude", "Exclusion")):
            for number, criterion in enumerate(self._question.get(section, []), start=1):
                window = _format_window(criterion.get("days", (-inf, 0)))
                yield f"{label} {number}: {self._describe_counted_records(criterion)}, {window}."

    def describe_outcome(self) -> Iterator[str]:
        outcome, unit = self._outcome, self._unit
        if outcome.get("labels"):
            yield (
                "The site supplied the labels, for example from a chart review. "
                f"Only {unit}s with a label are included."
            )
            return
        first_day, last_day = self._first_day, self._last_day
        records = "; or ".join(map(self._describe_counted_records, self._alternatives))
        subject = "they have" if unit == "patient" else "its patient has"
        yield f"A {unit} is a case if {subject} {records}."
        yield f"The outcome counts {_format_window((first_day, last_day))}."
        if until_index_end := outcome.get("until_index_end"):
            yield "That window closes no later than the end of the index record."
            relation = "on or before" if first_day > 0 else "before"
            yield f"A {unit} whose index record ended {relation} the index date is excluded."
        if first_day > -inf:
            excludes_deaths = "death" in self._outcome_tables and self._already_present != "case"
            if excludes_deaths:
                yield f"A death before the window excludes the {unit}."
            if not excludes_deaths or self._outcome_tables != {"death"}:
                yield _ALREADY_PRESENT_SENTENCES[self._already_present].format(unit=unit)
        if 0 < last_day < inf or until_index_end:
            yield f"A {unit} whose window is still open at the end of the data is excluded."
        if last_day > 0 and (follow_up := outcome.get("incomplete_follow_up")):
            result = "is excluded" if follow_up == "exclude" else "stays a non-case"
            yield f"If observation ends before the window's last day, a non-case {result}."

    def describe_inputs(self) -> Iterator[str]:
        hide = self._question.get("hide", {})
        last_days = hide.get("last_days", 0)
        cutoff = f"{_format_count(last_days, 'day')} before" if last_days else "and including"
        yield f"A model sees the patient's records up to {cutoff} the index date."
        if hide.get("concepts"):
            yield f"Records with {self._describe_concepts(hide['concepts'], hide)} are hidden."
        if texts := hide.get("source_text"):
            quoted_texts = _join_alternatives([f"“{text}”" for text in texts])
            yield f"Records whose source value contains {quoted_texts} are hidden."
        if self._outcome.get("case_finding"):
            yield "The task is to find cases, so the records may already show the outcome."
        elif self._outcome_tables - {None, "death"} and (
            self._first_day <= 0 or self._already_present == "case"
        ):
            yield (
                "Records that count towards the outcome are hidden, as are records that differ "
                "from them only in their result or value."
            )
            if "visit_occurrence" in self._outcome_tables and self._last_day >= 0:
                yield "Visits that start on the index date are hidden."
        if concept_ids := self._question.get("accept"):
            yield (
                f"Records with {self._describe_concepts(concept_ids)} are kept, even if they "
                "predict the label almost perfectly."
            )

    def describe_partitions(self) -> Iterator[str]:
        split = self._question.get("split", {})
        if first_date := split.get("evaluate_from"):
            which = "first index date" if self._record == "each" else "index date"
            yield (
                f"Patients whose {which} is before {first_date} are assigned to training, and the "
                "others to evaluation."
            )
            if self._record == "each":
                yield f"A training patient's samples from {first_date} on are excluded."
        else:
            yield (
                f"{100 * split.get('evaluation_share', 0.3):g}% of the patients are assigned to "
                "evaluation at random, and the others to training."
            )
        yield (
            "A patient who is in an earlier data version can instead be assigned to the other "
            "partition, or be excluded."
        )

    def _describe_counted_records(self, criterion: QuestionValues) -> str:
        count = criterion.get("min_records", 1)
        if count == 1:
            records = self._describe_records(criterion)
            return "a record of death" if records == "death" else f"any {records}"
        dates = " on different dates" if criterion.get("distinct_dates") else ""
        return f"at least {count:,} records{dates} of any {self._describe_records(criterion)}"

    def _describe_records(self, record_filter: QuestionValues) -> str:
        """Return a singular noun phrase with no article, such as `visit with concept 9201`."""
        if path := record_filter.get("cohort"):
            return f"entry into the ATLAS cohort “{PurePath(path).stem}”"
        if (cohort_id := record_filter.get("cohort_id")) is not None:
            return f"entry into cohort {cohort_id} of the site's cohort table"
        table = record_filter["table"]
        text = _RECORD_NOUNS.get(table, table.replace("_", " "))
        conditions = []
        if concept_ids := record_filter.get("concepts"):
            conditions.append(f"with {self._describe_concepts(concept_ids, record_filter)}")
        if concept_ids := record_filter.get("excluded_concepts"):
            conditions.append(f"except {self._describe_concepts(concept_ids, record_filter)}")
        if concept_ids := record_filter.get("value_concepts"):
            conditions.append(f"whose result is {self._describe_concepts(concept_ids)}")
        if bounds := _format_bounds(
            record_filter.get("value_at_least"), record_filter.get("value_at_most")
        ):
            conditions.append(f"whose value is {bounds}")
        return f"{text} {', '.join(conditions)}".rstrip()

    def _describe_concepts(
        self, concept_ids: Sequence[int], section: QuestionValues | None = None
    ) -> str:
        """List named concepts first. `section` says whether their descendants are included."""
        names = self._concept_names
        items = [
            f"{concept_id} ({names[concept_id]})" if concept_id in names else str(concept_id)
            for concept_id in sorted(set(concept_ids), key=lambda key: (key not in names, key))
        ]
        if section and section.get("descendants"):
            items.append("a descendant")
        return f"concept {_join_alternatives(items)}"


def _join_alternatives(items: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _format_count(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"


def _format_bounds(
    low: object, high: object, low_format: str = "at least {}", high_format: str = "at most {}"
) -> str:
    """Return text such as `at least 18 and at most 65`, omitting a bound that is None."""
    return " and ".join(
        text.format(f"{value:.15g}" if isinstance(value, float) else value)
        for text, value in ((low_format, low), (high_format, high))
        if value is not None
    )


def _format_day(day: float) -> str:
    if day == 0:
        return "the index date"
    return f"{_format_count(abs(day), 'day')} {'before' if day < 0 else 'after'} the index date"


def _format_window(days: Sequence[float | str]) -> str:
    """Describe a window of days. A stored question has an infinite day as a string or a float."""
    first_day, last_day = map(float, days)
    if first_day == -inf:
        return "at any time" if last_day == inf else f"at any time up to {_format_day(last_day)}"
    if last_day == inf:
        return f"from {_format_day(first_day)} to the end of the data"
    if first_day == last_day:
        return f"exactly {_format_day(first_day)}" if first_day else "on the index date"
    if first_day > 0:
        return f"from {first_day:,.0f} to {_format_day(last_day)}"
    return f"from {_format_day(first_day)} to {_format_day(last_day)}"

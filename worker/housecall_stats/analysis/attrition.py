"""Merge the rules of an attrition table into steps that a report may publish.

A step is one or more consecutive rules. A report gives only the total that a step removes.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from housecall_core.disclosure import MIN_CELL_COUNT


class Removal(NamedTuple):
    """`patients` counts the patients who lose their last sample."""

    patients: int
    samples: int


class AttritionDisclosure(BaseModel):
    """The field names are keys in the site store's `reports/`. The counts are exact."""

    # By rule, in the order of application.
    removals: dict[str, Removal]
    # The rules of each published step.
    steps: list[list[str]]

    def sum_removals(self, rules: Sequence[str]) -> Removal:
        removals = [self.removals[rule] for rule in rules if rule in self.removals]
        return Removal(
            sum(removal.patients for removal in removals),
            sum(removal.samples for removal in removals),
        )


def merge_attrition_steps(
    removals: Mapping[str, Removal],
    previous_disclosures: Sequence[AttritionDisclosure] = (),
    *,
    derivable_rules: Collection[str] = (),
) -> AttritionDisclosure:
    """Merge each rule with the following rules until the step may be published.

    A step must pass two tests:

    - The step removes at least MIN_CELL_COUNT patients. A rule that removes nobody fails too, so a
      reader cannot distinguish that rule from a rule that removes one patient.
    - For each of `previous_disclosures`, the step's count differs by at least MIN_CELL_COUNT from
      the count of the same rules, or that report published the same step with the same counts.

    The result has no steps if even a single step with every rule fails.

    A reader can derive the counts of `derivable_rules` from other reports, and subtract them from
    a step. The other rules of that step must therefore pass these tests by themselves.
    """
    disclosure = AttritionDisclosure(removals=dict(removals), steps=[])

    def is_safe_total(rules: list[str], step: list[str]) -> bool:
        removal = disclosure.sum_removals(rules)
        return removal.patients >= MIN_CELL_COUNT and all(
            abs(removal.patients - previous.sum_removals(rules).patients) >= MIN_CELL_COUNT
            or (
                removal == previous.sum_removals(rules)
                and (rules in previous.steps or step in previous.steps)
            )
            for previous in previous_disclosures
        )

    def is_publishable(step: list[str]) -> bool:
        other_rules = [rule for rule in step if rule not in derivable_rules]
        return is_safe_total(step, step) and (not other_rules or is_safe_total(other_rules, step))

    pending_rules: list[str] = []
    for rule in removals:
        pending_rules.append(rule)
        if is_publishable(pending_rules):
            disclosure.steps.append(pending_rules)
            pending_rules = []
    # The last rules have no following rule, so they are merged with the steps before them.
    while pending_rules and disclosure.steps:
        pending_rules = disclosure.steps.pop() + pending_rules
        if is_publishable(pending_rules):
            disclosure.steps.append(pending_rules)
            break
    return disclosure

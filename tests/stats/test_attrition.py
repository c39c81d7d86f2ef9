from hypothesis import given
from hypothesis import strategies as st

from housecall_stats.analysis.attrition import Removal, merge_attrition_steps

COUNTS = st.lists(st.integers(0, 30), min_size=5, max_size=5)


def merge_counts(counts, *previous_disclosures):
    removals = {rule: Removal(count, count) for rule, count in zip("abcde", counts, strict=False)}
    return merge_attrition_steps(removals, previous_disclosures)


def list_steps(disclosure):
    return ["".join(rules) for rules in disclosure.steps]


def test_a_small_or_empty_rule_joins_the_next_step_or_else_the_previous_step():
    assert list_steps(merge_counts([0, 10, 1, 11, 3])) == ["abc", "de"]
    assert list_steps(merge_counts([4, 6])) == []


def test_a_step_is_merged_if_it_has_hardly_changed_since_an_earlier_report():
    earlier = merge_counts([50, 50, 50])
    assert list_steps(merge_counts([50, 51, 90], earlier)) == ["a", "bc"]
    assert list_steps(merge_counts([50, 50, 51], earlier)) == []


def test_a_small_rule_is_not_hidden_behind_a_count_that_another_report_gives():
    removals = {"a": Removal(40, 40), "b": Removal(3, 3), "c": Removal(500, 500)}
    assert list_steps(merge_attrition_steps(removals)) == ["a", "bc"]
    disclosure = merge_attrition_steps(removals, derivable_rules=["c"])
    assert list_steps(disclosure) == ["abc"]
    assert merge_attrition_steps(removals, [disclosure], derivable_rules=["c"]) == disclosure


@given(COUNTS, COUNTS)
def test_no_step_or_change_of_a_step_has_1_to_10_patients(earlier_counts, counts):
    earlier = merge_counts(earlier_counts)
    disclosure = merge_counts(counts, earlier)
    assert "".join(list_steps(disclosure)) in ("", "abcde")
    for rules in disclosure.steps:
        count = disclosure.sum_removals(rules).patients
        change = abs(count - earlier.sum_removals(rules).patients)
        assert count >= 11
        assert change >= 11 or (change == 0 and rules in earlier.steps)


@given(COUNTS)
def test_a_repeated_report_has_the_same_steps(counts):
    earlier = merge_counts(counts)
    assert merge_counts(counts, earlier) == earlier

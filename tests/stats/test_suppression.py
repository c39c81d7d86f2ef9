"""Differencing attacks, with the published noisy counts and with the exact published cells."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from housecall_core.gold_standard import GoldStandard
from housecall_stats.analysis.curves import compute_bin_ends
from housecall_stats.analysis.grouping import NOT_RECORDED, Grouping
from housecall_stats.analysis.suppression import decide_disclosure, merge_small_missing_group
from housecall_worker.egress.report_precision import PUBLISHED_PRECISION


def build_cohort(sizes):
    """Return labels and one grouping, given the cases and non-cases of each group."""
    labels, groups = [], {}
    for name, (cases, non_cases) in sizes.items():
        if cases + non_cases:
            groups[name] = np.arange(len(labels), len(labels) + cases + non_cases)
            labels += [True] * cases + [False] * non_cases
    return np.array(labels, bool), [Grouping("a", groups)]


def decide_disclosures(*versions):
    reports = []
    for sizes in versions:
        reports.append(decide_disclosure(*build_cohort(sizes), previous_disclosures=list(reports)))
    return reports


def get_suppressed_names(report):
    return {name for name, cell in report.groups["a"].items() if not cell.shown}


def find_derivable_counts(versions, published):
    """Return the small counts that some linear combination of the published counts determines.

    The attacker also knows which groups are unchanged, so such a group is one unknown in both
    versions.
    """
    unknowns = list({(name, size) for sizes in versions for name, size in sizes.items()})
    unit_vectors = dict(zip(unknowns, np.eye(len(unknowns)), strict=True))
    equations, small_counts = [np.zeros(len(unknowns))], []
    for sizes, (is_total_published, names) in zip(versions, published, strict=True):
        if is_total_published:
            equations.append(sum(unit_vectors[item] for item in sizes.items()))
        equations += [unit_vectors[item] for item in sizes.items() if item[0] in names]
        small_counts += [item for item in sizes.items() if min(item[1]) < 11]
    rank = np.linalg.matrix_rank
    return [
        small_count
        for small_count in small_counts
        if rank([*equations, unit_vectors[small_count]]) == rank(equations)
    ]


def generate_versions(rng):
    """Return the group sizes of two versions, with unchanged, larger and new groups."""

    def draw_size():
        return int(rng.choice([rng.integers(1, 11), rng.integers(11, 60)], p=[0.25, 0.75])), 100

    first = {f"g{index}": draw_size() for index in range(rng.integers(2, 6))}
    second = {
        name: tuple(np.add(counts, draw_size()).tolist()) if rng.random() < 0.4 else counts
        for name, counts in first.items()
    }
    return first, second | {f"new{index}": draw_size() for index in range(rng.integers(0, 3))}


def test_no_suppressed_count_is_derivable_from_one_version_or_two():
    leak_counts = Counter()
    published_group_count = 0
    for seed in range(1500):
        versions = generate_versions(np.random.default_rng(seed))[:: 1 if seed % 3 else -1]
        reports_by_mode = {
            "sequential": decide_disclosures(*versions),
            "independent": [decide_disclosures(sizes)[0] for sizes in versions],
        }
        for mode, reports in reports_by_mode.items():
            published = [
                (report.everyone.shown, report.groups["a"].keys() - get_suppressed_names(report))
                for report in reports
            ]
            leak_counts[mode] += bool(find_derivable_counts(versions, published))
            leak_counts["single report"] += bool(find_derivable_counts(versions[:1], published[:1]))
            if mode == "sequential":
                published_group_count += len(published[1][1])
    assert (leak_counts["single report"], leak_counts["sequential"]) == (0, 0)
    # The attack does succeed when each report is decided without the previous one.
    assert leak_counts["independent"] > 100
    # The protection does not come from suppressing everything.
    assert published_group_count > 1500


def compute_noisy_person_count(person_ids):
    cases = GoldStandard(person_ids, np.ones(len(person_ids), np.bool_))
    return PUBLISHED_PRECISION.count_by_label(cases)["cases"]


def test_difference_of_noisy_counts_does_not_reveal_a_small_count():
    rng = np.random.default_rng(0)
    differences_by_count = {small_count: Counter() for small_count in range(1, 11)}
    for small_count, differences in differences_by_count.items():
        for _ in range(300):
            person_ids = rng.choice(10**9, rng.integers(40, 200))
            differences[
                compute_noisy_person_count(person_ids)
                - compute_noisy_person_count(person_ids[small_count:])
            ] += 1
    # Every small count often gives each of these differences, so a difference does not identify it.
    assert all(
        differences[0] > 60 and differences[20] > 30
        for differences in differences_by_count.values()
    )


def test_noisy_count_is_deterministic_for_the_same_people():
    assert len({compute_noisy_person_count(np.arange(50)) for _ in range(20)}) == 1


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"a": (11, 11), "b": (50, 50)}, set()),
        ({"a": (10, 99), "b": (50, 50), "c": (20, 99)}, {"a", "c"}),
        ({"a": (99, 10), "b": (50, 50), "c": (20, 99)}, {"a", "c"}),
        ({"a": (6, 99), "b": (6, 99), "c": (20, 99)}, {"a", "b"}),
        ({"a": (5, 99), "b": (5, 99), "c": (20, 99), "d": (30, 99)}, {"a", "b", "c"}),
    ],
)
def test_small_groups_are_suppressed_with_minimal_complementary_suppression(sizes, expected):
    assert get_suppressed_names(decide_disclosures(sizes)[0]) == expected


def test_slightly_changed_group_is_suppressed_and_repeated_reports_are_stable():
    first = {"a": (20, 99), "b": (30, 99), "c": (40, 99)}
    second = {"a": (50, 199), "b": (33, 199), "c": (80, 199)}
    reports = decide_disclosures(first, second, first, second)
    assert [get_suppressed_names(report) for report in reports] == [set(), {"a", "b"}] * 2


def test_small_total_change_of_suppressed_groups_is_not_revealed():
    first = {"a": (5, 99), "b": (30, 99), "c": (100, 500), "d": (200, 500)}
    second = {"a": (7, 100), "b": (30, 99), "c": (200, 999), "d": (400, 999)}
    assert [get_suppressed_names(report) for report in decide_disclosures(first, second)] == [
        set("ab"),
        set("abc"),
    ]


def test_totals_minus_published_groups_never_reveal_a_small_change():
    checked_count = 0
    for seed in range(1500):
        versions = generate_versions(np.random.default_rng(seed))
        reports = decide_disclosures(*versions)
        if all(report.everyone.shown for report in reports):
            names = get_suppressed_names(reports[0]) | get_suppressed_names(reports[1])
            before, after = (
                sum(np.array(version.get(name, (0, 0))) for name in names) for version in versions
            )
            if np.any(after - before):
                checked_count += 1
                assert min(after - before) >= 11, seed
    assert checked_count > 300


def test_small_not_recorded_group_is_merged_into_the_largest():
    def get_merged_sizes(unrecorded):
        labels, [grouping] = build_cohort({"a": (20, 99), "b": (30, 99), NOT_RECORDED: unrecorded})
        return [
            len(indexes) for indexes in merge_small_missing_group(grouping, labels).groups.values()
        ]

    assert get_merged_sizes((1, 2)) == [119, 132]
    assert get_merged_sizes((1, 50)) == [119, 129, 51]


@given(st.integers(0, 10**6), st.integers(11, 300), st.integers(0, 3), st.floats(0, 6))
def test_every_bin_of_a_curve_has_11_cases_and_11_non_cases(seed, cases, decimals, effect_size):
    labels = np.arange(cases + 200) < cases
    noise = np.random.default_rng(seed).normal(size=len(labels))
    scores = (noise + effect_size * labels).round(decimals)
    order = np.argsort(-scores)
    ends = compute_bin_ends(labels[order], scores[order])
    assert ends[-1] == len(labels)
    assert all(
        min(bin_labels.sum(), (~bin_labels).sum()) >= 11
        for bin_labels in np.split(labels[order], ends[:-1])
    )
    assert all(scores[order[end - 1]] > scores[order[end]] for end in ends[:-1])

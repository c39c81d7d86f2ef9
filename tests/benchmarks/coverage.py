"""The error rates that docs/results/simulations.md gives, from more trials than the tests run."""

from tests.support import simulated_cohorts


def main():
    for title, options in (
        ("One sample for each patient", {}),
        ("Several samples, resampled by patient", {"is_clustered": True}),
        (
            "Several samples, wrongly resampled by sample",
            {"is_clustered": True, "resamples_patients": False},
        ),
    ):
        rates = simulated_cohorts.simulate_interval_coverage(4000, **options)
        print(f"{title}: " + ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()))
    for case_counts in ([200, 200], [60] * 5, [11, 11, 15, 200]):
        rate = simulated_cohorts.simulate_flag_rate(
            2000, case_counts=case_counts, effect_sizes=[1.2], is_clustered=True
        )
        print(f"Flagged, with no effect, several samples and {case_counts} cases: {rate:.1%}")
    for case_counts, effect_sizes in (
        ([100] * 4, [0.55, 1.47]),
        ([200, 200], [1.2]),
        ([60] * 5, [1.2]),
        ([11, 11, 15, 200], [1.2]),
    ):
        rate = simulated_cohorts.simulate_flag_rate(
            2000, case_counts=case_counts, effect_sizes=effect_sizes
        )
        print(
            f"Flagged, with {case_counts} cases and signals of {effect_sizes}: {rate:.1%}",
            flush=True,
        )
    rate = simulated_cohorts.simulate_flag_rate(
        2000, case_counts=[200, 200], non_case_counts=[11, 2000], effect_sizes=[2.3]
    )
    print(f"Flagged, with no effect and 11 non-cases in one of two groups: {rate:.1%}")
    combined, best = simulated_cohorts.simulate_noise_ensembles(40, model_count=10)
    print(f"Ten models of noise: the ensemble {combined:.3f}, the best single {best:.3f}")


if __name__ == "__main__":
    main()

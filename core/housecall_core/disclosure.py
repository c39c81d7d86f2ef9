"""The rules for counts of patients that leave a site."""

import numpy as np

# Every number that leaves a site must describe at least this many patients.
MIN_CELL_COUNT = 11
# This is greater than MIN_CELL_COUNT, so the difference of two rounded counts is either 0 or above
# MIN_CELL_COUNT.
COUNT_ROUNDING_MULTIPLE = 20
# The scale of the Laplace noise, in patients.
LAPLACE_SCALE = 5
# Concepts from this ID upwards are local: the site defined them. Like a source value, a local
# concept's name is the site's own free text. Profiles and exported rules therefore omit the name.
MIN_LOCAL_CONCEPT_ID = 2_000_000_000


def add_noise_and_round(count: int, rng: np.random.Generator, *, sensitivity: int = 1) -> int:
    """Add Laplace noise to `count`, and round to a positive multiple of COUNT_ROUNDING_MULTIPLE.

    `sensitivity` is the most that one patient can add to the count.
    """
    noisy_count = rng.laplace(count, LAPLACE_SCALE * sensitivity)
    return COUNT_ROUNDING_MULTIPLE * max(1, round(noisy_count / COUNT_ROUNDING_MULTIPLE))

"""Random sampling and date arithmetic for the population and the twin."""

from collections.abc import Iterable, Mapping
from datetime import date

import numpy as np
from numpy.typing import ArrayLike, NDArray

BoolArray = NDArray[np.bool_]
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]
Rng = np.random.Generator

DAYS_PER_YEAR = 365.25
_EPOCH = date(1970, 1, 1)


def to_epoch_day(calendar_date: date) -> int:
    """Return the number of days since 1970, which is how Polars stores a date."""
    return (calendar_date - _EPOCH).days


def sample_events(rng: Rng, base_probability: float, log_odds: FloatArray) -> BoolArray:
    """Sample booleans, each true with probability sigmoid(logit(base_probability) + log_odds)."""
    weight = base_probability * np.exp(log_odds)
    return rng.random(len(log_odds)) * (weight + 1 - base_probability) < weight


def select_weighted_indices(weights: Iterable[float], uniform: FloatArray) -> IntArray:
    """Convert `uniform` samples to indices, each with a probability proportional to its weight."""
    bounds = np.cumsum(np.fromiter(weights, dtype=np.float64))
    return np.searchsorted(bounds[:-1] / bounds[-1], uniform, side="right")


def sample_piecewise_uniform(
    rng: Rng, density_by_edge: Mapping[int, float], sample_size: int
) -> FloatArray:
    """Sample from a piecewise constant density.

    Each key of `density_by_edge` starts an interval, and its value is that interval's density. The
    last key only ends the last interval.
    """
    edges = np.array(sorted(density_by_edge))
    mass = np.cumsum([0, *(np.diff(edges) * [density_by_edge[edge] for edge in edges[:-1]])])
    return np.asarray(np.interp(rng.random(sample_size) * mass[-1], mass, edges))


def interpolate_curve(curve: Mapping[date, float], days: ArrayLike) -> FloatArray:
    """Interpolate `curve` linearly at `days`. Days outside the curve get its nearest end value."""
    dates = sorted(curve)
    values = [curve[calendar_date] for calendar_date in dates]
    curve_days = [to_epoch_day(calendar_date) for calendar_date in dates]
    return np.asarray(np.interp(np.asarray(days), curve_days, values))

"""95% intervals over clusters. A cluster is one image's questions, unless the data names a wider one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Z = NormalDist().inv_cdf(0.975)
_DRAWS, _AT_ONCE = 2000, 100

# Each value with its cluster. A value of None is missing, and is left out.
Observations = Iterable[tuple[str, float | None]]
_Array = NDArray[np.float64]
_Interval = Callable[[_Array, _Array, _Array], tuple[float, float]]  # from values, cluster sums and sizes


@dataclass(frozen=True)
class Estimate:
    """A mean. With no values it is None, and with one cluster so is its interval."""

    value: float | None
    ci: tuple[float, float] | None

    @classmethod
    def read(cls, figures: Mapping[str, Any], name: str) -> Self:
        """The inverse of `named`."""
        ci = figures[f"{name}_ci"]
        return cls(figures[name], ci and tuple(ci))

    @property
    def measured(self) -> float:
        """The value of a figure that cannot be missing, such as the accuracy of a run."""
        assert self.value is not None
        return self.value

    @property
    def direction(self) -> int:
        """1 or -1 if the whole interval lies above or below 0. Otherwise 0."""
        return 0 if self.ci is None else (self.ci[0] > 0) - (self.ci[1] < 0)

    def __neg__(self) -> "Estimate":
        return Estimate(self.value and -self.value, self.ci and (-self.ci[1], -self.ci[0]))

    def named(self, name: str) -> dict[str, Any]:
        return {name: self.value, f"{name}_ci": list(self.ci) if self.ci else None}


MISSING = Estimate(None, None)
Mean = Callable[[Observations], Estimate]


def share(observations: Observations) -> Estimate:
    """A mean of values in [0, 1]: Wilson's interval, with n divided by the design effect."""

    def wilson(values: _Array, sums: _Array, counts: _Array) -> tuple[float, float]:
        p, size = values.mean(), counts.mean()
        # With rare events the design effect is poorly estimated, and the interval would cover too
        # seldom. So it is computed with two more clusters: one of all hits and one of all misses.
        extra = (1 - p) ** 2 + p**2
        between_clusters = ((sums - p * counts) ** 2).sum() + size**2 * extra
        between_items = ((values - p) ** 2).sum() + size * extra
        n = len(values) / max(between_clusters / between_items, 1)
        centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
        half = Z * math.sqrt(p * (1 - p) / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
        return min(p, max(centre - half, 0)), max(p, min(centre + half, 1))

    return _estimate(observations, wilson)


def difference(observations: Observations, bound: float = 1) -> Estimate:
    """A mean of paired differences of rates: Bonett and Price's interval, over clusters.

    Their adjustment adds one pair that rose and one that fell. Here each is a cluster of average size.
    """

    def bonett_price(_: _Array, sums: _Array, counts: _Array) -> tuple[float, float]:
        size = counts.mean()
        sums, counts = np.append(sums, [size, -size]), np.append(counts, [size, size])
        centre = sums.sum() / counts.sum()
        half = Z * math.sqrt(((sums - centre * counts) ** 2).sum()) / counts.sum()
        return max(centre - half, -bound), min(centre + half, bound)

    return _estimate(observations, bonett_price)


def mean(observations: Observations, seed: int) -> Estimate:
    """Any other mean: a percentile bootstrap that resamples whole clusters."""

    def bootstrap(_: _Array, sums: _Array, counts: _Array) -> tuple[float, float]:
        draws = _resampled(len(sums), seed)
        low, high = np.quantile([sums[d].sum(1) / counts[d].sum(1) for d in draws], [0.025, 0.975])
        return low, high

    return _estimate(observations, bootstrap)


def change_of_mean(before: Observations, after: Observations, seed: int) -> Estimate:
    """One mean minus another, where only the clusters pair up, as for two runs' calls.

    Each draw of the bootstrap takes the same clusters on both sides.
    """
    sides = [sorted((name, value) for name, value in side if value is not None) for side in (before, after)]
    if not all(sides):
        return MISSING
    clusters = np.unique([name for side in sides for name, _ in side])
    sums, counts = np.zeros((2, 2, len(clusters)))
    for index, side in enumerate(sides):
        member_of = np.searchsorted(clusters, [name for name, _ in side])
        sums[index] = np.bincount(member_of, [value for _, value in side], len(clusters))
        counts[index] = np.bincount(member_of, minlength=len(clusters))
    old, new = sums.sum(1) / counts.sum(1)
    if np.count_nonzero(counts, axis=1).min() < 2:
        return Estimate(float(new - old), None)
    with np.errstate(invalid="ignore"):  # a draw with no value on one side is NaN, and is left out
        means = np.hstack([sums[:, d].sum(2) / counts[:, d].sum(2) for d in _resampled(len(clusters), seed)])
    low, high = np.nanquantile(means[1] - means[0], [0.025, 0.975])
    return Estimate(float(new - old), (float(low), float(high)))


def _resampled(clusters: int, seed: int) -> Iterator[NDArray[np.int64]]:
    """The clusters that each draw of a bootstrap takes, in batches of draws."""
    rng = np.random.default_rng(seed)
    return (rng.integers(clusters, size=(_AT_ONCE, clusters)) for _ in range(_DRAWS // _AT_ONCE))


def ratio(observations: Iterable[tuple[str, float | None, float | None]]) -> Estimate:
    """One total over another, paired: the delta method, with Student's t because clusters may be few."""
    from scipy.special import stdtrit

    pairs = sorted((name, a, b) for name, a, b in observations if a is not None and b is not None)
    if not any(below for _, _, below in pairs):
        return MISSING
    names, *columns = zip(*pairs, strict=True)
    above, below = (np.bincount(np.unique(names, return_inverse=True)[1], column) for column in columns)
    value, count = float(above.sum() / below.sum()), len(above)
    if count < 2:
        return Estimate(value, None)
    error = math.sqrt(((above - value * below) ** 2).sum() * count / (count - 1)) / below.sum()
    half = float(stdtrit(count - 1, 0.975) * error)
    return Estimate(value, (max(value - half, 0.0), value + half))


def _estimate(observations: Observations, interval: _Interval) -> Estimate:
    # Sorted, so that not even rounding depends on the order in which items ended.
    present = sorted((cluster, float(value)) for cluster, value in observations if value is not None)
    if not present:
        return MISSING
    values = np.array([value for _, value in present])
    clusters, member_of = np.unique([cluster for cluster, _ in present], return_inverse=True)
    if len(clusters) < 2:
        return Estimate(float(values.mean()), None)
    sums, counts = np.bincount(member_of, values).astype(float), np.bincount(member_of).astype(float)
    low, high = interval(values, sums, counts)
    return Estimate(float(values.mean()), (float(low), float(high)))

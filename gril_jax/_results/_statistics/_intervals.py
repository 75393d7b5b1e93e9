"""Intervals for a mean, of skewed runs or of events, and whether the sample can support one."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv, stdtrit

from gril_jax._base._columns import Column
from gril_jax._results._dataset import details_of, notices_in
from gril_jax._results._statistics._sums import Cells, PowerSums

Flags: TypeAlias = NDArray[np.bool_]

# With fewer runs than this behind the variance, measured coverage falls. See docs/precision.md.
FEWEST_EFFECTIVE = 10
MANY_RUNS, NARROW = 256, 0.1  # a regret from so many runs, within this share of itself, is sound
FAR_LESS_LIKELY = 5  # a member counts as rare if it is this many times less likely than others
REGRETS = ("regret", "realised_regret", "expected_regret")
_FIXED_FOR_INFORMED = (  # given the truth, for an agent that knows it
    *("regret", "expected_regret", "recent_regret", "optimal_actions", "value_gap", "draws"),
    *("simple_regret", "wrong_arm", "posterior_entropy", "posterior_truth", "refuted"),
)
# Where the runs of one of these all agree, that is no sign of an event too rare to have been met.
_NO_EVENTS = (*REGRETS, "optimum_gap", "value_gap_bound", "draw_gap", "largest_draw_gap")
_NEVER_NEGATIVE = ("posterior_entropy", "pulls", "draws", "states_visited", "learning_time")


class Estimate(NamedTuple):
    mean: Cells
    stderr: Cells
    low: Cells
    high: Cells
    doubtful: Flags


def clopper_pearson(counts: Any, n: int, alpha: float = 0.05) -> tuple[Cells, Cells]:
    """The exact interval for the chance of an event, from its `counts` in `n` runs."""
    low = np.where(counts > 0, betaincinv(counts, n - counts + 1, alpha / 2), 0)
    return low, np.where(counts < n, betaincinv(counts + 1, n - counts, 1 - alpha / 2), 1)


class Moments(NamedTuple):
    runs: int
    mean: Cells
    stderr: Cells
    skew: Cells  # of the mean, which is one run's skewness divided by √runs
    effective: Cells  # how many runs carry the variance: (Σ d²)² / Σ d⁴, for deviations d
    least: Cells
    most: Cells
    nonzero: Cells  # how many runs are not 0
    event: Cells  # the size c, if the runs are all 0 or c, as for c times an indicator; else NaN
    paired: bool = False  # whether the runs are differences. Those of two events may also be −c

    @classmethod
    @np.errstate(invalid="ignore", divide="ignore")
    def of(cls, sums: PowerSums) -> "Moments":
        runs, (origin, unit, least, most, nonzero, s1, s2, s3, s4) = sums
        m = s1 / runs
        second = np.maximum(s2 - m * s1, 0)
        third = s3 - 3 * m * s2 + 2 * m**2 * s1
        fourth = s4 - 4 * m * s3 + 6 * m**2 * s2 - 3 * m**3 * s1
        stderr = unit * np.sqrt(second / (runs * (runs - 1) or np.nan))
        skew = np.clip(np.where(second > 0, third / second**1.5, 0), -1, 1)
        mean = origin + unit * m
        event = _event(least, most, nonzero, runs * mean)
        return cls(runs, mean, stderr, skew, second**2 / fourth, least, most, nonzero, event)

    def as_differences(self, one: Cells, other: Cells) -> "Moments":
        """Where its runs are the differences of two sides, which have these sizes of `event`."""
        return self._replace(event=np.where(one == other, one, np.nan), paired=True)

    def estimate(
        self,
        alpha: float = 0.05,
        rounding: Cells | float = 0,
        fewest: int = FEWEST_EFFECTIVE,
        exact: Flags | bool = True,
    ) -> Estimate:
        """The 1 − `alpha` intervals. A standard error as small as `rounding` raises no doubt.

        `exact` marks the cells in which runs that all agree show that no other value can occur.
        """
        quantile = stdtrit(self.runs - 1, 1 - alpha / 2) if self.runs > 1 else np.nan
        low, high = (self.mean - self.stderr * self._hall(x) for x in (quantile, -quantile))
        if not self.paired:  # runs that reach 0 and never pass it are counts, shares or the like
            low = np.where(self.least == 0, np.maximum(low, 0), low)
        events = np.isfinite(self.event + self.stderr) & ~(exact & (self.least == self.most))
        low[events], high[events] = self._binomial(events, alpha)
        noisy = self.stderr > np.maximum(1e-9 * np.abs(self.mean), rounding)
        doubtful = noisy & (self.effective < fewest) | np.isnan(self.stderr)
        return Estimate(self.mean, self.stderr, low, high, doubtful)

    def _binomial(self, cells: Flags, alpha: float) -> Cells:
        """Clopper and Pearson's interval for the share of runs at c, times c.

        A difference is c times the share at c less the share at −c. The two shares' margins add as
        their standard errors would, which is the method of variance estimates recovery.
        """
        n, size, nonzero = self.runs, self.event[cells], self.nonzero[cells]
        ups = np.rint((nonzero + n * self.mean[cells] / size) / 2)
        counts = np.stack([ups, nonzero - ups])
        lows, highs = clopper_pearson(counts, n, alpha)
        ends = np.stack([lows[0], highs[0]])
        if self.paired:
            shares = counts / n
            correlation = np.sqrt(counts.prod(axis=0) / np.maximum((n - counts).prod(axis=0), 1))
            a, b = ends - shares[0], shares[1] - np.stack([highs[1], lows[1]])
            margins = np.sqrt(a**2 + b**2 + 2 * correlation * a * b)
            ends = np.clip(shares[0] - shares[1] + [[-1], [1]] * margins, -1, 1)
        return np.sort(size * ends, axis=0)

    def _hall(self, quantile: float) -> Cells:
        """The T at which T + a T² + a² T³ / 3 + a / 2 is `quantile`, for a = skew / 3.

        That cubic of Hall's (1992) takes the skew out of Student's statistic, and it only rises.
        """
        a = self.skew / 3
        root = np.cbrt(1 + 3 * a * (quantile - a / 2))
        return 3 * (quantile - a / 2) / (root**2 + root + 1)


def _event(least: Cells, most: Cells, nonzero: Cells, total: Cells) -> Cells:
    """`Moments.event`. Where a cell's runs agree, c is that of the entry's others, or 1."""
    size, agree = least + most, least == most
    mixed = ((least == 0) ^ (most == 0)) & np.isfinite(size)
    mixed &= np.isclose(total, nonzero * size, rtol=1e-6, atol=0)
    sizes = np.where(mixed, size, 0).reshape(*size.shape[:-3], -1)  # of each entry's cells
    largest = np.take_along_axis(sizes, abs(sizes).argmax(axis=-1, keepdims=True), axis=-1)
    usual = np.where(largest == 0, 1, largest).reshape(size.shape[:-3] + (1,) * min(size.ndim, 3))
    always = agree & ((most == 1) | (most == usual))
    return np.select([mixed, always, agree & (size == 0)], [size, most, usual], np.nan)


def worst_of(each: Moments, widened: Estimate, doubtful: Flags) -> Estimate:
    """The largest mean over the truths. It is biased upward, so it takes `widened` intervals."""
    worst = each.mean.argmax(axis=-2, keepdims=True)
    low, high = (x.max(axis=-2, keepdims=True) for x in (widened.low, widened.high))
    return Estimate(
        mean=np.take_along_axis(each.mean, worst, axis=-2),
        stderr=np.take_along_axis(each.stderr, worst, axis=-2),
        low=low,
        high=high,
        doubtful=np.any(doubtful & ~(widened.high < low), axis=-2, keepdims=True),
    )


def _undrawn_mass(prior: NDArray[np.float64], members: NDArray[Any]) -> float:
    """The prior mass of the members that no run drew, if each is far rarer than all that were.

    Otherwise it is 0: the drawn members then represent the others, as any sample does.
    """
    drawn = np.bincount(members.ravel(), minlength=len(prior)) > 0
    apart = prior[~drawn].max(initial=0) * FAR_LESS_LIKELY <= prior[drawn].min()
    return float(prior[~drawn].sum() * apart)


class StudyFacts(NamedTuple):
    """What is known about a study beyond its runs' values, and bears on their intervals."""

    t: NDArray[Any]
    ordinary: float  # the size of a typical reward
    span: float  # the largest reward minus the least
    undrawn: float  # the prior mass of rare members that no run drew
    missing_outcomes: list[str]  # the agents whose runs missed rare outcomes that matter
    informed: list[str]  # the agents that know the truth
    deterministic: list[str]  # those with no randomness, if runs met every truth
    caution: int = 1  # multiplies the effective runs that an interval needs

    @classmethod
    def of(cls, result: xr.Dataset, members: NDArray[Any] | None) -> "StudyFacts":
        """`members` are those that were the truth of some run, if that is known."""
        details = details_of(result)
        low, high = details["class"].get("reward_range", (0, 1))
        undrawn = 0.0
        if "prior" in details and members is not None:
            undrawn = _undrawn_mass(np.array(details["prior"]), members)
        missing = [x.agent for x in notices_in(details) if x.agent and x.kind == "rare_outcomes"]
        ordinary = details["class"].get("ordinary_reward", 0)
        informed, deterministic = details["know_truth"], details["deterministic"]
        if (
            deterministic
            and len(np.unique(0 if members is None else members)) < details["possible_truths"]
        ):
            deterministic = []
        t = result["t"].to_numpy()
        return cls(t, ordinary, high - low, undrawn, missing, informed, deterministic)

    def is_exact(self, column: Column, agents: ArrayLike) -> Flags:
        """Whether runs that all agree show the only value, rather than miss a rare one.

        `agents` has a row of labels, or for differences a row for each side.
        """
        known = self.deterministic + self.informed * (column.name in _FIXED_FOR_INFORMED)
        return np.asarray(np.isin(agents, known).all(axis=0))[:, None, None]

    def estimate(
        self, moments: Moments, column: Column, agents: ArrayLike, alpha: float = 0.05
    ) -> Estimate:
        """A column's intervals, also doubted if undrawn members could move the mean beyond them."""
        in_rewards = column.is_regret or column.name == "total_reward"
        # The variance of expected_regret comes from rare runs, so it needs twice as many.
        fewest = self.caution * FEWEST_EFFECTIVE * (2 if column.name == "expected_regret" else 1)
        exact = self.is_exact(column, agents) | (column.name in _NO_EVENTS)
        found = moments.estimate(alpha, 1e-12 * self.t * self.ordinary * in_rewards, fewest, exact)
        if column.is_share and not moments.paired:
            found = found._replace(low=found.low.clip(0, 1), high=found.high.clip(0, 1))
        elif column.name in _NEVER_NEGATIVE and not moments.paired:
            found = found._replace(low=found.low.clip(0))
        # A binomial interval holds for any count, unless the runs have yet to show larger values.
        doubtful = found.doubtful & ((moments.event != 1) | in_rewards | (moments.runs < 2))
        if column.is_regret and fewest == FEWEST_EFFECTIVE and moments.runs >= MANY_RUNS:
            # A few outliers then only widen the interval, since the other runs carry the mean.
            doubtful &= ~(2 * found.stderr < NARROW * abs(found.mean))
        stake = 1 if column.is_share else self.t * (self.span if in_rewards else 1)
        doubtful |= self.undrawn * stake > (found.high - found.low) / 2
        suspect = np.isin(agents, self.missing_outcomes)[..., None, None].any(axis=0)
        return found._replace(doubtful=doubtful | suspect & in_rewards)

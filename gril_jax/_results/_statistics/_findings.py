"""Notices that only the finished runs can give, such as a refuted class or a loose optimum."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import stdtrit

from gril_jax._results import _dataset
from gril_jax._results._dataset import Notice
from gril_jax._results._statistics._summary import estimate


def with_findings(result: xr.Dataset) -> tuple[dict[str, Any], list[Notice]]:
    """The result's details with what its runs show added, and the notices that are new."""
    details, found = _dataset.details_of(result), []
    for agent, notes in details["agents"].items():
        runs = result.sel(agent=agent)
        last = runs.isel(t=[-1])
        if "draw_gap" in last and last["draw_gap"].notnull().any():
            notes["mean_draw_gap"] = float(last["draw_gap"].mean())
            notes["largest_draw_gap"] = float(last["largest_draw_gap"].max())
        for kind, check in _CHECKS.items():
            found += [Notice(kind, text, agent) for text in check(runs, details)]
    # A merged result starts with the findings of one of its parts, which these replace.
    others = [notice for notice in _dataset.notices_in(details) if notice.kind not in _CHECKS]
    return details | _dataset.notice_details(others + found), found


def _about(number: float, digits: int = 3) -> str:
    """6,330 and not 6.33e+03."""
    return f"{float(f'{number:.{digits}g}'):,.10g}"


def _rounding(runs: xr.Dataset, details: dict[str, Any]) -> float:
    """A difference of totals that is too large to be a rounding error."""
    low, high = details["class"].get("reward_range", (0, 0))
    ordinary = runs["t"].max() * details["class"].get("ordinary_reward", high - low)
    return float(1e-9 * ordinary + 1e-13 * abs(runs["total_reward"].compute()).mean())


def _refuted(runs: xr.Dataset, details: dict[str, Any]) -> Iterator[str]:
    last = runs.isel(t=[-1])
    if "refuted" in last and (share := estimate(last["refuted"]).mean.mean()) > 0:
        yield (
            f"{100 * share:.3g}% of its runs refuted every member, so the class is misspecified. "
            "They went on with the members that had the fewest impossible percepts"
        )


def _collapsed(runs: xr.Dataset, details: dict[str, Any]) -> Iterator[str]:
    last, notes = runs.isel(t=[-1]), details["agents"][runs["agent"].item()]
    if "effective_particles" in last and "particles" in notes:
        least = max(notes["particles"] / 10, 8)
        failed = (last["effective_particles"] < least) | (last["acceptance_rate"] < 0.02)
        if (share := float(failed.mean())) > 0.01:
            yield (
                f"in {100 * share:.3g}% of its runs the particles collapsed: fewer than "
                f"{least:.0f} were effective, or under 2% of their moves were accepted. Its draws "
                "may be far from the posterior; give the family more particles or moves"
            )


def _unfinished(runs: xr.Dataset, details: dict[str, Any]) -> Iterator[str]:
    last = runs.isel(t=[-1])
    for name, column in _dataset.columns_of(last).items():
        if column.finished in last and (share := 1 - float(last[column.finished].mean())) > 0:
            yield (
                f"{100 * share:.3g}% of its runs had not {column.finished} by the last step. They "
                f"count in {name} with all that they took, so its mean is only a lower bound"
            )


def _loose_optimum(runs: xr.Dataset, details: dict[str, Any]) -> Iterator[str]:
    last = runs.isel(t=[-1])
    if "optimum_gap" in last:
        gap, regret = (abs(estimate(last[name]).mean.ravel()) for name in ("optimum_gap", "regret"))
        loose = (gap > regret / 10) & (gap > _rounding(last, details))
        if loose.any():
            truth = np.argmax(gap * loose)
            yield (
                f"the optimum is known only to within {_about(gap[truth])}, over a tenth of the "
                f"regret, {_about(regret[truth])}; for a class made by pomdps, more work narrows "
                "that"
            )


def _rare_outcomes(runs: xr.Dataset, details: dict[str, Any]) -> Iterator[str]:
    """Whether the runs missed rare outcomes, which makes the means of the two regrets differ."""
    if not (rare := details["rare"]):
        return
    last = runs.isel(t=[-1])
    apart, regret = estimate(last["regret"], last["realised_regret"]), estimate(last["regret"])
    chance = stdtrit(max(last.sizes["run"] - 1, 1), 1 - 1e-5 / last.sizes["truth"])
    width = np.nan_to_num(regret.high - regret.mean) + _rounding(last, details)
    missed = abs(apart.mean)[abs(apart.mean) > chance * apart.stderr + width]
    if len(missed) or rare.get("stake", 0) > width.max():
        size = "may move the totals"
        if len(missed):
            size = f"move a total by about {_about(missed.max(), 4)}"
        yield (
            f"outcomes of probability down to {rare['least']:.2g} are too rare for this study to "
            f"meet, yet they {size}. The intervals leave them out, and cannot be trusted"
        )


def _discount_regret(runs: xr.Dataset, details: dict[str, Any]) -> Iterator[str]:
    """Whether an agent that knew the truth would have over half of this agent's regret.

    A loss that is less than one step's range of rewards is not worth a notice.
    """
    informed = details["informed"]
    if not informed or runs["agent"].item() not in informed["agents"]:
        return
    runs = runs.sel(t=informed["t"])
    members, totals = np.array(informed["members"]), np.array(informed["totals"])
    truths = runs["member"].to_numpy()
    known = np.isin(truths, members)
    if known.any():
        best = (runs["realised_regret"] + runs["total_reward"]).to_numpy()[known]
        own = np.mean(best - totals[np.searchsorted(members, truths[known])])
        regret = runs["regret"].to_numpy()[known].mean()
        low, high = details["class"]["reward_range"]
        if own > max(regret / 2, _rounding(runs, details)) and own >= high - low:
            some = "" if known.all() else f", on {len(members):,} of the truths"
            yield (
                f"much of its regret is the discount's own. By step {informed['t']:,} it has "
                f"{_about(regret)}{some}, and an agent that knew the truth would have about "
                f"{_about(own)}; a discount with a longer horizon lowers that"
            )


# By the kind of notice that each gives. Each takes one agent's runs.
_CHECKS = {
    "loose_optimum": _loose_optimum,
    "rare_outcomes": _rare_outcomes,
    "refuted": _refuted,
    "collapsed": _collapsed,
    "unfinished": _unfinished,
    "discount_regret": _discount_regret,
}

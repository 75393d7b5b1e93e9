"""Notices that only the finished runs can give, such as a refuted class or a loose optimum."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from gril_jax._results import _dataset
from gril_jax._results._dataset import Notice
from gril_jax._results._statistics._intervals import Estimate
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._sums import Cells


class _Ending(NamedTuple):
    """One agent's runs at the last checkpoint."""

    sample: Sample  # of all agents
    place: int
    label: str
    details: dict[str, Any]

    def has(self, metric: str | None) -> bool:
        return metric in self.sample.variables and not np.isnan(self.mean(str(metric))).all()

    def mean(self, metric: str) -> Cells:
        """By truth."""
        return self.sample.moments(metric).mean[0, self.place, :, 0]

    def kept(self, metric: str) -> Cells:
        """By (truth, run)."""
        own = self.sample.result[metric].variable.isel(agent=self.place, t=0)
        return own.compute().transpose("truth", "run").to_numpy()

    def rounding(self) -> float:
        """A difference of totals that is too large to be a rounding error."""
        low, high = self.details["class"].get("reward_range", (0, 0))
        ordinary = self.sample.facts.t[0] * self.details["class"].get("ordinary_reward", high - low)
        return float(1e-9 * ordinary + 1e-13 * abs(self.kept("total_reward")).mean())


def with_findings(sample: Sample) -> tuple[dict[str, Any], list[Notice]]:
    """The result's details with what its runs show added, and the notices that are new."""
    details, last, found = _dataset.details_of(sample.result), sample.at_the_end(), []
    for place, (agent, notes) in enumerate(details["agents"].items()):
        runs = _Ending(last, place, agent, details)
        if runs.has("draw_gap"):
            notes["mean_draw_gap"] = float(np.nanmean(runs.mean("draw_gap")))
            notes["largest_draw_gap"] = float(last.moments("largest_draw_gap").most[0, place].max())
        for kind, check in _CHECKS.items():
            found += [Notice(kind, text, agent) for text in check(runs)]
    # A merged result starts with the findings of one of its parts, which these replace.
    others = [notice for notice in _dataset.notices_in(details) if notice.kind not in _CHECKS]
    return details | _dataset.notice_details(others + found), found


def _about(number: float, digits: int = 3) -> str:
    """6,330 and not 6.33e+03."""
    return f"{float(f'{number:.{digits}g}'):,.10g}"


def _refuted(runs: _Ending) -> Iterator[str]:
    if runs.has("refuted") and (share := runs.mean("refuted").mean()) > 0:
        yield (
            f"{100 * share:.3g}% of its runs refuted every member, so the class is misspecified. "
            "They went on with the members that had the fewest impossible percepts"
        )


def _collapsed(runs: _Ending) -> Iterator[str]:
    notes = runs.details["agents"][runs.label]
    if runs.has("effective_particles") and "particles" in notes:
        least = max(notes["particles"] / 10, 8)
        failed = (runs.kept("effective_particles") < least) | (runs.kept("acceptance_rate") < 0.02)
        if (share := float(failed.mean())) > 0.01:
            yield (
                f"in {100 * share:.3g}% of its runs the particles collapsed: fewer than "
                f"{least:.0f} were effective, or under 2% of their moves were accepted. Its draws "
                "may be far from the posterior; give the family more particles or moves"
            )


def _out_of_room(runs: _Ending) -> Iterator[str]:
    room = runs.details["agents"][runs.label].get("room_for_contexts")
    if room and runs.has("out_of_room") and (share := runs.mean("out_of_room").mean()) > 0:
        yield (
            f"at {100 * share:.3g}% of its steps it had no room for a new context, and went on "
            f"with the {room:,} that it had; raise contexts, or lower depth"
        )


def _unfinished(runs: _Ending) -> Iterator[str]:
    for name, (_, column, _) in runs.sample.variables.items():
        if (
            runs.has(column.finished)
            and (share := 1 - runs.mean(str(column.finished)).mean()) > 1e-12
        ):
            yield (
                f"{100 * share:.3g}% of its runs had not {column.finished} by the last step. They "
                f"count in {name} with all that they took, so its mean is only a lower bound"
            )


def _loose_optimum(runs: _Ending) -> Iterator[str]:
    if runs.has("optimum_gap"):
        gap, regret = abs(runs.mean("optimum_gap")), runs.mean("regret")
        loose = (gap > abs(regret) / 10) & (gap > runs.rounding())
        if loose.any():
            truth = np.argmax(gap * loose)
            yield (
                f"the optimum is known only to within {_about(gap[truth])}, over a tenth of the "
                f"regret, {_about(regret[truth])}; for a class made by pomdps, more work narrows "
                "that, but slowly if it has many hidden states"
            )


def _rare_outcomes(runs: _Ending) -> Iterator[str]:
    """Whether the runs missed rare outcomes, which makes the means of the two regrets differ."""
    if not (rare := runs.details["rare"]):
        return
    luck = runs.sample.luck
    both = luck, runs.sample.moments("regret")
    apart, regret = (Estimate(*(x[0, runs.place] for x in each.estimate())) for each in both)
    chance = stdtrit(max(luck.runs - 1, 1), 1 - 1e-5 / len(apart.mean))
    width = np.nan_to_num(regret.high - regret.mean) + runs.rounding()
    missed = abs(apart.mean)[abs(apart.mean) > chance * apart.stderr + width]
    if len(missed) or rare.get("stake", 0) > width.max():
        size = "may move the totals"
        if len(missed):
            size = f"move a total by about {_about(missed.max(), 4)}"
        yield (
            f"outcomes of probability down to {rare['least']:.2g} are too rare for this study to "
            f"meet, yet they {size}. The intervals leave them out, and cannot be trusted"
        )


def _discount_regret(runs: _Ending) -> Iterator[str]:
    """Whether an agent that knew the truth would have over half of this agent's regret.

    A loss that is less than one step's range of rewards is not worth a notice.
    """
    informed = runs.details["informed"]
    if not informed or runs.label not in informed["agents"]:
        return
    members, totals = np.array(informed["members"]), np.array(informed["totals"])
    truths = runs.sample.result["member"].to_numpy()
    known = np.isin(truths, members)
    if known.any():
        best = (runs.kept("realised_regret") + runs.kept("total_reward"))[known]
        own = np.mean(best - totals[np.searchsorted(members, truths[known])])
        regret = runs.kept("regret")[known].mean()
        low, high = runs.details["class"]["reward_range"]
        if own > max(regret / 2, runs.rounding()) and own >= high - low:
            some = "" if known.all() else f", on {len(members):,} of the truths"
            yield (
                f"much of its regret is the discount's own. By step {informed['t']:,} it has "
                f"{_about(regret)}{some}, and an agent that knew the truth would have about "
                f"{_about(own)}; a discount with a longer horizon lowers that"
            )


# By the kind of notice that each gives.
_CHECKS = {
    "loose_optimum": _loose_optimum,
    "rare_outcomes": _rare_outcomes,
    "refuted": _refuted,
    "collapsed": _collapsed,
    "out_of_room": _out_of_room,
    "unfinished": _unfinished,
    "discount_regret": _discount_regret,
}

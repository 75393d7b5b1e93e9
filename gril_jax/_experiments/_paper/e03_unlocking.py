"""Not strongly optimal

In the unlocking class, with the truth that never unlocks, Thompson sampling explores for ever.
After each first α its value gap jumps to at least (γ − γ²) / 2, so X_t does not converge almost
surely. Exploring is worth γ² against ½, so this needs γ > 1/√2, which the paper leaves out. The
paper expects resampling at every step to be strongly optimal under assumptions that it does not
give.
"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

import gril_jax as gril
from gril_jax._experiments._paper import claims

GAMMA, ALPHA = 0.9, 0
CLASS, AGENT = gril.envs.unlocking(), gril.agents.Thompson()
DISCOUNT = gril.discounts.Geometric(GAMMA)


def run(quick: bool) -> claims.Finding:
    figure, axes = claims.panels(
        ("step $t$", "$X_t$ of single runs"),
        ("step $t$", "explorations so far"),
        ("γ", "regret after 200 steps"),
    )
    checks = [*jumps(axes[0]), *explorations(axes[1], quick), *threshold(axes[2], quick)]
    return claims.Finding(figure, checks)


def jumps(ax: Axes, steps: int = 300) -> list[claims.Check]:
    least: list[claims.Estimate] = []
    for run in range(12):
        trace = gril.trace(CLASS, AGENT, discount=DISCOUNT, steps=steps, truth=0, run=run)
        action, resampled = (trace[name][0].to_numpy() for name in ("action", "resampled"))
        first = (action[:-1] == ALPHA) & (np.insert(action[:-2], 0, 1) != ALPHA) & ~resampled[1:]
        after = np.flatnonzero(first) + 2
        if len(after) and len(least) < 4:
            at = np.union1d(after, np.arange(1, steps, 6))
            found = gril.measures.value_gaps(
                CLASS,
                AGENT,
                discount=DISCOUNT,
                at=at,
                steps=steps,
                truth=0,
                runs=[run],
                branches=32,
            ).squeeze()
            ax.plot(found["t"], found["value_gap"], linewidth=1)
            jump = found.sel(t=found["value_gap"].sel(t=after).idxmin())
            gap, margin = jump["value_gap"].item(), 1.96 * jump["noise"].item()
            least.append(claims.Estimate(gap, gap - margin, gap + margin))
    bound = (GAMMA - GAMMA**2) / 2
    ax.axhline(bound, color="black", linestyle=":")
    return [claims.above("The least X_t after a first α", min(least), bound, "up to γ/2")]


def count_explorations(agents: dict[str, gril.agents.Agent], steps: int) -> tuple[Any, Any]:
    """Count Algorithm 1's epochs that lead to a refutation, which takes three α.

    The third may come just after the epoch's end, so each is read two steps late.
    """
    ends = [0]
    while ends[-1] < steps:
        ends.append(ends[-1] + DISCOUNT.horizon(ends[-1] + 1, 0.5 / np.sqrt(ends[-1] + 1)))
    late = np.add(ends[1:], 2)
    result = gril.simulate(
        CLASS, agents, discount=DISCOUNT, steps=late[-1], checkpoints=late, runs=512, truth=0
    )
    return result, (np.diff(result["posterior_truth"][:, 0], prepend=0.5) > 1e-9).cumsum(axis=-1)


def explorations(ax: Axes, quick: bool) -> list[claims.Check]:
    steps, each = 1000 if quick else 10_000, gril.agents.Thompson(epoch_length=1)
    agents: dict[str, gril.agents.Agent] = {"Algorithm 1": AGENT, "every step": each}
    result, counts = count_explorations(agents, steps)
    for label, count in zip(agents, counts, strict=True):
        claims.draw(ax, result["t"], claims.over_runs(count), label)
    ax.set(xscale="log")
    regret = claims.curve(result, "regret", 1)
    tenth = np.searchsorted(result["t"], steps / 10)
    new, each_step = (claims.over_runs(count[:, -1] - count[:, tenth]) for count in counts)
    what, about = f"explorations from step {steps // 10:,} to {steps:,}", 1.8 if quick else 2.5
    return [
        claims.above(f"The number of {what}", new, 0.2, "never falls to 0"),
        claims.observed(
            "Explorations in all", claims.over_runs(counts[0, :, -1]), f"about {about}"
        ),
        claims.observed(f"Resampling every step: {what}", each_step, "a conjecture"),
        claims.observed("Resampling every step: the regret", regret.at(-1), "a conjecture"),
    ]


def threshold(ax: Axes, quick: bool) -> list[claims.Check]:
    gammas = [0.7, 0.72, 0.9] if quick else [0.5, 0.6, 0.7, 0.72, 0.8, 0.9]
    results = [
        gril.simulate(CLASS, AGENT, discount=gril.discounts.Geometric(x), steps=200, truth=0)
        for x in gammas
    ]
    regret = claims.over_runs(np.transpose([x["regret"][0, 0, :, -1] for x in results]))
    ax.errorbar(gammas, regret.mean, regret.high - regret.mean, fmt="o")
    ax.axvline(0.5**0.5, color="black", linestyle=":")
    under, over = (regret.at(gammas.index(gamma)) for gamma in (0.7, 0.72))
    return [
        claims.equal("The regret at γ = 0.70", under, 0, paper="above 0, for any γ"),
        claims.above("The regret at γ = 0.72", over, 0, "above 0"),
    ]

"""From value to regret

If every discounted sum of the losses d_k from step t₀ on is below ε, then d_1 + … + d_m is at most
t₀ + ε (m − t₀ + 1) + H_m(ε) (1 + ε) / (1 − ε). On bandits the discounted sums are the mean value
gaps, and the plain sum is the regret. For each m we take the best t₀, with ε from the upper ends of
the measured gaps' intervals. The class is three bandits, under exp_sqrt.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool) -> claims.Finding:
    t, discount = np.arange(1, (1000 if quick else 4000) + 1), gril.discounts.ExpSqrt()
    result = gril.simulate(
        gril.envs.bandits(0.3 + 0.3 * np.eye(3)),
        gril.agents.Thompson(),
        discount=discount,
        steps=t[-1],
        runs=1024 if quick else 2048,
        checkpoints=t,
        metrics=["value_gap"],
    )
    regret, gap = claims.curve(result, "regret"), claims.curve(result, "value_gap")
    epsilon = np.maximum.accumulate(gap.high[::-1])[::-1]  # by t₀
    ends = np.unique(np.geomspace(1, t[-1], 40).round().astype(int))

    def lemma(m: int) -> float:
        start, tolerance = t[:m], epsilon[:m]
        horizon = discount.horizon(m, tolerance) * (1 + tolerance) / (1 - tolerance)
        return float(np.min(start + tolerance * (m - start + 1) + horizon))

    bound = np.array([lemma(m) for m in ends])
    figure, (ax,) = claims.panels(("$m$", "sum of the first $m$ losses"))
    claims.draw(ax, t, regret, "measured")
    claims.draw(ax, ends, claims.exactly(bound), "the bound", linestyle="--")
    ax.set(xscale="log", yscale="log")
    shares = claims.Estimate(*np.divide(regret.at(ends - 1), bound))
    what = "The sum, as a share of the bound where it comes nearest,"
    check = claims.below(what, shares.at(shares.mean.argmax()), 1, "at most 1")
    return claims.Finding(figure, [check])

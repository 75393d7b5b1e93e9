"""Optimality in probability, and the Cesàro averages

Optimality in mean implies P(X_t > δ) → 0. Whether each run's average (X_1 + … + X_t) / t tends to
0 is an open question, so that panel shows evidence and claims nothing. The class is three bandits,
with γ = 0.9, and each X_t is a mean over futures branched off one history.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims

DELTA = 0.01


def run(quick: bool) -> claims.Finding:
    bandits = gril.envs.bandits(0.45 + 0.15 * np.eye(3))
    agent, discount = gril.agents.Thompson(), gril.discounts.Geometric(0.9)
    at = np.geomspace(1, 3000 if quick else 30_000, 12).round()
    gaps = gril.measures.value_gaps(
        bandits, agent, discount=discount, at=at, runs=128 if quick else 1024, branches=128
    )
    chance = claims.of_rows(gril.measures.exceedance(gaps, DELTA))
    averages = gril.measures.cesaro_gaps(
        bandits, agent, discount=discount, at=at, samples=4 if quick else 32, runs=32, branches=64
    )["cesaro_gap"][0]

    figure, (left, right) = claims.panels(
        ("step $t$", f"$P(X_t > {DELTA})$"), ("step $t$", "each run's Cesàro average")
    )
    claims.draw(left, gaps["t"], chance)
    left.set(xscale="log")
    right.loglog(averages["t"], averages.T, color=claims.COLOURS[0], linewidth=0.5)
    last, noise = averages[:, -1], gaps["noise"].max().item()
    checks = [
        claims.below(f"The last P(X_t > {DELTA})", chance.at(-1), 0.05, "tends to 0"),
        claims.observed("The largest standard error of an X_t from branching", f"{noise:.2g}"),
        claims.observed("The largest of 32 last Cesàro averages", f"{last.max():.3g}", "open"),
    ]
    return claims.Finding(figure, checks)

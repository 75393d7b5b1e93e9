"""F vanishes on-policy, and D bounds the difference of values

F_m is the posterior's mean total variation distance from the mixture over the next steps. Its mean
tends to 0 along the agent's own histories. And two values that are cut off at step m differ by at
most D_m times the span of the rewards, here 1. The class is eight chains, with γ = 0.7.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool) -> claims.Finding:
    chains, agent = gril.envs.chain(members=8), gril.agents.Thompson()
    discount, runs = gril.discounts.Geometric(0.7), 64 if quick else 512
    at = np.geomspace(1, 3000 if quick else 30_000, 10).round()
    shifts = gril.measures.posterior_shifts(
        chains, agent, discount=discount, at=at, lookahead=13, runs=runs, branches=128
    )
    shift = claims.over_runs(shifts["posterior_shift"][0].to_numpy())
    figure, (left, right) = claims.panels(
        ("step $t$", "mean $F_{t+12}$"), ("$D_{t+3}$", "difference of values, in size")
    )
    claims.draw(left, shifts["t"], shift)
    left.set(xscale="log")

    excess = []
    for other, label in (("truth", "the same policy"), ("random", "against a random policy")):
        found = gril.measures.distances(
            chains,
            agent,
            discount=discount,
            at=[1, 3, 10, 30, 100],
            lookahead=4,
            policies=("truth", other),
            runs=runs,
        )
        distance, difference = found["distance"], abs(found["value_difference"])
        right.plot(distance.values.flat, difference.values.flat, ".", markersize=2, label=label)
        excess.append((difference - distance).max().item())
    right.axline((0, 0), slope=1, color="black", linestyle=":", label="the bound")
    right.set(xlim=(0, 1), ylim=(0, 1))
    right.legend(frameon=False, fontsize=8, loc="upper left")
    largest = claims.exactly(max(excess))
    checks = [
        claims.below("The last mean F", shift.at(-1), shift.mean[0] / 20, "tends to 0"),
        claims.below("The most that a difference exceeds D by", largest, 1e-12, "0 or less"),
    ]
    return claims.Finding(figure, checks)

"""Recoverability

A class is recoverable if the first t − 1 actions come to matter ever less to the optimal value at
step t. A river is so under a growing horizon, and not under a geometric discount. A trap is never
so: there the value gap vanishes, because nothing can be done any more, while the regret is linear.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool) -> claims.Finding:
    figure, (left, middle, right) = claims.panels(
        ("step $t$", "recoverability gap"),
        ("step $t$", "regret in the trap"),
        ("step $t$", "mean value gap in the trap"),
    )
    at = np.geomspace(10, 10**4 if quick else 10**5, 9).round()
    river, growing = gril.envs.river_swim(members=1), gril.discounts.ExpSqrt()
    cases = {
        "river, geometric 0.95": (river, gril.discounts.Geometric(0.95)),
        "river, exp_sqrt": (river, growing),
        "trap, exp_sqrt": (gril.envs.trap(), growing),
    }
    shares = []
    for label, (environments, discount) in cases.items():
        found = gril.measures.recoverability_gaps(environments, discount=discount, at=at)
        gap = found["recoverability_gap"][0].to_numpy()
        claims.draw(left, at, claims.exactly(gap), label)
        shares.append(claims.exactly(gap[-1] / gap.max()))
    left.set(xscale="log")

    result = gril.simulate(
        gril.envs.trap(),
        gril.agents.Thompson(),
        discount=growing,
        steps=at[-1],
        truth=0,
        metrics=["value_gap"],
    )
    value_gap = claims.curve(result, "value_gap")
    claims.draw(middle, result["t"], claims.curve(result, "regret"))
    claims.draw(right, result["t"], value_gap)
    right.set(xscale="log")
    exponent = claims.of_rows(gril.measures.growth_exponent(result)).at(0)
    share = "the last recoverability gap, as a share of the largest,"
    checks = [
        claims.above(f"Geometric river: {share}", shares[0], 0.5, "stays"),
        claims.below(f"exp_sqrt river: {share}", shares[1], 0.5, "tends to 0"),
        claims.above(f"Trap: {share}", shares[2], 0.5, "stays"),
        claims.above("Trap: the regret's growth exponent", exponent, 0.95, "1"),
        claims.below(
            "Trap: the last E X_t", value_gap.at(-1), value_gap.mean[0] / 20, "tends to 0"
        ),
    ]
    return claims.Finding(figure, checks)

"""Sublinear regret

In a recoverable class, under a discount with a slowly growing horizon such as exp(−√t) / √t, an
agent that is optimal in mean has sublinear regret. That covers Thompson sampling and the informed
policy. The class is 16 rivers. The paper's formula for this discount's horizon lacks a factor 2.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool, agents: dict[str, gril.agents.Agent] | None = None) -> claims.Finding:
    agents = agents or {"thompson": gril.agents.Thompson(), "informed": gril.agents.Informed()}
    discount = gril.discounts.ExpSqrt()
    result = gril.simulate(
        gril.envs.river_swim(members=16),
        agents,
        discount=discount,
        steps=30_000 if quick else 300_000,
        runs=512 if quick else 32_768,  # a few runs carry much of the late regret
    )
    figure, (left, right) = claims.panels(("step $t$", "regret"), ("step $t$", "regret per step"))
    exponents, t = claims.of_rows(gril.measures.growth_exponent(result)), result["t"].to_numpy()
    checks = []
    for i, label in enumerate(agents):
        regret = claims.curve(result, "regret", i)
        claims.draw(left, t, regret, label)
        claims.draw(right, t, claims.Estimate(*np.divide(regret, t)), label)
        what = f"{label}: the growth exponent over the last tenfold of steps"
        checks.append(claims.below(what, exponents.at(i), 0.8, "below 1"))
    left.set(xscale="log")
    right.set(xscale="log")

    root, log, horizon = 100, np.log(0.01), discount.horizon(10_000, 0.01)
    formula = -2 * root * log + log**2
    verdict = claims.HOLDS if abs(horizon - formula) < 1 else claims.FAILS
    what = "H_t(ε) at t = 10⁴ and ε = 0.01 is within 1 of −2√t ln ε + (ln ε)²"
    paper = f"{-root * log + log**2:.1f}"
    checks.append(claims.Check(what, str(horizon), f"{formula:.1f}", verdict, paper))
    return claims.Finding(figure, checks)

"""Optimality in mean

The main theorem: in any countable class that holds the truth, Thompson sampling's mean value gap
E X_t tends to 0. Here it runs on MDPs, on non-Markov machines and on POMDPs, with γ = 0.9.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool, agent: gril.agents.Agent | None = None) -> claims.Finding:
    classes = {
        "MDPs (chain)": gril.envs.chain(members=8),
        "machines (echo)": gril.envs.echo(members=4),
        "POMDPs (tiger)": gril.envs.tiger(members=3),
    }
    figure, axes = claims.panels(*[("step $t$", "mean value gap")] * 3)
    checks = []
    for ax, (name, environments) in zip(axes, classes.items(), strict=True):
        result = gril.simulate(
            environments,
            agent or gril.agents.Thompson(),
            discount=gril.discounts.Geometric(0.9),
            steps=1000 if quick else 10_000,
            runs=512 if quick else 8192,
            metrics=["value_gap"],
        )
        gap = claims.curve(result, "value_gap")
        claims.draw(ax, result["t"], gap)
        ax.set(xscale="log", title=name)
        what = f"{name}: the last E X_t, as a share of the largest,"
        share = claims.Estimate(*np.divide(gap.at(-1), gap.mean.max()))
        checks.append(claims.below(what, share, 0.1, "tends to 0"))
    return claims.Finding(figure, checks)

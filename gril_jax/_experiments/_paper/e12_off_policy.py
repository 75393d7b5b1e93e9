"""Off-policy prediction

Thompson sampling explores only for reward, so it learns to predict on-policy alone. BayesExp also
seeks information. Two bandits agree on the best arm and pay 0.2 or 0.6 on the other, so the truth's
one-step distance from the mixture on that arm starts at 0.2.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims


def run(quick: bool) -> claims.Finding:
    agents = {
        "Thompson sampling": gril.agents.Thompson(),
        "BayesExp": gril.agents.BayesExp(depth=3),
    }
    figure, (ax,) = claims.panels(("step $t$", "mean $D(μ, ξ)$ on the other arm"))
    last = []
    for label, agent in agents.items():
        found = gril.measures.distances(
            gril.envs.bandits([[0.8, 0.2], [0.8, 0.6]]),
            agent,
            discount=gril.discounts.Geometric(0.9),
            at=np.geomspace(1, 3000 if quick else 100_000, 16).round(),
            lookahead=1,
            policies=([0, 1], [0, 1]),
            branches=4,
        )
        distance = claims.over_runs(found["distance"][0].to_numpy())
        claims.draw(ax, found["t"], distance, label)
        last.append(distance.at(-1))
    ax.set(xscale="log")
    checks = [
        claims.equal("Thompson sampling: the last distance", last[0], 0.2),
        claims.below("BayesExp: the last distance", last[1], 0.02, "tends to 0"),
    ]
    return claims.Finding(figure, checks)

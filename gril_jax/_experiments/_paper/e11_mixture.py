"""The mixture as a member of its own class

Thompson sampling's Bayes value depends on its prior. Add the mixture ξ to the class as one more
member: ξ itself does not change, yet as that member's prior nears 1 the value approaches the
Bayes-optimal one. The class is four needle bandits, written as POMDPs whose hidden state is the
needle's place. The optimum is the safe arm's 0.93.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims

N, SAFE = 4, 0.93


def run(quick: bool) -> claims.Finding:
    weights = np.array([0, 0.5, 0.9, 0.999] if quick else [0, 0.25, 0.5, 0.75, 0.9, 0.99, 0.999])
    needles = gril.envs.pomdps(
        transitions=np.tile(np.eye(N)[:, None], (1, 1, N + 1, 1)),
        observations=np.ones((1, N + 1, N, 1)),
        rewards=[np.column_stack([np.full(N, SAFE), np.eye(N)])],
        start=[*np.eye(N), np.full(N, 1 / N)],
        prior=[1] * N + [0],
    )
    agents = {str(w): gril.agents.Thompson(prior=[(1 - w) / N] * N + [w]) for w in weights}
    value = claims.of_rows(
        gril.measures.bayes_value(needles, agents, discount=gril.discounts.Geometric(0.9))
    )
    figure, (ax,) = claims.panels(("prior of the member ξ", "Bayes value"))
    claims.draw(ax, weights, value, "Thompson sampling", marker="o")
    claims.draw(ax, weights, claims.exactly(0 * weights + SAFE), "the optimum", linestyle=":")
    checks = [
        claims.below("The value without that member", value.at(0), SAFE - 0.1, "far below 0.93"),
        claims.above("The value at prior 0.999", value.at(-1), SAFE - 0.005, "tends to 0.93"),
    ]
    return claims.Finding(figure, checks)

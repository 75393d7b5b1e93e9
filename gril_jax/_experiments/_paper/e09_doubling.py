"""Sublinear regret without optimality

The converse of the regret theorem is false. Two arms pay 0 and 1, and the policy pulls the bad one
at steps 1, 2, 4, 8, …. Its regret is ⌊log₂ t⌋ + 1, yet X_t ≥ 1 − γ at each of those steps.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims

GAMMA = 0.9


class Doubling(gril.agents.Agent):
    def prepare(self, problem: gril.agents.Problem) -> gril.agents.Actor:
        return DoublingActor()


class DoublingActor(gril.agents.Actor):
    def start(self, percept: Any, key: Any) -> None:
        return None

    def act(self, memory: None, t: Any, key: Any) -> tuple[None, Any]:
        return None, jnp.minimum(t & (t - 1), 1)


def run(quick: bool) -> claims.Finding:
    powers = 2 ** np.arange(13 if quick else 18)
    t = np.union1d(powers, np.geomspace(1, powers[-1], 200).round())
    result = gril.simulate(
        gril.envs.bandits([[0, 1]]),
        Doubling(),
        discount=gril.discounts.Geometric(GAMMA),
        steps=t[-1],
        runs=2,
        checkpoints=t,
        metrics=["value_gap"],
    )
    regret, gap = claims.curve(result, "regret"), claims.curve(result, "value_gap")
    figure, (left, right) = claims.panels(("step $t$", "regret"), ("step $t$", "value gap"))
    left.semilogx(t, regret.mean, drawstyle="steps-post")
    right.semilogx(t, gap.mean)
    right.axhline(1 - GAMMA, color="black", linestyle=":")
    error = claims.exactly(np.abs(regret.mean - np.floor(np.log2(t)) - 1).max())
    least = claims.exactly(gap.mean[np.isin(t, powers)].min())
    checks = [
        claims.below("The regret's largest distance from ⌊log₂ t⌋ + 1", error, 1e-9, "0"),
        claims.above("The least X_t at a power of 2", least, 1 - GAMMA - 1e-9, "at least 1 − γ"),
    ]
    return claims.Finding(figure, checks)

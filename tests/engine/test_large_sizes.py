"""Large problems end, with the default options and devices, in a process with a time limit."""

import pytest

from gril_jax._experiments._build import AGENTS
from tests.support import script

DEFAULTS = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "false", "XLA_FLAGS": ""}
ARMS = "gril.envs.one_best_arm(arms=100)"
STATES = "gril.envs.river_swim(members=4, states=100)"
FEATURES = "gril.envs.linear_bandits(arms=100, dimension=100)"
ON_ARMS = "beta_thompson gaussian_thompson ucb1 kl_ucb epsilon_greedy gittins"
CLASSES = dict.fromkeys(AGENTS, STATES) | dict.fromkeys(ON_ARMS.split(), ARMS)
CLASSES |= {"linear_thompson": FEATURES, "lin_ucb": FEATURES}
CLASSES["context_psrl"] = (
    "gril.envs.river_swim(members=4, states=10)"  # whose contexts are hundreds
)
JOBS = [(kind, made) for kind, made in CLASSES.items()]
JOBS += [("psrl", "gril.envs.gridworld()"), ("thompson", "gril.envs.random_mdps(80, 2)")]


@pytest.mark.parametrize("share", range(6))
def test_every_agent_at_a_large_size(share):
    lines = [
        f"print(gril.simulate({made}, gril.agents.{AGENTS[kind].__name__}(), steps=200, runs=16, "
        "discount=gril.discounts.Geometric(0.95))['regret'].notnull().all().item())"
        for kind, made in JOBS[share::6]
    ]
    assert script("\n".join(lines), **DEFAULTS).split() == ["True"] * len(lines)


def test_a_users_agent_that_solves_large_systems():
    """JAX's LAPACK calls on a batch wait for ever if each core makes one at once."""
    text = """
        import jax, jax.numpy as jnp

        class Solving(gril.agents.Actor):
            def start(self, percept, key):
                return jnp.eye(90) + jax.random.uniform(key, (90, 90)) / 90

            def act(self, matrix, t, key):
                values = jnp.linalg.solve(matrix, jax.random.normal(key, (90,)))
                return matrix + 1e-6 * jnp.outer(values, values), values[:2].argmax()

        class Mine(gril.agents.Agent):
            def prepare(self, problem):
                return Solving()

        print(gril.simulate(gril.envs.bandits([0.3, 0.6]), Mine(), steps=100, runs=64).sizes["run"])
    """
    assert script(text, 60, **DEFAULTS) == "64\n"

"""The main workloads. Each is read once, at its end."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import gril_jax as gril
from gril_jax._study._execute import Pool, complete, prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._study import Study
from gril_jax.agents import BetaThompson, Psrl, Thompson
from gril_jax.discounts import ExpSqrt, Geometric


class Job(NamedTuple):
    environments: Any
    agent: Any
    discount: Any
    steps: int
    runs: int
    truth: int | str
    baseline: str  # its function in `loops`, and in `vectorised` if it has one there

    def study(self, kernel: str = "auto", **changes: Any) -> Study:
        """`kernel` may be the name of any."""
        settings = {"steps": self.steps, "runs": self.runs, "truth": self.truth, "checkpoints": []}
        given = Experiment.of(
            self.environments, self.agent, discount=self.discount, **settings | changes
        )
        return prepare(dataclasses.replace(given, kernel=kernel))

    def simulate(self, **changes: Any) -> xr.Dataset:
        return complete(self.study(**changes), Pool())


def random_machines(members: int) -> Any:
    rng, shape = np.random.default_rng(0), (members, 8, 2, 3)
    percepts = rng.dirichlet(np.ones(3), shape[:-1])
    return gril.envs.machines(percepts, rng.integers(8, size=shape), [0, 0.5, 1])


def workloads() -> dict[str, Job]:
    envs, usual = gril.envs, Geometric(0.95)
    rivers, arms = envs.river_swim(members=256), envs.bandits([[0.5] + [0.4] * 9])
    episodes = envs.standard_river_swim(episode_length=20)
    aixi = gril.agents.Bayes(depth=6, simulations=600)
    first = Thompson(ties="first")  # the baseline follows one shortest path
    return {
        "mdps": Job(rivers, Thompson(), usual, 30_000, 16_384, 161, "mdps"),
        "mdps_exp_sqrt": Job(rivers, Thompson(), ExpSqrt(), 30_000, 16_384, 161, "mdps"),
        "every_step": Job(rivers, Thompson(epoch_length=1), usual, 3000, 4096, 161, "mdps"),
        "machines": Job(random_machines(256), Thompson(), usual, 3000, 4096, 0, "machines"),
        "pomdps": Job(envs.tiger(members=16), Thompson(), usual, 5000, 8192, 8, "tigers"),
        "gridworld": Job(envs.gridworld(), first, Geometric(0.99), 30_000, 8192, 40, "mdps"),
        "uct": Job(envs.gridworld(), aixi, Geometric(0.99), 50, 256, 10, "uct"),
        "beta_thompson": Job(arms, BetaThompson(), None, 5000, 2048, 0, "beta_thompson"),
        "psrl": Job(episodes, Psrl(), None, 10_000, 2048, 0, "psrl"),
    }


def baselines() -> dict[str, Job]:
    agents, arms = gril.agents, gril.envs.one_best_arm()
    river, episodes = (gril.envs.standard_river_swim(episode_length=x) for x in (None, 20))
    echo = gril.envs.echo(members=3, noise=0.1)
    trees = agents.ContextTree(depth=2)
    eager = agents.QLearning(initial=20.0)
    ucbvi, rlsvi = agents.Ucbvi(constant=0.1, ties="first"), agents.Rlsvi(noise=0.1)  # as in NumPy
    return {
        "epsilon_greedy": Job(arms, agents.EpsilonGreedy(), None, 5000, 4096, 0, "epsilon_greedy"),
        "q_learning": Job(river, eager, Geometric(0.95), 5000, 4096, 0, "q_learning"),
        "ucbvi": Job(episodes, ucbvi, None, 5000, 2048, 0, "estimating"),
        "rlsvi": Job(episodes, rlsvi, None, 5000, 2048, 0, "estimating"),
        "context_psrl": Job(echo, agents.ContextPsrl(), Geometric(0.9), 5000, 256, 1, "contexts"),
        "context_tree": Job(gril.envs.cheese_maze(), trees, Geometric(0.9), 10_000, 32, 0, "trees"),
        "context_tree_kuhn": Job(
            gril.envs.kuhn_poker(), trees, Geometric(0.9), 10_000, 32, 0, "trees"
        ),
    }


class Uniform:
    def sample(self, key):
        return jax.random.uniform(key)

    def log_prob(self, x):
        return jnp.where((x > 0) & (x < 1), 0, -jnp.inf)


def one_current(x):
    """A river of six states and one parameter."""
    probs = jnp.array([[[1, 0, 0], [0.4 * (1 - x), 0.6 - 0.2 * x, 0.6 * x]]])
    reward = np.zeros((6, 2, 1))
    reward[0, 0], reward[-1, 1] = 0.05, 1
    return gril.functional.Mdp(
        probs, np.clip(np.arange(6)[:, None, None] + [-1, 0, 1], 0, 5), reward
    )


def continuous() -> dict[str, Job]:
    """Each run draws a truth of its own."""
    envs, agents = gril.envs, gril.agents
    arms = envs.random_gaussian_bandits(10)
    fixed = envs.linear_bandits(np.random.default_rng(0).normal(size=(50, 10)) / np.sqrt(10))
    fresh = envs.linear_bandits(arms=50, dimension=10)
    linear, rivers = agents.LinearThompson(), envs.parametric(one_current, Uniform())
    return {
        "gaussian": Job(arms, agents.GaussianThompson(), None, 5000, 4096, "prior", "gaussian"),
        "linear": Job(fixed, linear, None, 2000, 2048, "prior", "linear"),
        "linear_fresh": Job(fresh, linear, None, 1000, 1024, "prior", "linear"),
        "parametric": Job(rivers, Thompson(), Geometric(0.95), 10_000, 1024, "prior", ""),
    }


def larger_psrl() -> dict[str, Job]:
    def river(states: int, steps: int, runs: int) -> Job:
        moves = np.clip(np.arange(states)[:, None] + [-1, 0, 1], 0, states - 1)
        transitions = np.array([[1, 0, 0], [0.05, 0.6, 0.35]]) @ np.eye(states)[moves]
        rewards = np.zeros((states, 2))
        rewards[0, 0], rewards[-1, 1] = 0.005, 1
        made = gril.envs.mdps(transitions[None], rewards, episode_length=20)
        return Job(made, Psrl(), None, steps, runs, 0, "psrl")

    return {"psrl_60": river(60, 2000, 128), "psrl_500": river(500, 200, 16)}


def features_of(job: Job) -> tuple[np.ndarray, int, int]:
    """Of a linear bandit: its fixed features, which are empty if it has none, and their shape."""
    recipe = job.environments.recipe
    fixed = recipe.get("features", np.empty((0, recipe.get("dimension", 0))))
    return fixed, recipe.get("arms", len(fixed)), fixed.shape[1]

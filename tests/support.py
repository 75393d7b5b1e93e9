"""What several test files share."""

import functools
import os
import subprocess
import sys
import textwrap

import jax
import numpy as np

import gril_jax as gril
from tests import oracle

METRICS = ["regret", "realised_regret", "total_reward", "posterior_truth", "posterior_entropy"]


def random_mdps(seed, members=3, states=3, actions=2, zeros=0.25):
    """Transitions [M, S, A, S], some of them 0, and rewards [1, S, A, S] that members share."""
    rng = np.random.default_rng(seed)
    transitions = rng.dirichlet(np.ones(states), (members, states, actions))
    largest = transitions == transitions.max(axis=-1, keepdims=True)
    transitions *= largest | (rng.random(transitions.shape) >= zeros)
    rewards = rng.integers(-2, 6, (1, states, actions, states)).astype(float)
    return transitions / transitions.sum(axis=-1, keepdims=True), rewards


def random_machines(seed, switch_at=((2, 5), (4, 4), (1, 30))):
    """The arguments of `machines`, and the same members for the oracle."""
    rng = np.random.default_rng(seed)
    shape = (len(switch_at), len(switch_at[0]) + 1, 3, 2, 3)
    percepts = rng.dirichlet(np.ones(3), shape[:-1])
    percepts[percepts < 0.12] = 0
    percepts /= percepts.sum(axis=-1, keepdims=True)
    moves, rewards, start = (
        rng.integers(3, size=shape),
        [0, -1, 2.5],
        rng.integers(3, size=shape[0]),
    )
    members = [
        oracle.Machine(percepts[m], moves[m], rewards, start[m], switch_at[m])
        for m in range(shape[0])
    ]
    names = ("percepts", "next_state", "rewards", "start", "switch_at")
    return dict(zip(names, (percepts, moves, rewards, start, switch_at), strict=True)), members


def random_pomdps(seed, members=1, states=3, seen=False):
    """The arguments of `pomdps`, and the same members for the oracle. Guessing the state pays."""
    rng = np.random.default_rng(seed)
    transitions = 0.7 * np.eye(states)[:, None] + 0.3 * rng.dirichlet(
        [0.5] * states, (members, states, 2)
    )
    observations = rng.dirichlet([0.7, 0.7], (members, 2, states))
    observations[-1, 1] = np.eye(2)[np.arange(states) % 2] if members > 1 else observations[-1, 1]
    rewards = np.zeros((members, states, 2, 1, 1))
    rewards[:, 0, 0], rewards[:, 1:, 0], rewards[:, :, 1] = 2, -2, -0.25
    start = rng.dirichlet(np.ones(states), members)
    tables = {
        "transitions": transitions,
        "observations": observations,
        "rewards": rewards,
        "start": start,
    }
    exact = [oracle.Pomdp(*(x[m] for x in tables.values()), seen) for m in range(members)]
    return tables | {"rewards_seen": seen}, exact


def as_pomdps(transitions, rewards):
    """The MDPs as POMDPs that show the state."""
    _, states, actions, _ = transitions.shape
    observations = np.tile(np.eye(states), (1, actions, 1, 1))
    return gril.envs.pomdps(transitions, observations, rewards[..., None], np.eye(states)[0])


def as_machines(transitions, rewards):
    """The MDPs as machines whose percept is (next state, reward), in the MDP form's order."""
    states, paid = transitions.shape[1], np.unique(rewards)
    percepts = transitions[..., None] * (rewards[..., None] == paid)
    next_state = np.repeat(np.arange(states), len(paid))[None, None, None]
    flat = percepts.reshape(*transitions.shape[:3], -1)
    return gril.envs.machines(flat, next_state, np.tile(paid, states))


class Coins(gril.envs.Model):
    """A user's own bandit, whose arms pay `prize` or nothing."""

    means: np.ndarray
    prize: float = 1.0
    members, actions = 1, 2

    def reset(self, member, key):
        return (), gril.envs.Percept()

    def step(self, member, world, t, action, key):
        wins = jax.random.uniform(key) < self.means[action]
        return world, gril.envs.Percept(reward=self.prize * wins)

    def expected_reward(self, member, world, t, action):
        return self.prize * self.means[action]

    def action_gap(self, member, world, t, action):
        return self.prize * (self.means.max() - self.means[action])


@functools.cache
def classes_of_each_kind():
    """By the columns of the manual's table."""
    envs = gril.envs
    return {
        "Bernoulli": envs.bandits([[0.8, 0.3], [0.5, 0.5]]),
        "Gaussian": envs.gaussian_bandits([[0.8, 0.3], [0.2, 0.6]]),
        "MDPs": envs.chain(members=3, states=3),
        "Machines": envs.echo(members=2),
        "POMDPs": envs.tiger(members=2),
        "Random Bernoulli": envs.random_bandits(3),
        "Random Gaussian": envs.random_gaussian_bandits(3),
        "Linear": envs.linear_bandits(arms=3, dimension=2),
        "Random MDPs": envs.random_mdps(2, 2, episode_length=3),
        "Parametric": envs.random_river_swim(states=2, particles=8, moves=1),
        "Your bandit": envs.custom(Coins(np.array([0.3, 0.6]))),
    }


def assert_mean(values, exact, slack=1e-9):
    """The mean over runs is within 4 standard errors of `exact`."""
    mean = values.mean("run", skipna=False).to_numpy().squeeze()
    stderr = values.std("run").to_numpy().squeeze() / np.sqrt(values.sizes["run"])
    assert np.all(np.abs(mean - exact) <= 4 * stderr + slack), (values.name, mean, exact, stderr)


def assert_same_runs(first, second, metrics=METRICS):
    """Run by run, the same rewards, and the other metrics the same to rounding."""
    np.testing.assert_array_equal(first["total_reward"], second["total_reward"])
    for metric in (x for x in metrics if x in first or x in second or "posterior" not in x):
        np.testing.assert_allclose(first[metric], second[metric], rtol=1e-9, atol=1e-9)


def command(*arguments):
    return [sys.executable, "-m", "gril_jax", *map(str, arguments)]


def script(text, seconds=150, **env):
    """What some Python prints in a process of its own, where a hang or a crash is a failure."""
    head = "import warnings, gril_jax as gril; warnings.simplefilter('ignore')\n"
    done = subprocess.run(
        [sys.executable, "-c", head + textwrap.dedent(text)],
        capture_output=True,
        text=True,
        timeout=seconds,
        env=os.environ | env,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def in_subprocess(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


AWKWARD_AGENT = r"_a_b & 50% $\x^{$ | <b>*ε*"

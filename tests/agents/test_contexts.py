"""context_psrl, against the closed form of its posterior and against plain NumPy."""

from collections import Counter

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.special import gammaln, softmax

import gril_jax as gril
from benchmarks.plain_contexts import context_psrl, plan
from gril_jax._base._timelines import windows
from gril_jax._compiling._jit import jit
from gril_jax.agents import ContextPsrl
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.planning._tabular._sampled import DrawnMdp
from tests.support import assert_mean

USUAL = Geometric(0.6)
ECHO = gril.envs.echo(members=1, noise=0.1)


def closed_form(actions, percepts, size, depth, c):
    """The posterior, from each context and action's Dirichlet-multinomial likelihood."""
    pairs, logs = [(0, 0)] * depth + list(zip(actions, percepts, strict=True)), []
    for k in range(depth + 1):
        rows = [(*pairs[t - k : t], pairs[t][0]) for t in range(depth, len(pairs))]
        cells = Counter(zip(rows, percepts, strict=True)).values()
        seen = sum(gammaln(n + c) - gammaln(c) for n in cells)
        visited = sum(gammaln(n + size * c) - gammaln(size * c) for n in Counter(rows).values())
        logs.append(seen - visited - k * np.log(2))
    return softmax(logs)


@pytest.mark.parametrize(
    ("made", "percepts", "discount", "delay"),
    [
        (gril.envs.tiger(members=1), [(o, r) for o in (0, 1) for r in (-100, -1, 10)], USUAL, 0),
        (
            gril.envs.standard_river_swim(episode_length=4),
            [(0, 0), (0, 0.005), (1, 0), (2, 0), (3, 0), (4, 0), (4, 1), (5, 0), (5, 1)],
            ExpSqrt(),
            3,
        ),
    ],
    ids=["a POMDP", "an MDP in episodes, late"],
)
def test_its_posterior_has_the_closed_form(made, percepts, discount, delay):
    agent = ContextPsrl(depth=1, concentration=0.3)
    run = gril.trace(made, agent, discount=discount, steps=40, feedback={"delay": delay}).isel(
        agent=0
    )
    seen = [percepts.index(x) for x in zip(run["observation"], run["reward"], strict=True)]
    for t in 5, 40:
        actions = run["action"].values[: t - delay].tolist()
        exact = closed_form(actions, seen[: t - delay], len(percepts), 1, 0.3)
        np.testing.assert_allclose(run["representation_posterior"].sel(t=t), exact, rtol=1e-9)
    figure = gril.plot(run)
    assert [len(ax.lines) for ax in figure.axes if ax.get_legend()] == [2]
    plt.close(figure)


def test_it_learns_as_plain_numpy_does(optimised):
    agents = {"two": ContextPsrl(depth=2), "none": ContextPsrl(depth=0)}
    run = {"steps": 120, "runs": 2000, "checkpoints": [20, 60]}
    result = gril.simulate(ECHO, agents, discount=USUAL, **run).squeeze("truth")
    draws = gril.agents.Problem(ECHO, USUAL, 120).epochs().starts(120)
    form = ECHO.form
    machine = form.probs[0, 0], form.next_state[0, 0], form.reward.ravel()
    totals, posterior = context_psrl(
        *machine, depth=2, gamma=0.6, draws_at=draws, steps=120, runs=2000
    )
    two = result.sel(agent="two")
    assert_mean(two["total_reward"] - totals[:, result["t"] - 1], 0)
    assert_mean(two["representation_posterior"].sel(t=120) - posterior, 0)
    alone = result["representation_posterior"].sel(agent="none", t=120, run=0)
    np.testing.assert_array_equal(alone, [1, np.nan, np.nan])


def test_it_plans_as_value_iteration_does(x64):
    """Sparse laws mix slowly, and their best actions are often not the greedy ones."""
    laws = np.random.default_rng(0).dirichlet([0.1] * 4, (6, 64, 2))
    rewards, problem = np.array([0, 1, 0.2, 0.5]), gril.agents.Problem(ECHO, Geometric(0.95), 9)
    replan = windows(ContextPsrl(depth=2).prepare(problem), 1)[0].use.plans[2]

    def policy(probs):
        return replan.policy_for(DrawnMdp(probs, probs @ rewards), 1, jax.random.key(0), mixes=True)

    best = plan(laws, rewards, 0.95)
    np.testing.assert_array_equal(jit(jax.vmap(policy))(laws), best)
    assert np.mean(best != (laws @ rewards).argmax(axis=-1)) > 0.1


def test_tables_of_the_last_pair_are_the_same_agent_as_depth_1(x64):
    last_pair = np.tile(np.arange(8).reshape(2, 4), (8, 1, 1))
    agents = ContextPsrl(depth=1), ContextPsrl(representations=[np.zeros((1, 2, 4)), last_pair])
    actors = (windows(x.prepare(gril.agents.Problem(ECHO, USUAL, 9)), 1)[0] for x in agents)
    jax.tree.map(np.testing.assert_array_equal, *actors)


@pytest.mark.parametrize(
    ("made", "settings", "message"),
    [
        (ECHO, {"depth": 9}, r"\(2 actions × 4 percepts\)\^9 .* is the percepts\. Use depth = 5"),
        (gril.envs.bandits([0.5] * 40), {}, "largest factor is the actions. Use depth = 2"),
        (gril.envs.tiger(rewards_seen=False), {}, "needs rewards in its percepts"),
        (gril.envs.gaussian_bandits([0, 1]), {}, "needs a model that lists outcomes"),
        (ECHO, {"representations": [np.zeros((1, 2, 3))]}, r"must be \[S, A, E\] = \[1, 2, 4\]"),
        (ECHO, {"representations": [np.ones((1, 2, 4))]}, "a whole number from 0 to 0"),
        (ECHO, {"representations": [np.zeros((1, 2, 4))], "depth": 0}, "give one of them"),
    ],
)
def test_what_it_refuses(made, settings, message):
    with pytest.raises(gril.InputError, match=message):
        gril.simulate(made, ContextPsrl(**settings), discount=USUAL, steps=5)

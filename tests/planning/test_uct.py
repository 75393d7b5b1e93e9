"""ρUCT, against the exhaustive search."""

import json

import jax
import numpy as np
import pytest

import gril_jax as gril
from gril_jax import InputError, envs
from gril_jax._compiling._jit import jit
from gril_jax._compiling._xla import cpu_options
from gril_jax.agents import Bayes, BayesExp, Inq, KnowledgeSeeking
from gril_jax.discounts import Geometric
from gril_jax.planning import _search
from gril_jax.planning._uct import Uct
from tests.support import random_machines, random_mdps, random_pomdps

ALLOWED = np.array([[True, True], [False, True], [True, True]])
CLASSES = {
    "episodes": lambda: envs.mdps(*random_mdps(1), start=[0.5, 0, 0.5], episode_length=2),
    "forbidden": lambda: envs.mdps(*random_mdps(2), allowed=ALLOWED),
    "machines": lambda: envs.machines(**random_machines(0)[0]),
    "pomdps": lambda: envs.pomdps(**random_pomdps(3, members=2)[0]),
}


@pytest.mark.parametrize(
    ("name", "utility"),
    [
        *((x, "reward") for x in CLASSES),
        ("machines", "information"),
        ("episodes", "shannon"),
        ("pomdps", "square"),
    ],
)
def test_its_values_tend_to_those_of_expectimax(name, utility, x64, optimised):
    form, utility = CLASSES[name]().form, getattr(_search, utility)
    weights, shares = (
        np.random.default_rng(0).dirichlet(np.ones(form.members)),
        np.array([0.5, 0.3, 0.2]),
    )
    filter = form.start(form.reset(0, jax.random.key(0))[1])
    exact = np.asarray(gril.planning.expectimax(form, weights, filter, 1, shares, utility=utility))
    span = np.ptp(form.reward_range()) if utility is _search.reward else 1

    def error(simulations):
        """Of the best action, as a mean over eight searches."""
        search = jax.vmap(
            lambda x, key: x.action_values(weights, filter, 1, shares, utility, key), (None, 0)
        )
        values = jit(search, cpu_options(threads=False, barriers=True))(
            Uct.of(form, 3, simulations), jax.random.split(jax.random.key(1), 8)
        )
        np.testing.assert_array_less(
            np.mean(values, axis=0), exact + span * 3 / np.sqrt(simulations)
        )
        return abs(np.max(values, axis=1) - exact.max()).mean() / span

    few, many = error(100), error(400_000)
    assert many < 0.004 and many < few / 3


def test_a_long_search_takes_no_forbidden_action():
    made = envs.mdps(*random_mdps(2), allowed=ALLOWED)
    steps = gril.trace(
        made, Bayes(depth=40, simulations=5), discount=Geometric(0.9), steps=60, run=0
    )
    actions, arrived = steps["action"].values.ravel(), steps["observation"].values.ravel()
    assert (arrived[:-1] == 1).any() and ALLOWED[
        arrived[:-1].astype(int), actions[1:].astype(int)
    ].all()


def test_every_searching_agent_takes_simulations_and_says_that_it_has_no_bound():
    """One pull of the last arm tells the members apart."""
    hints = envs.bandits([[0.7, 0.3, 0.0], [0.3, 0.7, 1.0]])
    agents = {x.kind: x(depth=2, simulations=200) for x in (Bayes, KnowledgeSeeking, BayesExp, Inq)}
    result = gril.simulate(hints, agents, discount=Geometric(0.8), steps=3, runs=64, checkpoints=[])
    assert result["posterior_entropy"].sel(agent=["knowledge_seeking", "bayes_exp"]).max() < 1e-9
    for notes in json.loads(result.attrs["details"])["agents"].values():
        assert (notes["bound"], notes["simulations"]) == ("none", 200)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"simulations": 0}, "simulations is 0"),
        ({"depth": 17}, "without simulations it must be at most 16"),
        ({"depth": 6}, "With simulations"),
        ({"simulations": 10**6}, "its tree would hold"),
    ],
)
def test_bad_settings(settings, words):
    made = envs.mdps(*random_mdps(0, states=12, actions=3))
    with pytest.raises(InputError, match=words):
        gril.simulate(made, Bayes(**settings), discount=Geometric(0.9), steps=2)

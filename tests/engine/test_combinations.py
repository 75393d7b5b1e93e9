"""Any agent, on a class that it serves and with any options, takes the reference kernel's steps."""

import dataclasses
import random

import numpy as np
import pytest

import gril_jax as gril
from gril_jax._experiments._build import AGENTS
from gril_jax.agents import Problem
from gril_jax.agents._protocol._preparing import lacking
from gril_jax.discounts import ExpSqrt, Finite, Geometric
from tests.support import classes_of_each_kind

CLASSES = classes_of_each_kind()
OPTIONS = {
    "ties": ["first", "random"],
    "schedule": [None, "doubling", "return"],
    "epoch_length": [None, None, 1, 6],
    "selection": ["sampling", "vpi"],
    "reward_prior": [None, "normal_gamma"],
    "depth": [1],
    "work": [0],
}
DISCOUNTS = [Geometric(0.6), Geometric(0.6), ExpSqrt(), Finite(9), None]
METRICS = ["pulls", "draws", "optimal_actions", "refuted"]


def combination(number):
    """The agents in turn, and the samplers more often, each on a class that it serves."""
    rng = random.Random(number)
    kinds = [*AGENTS, *["thompson"] * 6, *["psrl"] * 3, "boss", "greedy"]
    kind = AGENTS[kinds[number % len(kinds)]]
    served = [k for k, x in CLASSES.items() if not lacking(kind(), Problem(x, None, 1))]
    keys = [field.name for field in dataclasses.fields(kind) if field.name in OPTIONS]
    settings = {key: rng.choice(OPTIONS[key]) for key in keys}
    settings.pop("epoch_length" if settings.get("schedule") else "", None)
    return kind(**settings), rng.choice(served), rng.choice(DISCOUNTS), rng.sample(METRICS, 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("number", range(1, 36, 3))
def test_a_combination_matches_the_reference(number, request):
    agent, name, discount, metrics = combination(number)
    if CLASSES[name].model.stated_noise():  # unoptimised, a float32 log varies with the block
        request.getfixturevalue("optimised")
    run = {"discount": discount, "steps": 14, "runs": 4, "checkpoints": [5], "metrics": metrics}
    fast = gril.simulate(CLASSES[name], agent, **run)
    plain = gril.simulate(CLASSES[name], agent, kernel="reference", **run)
    assert np.isfinite(fast["regret"]).all()
    for metric in (x for x in plain if "run" in plain[x].dims):
        np.testing.assert_allclose(fast[metric], plain[metric], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", AGENTS)
def test_an_agent_is_refused_on_a_class_that_lacks_what_it_needs(kind):
    agent = AGENTS[kind]()
    lacks = {name: lacking(agent, Problem(made, None, 1)) for name, made in CLASSES.items()}
    assert not all(lacks.values())
    for name in filter(lacks.get, lacks):
        with pytest.raises(gril.InputError, match=r"These agents serve this class: \w") as refusal:
            gril.simulate(CLASSES[name], agent, discount=Geometric(0.6), steps=2, runs=1)
        assert lacks[name] in str(refusal.value)

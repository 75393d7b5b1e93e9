"""The contract that every agent keeps, on every form that it serves."""

import jax
import numpy as np
import pytest

import gril_jax as gril
from gril_jax._base._timelines import windows
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine
from gril_jax._engine._run import Setup
from gril_jax._experiments._build import AGENTS
from gril_jax.agents import Problem
from gril_jax.agents._protocol._preparing import lacking
from gril_jax.metrics._behaviour import _may_have_posterior
from gril_jax.metrics._recording import Recorder
from tests.support import random_machines

CLASSES = {
    "mdps": gril.envs.bandits([[0.8, 0.3], [0.2, 0.6]]),
    "machines": gril.envs.machines(**random_machines(0)[0]),
    "pomdps": gril.envs.tiger(members=2),
    "models": gril.envs.gaussian_bandits([[0.8, 0.3], [0.2, 0.6]]),
}
LINEAR = gril.envs.linear_bandits(arms=3, dimension=2)
PROBLEMS = {
    form: Problem(made, gril.discounts.Geometric(0.7), 12) for form, made in CLASSES.items()
}
QUICK = {
    "context_psrl": {"depth": 1},
    "context_tree": {"depth": 1},
    "inq": {"depth": 2},
    "gittins": {"depth": 4},
    "bayes": {"work": 0},
    "bayes_exp": {"depth": 1},
    "knowledge_seeking": {"depth": 2},
}


SERVED = [
    (kind, form)
    for form, problem in PROBLEMS.items()
    for kind in AGENTS
    if not lacking(AGENTS[kind](), problem) or (kind.startswith("lin") and form == "models")
]


@pytest.mark.parametrize(("kind", "form"), SERVED)
def test_conformance(kind, form, x64):
    agent, problem = AGENTS[kind](**QUICK.get(kind, {})), PROBLEMS[form]
    if kind.startswith("lin"):
        problem = Problem(LINEAR, None, 12)
    actor = agent.prepare(problem)
    assert all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(windows(actor, 1)[0]))
    engine = Engine.of(
        Setup(
            problem.model,
            actor,
            (Recorder(actor, problem.model.members, problem.model.actions, 12),),
        ),
        "agent",
        Work(8),
    )

    def steps(streams, stops):
        state = engine.start(streams, (streams % 2).astype(np.int32))
        for stop in stops:
            state = engine.advance(state, stop)
        return engine.read(state)()

    # A run depends on its own stream alone, and not on where the engine stops.
    streams = np.arange(8, dtype=np.uint64)
    whole, pieces = steps(streams, [13]), steps(streams[:2:-1], [2, 3, 8, 13])
    for name in whole:
        np.testing.assert_array_equal(whole[name][:2:-1], pieces[name])
    assert set(np.unique(whole["action"])) <= set(range(problem.model.actions))
    if _may_have_posterior(actor):
        np.testing.assert_allclose(whole["posterior"].sum(axis=-1), 1)
        assert (whole["posterior"][streams, :, streams % 2] > 0).all()

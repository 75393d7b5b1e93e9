"""Agents that users write."""

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax.agents import Actor, Agent, Informed, Thompson
from gril_jax.discounts import Geometric

ARMS, RUN = gril.envs.bandits([[0.2, 0.5], [0.9, 0.9]]), {"steps": 300, "runs": 8, "truth": 0}


class Late(Actor):
    """Takes `action` at step 5, and otherwise arm 1."""

    action: np.ndarray

    def start(self, percept, key):
        return ()

    def act(self, memory, t, key):
        return memory, jnp.where(t == 5, self.action, 1)


class Given(Agent):
    def __init__(self, make):
        self.make = make

    def prepare(self, problem):
        return self.make(problem)


@pytest.mark.parametrize("action", [2, -1, 2**32, 0.5, np.nan])
@pytest.mark.parametrize("call", [gril.simulate, gril.trace])
def test_an_impossible_action_is_an_error(call, action):
    agents = {"mine": Given(lambda _: Late(np.array(action)))}
    with pytest.raises(gril.InputError, match=f"agents.mine: it took the action {action} by step"):
        call(ARMS, agents, steps=9)


def test_an_action_is_one_number_of_any_type():
    result = gril.simulate(ARMS, Given(lambda _: Late(np.array(0.0))), **RUN)
    np.testing.assert_allclose(result["regret"].sel(t=300), 0.3)
    trace = gril.trace(ARMS, Given(lambda _: Late(np.array(0.0))), steps=9, repeats=8)
    assert (trace["probability"].max("choice") == 1).all()
    with pytest.raises(gril.InputError, match=r"its action has shape \[1\]"):
        gril.simulate(ARMS, Given(lambda _: Late(np.array([0]))), **RUN)


def stubborn(agent):
    """`agent`, with a subclass of its actor that always pulls arm 0."""

    def make(problem):
        actor = agent.prepare(problem)

        class Stubborn(type(actor)):
            def act(self, memory, t, key):
                return memory, jnp.int32(0)

        return Stubborn(**vars(actor))

    return Given(make)


@pytest.mark.parametrize("agent", [Thompson(epoch_length=100), Informed()])
def test_a_subclass_keeps_its_overrides(agent):
    result = gril.simulate(ARMS, stubborn(agent), discount=Geometric(0.9), **RUN)
    np.testing.assert_allclose(result["regret"].sel(t=300), 0.3 * 300)


@pytest.mark.parametrize("agent", [Thompson(), gril.agents.Mdl()])
def test_a_subclass_does_not_branch_as_its_parent(agent):
    with pytest.raises(gril.InputError, match="cannot redraw"):
        gril.measures.value_gaps(ARMS, stubborn(agent), discount=Geometric(0.9), at=3)

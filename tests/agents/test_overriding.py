"""No shortcut skips a method that a subclass has overridden."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax._engine._choice import Work, choose
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from tests.agents.test_parts import Given, kernels
from tests.support import assert_same_runs

RIVERS = gril.envs.river_swim(members=32, states=4)
RUN = {"discount": gril.discounts.Geometric(0.9), "steps": 120, "runs": 16}
PARTS = {"sampler": ag.Sampler, "belief": ag.Members, "schedule": ag.InEpochs, "use": ag.FollowPlan}


def thompson_with(**parts):
    sampler, belief, schedule, use = (PARTS | parts).values()
    return Given(
        lambda x: sampler(belief(x.model, x.prior), schedule.of(x), use(x.plan)),
    )


def passing_on(base, name):
    """A subclass whose override of `name` does what the original does."""
    original = inspect.getattr_static(base, name)
    if isinstance(original, property):
        return type("Mine", (base,), {name: property(lambda self: original.fget(self))})
    return type("Mine", (base,), {name: lambda *args: original(*args)})


# An override of one of these offers that shortcut again.
OFFERS = {"pace", "specialised", "epoch_end", "counting", "acts_by_policy"}
METHODS = [
    (part, name)
    for part, base in PARTS.items()
    for name, x in inspect.getmembers_static(base)
    if isinstance(x, property) or inspect.isfunction(x)
    if not name.startswith("_") and name not in OFFERS
]


def chosen(agent, made=RIVERS):
    (setup,) = prepare(Experiment.of(made, agent, **RUN)).setups.values()
    kernel, specialised = choose(setup, Work(16))
    return kernel.name, specialised.actor


@pytest.mark.parametrize("part", PARTS)
def test_an_override_of_any_method_turns_the_shortcuts_off(part, x64):
    """The kernels that remain call the methods of a step, as the reference does."""
    assert chosen(thompson_with())[0] == "packed"
    for name in (name for owner, name in METHODS if owner == part):
        mine = passing_on(PARTS[part], name)
        kernel, actor = chosen(thompson_with(**{part: mine}))
        assert kernel not in ("packed", "lookups"), name
        assert type(actor if part == "sampler" else getattr(actor, part)) is mine, name


class Blind(ag.Members):
    def filter(self, place):
        return jnp.zeros_like(place)


class Lost(ag.Members):
    def locate(self, percept):
        return percept.state + 3


class Sooner(ag.InEpochs):
    def due(self, clock, t):
        return (t - 1) % 7 == 0


class Leading(ag.FollowPlan):
    """Follows the member that leads now, and not the one that was drawn."""

    def action(self, memory, t, key):
        return super().action(memory.replace(policy=memory.knowledge.log_weights.argmax()), t, key)


@pytest.mark.parametrize(
    ("made", "parts"),
    [
        (RIVERS, {"belief": Blind}),
        (RIVERS, {"belief": Lost}),
        (RIVERS, {"use": Leading}),
        (gril.envs.echo(members=3), {"schedule": Sooner}),
    ],
)
def test_the_default_kernel_takes_the_steps_of_an_override(made, parts):
    fast, plain = (
        gril.simulate(made, thompson_with(**parts), kernel=x, **RUN) for x in ("auto", "reference")
    )
    assert_same_runs(fast, plain)
    usual = gril.simulate(made, thompson_with(), **RUN)
    assert not np.array_equal(usual["total_reward"], fast["total_reward"])


def test_a_subclass_may_offer_a_shortcut_again():
    class Named(ag.Members):
        specialised = ag.Members.specialised

        def blank_draw(self):
            return super().blank_draw()

    assert kernels(gril.simulate(RIVERS, thompson_with(belief=Named), **RUN)) == ["packed"]


def test_a_belief_that_lags_catches_up_even_if_only_specialised_is_offered_again():
    class Mine(ag.Sampler):
        specialised = ag.Sampler.specialised

        def checked(self, problem):
            return self

    made = gril.envs.echo(members=3)
    assert type(chosen(thompson_with(sampler=Mine), made)[1].belief).__name__ == "Lagging"
    assert_same_runs(
        *(gril.simulate(made, thompson_with(sampler=x), **RUN) for x in (Mine, ag.Sampler))
    )

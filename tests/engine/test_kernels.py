"""Every kernel, compiled as it is shipped, takes the reference's steps and reads its numbers."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax._kernels import _choice
from gril_jax._kernels._counts import Counts
from gril_jax._study import _pool, _runner
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from gril_jax.agents import BetaThompson, Informed, Psrl, Thompson
from gril_jax.discounts import ExpSqrt, Geometric, Periodic
from gril_jax.envs import bandits, river_swim
from gril_jax.metrics import Last, Sum, Until
from tests.support import assert_same_runs, random_mdps

USUAL, LONG = Geometric(0.9), Thompson(epoch_length=600)
COUNTED = [
    "pulls",
    "draws",
    "states_visited",
    Sum("paid", lambda step: step.reward * (step.state + step.observation)),
    Until("high", lambda step: (step.state == 3) & (step.action == 1)),
    Last("latest", lambda step: step.t * step.action + step.state + step.resampled + step.reward),
]


def machines(states):
    rng, shape = np.random.default_rng(0), (40, states, 2, 3)
    percepts = rng.dirichlet(np.ones(3), shape[:-1])
    return gril.envs.machines(percepts, rng.integers(states, size=shape), [0, 0.5, 1])


# The class, the agent, the discount, the metrics, and the kernels to try: first the one chosen.
CASES = {
    "rivers": (
        lambda: river_swim(members=48, states=4),
        Thompson(),
        ExpSqrt(),
        COUNTED,
        "cpu-packed cpu-lookups cpu-counts cpu-steps lookups counts",
    ),
    "informed": (lambda: river_swim(members=4), Informed(), USUAL, [], "cpu-packed cpu-lookups"),
    "short epochs": (
        lambda: river_swim(members=300),
        Thompson(epoch_length=9),
        USUAL,
        [],
        "cpu-packed",
    ),
    "one branch": (
        lambda: gril.envs.mdps([[[[1.0], [1.0]]]], [[0, 0.1]]),
        LONG,
        USUAL,
        [],
        "cpu-packed",
    ),
    "sixteen states": (lambda: river_swim(members=4, states=16), LONG, USUAL, [], "cpu-packed"),
    "a rare outcome": (lambda: bandits([[1e-12, 0.5], [0.6, 0.5]]), LONG, USUAL, [], "cpu-packed"),
    "changing policies": (
        lambda: river_swim(members=4),
        LONG,
        Periodic(USUAL, [1, 0.1, 3]),
        [],
        "cpu-lookups",
    ),
    "too large to pack": (
        lambda: gril.envs.mdps(*random_mdps(0, members=30, states=9)),
        LONG,
        USUAL,
        ["optimal_actions"],
        "cpu-lookups",
    ),
    "a metric of the time": (
        lambda: river_swim(members=4),
        Thompson(),
        USUAL,
        [Sum("late", lambda step: step.t * step.memory.rho)],
        "cpu-counts",
    ),
    "small machines": (lambda: machines(8), Thompson(), USUAL, [], "cpu-steps"),
    "larger machines": (lambda: machines(13), Thompson(), USUAL, [], "cpu-steps"),
    "pomdps": (lambda: gril.envs.tiger(members=2), Thompson(), Geometric(0.5), [], "cpu-steps"),
    "arms": (lambda: bandits([[0.2, 0.5, 0.4]]), BetaThompson(), None, [], "cpu-steps"),
    "psrl": (
        lambda: gril.envs.standard_river_swim(episode_length=9),
        Psrl(),
        None,
        [],
        "cpu-steps",
    ),
}


def kernel_of(result):
    (name,) = json.loads(result.attrs["details"])["kernels"].values()
    return name


@pytest.mark.parametrize("case", CASES)
def test_conformance(case, optimised, monkeypatch):
    make, agent, discount, metrics, names = CASES[case]
    run = {"discount": discount, "steps": 700, "runs": 40, "checkpoints": [7], "metrics": metrics}
    reference, (chosen, *others) = (
        gril.simulate(make(), agent, kernel="reference", **run),
        names.split(),
    )
    found = {chosen: gril.simulate(make(), agent, **run)}
    for kernel in [kernel for kernel in _choice.KERNELS if kernel.name in others]:
        monkeypatch.setattr(_choice, "KERNELS", [kernel])
        found[kernel.name] = gril.simulate(make(), agent, **run)
    assert kernel_of(reference) == "reference"
    assert sorted(map(kernel_of, found.values())) == sorted(names.split())
    assert kernel_of(found[chosen]) == chosen
    for result in found.values():
        assert_same_runs(reference, result, [x for x in result if "run" in result[x].dims])


def test_every_kernel_has_a_case():
    tried = {name for *_, names in CASES.values() for name in names.split()}
    assert tried | {"reference"} == {kernel.name for kernel in _choice.KERNELS}


def test_runs_that_another_kernel_saved_start_again(monkeypatch):
    settings = {"discount": USUAL, "steps": 300, "runs": 8}
    study = prepare(Experiment.of(river_swim(members=4), Thompson(), **settings))
    (whole,) = _pool.Pool().run(study, [range(8)], lambda _: None)
    begun = _runner.Runner(study).compute(range(8), lambda _: None, patience=0)
    assert begun.pending
    monkeypatch.setattr(Counts, "pays", lambda *_: False)
    ended = _runner.Runner(study).compute(begun, lambda _: None)
    assert [name for _, name in ended.kernels] == ["cpu-packed", "cpu-steps"]
    np.testing.assert_array_equal(ended.metrics["total_reward"], whole.metrics["total_reward"])


def test_a_subclass_of_a_form_keeps_its_overrides():
    form = bandits([[0.2, 0.5]]).form

    class Generous(type(form)):
        def step(self, member, world, t, action, key):
            after, percept = super().step(member, world, t, action, key)
            return after, percept._replace(outcome=jnp.int32(1), reward=jnp.ones(()))

    result = gril.simulate(gril.envs.custom(Generous(**vars(form))), LONG, discount=USUAL, steps=50)
    assert (result["total_reward"].sel(t=50) == 50).all()

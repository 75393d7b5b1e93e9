"""Every kernel, compiled as it is shipped, takes the reference's steps and reads its numbers."""

import dataclasses
import functools
import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax._compiling._devices import traced_for
from gril_jax._engine import _blocks, _choice
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine
from gril_jax._study import _execute
from gril_jax._study._execute import complete, prepare
from gril_jax._study._experiment import Experiment, assign
from gril_jax._study._running import Runner
from gril_jax.agents import BetaThompson, Informed, Psrl, Thompson
from gril_jax.agents._sampling._lagging import Lagging
from gril_jax.agents._sampling._members import Counts, Members, Products
from gril_jax.discounts import ExpSqrt, Geometric, Periodic
from gril_jax.envs import bandits, river_swim
from gril_jax.metrics import Last, Sum, Until
from gril_jax.metrics._registry import BUILT_IN
from gril_jax.planning._tabular._sampled import (
    DrawnMdp,
    Sweep,
    optimal_policy,
    stationary_policy,
    tie_ranks,
)
from tests.support import assert_same_runs, random_mdps

USUAL, LONG = Geometric(0.9), Thompson(epoch_length=600)
ALLOWED = np.array([[1, 1], [0, 1], [1, 0], [1, 1]], bool)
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
        "packed lookups epochs",
    ),
    "informed": (lambda: river_swim(members=4), Informed(), USUAL, [], "packed"),
    "short epochs": (
        lambda: river_swim(members=300),
        Thompson(epoch_length=9),
        USUAL,
        [],
        "packed",
    ),
    "every step": (
        lambda: river_swim(members=40, states=3),
        Thompson(epoch_length=1),
        USUAL,
        ["draws"],
        "lockstep",
    ),
    "weights that fade": (
        lambda: bandits([[0.5, 0.4]] + [[1e-9 * k, 1 - 1e-9 * k] for k in range(1, 21)]),
        Thompson(epoch_length=3),
        USUAL,
        [],
        "lockstep",
    ),
    "one branch": (
        lambda: gril.envs.mdps([[[[1.0], [1.0]]]], [[0, 0.1]]),
        LONG,
        USUAL,
        [],
        "packed",
    ),
    "sixteen states": (
        lambda: river_swim(members=4, states=16),
        LONG,
        USUAL,
        [],
        "packed",
    ),
    "five actions": (
        lambda: bandits(0.3 + 0.3 * np.eye(5)),
        Thompson(),
        USUAL,
        ["pulls"],
        "packed",
    ),
    "a rare outcome": (lambda: bandits([[1e-12, 0.5], [0.6, 0.5]]), LONG, USUAL, [], "packed"),
    "changing policies": (
        lambda: river_swim(members=4),
        LONG,
        Periodic(USUAL, [1, 0.1, 3]),
        [],
        "lookups",
    ),
    "too large to pack": (
        lambda: gril.envs.mdps(*random_mdps(0, members=30, states=12)),
        LONG,
        USUAL,
        ["optimal_actions"],
        "lookups",
    ),
    "a metric of the time": (
        lambda: river_swim(members=4),
        Thompson(),
        USUAL,
        [Sum("late", lambda step: step.t * step.memory.rho)],
        "epochs",
    ),
    "small machines": (
        lambda: machines(7),
        Thompson(),
        USUAL,
        [],
        "epochs",
    ),
    "larger machines": (lambda: machines(13), LONG, USUAL, [], "epochs"),
    "pomdps": (lambda: gril.envs.tiger(members=2), Thompson(), Geometric(0.5), [], "epochs"),
    "refuted machines": (
        lambda: gril.envs.echo(members=3, noise=0),
        Thompson(),
        USUAL,
        [],
        "epochs",
    ),
    "refuted pomdps": (
        lambda: gril.envs.heaven_hell(),
        Thompson(),
        Geometric(0.7),
        [],
        "epochs",
    ),
    "arms": (
        lambda: bandits([[0.2, 0.5, 0.4]]),
        BetaThompson(),
        None,
        [],
        "lanes",
    ),
    "gaussian arms": (
        lambda: gril.envs.random_gaussian_bandits(5),
        gril.agents.GaussianThompson(),
        None,
        ["pulls"],
        "lanes",
    ),
    "fixed features": (
        lambda: gril.envs.linear_bandits(np.sin(np.arange(21) ** 2).reshape(7, 3)),
        gril.agents.LinearThompson(),
        None,
        [],
        "lanes",
    ),
    "fresh features": (
        lambda: gril.envs.linear_bandits(arms=4, dimension=3),
        gril.agents.LinUcb(),
        None,
        [],
        "lanes",
    ),
    "a schedule": (
        lambda: river_swim(members=20, states=3),
        Thompson(schedule="return"),
        USUAL,
        ["draws", Sum("fresh", lambda step: step.resampled * step.memory.rho)],
        "lockstep steps",
    ),
    "doubling": (
        lambda: river_swim(members=4),
        Psrl(schedule="doubling"),
        USUAL,
        [],
        "lockstep",
    ),
    "its own rule": (
        lambda: gril.envs.trap(),
        gril.agents.Ucrl2(),
        None,
        [],
        "steps",
    ),
    "identical actions tie": (lambda: gril.envs.trap(members=9), LONG, USUAL, [], "packed"),
    "a metric tells them apart": (lambda: gril.envs.trap(), LONG, USUAL, ["pulls"], "packed"),
    "real ties": (
        lambda: bandits([[0.5, 0.1, 0.5, 0.5], [0.5, 0.9, 0.2, 0.9], [0.3, 0.3, 0.8, 0.1]]),
        Thompson(),
        USUAL,
        ["pulls"],
        "packed lookups",
    ),
    "no learning": (
        lambda: river_swim(members=4),
        gril.agents.Random(),
        None,
        COUNTED,
        "packed lookups",
    ),
    "some actions missing": (
        lambda: gril.envs.mdps(*random_mdps(1, members=3, states=4), allowed=ALLOWED),
        gril.agents.Random(),
        None,
        ["pulls"],
        "packed",
    ),
    "dithering": (
        lambda: bandits([0.2, 0.5, 0.5]),
        gril.agents.EpsilonGreedy(),
        None,
        [],
        "lanes",
    ),
    "an estimated mdp": (
        lambda: gril.envs.standard_river_swim(episode_length=9),
        gril.agents.Rlsvi(),
        None,
        [],
        "epochs",
    ),
    "particles": (
        lambda: gril.envs.random_river_swim(states=3),
        Thompson(),
        USUAL,
        [],
        "epochs",
    ),
    "psrl": (
        lambda: gril.envs.standard_river_swim(episode_length=5),
        Psrl(),
        None,
        [],
        "epochs",
    ),
}


def kernel_of(result):
    (name,) = json.loads(result.attrs["details"])["kernels"].values()
    return name


@pytest.mark.parametrize("case", CASES)
def test_conformance(case, optimised):
    make, agent, discount, metrics, names = CASES[case]
    run = {"discount": discount, "steps": 700, "runs": 40, "checkpoints": [7], "metrics": metrics}
    made, (chosen, *others) = make(), names.split()
    found = {chosen: gril.simulate(made, agent, **run)}
    with traced_for("gpu"):  # whose primitives have other forms
        found["as on a gpu"] = gril.simulate(made, agent, **run)
    for name in [*others, "reference"]:
        # Optimising is slow, so for the reference it is done only where rounding shows.
        quick = name == "reference" and not (made.model.stated_noise() or made.family)
        jax.config.update("jax_disable_most_optimizations", quick)
        experiment = dataclasses.replace(Experiment.of(made, agent, **run), kernel=name)
        found[name] = complete(prepare(experiment), _execute.Pool())
    reference = found.pop("reference")
    assert kernel_of(reference) == "reference"
    assert [kernel_of(found[name]) for name in names.split()] == names.split()
    for result in found.values():
        for metric in (x for x in result if "run" in result[x].dims):
            np.testing.assert_allclose(result[metric], reference[metric], rtol=1e-9, atol=1e-9)
        if case != "fresh features":  # whose rewards are sums, in one order or another
            np.testing.assert_array_equal(result["total_reward"], reference["total_reward"])


@pytest.mark.parametrize("metric", [x for x in BUILT_IN if not x.standard], ids=lambda x: x.name)
def test_no_metric_sees_that_identical_actions_are_not_drawn_among(metric):
    """A tally that reads actions must say `needs_full_state`. Each is asked for alone."""
    twins = bandits([[0.7, 0.7, 0.2], [0.3, 0.3, 0.6]])
    if metric.name == "learning_time":
        moves, rewards = random_mdps(0, members=2)
        twins = gril.envs.mdps(moves[:, :, [0, 0, 1]], rewards[:, :, [0, 0, 1]], episode_length=4)
    run = {"discount": USUAL, "steps": 40, "runs": 16, "metrics": [metric.COLUMNS[0].name]}
    experiment = Experiment.of(twins, Thompson(), **run)
    default, reference = (
        complete(prepare(dataclasses.replace(experiment, kernel=name)), _execute.Pool())
        for name in ("auto", "reference")
    )
    for name in (x for x in default if "run" in default[x].dims):
        np.testing.assert_allclose(default[name], reference[name], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("case", "belief"),
    [
        ("rivers", Counts),
        ("every step", Products),
        ("weights that fade", Products),
        ("small machines", Lagging),
        ("refuted pomdps", Lagging),
        ("a schedule", Members),
    ],
)
def test_the_cases_cover_each_way_of_keeping_the_posterior(case, belief, x64):
    make, agent, discount, *_ = CASES[case]
    (given,) = prepare(Experiment.of(make(), agent, discount=discount, steps=700)).setups.values()
    assert type(_choice.choose(given, Work(40)).setup.actor.belief) is belief


@pytest.mark.parametrize("states", [5, 23])
def test_a_drawn_mdp_is_planned_as_by_backward_induction(states, x64):
    rng, sweep = np.random.default_rng(0), Sweep(1 / np.arange(9, 0, -1), np.int32(8))
    probs, reward = (
        rng.dirichlet(np.full(states, 0.1), (4, states, 20)),
        rng.random((4, states, 20)),
    )
    plan = functools.partial(optimal_policy, None, sweep, ranks=tie_ranks(None, states, 20), rows=6)
    value, exact = np.zeros((4, 1, states, 1)), []
    for weight in sweep.weights[7::-1]:
        q = weight * reward + (1 - weight) * (probs @ value)[..., 0]
        value, exact = q.max(axis=-1)[:, None, :, None], [q.argmax(axis=-1), *exact]
    found = jax.jit(jax.vmap(plan))(DrawnMdp(probs, reward))
    np.testing.assert_array_equal(found, np.stack(exact[:6], axis=1))


@pytest.mark.parametrize("gamma", [0.5, 0.9999])
def test_policy_iteration_finds_the_best_of_all_policies(gamma, x64):
    """Against each policy's value, solved in NumPy. The first state lacks its last action."""
    rng, states = np.random.default_rng(0), np.arange(5)
    probs, reward = rng.dirichlet(np.full(5, 0.2), (30, 5, 3)), rng.random((30, 5, 3))
    bonus = np.zeros_like(reward)
    bonus[:, 0, 2] = -np.inf
    plan = functools.partial(stationary_policy, Sweep(np.array([1 - gamma]), np.int32(99)))
    found = jax.jit(jax.vmap(plan))(DrawnMdp(probs, reward, bonus))[:, 0]
    every = np.array(list(np.ndindex(2, 3, 3, 3, 3)))
    systems = np.eye(5) - gamma * probs[:, states, every]
    values = np.linalg.solve(systems, reward[:, states, every, None]).sum(axis=(2, 3))
    np.testing.assert_array_equal(found, every[values.argmax(axis=1)])


def test_runs_that_another_kernel_saved_start_again(monkeypatch):
    settings = {"discount": USUAL, "steps": 300, "runs": 8}
    study = prepare(Experiment.of(river_swim(members=4), Thompson(), **settings))
    (whole,) = _execute.Pool().run(study, [range(8)], lambda _: None)
    begun = Runner(study).compute(range(8), lambda _: None, save_after=0)
    assert begun.pending
    monkeypatch.setattr(_choice, "_edges", lambda _: np.inf)
    ended = Runner(study).compute(begun, lambda _: None)
    assert [name for _, name, _ in ended.ran_on] == ["packed", "lookups"]
    np.testing.assert_array_equal(ended.metrics["total_reward"], whole.metrics["total_reward"])


def test_a_subclass_of_a_form_keeps_its_overrides():
    form = bandits([[0.2, 0.5]]).form

    class Generous(type(form)):
        def step(self, member, world, t, action, key):
            after, percept = super().step(member, world, t, action, key)
            return after, percept._replace(outcome=jnp.int32(1), reward=jnp.ones(()))

    result = gril.simulate(gril.envs.custom(Generous(**vars(form))), LONG, discount=USUAL, steps=50)
    assert (result["total_reward"].sel(t=50) == 50).all()


def test_lost_members_are_left_alone_and_no_number_changes():
    run = {"discount": USUAL, "steps": 6000, "runs": 24, "checkpoints": [5000]}
    study = prepare(Experiment.of(machines(7), Thompson(), **run))
    with jax.enable_x64(True):
        engine = Engine.of(*study.setups.values(), "a", Work(24))
        state = engine.start(*(x[0] for x in assign(study.experiment, range(24))))
        settled = engine.fetch(engine.advance(state, 2000)).memory.knowledge.settled
    assert 0 < settled.sum() < 24
    plain = gril.simulate(machines(7), Thompson(), kernel="reference", **run)
    assert_same_runs(plain, complete(study, _execute.Pool()))


@pytest.mark.parametrize("case", ["every step", "weights that fade", "small machines"])
def test_stopping_changes_no_bit_of_a_lagging_or_weighing_run(case, x64):
    make, agent, discount, *_ = CASES[case]
    study = prepare(Experiment.of(make(), agent, discount=discount, steps=200))
    engine, origins = (
        Engine.of(*study.setups.values(), "a", Work(8)),
        assign(study.experiment, range(8)),
    )
    ends = []
    for stops in ([201], range(2, 202)):
        state = engine.start(*(x[0] for x in origins))
        for stop in stops:
            state = engine.advance(state, stop)
        ends.append(engine.freeze(state))
    for first, second in zip(*ends, strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    "case", ["rivers", "too large to pack", "every step", "small machines", "arms", "psrl"]
)
def test_a_long_study_is_unrolled_for_a_gpu_and_takes_the_same_steps(case, x64):
    make, agent, discount, *_ = CASES[case]
    study = prepare(Experiment.of(make(), agent, discount=discount, steps=150, checkpoints=[]))
    origins, totals, sizes = [x[0] for x in assign(study.experiment, range(8))], [], []
    for study_runs in 8, 10**12:
        with traced_for("gpu"):
            engine = Engine.of(*study.setups.values(), "a", Work(8, 150, study_runs=study_runs))
            sizes.append(len(next(engine.programs()).compile().as_text()))
            (read,) = engine.readings(engine.start(*origins), [150])
        totals.append(read["total_reward"])
    assert sizes[0] < sizes[1]
    np.testing.assert_array_equal(*totals)


@pytest.mark.parametrize("gigabytes", [8, 24, 80])
def test_a_gpus_block_shrinks_until_its_program_fits(gigabytes):
    memory = gigabytes * 2**30
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": memory})

    def bytes_at(runs):
        return 10**6 * runs + 10**8

    assert memory / 4 < bytes_at(_blocks.narrowed(device, 2**19, bytes_at)) < memory
    assert _blocks.narrowed(device, 64, bytes_at) == 64

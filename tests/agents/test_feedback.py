"""Late feedback, against enumeration and against plain NumPy."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine
from gril_jax._engine._stacking import layout
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from gril_jax._study._running import Runner
from gril_jax.agents import Actor, Agent, EpsilonGreedy, QLearning, Thompson, Ucb1, Ucbvi
from gril_jax.discounts import Geometric, Table
from tests import oracle, plain_trials
from tests.plain_trials import heard
from tests.support import assert_mean, assert_same_runs, random_machines, random_mdps, random_pomdps

PRIOR, WEIGHTS = [5, 2, 3], [1, 0.9, 0.8, 0.7, 0.2, 0.6]
RIVERS, USUAL = gril.envs.river_swim(members=24), Geometric(0.9)


def tiny(form):
    if form == "mdps":
        tables = random_mdps(5)
        return gril.envs.mdps(*tables, prior=PRIOR), oracle.mdps(*tables, [1, 0, 0], None)
    arrays, members = random_machines(2) if form == "machines" else random_pomdps(4, 3, 2, True)
    return getattr(gril.envs, form)(**arrays, prior=PRIOR), members


@pytest.mark.parametrize(
    ("form", "delay", "batch"), [("mdps", 1, 2), ("machines", 2, 1), ("pomdps", 1, 1)]
)
def test_thompson_sampling_against_enumeration(form, delay, batch):
    made, members = tiny(form)
    weights = oracle.Weights(lambda t: WEIGHTS[t - 1] if t <= 6 else 0)
    policy = [oracle.optimal_q(member, weights, 6) for member in members]
    result = gril.simulate(
        made,
        Thompson(epoch_length=2, ties="first"),
        discount=Table(WEIGHTS, 0),
        steps=5,
        runs=20_000,
        truth=1,
        feedback={"delay": delay, "batch": batch},
    )

    def exact(delay, batch):
        late = {"delay": delay, "batch": batch, "epoch_length": 2}
        return plain_trials.late_thompson_reward(members, PRIOR, 1, policy, steps=5, **late)

    assert_mean(result["total_reward"], exact(delay, batch))
    with pytest.raises(AssertionError):  # so these runs can tell
        assert_mean(result["total_reward"], exact(0, 1))


@pytest.mark.parametrize(("delay", "batch"), [(30, 1), (11, 45)])
def test_counts_in_bulk_take_the_same_steps(delay, batch):
    agents = {"thompson": Thompson()} | ({"ucbvi": Ucbvi(constant=0.1)} if batch > 1 else {})
    run = {"discount": USUAL, "steps": 400, "runs": 16, "checkpoints": [3, 31, 32, 100, 101, 250]}
    fast, plain = (
        gril.simulate(RIVERS, agents, **run, kernel=x, feedback={"delay": delay, "batch": batch})
        for x in ("auto", "reference")
    )
    assert set(json.loads(fast.attrs["details"])["kernels"].values()) == {"packed"}
    assert_same_runs(fast, plain)


@pytest.mark.parametrize(
    ("agent", "kernel"), [(Thompson(), "epochs"), (Thompson(epoch_length=1), "epochs")]
)
def test_a_study_goes_on_from_a_saved_state_and_on_other_kernels(agent, kernel):
    run = {"discount": USUAL, "steps": 400, "runs": 16, "checkpoints": [3, 31, 32, 100, 101, 250]}
    experiment = Experiment.of(RIVERS, agent, **run, feedback={"delay": 30})
    other = prepare(dataclasses.replace(experiment, kernel=kernel))
    whole, runner = Runner(other).compute(range(16), lambda _: None), Runner(prepare(experiment))
    shard = runner.compute(range(16), lambda _: None, save_after=0)
    assert shard.pending
    while shard.pending:
        shard = runner.compute(shard, lambda _: None, save_after=0)
    assert_same_runs(shard.metrics, whole.metrics)


def test_a_trace_shows_what_was_heard_and_schedules_count_that():
    rivers, late = gril.envs.river_swim(members=3, states=3), {"delay": 3, "batch": 2}
    agents = {x: Thompson(schedule=x) for x in ("doubling", "return")}
    traced = gril.trace(rivers, agents, discount=USUAL, steps=60, truth=2, feedback=late)
    doubling, returning = (traced.sel(agent=x) for x in agents)
    np.testing.assert_array_equal(returning["resampled"], returning["state"] == 0)

    form, logs, counts, limit = rivers.form, np.zeros(3), np.zeros((3, 2)), np.zeros((3, 2))
    steps = np.stack([doubling[x] for x in ("state", "action", "observation")], axis=1)
    for t in range(1, 61):
        is_due = np.any(counts >= limit)
        assert doubling["resampled"].sel(t=t) == is_due
        limit = np.maximum(2 * counts, 1) if is_due else limit
        for state, action, after in steps[heard(t, **late) : heard(t + 1, **late)]:
            leads_there = form.next_state[0, 0, state, action] == after
            logs += np.log(form.probs[:, 0, state, action] @ leads_there)
            counts[state, action] += 1
        weights = np.exp(logs) / np.exp(logs).sum()
        np.testing.assert_allclose(doubling["posterior"].sel(t=t), weights)


def test_q_learning_acts_where_it_is_on_what_it_has_heard():
    chain, late = gril.envs.chain(members=1, states=3), {"delay": 4, "batch": 3}
    agent = QLearning(rate=0.3, step_size=0.5)
    run = gril.trace(chain, agent, discount=USUAL, steps=80, feedback=late).isel(agent=0)
    steps = list(
        zip(*(run[x].values for x in ("state", "action", "reward", "observation")), strict=True)
    )
    q = np.zeros((3, 2))
    for t in range(1, 81):
        best = q[steps[t - 1][0]] == q[steps[t - 1][0]].max()
        np.testing.assert_allclose(run["probability"].sel(t=t), 0.15 + 0.7 * best / best.sum())
        for state, action, reward, after in steps[heard(t, **late) : heard(t + 1, **late)]:
            q[state, action] += 0.5 * (reward + 0.9 * q[after].max() - q[state, action])
    assert np.ptp(run["probability"].values) > 0.5


def test_agents_go_round_the_arms_that_they_have_not_heard_from():
    agents = {"ucb": Ucb1(ties="first"), "epsilon": EpsilonGreedy()}
    run = gril.trace(gril.envs.bandits([0.2, 0.5, 0.8]), agents, steps=8, feedback={"delay": 5})
    # Arm 0 is heard before step 7, and arm 1 before step 8.
    assert run["action"].values.tolist() == 2 * [[0, 1, 2, 0, 1, 2, 1, 2]]


def test_expected_regret_keeps_its_mean():
    run = {"discount": USUAL, "steps": 150, "runs": 16_000, "checkpoints": [60]}
    rivers = gril.envs.river_swim(members=4)
    result = gril.simulate(
        rivers, Thompson(), **run, metrics=["expected_regret"], feedback={"delay": 70}
    )
    assert_mean(result["expected_regret"] - result["regret"], 0)


class Repeats(Agent):
    """Its action is the state that it is in, plus the number of steps that it has observed."""

    def __init__(self, actor):
        self.actor = actor

    def prepare(self, problem):
        return self.actor()


class AllAtOnce(Actor):
    def start(self, percept, key):
        return percept.state, jnp.int32(0)

    def act(self, memory, t, key):
        return memory, sum(memory) % 2

    def observe(self, memory, t, action, percept):
        return percept.state, memory[1] + 1


class Apart(AllAtOnce):
    def place_in(self, memory):
        return memory[0]

    def with_place(self, memory, place):
        return place, memory[1]


def test_a_users_agent_needs_its_place_only_off_bandits():
    late = {"delay": 2, "batch": 3}
    counts = np.array([heard(t, **late) for t in range(1, 31)])
    for made, actor in (gril.envs.bandits([0.2, 0.8]), AllAtOnce), (tiny("mdps")[0], Apart):
        run = gril.trace(made, Repeats(actor), steps=30, truth=0, feedback=late).isel(agent=0)
        np.testing.assert_array_equal(run["action"], (run["state"] + counts) % 2)
    assert len(np.unique(run["state"] % 2)) == 2
    deaf = type("Deaf", (AllAtOnce,), {"observe": Actor.observe})
    prepare(Experiment.of(RIVERS, Repeats(deaf), steps=30, feedback=late))  # is not refused
    for made in RIVERS, gril.envs.linear_bandits(arms=2, dimension=2):
        with pytest.raises(gril.InputError, match=r"agents\.Repeats: .* place_in and with_place"):
            gril.simulate(made, Repeats(AllAtOnce), steps=30, feedback=late)


def test_memory_grows_with_the_delay_and_not_with_the_steps(x64):
    def size(steps, **feedback):
        given = Experiment.of(gril.envs.bandits([0.2, 0.8]), Ucb1(), steps=steps, feedback=feedback)
        (setup,) = prepare(given).setups.values()
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(layout(setup).memory))

    assert size(10**4, delay=1000) == size(10**7, delay=1000) == size(10**7, delay=500) + 512
    assert size(10**7, delay=0, batch=1) == 32  # two arms' pulls and totals, and nothing else
    assert size(10, delay=10**9) < 100
    with pytest.raises(gril.InputError, match="in each run, and the limit is"):
        size(10**9, delay=10**8)


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        ({"delay": -1}, "feedback: delay is -1; it must be a whole number from 0"),
        ({"batch": 0}, "feedback: batch is 0; it must be a whole number from 1"),
        ({"delay": 2.5}, "feedback: delay is 2.5"),
        ({"dealy": 2}, "did you mean 'delay'"),
        (5, "feedback: it is 5; it must be a table"),
    ],
)
def test_bad_feedback_is_refused(feedback, message):
    with pytest.raises(gril.InputError, match=message):
        gril.simulate(RIVERS, Ucbvi(), steps=5, feedback=feedback)


@pytest.mark.parametrize(("checkpoints", "transposes"), [(1, True), (2000, False)])
@pytest.mark.parametrize("agent", [gril.agents.Thompson(), gril.agents.BetaThompson()])
def test_a_long_log_is_not_copied_at_many_checkpoints(agent, checkpoints, transposes, x64):
    made, usual = gril.envs.bandits([[0.3, 0.6], [0.6, 0.3]]), gril.discounts.Geometric(0.95)
    at = np.linspace(2000, 1, checkpoints).round()
    run = {"discount": usual, "steps": 2000, "checkpoints": at, "feedback": {"delay": 1000}}
    (setup,) = prepare(Experiment.of(made, agent, **run)).setups.values()
    engine = Engine.of(setup, "a", Work(256, 2000, checkpoints))
    assert (engine.name in ("packed", "lanes")) == transposes

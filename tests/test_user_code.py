"""A user's code reads a table that changes. Expected totals are its price times the steps."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import gril_jax as gril
from gril_jax._compiling._devices import traced_for
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from gril_jax.agents import Actor, Agent, Random, Thompson
from gril_jax.discounts import Geometric
from gril_jax.envs import Model, Percept, bandits, custom, parametric
from gril_jax.functional import Mdp
from gril_jax.metrics import Last, Metric, Sum, Tally
from gril_jax.planning import Optimum, Solver

TABLE = pd.DataFrame({"price": [0.0]})
ARMS, TWO = bandits([0.0, 1.0]), bandits([[0.6, 0.4], [0.4, 0.6]])


def price():
    return float(TABLE["price"].iloc[0])


def set_price(value):
    TABLE["price"] = float(value)


@jax.jit
def jitted(step):
    return price() + 0 * step.t


def from_large_array(step):
    return jnp.asarray(np.where(np.arange(5000) == 2500, price(), 0))[2500 + 0 * step.t]


def from_host(step):
    return jax.pure_callback(
        lambda _: np.float32(price()), jnp.float32(0), step.t, vmap_method="sequential"
    )


class Scaled(NamedTuple):
    """A function that is also a pytree of plain numbers."""

    factor: float

    def __call__(self, step):
        return self.factor * price() + 0 * step.t


class Bill(Tally):
    def read(self, count, t, truth, memory):
        return {"cost": price() * t}


class Billed(Metric):
    name = "cost"

    def prepare(self, problem, actor):
        return Bill()


class Buying(Actor):
    arms: np.ndarray

    def start(self, percept, key):
        return self.arms[jax.random.randint(key, (), 0, 1)]

    def act(self, memory, t, key):
        return memory, jnp.int32(price())

    def rebranch(self, memory, t, key):
        return self.start(None, key)


class Buyer(Agent):
    def prepare(self, problem):
        return Buying(np.arange(2))


class Market(Model):
    fees: np.ndarray
    members, actions = 1, 2

    def reset(self, member, key):
        return jnp.int32(0), Percept()

    def step(self, member, world, t, action, key):
        return world, Percept(reward=jnp.float64(price()))

    def paid(self, world, percept):
        return percept.reward - self.fees[world]


class Ceiling(Solver):
    def __init__(self, most):
        self.most = most

    def optimum(self, truths, checkpoints):
        return Optimum(np.outer(checkpoints, np.full(len(truths), self.most())))


class Priced(Geometric):
    def weight(self, t):
        return np.full(np.shape(t), 0.5 - price() / 4)


def coin(theta):
    return Mdp(
        jnp.array([[[1 - theta, theta]]]), np.zeros((1, 1, 1), int), np.full((1, 1, 2), price())
    )


def bent_coin(theta):
    heads = price() + 0 * theta
    return Mdp(
        jnp.array([[[1 - heads, heads]]]), np.zeros((1, 1, 1), int), np.array([[[0.0, 1.0]]])
    )


def flat_market():
    return Market(np.zeros(2))


# The same objects serve every study: what `simulate` is given, and the column that has the price.
STUDIES = {
    "function": (ARMS, Random(), [Sum("cost", lambda step: price() + 0 * step.t)], "cost"),
    "jitted": (ARMS, Random(), [Sum("cost", jitted)], "cost"),
    "large array": (ARMS, Random(), [Sum("cost", from_large_array)], "cost"),
    "pytree": (ARMS, Random(), [Sum("cost", Scaled(1.0))], "cost"),
    "tally": (ARMS, Random(), [Billed()], "cost"),
    "drawn truths": (gril.envs.random_bandits(2), Random(), [Billed()], "cost"),
    "actor": (ARMS, Buyer(), [Last("last", lambda step: step.action)], "total_reward"),
    "model": (custom(flat_market(), Ceiling(lambda: 1.0)), Random(), [], "total_reward"),
    "probabilities": (parametric(bent_coin, dist.Beta(2, 2)), Random(), [], "total_reward"),
    "rewards": (parametric(coin, dist.Beta(2, 2)), Random(), [], "total_reward"),
}


@contextmanager
def counting(ending):
    events = []

    def listen(event, *_, **__):
        events.extend([event] * event.endswith(ending))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("name", STUDIES)
def test_each_study_reads_the_table_as_it_is(name):
    environments, agent, metrics, column = STUDIES[name]
    digests = []
    for value in (0, 1, 0):
        set_price(value)
        with counting("backend_compile_duration") as compiled:
            result = gril.simulate(environments, agent, steps=5, runs=4, metrics=metrics)
        assert (result[column] == value * result["t"]).all()
        digests.append(result.attrs["digest"])
    assert digests[0] == digests[2] != digests[1]
    assert not compiled


def test_programs_that_read_different_fields_do_not_share_code():
    class Either(Actor):
        first: int
        second: int

        def start(self, percept, key):
            return ()

        def act(self, memory, t, key):
            return memory, self.second if price() else self.first

    class Chooser(Agent):
        def prepare(self, problem):
            return Either(0, 1)

    for value in (0, 1):
        set_price(value)
        assert (gril.simulate(ARMS, Chooser(), steps=1, runs=2)["total_reward"] == value).all()


def test_the_other_entry_points_read_it_too(x64):
    for value in (0, 1):
        set_price(value)
        assert (gril.trace(ARMS, Buyer(), steps=3)["action"] == value).all()
        init, step = gril.functional.interaction(ARMS, Buyer(), steps=3)
        assert step(init(jax.random.key(0), 0))[1].action == value
        given = {"discount": Geometric(0.5), "at": [2], "runs": 2, "branches": 2}
        gaps = gril.measures.value_gaps(ARMS, Buyer(), **given)
        np.testing.assert_allclose(gaps["value_gap"], 1 - value, atol=1e-4)


@pytest.mark.parametrize(
    "make", [lambda: TWO, lambda: gril.envs.random_river_swim(states=3)], ids=["finite", "family"]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_built_in_studies_share_their_traces(make):
    for _ in range(2):
        with counting("jaxpr_to_mlir_module_duration") as lowered:
            gril.simulate(make(), Thompson(), discount=Geometric(0.5), steps=3, runs=2)
    assert not lowered


def digest(environments=TWO, agent=None, **settings):
    settings = {"discount": Geometric(0.9), "steps": 40_000} | settings
    return prepare(Experiment.of(environments, agent or Thompson(), **settings)).digest


@pytest.mark.parametrize(
    "settings",
    [
        {"environments": custom(TWO.model, Ceiling(price)), "agent": Random()},
        {"discount": Priced(0.9), "steps": 9},
        {"agent": Thompson(epsilon=lambda t: 0.5 if t < 30_000 else 0.5 - price() / 4)},
    ],
    ids=["solver", "discount", "epsilon, late in the run"],
)
def test_what_the_host_computes_is_in_the_digest(settings):
    found = []
    for value, runs in ((0, 1), (0, 10**5), (1, 1)):
        set_price(value)
        found.append(digest(**settings, runs=runs))
    assert found[0] == found[1] != found[2]


def digests():
    set_price(1)
    studies = [STUDIES[name] for name in ("jitted", "actor", "drawn truths", "probabilities")]
    return [digest(x, agent, metrics=metrics, steps=9) for x, agent, metrics, _ in studies]


def test_another_process_with_other_devices_finds_the_same_digests(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "3")
    script = "from tests.test_user_code import digests; print(*digests())"
    there = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert there.stdout.split() == digests(), there.stderr


def test_a_folder_is_extended_only_by_the_same_study(tmp_path):
    run = partial(gril.simulate, ARMS, Random(), steps=5, metrics=[Billed()], out=tmp_path)
    set_price(1)
    for runs in (2, 4):
        run(runs=runs).close()
    set_price(2)
    with pytest.raises(gril.InputError, match="holds another experiment"):
        run(runs=8)


def test_a_call_to_the_host_is_never_taken_for_the_same():
    metrics, found = [Sum("cost", from_host)], set()
    for value in (1, 1, 2):
        set_price(value)
        result = gril.simulate(ARMS, Random(), steps=2, runs=2, metrics=metrics)
        assert (result["cost"] == value * result["t"]).all()
        found.add(result.attrs["digest"])
    assert len(found) == 3


def test_a_study_that_calls_the_host_is_told_why_it_cannot_resume(tmp_path):
    metrics = [Sum("cost", from_host)]
    run = partial(gril.simulate, ARMS, Random(), steps=2, runs=2, metrics=metrics, out=tmp_path)
    run().close()
    with pytest.raises(gril.InputError, match=r"calls the host, as jax\.pure_callback.*overwrite"):
        run()


def test_a_worker_whose_data_differ_is_refused():
    set_price(1)
    family = STUDIES["probabilities"][0]
    study = prepare(Experiment.of(family, Random(), steps=2, metrics=[Billed()]))
    study.plan_ahead()
    copy = cloudpickle.loads(cloudpickle.dumps(study))
    copy.check_copy()
    set_price(0)
    with pytest.raises(gril.InputError, match="something else on a worker"):
        copy.check_copy()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_zero_in_a_prior_matters_before_any_run_draws_that_truth(tmp_path):
    rare = bandits([[1.0, 0.0], [0.0, 1.0]], prior=[0.95, 0.05])
    run = partial(gril.simulate, rare, Thompson(prior=[1, 0]), discount=Geometric(0.5), steps=4)
    with run(runs=2, out=tmp_path) as few:
        assert not few["member"].any()
    with run(runs=100, out=tmp_path) as extended:
        assert extended["member"].any()
        assert extended.equals(run(runs=100))


class Counting(gril.agents.Agent):
    """Beta Thompson sampling with a belief of the user's, which lists the steps that it sees."""

    def __init__(self):
        self.seen = seen = []

        class Watched(gril.agents.BetaArms):
            def learn(self, knowledge, evidence):
                seen.append(evidence.t)
                return super().learn(knowledge, evidence)

        self.belief = Watched

    def prepare(self, problem):
        ag = gril.agents
        return ag.Sampler(self.belief.of(problem), ag.EveryStep(), ag.BestArm())


def test_with_jit_disabled_an_agent_gets_plain_values():
    made, run = gril.envs.bandits([0.3, 0.6]), {"steps": 4, "runs": 2, "checkpoints": [3]}
    compiled = gril.simulate(made, Counting(), **run)
    with jax.disable_jit():
        plain = gril.simulate(made, agent := Counting(), **run)
    steps = [int(t) for t in agent.seen if not isinstance(t, jax.core.Tracer)]
    assert sorted(steps) == [1, 1, 2, 2, 3, 3, 4, 4]
    np.testing.assert_array_equal(plain["regret"], compiled["regret"])
    assert plain.attrs["digest"] == compiled.attrs["digest"]


def test_a_digest_is_the_same_on_a_gpu():
    def digest():
        return prepare(Experiment.of(gril.envs.bandits([0.3, 0.6]), Counting(), steps=4)).digest

    with traced_for("gpu"):
        on_a_gpu = digest()
    assert digest() == on_a_gpu

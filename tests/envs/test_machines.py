import math

import numpy as np
import pytest

import gril_jax as gril
from gril_jax import InputError, envs
from gril_jax.agents import Informed, Random, Thompson
from gril_jax.discounts import ExpSqrt, Finite, Geometric
from gril_jax.envs._class import Reach
from gril_jax.envs._forms._model import Percept
from tests import oracle
from tests.support import (
    METRICS,
    as_machines,
    assert_mean,
    assert_same_runs,
    random_machines,
    random_mdps,
)


def test_mdps_written_as_machines_give_the_same_trajectories():
    transitions, rewards = random_mdps(7, members=20)
    agents = {"thompson": Thompson(), "informed": Informed(), "random": Random()}
    run = {"discount": ExpSqrt(), "steps": 300, "runs": 64, "metrics": ["value_gap"]}
    forms = envs.mdps(transitions, rewards), as_machines(transitions, rewards)
    assert_same_runs(*(gril.simulate(x, agents, **run) for x in forms), [*METRICS, "value_gap"])


@pytest.mark.parametrize("states", [1, 8, 9, 16, 17])
def test_the_filter_moves_every_state_however_it_is_packed(states, x64):
    rng, shape = np.random.default_rng(states), (40, states, 2, 3)
    percepts, moves = rng.dirichlet(np.ones(3), shape[:-1]), rng.integers(states, size=shape)
    form, filter = envs.machines(percepts, moves, [0, 1, 2]).form, np.arange(40) % states
    moved, logs = form.update(filter, 1, 1, Percept(2, 2, 2.0))
    np.testing.assert_array_equal(moved, moves[range(40), filter, 1, 2])
    np.testing.assert_allclose(np.exp(logs), percepts[range(40), filter, 1, 2])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"next_state": np.full((3, 3, 3, 2, 3), 3)},
            r"next_state\[0, 0, 0, 0, 0\] is 3; .* 0 to 2",
        ),
        ({"next_state": np.full((1, 1, 1, 1, 1), 0.5)}, "whole number"),
        ({"next_state": np.zeros((3, 3, 3, 2, 2))}, "next_state has shape"),
        ({"switch_at": [[2, 5], [4, 3], [1, 9]]}, r"switch_at\[1, 1\] is 3; .* ascending"),
        ({"switch_at": [[0, 5]] * 3}, "at least 1"),
        ({"switch_at": [[5]] * 3}, r"\[M, P-1\] = \[3, 2\]"),
        ({"switch_at": None}, "with switch_at"),
        ({"rewards": [0, 1]}, "rewards has shape"),
        ({"start": [0, 1, 3]}, r"start\[2\] is 3"),
    ],
)
def test_bad_machines(change, words):
    with pytest.raises(InputError, match=words):
        envs.machines(**random_machines(0)[0] | change)


def test_a_function_gives_the_class_that_its_tensors_give():
    arrays, _ = random_machines(3, switch_at=((),) * 3)
    percepts, moves = arrays["percepts"][:, 0], arrays["next_state"][:, 0]

    def step(m, state, action):
        row = (m, "xyz".index(state[1]), "LR".index(action))
        triples = zip(percepts[row], arrays["rewards"], moves[row], strict=True)
        return [(p, f"e{r}", r, ("at", "xyz"[s])) for p, r, s in triples]

    run = {"discount": Geometric(0.9), "steps": 100, "runs": 32}
    found = envs.from_function(step, range(3), start=("at", "x"), actions="LR")
    exact = envs.machines(percepts, moves, arrays["rewards"])
    assert_same_runs(*(gril.simulate(made, Thompson(), **run) for made in (found, exact)))


def test_a_history_moves_on_in_a_refuted_member():
    def respond(sound, history, action):
        return [(1, sound, action == len(history))]

    made = envs.from_history(respond, ["tick", "tock"], length=2, actions=3, prior=[1, 1e-9])
    assert made.form.states == 1 + 6 + 36
    steps = gril.trace(made, Thompson(epoch_length=9), discount=Geometric(0.5), steps=4, truth=1)
    assert steps["drawn"].values.tolist() == [[0] * 4]  # refuted at step 1, yet it keeps count
    assert steps["action"].values.tolist() == [[0, 1, 2, 2]]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda p, s, a: [(p, 0, 0, "b")], r"member 1 \(0.5\): state 'a', action 0: .* sum to 0.5"),
        (lambda p, s, a: [(0.5, 0, 0, "a"), (0.5, 0, 0, "b")], "must fix the next state"),
        (lambda p, s, a: [(1, 0, 0, [s])], "hashable"),
        (lambda p, s, a: [(1, 0, 0)], r"must list \(probability, percept, reward, next state\)"),
        (lambda p, s, a: None, "the function gave None"),
        (lambda p, s, a: [(1, 0, math.nan, s)], "a reward is nan"),
        (lambda p, s, a: [(1, 0, 0, 0 if s == "a" else s + 1)], "more than 65,536 states"),
    ],
)
def test_bad_functions(step, words):
    with pytest.raises(InputError, match=words):
        envs.from_function(step, [1, 0.5], start="a", actions=1)


def arm(k, action):
    return [0.5, 0.9 if k % 2 else 0.4 / (k + 1)][action]


def halving(**changes):
    def member(k, state, action):
        return [(1 - arm(k, action), 0, 0, state), (arm(k, action), 1, 1, state)]

    prior = {"weight": lambda k: 3 * 0.2**k, "tail": lambda k: 0.75 * 0.2**k}
    return envs.countable(member, start=0, actions=2, **prior | changes)


def law_of_histories(made, truth, steps):
    """Of resampling every step on these bandits, by enumeration."""
    means = made.form.probs[:, 0, 0, :, 1]
    truths = made.prior if truth == "prior" else np.eye(len(means))[truth]
    law = {(): (1.0, np.ones(len(means)))}  # the actions' probability, and each likelihood
    for _ in range(steps):
        before, law = law, {}
        for history, (chosen, likelihood) in before.items():
            posterior = made.prior * likelihood / (made.prior @ likelihood)
            for action, reward in np.ndindex(2, 2):
                chance = posterior[means.argmax(axis=1) == action].sum()
                seen = means[:, action] if reward else 1 - means[:, action]
                law[*history, action, reward] = chosen * chance, likelihood * seen
    return np.array([chosen * (truths @ likelihood) for chosen, likelihood in law.values()])


@pytest.mark.parametrize("truth", [0, 1, "prior"])
def test_two_cuts_differ_in_law_by_no_more_than_the_bound(truth):
    coarse, fine = (halving(tolerance=x).for_study(Reach(4, 4), truth) for x in (0.3, 1e-12))
    cut = coarse.facts["cut"]
    draws = 5 if truth == "prior" else 4 / (0.8 * 0.2**truth)
    assert cut["bound"] == pytest.approx(draws * 0.2 ** len(coarse))
    assert 0.3 * 0.2 < cut["bound"] <= 0.3  # one member fewer would not do
    distance = (
        np.abs(law_of_histories(coarse, truth, 4) - law_of_histories(fine, truth, 4)).sum() / 2
    )
    assert 1e-4 < distance <= cut["bound"]


def test_the_cut_is_recorded_and_ignores_agents_and_metrics():
    run = {"discount": Finite(30), "steps": 10, "runs": 16}
    plain = gril.simulate(halving(), Thompson(), **run)
    agents = {"thompson": Thompson(), "random": Random()}
    more = gril.simulate(halving(), agents, metrics=["value_gap"], **run)
    assert_same_runs(plain, more.sel(agent=["thompson"]))
    assert '"cut": {"members": 7,' in more.attrs["details"]  # 32 × 0.2⁷ ≤ 0.001 < 32 × 0.2⁶
    assert '"random": {"cut_bound": "none"}' in more.attrs["details"]


@pytest.mark.parametrize(
    ("made", "changes", "words"),
    [
        (halving(), {"truth": "each"}, "infinite class"),
        (envs.unlocking(), {"truth": "each"}, "infinite class"),
        (envs.unlocking(), {"steps": 10**6}, "the limit is 131,072"),
        (
            halving(tail=lambda k: 0.2**k),
            {},
            r"tail\(0\) − tail\(1\) is 0.8, but weight\(1\) is 0.6",
        ),
        (halving(tail=lambda k: 0), {}, "but weight"),
        (
            halving(weight=lambda k: 1 / (k + 1) / (k + 2), tail=lambda k: 1 / (k + 2)),
            {},
            "lighter",
        ),
    ],
)
def test_bad_infinite_classes(made, changes, words):
    with pytest.raises(InputError, match=words):
        gril.simulate(made, Thompson(), **{"discount": Geometric(0.9), "steps": 100} | changes)


def unlocking_member(k):
    moves = np.array([[[1, 0], [2, 0], [0, 0], [4, 0], [4, 2]]] * 2)
    moves[1, 0, 0] = 3
    percepts = np.eye(3)[[[[0, 1], [0, 0], [0, 0], [0, 0], [2, 0]]] * 2]
    return oracle.Machine(
        percepts, np.repeat(moves[..., None], 3, -1), [0, 0.5, 1], 0, [k or math.inf]
    )


@pytest.mark.parametrize("truth", [0, 3])
def test_unlocking_matches_the_infinite_class(truth, optimised):
    # Over 12 steps, every member after the 20th acts as ν_∞; the last here stands for them all.
    members = [unlocking_member(k) for k in (*range(21), 0)]
    prior = [0.5, *(1 / (2 * k * (k + 1)) for k in range(1, 21)), 1 / 42]
    weights = oracle.Weights(lambda t: 0.8**t)
    qs = [oracle.optimal_q(member, weights, 150) for member in members]
    exact = oracle.enumerate_runs(
        members, prior, truth, oracle.thompson(qs, weights.resampling_steps(12)), 12
    )
    run = {"discount": Geometric(0.8), "steps": 12, "runs": 20_000, "truth": truth}
    result = gril.simulate(envs.unlocking(), Thompson(), **run)
    for metric in METRICS[:4]:
        assert_mean(result[metric], exact[metric])


def test_unlocking_is_explored_only_above_one_over_root_two():
    for gamma in (0.707, 0.708):
        run = {"discount": Geometric(gamma), "steps": 12, "runs": 64, "truth": 0}
        regret = gril.simulate(envs.unlocking(), Thompson(), **run)["regret"].max()
        assert (regret > 1e-12) == (gamma > 0.5**0.5)

"""A forbidden action, a shift and a scaling of the rewards each change only what they should."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gril_jax as gril
from gril_jax.agents import Bayes, Greedy, Informed, Mdl, Optimistic, Thompson
from gril_jax.discounts import ExpSqrt, Geometric, Power
from gril_jax.planning._tabular._comparator import optimum
from gril_jax.planning._tabular._planner import TablePlanner
from tests.support import as_machines, as_pomdps, random_mdps, random_pomdps

seeds, penalties = st.integers(0, 10**6), st.sampled_from([-1e6, -1e9, -1e15, -1e20, -1e100])
AGENTS = {
    "informed": Informed(),
    "thompson": Thompson(),
    "greedy": Greedy(),
    "optimistic": Optimistic(),
    "mdl": Mdl(bursts=False),
    "searched": Bayes(depth=2),
}


def with_action(transitions, rewards, penalty):
    """A new action 0, which moves as the last one does."""
    paid = np.full_like(rewards[:, :, :1], penalty)
    return np.dstack([transitions[:, :, -1:], transitions]), np.dstack([paid, rewards])


def with_pit(transitions, rewards, penalty):
    """A new action 0, which pays well, and leads to a new last state that cannot be left."""
    transitions, rewards = with_action(transitions, rewards, rewards.max())
    transitions, rewards = (np.pad(x, [(0, 0), (0, 1)] * 2) for x in (transitions, rewards))
    transitions[:, :, 0] = transitions[:, -1] = np.eye(transitions.shape[1])[-1]
    rewards[:, -1] = penalty
    return transitions, rewards


def plan_of(transitions, rewards, discount):
    planner = TablePlanner(gril.envs.mdps(transitions, rewards).form, discount, 30)
    plan, _ = planner.window(30)
    values = np.array([plan.value(state, 30) for state in range(3)])
    actions = np.array([[plan.action(m, state, 30) for m in range(3)] for state in range(3)])
    return values, actions, planner.bound


@pytest.mark.parametrize("discount", [Geometric(0.9), ExpSqrt(), Power(2)])
@pytest.mark.parametrize("forbid", [with_action, with_pit])
@settings(max_examples=5)
@given(seeds, penalties)
def test_a_forbidden_action_changes_no_plan(discount, forbid, seed, penalty):
    tables = random_mdps(seed, zeros=0)
    with jax.enable_x64(True):
        values, actions, bound = plan_of(*tables, discount)
        found = plan_of(*forbid(*tables, penalty), discount)
    np.testing.assert_allclose(found[0], values, atol=1e-10)
    np.testing.assert_array_equal(found[1], actions + 1)
    assert found[2] <= 2 * bound + 1e-10


@given(seeds, st.sampled_from([1e-100, 1e-13, 3, 1e80]), st.sampled_from([0, -7, 1e6, -1e11]))
def test_a_shift_and_a_scaling_change_no_plan(seed, scale, shift):
    transitions, rewards = random_mdps(seed)
    with jax.enable_x64(True):
        values, actions, _ = plan_of(transitions, rewards, Geometric(0.99))
        found = plan_of(transitions, scale * (rewards + shift), Geometric(0.99))
    np.testing.assert_allclose(found[0] / scale - shift, values, atol=1e-10 + 1e-15 * abs(shift))
    np.testing.assert_array_equal(found[1], actions)
    assert found[2] / scale < 1e-10


@pytest.mark.parametrize("forbid", [with_action, with_pit])
@settings(max_examples=6)
@given(seeds, penalties, st.sampled_from([0, 0.5, 1]))
def test_a_forbidden_action_changes_no_optimum(forbid, seed, penalty, zeros):
    tables, t = random_mdps(seed, zeros=zeros), np.array([2, 50, 5000, 10**9])
    with jax.enable_x64(True):
        plain, found = (
            optimum(gril.envs.mdps(*x).form, np.arange(3), t).total
            for x in (tables, forbid(*tables, 1e6 * max(penalty, -1e94)))
        )
    last_step = forbid is with_pit  # on which the pit costs nothing, and its door pays well
    np.testing.assert_allclose(found, plain, rtol=1e-11, atol=7 if last_step else 1e-10)


@pytest.mark.parametrize("unused", [-1e15, 1e15])
def test_a_state_that_is_never_reached_changes_no_optimum(unused, x64):
    transitions, rewards = random_mdps(5, zeros=0)
    wider = [np.pad(x, [(0, 0), (0, 1)] * 2) for x in (transitions, rewards)]
    wider[0][:, -1, :, -1], wider[1][:, -1] = 1, unused
    plain, found = (
        optimum(gril.envs.mdps(*x).form, np.arange(3), np.array([3, 700, 10**8])).total
        for x in ((transitions, rewards), wider)
    )
    np.testing.assert_allclose(found, plain, rtol=1e-12)


@pytest.mark.parametrize(
    ("make", "agents"),
    [
        (gril.envs.mdps, AGENTS),
        (as_machines, {"thompson": Thompson(), "greedy": Greedy()}),
        (as_pomdps, {"thompson": Thompson()}),
        (gril.envs.mdps, {"certified": Bayes(work=0.01)}),
    ],
    ids=["mdps", "machines", "pomdps", "mixture"],
)
def test_a_forbidden_action_changes_no_run(make, agents):
    """The plain class has a mild penalty in its place, so that both compile once."""
    tables, run = random_mdps(4, zeros=0), {"discount": Geometric(0.7), "steps": 40, "runs": 16}
    plain, found = (
        gril.simulate(make(*with_action(*tables, x)), agents, metrics=["value_gap"], **run)
        for x in (-1e5, -1e20)
    )
    assert plain["total_reward"].min() > -100
    for metric in ("total_reward", "regret", "value_gap"):
        np.testing.assert_allclose(found[metric], plain[metric], atol=1e-7)
    np.testing.assert_allclose(found["value_gap_bound"], plain["value_gap_bound"], atol=1e-8)
    assert found["value_gap_bound"].max() < 1e-4
    assert json.loads(found.attrs["details"])["bounds"]["planning"] < 1e-5


def test_an_agent_that_may_take_the_penalty_keeps_it_in_its_bound():
    made, run = gril.envs.mdps(np.ones((1, 1, 3, 1)), [[0.9, 1, -1e9]]), {"steps": 9, "runs": 2}
    agents = {"random": gril.agents.Random(), "greedy": Greedy()}
    result = gril.simulate(made, agents, discount=Geometric(0.5), metrics=["value_gap"], **run)
    left = 0.5 ** (1 + 17)  # 17 steps take the mass below 1e-5
    bounds = result["value_gap_bound"].sel(t=9, run=0).squeeze()
    np.testing.assert_allclose(bounds, [1e9 * left, 0], rtol=1e-4, atol=1e-15)  # greedy takes the 1


@pytest.mark.parametrize(
    ("rewards", "best"),
    [
        ([0, 1, -1e9], {1}),
        ([0.5, 0.5 + 1e-10, 0, -1e20], {1}),
        ([0.3, 0.1 + 0.2, -1], {0, 1, 3}),
        ([1e9, 1e9 + 1e-3, 0], {1}),
        ([0, 1e-30, -1], {1}),
    ],
)
def test_only_rounding_makes_a_tie(rewards, best):
    made = gril.envs.mdps(np.ones((1, 1, 4, 1)), [np.resize(rewards, 4)])
    agents = {name: AGENTS[name] for name in ("informed", "greedy")}
    for actions in gril.trace(made, agents, discount=Geometric(0.9), steps=40)["action"]:
        assert set(actions.values) == best


def test_a_fair_gamble_ties_with_nothing():
    transitions = np.array([[[[1, 0], [0.3, 0.7]], [[1, 0], [0.3, 0.7]]]])
    made = gril.envs.mdps(transitions, [[[[0, 0], [-0.7 * 3, 0.9]]] * 2])
    assert made.form.mean_of(made.form.reward).max() > 0
    actions = gril.trace(made, Informed(), discount=Geometric(0.9), steps=40)["action"]
    assert set(actions.values.ravel()) == {0, 1}


def solved(folder, made, **options):
    gril.envs.write_pomdp(made, folder / "model", discount=0.9)
    return gril.planning.solve(folder / "model", precision=1e-3, **options)


@pytest.mark.parametrize("forbid", [with_action, with_pit])
@pytest.mark.parametrize("make", [gril.envs.mdps, as_pomdps])
def test_solve_with_a_forbidden_action(tmp_path, forbid, make):
    transitions, rewards = random_mdps(6, members=1)
    value = np.zeros(3)
    for _ in range(400):
        value = (transitions[0] * (rewards[0] + 0.9 * value)).sum(axis=-1).max(axis=-1)
    found = solved(tmp_path, make(*forbid(transitions, rewards, -1e16)))
    assert found.lower - 1e-9 <= value[0] <= found.upper + 1e-9
    assert found.upper - found.lower <= 1e-3


@pytest.mark.parametrize("horizon", [None, 6])
def test_solve_where_every_action_is_forbidden_somewhere(tmp_path, horizon):
    """The state has a second bit, which is seen, and which says which copy of an action is safe."""
    arrays, _ = random_pomdps(3)
    plain = solved(tmp_path, gril.envs.pomdps(**arrays), horizon=horizon)
    wrong = np.kron(1 - np.eye(2), np.ones((3, 2)))[None, ..., None, None]
    doubled = gril.envs.pomdps(
        np.tile(arrays["transitions"] / 2, (1, 2, 2, 2)),
        np.tile(np.kron(np.eye(2), arrays["observations"]), (1, 2, 1, 1)),
        np.where(wrong, -1e18, np.tile(arrays["rewards"], (1, 2, 2, 1, 1))),
        np.pad(arrays["start"], [(0, 0), (0, 3)]),
    )
    found = solved(tmp_path, doubled, horizon=horizon)
    assert found.lower <= plain.upper + 1e-9 and plain.lower <= found.upper + 1e-9
    assert found.upper - found.lower <= 1e-3

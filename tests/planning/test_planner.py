import numpy as np
import pytest

import gril_jax as gril
from gril_jax.discounts import ExpSqrt, Geometric, Power
from gril_jax.planning import _planner
from gril_jax.planning._tabular._planner import LeadPlanner, TablePlanner
from tests import oracle
from tests.discounts.test_discounts import TERMS
from tests.support import random_machines, random_mdps

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize(("discount", "gamma"), TERMS)
def test_every_window_matches_the_oracle(discount, gamma, monkeypatch):
    monkeypatch.setattr(_planner, "_WINDOW_BYTES", 9 * 6 * 16)  # 16 steps
    transitions, rewards = random_mdps(1, members=2)
    planner = TablePlanner(gril.envs.mdps(transitions, rewards).form, discount, 45)
    weights = oracle.Weights(gamma)
    qs = [oracle.optimal_q(m, weights, 1600) for m in oracle.mdps(transitions, rewards)]
    assert planner.bound < 1e-11
    for t in (1, 2, 3, 4, 5, 16, 17, 36, 37, 38, 45):
        plan, end = planner.window(t)
        assert end > t
        for state in range(3):
            exact = np.array([q(state, t) for q in qs])
            np.testing.assert_allclose(plan.q(state, t), exact, atol=1e-10)
            assert [plan.action(m, state, t) for m in range(2)] == list(map(oracle.best, exact))


def test_ties_go_to_the_lowest_action_at_any_reward_offset():
    rewards = 1e6 + np.array([[0, 0.25, 0.25 + 2**-32, 0.25, -1000]])
    form = gril.envs.mdps(np.ones((1, 1, 5, 1)), rewards).form
    assert TablePlanner(form, Geometric(0.9), 5).window(1)[0].action(0, 0, 1) == 1


def test_close_arms_are_told_apart_when_a_step_weighs_almost_nothing():
    planner = TablePlanner(gril.envs.bandits([[0.5, 0.51]]).form, Power(1.1), 10**7)
    value = np.full((1, 1), 0.51)
    plan = planner._sweep(value, planner._window_info(10**7, 1), 1).plan
    assert plan.action(0, 0, 10**7) == 1


def test_a_capped_lookahead_states_a_bound_that_holds():
    planner = TablePlanner(gril.envs.trap(members=1).form, Power(2), 10)
    assert 1e-6 < planner.bound < 1e-3
    # Staying pays 0.5 for ever. The gamble pays 0, and then 1 for ever with probability 0.5.
    exact = [0.5, 0.5 * (1 - Power(2).weight(10))]
    np.testing.assert_allclose(planner.window(10)[0].q(0, 10)[0], exact, atol=planner.bound)


def test_a_discount_near_one_is_solved_to_its_bound():
    gamma, (transitions, rewards) = 1 - 1e-6, random_mdps(2, members=1, actions=1, zeros=0)
    planner = TablePlanner(gril.envs.mdps(transitions, rewards).form, Geometric(gamma), 5)
    chain, mean = transitions[0, :, 0], (transitions * rewards).sum(axis=-1)[0, :, 0]
    exact = np.linalg.solve(np.eye(3) - gamma * chain, (1 - gamma) * mean)
    assert planner.bound < 1e-8
    assert planner.window(1)[0].q(0, 1)[0, 0] == pytest.approx(exact[0], abs=1e-8)


def test_a_plan_too_large_for_memory_is_refused():
    ones = np.ones((4096, 400, 1, 1))
    with pytest.raises(gril.InputError, match="the plan would need"):
        TablePlanner(gril.envs.machines(ones, ones, [0]).form, ExpSqrt(), 10**9)


@pytest.mark.parametrize(("discount", "gamma"), [TERMS[0], TERMS[1], TERMS[6]])
def test_phases_and_episodes_match_the_oracle(discount, gamma):
    (arrays, machines), (transitions, rewards) = random_machines(2), random_mdps(2)
    episodic = gril.envs.mdps(transitions, rewards, start=[0.5, 0.5, 0], episode_length=4)
    for made, members, filter in [
        (gril.envs.machines(**arrays), machines, np.full(3, 2)),
        (episodic, oracle.mdps(transitions, rewards, [0.5, 0.5, 0], 4), 2),
    ]:
        planner = TablePlanner(made.form, discount, 40)
        qs = [oracle.optimal_q(member, oracle.Weights(gamma), 1000) for member in members]
        for t in (1, 3, 4, 5, 12, 29, 30, 40):
            exact = [q(2, t) for q in qs]
            np.testing.assert_allclose(planner.window(t)[0].q(filter, t), exact, atol=1e-9)


@pytest.mark.parametrize("states", [20, 300])
def test_a_patient_agent_on_a_cycle(states, x64):
    """The value is a geometric series over the cycle's best rewards."""
    gamma, rewards = 0.99999, np.random.default_rng(0).integers(3, size=(2, states, 2)) / 2
    onward = np.tile(np.roll(np.eye(states), 1, axis=1)[:, None], (2, 1, 2, 1))
    planner = TablePlanner(gril.envs.mdps(onward, rewards).form, gril.discounts.Geometric(gamma), 9)
    shares = gamma ** np.arange(states)
    exact = rewards.max(axis=-1) @ shares / shares.sum()
    assert np.abs(planner.value(0, 1) - exact).max() < 1e-14 < planner.bound < 1e-10


@pytest.mark.parametrize("penalty", [0, -1e12])
def test_members_that_differ_in_their_switch_share_a_plan(penalty):
    rng, shape, kinds = np.random.default_rng(0), (2, 2, 3, 2, 3), np.arange(200) % 2
    percepts, after = rng.dirichlet(np.ones(3), shape[:-1]), rng.integers(3, size=shape)
    switches = np.append(rng.integers(1, 400, 199), 10**12)[:, None]
    form = gril.envs.machines(
        percepts[kinds], after[kinds], [penalty, 0.3, 1], switch_at=switches
    ).form
    shared, plain = (
        make(form, Geometric(0.6), 300) for make in (LeadPlanner.if_smaller, TablePlanner)
    )
    assert shared.bound < 1e-9 * max(-penalty, 1)
    filter = rng.integers(3, size=200).astype(np.int32)
    for t in (1, 2, 77, 300):
        np.testing.assert_allclose(shared.q(filter, t), plain.q(filter, t), rtol=1e-12)
        np.testing.assert_array_equal(*(x.window(t)[0].policies(t) for x in (shared, plain)))


def test_on_the_host_a_planner_answers_as_its_window_does():
    planner = TablePlanner(gril.envs.machines(**random_machines(2)[0]).form, Power(2), 10)
    q = np.asarray(planner.q(np.full(3, 2), 4))[1]
    for action in range(len(q)):
        assert planner.gap(1, 2, 4, action) == pytest.approx(q.max() - q[action], abs=1e-12)
        assert planner.is_best(1, 2, t=4, action=action) == (action == q.argmax())
    assert planner.error_bound(1, 2, 4) == planner.bound > 0

"""POMDPs that are easy, but slow to pay. The expected values are those of the underlying MDP."""

import numpy as np
import pytest

import gril_jax as gril
from gril_jax import envs
from gril_jax.agents import Informed, Problem, Random
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.planning._pomdps._search import Budget, Search
from gril_jax.planning._solvers import solver_of


def padded(moves, seen, rewards, start, states):
    """A member with so many states. The new ones come first, and cannot be reached."""
    more = states - len(start)
    moves = np.pad(moves, ((more, 0), (0, 0), (more, 0)))
    moves[np.arange(more), :, np.arange(more)] = 1
    seen, rewards = (
        np.pad(seen, ((0, 0), (more, 0), (0, 0)), "edge"),
        np.pad(rewards, ((more, 0), (0, 0))),
    )
    return moves, seen, rewards, np.pad(start, (more, 0))


def made_of(*members, **settings):
    return envs.pomdps(*map(np.array, zip(*members, strict=True)), **settings)


def best_totals(moves, rewards, steps):
    """Of the MDP, by state, for 1 to `steps` steps."""
    totals = [np.zeros(len(moves))]
    for _ in range(steps):
        totals.append(np.max(rewards + moves @ totals[-1], axis=1))
    return np.array(totals[1:])


def investment(chance):
    """Staying pays 1. Investing pays 0, and may lead for good to a state that pays 2."""
    moves = np.array([[[1, 0], [1 - chance, chance]], [[0, 1], [0, 1]]])
    return moves, np.tile(np.eye(2), (2, 1, 1)), np.array([[1.0, 0], [2, 2]]), np.array([1.0, 0])


def corridor(length, slip=0.0):
    """Left, right or stay. Only the far end is seen. It pays 1, and leads back to the start."""
    moves, places = np.zeros((length, 3, length)), np.arange(length - 1)
    moves[places, 0, np.maximum(places - 1, 0)] = moves[places, 2, places] = moves[-1, :, 0] = 1
    moves[places, 1, places + 1], moves[places, 1, places] = 1 - slip, slip
    at_the_end = np.arange(length) == length - 1
    seen, rewards = np.tile(np.eye(2)[1 * at_the_end], (3, 1, 1)), np.outer(at_the_end, np.ones(3))
    return moves, seen, rewards, np.eye(length)[0]


@pytest.mark.parametrize("states", [2, 40])
def test_where_the_state_is_seen_both_bounds_are_the_mdps(states, x64):
    moves, _, rewards, _ = member = investment(1 / 300)
    t = np.array([1, 100, 599, 700, 5000])
    optimum = solver_of(made_of(padded(*member, states))).optimum(np.arange(1), t)
    exact = best_totals(moves, rewards, 5000)[t - 1, 0]
    np.testing.assert_allclose([optimum.total[:, 0], optimum.upper[:, 0]], [exact] * 2, rtol=1e-10)


@pytest.mark.parametrize(
    ("length", "slip", "discount"),
    [
        (200, 0, Geometric(0.99)),
        (60, 0, ExpSqrt()),
        (60, 0.1, Geometric(0.99)),
        (300, 0.01, Geometric(0.99)),
    ],
    ids=["known", "exp_sqrt", "slippery", "wide"],
)
def test_a_distant_reward_is_found(length, slip, discount):
    """Going right is optimal whatever is seen."""
    moves, _, rewards, _ = member = corridor(length, slip)
    steps, agents = 3 * length + 50, {"informed": Informed(), "random": Random()}
    made = made_of(member, work=0.2)
    result = gril.simulate(made, agents, discount=discount, steps=steps, runs=16, checkpoints=[])
    best = (result["total_reward"] + result["realised_regret"]).mean()
    assert best == pytest.approx(best_totals(moves, rewards, steps)[-1, 0], abs=1e-3)
    assert result["total_reward"].sel(agent="informed").mean() >= 2.9
    assert result["regret"].sel(agent="random").mean() >= 2.9


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9999, None), (0.999, 3000), (1, 500)])
def test_the_upper_bound_is_at_most_qmdp_after_one_round(gamma, horizon):
    moves, _, rewards, _ = member = corridor(40, 0.3)
    value = np.zeros(40)
    for _ in range(horizon or 0):
        value = np.max(rewards + gamma * moves @ value, axis=1)
    if not horizon:
        value = np.linalg.solve(np.eye(40) - gamma * moves[:, 1], rewards[:, 1])
    found = gril.planning.solve(made_of(member), discount=gamma, horizon=horizon, timeout=1e-9)
    assert found.upper == pytest.approx(value[0], rel=1e-8)


def test_qmdp_is_exact_where_a_large_chain_mixes_slowly():
    """A random walk on a ring of 5,000 states, which Krylov's method does not solve."""
    size, weight = 5000, 1e-6
    moves = [[0, s, 0, (s + by) % size, 0.5] for s in range(size) for by in (-1, 1)]
    made = envs.pomdps(moves, [[-1, -1, s, s, 1] for s in range(size)], [[0, 0, 0, -1, -1, 1]])
    solver = solver_of(made)
    q = solver.units.origin + solver.units.size * solver.members[0].revealed_q(weight)
    waves = 1 - (1 - weight) * np.cos(2 * np.pi * np.arange(size) / size)
    np.testing.assert_allclose(q[:, 0], weight * np.fft.ifft(1 / waves).real, atol=1e-9)


def test_states_that_cannot_be_reached_change_nothing(x64):
    def tigers(states):
        moves = np.array([[[1, 0], [0.5, 0.5], [0.5, 0.5]], [[0, 1], [0.5, 0.5], [0.5, 0.5]]])
        rewards = np.array([[-1, -100, 10.0], [-1, 10, -100]])
        heard = (np.array([[[p, 1 - p], [1 - p, p]], *np.full((2, 2, 2), 0.5)]) for p in (0.7, 0.9))
        return made_of(*(padded(moves, x, rewards, np.full(2, 0.5), states) for x in heard))

    run = {"discount": Geometric(0.95), "steps": 200, "runs": 256, "metrics": ["value_gap"]}
    few, *padded_ones = (gril.simulate(tigers(x), Informed(), **run) for x in (2, 5, 33))
    for many in padded_ones:
        np.testing.assert_allclose(many["optimum_gap"], few["optimum_gap"], atol=1e-9)
        bounds = [x["value_gap_bound"].max().item() for x in (many, few)]
        assert bounds[0] == pytest.approx(bounds[1], abs=1e-9)
        spreads = [x["regret"].isel(t=-1).std().item() for x in (many, few)]
        assert spreads[0] == pytest.approx(spreads[1], rel=0.25, abs=1e-9)


def test_the_comparator_takes_up_the_plan_where_its_own_search_is_worse(monkeypatch, x64):
    rng = np.random.default_rng(1)
    moves = 0.8 * np.eye(8)[:, None] + 0.2 * rng.dirichlet([0.2] * 8, (8, 3))
    member = moves, rng.dirichlet(np.ones(3), (3, 8)), rng.normal(size=(8, 3))
    made = made_of(member, rewards_seen=False, work=0.05)
    monkeypatch.setattr("gril_jax.planning._pomdps._solver.work_of_each", lambda *_: 0)
    alone = Problem(made, None, 150).optimum
    with_plan = Problem(made, Geometric(0.95), 150).optimum
    assert alone.total < with_plan.total <= with_plan.upper
    assert with_plan.upper - with_plan.total < 2 / 3 * (alone.upper - alone.total)


def test_a_stage_of_the_search_starts_from_the_last_ones_controller(x64):
    """With no work but one round, the second stage can only evaluate what it is given."""
    rng = np.random.default_rng(2)
    moves = 0.8 * np.eye(8)[:, None] + 0.2 * rng.dirichlet([0.2] * 8, (8, 3))
    made = made_of((moves, rng.dirichlet(np.ones(3), (3, 8)), rng.normal(size=(8, 3))))
    search = Search(Problem(made, None, 1).solver.members[0])
    search.stationary(0.01, 1e-6, Budget(work=3e9))
    before = search.graph.values(search.bounds.alphas)[0]
    search.stationary(0.01, 1e-6, Budget(work=0))
    assert search.graph.values(search.bounds.alphas)[0] == pytest.approx(before, abs=1e-4)

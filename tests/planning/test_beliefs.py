import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import gril_jax as gril
from gril_jax.agents import Informed, Thompson
from gril_jax.agents._sampling._members import Members
from gril_jax.discounts import ExpSqrt, Geometric, Periodic
from gril_jax.planning._pomdps._dense_plan import interpolated
from gril_jax.planning._pomdps._interpolation import Known
from gril_jax.planning._solvers import solver_of
from gril_jax.planning._tabular._comparator import optimum
from tests import oracle
from tests.support import METRICS, as_machines, as_pomdps, assert_mean, random_mdps, random_pomdps


@given(st.integers(0, 10**6))
def test_a_mixture_is_exact_and_as_low_as_the_linear_programme(seed):
    rng = np.random.default_rng(seed)
    beliefs = np.vstack(
        [np.eye(4), rng.dirichlet(np.ones(4), 60) * (rng.random((60, 4)) > 0.2) + 1e-300]
    )
    beliefs /= beliefs.sum(axis=1, keepdims=True)
    cost, target = (beliefs**2).sum(axis=1), rng.dirichlet(np.ones(4))
    least = linprog(cost, A_eq=beliefs.T, b_eq=target).fun
    with jax.enable_x64(True):
        in_a_run = jax.jit(interpolated, static_argnames="pivot")
        assert in_a_run(beliefs, cost, target, pivot=True) == pytest.approx(least, abs=1e-7)
        assert in_a_run(beliefs, cost, target, pivot=False) >= least - 1e-7

    known = Known.of(np.arange(64), beliefs, np.arange(4), cost)
    (nodes,), (shares,), (is_sound,) = known.hull(target[None])
    assert is_sound and shares.min() >= 0
    np.testing.assert_allclose(shares @ beliefs[nodes], target, atol=1e-11)
    assert shares @ cost[nodes] == pytest.approx(least, abs=1e-7)
    (node,), (share,), (rest,) = known.sawtooth(target[None], np.zeros(1, int))
    assert rest.min() > -1e-15
    np.testing.assert_allclose(share * beliefs[node] + rest, target, atol=1e-15)


@settings(max_examples=8)
@given(st.integers(0, 10**6))
def test_bounds_bracket_a_brute_force_search(tmp_path_factory, seed):
    arrays, (member,) = random_pomdps(seed)
    path = tmp_path_factory.mktemp("files") / "random.pomdp"
    gril.envs.write_pomdp(gril.envs.pomdps(**arrays), path, discount=0.9)
    weights = oracle.Weights(lambda t: 0.9 ** (t - 1) * (t <= 6))
    exact = oracle.optimal_q(member, weights, 6)(member.initial[0][2], 1).max() * weights.tail[1]
    for precision, timeout in ((1e-7, 60), (1e-7, 1e-9)):  # the second stops after one round
        found = gril.planning.solve(path, horizon=6, precision=precision, timeout=timeout)
        assert found.lower - 1e-9 <= exact <= found.upper + 1e-9
        assert found.upper - found.lower <= precision or timeout < 1
    # With discount 0.1, six steps leave out at most 2 × 0.1⁶ / 0.9.
    weights = oracle.Weights(lambda t: 0.1 ** (t - 1) * (t <= 6))
    exact = oracle.optimal_q(member, weights, 6)(member.initial[0][2], 1).max() * weights.tail[1]
    found = gril.planning.solve(path, discount=0.1, precision=1e-6)
    assert found.lower - 2.3e-6 <= exact <= found.upper + 2.3e-6


def test_tiger_has_its_published_value(tmp_path):
    gril.envs.write_pomdp(gril.envs.tiger(members=1), tmp_path / "tiger.pomdp")
    found = gril.planning.solve(tmp_path / "tiger.pomdp", precision=1e-6)
    assert 19.37132 < found.lower <= found.upper < 19.37141  # SARSOP's bounds
    assert found.action == "0"
    ten = gril.planning.solve(tmp_path / "tiger.pomdp", horizon=10, discount=1, precision=1e-6)
    assert ten.lower == pytest.approx(9.438168, abs=1e-5)  # pomdp-solve's


def bounds(made, members, checkpoints):
    found = solver_of(made).optimum(members, checkpoints)
    return found.total, found.upper


def test_the_comparator_is_tight_at_any_length(x64):
    transitions, rewards = random_mdps(2, members=2)
    t, members = np.array([1, 7, 512, 513, 10**4, 10**9]), np.arange(2)
    exact = optimum(gril.envs.mdps(transitions, rewards).form, members, t).total
    for bound in bounds(as_pomdps(transitions, rewards), members, t):
        np.testing.assert_allclose(bound, exact, rtol=1e-9)
    # An honest priest two steps away: a cycle of five steps pays 1, and waiting is often free.
    for bound in bounds(gril.envs.heaven_hell(members=2), np.array([1]), t):
        np.testing.assert_allclose(bound[:, 0], t // 5, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("discount", "agent"),
    [(ExpSqrt(), Informed()), (Periodic(Geometric(0.6), [1, 0, 3]), Thompson())],
)
def test_one_class_in_all_three_forms(discount, agent, optimised):
    transitions, rewards = random_mdps(7, zeros=0)  # once refuted, a POMDP ignores what it sees
    run = {
        "discount": discount,
        "steps": 20,
        "runs": 1000,
        "checkpoints": [4],
        "metrics": ["value_gap"],
    }
    makers = (gril.envs.mdps, as_machines, as_pomdps)
    mdps, machines, pomdps = (gril.simulate(x(transitions, rewards), agent, **run) for x in makers)
    np.testing.assert_array_equal(mdps["total_reward"], machines["total_reward"])
    assert pomdps["optimum_gap"].max() < 1e-9
    assert pomdps["value_gap_bound"].max() < 1e-4
    for metric in ["value_gap", *METRICS[: 5 if agent == Thompson() else 3]]:
        assert_mean(mdps[metric] - pomdps[metric], 0, slack=1e-6)


def test_loose_plans_say_so_and_still_bound():
    rng = np.random.default_rng(1)
    transitions = 0.8 * np.eye(8)[:, None] + 0.2 * rng.dirichlet([0.2] * 8, (2, 8, 3))
    tables = transitions, rng.dirichlet(np.ones(3), (2, 3, 8)), rng.normal(size=(1, 8, 3))
    made = gril.envs.pomdps(*tables, rewards_seen=False, work=0)
    agents = {"informed": Informed(), "thompson": Thompson()}
    run = {
        "discount": Geometric(0.9),
        "steps": 30,
        "runs": 400,
        "checkpoints": [3],
        "metrics": ["value_gap"],
    }
    with pytest.warns(UserWarning, match="over a tenth of the regret"):
        result = gril.simulate(made, agents, **run)
    summary = gril.summarise(result).query("metric in ('regret', 'value_gap')")
    assert (summary["high"] >= 0).all()
    # The policy earns at least its lower bound, from which the gap is measured.
    informed = summary.query("agent == 'informed' and metric == 'value_gap'")
    assert (informed["mean"] <= 4 * informed["stderr"] + 1e-9).all()
    assert result["largest_draw_gap"].max() >= result["draw_gap"].max() > 1e-3
    assert '"mean_draw_gap"' in result.attrs["details"]


def test_a_belief_that_learns_in_its_own_way_keeps_its_draw_gap():
    class Tempered(Members):
        def learn(self, knowledge, evidence):
            return knowledge.times(evidence / 2)

    class Wary(Thompson):
        def belief_in(self, problem):
            return Tempered(problem.model, problem.environments.prior)

    run = {"discount": Geometric(0.9), "steps": 20, "runs": 4}
    assert gril.simulate(gril.envs.tiger(members=2), Wary(), **run)["draw_gap"].notnull().all()


def test_plans_cover_beliefs_that_other_members_lead_to():

    result = gril.simulate(
        gril.envs.tiger(members=2), Thompson(), discount=Geometric(0.95), steps=300, runs=64
    )
    assert result["largest_draw_gap"].max() < 1e-4


def blind_grid(side, goal):
    """A walker sees only whether it is at the goal, which pays 1 and restarts it elsewhere."""
    row, column = np.divmod(np.arange(side**2), side)
    steps = [(-1, 0), (1, 0), (0, 1), (0, -1)]
    after = [side * (row + i).clip(0, side - 1) + (column + j).clip(0, side - 1) for i, j in steps]
    moves = np.eye(side**2)[np.transpose(after)]
    moves[goal] = start = (np.arange(side**2) != goal) / (side**2 - 1)
    signals = np.tile(np.eye(2)[1 * (start == 0)], (1, 4, 1, 1))
    arrays = moves[None], signals, moves[None, :, :, goal], start
    return gril.envs.pomdps(*arrays, rewards_seen=False)


@pytest.mark.parametrize(("side", "goal"), [(4, 0), (6, 0)], ids=["dense", "sparse"])
def test_a_plan_earns_what_the_search_found_where_many_plans_tie(side, goal, x64):
    """A merely greedy controller walks into a wall for ever, and earns a twentieth of this."""
    solver = solver_of(blind_grid(side, goal))
    best = solver.optimum(np.array([0]), np.array([10_000]))
    assert best.upper - best.total < 0.1
    assert solver.plan(Geometric(0.95), 100).bound < 1e-5

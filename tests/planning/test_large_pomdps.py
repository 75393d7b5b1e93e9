"""The sparse form and its planner, against the dense ones and the oracle, on small members."""

import itertools

import jax
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st

import gril_jax as gril
from gril_jax import InputError, envs
from gril_jax.agents import Informed, Thompson
from gril_jax.discounts import Finite, Geometric, Periodic
from gril_jax.envs import Percept
from gril_jax.envs._builders import _pomdps
from gril_jax.envs._class import Effort
from gril_jax.envs._forms._pomdp_forms import HiddenState
from gril_jax.planning._pomdps import _graph, _solver
from gril_jax.planning._pomdps._dense_backups import DenseModel
from gril_jax.planning._pomdps._solver import PomdpSolver
from gril_jax.planning._search import mixture_model
from gril_jax.planning._tabular._comparator import optimum
from tests import oracle
from tests.envs.test_pomdp_files import HEAD, WHOLE
from tests.support import assert_mean, random_mdps


@pytest.fixture(autouse=True)
def in_blocks(monkeypatch):
    """The sparse form gets the planner of large POMDPs, however few its states."""
    monkeypatch.setattr(_solver, "MOST_DENSE_STATES", 0)


def joint_table(form):
    table = np.zeros((form.members, form.actions, form.outcomes, form.states, form.states))
    for m in range(form.members):
        state, action, outcome, after, _, probability = form.joint_of(m)
        table[m, action, outcome, state, after] = probability
    return table


def rooms(seed, members=1, states=6, seen=False):
    """Few moves, and observations that tell of overlapping sets of states. Most rewards are < 0."""
    rng = np.random.default_rng(seed)
    moves = rng.random((members, states, 2, states)) ** 2
    moves *= moves >= np.sort(moves)[..., -2, None]
    heard = np.eye(3)[np.arange(states) * 3 // states] + np.zeros((members, 2, 1, 1))
    heard[:, :, 1] = 0.7, 0.3, 0
    tables = {
        "transitions": moves / moves.sum(axis=-1, keepdims=True),
        "observations": heard,
        "rewards": rng.integers(-9, 2, (1, states, 2, 1, 1)) + np.zeros((members, 1, 1, states, 3)),
        "start": np.tile(np.arange(states) % 2 / (states // 2), (members, 1)),
    }
    exact = [oracle.Pomdp(*(x[m] for x in tables.values()), seen) for m in range(members)]
    return tables | {"rewards_seen": seen}, exact


def listed(transitions, observations, rewards, start, **settings):
    """The class, from lists of its nonzero entries."""
    lists = (
        np.column_stack([*x.nonzero(), x[x != 0]]) for x in (transitions, observations, rewards)
    )
    return envs.pomdps(*lists, start, **settings)


def ring(states):
    """An action moves on by its number or stays, a region is seen, and action 0 pays in state 0."""
    moves = [
        [0, s, a, to % states, p]
        for s, a in np.ndindex(states, 2)
        for to, p in ((s + a + 1, 0.8), (s, 0.2))
    ]
    return moves, [[-1, -1, s, s // 10, 1] for s in range(states)], [[-1, 0, 0, -1, -1, 1]]


def exact_value(member, weight, steps):
    weights = oracle.Weights(lambda t: weight(t) * (t <= steps))
    q = oracle.optimal_q(member, weights, steps)
    return q(member.initial[0][2], 1).max() * weights.tail[1]


@pytest.mark.parametrize("seen", [False, True])
def test_both_forms_draw_and_filter_alike(seen, x64):
    arrays, _ = rooms(1, members=3, seen=seen)
    dense, sparse = envs.pomdps(**arrays).form, listed(**arrays).form
    assert type(dense) is not type(sparse)
    np.testing.assert_array_equal(joint_table(sparse), dense.joint)
    np.testing.assert_allclose(sparse.mean_reward, dense.mean_reward)

    belief, keys = np.array([0, 0, 0.2, 0.8, 0, 0]), jax.random.split(jax.random.key(0), 4000)
    step = jax.vmap(sparse.step, (None, None, None, None, 0))
    after, percept = jax.jit(lambda: step(2, HiddenState(3, belief, 0.0), 1, 1, keys))()
    law = dense.joint[2, 1, :, 3]
    counts = np.zeros(law.shape)
    np.add.at(counts, (percept.outcome, after.state), 1)
    assert np.all(np.abs(counts - 4000 * law) <= 4 * np.sqrt(4000 * law * (1 - law)))
    weights = belief @ dense.joint[2, 1, np.asarray(percept.outcome)]
    np.testing.assert_allclose(after.belief, weights / weights.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(after.reward, arrays["rewards"][2, 3, 1, 0, 0])

    @jax.jit
    def seen_by(form):
        filter = np.tile(belief, (3, 1))
        each = jax.vmap(lambda e: form.update(filter, 1, 1, Percept(e)))(np.arange(form.outcomes))
        return *each, *form.forecast(filter, 1, 1)

    assert np.isinf(seen_by(dense)[1]).any()  # some percept refutes some member
    for ours, theirs in zip(seen_by(sparse), seen_by(dense), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


def test_files_give_the_same_class_in_both_forms(tmp_path, monkeypatch):
    """They differ in size and in the order of their names, and one has costs and overrides."""
    (tmp_path / "a.pomdp").write_text(WHOLE)
    other = "states: 2 actions: T wait observations: lit dim T: T uniform T: wait identity "
    other += "O: * : 0 : lit 1 O: * : 1 : dim 1 R: * : * : * : * 4 R: T : 1 : * : lit -2"
    (tmp_path / "b.pomdp").write_text(other)
    dense = envs.pomdps(files=[tmp_path / "?.pomdp"]).form
    monkeypatch.setattr(_pomdps, "MOST_DENSE_STATES", 0)
    made = envs.pomdps(files=[tmp_path / "?.pomdp"])
    for member in range(2):
        envs.write_pomdp(made, tmp_path / f"again{member}.pomdp", member=member)
    recipe = {key: x for key, x in made.recipe.items() if key != "kind"}
    for sparse in (made, envs.pomdps(**recipe), envs.pomdps(files=[tmp_path / "again*"])):
        assert type(sparse.form) is not type(dense)
        np.testing.assert_allclose(joint_table(sparse.form), dense.joint, rtol=1e-15)
        for name in ("mean_reward", "initial", "observation", "percept_reward"):
            np.testing.assert_allclose(getattr(sparse.form, name), getattr(dense, name), rtol=1e-15)


def test_a_file_too_large_for_dense_tables_is_solved(tmp_path):
    """Its 4 × 20,000² transitions are over the limit. Each step pays −1 until the third."""
    head = HEAD.replace("cold start-warm R", "20000").replace("wait T", "4")
    body = "start: 0 T: * identity O: * : * : dim 1 R: * : * : * : * -1 R: * : 2 : * : * 0 "
    (tmp_path / "a.pomdp").write_text(head + body + "T:3:0:0 0 T:3:0:1 1 T:1:1:1 0 T:1:1:2 1")
    found = gril.planning.solve(tmp_path / "a.pomdp", precision=1e-6)
    assert (found.lower, found.upper, found.action) == pytest.approx((-1.9, -1.9, "3"), abs=1e-6)


@settings(max_examples=6)
@given(st.integers(0, 10**6), st.booleans())
def test_bounds_bracket_a_brute_force_search(seed, seen):
    arrays, (member,) = rooms(seed, seen=seen)
    made = listed(**arrays)
    # With discount 0.1, five steps leave out at most 9 × 0.1⁵ / 0.9.
    for gamma, horizon, slack in ((0.9, 5, 1e-9), (0.1, None, 1e-4)):
        exact = exact_value(member, lambda t, gamma=gamma: gamma ** (t - 1), 5)
        for timeout in (60, 1e-9):  # the second stops after one round
            settings = {"horizon": horizon, "precision": 1e-6, "timeout": timeout}
            found = gril.planning.solve(made, discount=gamma, **settings)
            assert found.lower - slack <= exact <= found.upper + slack
            assert found.upper - found.lower <= 1e-6 or timeout < 1
            assert np.max(found.alphas @ arrays["start"][0]) == pytest.approx(found.lower)


def test_the_comparator_brackets_the_largest_totals(x64):
    arrays, (member,) = rooms(3)
    found = PomdpSolver(listed(**arrays).form, Effort()).optimum(np.arange(1), np.array([2, 5]))
    exact = [exact_value(member, lambda t: 1.0, steps) for steps in (2, 5)]
    np.testing.assert_allclose([found.total[:, 0], found.upper[:, 0]], [exact, exact], atol=1e-5)

    transitions, rewards = random_mdps(2, members=2)
    t, members = np.array([1, 7, 32, 33, 10**4, 10**9]), np.arange(2)
    exact = optimum(envs.mdps(transitions, rewards).form, members, t).total
    shown, paid = np.tile(np.eye(3), (2, 2, 1, 1)), rewards[..., None] + np.zeros((2, 1, 1, 1, 3))
    found = PomdpSolver(listed(transitions, shown, paid, [1, 0, 0]).form, Effort()).optimum(
        members, t
    )
    np.testing.assert_allclose([found.total, found.upper], [exact, exact], rtol=1e-9)


@pytest.mark.parametrize(
    ("discount", "work"), [(Geometric(0.5), 0), (Periodic(Geometric(0.5), [1, 0, 3]), 1)]
)
def test_a_plan_earns_its_lower_bound_and_bounds_the_optimum(discount, work, x64):
    """At every belief of four steps. A lookahead of at least the bound gives the first claim."""
    arrays, _ = rooms(5, members=2)
    dense, sparse = envs.pomdps(**arrays), listed(**arrays).form
    plan = PomdpSolver(sparse, Effort(work=work)).plan(discount, 4).whole(5)
    tight = gril.agents.Problem(dense, discount, 4).plan.whole(5)

    @jax.jit
    def at(plan, belief, t):
        filter, world = jax.numpy.stack([belief, belief]), HiddenState(0, belief, 0.0)
        action, value = plan.action(1, filter, t), plan.value(filter, t)[1]
        gap, q = plan.gap(1, world, t, action), plan.q(filter, t)[1, action]
        return value, value + plan.error_bound(1, world, t), gap, q

    beliefs, widths = arrays["start"][1:], []
    for t in range(1, 5):
        for belief in beliefs:
            (lower, upper, gap, q), (least, most, *_) = (at(x, belief, t) for x in (plan, tight))
            assert lower <= most + 1e-9 and least <= upper + 1e-9
            assert gap <= 1e-9 and q == pytest.approx(lower - gap)
            widths.append(upper - lower)
        after = np.einsum("ns,aest->naet", beliefs, dense.form.joint[1]).reshape(-1, 6)
        beliefs = after[after.any(axis=1)] / after.sum(axis=1)[after.any(axis=1), None]
    assert (max(widths) < 0.05) == bool(work)


def test_a_study_agrees_with_the_dense_form():
    arrays, _ = rooms(7, members=2)
    run = {"discount": Geometric(0.5), "steps": 8, "runs": 400, "checkpoints": [3]}
    dense, sparse = (
        gril.simulate(make(**arrays), Thompson(), **run, metrics=["value_gap"])
        for make in (envs.pomdps, listed)
    )
    assert sparse["optimum_gap"].max() < 1e-3 and 0 < sparse["draw_gap"].max() < 0.1
    for metric in ("regret", "total_reward", "posterior_truth", "value_gap"):
        assert_mean(dense[metric] - sparse[metric], 0, slack=1e-3)


def test_the_mixture_is_the_same_in_both_forms():
    arrays, _ = rooms(2, members=2, seen=True)
    prior = np.array([0.3, 0.7])
    models = (mixture_model(make(**arrays).form, prior) for make in (envs.pomdps, listed))
    jax.tree.map(np.testing.assert_allclose, *(DenseModel.of([model]) for model in models))


def test_planning_keeps_to_one_thread(monkeypatch, x64):
    """BLAS rounds differently on more, so workers would not all make the same plan."""
    form, threads = envs.pomdps(*ring(20)).form, set()
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def spy(table, distinct=_graph.distinct):
        threads.add(min(library.num_threads for library in blas.lib_controllers))
        return distinct(table)

    monkeypatch.setattr(_graph, "distinct", spy)
    with blas.limit(limits=2):
        PomdpSolver(form, Effort(work=0)).plan(Finite(3), 3).whole(3)
    assert threads == {1}


@pytest.mark.parametrize("gamma", [0.95, 0.99])
def test_the_controller_is_as_good_as_the_search(gamma, x64):
    """A blind walk to the corner of a grid, in which many actions tie. Then it starts anywhere."""
    moves = [[0, 15, -1, s, 1 / 15] for s in range(15)]
    for s, (a, by) in itertools.product(range(15), enumerate([(-1, 0), (1, 0), (0, 1), (0, -1)])):
        moves.append([0, s, a, np.clip(np.add(divmod(s, 4), by), 0, 3) @ [4, 1], 1])
    seen, start = [[-1, -1, s, s // 15, 1] for s in range(16)], (np.arange(16) < 15) / 15
    form = envs.pomdps(moves, seen, [[-1, -1, -1, 15, -1, 1]], start).form
    assert PomdpSolver(form, Effort()).plan(Geometric(gamma), 9).bound < 1e-5


@pytest.mark.parametrize(
    ("place", "row", "words"),
    [
        (0, [0, 3, 1, 3, 0.1], r"transitions\[0, 3, 1\] sums to 0.9"),
        (0, [0, 3, 1, 9, -0.5], r"transitions\[0, 3, 1, 9\] is -0.5"),
        (1, [1, 0, 0, 0, 1], r"transitions\[1, 0, 0\] sums to 0"),
        (1, [0, 0, 0.5, 0, 1], r"observations\[20, 2\] is 0.5; it must be a whole number"),
        (2, [0, 2**28, 0, 0, 0, 1], "the largest factor is the states"),
        (0, [0, -1, -1, 2**20, 0], r"transitions\[0, 20, 0\] sums to 0"),
    ],
)
def test_bad_lists(place, row, words):
    lists = ring(20)
    lists[place].append(row)
    with pytest.raises(InputError, match=words):
        envs.pomdps(*lists)


def test_what_cannot_fit_is_refused_before_planning(monkeypatch):
    moves, _, paid = lists = ring(3000)
    with pytest.raises(InputError, match="has 5 columns; as a list of entries it needs 6"):
        envs.pomdps(moves, moves, moves)
    with pytest.raises(InputError, match=r"needs [\d,]+ backups.*use a geometric discount"):
        gril.simulate(envs.pomdps(*lists), Informed(), discount=Finite(10**6), steps=10**6)
    regions = [[-1, -1, s, s // 250, 1] for s in range(3000)]
    blind = envs.pomdps(moves, regions, paid, rewards_seen=False)
    monkeypatch.setattr("gril_jax._base._limits.memory", lambda: 10**8)
    with pytest.raises(InputError, match=r"planning would need .* of memory"):
        gril.simulate(blind, Informed(), discount=Geometric(0.9), steps=10)


@pytest.mark.parametrize("discount", [Geometric(0.5), gril.discounts.Finite(6)], ids=repr)
def test_the_order_of_tied_actions_favours_none(discount):
    """Actions 0 and 2 do the same, and action 1 pays less. So each gets half of the six steps."""
    moves = [[0, s, -1, (s + 1) % 3, 1] for s in range(3)]
    made = envs.pomdps(moves, [[-1, -1, -1, 0, 1]], [[-1, -1, a, -1, -1, 1] for a in (0, 2)])
    run = {"discount": discount, "steps": 6, "runs": 256, "metrics": ["pulls"]}
    pulls = gril.simulate(made, gril.agents.Informed(), **run)["pulls"].sel(t=6)
    assert not pulls.sel(action=1).any()
    assert_mean(pulls.sel(action=2), 3)

"""context_tree, against the enumeration of all trees and against plain NumPy."""

import itertools
import json
from collections import Counter

import jax
import numpy as np
import pytest
import xarray as xr

import gril_jax as gril
from benchmarks.plain_trees import all_trees, context_tree
from gril_jax import InputError, envs
from gril_jax._compiling._jit import jit
from gril_jax.agents import ContextTree, Problem
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.envs import Percept
from tests.support import assert_mean, assert_same_runs

USUAL, MASS = Geometric(0.7), 0.8


def machine(percepts):
    return envs.machines(
        np.full((1, 1, 2, percepts), 1 / percepts),
        np.zeros((1, 1, 2, percepts), int),
        np.arange(percepts),
    )


def learnt(percepts, depth, steps, **settings):
    """A belief, its knowledge, and the history: one in which the last percept tends to repeat."""
    rng, history = np.random.default_rng(steps), [(0, 0)]
    for _ in range(steps):
        percept = history[-1][1] if rng.random() < 0.5 else rng.integers(percepts)
        history.append((int(rng.integers(2)), int(percept)))
    agent = ContextTree(depth=depth, mass=MASS, **settings)
    belief = agent.prepare(Problem(machine(percepts), USUAL, 1000)).belief

    def observe(carry, step):
        place, evidence = belief.track(carry[1], 1, step[0], Percept(step[1]))
        return (belief.learn(carry[0], evidence), place), None

    start = belief.start(None), belief.locate(Percept())
    (stored, _), _ = jit(lambda x: jax.lax.scan(observe, start, x))(np.int32(history[1:]))
    return belief, jax.device_get(stored), history[1:]


def contexts_in(belief, stored):
    """Each node's symbols, from its links alone."""
    children, contexts = stored.children.reshape(belief.size, -1), {0: ()}
    for node in range(stored.used):
        contexts |= {
            int(x): (*contexts[node], symbol) for symbol, x in enumerate(children[node]) if x
        }
    return [contexts[node] for node in range(stored.used)]


@pytest.mark.parametrize(
    ("percepts", "depth", "steps"), [(3, 0, 9), (3, 1, 25), (2, 2, 7), (2, 2, 60)]
)
def test_the_marginal_likelihood_is_the_sum_over_all_trees(percepts, depth, steps, x64):
    _, stored, history = learnt(percepts, depth, steps)
    trees = (all_trees(2, percepts, history, depth=depth, mass=MASS, action=a) for a in range(2))
    exact = sum(np.log(sum(weight for _, weight in own)) for own in trees)
    assert stored.log_likelihood == pytest.approx(exact, rel=1e-11)


def test_trees_and_their_laws_are_drawn_from_the_posterior(x64):
    belief, stored, history = learnt(3, 1, 40)
    contexts, draws = contexts_in(belief, stored), 20_000
    assert len(contexts) == 1 + 3 + 6  # every context has occurred

    def draw(key):
        stops = belief.draw(stored, jax.random.fold_in(key, 0))
        return stops, belief.mdp(stored, stops, jax.random.fold_in(key, 1)).probs

    stops, probs = jax.device_get(jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), draws)))

    def leaves(stopped):
        at = {x for x, stop in zip(contexts, stopped, strict=True) if stop}
        return frozenset(x for x in at if not any(x[:k] in at for k in range(len(x))))

    trees = dict(all_trees(2, 3, history, depth=1, mass=MASS, action=1))
    drawn, total = Counter(map(leaves, stops[:, :, 1])), sum(trees.values())
    assert drawn.keys() <= trees.keys() and len(drawn) > 4
    for tree, weight in trees.items():
        assert abs(drawn[tree] - draws * weight / total) <= 4 * np.sqrt(draws * weight / total) + 1

    seen = [
        ((e, a), percept)
        for (a, e), (action, percept) in itertools.pairwise([(0, 0), *history])
        if action == 1
    ]
    for node, context in ((i, x) for i, x in enumerate(contexts) if len(x) == 2):
        mean = 0
        for tree, weight in trees.items():
            (leaf,) = (x for x in tree if context[: len(x)] == x)
            counts = np.bincount([e for x, e in seen if x[: len(leaf)] == leaf], minlength=3)
            mean += weight / total * (counts + MASS / 3) / (counts.sum() + MASS)
        assert_mean(xr.DataArray(probs[:, node, 1, 0], dims="run"), mean[0])


@pytest.mark.parametrize("room", [None, 100])
def test_a_step_leads_to_the_longest_stored_context_that_it_ends(room, x64):
    belief, stored, _ = learnt(3, 3, 150, contexts=room)
    contexts = contexts_in(belief, stored)
    assert len(contexts) == room or (not room and 128 < len(contexts) < belief.size)
    key = jax.random.key(0)
    mdp = jit(lambda: belief.mdp(stored, belief.draw(stored, key), key))()
    after, nodes = np.asarray(mdp.next_state), {x: i for i, x in enumerate(contexts)}
    for (node, context), action, percept in itertools.product(
        enumerate(contexts), range(2), range(3)
    ):
        longer = (percept, action, *context)
        longest = next(longer[:k] for k in range(6, -1, -1) if longer[:k] in nodes)
        assert after[node, action, percept] == nodes[longest]
    np.testing.assert_allclose(np.sum(mdp.probs[: len(contexts)], axis=-1), 1)


def test_it_earns_what_the_plain_version_does(optimised):
    made, steps = envs.line_maze(), 120
    result = gril.simulate(
        made,
        ContextTree(depth=1, warm_up=10),
        discount=USUAL,
        steps=steps,
        runs=2000,
        checkpoints=[30],
    )
    epochs, rng = Problem(made, USUAL, steps).epochs(), np.random.default_rng(0)
    settings = {"steps": steps, "gamma": 0.7, "depth": 1, "warm_up": 10, "rng": rng}
    member, draws = (
        (made.form.joint[0], made.form.initial[0], np.arange(2.0)),
        epochs.starts(epochs.count(steps)),
    )
    plain = np.array(
        [context_tree(*member, draws_at=draws, **settings) for _ in range(300)]
    ).cumsum(axis=1)
    for t in (30, steps):
        ours = result["total_reward"].sel(t=t)
        assert_mean(
            xr.DataArray(plain[:, t - 1], dims="run"),
            ours.mean().item(),
            slack=4 * ours.std().item() / np.sqrt(2000),
        )


def test_a_run_that_is_out_of_room_goes_on_and_says_how_often():
    run = {"discount": USUAL, "steps": 600, "runs": 8, "checkpoints": []}
    with pytest.warns(UserWarning, match=r"at \d\d.\d% of its steps it had no room.* the 30 that"):
        result = gril.simulate(envs.line_maze(), ContextTree(contexts=30), **run)
    assert (result["contexts"] == 30).all() and (result["out_of_room"] > 0).all()
    assert result["total_reward"].mean() > 0.3 * 600


@pytest.mark.parametrize(
    "more", [{"discount": ExpSqrt()}, {"discount": USUAL, "feedback": {"delay": 3, "batch": 2}}]
)
def test_it_learns_under_other_discounts_and_late_feedback_whoever_shares_its_block(more):
    run = {"steps": 400, "checkpoints": [200], **more}
    many, few = (
        gril.simulate(envs.line_maze(), ContextTree(), runs=runs, kernel=kernel, **run)
        for runs, kernel in ((16, "auto"), (2, "reference"))
    )
    assert many["total_reward"].diff("t").mean() > 0.3 * 200  # a random walk earns 0.25 a step
    assert_same_runs(many.isel(run=[0, 1]), few, ["total_reward", "contexts"])
    assert json.loads(many.attrs["details"])["agents"]["context_tree"]["room_for_contexts"] == 127


def test_what_cannot_fit_is_refused():
    with pytest.raises(
        InputError, match=r"100,000 contexts × 4 actions × 18 percepts.*contexts = 14563"
    ):
        ContextTree(contexts=10**5).prepare(Problem(envs.cheese_maze(), USUAL, 10**6))
    with pytest.raises(InputError, match="mass is 0"):
        ContextTree(mass=0)

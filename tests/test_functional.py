"""The public pieces, in a user's own transformations, and against the tuned code."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax import functional as F
from gril_jax import samplers
from gril_jax.agents import Posterior, Problem, Thompson
from gril_jax.discounts import ExpSqrt, Finite, Geometric, Periodic, Table
from tests.support import random_machines, random_mdps

RNG = np.random.default_rng(0)
MDP = F.Mdp(RNG.dirichlet([1, 1], (5, 3)), RNG.integers(5, size=(5, 3, 2)), RNG.random((5, 3, 2)))
WEIGHTS = RNG.uniform(0.05, 0.3, 20)


def by_loops(reward):
    value, qs = np.zeros(5), []
    for weight in WEIGHTS[::-1]:
        q = np.zeros((5, 3))
        for (s, a, b), after in np.ndenumerate(MDP.next_state):
            q[s, a] += MDP.probs[s, a, b] * (weight * reward[s, a, b] + (1 - weight) * value[after])
        value, qs = q.max(axis=1), [q, *qs]
    return np.array(qs)


def test_backward_induction_under_jit_vmap_and_grad(x64):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def both(rewards):
        return jax.vmap(lambda r: F.backward_induction(MDP._replace(reward=r), WEIGHTS))(rewards)

    for rewards in RNG.normal(size=(2, 2, 5, 3, 2)):
        np.testing.assert_allclose(both(rewards), list(map(by_loops, rewards)), atol=1e-14)
    slope = jax.grad(lambda r: F.backward_induction(MDP._replace(reward=r), WEIGHTS)[0, 0, 0])
    nudge = 1e-7 * RNG.normal(size=(5, 3, 2))
    change = (by_loops(MDP.reward + nudge) - by_loops(MDP.reward))[0, 0, 0]
    assert np.sum(slope(MDP.reward) * nudge) == pytest.approx(change, rel=1e-5)


def test_pieces_keep_their_dtype(x64):
    single = F.Mdp(MDP.probs.astype("f"), MDP.next_state, MDP.reward.astype("f"))
    assert F.backward_induction(single, WEIGHTS.astype("f")).dtype == np.float32
    assert F.backup(single, np.zeros(5, "f"), 0.5).dtype == np.float32
    assert F.bayes_update(np.zeros(2, "f"), np.zeros(2, "f")).dtype == np.float32


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.backup(MDP, [0] * 4, 0.5), r"value has shape \[4\]; it must be \[5\]"),
        (lambda: F.backup(MDP, np.zeros(5), [0.5]), "weight has shape"),
        (lambda: F.backward_induction((*MDP[:2], MDP.reward[..., 0]), WEIGHTS), "reward has shape"),
        (lambda: F.bayes_update([0, 0], [0, 0, 0]), "log_likelihood has shape"),
        (lambda: F.interaction(gril.envs.trap(), Thompson(), steps=3), "enable_x64"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(gril.InputError, match=words):
        call()


def test_a_next_state_out_of_range_is_not_a_number():
    beyond = MDP._replace(next_state=np.where(np.arange(5)[:, None, None] == 2, 5, MDP.next_state))
    assert np.isnan(F.backup(beyond, np.zeros(5), 0.5)).all(axis=1).tolist() == [0, 0, 1, 0, 0]


def test_the_planner_is_backward_induction(x64):
    made, discount = gril.envs.mdps(*random_mdps(1, members=20, states=4)), Finite(12)
    plan, weights = Problem(made, discount, 12).plan, discount.weight(np.arange(1, 13))
    exact = np.array([F.backward_induction(made.form.mdp(m), weights) for m in range(20)])
    for t, state in ((1, 0), (7, 3), (12, 2)):
        np.testing.assert_allclose(plan.q(state, t), exact[:, t - 1, state], atol=1e-13)
        assert plan.action(5, state, t) == exact[5, t - 1, state].argmax()


def test_the_posterior_is_bayes_update(x64):
    made = gril.envs.bandits([[0.1, 0.5], [0.0, 0.2], [0.5, 0.9]], prior=[5, 3, 2])
    win = gril.envs.Percept(1, 0, 1.0, 0)
    posterior = Posterior.start(made.form, made.prior, win).observe(made.form, 1, 0, win)
    logs = F.bayes_update(jnp.log(made.prior), jnp.log(jnp.array([0.1, 0, 0.5])))
    for weights in (posterior.weights, np.exp(logs)):
        np.testing.assert_allclose(weights, [1 / 3, 0, 2 / 3], rtol=1e-14)


@pytest.mark.parametrize(
    ("made", "agent", "discount"),
    [
        (gril.envs.river_swim(members=8), Thompson(), ExpSqrt()),
        (gril.envs.chain(members=3), Thompson(), Periodic(Table([1, 5, 2], 0.8), [1, 0.1, 3])),
        (gril.envs.machines(**random_machines(0)[0]), gril.agents.Bayes(depth=1), Geometric(0.8)),
        (gril.envs.chain(members=3), gril.agents.Psrl(), Table([1, 1, 1], 0.5)),
    ],
)
def test_my_own_loop_takes_a_studys_steps(made, agent, discount, x64, monkeypatch):
    settings = {"discount": discount, "steps": 60}
    traced = gril.trace(made, agent, truth=2, **settings).isel(agent=0)
    stream = int(gril._fast._random.streams(0, np.array([2]), np.array([0]))[0])
    monkeypatch.setattr("gril_jax._simulate.halves", lambda _: jnp.array(divmod(stream, 2**32)))
    init, step = F.interaction(made, agent, **settings)
    state, seen = jax.lax.scan(lambda x, _: step(x), init(jax.random.key(0), 2), length=61)
    for name in ("state", "action", "observation", "reward"):
        np.testing.assert_array_equal(getattr(seen, name)[:60], traced[name])
    assert (state.t, np.isnan(seen.reward[60])) == (62, True)


def test_my_own_loop_over_plain_keys(x64):
    arms = gril.envs.bandits([[0.3, 0.3], [0.9, 0.9]])
    init, step = F.interaction(arms, Thompson(), discount=Geometric(0.9), steps=5)

    def rewards(seed):
        return jax.lax.scan(lambda x, _: step(x), init(jax.random.key(seed), 0), length=5)[1].reward

    totals = np.asarray(jax.jit(jax.vmap(rewards))(jnp.arange(4000))).sum(axis=1).astype(int)
    expected = 4000 * stats.binom.pmf(range(6), 5, 0.3)
    assert stats.chisquare(np.bincount(totals, minlength=6), expected).pvalue > 1e-3
    with pytest.raises(gril.InputError, match="truth is 2"):
        init(jax.random.key(0), 2)


def test_my_own_loop_maps_over_runs_that_draw_at_different_steps(x64):
    made, agent = gril.envs.chain(members=3), gril.agents.Psrl(schedule="doubling")
    init, step = F.interaction(made, agent, discount=Geometric(0.5), steps=20)

    def actions(seed):
        state = init(jax.random.key(seed), 0)
        return jax.lax.scan(lambda x, _: step(x), state, length=20)[1].action

    np.testing.assert_array_equal(jax.vmap(actions)(jnp.arange(3))[2], actions(2))


def test_a_gradient_through_steps(x64):
    """By the first log-weights, that of the log-posterior is one-hot less the posterior."""
    init, step = F.interaction(
        gril.envs.chain(members=3), Thompson(), discount=Geometric(0.5), steps=9
    )

    def posterior(logits):
        state = init(jax.random.key(1), 1)
        memory = state.run.memory
        memory = memory.replace(knowledge=memory.knowledge.replace(log_weights=logits))
        state = state._replace(run=state.run._replace(memory=memory))
        return jax.lax.scan(lambda x, _: step(x), state, length=9)[0].memory.posterior.weights

    slope = jax.grad(lambda logits: jnp.log(posterior(logits)[1]))(jnp.zeros(3))
    np.testing.assert_allclose(slope, np.eye(3)[1] - posterior(jnp.zeros(3)), atol=1e-12)


def test_samplers_in_32_bits_with_plain_keys():
    def draws(seed):
        key = jax.random.key(seed)
        index = samplers.categorical(key, jnp.log(jnp.array([2.0, 0, 6])))
        return index, samplers.gamma(key, 0.4), samplers.dirichlet(key, jnp.array([2.0, 3]))[0]

    index, gamma, beta = jax.jit(jax.vmap(draws))(jnp.arange(5000))
    assert stats.chisquare(np.bincount(index)[::2], [1250, 3750]).pvalue > 1e-3
    assert stats.kstest(gamma, stats.gamma(0.4).cdf).pvalue > 1e-3
    assert stats.kstest(beta, stats.beta(2, 3).cdf).pvalue > 1e-3


def test_expectimax_to_the_end_of_a_life_is_bayes_optimal(x64):
    """Two pulls: 0.5 from either arm, and then the better one, whose mean is 0.82."""
    form = gril.envs.bandits([[0.9, 0.1], [0.1, 0.9]]).form
    found = gril.planning.expectimax(form, np.full(2, 0.5), 0, 1, np.ones(2))
    np.testing.assert_allclose(found, [1.32, 1.32])


def test_the_shapes_in_annotations_are_checked(x64):
    with pytest.raises(Exception, match=r"log_likelihood is float64\[3\]"):
        F.bayes_update(np.zeros(2), np.zeros(3))

"""The agents with priors of their own, against plain NumPy, SciPy and enumeration."""

import math
from functools import cache

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax.agents._rivals import _index
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.discounts._epochs import Epochs
from gril_jax.envs import Percept
from gril_jax.planning._tabular import _sampled
from tests import oracle
from tests.discounts.test_discounts import exp_sqrt
from tests.support import assert_mean, assert_same_runs, random_mdps


def kl(p, q):
    return special.rel_entr(p, q) + special.rel_entr(1 - p, 1 - q)


def kl_root(p, budget):
    top = 1 - 1e-16
    if kl(p, top) <= budget or p == 1:
        return 1.0
    return optimize.brentq(lambda q: kl(p, q) - budget, p, top, xtol=1e-15)


def test_the_kl_index(x64):
    grid = np.meshgrid([0, 1e-6, 0.01, 0.3, 0.5, 0.9, 0.9999, 1], [1e-8, 1e-4, 0.02, 0.7, 3, 20])
    found = _index.kl_index(*map(jnp.asarray, grid))
    np.testing.assert_allclose(found, np.vectorize(kl_root)(*grid), atol=1e-10)


@pytest.mark.parametrize(
    ("agent", "index"),
    [(ag.Ucb1(ties="first"), lambda p, d: p + math.sqrt(2 * d)), (ag.KlUcb(ties="first"), kl_root)],
)
def test_ucb_takes_the_arm_of_its_index(agent, index):
    trace = gril.trace(gril.envs.bandits([[0.3, 0.6, 0.5]]), agent, steps=150).squeeze()
    pulls, paid = np.zeros((2, 3))
    for n, (action, reward) in enumerate(
        zip(trace["action"].data, trace["reward"].data, strict=True)
    ):
        bounds = np.eye(3)[n] if n < 3 else list(map(index, paid / pulls, math.log(n) / pulls))
        assert action == oracle.best(np.array(bounds))
        pulls[action] += 1
        paid[action] += reward


@pytest.mark.parametrize(("alpha", "beta", "pays"), [(1, 2, None), (0.5, 0.7, [0.2, 0.9])])
def test_beta_thompson_by_enumeration(alpha, beta, pays):
    # An arm that always pays r is flipped into one that wins with chance r.
    means = pays or [0.2, 0.9]

    @cache
    def regret(counts, left):
        if not left:
            return 0
        first, second = (stats.beta(alpha + wins, beta + losses) for losses, wins in counts)
        chance = integrate.fixed_quad(lambda u: second.cdf(first.ppf(u)), 0, 1, n=200)[0]
        total = 0.7 * chance
        for arm, won in np.ndindex(2, 2):
            after = np.array(counts)
            after[arm, won] += 1
            p = (1 - chance if arm else chance) * (means[arm] if won else 1 - means[arm])
            total += p * regret(tuple(map(tuple, after)), left - 1)
        return total

    made = gril.envs.mdps([[[[1], [1]]]], [pays]) if pays else gril.envs.bandits([means])
    result = gril.simulate(made, ag.BetaThompson(alpha=alpha, beta=beta), steps=5, runs=60_000)
    assert_mean(result["regret"], [regret(((0, 0), (0, 0)), t) for t in range(1, 6)])


@pytest.mark.parametrize("prior", ["beta", "normal_gamma"])
def test_psrl_draws_from_the_conjugate_posterior(prior, x64):
    parameters = [2, 0.5] if prior == "beta" else [0.3, 2, 1.5, 0.4]
    agent = ag.Psrl(concentration=0.4, reward_prior=prior, reward_parameters=parameters)
    belief = agent.prepare(
        ag.Problem(gril.envs.standard_river_swim(episode_length=3), None, 9)
    ).belief
    rewards = np.array([1, 0, 1, 1.0] if prior == "beta" else [1, -2, 0.5, 4])
    known = belief.start(jax.random.key(0))
    for reward, arrived in zip(rewards, [3, 3, 1, 3], strict=True):  # each from state 2
        known = belief.learn(known, belief.track(2, 1, 1, Percept(0, arrived, reward, 2))[1])
    keys = jax.random.split(jax.random.key(0), 20_000)
    probs, means, *_ = jax.jit(jax.vmap(lambda key: belief.draw(known, key)))(keys)
    if prior == "beta":
        law = stats.beta(2 + 3, 0.5 + 1)
    else:  # the textbook update, whose marginal for the mean is Student's
        mean = rewards.mean()
        rate = 0.4 + 4 * rewards.var() / 2 + 2 * 4 * (mean - 0.3) ** 2 / (2 * 6)
        law = stats.t(7, (2 * 0.3 + 4 * mean) / 6, math.sqrt(rate / (3.5 * 6)))
    assert stats.kstest(means[:, 2, 1], law.cdf).pvalue > 1e-3
    assert stats.kstest(probs[:, 2, 1, 3], stats.beta(3.4, 3).cdf).pvalue > 1e-3


@pytest.mark.parametrize("discount", [(Geometric(0.8), lambda t: 0.8**t), (ExpSqrt(), exp_sqrt)])
def test_a_drawn_mdp_gets_its_discounted_optimal_policy(discount, x64):
    transitions, rewards = random_mdps(7, members=8, states=4, actions=3)
    sweeps = _sampled.DiscountedSweeps(discount[0], Epochs.fixed(4), 8)
    sweep = sweeps.at(6)
    means = np.sum(transitions * rewards, axis=-1)
    ranks = _sampled.tie_ranks(None, 4, 3)
    found = jax.vmap(lambda mdp: _sampled.optimal_policy(None, sweep, mdp, ranks, sweeps.rows))(
        _sampled.DrawnMdp(transitions, means)
    )
    for policy, member in zip(found, oracle.mdps(transitions, rewards), strict=True):
        q = oracle.optimal_q(member, oracle.Weights(discount[1]), 300)
        exact = [[q(s, 5 + k).argmax() for s in range(4)] for k in range(len(policy))]
        np.testing.assert_array_equal(policy, exact)


def optimistic_q(probs, radius, reward, value):
    """The inner maximisation as Jaksch, Ortner and Auer state it."""
    q = np.array(reward)
    for row in np.ndindex(reward.shape):
        p, order = probs[row].copy(), np.argsort(value)
        p[order[-1]] = min(1, p[order[-1]] + radius[row] / 2)
        for state in order[:-1]:
            p[state] -= min(p[state], max(p.sum() - 1, 0))
        q[row] += p @ value
    return q


def test_the_best_plausible_row_is_a_linear_programme(x64):
    rng = np.random.default_rng(0)
    probs, radius, value = rng.dirichlet([1] * 4, (4, 2)), rng.random((4, 2)), rng.random(4)
    found = _sampled.Plausible(probs, radius, 0 * radius).q(value)
    for row in np.ndindex(
        radius.shape
    ):  # the unknowns are the mass that each state gains and loses
        bounds = [(0, 1)] * 4 + [(0, p) for p in probs[row]]
        moves = optimize.linprog(
            [*-value, *value], [[1] * 8], [radius[row]], [[1] * 4 + [-1] * 4], [0], bounds
        )
        assert found[row] == pytest.approx(probs[row] @ value - moves.fun)


def ucrl2(states, length, delta=0.9):
    """From the counts at step t, the visits that are allowed and the policy."""

    def plan(moves, paid, t):
        n = np.maximum(moves.sum(axis=-1), 1)
        reward = paid / n + np.sqrt(7 * math.log(4 * states * t / delta) / (2 * n))
        radius = np.sqrt(14 * states * math.log(4 * t / delta) / n)
        value, policy = np.zeros(states), []
        while True:
            q = optimistic_q(moves / n[..., None], radius, reward, value)
            policy.insert(0, [oracle.best(row) for row in q])
            if len(policy) == length or (not length and np.ptp(q.max(1) - value) < t**-0.5):
                return n, np.array(policy[: length or 1])
            value = q.max(axis=1)

    return plan


@pytest.mark.parametrize("length", [None, 4])
def test_ucrl2_step_by_step(length):
    transitions, rewards = random_mdps(2, members=1)
    made = gril.envs.mdps(transitions, rewards, episode_length=length)
    trace = gril.trace(made, ag.Ucrl2(delta=0.9, ties="first"), steps=6000).squeeze()
    (low, high), plan = made.form.reward_range(), ucrl2(3, length)
    moves, (paid, allowed) = np.zeros((3, 2, 3)), np.zeros((2, 3, 2))
    policy = np.zeros((1, 3), int)
    columns = (trace[name].data for name in ("t", "state", "action", "observation", "reward"))
    for t, s, action, arrived, reward in zip(*columns, strict=True):
        if allowed[s, policy[(t - 1) % len(policy), s]] == 0:
            allowed, policy = plan(moves, paid, t)
        assert action == policy[(t - 1) % len(policy), s]
        allowed[s, action] -= 1
        moves[s, action, arrived] += 1
        paid[s, action] += (reward - low) / (high - low)


@pytest.mark.parametrize("length", [None, 4])
def test_the_regret_estimate_by_enumeration(length):
    # Step 7 is late in an episode. UCRL2 is deterministic, so its histories can be listed.
    transitions, rewards = random_mdps(3, members=1, states=2, zeros=0)
    (member,), plan = oracle.mdps(transitions, rewards, 0, length), ucrl2(2, length)
    made = gril.envs.mdps(transitions, rewards, episode_length=length)
    low, high = made.form.reward_range()

    def earned(t, s, moves, paid, allowed, policy):
        if t > 7:
            return np.zeros(7)
        if allowed[s, policy[(t - 1) % len(policy), s]] == 0:
            allowed, policy = plan(moves, paid, t)
        action, total = policy[(t - 1) % len(policy), s], 0
        used = np.outer(np.eye(2)[s], np.eye(2)[action])
        for p, (arrived, _, _), r, after in member.outcomes(s, t, action):
            seen = (
                moves + used[..., None] * np.eye(2)[arrived],
                paid + used * (r - low) / (high - low),
            )
            later = earned(t + 1, after, *seen, allowed - used, policy)
            total += p * (r * (np.arange(1, 8) >= t) + later)
        return total

    nothing = np.zeros((2, 2))
    sums = earned(1, 0, np.zeros((2, 2, 2)), nothing, nothing, np.zeros((1, 2), int))
    agents = {
        "ucrl2": ag.Ucrl2(delta=0.9, ties="first"),
        "psrl": ag.Psrl(reward_prior="normal_gamma"),
    }
    result = gril.simulate(made, agents, discount=Geometric(0.5), steps=7, runs=8000)
    assert_mean(result["regret"][0], [oracle.optimum(member, t) for t in range(1, 8)] - sums)
    assert_mean((result["regret"] - result["realised_regret"])[1], 0)


def test_random_bandits_have_their_closed_form_regret():
    # The best of three uniform means is 3/4 on average, and a random pull earns 1/2.
    agents = {"random": ag.Random(), "informed": ag.Informed()}
    run = {"discount": Geometric(0.5), "steps": 8, "metrics": ["value_gap"]}
    result = gril.simulate(gril.envs.random_bandits(3), agents, runs=4000, **run)
    assert_mean(result["regret"][0], result["t"].data / 4)
    assert_mean(result["value_gap"][0], 1 / 4, slack=1e-5)
    np.testing.assert_allclose(result["regret"][1], 0, atol=1e-9)
    fewer = gril.simulate(gril.envs.random_bandits(3), agents, runs=5, **run)
    assert_same_runs(fewer, result.isel(run=range(5)))


def test_psrl_learns_random_mdps_and_a_trace_is_the_same_run():
    made, run = gril.envs.random_mdps(3, 2, episode_length=5), {"steps": 500}
    result = gril.simulate(made, {"psrl": ag.Psrl(), "random": ag.Random()}, runs=64, **run)
    psrl, random = result["regret"].sel(t=500).mean("run")
    assert 0 < psrl < random / 3
    trace = gril.trace(made, ag.Psrl(), run=9, **run)
    assert trace["reward"].sum() == result["total_reward"][0, 0, 9, -1]


@pytest.mark.parametrize(
    ("made", "agent", "words"),
    [
        (gril.envs.random_bandits(2), ag.Optimistic(), "needs a finite class"),
        (gril.envs.random_mdps(2, 2), ag.Bayes(), "needs a finite class"),
        (gril.envs.trap(), ag.Ucb1(), "it needs a bandit"),
        (gril.envs.deep_sea(), ag.Psrl(reward_prior="beta"), "normal_gamma"),
        (gril.envs.trap(), ag.Psrl(), "needs a discount"),
    ],
)
def test_refusals(made, agent, words):
    with pytest.raises(gril.InputError, match=words):
        gril.simulate(made, agent, steps=5)


def test_every_deep_sea_has_its_own_way_to_the_treasure():
    made, run = gril.envs.deep_sea(size=3), {"discount": Geometric(0.9), "steps": 3}
    traces = [gril.trace(made, ag.Informed(), truth=m, **run) for m in range(8)]
    assert len({tuple(trace["action"].data[0]) for trace in traces}) == 8
    np.testing.assert_allclose([trace["reward"].sum() for trace in traces], 0.99)


def test_the_lai_robbins_curve():
    result = gril.simulate(gril.envs.bandits([[0.5, 0.4, 0.5]]), ag.Random(), steps=100, runs=2)
    curve = gril.plot(result, lai_robbins=True).axes[0].lines[-1]
    assert curve.get_ydata()[-1] == pytest.approx(0.1 / kl(0.4, 0.5) * math.log(100))
    plt.close("all")

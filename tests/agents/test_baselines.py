"""Each run is replayed through a plain NumPy version of its agent's rule."""

import jax
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax.agents._sampling._conjugate import Flips
from gril_jax.discounts import ExpSqrt, Geometric
from gril_jax.planning._gittins import gittins_indices
from tests.support import assert_mean, random_mdps

TRANSITIONS, REWARDS = random_mdps(5, members=3, states=4, actions=3)
ALLOWED = np.array([[0, 1, 1], [1, 1, 1], [1, 0, 1], [1, 1, 0]], bool)
GAMMA = 0.7


def traces(agents, length=None, steps=120, **more):
    """For each agent: its (t, state, action, reward, next state), and whether it had resampled."""
    made = gril.envs.mdps(TRANSITIONS, REWARDS, allowed=ALLOWED, episode_length=length, start=1)
    trace = gril.trace(made, agents, discount=Geometric(GAMMA), steps=steps, truth=0, **more)
    names = ("t", "state", "action", "reward", "observation", "resampled")
    return {x: zip(*(trace.sel(agent=x)[k].values for k in names), strict=True) for x in agents}


def best(values, state):
    values = np.where(ALLOWED[state], values, -np.inf)
    return np.flatnonzero(values >= values.max() - 1e-9)


@pytest.mark.parametrize("length", [None, 5])
def test_the_deterministic_rules(length):
    agents = {
        "q": ag.QLearning(rate=0, step_size=0.3, initial=9),
        "vpi": ag.BayesianQ(selection="vpi", mean=6, count=0.5, shape=1.5, rate=20),
        "ucbvi": ag.Ucbvi(constant=0.2, epsilon=lambda t: GAMMA**4.5, ties="first"),
    }
    found, q = traces(agents, length), np.full((4, 3), 9.0)
    for t, s, a, r, after, _ in found["q"]:
        assert a in best(q[s], s)
        later = GAMMA * q[after, ALLOWED[after]].max() * (not length or t % length > 0)
        q[s, a] += 0.3 * (r + later - q[s, a])

    mu, lam, alpha, beta = np.multiply.outer([6, 0.5, 1.5, 20], np.ones((4, 3)))
    units = (np.arange(2000)[:, None] + 0.5) / 2000
    for t, s, a, r, after, _ in found["vpi"]:
        second, first = np.argsort(np.where(ALLOWED[s], mu[s], -np.inf))[-2:]
        law = stats.t(2 * alpha[s], mu[s], np.sqrt(beta[s] / alpha[s] / lam[s]))
        values = law.ppf(units)
        gains = np.where(np.arange(3) == first, mu[s, second] - values, values - mu[s, first])
        index = np.where(ALLOWED[s], mu[s] + np.maximum(gains, 0).mean(axis=0), -np.inf)
        assert index[a] > index.max() - 0.02  # the error of this quadrature
        b, g = best(mu[after], after)[0], GAMMA * (not length or t % length > 0)
        squares = (1 + 1 / lam) * beta / (alpha - 1) + mu**2
        m1, m2 = r + g * mu[after, b], r**2 + 2 * g * r * mu[after, b] + g**2 * squares[after, b]
        beta[s, a] += (m2 - m1**2) / 2 + lam[s, a] * (m1 - mu[s, a]) ** 2 / (2 * lam[s, a] + 2)
        mu[s, a] = (lam[s, a] * mu[s, a] + m1) / (lam[s, a] + 1)
        lam[s, a], alpha[s, a] = lam[s, a] + 1, alpha[s, a] + 0.5

    moves, paid = np.zeros((4, 3, 4)), np.zeros((4, 3))
    for t, s, a, r, after, resampled in found["ucbvi"]:
        assert resampled == (t % 5 == 1)
        if resampled:
            n, value, plans = np.maximum(moves.sum(-1), 1e-300), np.zeros(4), []
            for h in range(1, 6) if length else [1 / (1 - GAMMA)] * 90:
                q = (paid + (1 if length else GAMMA) * moves @ value) / n + 0.2 * h / np.sqrt(n)
                plans.append(np.minimum(q, h))
                value = np.where(ALLOWED, plans[-1], -np.inf).max(axis=1)
        assert a == best(plans[-1 - (t - 1) % 5][s], s)[0]
        moves[s, a, after] += 1
        paid[s, a] += (r - REWARDS.min()) / np.ptp(REWARDS)


def test_schedules_draw_when_their_rules_say():
    agents = {
        "doubling": ag.Psrl(schedule="doubling"),
        "return": ag.Thompson(schedule="return"),
        "known": ag.Boss(known=4),
    }
    for rule, steps in traces(agents).items():
        visits, before, due = np.zeros((4, 3)), 0, True
        for _, s, a, _, after, resampled in steps:
            assert resampled == due
            assert ALLOWED[s, a]
            before = visits.copy() if due else before
            visits[s, a] += 1
            doubled = visits[s, a] >= 2 * before[s, a]
            due = {"doubling": doubled, "return": after == 1, "known": visits[s, a] == 4}[rule]


@pytest.mark.parametrize("length", [None, 4])
def test_boss_with_many_samples_follows_the_merger_of_all_members(length):
    transitions, rewards = random_mdps(3, members=3, states=5, actions=3, zeros=0)
    made = gril.envs.mdps(transitions, rewards, episode_length=length)
    agent = ag.Boss(samples=64, known=1000, ties="first")
    run = gril.trace(made, agent, discount=Geometric(0.9), steps=60).squeeze()
    value, plans = np.zeros(5), []
    for _ in range(length or 300):
        plans.append(np.sum(transitions * (rewards + 0.9 * value), axis=-1).max(axis=0))
        value = plans[-1].max(axis=1)
    rows = -1 - np.arange(60) % (length or 1)
    np.testing.assert_array_equal(run["action"], np.array(plans)[rows, run["state"]].argmax(axis=1))


def test_the_random_rules_on_two_sure_arms():
    """Arm 0 pays 0.6 and arm 1 pays 0.2. Each chance of arm 1 has a closed form."""
    made = gril.envs.mdps([[[[1.0], [1.0]]]], [[0.6, 0.2]], episode_length=1)
    agents = {
        "epsilon": ag.EpsilonGreedy(rate=0.3),
        "q": ag.QLearning(rate=0.3),
        "rlsvi": ag.Rlsvi(mean=0.3, scale=0.5, noise=0.4),
        "sampling": ag.BayesianQ(mean=0.3, count=2, shape=1.5, rate=0.02),
    }
    chance = gril.metrics.Last("chance", lambda step: step.action)
    found = gril.simulate(made, agents, steps=3, runs=2**15, metrics=[chance])["chance"]
    assert_mean(found.sel(agent="epsilon"), [0, 1, 0.15])
    assert_mean(found.sel(agent="q", t=[1, 2]), [0.5, 0.5])

    def second_step(seen, unseen, rewards=(0.6, 0.2)):
        wins = [unseen.expect(seen(r).cdf) for r in rewards]  # the arm that was not pulled
        return [0.5, (wins[0] + 1 - wins[1]) / 2]

    precision = 1 / 0.25 + 1 / 0.16
    fitted = lambda r: stats.norm((0.3 / 0.25 + r / 0.16) / precision, precision**-0.5)  # noqa: E731
    on_unit_range = second_step(fitted, stats.norm(0.3, 0.5), (1, 0))
    assert_mean(found.sel(agent="rlsvi", t=[1, 2]), on_unit_range)
    law = lambda r: stats.t(4, (0.6 + r) / 3, np.sqrt((0.02 + (r - 0.3) ** 2 / 3) / 6))  # noqa: E731
    prior = stats.t(3, 0.3, np.sqrt(0.02 / 3))
    assert_mean(found.sel(agent="sampling", t=[1, 2]), second_step(law, prior))


def test_inq_explores_with_the_chances_of_its_expeditions():
    """Arm 0 is known and best. Arm 1 tells all, so any expedition gains one bit, until then."""
    made = gril.envs.mdps([[[[1.0], [1.0]]]] * 2, [[[1, 0]], [[1, 0.1]]])
    agents = {"eager": ag.Inq(depth=2, ties="first"), "shy": ag.Inq(depth=2, eta=0.2, ties="first")}
    found = gril.simulate(
        made, agents, discount=Geometric(0.5), steps=2, runs=2**15, metrics=["pulls"]
    )["pulls"].sel(action=1)
    for label, short in (("eager", 1 / 2), ("shy", 0.2)):
        first = short + 1 / 12
        assert_mean(found.sel(agent=label), [first, first + (1 - first) * (first + 1 / 12)])


@pytest.mark.usefixtures("optimised")
def test_gittins_indices():
    """The known values for Beta(1, 1), (1, 2), (2, 1) and (5, 5), by (pulls, wins)."""
    table, error, _ = gittins_indices(1.0, 1.0, 0.9, 8)
    found = table[[0, 1, 1, 8], [0, 0, 1, 4]]
    np.testing.assert_allclose(found, [0.7029, 0.5001, 0.8001, 0.5676], atol=6e-5)
    assert error < 0.005
    assert gittins_indices(1.0, 1.0, 0.99, 8).table[0, 0] == pytest.approx(0.8699, abs=6e-5)


@pytest.mark.usefixtures("optimised")
def test_gittins_follows_its_indices_and_past_its_table_stays_within_its_bound():
    made, agent = (
        gril.envs.bandits([0.45, 0.5, 0.4]),
        ag.Gittins(alpha=2, beta=3, depth=60, ties="first"),
    )
    run = gril.trace(made, agent, discount=Geometric(0.9), steps=60).squeeze()
    table, pulls, wins = gittins_indices(2.0, 3.0, 0.9, 60).table, *np.zeros((2, 3), int)
    for action, reward in zip(run["action"].values, run["reward"].values, strict=True):
        assert action == table[pulls, wins].argmax()
        pulls[action] += 1
        wins[action] += reward
    with jax.enable_x64(True):
        short = ag.Gittins(alpha=2, beta=3, depth=20).prepare(ag.Problem(made, Geometric(0.9), 9))
        wins = np.arange(10, 51)
        beyond = short.indices(Flips(np.append(60 - wins, wins), None), None, 1, None)
    np.testing.assert_allclose(beyond, table[60, 10:51], atol=0.003)


def test_learning_time():
    """`informed` learns in one episode. At random, each episode is optimal with chance 1/8."""
    agents = {"informed": ag.Informed(), "random": ag.Random()}
    given = {"steps": 35, "runs": 2**14, "checkpoints": [2], "metrics": ["learning_time"]}
    with pytest.warns(UserWarning, match=r"random: 2\d.*% of its runs had not learned"):
        result = gril.simulate(gril.envs.deep_sea(size=3), agents, discount=Geometric(0.9), **given)
    assert (result["learning_time"].sel(agent="informed") == [0, 1]).all()
    waits = (7 / 8) ** np.arange(11)  # in the eleventh episode, one success is under a tenth
    assert_mean(result["learned"].sel(agent="random"), [0, 1 - waits[10]])
    assert_mean(result["learning_time"].sel(agent="random"), [0, waits.sum()])


def test_defaults_serve_deep_sea_and_ucrl2_its_largest_size():
    problem = ag.Problem(gril.envs.deep_sea(size=30, members=1), None, 100)
    with jax.enable_x64(True):
        for agent in (ag.Psrl, ag.Ucrl2, ag.Ucbvi, ag.Rlsvi, ag.QLearning, ag.BayesianQ, ag.Boss):
            assert agent().prepare(problem).pace().scratch < 10**7


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: ag.Thompson(schedule="return", epoch_length=3), "give one of them"),
        (lambda: ag.Psrl(schedule="halving"), "unknown schedule"),
        (lambda: ag.QLearning(step_size=0), "step_size is 0"),
        (lambda: run(ag.Thompson(schedule="return"), gril.envs.echo()), "a state that the agent"),
        (lambda: run(ag.Gittins(), gril.envs.bandits([0.5])), "geometric discount"),
        (lambda: run(ag.Boss(), gril.envs.chain()), "geometric discount"),
        (lambda: run(ag.Random(), gril.envs.chain(), metrics=["learning_time"]), "with episodes"),
    ],
)
def test_bad_settings(job, words):
    with pytest.raises(gril.InputError, match=words):
        job()


def run(agent, made, **more):
    gril.simulate(made, agent, discount=ExpSqrt(), steps=3, **more)

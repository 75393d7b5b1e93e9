"""Particles against conjugate answers, a grid, and simulation-based calibration."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax._study._execute import Pool, complete, prepare
from gril_jax._study._experiment import Experiment
from gril_jax.agents import Informed, Thompson
from gril_jax.agents._sampling._particles import ParticleBelief
from gril_jax.envs import parametric
from gril_jax.functional import Mdp
from gril_jax.metrics import Last, Sum
from tests.support import assert_mean

USUAL = gril.discounts.Geometric(0.8)


class Box:
    def __init__(self, size, low=0.0, high=1.0):
        self.size, self.low, self.high = size, low, high

    def sample(self, key):
        return jax.random.uniform(key, (self.size,), minval=self.low, maxval=self.high)

    def log_prob(self, theta):
        return jnp.where((theta > 0) & (theta < 1), 0, -jnp.inf)


def arms(means):
    probs = jnp.stack([1 - means, means], axis=-1)[None]
    return Mdp(probs, np.zeros((1, 1, 1), int), np.array([[[0.0, 1.0]]]))


def die(faces):
    return Mdp(faces[None, None], np.zeros((1, 1, 1), int), np.arange(3.0)[None, None])


def river(up):
    """At each end two branches are one outcome."""
    probs = jnp.array([[[1, 0, 0], [0.3 * (1 - up[0]), 0.7 * (1 - up[0]), up[0]]]])
    reward = np.array([[0.3, 0], [0, 0], [0, 1]])[..., None]
    return Mdp(probs, np.clip(np.arange(3)[:, None, None] + [-1, 0, 1], 0, 2), reward)


def draws_after(family, batches):
    """For each run, the θ drawn once each of its batches of counts is taken in."""

    belief = ParticleBelief(family, None)

    def run(key, batches):
        def take(posterior, given):
            posterior = posterior._replace(counts=posterior.counts + given[1])
            posterior = belief.before_draw(posterior, jax.random.fold_in(given[0], 0))
            return posterior, belief.draw(posterior, given[0])

        keys = jax.random.split(jax.random.fold_in(key, 1), len(batches))
        return jax.lax.scan(take, belief.start(key), (keys, batches))[1]

    keys = jax.random.split(jax.random.key(0), len(batches))
    return np.asarray(jax.jit(jax.vmap(run))(keys, np.int32(batches)))


@pytest.mark.usefixtures("x64", "optimised")
def test_draws_follow_a_dirichlet_posterior():
    """The last batch narrows it a thousand times over, and one face stays at the support's edge."""
    prior, batches = np.array([0.5, 1, 2]), np.array([[0, 0, 0], [0, 3, 1], [0, 7e6, 3e6]])
    family = parametric(die, dist.Dirichlet(prior)).family
    draws = draws_after(family, np.tile(batches, (1500, 1, 1)))
    for stage, counts in enumerate(prior + batches.cumsum(axis=0)):
        for face, own in enumerate(counts):
            exact = stats.beta(own, counts.sum() - own)
            assert stats.kstest(draws[:, stage, face], exact.cdf).pvalue > 1e-3, (stage, face)


def dice(faces):
    """One action for each row."""
    rewards = np.arange(faces.shape[-1], dtype=float)[None, None]
    return Mdp(faces.reshape(1, -1, faces.shape[-1]), np.zeros((1, 1, 1), int), rewards)


def assert_beta(draws, a, b):
    """The mean, and the mass below points as near to 0 and 1 as float64 holds them."""
    exact, size = stats.beta(a, b), len(draws)
    assert abs(draws.mean() - exact.mean()) < 4 * exact.std() / size**0.5, (a, b, draws.mean())
    for x in (1e-100, 1e-30, 1e-10, 1e-3, exact.mean(), 1 - 1e-3, 1 - 1e-10):
        low, high = stats.binom(size, exact.cdf(x).round(12)).interval(1 - 1e-4)
        assert low <= np.sum(draws <= x) <= high, (a, b, x)


ROWS = np.array([[0.01, 0.05, 1.0], [0.5, 0.02, 0.02]])
SPARSE = {
    "dirichlet": (lambda: dist.Dirichlet(np.full(4, 0.03)), dice, [[0.03] * 4]),
    "rows": (lambda: dist.Independent(dist.Dirichlet(ROWS), 1), dice, ROWS),
    "beta": (lambda: dist.Beta(np.full(1, 0.03), np.full(1, 0.03)), arms, [[0.03, 0.03]]),
    "betas": (lambda: dist.Beta(ROWS[:, 1], ROWS[:, 0]), arms, ROWS[:, :2]),
    "gammas": (lambda: dist.Gamma(ROWS[1], 2.0), lambda x: dice(x / x.sum()), ROWS[1:]),
}


@pytest.mark.usefixtures("x64", "optimised")
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_priors_give_their_conjugate_posteriors(name):
    """Twenty draws with no data, then one outcome of each row, and then more of two outcomes."""
    prior, model, alpha = SPARSE[name]
    family, batches = parametric(model, prior()).family, np.zeros((24, *np.shape(alpha)))
    batches[20, :, 0], batches[22, :, :2] = 1, [30, 10]
    draws = draws_after(family, np.tile(batches.reshape(24, -1), (1000, 1, 1)))
    for stage in (19, 21, 23):
        probs = np.asarray(jax.vmap(model)(draws[:, stage]).probs[:, 0])
        counts = alpha + batches[: stage + 1].sum(axis=0)
        for (row, face), own in np.ndenumerate(counts):
            if model is not arms or face == 1:  # 1 − θ cannot be as small as θ can
                assert_beta(probs[:, row, face], own, counts[row].sum() - own)


@pytest.mark.usefixtures("x64", "optimised")
def test_any_sparse_prior_of_numpyros_stays_put_with_no_data():
    """A subclass has no formula here, so its density goes through θ, which NumPyro clips."""

    class Own(dist.Dirichlet):
        pass

    family = parametric(dice, Own(np.full(4, 0.03))).family
    draws = draws_after(family, np.zeros((1000, 20, 4)))[:, -1]
    for face in draws.T:
        assert abs(face.mean() - 0.25) < 4 * stats.beta(0.03, 0.09).std() / 1000**0.5
        exact = stats.beta(0.03, 0.09).cdf(1e-10)
        assert stats.binomtest(np.sum(face <= 1e-10), 1000, exact).pvalue > 1e-4


@pytest.mark.usefixtures("x64", "optimised")
def test_simulation_based_calibration():
    """The data see only a product, so the posterior is a curved ridge with no closed form.

    Among draws from runs that saw the same data, the rank of the θ that made it is uniform.
    """
    rng, cases, each = np.random.default_rng(0), 400, 4
    family = parametric(lambda x: arms(jnp.prod(x, keepdims=True)), Box(2)).family
    theta, sizes = rng.random((cases, 2)), np.array([5, 50, 2000])
    wins = rng.binomial(sizes, theta.prod(axis=1, keepdims=True))
    draws = draws_after(family, np.stack([sizes - wins, wins], -1).repeat(each, axis=0))
    draws = draws[:, -1].reshape(cases, each, 2)
    for of in (lambda x: x[..., 0], lambda x: x.prod(axis=-1)):
        ranks = np.sum(of(draws) < of(theta)[:, None], axis=1)
        assert stats.chisquare(np.bincount(ranks, minlength=each + 1)).pvalue > 1e-3


@pytest.mark.usefixtures("optimised")
def test_it_plays_as_a_fine_grid_does():
    """On the same truths. The grid has an exact posterior, and its plans are made on the host."""
    family, grid = parametric(river, Box(1)), (np.arange(400)[:, None] + 0.5) / 400
    swims = Sum("swims", lambda step: step.action == 1)
    given = {"steps": 60, "runs": 4096, "checkpoints": [9], "metrics": [swims]}
    given |= {"discount": gril.discounts.ExpSqrt()}
    ours = gril.simulate(family, Thompson(), **given)
    theirs = gril.simulate(gril.envs.from_model(river, grid), Thompson(), truths=family, **given)
    for metric in ("regret", "swims"):
        assert_mean(ours[metric] - theirs[metric], 0)
    assert ours["effective_particles"].min() > 16
    assert 0.2 < ours["acceptance_rate"].mean() < 0.8
    details = json.loads(ours.attrs["details"])
    assert details["agents"]["thompson"]["bound"] == "none"


def test_with_no_doubt_it_takes_the_steps_of_informed_and_its_particles_collapse():
    """Each run's comparator is also that of the one MDP. A missing action may hold anything."""

    def masked(up):
        probs, after, reward = jnp.broadcast_arrays(*river(up))
        return Mdp(probs.at[1, 0].set(jnp.nan), after, reward.at[1, 0].set(9))

    more = {"allowed": [[1, 1], [0, 1], [1, 1]], "start": [0.5, 0.5, 0]}
    family = parametric(masked, Box(1, 0.45, 0.45), particles=8, **more)
    given = {"steps": 40, "runs": 16, "discount": gril.discounts.Finite(36)}
    theta = Last("theta", lambda step: step.memory.rho[0])
    with pytest.warns(UserWarning, match="in 100% of its runs the particles collapsed"):
        ours = gril.simulate(family, Thompson(ties="first"), metrics=[theta], **given)
    exact = gril.simulate(
        gril.envs.from_model(masked, [[0.45]], **more), Informed(ties="first"), **given
    )
    for metric in ("total_reward", "regret"):
        np.testing.assert_allclose(ours[metric], exact[metric], atol=1e-9)
    assert (ours["theta"] == 0.45).all()
    assert (ours["effective_particles"] == 1).all()
    assert (ours["acceptance_rate"] == 0).all()


def test_a_family_runs_from_a_copy_of_its_study_as_a_worker_gets_it():
    made, agent = gril.envs.random_river_swim(states=3), gril.agents.Random()
    study = prepare(Experiment.of(made, agent, steps=9, runs=256))
    here, there = (complete(x, Pool()) for x in (study, pickle.loads(pickle.dumps(study))))
    np.testing.assert_array_equal(there["regret"], here["regret"])


@pytest.mark.parametrize(
    ("model", "prior", "words"),
    [
        (lambda x: die(x / 2), Box(3), r"the model at θ = \[.*probs\[0, 0\] sums to"),
        (lambda x: arms(2 * x), Box(1), "it must be at least 0"),
        (arms, Box(2, 0, 1.1), "outside its own support"),
        (lambda x: arms(x)._replace(reward=x[None, None]), Box(2), "reward changes at θ"),
        (arms, dist.Poisson(3.0), "real numbers"),
        (arms, stats.beta(1, 1), "sample and log_prob"),
        (lambda x: arms(np.sqrt(x)), Box(2), "the model raised"),
    ],
)
def test_bad_settings(model, prior, words):
    with pytest.raises(gril.InputError, match=words):
        parametric(model, prior)

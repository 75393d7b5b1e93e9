"""The samplers against SciPy's distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from gril_jax._compiling._devices import traced_for
from gril_jax._fast import _gamma, _random

DRAWS = 400_000


def draws(sampler, shapes, number=DRAWS):
    def one(stream):
        return sampler(_random.key_for(stream, _random.Purpose.ACT, 1), jnp.array(shapes, float))

    streams = _random.streams(0, np.zeros(1, int), np.arange(number))
    return np.asarray(jax.jit(jax.vmap(one))(streams), np.float64)


def assert_uniform(levels):
    """As a whole, and in each tail down to 1 in 10,000."""
    assert stats.kstest(levels, "uniform").pvalue > 1e-3
    for tail in (1e-2, 1e-3, 1e-4):
        for beyond in (levels < tail, levels > 1 - tail):
            assert stats.binomtest(int(beyond.sum()), len(levels), tail).pvalue > 1e-4


def test_gammas(x64):
    shapes = [1, 1.17, 2, 7.5, 40, 1e3, 1e6, 1e8]
    found = draws(_gamma.gammas, shapes, 5 * DRAWS)
    for shape, column in zip(shapes, found.T, strict=True):
        assert_uniform(stats.gamma(shape).cdf(column))
    assert np.abs(np.corrcoef(found.T) - np.eye(8)).max() < 4 / np.sqrt(len(found))


def test_a_runs_draws_are_independent(x64):
    """Neighbours, and sums over a long row, would show a weak hash."""
    levels = stats.gamma(3).cdf(draws(_gamma.gammas, [3] * 64, 100_000))
    cells = np.minimum(32 * levels, 31).astype(int)
    pairs = np.bincount((32 * cells[:, ::2] + cells[:, 1::2]).ravel(), minlength=1024)
    assert stats.chisquare(pairs).pvalue > 1e-3
    assert_uniform(stats.gamma(64).cdf(-np.log(levels).sum(axis=1)))


def test_small_shapes_in_logarithms(x64):
    shapes = np.array([1e-6, 0.01, 1 / 6, 0.9, 3])
    for shape, logs in zip(shapes, draws(_gamma.log_gammas, shapes).T, strict=True):
        tiny = np.exp(
            shape * logs - special.gammaln(shape + 1)
        )  # the CDF, where the draw underflows
        assert_uniform(np.where(logs < -50, tiny, stats.gamma(shape).cdf(np.exp(logs))))


def test_dirichlet_marginals_are_beta(x64):
    rows = np.array([[0.5, 0.5, 2], [30, 1, 900]])
    found = draws(_gamma.dirichlet, rows)
    for row, column in np.ndindex(rows.shape):
        law = stats.beta(rows[row, column], rows[row].sum() - rows[row, column])
        assert_uniform(law.cdf(found[:, row, column]))


@pytest.mark.parametrize("concentration", [1e-3, 1e-12])
def test_no_row_underflows(concentration, x64):
    found = draws(_gamma.dirichlet, [concentration] * 4, 20_000)
    np.testing.assert_allclose(found.sum(axis=-1), 1)
    np.testing.assert_allclose(found.mean(axis=0), 0.25, atol=0.013)


def test_a_long_row_is_drawn_in_independent_groups(x64, optimised):
    shapes = np.resize([1, 2.5, 30], 1001)
    levels = stats.gamma(shapes).cdf(draws(_gamma.gammas, shapes, 2000))
    assert_uniform(levels.ravel())
    assert_uniform(stats.gamma(1001).cdf(-np.log(levels).sum(axis=1)))
    assert np.abs(np.corrcoef(levels.T) - np.eye(1001)).max() < 5.7 / np.sqrt(2000)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("size", [20, 300])
def test_retries_give_the_draws_of_all_attempts(size, platform, x64, monkeypatch):
    """With two attempts, some draws use them all up."""
    monkeypatch.setattr(_gamma, "_ATTEMPTS", 2)
    key = np.random.default_rng(0).integers(2**32, size=(2, 200), dtype=np.uint32)
    shape = np.resize(np.float32([1, 1.5, 40]), (size, 200))
    plain = jax.jit(lambda *x: _gamma.by_all_attempts(*x))(key, shape)
    assert np.any(plain == shape - np.float32(1 / 3))
    with traced_for(platform):
        retried = jax.jit(lambda *x: _gamma.accepted(*x))(key, shape)
    np.testing.assert_allclose(retried, plain, rtol=1e-4)


def test_all_attempts_seldom_fail():
    """Shape 1 is the worst. A normal x gives y = x / √6 there."""
    y = np.linspace(-1, 8, 10**5)[1:]
    accepted = stats.norm.pdf(y, scale=6**-0.5) * np.exp(
        2 * (np.log1p(y) - y + y**2 / 2 - y**3 / 3)
    )
    assert (1 - np.trapezoid(accepted, y)) ** _gamma._ATTEMPTS < 2.0**-32

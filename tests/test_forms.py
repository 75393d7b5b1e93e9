"""Each platform's form of a primitive, run on a CPU, against its plain version in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr, softmax

from gril_jax._compiling._devices import traced_for
from gril_jax._fast import _loops, _random, _vectors
from gril_jax._fast._counted import GroupedLogs
from gril_jax._fast._linear import solve_dominant
from gril_jax._fast._weighted import draw_member


@pytest.fixture(params=["cpu", "gpu"], autouse=True)
def platform(request, x64):
    with traced_for(request.param):
        yield


def over_runs(function, *arguments):
    return jax.jit(jax.vmap(function))(*arguments)


@pytest.mark.parametrize("size", [5, 300])
def test_count(size):
    rng = np.random.default_rng(0)
    counts, index = rng.integers(9, size=(7, size)), rng.integers(size, size=7)
    found = over_runs(lambda x, i: _vectors.count(x, i, 3), counts, index)
    np.testing.assert_array_equal(found, counts + 3 * np.eye(size)[index])


@pytest.mark.parametrize("rows", [3, 11])
def test_each_columns_entry_in_its_own_row(rows):
    rng = np.random.default_rng(0)
    table, own = rng.random((4, rows, 6)), rng.integers(rows, size=(5, 6), dtype=np.int32)
    pages = rng.integers(4, size=5, dtype=np.int32)
    found = over_runs(lambda page, x: _vectors.in_own_rows(table, page, x), pages, own)
    np.testing.assert_array_equal(found, table[pages[:, None], own, np.arange(6)])


@pytest.mark.parametrize(("members", "kinds"), [(3, 4), (40, 4), (250, 4), (150, 20), (1100, 4)])
def test_a_posterior_from_counts(members, kinds):
    """Some members have prior 0 or are refuted, and in the last runs most are hopeless."""
    rng = np.random.default_rng(members)
    table, prior = np.log(rng.dirichlet(np.ones(kinds), members)).T, np.log(rng.random(members))
    prior[1::16], table[0, 2::16] = -np.inf, -1e200
    counts = (
        rng.integers(4, size=(600, kinds), dtype=np.int32) * np.repeat([1, 9, 900], 200)[:, None]
    )
    logs, grouped = prior + counts @ table, GroupedLogs.of(prior, table)
    keys = over_runs(
        lambda x: _random.key_for(x, _random.Purpose.ACT, 1), np.arange(600, dtype=np.uint64)
    )
    plain = over_runs(draw_member, keys, logs - logs.max(axis=1, keepdims=True))
    if grouped.is_quick:
        np.testing.assert_array_equal(over_runs(grouped.draw, counts, keys), plain)
    if sums := over_runs(grouped.weight_sums, counts):
        weights = softmax(logs, axis=1)
        entropy, first = over_runs(lambda x, log: (x.entropy, x.probability(log)), sums, logs[:, 0])
        np.testing.assert_allclose(entropy, entr(weights).sum(axis=1), atol=1e-10)
        np.testing.assert_allclose(first, weights[:, 0], atol=1e-10)


def test_a_large_dominant_system():
    matrices = np.eye(40) - 0.9 * np.random.default_rng(0).dirichlet(np.ones(40), (3, 40))
    np.testing.assert_allclose(over_runs(solve_dominant, matrices, np.ones((3, 40))), 10)


@pytest.mark.parametrize("turns", [1, 4])
def test_an_unrolled_loop_takes_each_turn_once_and_in_order(turns):
    def digits(first, end):
        return _loops.repeat(first, end, lambda t, x: 10 * x + t, jnp.int64(0))

    with _loops.unrolled(turns):
        found = over_runs(digits, np.array([1, 1, 3, 5]), np.array([10, 5, 3, 2]))
        _, scanned = _loops.scan(lambda x, y: (x + y, x), 0, np.arange(6), reverse=True)
    assert found.tolist() == [123456789, 1234, 0, 0]
    assert scanned.tolist() == [15, 14, 12, 9, 5, 0]

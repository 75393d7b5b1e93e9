import jax
import numpy as np

from gril_jax._fast._elementary import exponential, logarithm


def test_logarithm_to_the_last_bits(x64):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.random(10**5), 10 ** rng.uniform(-307, 0, 10**5), [1, 1 - 1e-15, 0.5]])
    np.testing.assert_allclose(logarithm(x), np.log(x), rtol=1e-15, atol=0)
    assert logarithm(np.float64(0)) == -np.inf


def test_exponential_gives_zero_for_what_underflows(x64, as_on_a_gpu):
    logs = np.array([0, -1, -700, -720, -np.inf])
    np.testing.assert_allclose(exponential(logs), [*np.exp(logs[:3]), 0, 0], rtol=1e-14, atol=0)


def test_the_cpus_exponential(x64):
    logs = np.append(-np.geomspace(1e-20, 706, 10**5), [0, -708, -1e300, -np.inf, np.nan])
    exact = np.where(logs < -707, 0, np.exp(logs))
    np.testing.assert_allclose(jax.jit(exponential)(logs), exact, rtol=1e-13)


def test_the_cpus_exponential_in_float32():
    logs = np.append(-np.geomspace(1e-10, 85, 10**5), [0, -87, -1e30, -np.inf]).astype(np.float32)
    exact = np.where(logs < -86, 0, np.exp(logs.astype(float)))
    error = np.abs(np.asarray(jax.jit(exponential)(logs)) - exact)
    assert np.all(error <= exact * 1e-7 * (3 - np.maximum(logs, -100)))  # as from rounding `logs`

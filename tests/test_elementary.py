import numpy as np

from gril_jax._kernels._cpu import logarithm
from gril_jax._numerics._elementary import exponential


def test_logarithm_to_the_last_bits(x64):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.random(10**5), 10 ** rng.uniform(-307, 0, 10**5), [1, 1 - 1e-15, 0.5]])
    np.testing.assert_allclose(logarithm(x), np.log(x), rtol=1e-15, atol=0)
    assert logarithm(np.float64(0)) == -np.inf


def test_exponential_gives_zero_for_what_underflows(x64):
    logs = np.array([0, -1, -700, -720, -np.inf])
    np.testing.assert_allclose(exponential(logs), [*np.exp(logs[:3]), 0, 0], rtol=1e-14, atol=0)

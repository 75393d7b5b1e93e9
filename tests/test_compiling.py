import jax
import jax.numpy as jnp
import numpy as np

from gril_jax._core._compiling import jit


def test_a_reduction_after_a_product_is_right(x64, optimised):
    """A plain `jax.jit` of this is wrong in JAX 0.10.2."""
    rows = np.arange(16385.0)[:, None] * [1, 0, 0]
    squares = jit(jax.vmap(lambda row: jnp.sum((jnp.eye(3) @ row) ** 2)))(rows)
    np.testing.assert_array_equal(squares, rows[:, 0] ** 2)


def test_an_option_that_xla_lacks_is_left_out():
    assert (
        jit(jnp.negative, {"xla_cpu_no_such_option": 1, "xla_cpu_prefer_vector_width": 256})(2)
        == -2
    )

import re
import runpy
from importlib.metadata import requires
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax._compiling import _xla
from gril_jax._compiling._jit import jit
from gril_jax._fast._linear import solve_dominant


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


def test_an_untried_jax_gets_only_the_required_options(monkeypatch):
    monkeypatch.setattr(_xla, "_accepts", lambda *_: True)
    tuning = _xla.QUICK | _xla.GRAPHS
    assert _xla.options_for("gpu", tuning) == _xla.GRAPHS | {"xla_gpu_autotune_level": 0}
    monkeypatch.setattr(_xla, "TRIED", ())
    assert _xla.options_for("gpu", tuning) == {"xla_gpu_autotune_level": 0}
    assert list(_xla.options_for("cpu", tuning)) == ["xla_cpu_experimental_ynn_fusion_type"]
    assert _xla._unstable("jax.extend.backend", "register_backend_cache") is None


def test_no_other_module_imports_what_jax_may_drop():
    unstable = re.compile(r"jax\._src|jaxlib|jax\.extend|jax\.experimental")
    files = Path(gril.__file__).parent.rglob("*.py")
    assert [x.name for x in files if unstable.search(x.read_text(encoding="utf-8"))] == ["_xla.py"]


@pytest.mark.parametrize("size", [3, 20, 40])
def test_a_dominant_system_is_solved_with_no_batch_for_lapack(size, x64):
    rng = np.random.default_rng(size)
    matrices = np.eye(size) - 0.999 * rng.dirichlet(np.full(size, 0.1), (5, size))
    right = rng.random((5, size))
    solve = jit(jax.vmap(solve_dominant))
    exact = np.linalg.solve(matrices, right[..., None])[..., 0]
    np.testing.assert_allclose(solve(matrices, right), exact, rtol=1e-10)
    assert not solve.program(matrices, right).takes_turns
    assert jit(jax.vmap(jnp.linalg.solve)).program(matrices, right).takes_turns


def test_the_matrix_has_every_jax_that_counts_as_tried():
    matrix = runpy.run_path(str(Path(__file__).parent.parent / "scripts/matrix"))["ENVIRONMENTS"]
    oldest, *later = (f"jax-{major}.{minor}" for major, minor in _xla.TRIED)
    assert list(matrix) == ["oldest", *later]
    assert any(x.startswith(oldest.replace("-", ">=")) for x in requires("gril_jax"))

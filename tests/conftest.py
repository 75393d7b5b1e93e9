import gc
import os
from importlib.metadata import version

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # so no test writes outside its folder
os.environ["MPLBACKEND"] = "Agg"
# The tests are short, so compiling takes most of their time. Workers must round as this does.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "true"
if version("jaxlib").startswith("0.10."):  # its older code generator compiles three times faster
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )

import jax
import pytest
import shapes
from hypothesis import settings

jax.config.update("jax_numpy_rank_promotion", "raise")
shapes.install()
gc.set_threshold(100_000, 20, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=15)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    """For tests that call below the public entry points, which enter this scope themselves."""
    with jax.enable_x64(True):
        yield


@pytest.fixture
def optimised():
    """For tests that spend their time running, and not compiling."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def as_on_a_gpu():
    from gril_jax._compiling._devices import traced_for

    with traced_for("gpu"):
        yield

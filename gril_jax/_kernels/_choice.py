"""Which kernel runs an agent."""

from gril_jax._kernels._counts import Counts, Lookups
from gril_jax._kernels._cpu import (
    CpuCounts,
    CpuLagging,
    CpuLookups,
    CpuPacked,
    CpuSteps,
    CpuWeights,
)
from gril_jax._kernels._lagging import Lagging
from gril_jax._kernels._reference import Kernel, Setup
from gril_jax._kernels._weights import Weights

CHOICES = ("auto", "reference")
# The fastest come first.
KERNELS = (
    CpuWeights(),
    CpuPacked(),
    CpuLookups(),
    CpuCounts(),
    CpuLagging(),
    CpuSteps(),
    Weights(),
    Lookups(),
    Counts(),
    Lagging(),
    Kernel(),
)


def choose(setup: Setup, platform: str, wanted: str, *, keeping_memory: bool = False) -> Kernel:
    """`wanted` is one of `CHOICES`. `keeping_memory` is for a caller that reads or sets it."""
    return next(
        kernel
        for kernel in KERNELS
        if wanted in ("auto", kernel.name)
        and platform in (kernel.platforms or [platform])
        and kernel.keeps_memory >= keeping_memory
        and kernel.serves(setup)
        and kernel.pays(setup)
    )

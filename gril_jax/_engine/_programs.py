"""A kernel's three methods as programs, each of which takes one block on one device.

A program takes the setup's arrays, the block, and three numbers: how many of the block's turns are
in use, the first step, and the step to stop before. So other numbers of runs and steps share it.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gril_jax._core._compiling import Jitted, Program, jit
from gril_jax._core._devices import Device
from gril_jax._core._records import Array, Index
from gril_jax._core._xla import GRAPHS, QUICK, Options, cpu_options
from gril_jax._engine import _reference
from gril_jax._engine._blocks import Shape
from gril_jax._engine._reference import Kernel, Run, Setup

METHODS = ("advance", "read", "start")  # the slowest to compile first


class Compiled(NamedTuple):
    functions: dict[str, Jitted[..., Any]]  # by the name of the method

    def for_study(self, setup: Setup) -> "Compiled":
        """The same functions, unless `setup` has a user's code, which each study traces again."""
        return Compiled({name: x.for_study(setup) for name, x in self.functions.items()})

    def program(self, name: str, setup: Setup, run: Run, shape: Shape) -> Program:
        """The method `name` for blocks of this `shape`, whose runs are like `run`."""
        one = (run.stream, run.truth) if name == "start" else run
        block = jax.tree.map(lambda x: x.update(shape=shape + x.shape), one)
        return self.functions[name].program(setup, block, np.zeros(3, np.int32))


@functools.cache
def compiled(kernel: Kernel, device: Device, *, alone: bool, tiny: bool) -> Compiled:
    """`alone` says that no other thread calls programs, and `tiny` that a turn is a few runs."""

    def over_turns(method: Callable[..., Any], steps: int, tuning: Options, **options: Any) -> Any:
        """`method` takes the setup, what the runs have of their own, and so many step numbers."""
        turn = jax.jit(lambda *args: method(*args))  # noqa: TID251  # so that it is traced once

        @functools.wraps(method, assigned=["__name__"])
        def block(setup: Setup, runs: Any, numbers: Array) -> Any:
            used, *t = numbers[: 1 + steps]
            first, turns = _row(runs, 0), len(jax.tree.leaves(runs)[0])
            if turns == 1:
                return jax.tree.map(lambda x: x[None], turn(setup, first, *t))
            in_place = method == kernel.advance

            def take(i: Array, done: Any) -> Any:
                found = turn(setup, _row(done if in_place else runs, i), *t)
                put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
                return jax.tree.map(put, done, found)

            def blank(x: Any) -> Array:
                return jnp.zeros((turns, *x.shape), x.dtype)

            done = runs if in_place else jax.tree.map(blank, turn.eval_shape(setup, first, *t))
            return lax.fori_loop(0, used, take, done)

        return jit(block, tuning, device=device, **options)

    tuned = cpu_options(threads=alone, barriers=not tiny)
    functions = {
        "advance": over_turns(kernel.advance, 2, tuned | GRAPHS, donate_argnums=1),
        "read": over_turns(kernel.read, 1, tuned),
        "start": over_turns(kernel.start, 0, QUICK),
    }
    return Compiled(functions)


def _row(tree: Any, i: Index) -> Any:
    return jax.tree.map(partial(lax.dynamic_index_in_dim, index=i, keepdims=False), tree)


def interpreted(name: str, setup: Setup, arrays: list[Array], block: Any, numbers: Array) -> Any:
    """What the reference kernel's program gives for a block of one run, with nothing traced.

    A user's methods then get plain values, which they can print or stop at in a debugger.
    """
    setup = jax.tree.unflatten(jax.tree.structure(setup), arrays)
    run = jax.tree.map(lambda x: x[0, 0], block)
    _, first, stop = jnp.asarray(numbers)
    if name == "start":
        run = _reference.start(setup, *run)
    for t in jnp.arange(first, stop, dtype=jnp.int32) if name == "advance" else ():
        run, resampled = _reference.resample_if_due(setup, run, t)
        run, _ = _reference.step(setup, run, t, resampled)
    values = _reference.read(setup, run, first) if name == "read" else run
    return jax.tree.map(lambda x: jnp.asarray(x)[None, None], values)

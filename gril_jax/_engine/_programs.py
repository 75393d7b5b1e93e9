"""A kernel's methods as programs, each of which takes one block on one device.

A program takes the setup's arrays, those that each strip of a stack has of its own, the block, and
three numbers: how many of the block's turns are in use, the first step, and the step to stop
before. So other numbers of runs and steps share it.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from gril_jax._base._arrays import Array, Index
from gril_jax._compiling._devices import Device
from gril_jax._compiling._jit import Jitted, Program, jit
from gril_jax._compiling._xla import GRAPHS, QUICK, Options, cpu_options
from gril_jax._engine import _reference
from gril_jax._engine._blocks import Shape
from gril_jax._engine._choice import Work
from gril_jax._engine._kernel import Kernel
from gril_jax._engine._run import Run, Setup
from gril_jax._fast._lanes import computed_once, move_axis
from gril_jax._fast._loops import unrolled

METHODS = ("advance", "read", "start")  # the slowest to compile first
_GPU_RATE = 2e9  # steps a second: about an H100's, for a kernel that takes them one by one
_LAUNCH_BOUND = 2**16  # runs. Fewer take a GPU as long, since the time is in launches


class Compiled(NamedTuple):
    functions: dict[str, Jitted[..., Any]]  # by the name of the method
    run_axis: int

    def for_study(self, setup: Setup) -> "Compiled":
        """The same functions, unless `setup` has a user's code, which each study traces again."""
        return self._replace(functions={k: x.for_study(setup) for k, x in self.functions.items()})

    def program(self, name: str, setup: Setup, own: set[int], run: Run, shape: Shape) -> Program:
        """The method `name` for blocks of this `shape`, whose runs are like `run`.

        `own` are the places, among the setup's leaves, of those that differ between the strips.
        """

        def stacked(leaf: Any, size: int, axis: int = 0) -> Any:
            one = jax.typeof(leaf)
            turn = (size, *one.shape) if axis == 0 else (*one.shape, size)
            return jax.ShapeDtypeStruct((shape.turns, *turn), one.dtype, weak_type=one.weak_type)

        leaves = jax.tree.leaves(setup)
        one = (run.stream, run.truth) if name == "start" else run
        arrays = {place: stacked(leaves[place], shape.strips) for place in own}
        block = jax.tree.map(lambda x: stacked(x, shape.width, self.run_axis), one)
        return self.functions[name].program(setup, arrays, block, np.zeros(3, np.int32))


class Tuning(NamedTuple):
    """What changes how a kernel is compiled, and none of its steps."""

    alone: bool  # whether no other thread calls programs
    tiny: bool  # whether a turn is a few small runs
    unrolled: int  # how many turns of a loop over steps or sweeps are written out


def turns_to_unroll(kernel: Kernel, work: Work, setups: int, platform: str) -> int:
    """On a GPU, unrolling saves launches and takes seconds to compile. A CPU gains nothing."""
    if platform == "cpu" or work.steps == math.inf:
        return 1
    runs = max(setups * (work.study_runs or work.runs), _LAUNCH_BOUND)
    seconds = runs * work.steps / (_GPU_RATE * kernel.steps_for_one)
    return 1 if seconds < 10 else 4 if seconds < 60 else 8


@functools.cache
def compiled(kernel: Kernel, device: Device, tuning: Tuning) -> Compiled:
    def over_turns(method: Callable[..., Any], steps: int, options: Options, **more: Any) -> Any:
        """`method` takes the setup, what the runs have of their own, and so many step numbers."""
        turn = jax.jit(partial(_over_strips, method))  # noqa: TID251  # so that it is traced once

        gives_runs = method in (kernel.start, kernel.advance)

        @functools.wraps(method, assigned=["__name__"])
        def block(setup: Setup, own: dict[int, Array], runs: Any, numbers: Array) -> Any:
            used, *t = numbers[: 1 + steps]
            turns = len(jax.tree.leaves(runs)[0])
            in_place = method == kernel.advance

            if not (gives_runs or own):
                shared = (x.for_reading(t[0], runs.stream.size) for x in setup.tallies)
                setup = setup.replace(tallies=tuple(shared))

            def taken(i: Index, runs: Any) -> Any:
                runs = move_axis(_row(runs, i), kernel.run_axis, 0)  # the kernel moves it back
                with unrolled(tuning.unrolled):
                    result = turn(setup, _row(own, i), runs, *t)
                return (
                    move_axis(result, 0, kernel.run_axis) if gives_runs else computed_once(result)
                )

            def take(i: Array, done: Any) -> Any:
                put = partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
                return jax.tree.map(put, done, taken(i, done if in_place else runs))

            def blank(x: Any) -> Array:
                return jnp.zeros((turns, *x.shape), x.dtype)

            if turns == 1:
                return jax.tree.map(lambda x: x[None], taken(0, runs))
            done = (
                runs if in_place else jax.tree.map(blank, jax.eval_shape(partial(taken, 0), runs))
            )
            return lax.fori_loop(0, used, take, done)

        return jit(block, options, device=device, **more)

    tuned = cpu_options(threads=tuning.alone, barriers=not tuning.tiny)
    functions = {
        "advance": over_turns(kernel.advance, 2, tuned | GRAPHS, donate_argnums=2),
        "read": over_turns(kernel.read, 1, tuned),
        "skim": over_turns(kernel.skim, 1, tuned),
        "start": over_turns(kernel.start, 0, QUICK),
    }
    return Compiled(functions, kernel.run_axis)


def _over_strips(
    method: Callable[..., Any], setup: Setup, own: dict[int, Array], runs: Any, *t: Index
) -> Any:
    """`method` on one turn, in which each strip has its `own` arrays in place of the setup's."""

    def in_strip(own: dict[int, Array], runs: Any) -> Any:
        leaves, structure = jax.tree.flatten(setup)
        arrays = [own.get(place, leaf) for place, leaf in enumerate(leaves)]
        return method(jax.tree.unflatten(structure, arrays), runs, *t)

    strips = max(map(len, own.values()), default=1)
    if strips == 1:
        return in_strip(_row(own, 0), runs)
    by_strip = jax.tree.map(lambda x: x.reshape(strips, len(x) // strips, *x.shape[1:]), runs)
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2), jax.vmap(in_strip)(own, by_strip))


def _row(tree: Any, i: Index) -> Any:
    return jax.tree.map(partial(lax.dynamic_index_in_dim, index=i, keepdims=False), tree)


def interpreted(
    name: str, setup: Setup, arrays: list[Array], own: Any, block: Any, numbers: Array
) -> Any:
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
        run, _ = _reference.tallied_step(setup, run, t, resampled)
    values = _reference.read(setup, run, first) if name in ("read", "skim") else run
    return jax.tree.map(lambda x: jnp.asarray(x)[None, None], values)

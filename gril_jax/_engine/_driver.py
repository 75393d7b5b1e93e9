"""The Python driver: windows of steps outside, and blocks of runs on the devices inside."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gril_jax._core import _compiling
from gril_jax._core._compiling import GRAPHS, QUICK, Jitted, Options, Program
from gril_jax._core._errors import InputError, inside
from gril_jax._core._limits import cores, power_of_two
from gril_jax._core._records import Array, Index, size_of, windows
from gril_jax._engine._choice import choose
from gril_jax._engine._reference import Fault, Kernel, Run, Setup, explained, start

_CACHE_BYTES = 2**19  # of runs' state on one CPU core: half of a common level-2 cache
_CPU_WIDTH, _GPU_WIDTH = 1024, 2**19  # the most runs that a device takes at a time
_UNKNOWN_MEMORY = 2**32  # bytes, taken for a device that does not tell
_USUAL_WIDTH, _SHORT_STUDY = 256, 2**24  # a width, and the steps of all runs
_CPU_TURNS, _CPU_CALL = 32, 2**13  # the most such turns, and runs, of a device in one call


class Compiled(NamedTuple):
    """A kernel's methods on a block of runs, whose arrays have the axes (turn, run, ...).

    The second is split between the devices. Each function takes the setup, the block, and three
    numbers: how many turns are in use, and its steps. So other numbers of runs share its program.
    """

    functions: dict[str, Jitted[..., Any]]  # start, advance and read
    shared: NamedSharding  # for what every device needs whole
    split: NamedSharding

    def for_study(self, setup: Setup) -> "Compiled":
        """The same functions, unless `setup` has a user's code, which each study traces again."""
        return self._replace(functions={k: x.for_study(setup) for k, x in self.functions.items()})

    def program(self, name: str, setup: Setup, run: Run, shape: tuple[int, int]) -> Program:
        """The function `name` for blocks of this `shape`, whose runs are like `run`."""
        one = (run.stream, run.truth) if name == "start" else run
        block = jax.tree.map(lambda x: x.update(shape=shape + x.shape), one)
        return self.functions[name].program(setup, block, np.zeros(3, np.int32))


def describe(on: tuple[Any, ...]) -> str:
    return f"{len(on)} × {on[0].device_kind}"


@functools.cache
def compiled(kernel: Kernel, on: tuple[Any, ...], tiny: bool) -> Compiled:
    """`kernel` over the devices `on`. `tiny` says that each takes a few small runs at a time."""
    mesh = Mesh(np.array(on), ("runs",))
    shared, split = (NamedSharding(mesh, x) for x in (PartitionSpec(), PartitionSpec(None, "runs")))

    def over_runs(method: Callable[..., Any], steps: int, tuning: Options, **options: Any) -> Any:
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

        specs = shared.spec, (runs := split.spec), shared.spec
        spread = jax.shard_map(block, mesh=mesh, in_specs=specs, out_specs=runs, check_vma=False)
        places = {"on": on, "in_shardings": (shared, split, shared), "out_shardings": split}
        return _compiling.jit(spread, tuning, **places, **options)

    # Several devices already give each core its own work.
    tuned = _compiling.cpu_options(threads=len(on) == 1, barriers=not tiny)
    functions = {
        "advance": over_runs(kernel.advance, 2, tuned | GRAPHS, donate_argnums=1),
        "read": over_runs(kernel.read, 1, tuned),
        "start": over_runs(kernel.start, 0, QUICK),
    }
    return Compiled(functions, shared, split)


def _row(tree: Any, i: Index) -> Any:
    return jax.tree.map(partial(lax.dynamic_index_in_dim, index=i, keepdims=False), tree)


def block_size(
    on: tuple[Any, ...], runs: int, run_bytes: int, steps: float = math.inf
) -> tuple[int, int]:
    """How many runs a device takes at a time, and how many such turns a block has.

    The first is at most what fits the cache of a CPU, or the memory of a GPU. A CPU's widths are a
    factor of 4 apart, so that few programs serve all numbers of runs.
    """
    share = math.ceil(runs / len(on))
    if on[0].platform != "cpu":  # a first guess, which `narrowed` corrects
        fit = min(_room(on[0]) // (2 * run_bytes), _GPU_WIDTH)
        return power_of_two(min(fit, 2 * share - 1)), 1
    fit = min(max(_CACHE_BYTES * 5 // 4 // run_bytes, 2), _CPU_WIDTH, 2**26 // run_bytes)
    widest = power_of_two(fit)
    if short := runs * steps <= _SHORT_STUDY and min(widest, 2 * share) >= _USUAL_WIDTH:
        widest = _USUAL_WIDTH  # compiling takes longer than running, so all such share a program
    width = widest
    while width > 1 and share < 3 / 4 * width and not short:
        width = max(width // 4, 1)
    turns = min(_CPU_TURNS, _CPU_CALL // width) if width == widest else 3
    turns = min(turns, 40 * _CACHE_BYTES // (width * run_bytes))
    return width, max(turns, 1)


def narrowed(device: Any, width: int, needs: Callable[[int], int]) -> int:
    """The first width from this one down whose compiled programs fit the device's memory."""
    while width > 1 and (size := needs(width)) > _room(device):
        width = power_of_two(width * _room(device) // size)
    return width


def bytes_of(program: jax.stages.Compiled) -> int:
    sizes: Any = program.memory_analysis()
    parts = sizes.argument_size_in_bytes, sizes.output_size_in_bytes, sizes.temp_size_in_bytes
    return int(sum(parts) - sizes.alias_size_in_bytes)


def _room(device: Any) -> int:
    """The bytes for one block: 3/5 of the device. The rest is for tables, metrics and waste."""
    return int((device.memory_stats() or {}).get("bytes_limit", _UNKNOWN_MEMORY)) * 3 // 5


_PAUSE = 0.3  # seconds between returns to Python, where progress shows and Ctrl-C is heard
_CALL_BYTES = 2**27  # of a device's runs in one call, idle memory included
_HOT_COUNTS = 2**12  # bytes of a tally; in a larger one, a run soon keeps to a small part


class State(NamedTuple):
    """Some runs, before step `t`."""

    t: int
    runs: int
    blocks: list[Run]  # by (turn, run); the last is filled up with copies of the last run


class Engine:
    """Runs one agent. `advance` is its one primitive, and stopping never ends an epoch."""

    def __init__(
        self,
        setup: Setup,
        label: str,
        runs: int,
        kernel: str = "auto",
        *,
        keeping_memory: bool = False,
        steps: float = math.inf,
    ) -> None:
        """Get ready for about `runs` runs at a time, of so many `steps`. See `choose`."""
        self.label, self._on = label, _compiling.devices()
        self._choose = partial(
            choose,
            platform=self._on[0].platform,
            runs=math.ceil(runs / len(self._on)),
            wanted=kernel,
            keeping_memory=keeping_memory,
        )
        self._given, (self.name, self._kernel, self._setup) = setup, self._choose(setup)
        self._placed: dict[int, tuple[Any, Any]] = {}  # arrays and their copies on the devices
        self._current, self._stride = _Window(range(0), setup, [], {}), 1
        self.layout = layout(self._setup)
        self.run_bytes = size_of(self.layout)
        counts = jax.tree.leaves(self.layout.tallied)
        pace = self._setup.actor.pace()
        untouched = pace.idle + sum(max(size_of(x) - _HOT_COUNTS, 0) for x in counts)
        busy = int((self.run_bytes - untouched) * self._kernel.busy_share) + untouched // 64
        busy += 2 * pace.scratch
        width, turns = block_size(self._on, runs, busy, steps)
        self._lay_out(width, min(turns, max(_CALL_BYTES // (width * self.run_bytes), 1)))
        if self._on[0].platform != "cpu":
            self._lay_out(narrowed(self._on[0], width, self._bytes_at), turns)

    def _lay_out(self, width: int, turns: int) -> None:
        self._shape = (turns, width * len(self._on))
        self.block = math.prod(self._shape)
        tiny = width < 32 and width * self._setup.actor.pace().scratch < 2**14
        shared = compiled(self._kernel, self._on, tiny)
        self._kernels = shared.for_study(windows(self._setup, 1)[0])
        self._current.programs.clear()

    def _bytes_at(self, width: int) -> int:
        self._lay_out(width, 1)
        return max(bytes_of(program.compile()) for program in self.programs())

    def use(self, setup: Setup) -> None:
        """Go on with other arrays of the same shapes."""
        if setup is not self._given:
            self._given, before = setup, self._kernel
            self._current = self._current._replace(steps=range(0))
            self.name, self._kernel, self._setup = self._choose(setup)
            if self._kernel != before:  # as when only some of a family's truths have ties
                self._lay_out(self._shape[1] // len(self._on), self._shape[0])

    def programs(self) -> Iterator[Program]:
        """The programs that this engine will run, the slowest to compile first."""
        for name in self._kernels.functions:
            with inside(f"agents.{self.label}"):
                program = self._program(name, self._window(1))
            yield program

    def start(self, streams: Array, truths: Array) -> State:
        """One run for each stream, in the member of that place in `truths`."""
        blocks = [(streams[rows], truths[rows]) for rows in self._rows(len(streams))]
        origins = State(1, len(streams), jax.device_put(blocks, self._kernels.split))
        return origins._replace(blocks=self._each("start", origins, 1))

    def resume(self, runs: Run, t: int) -> State:
        """Runs that were fetched from a state before step `t`."""
        size = len(runs.stream)
        blocks = [jax.tree.map(itemgetter(rows), runs) for rows in self._rows(size)]
        return State(t, size, jax.device_put(blocks, self._kernels.split))

    def freeze(self, state: State) -> list[np.ndarray]:
        """The state as plain arrays, which `thaw` takes on any machine."""
        return jax.tree.leaves(fetch(jax.tree.map(key_as_data, state.blocks), state.runs))

    def thaw(self, arrays: Sequence[Array], t: int) -> State:
        leaves, structure = jax.tree.flatten(self.layout)
        typed = [
            jax.random.wrap_key_data(jax.numpy.asarray(x)) if _is_key(leaf) else x
            for x, leaf in zip(arrays, leaves, strict=True)
        ]
        return self.resume(jax.tree.unflatten(structure, typed), t)

    def advance(self, state: State, stop: int, halts: Callable[[int], bool] | None = None) -> State:
        """The runs before step `stop`. This uses up `state`.

        `halts` is told now and then how many more steps were taken, and may end the call early.
        """
        while state.t < stop:
            until = min(stop, self._window(state.t).steps.stop, state.t + self._stride)
            began = time.perf_counter()
            with inside(f"agents.{self.label}"):
                blocks = self._each("advance", state, state.t, until)
                self._check(jax.block_until_ready(blocks), until - 1)
            pace = (until - state.t) / max(time.perf_counter() - began, 1e-6)
            self._stride = int(np.clip(pace * _PAUSE, 1, 16 * self._stride))
            taken, state = (until - state.t) * state.runs, State(until, state.runs, blocks)
            if halts and halts(taken):
                break
        return state

    def read(self, state: State) -> list[dict[str, Array]]:
        """The metrics after the steps so far. They stay on the device until `fetch`."""
        return self._each("read", state, state.t - 1)

    def readings(self, state: State, steps: Iterable[int]) -> Iterator[dict[str, Any]]:
        """Advance the runs, and yield their metrics by run after each of these `steps`."""
        for t in steps:
            state = self.advance(state, int(t) + 1)
            yield fetch(self.read(state), state.runs)

    def _check(self, blocks: list[Run], t: int) -> None:
        for faults in (jax.device_get(block.fault) for block in blocks if block.fault is not None):
            for place in np.argwhere(faults.kind > 0):
                raise InputError(explained(Fault(*(x[*place] for x in faults)), self._setup, t))

    def _rows(self, runs: int) -> Array:
        """Which run each place of each block holds."""
        return np.minimum(np.arange(runs + -runs % self.block), runs - 1).reshape(-1, *self._shape)

    def _each(self, name: str, state: State, t: int, stop: int = 0) -> list[Any]:
        """Call one of the kernel's methods on each block, with the setup for step `t`."""
        window, (turns, each) = self._window(t), self._shape
        program, left = self._program(name, window), math.ceil(state.runs / each)
        used = (min(left - first, turns) for first in range(0, left, turns))
        numbers = (np.array([n, t, stop], np.int32) for n in used)
        return [program(window.arrays, *x) for x in zip(state.blocks, numbers, strict=True)]

    def _program(self, name: str, window: "_Window") -> Program:
        if name not in window.programs:
            found = self._kernels.program(name, window.setup, self.layout, self._shape)
            window.programs[name] = found
        return window.programs[name]

    def _window(self, t: int) -> "_Window":
        """The setup for step `t`. Only arrays that the last window lacked go to the devices."""
        if t in self._current.steps:
            return self._current
        setup, end = windows(self._setup, t)
        leaves, before, self._placed = jax.tree.leaves(setup), self._placed, {}
        for leaf in leaves:
            if id(leaf) not in self._placed:
                placed = before.get(id(leaf)) or (leaf, jax.device_put(leaf, self._kernels.shared))
                self._placed[id(leaf)] = placed
        self._current = _Window(range(t, end), setup, [self._placed[id(x)][1] for x in leaves], {})
        return self._current


class _Window(NamedTuple):
    """The setup for some steps."""

    steps: range
    setup: Setup
    arrays: list[jax.Array]  # its leaves on the devices. Finding them costs as much as a short call
    programs: dict[str, Program]  # that have been looked up for it


def compile_together(engines: Iterable[Engine]) -> None:
    """Compile the engines' programs in threads, while this thread traces the next one."""

    def compile(program: Program) -> None:
        with jax.enable_x64(True):
            program.compile()

    with ThreadPoolExecutor(cores()) as threads:
        jobs: dict[Program, Future[None]] = {}
        for program in (x for engine in engines for x in engine.programs()):
            jobs[program] = jobs.get(program) or threads.submit(compile, program)
        for job in jobs.values():
            job.result()


def layout(setup: Setup) -> Run:
    """The shapes and types of what one run carries."""
    return _compiling.shapes_of(start, windows(setup, 1)[0], np.uint64(0), np.int32(0))


def fetch(blocks: list[Any], runs: int | Array) -> Any:
    """One pytree of NumPy arrays, with the first `runs` of `blocks`, or those at these places."""
    chosen = slice(runs) if isinstance(runs, int) else runs

    def join(*parts: Array) -> Array:
        return np.concatenate([turn for part in parts for turn in part])[chosen]

    return jax.tree.map(join, *jax.device_get(blocks))


def _is_key(leaf: Array) -> bool:
    return bool(jax.numpy.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key))


def key_as_data(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf

"""The Python driver: windows of steps outside, blocks of runs inside."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from gril_jax._core._compiling import Program, afresh, devices
from gril_jax._core._errors import InputError, inside
from gril_jax._core._limits import cores
from gril_jax._core._records import Array, is_built_in, size_of
from gril_jax._core._timelines import windows
from gril_jax._engine import _devices
from gril_jax._engine._choice import choose
from gril_jax._engine._reference import Fault, Run, Setup, explained, start

_PAUSE = 0.3  # seconds between returns to Python, where progress shows and Ctrl-C is heard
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
        self.label, self._on = label, devices()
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
        counts = jax.tree.leaves(self.layout.counts)
        untouched = sum(max(size_of(x) - _HOT_COUNTS, 0) for x in counts)
        busy = int((self.run_bytes - untouched) * self._kernel.busy_share) + untouched // 64
        busy += 2 * self._setup.actor.scratch
        width, turns = _devices.block_size(self._on, runs, busy, steps)
        self._lay_out(width, turns)
        if self._on[0].platform != "cpu":
            self._lay_out(_devices.narrowed(self._on[0], width, self._bytes_at), turns)

    def _lay_out(self, width: int, turns: int) -> None:
        self._shape = (turns, width * len(self._on))
        self.block = math.prod(self._shape)
        tiny = width < 32 and width * self._setup.actor.scratch < 2**14
        shared = _devices.compiled(self._kernel, self._on, tiny)
        self._kernels = shared.for_study(windows(self._setup, 1)[0])
        self._current.programs.clear()

    def _bytes_at(self, width: int) -> int:
        self._lay_out(width, 1)
        return max(_devices.bytes_of(program.compile()) for program in self.programs())

    def use(self, setup: Setup) -> None:
        """Go on with other arrays of the same shapes."""
        if setup is not self._given:
            self._given, before = setup, self._kernel
            self._current = self._current._replace(steps=range(0))
            self.name, self._kernel, self._setup = self._choose(setup)
            if self._kernel != before:  # as when only some of a family's truths have ties
                self._lay_out(self._shape[1] // len(self._on), self._shape[0])

    def programs(self) -> Iterator[Program]:
        """What it will run, the longest to compile first."""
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
        numbers = cache(lambda n: jax.device_put(np.int32([n, t, stop]), self._kernels.shared))
        return [
            program(window.arrays, block, numbers(min(left - i * turns, turns)))
            for i, block in enumerate(state.blocks)
        ]

    def _program(self, name: str, window: "_Window") -> Program:
        if name not in window.programs:
            found = self._kernels.program(name, window.setup, self.layout, self._shape)
            window.programs[name] = found
        return window.programs[name]

    def _window(self, t: int) -> "_Window":
        """Only arrays that are new to the window of step `t` are sent to the devices."""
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
    """This thread traces one program while others compile those before it."""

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
    first, _ = windows(setup, 1)
    function = start if is_built_in(first) else afresh(start)
    return jax.eval_shape(function, first, np.uint64(0), np.int32(0))


def fetch(blocks: list[Any], runs: int) -> Any:
    """One pytree of NumPy arrays, with the first `runs` runs of `blocks`."""

    def join(*parts: Array) -> Array:
        return np.concatenate([turn for part in parts for turn in part])[:runs]

    return jax.tree.map(join, *jax.device_get(blocks))


def _is_key(leaf: Array) -> bool:
    return bool(jax.numpy.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key))


def key_as_data(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf

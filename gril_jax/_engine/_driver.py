"""The Python driver: windows of steps outside, and inside a thread for each core or GPU."""

import functools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from gril_jax._core._compiling import Program, shapes_of
from gril_jax._core._devices import Device, devices
from gril_jax._core._errors import InputError, inside
from gril_jax._core._limits import cores
from gril_jax._core._records import Array, is_built_in, size_of, windows
from gril_jax._core._settings import option, own_settings
from gril_jax._engine import _blocks
from gril_jax._engine._blocks import Shape, bytes_of, deal, fetch, narrowed
from gril_jax._engine._choice import choose, is_cheap_to_copy
from gril_jax._engine._programs import METHODS, compiled, interpreted
from gril_jax._engine._reference import Fault, Run, Setup, explained, start

_PAUSE = 0.3  # seconds between returns to Python, where progress shows and Ctrl-C is heard
_CALL_BYTES = 2**27  # of a device's runs in one call, idle memory included
_HOT_COUNTS = 2**12  # bytes of a tally; in a larger one, a run soon keeps to a small part


class State(NamedTuple):
    """Some runs, before step `t`."""

    t: int
    runs: int
    blocks: list[Run]
    used: list[int]  # how many of each block's turns hold runs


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
        checkpoints: int = 1,
        grows: bool = False,
    ) -> None:
        """Get ready for about `runs` runs at a time, of so many `steps` and `checkpoints`.

        `grows` says that more runs may follow, so the study does not count as short.
        """
        self.label, self._on = label, devices()
        self._debugging = option("jax_disable_jit") and not is_built_in(setup)
        self._choose = partial(
            choose,
            platform=self._on[0].platform,
            runs=math.ceil(runs / len(self._on)),
            wanted="reference" if self._debugging else kernel,
            keeping_memory=keeping_memory,
            steps_per_call=steps / checkpoints,
        )
        self._given, (self.name, self._kernel, self._setup) = setup, self._choose(setup)
        self._placed: dict[int, tuple[Any, Any]] = {}  # arrays and their copies on the devices
        self._current, self._stride = _Window(range(0), setup, {}, {}), 1
        self.layout = layout(self._setup)
        self.run_bytes = size_of(self.layout)
        counts = jax.tree.leaves(self.layout.tallied)
        pace = self._setup.actor.pace()
        untouched = pace.idle + sum(max(size_of(x) - _HOT_COUNTS, 0) for x in counts)
        busy = int((self.run_bytes - untouched) * self._kernel.busy_share) + untouched // 64
        busy += 2 * pace.scratch
        turns, width = _blocks.block_shape(self._on, runs, busy, math.inf if grows else steps)
        turns = min(turns, max(_CALL_BYTES // (width * self.run_bytes), 1))
        # Each turn is copied out of its block and back, unless it is the only one.
        self._lay_out(Shape(turns if is_cheap_to_copy(pace, steps / checkpoints) else 1, width))
        if self._debugging:
            self._on, self._shape = self._on[:1], Shape(1, 1)
        elif self._on[0].platform != "cpu":
            self._lay_out(Shape(turns, narrowed(self._on[0], width, self._bytes_at)))

    @property
    def block(self) -> int:
        """How many runs fill a block on every thread."""
        return math.prod(self._shape) * len(self._on)

    def _lay_out(self, shape: Shape) -> None:
        self._shape, setup = shape, windows(self._setup, 1)[0]
        tiny = shape.width < 32 and shape.width * self._setup.actor.pace().scratch < 2**14
        shared = partial(compiled, self._kernel, alone=len(self._on) == 1, tiny=tiny)
        self._kernels = {device: shared(device).for_study(setup) for device in set(self._on)}
        self._current.programs.clear()

    def _bytes_at(self, width: int) -> int:
        self._lay_out(Shape(1, width))
        on_one = (x for x in self.programs() if x.device == self._on[0])
        return max(bytes_of(program.compile()) for program in on_one)

    def use(self, setup: Setup) -> None:
        """Go on with other arrays of the same shapes."""
        if setup is not self._given:
            self._given, before = setup, self._kernel
            self._current = self._current._replace(steps=range(0))
            self.name, self._kernel, self._setup = self._choose(setup)
            if self._kernel != before:  # as when only some of a family's truths have ties
                self._lay_out(self._shape)

    def programs(self) -> Iterator[Program]:
        """The programs that this engine will run, the slowest to compile first."""
        for name in () if self._debugging else METHODS:
            with inside(f"agents.{self.label}"):
                programs = self._programs(name, self._window(1))
            yield from programs.values()

    def start(self, streams: Array, truths: Array) -> State:
        """One run for each stream, in the member of that place in `truths`."""
        origins = self._dealt((streams, truths), 1)
        return origins._replace(blocks=self._each("start", origins, 1))

    def resume(self, runs: Run, t: int) -> State:
        """Runs that were fetched from a state before step `t`."""
        return self._dealt(runs, t)

    def _dealt(self, by_run: Any, t: int) -> State:
        runs = len(jax.tree.leaves(by_run)[0])
        places, used = deal(runs, self._shape, len(self._on))
        blocks = [
            jax.device_put(jax.tree.map(itemgetter(rows), by_run), device)
            for rows, device in zip(places, cycle(self._on))
        ]
        return State(t, runs, blocks, used)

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
                self._check(blocks, until - 1)
            pace = (until - state.t) / max(time.perf_counter() - began, 1e-6)
            self._stride = int(np.clip(pace * _PAUSE, 1, 16 * self._stride))
            taken = (until - state.t) * state.runs
            state = state._replace(t=until, blocks=blocks)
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

    def _each(self, name: str, state: State, t: int, stop: int = 0) -> list[Any]:
        """Call one of the kernel's methods on each block, with the setup for step `t`."""
        window = self._window(t)
        programs = self._programs(name, window)

        def call(device: Device, block: Any, used: int) -> Any:
            numbers = np.array([used, t, stop], np.int32)
            with jax.enable_x64(True):
                return jax.block_until_ready(
                    programs[device](window.arrays[device], block, numbers)
                )

        in_threads = len(self._on) > 1 and len(state.blocks) > 1
        each = _threads(len(self._on)).map if in_threads else map
        return list(each(call, cycle(self._on), state.blocks, state.used))

    def _programs(self, name: str, window: "_Window") -> dict[Device, Any]:
        if self._debugging:
            return {self._on[0]: partial(interpreted, name, window.setup)}
        if name not in window.programs:
            window.programs[name] = {
                device: kernel.program(name, window.setup, self.layout, self._shape)
                for device, kernel in self._kernels.items()
            }
        return window.programs[name]

    def _window(self, t: int) -> "_Window":
        """The setup for step `t`. Only arrays that the last window lacked go to the devices."""
        if t in self._current.steps:
            return self._current
        setup, end = windows(self._setup, t)
        leaves, before, self._placed = jax.tree.leaves(setup), self._placed, {}
        for leaf in leaves:
            if id(leaf) not in self._placed:
                self._placed[id(leaf)] = before.get(id(leaf)) or (leaf, self._copies(leaf))
        arrays = {x: [self._placed[id(leaf)][1][x] for leaf in leaves] for x in self._kernels}
        self._current = _Window(range(t, end), setup, arrays, {})
        return self._current

    def _copies(self, array: Array) -> dict[Device, jax.Array]:
        return {device: jax.device_put(array, device) for device in self._kernels}


class _Window(NamedTuple):
    """The setup for some steps."""

    steps: range
    setup: Setup
    arrays: dict[Device, list[jax.Array]]  # its leaves. Finding them costs as much as a short call
    programs: dict[str, dict[Device, Program]]  # that have been looked up for it


@functools.cache
def _threads(number: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(number, "gril_jax")


def compile_together(engines: Iterable[Engine]) -> None:
    """Compile the engines' programs in threads, while this thread traces the next one."""

    def compile(program: Program) -> None:
        with own_settings():
            program.compile()

    with ThreadPoolExecutor(cores()) as threads:
        jobs: dict[Program, Future[None]] = {}
        for program in (x for engine in engines for x in engine.programs()):
            jobs[program] = jobs.get(program) or threads.submit(compile, program)
        for job in jobs.values():
            job.result()


def layout(setup: Setup) -> Run:
    """The shapes and types of what one run carries."""
    return shapes_of(start, windows(setup, 1)[0], np.uint64(0), np.int32(0))


def _is_key(leaf: Array) -> bool:
    return bool(jax.numpy.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key))


def key_as_data(leaf: Array) -> Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf

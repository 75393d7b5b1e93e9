"""The Python driver: windows of steps outside, and inside a thread for each core or GPU."""

import functools
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from gril_jax._base._arrays import Array, is_key, size_of
from gril_jax._base._errors import InputError, inside
from gril_jax._base._limits import cores
from gril_jax._base._records import is_built_in
from gril_jax._base._settings import option, own_settings
from gril_jax._base._timelines import windows
from gril_jax._compiling._devices import Device, describe, platform_traced_for
from gril_jax._compiling._jit import Program
from gril_jax._engine import _blocks
from gril_jax._engine._blocks import Dealt, Shape, Sizes, bytes_of, deal, fetch, narrowed
from gril_jax._engine._choice import Choice, Work, choose, is_cheap_to_copy
from gril_jax._engine._faults import Fault, explained
from gril_jax._engine._kernel import Kernel
from gril_jax._engine._programs import METHODS, Tuning, compiled, interpreted, turns_to_unroll
from gril_jax._engine._run import Run, Setup
from gril_jax._engine._stacking import differing, layout, leaves_by_place, stacks

Reading: TypeAlias = Callable[[], dict[str, Any]]  # gives each metric's values by run

_PAUSE = 0.3  # seconds between returns to Python, where progress shows and Ctrl-C is heard
_MOST_READINGS = 8  # that a block takes in a row, while it is in the cache
_IN_FLIGHT = 32  # calls that JAX lets a device have unfinished, from all threads together
_HOT_COUNTS = 2**12  # bytes of a tally; in a larger one, a run soon keeps to a small part


class State(NamedTuple):
    """Some runs, before step `t`."""

    t: int
    runs: int  # of all setups together
    blocks: list[Run]
    dealt: Dealt


class Checkpoints(NamedTuple):
    """The steps after which `Engine.advance` reads the metrics."""

    steps: Sequence[int]  # ascending
    take: Callable[[dict[int, Reading]], object]  # is given a few at a time, by their places
    skimmed: int = 0  # so many of the first skip the posterior's standard metrics


_NO_CHECKPOINTS = Checkpoints((), lambda _: None)


class _Call(NamedTuple):
    """Of one of the kernel's methods."""

    method: str
    t: int
    stop: int = 0


@dataclass
class _Window:
    """The setups for some steps. Finding their arrays costs as much as a short call."""

    steps: range
    setup: Setup  # the first
    shared: dict[Device, list[jax.Array]]  # its leaves
    own: dict[int, np.ndarray]  # by their place among those, the arrays that differ, by setup
    programs: dict[str, dict[Device, Program]] = field(default_factory=dict)  # by method
    in_blocks: dict[int, list[Any]] = field(default_factory=dict)  # `own`, by the number of runs


class Engine:
    """Runs one setup, or a stack of them. `advance` is its one primitive.

    Stopping never ends an epoch. In a stack, the runs of the first setup come first, and so on.
    """

    def __init__(
        self, choices: Sequence[Choice], titles: Sequence[str], work: Work, on: tuple[Device, ...]
    ) -> None:
        """`titles` say whose each setup is, in errors."""
        self._titles = titles
        self._work = work
        self._on = on
        self._kernel = choices[0].kernel
        self._setups = [choice.setup for choice in choices]
        self._placed: dict[int, tuple[Any, Any]] = {}  # arrays and their copies on the devices
        self._differing: set[int] = set()  # it only grows, so that no window compiles again
        self._current: _Window | None = None
        self._stride = 1
        self.layout = layout(self._setups[0])
        self.run_bytes = size_of(self.layout)
        self._interpreting = _is_debugged(self._setups[0])
        self._lay_out(self._best_shape())

    @classmethod
    def of(cls, setup: Setup, label: str, work: Work) -> Self:
        """For the one agent `label`."""
        ((_, engine),) = cls.for_each([setup], [f"agents.{label}"], work)
        return engine

    @classmethod
    def for_each(
        cls, setups: Sequence[Setup], titles: Sequence[str], work: Work
    ) -> Iterator[tuple[list[int], Self]]:
        """The indices of the `setups` in each stack, and its engine."""
        if any(map(_is_debugged, setups)):
            for index, (setup, title) in enumerate(zip(setups, titles, strict=True)):
                (stack,) = stacks([setup], plain := work._replace(kernel=Kernel.name))
                yield [index], cls([stack.choices[0]], [title], plain, stack.on[:1])
            return
        for choices, on in stacks(setups, work):
            yield list(choices), cls([*choices.values()], [titles[i] for i in choices], work, on)

    @property
    def name(self) -> str:
        """Its kernel's."""
        return self._kernel.name

    @property
    def device(self) -> str:
        return describe(self._on)

    @property
    def platform(self) -> str:
        return platform_traced_for(self._on[0])

    @property
    def block(self) -> int:
        """How many runs fill a block on every thread."""
        return self._shape.turns * self._shape.width * len(self._on)

    def _best_shape(self) -> Shape:
        if self._interpreting:
            return Shape(1, 1)
        pace = self._setups[0].actor.pace()
        counts = jax.tree.leaves(self.layout.tallied)
        idle = pace.idle + sum(max(size_of(x) - _HOT_COUNTS, 0) for x in counts)
        busy = int((self.run_bytes - idle) * self._kernel.busy_share) + idle // 64
        own = size_of([x[0] for x in self._window(1).own.values()])
        sizes = Sizes(self.run_bytes, busy + 2 * pace.scratch, own)
        work = self._work._replace(steps=self._work.steps * pace.step_cost)
        shape = _blocks.block_shape(self._on, work, len(self._setups), sizes)
        if self._on[0].platform != "cpu":
            return Shape(1, narrowed(self._on[0], shape.width, self._bytes_at)).in_strips(
                self._work.runs
            )
        # Each turn is copied out of its block and back, unless it is the only one.
        return shape if is_cheap_to_copy(pace, self._work) else shape._replace(turns=1)

    def _lay_out(self, shape: Shape) -> None:
        window = self._window(1)
        self._shape = shape
        tuning = Tuning(
            alone=len(self._on) == 1,
            tiny=shape.width < 32 and shape.width * self._setups[0].actor.pace().scratch < 2**14,
            unrolled=turns_to_unroll(self._kernel, self._work, len(self._setups), self.platform),
        )
        self._compiled = {
            device: compiled(self._kernel, device, tuning).for_study(window.setup)
            for device in set(self._on)
        }
        window.programs.clear()

    def _bytes_at(self, width: int) -> int:
        self._lay_out(Shape(1, width).in_strips(self._work.runs))
        on_one = (x for x in self.programs() if x.device == self._on[0])
        return max(bytes_of(program.compile()) for program in on_one)

    def use(self, setups: Sequence[Setup]) -> None:
        """Go on with other arrays of the same shapes."""
        choices = [choose(setup, self._work, self.platform) for setup in setups]
        self._setups = [choice.setup for choice in choices]
        self._current = None
        if choices[0].kernel != self._kernel:  # as when only some of a family's truths have ties
            self._kernel = choices[0].kernel
            self._lay_out(self._shape)

    def programs(self) -> Iterator[Program]:
        """The programs that this engine will run, the slowest to compile first."""
        for name in () if self._interpreting else METHODS:
            yield from self._programs(name, self._window(1)).values()

    def start(self, streams: Array, truths: Array) -> State:
        """One run for each stream, in the member of that place in `truths`."""
        origins = self._dealt((streams, truths), truths, 1)
        return origins._replace(blocks=self._each(origins, [_Call("start", 1)])[0])

    def resume(self, runs: Run, t: int) -> State:
        """Runs that were fetched from a state before step `t`."""
        return self._dealt(runs, runs.truth, t)

    def _dealt(self, by_run: Any, truths: Array, t: int) -> State:
        """Runs of one truth share turns, in which they find the same members hopeless."""
        runs = len(truths)
        setups = len(self._setups)
        dealt = deal(setups, runs // setups, self._shape, len(self._on))
        order = np.lexsort((truths, np.arange(runs) // (runs // setups)))
        if np.any(np.diff(order) < 0):
            dealt = dealt.in_order(order)
        return State(t, runs, self._in_blocks(by_run, dealt.places, self._kernel.run_axis), dealt)

    def _in_blocks(self, tree: Any, rows: Array, axis: int = 0) -> list[Any]:
        """For each block, its `rows` of every array, on its device. They are a turn's `axis`."""

        def part(own: Array, x: Array) -> Array:
            return x[own].transpose(0, *range(2, x.ndim + 1), 1) if axis else x[own]

        parts = (jax.tree.map(partial(part, own), tree) for own in rows)
        return list(map(jax.device_put, parts, cycle(self._on)))

    def fetch(self, state: State, of: Callable[[Run], Any] = lambda run: run) -> Any:
        """The runs, or something `of` them, as NumPy arrays by run."""
        return fetch(list(map(of, state.blocks)), state.dealt.positions, self._kernel.run_axis)

    def freeze(self, state: State) -> list[np.ndarray]:
        """The state as plain arrays by run, which `thaw` takes on any machine."""
        return jax.tree.leaves(self.fetch(state))

    def thaw(self, arrays: Sequence[Array], t: int) -> State:
        leaves, structure = jax.tree.flatten(self.layout)
        typed = [
            jax.random.wrap_key_data(jax.numpy.asarray(x)) if is_key(leaf) else x
            for x, leaf in zip(arrays, leaves, strict=True)
        ]
        return self.resume(jax.tree.unflatten(structure, typed), t)

    def advance(
        self,
        state: State,
        stop: int,
        halts: Callable[[int], bool] | None = None,
        checkpoints: Checkpoints = _NO_CHECKPOINTS,
    ) -> State:
        """The runs before step `stop`. This uses up `state`.

        `halts` is told now and then how many more steps were taken, and may end the call early.
        """
        while state.t < stop:
            until = min(stop, self._window(state.t).steps.stop, state.t + self._stride)
            passed = range(*(bisect_left(checkpoints.steps, t) for t in (state.t, until)))
            if len(passed) > _MOST_READINGS:
                passed = passed[:_MOST_READINGS]
                until = int(checkpoints.steps[passed[-1]]) + 1
            began = time.perf_counter()
            steps = until - state.t
            state, readings = self._through(state, until, checkpoints, passed)
            pace = steps / max(time.perf_counter() - began, 1e-6)
            self._stride = int(min(max(pace * _PAUSE, 1), 16 * self._stride))
            self._check(state)
            if readings:
                checkpoints.take(readings)
            if halts and halts(steps * state.runs):
                break
        return state

    def _through(
        self, state: State, stop: int, checkpoints: Checkpoints, passed: range
    ) -> tuple[State, dict[int, Reading]]:
        """The runs before step `stop`, and their readings at the checkpoints that they `passed`."""
        may_skim = any(tally.may_be_skimmed for tally in self._setups[0].tallies)
        calls = []
        t = state.t
        for c in passed:
            step = int(checkpoints.steps[c])
            method = "skim" if may_skim and c < checkpoints.skimmed else "read"
            calls += [_Call("advance", t, step + 1), _Call(method, step)]
            t = step + 1
        if t < stop:
            calls.append(_Call("advance", t, stop))
        results = self._each(state, calls)
        readings = (partial(fetch, blocks, state.dealt.positions) for blocks in results[1::2])
        after = state._replace(t=stop, blocks=results[::2][-1])
        return after, dict(zip(passed, readings, strict=True))

    def read(self, state: State) -> Reading:
        """The metrics after the steps so far. They stay on the device until they are wanted."""
        (blocks,) = self._each(state, [_Call("read", state.t - 1)])
        return partial(fetch, blocks, state.dealt.positions)

    def readings(self, state: State, steps: Iterable[int]) -> Iterator[dict[str, Any]]:
        """Advance the runs, and yield their metrics by run after each of these `steps`."""
        for t in steps:
            state = self.advance(state, int(t) + 1)
            yield self.read(state)()

    def _check(self, state: State) -> None:
        if self.layout.fault is None:
            return
        faults = self.fetch(state, lambda run: run.fault)
        for run in np.flatnonzero(faults.kind)[:1]:
            owner = run * len(self._setups) // state.runs
            fault = Fault(*(x[run] for x in faults))
            setup = self._setups[owner]
            cause = explained(fault, setup.truths, setup.reader, state.t - 1)
            raise InputError(f"{self._titles[owner]}: {cause}")

    def _each(self, state: State, calls: Sequence[_Call]) -> list[list[Any]]:
        """The results of the `calls`, which lie in one window, by call and block.

        A thread takes each of its blocks through all the calls. It queues them, since a thread that
        slept after each short call would lose a third of its time.
        """
        window = self._window(calls[0].t)
        programs = {call.method: self._programs(call.method, window) for call in calls}
        if state.runs not in window.in_blocks:
            window.in_blocks[state.runs] = self._in_blocks(window.own, state.dealt.owners)

        queued = max(_IN_FLIGHT // len(self._on), 1)

        def take(device: Device, own: Any, block: Any, used: int) -> list[Any]:
            results = []
            with jax.enable_x64(True), inside(self._titles[0]):
                for number, (method, t, stop) in enumerate(calls, 1):
                    numbers = np.array([used, t, stop], np.int32)
                    result = programs[method][device](window.shared[device], own, block, numbers)
                    results.append(result)
                    block = result if method == "advance" else block
                    if number % queued == 0 or number == len(calls):
                        jax.block_until_ready(result)
            return results

        in_threads = len(self._on) > 1 and len(state.blocks) > 1
        each = _threads(len(self._on)).map if in_threads else map
        own = window.in_blocks[state.runs]
        by_block = each(take, cycle(self._on), own, state.blocks, state.dealt.used)
        return list(map(list, zip(*by_block, strict=True)))

    def _programs(self, name: str, window: _Window) -> dict[Device, Any]:
        if self._interpreting:
            return {self._on[0]: partial(interpreted, name, window.setup)}
        if name not in window.programs:
            given = name, window.setup, self._differing, self.layout, self._shape
            with inside(self._titles[0]):
                window.programs[name] = {k: x.program(*given) for k, x in self._compiled.items()}
        return window.programs[name]

    def _window(self, t: int) -> _Window:
        """The setups for step `t`. Only arrays that the last window lacked go to the devices."""
        if self._current and t in self._current.steps:
            return self._current
        setups, ends = zip(*(windows(setup, t) for setup in self._setups), strict=True)
        columns = leaves_by_place(setups)
        before = self._placed
        self._placed = {}
        for leaf, *_ in columns:
            if id(leaf) not in self._placed:
                self._placed[id(leaf)] = before.get(id(leaf)) or (leaf, self._copies(leaf))
        shared = {x: [self._placed[id(leaf)][1][x] for leaf, *_ in columns] for x in set(self._on)}
        self._differing |= differing(columns)
        own = {place: np.stack(columns[place]) for place in self._differing}
        self._current = _Window(range(t, min(ends)), setups[0], shared, own)
        return self._current

    def _copies(self, array: Array) -> dict[Device, jax.Array]:
        return {device: jax.device_put(array, device) for device in set(self._on)}


def _is_debugged(setup: Setup) -> bool:
    """Whether it has a user's code, and the user has turned `jit` off."""
    return option("jax_disable_jit") and not is_built_in(setup)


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

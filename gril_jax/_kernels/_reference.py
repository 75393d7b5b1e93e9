"""The interaction of an agent and a truth, written plainly for one run, and the seam above it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, UInt64

from gril_jax._numerics._compiling import Options
from gril_jax._numerics._records import Array, Flag, Index, Record, pick, static
from gril_jax._numerics._streams import Key, Purpose, key_for, noise_for
from gril_jax._numerics._tunable import Substitutes
from gril_jax._support._errors import InputError
from gril_jax._support._settings import is_ours
from gril_jax.agents._posterior import forgiving
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import Model, World
from gril_jax.metrics._protocol import Count, Step, Tally


class Setup(Record):
    """All that the runs of one agent share."""

    truths: Model
    actor: Actor
    tallies: tuple[Tally, ...]
    forgiving: bool = static(
        default=False
    )  # whether a truth may refute every member of the agent's

    def shown(self, memory: Memory) -> Memory:
        """The memory as tallies see it. It differs where a kernel has put in its own actor."""
        return memory

    def noise(self, stream: UInt64[Array, ""], t: Index) -> Key:
        """The truth's key of step `t`. A user's model gets one that `jax.random` takes."""
        if is_ours(self.truths):
            return noise_for(stream, t)
        return key_for(stream, Purpose.ENVIRONMENT, t)


class StandIn(Actor):
    """What a kernel runs in place of an agent's own actor, for the same steps."""

    def plain(self, memory: Memory) -> Memory:
        """The memory of the actor that it stands in for."""
        return memory


class StandingIn(Setup):
    actor: StandIn

    def shown(self, memory: Memory) -> Memory:
        return self.actor.plain(memory)


class Stray(NamedTuple):
    """A run's first impossible action."""

    found: Bool[Array, "*runs"]
    action: Float[Array, "*runs"]
    state: Int[Array, "*runs"]  # that does not allow it, or −1 if it is no action at all


class Run(NamedTuple):
    """All that one run carries. In a block of runs, each array has one more axis in front."""

    stream: UInt64[Array, "*runs"]
    truth: Int[Array, "*runs"]
    world: World
    memory: Memory
    counts: tuple[Count, ...]  # one for each tally
    stray: "Stray | None"  # of a user's actor


def start(setup: Setup, stream: UInt64[Array, ""], truth: Int[Array, ""]) -> Run:
    world, percept = setup.truths.reset(truth, key_for(stream, Purpose.ENVIRONMENT, 0))
    with forgiving(setup.forgiving):
        memory = setup.actor.start(percept, key_for(stream, Purpose.START, 0))
    counts = tuple(tally.start(world) for tally in setup.tallies)
    stray = None if is_ours(setup.actor) else Stray(jnp.bool_(False), jnp.zeros(()), jnp.int32(-1))
    return Run(stream, truth, world, setup.actor.given_truth(memory, truth), counts, stray)


def resample(setup: Setup, run: Run, t: Index) -> Run:
    memory = setup.actor.resample(run.memory, t, key_for(run.stream, Purpose.RESAMPLE, t))
    pairs, shown = zip(setup.tallies, run.counts, strict=True), setup.shown(memory)
    counts = tuple(tally.resampled(count, t, shown) for tally, count in pairs)
    return run._replace(memory=memory, counts=counts)


def resample_if_due(setup: Setup, run: Run, t: Index) -> tuple[Run, Flag]:
    due = setup.actor.due(run.memory, t)
    if isinstance(due, bool):
        return (resample(setup, run, t) if due else run), due
    return lax.cond(due, lambda run: resample(setup, run, t), lambda same: same, run), due


def step(setup: Setup, run: Run, t: Index, resampled: Flag) -> tuple[Run, Step]:
    (stream, truth, world, memory, counts, stray), actor = run, setup.actor
    memory, action = actor.act(memory, t, key_for(stream, Purpose.ACT, t))
    if stray is not None:
        action, stray = _checked(action, setup.truths, world, stray)
    after, percept = setup.truths.step(truth, world, t, action, setup.noise(stream, t))
    memory, reward = actor.observe(memory, t, action, percept), setup.truths.paid(after, percept)
    seen = Step(t, truth, world, action, percept, reward, after, setup.shown(memory), resampled)
    counts = tuple(x.update(count, seen) for x, count in zip(setup.tallies, counts, strict=True))
    return Run(stream, truth, after, memory, counts, stray), seen


def read(setup: Setup, run: Run, t: Index) -> dict[str, Any]:
    found: dict[str, Any] = {}
    shown = setup.shown(run.memory)
    for tally, count in zip(setup.tallies, run.counts, strict=True):
        reading: object = tally.read(count, t, run.truth, shown)
        if not isinstance(reading, dict) or found.keys() & reading.keys():
            raise InputError(f"{type(tally).__name__}.read must give a dict of its own columns")
        found |= reading
    return found


class Kernel:
    """Advances blocks of runs. This one is the reference: it serves everything, and tunes nothing.

    Every subclass takes the same steps, and is tested for that.
    """

    name: ClassVar[str] = "reference"
    platforms: ClassVar[tuple[str, ...] | None] = None  # where it is chosen; None for anywhere
    substitutes: ClassVar[Substitutes] = {}
    keeps_memory: ClassVar[bool] = True  # whether runs carry the memory of the agent's own actor

    def serves(self, setup: Setup) -> bool:
        return True

    def pays(self, setup: Setup) -> bool:
        """Whether, where it serves, it is faster than the kernels after it."""
        return True

    def most_runs(self, setup: Setup) -> float:
        """On one device, up to which it pays."""
        return math.inf

    def fitted(self, setup: Setup) -> Self:
        """With any constants that it is compiled for."""
        return self

    def adapt(self, setup: Setup) -> Setup:
        """The setup that it runs. This is on the host, before timelines become windows."""
        return setup

    def hot(self, run_bytes: int) -> int:
        """How many of a run's bytes are worth keeping in a cache."""
        return run_bytes

    def options(self, devices: int, slight: bool) -> Options:
        """For the CPU's compiler. `slight` says that a device takes a few small runs at a time."""
        return {}

    def start(self, setup: Setup, origins: tuple[Array, Array]) -> Run:
        return jax.vmap(partial(start, setup))(*origins)

    def read(self, setup: Setup, block: Run, t: Index) -> dict[str, Any]:
        return jax.vmap(lambda run: read(setup, run, t))(block)

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        """Take steps `t` to `stop` − 1: an outer loop over epochs, and `walk` within.

        The step stays one number for all runs if `due` depends on nothing else. Otherwise each run
        keeps its own, and waits at its epoch's end for the others to reach theirs.
        """

        def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            run, resampled = resample_if_due(setup, carry[1], carry[0])
            return self.walk(setup, run, carry[0], stop, resampled)

        def one(run: Run) -> Run:
            with jax.named_scope("epochs"):
                return lax.while_loop(lambda carry: carry[0] < stop, epoch, (t, run))[1]

        return jax.vmap(one)(block)

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        """One run's steps from `first`, until `stop` or the epoch's end, and where they ended."""

        def goes_on(carry: tuple[Index, Run]) -> Flag:
            t, run = carry
            due = setup.actor.due(run.memory, jnp.minimum(t, stop - 1))  # a window may end there
            return (t == first) | (t < stop) & jnp.logical_not(due)

        def take(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            t, run = carry
            return t + 1, step(setup, run, t, resampled & (t == first))[0]

        with jax.named_scope("steps"):
            return lax.while_loop(goes_on, take, (first, run))

    def repeat(self, first: Index, end: Index, take: Callable[[Index, Run], Run], run: Run) -> Run:
        """For a subclass that knows where its steps end."""
        return lax.fori_loop(first, end, take, run)


def _checked(action: Any, truths: Model, world: World, stray: Stray) -> tuple[Index, Stray]:
    """Look-ups are unchecked, so an impossible action is noted, and 0 is taken in its place."""
    if np.shape(action) != ():
        raise InputError(f"its action has shape {list(np.shape(action))}; it must be one number")
    given = jnp.asarray(action).astype(float)
    valid = (given >= 0) & (given < truths.actions) & (given == jnp.floor(given))
    taken = jnp.where(valid, given, 0).astype(jnp.int32)
    now = Stray(~valid, given, jnp.int32(-1))
    if (permitted := truths.permitted(world)) is not None:
        state = jnp.where(valid, world, -1).astype(jnp.int32)
        now = Stray(~(valid & pick(permitted, taken)), given, state)
    return taken, jax.tree.map(partial(jnp.where, stray.found), stray, now)

"""The interaction of an agent and a truth, written plainly for one run, and the plain loop."""

import dataclasses
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, UInt64

from gril_jax._core._checks import is_ours
from gril_jax._core._errors import InputError
from gril_jax._core._records import Array, Flag, Index, Record, is_built_in, pick, static
from gril_jax._fast._random import Key, Purpose, key_for, noise_for
from gril_jax._tallies import Count, Memory, Step, Tally
from gril_jax.agents._posterior import outliving_refutation
from gril_jax.agents._protocol import Actor
from gril_jax.envs._aligning import Reader
from gril_jax.envs._model import Model, World


class Setup(Record):
    """All that the runs of one agent share."""

    truths: Model
    actor: Actor
    tallies: tuple[Tally, ...]
    reader: Reader | None = None  # unless the agent gets the truth's percepts as they are
    refutable: bool = static(default=False)  # whether a truth may refute all of the agent's members
    well_specified: bool = static(default=False)  # whether it is a member that the agent weighs

    def noise(self, stream: UInt64[Array, ""], t: Index) -> Key:
        """The truth's key of step `t`. A user's model gets one that `jax.random` takes."""
        if is_ours(self.truths):
            return noise_for(stream, t)
        return key_for(stream, Purpose.ENVIRONMENT, t)


class Fault(NamedTuple):
    """The first thing in a run that a user's code got wrong. The host turns it into an error."""

    kind: Int[Array, "*runs"]
    value: Float[Array, "*runs"]  # the action or the reward
    state: Int[Array, "*runs"]

    def unless(self, sound: Flag, kind: Index, value: Any, state: Index = 0) -> "Fault":
        now = Fault(
            *(jnp.asarray(x, y.dtype) for x, y in zip((kind, value, state), self, strict=True))
        )
        return jax.tree.map(partial(jnp.where, sound | (self.kind > 0)), self, now)


NO_ACTION, FORBIDDEN_ACTION, STRANGE_PERCEPT = 1, 2, 3  # the kinds of `Fault`


class Run(NamedTuple):
    """All that one run carries. In a block of runs, each array has one more axis in front."""

    stream: UInt64[Array, "*runs"]
    truth: Int[Array, "*runs"]
    world: World
    memory: Memory
    tallied: tuple[Count, ...]  # one for each tally
    fault: "Fault | None"  # None where no code of a user's could make one
    context: Any = None  # what the reader keeps


def start(setup: Setup, stream: UInt64[Array, ""], truth: Int[Array, ""]) -> Run:
    world, percept = setup.truths.reset(truth, key_for(stream, Purpose.ENVIRONMENT, 0))
    context, percept = setup.reader.first(percept) if setup.reader else (None, percept)
    memory = setup.actor.start(percept, key_for(stream, Purpose.START, 0))
    memory = outliving_refutation(memory) if setup.refutable else memory
    key = key_for(stream, Purpose.METRIC, 0)
    tallied = tuple(tally.given_key(tally.start(world), key) for tally in setup.tallies)
    checked = not is_built_in(setup.actor) or (setup.reader and setup.reader.checks)
    fault = Fault(jnp.int32(0), jnp.zeros(()), jnp.int32(0)) if checked else None
    memory = setup.actor.given_truth(memory, truth)
    return Run(stream, truth, world, memory, tallied, fault, context)


def resample(setup: Setup, run: Run, t: Index) -> Run:
    memory = setup.actor.resample(run.memory, t, key_for(run.stream, Purpose.RESAMPLE, t))
    pairs, shown = zip(setup.tallies, run.tallied, strict=True), setup.actor.shown(memory)
    tallied = tuple(tally.resampled(count, t, shown) for tally, count in pairs)
    return run._replace(memory=memory, tallied=tallied)


def resample_if_due(setup: Setup, run: Run, t: Index) -> tuple[Run, Flag]:
    due = setup.actor.due(run.memory, t)
    if isinstance(due, bool):
        return (resample(setup, run, t) if due else run), due
    return lax.cond(due, lambda run: resample(setup, run, t), lambda same: same, run), due


def step(setup: Setup, run: Run, t: Index, resampled: Flag) -> tuple[Run, Step]:
    (stream, truth, world, memory, tallied, fault, context), actor = run, setup.actor
    memory, action = actor.act(memory, t, key_for(stream, Purpose.ACT, t))
    if fault is not None:
        action, fault = checked_action(action, setup.truths, world, fault)
    after, percept = setup.truths.step(truth, world, t, action, setup.noise(stream, t))
    received = percept
    if setup.reader:
        context, received, known = setup.reader.read(context, action, percept)
        fault = fault and fault.unless(known, STRANGE_PERCEPT, percept.reward)
    memory, reward = actor.observe(memory, t, action, received), setup.truths.paid(after, percept)
    seen = Step(t, truth, world, action, percept, reward, after, actor.shown(memory), resampled)
    seen = seen._replace(truths=setup.truths, acted_on=actor.shown(run.memory))
    tallied = tuple(x.update(count, seen) for x, count in zip(setup.tallies, tallied, strict=True))
    return Run(stream, truth, after, memory, tallied, fault, context), seen


def read(setup: Setup, run: Run, t: Index) -> dict[str, Any]:
    found: dict[str, Any] = {}
    shown = setup.actor.shown(run.memory)
    for tally, count in zip(setup.tallies, run.tallied, strict=True):
        reading: object = tally.read(count, t, run.truth, shown)
        if not isinstance(reading, dict) or found.keys() & reading.keys():
            raise InputError(f"{type(tally).__name__}.read must give a dict of its own columns")
        found |= reading
    return found


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Advances blocks of runs. This one is the reference: it serves everything, and tunes nothing.

    Every subclass takes the same steps, and is tested for that.
    """

    name: ClassVar[str] = "reference"
    run_axis: ClassVar[int] = 0  # where it wants the runs. Between calls they are stored that way
    steps_for_one: ClassVar[int] = 1  # about how many steps it takes while others take one

    @property
    def busy_share(self) -> float:
        """About how much of what a run carries is touched at most steps. It sizes blocks."""
        return 1.0

    def start(self, setup: Setup, origins: tuple[Array, Array]) -> Run:
        return jax.vmap(partial(start, setup))(*origins)

    def read(self, setup: Setup, block: Run, t: Index) -> dict[str, Any]:
        return jax.vmap(lambda run: read(setup, run, t))(block)

    def skim(self, setup: Setup, block: Run, t: Index) -> dict[str, Any]:
        """`read` without the posterior's standard metrics, which can cost more than the steps."""
        read = [i for i, tally in enumerate(setup.tallies) if not tally.may_be_skimmed]
        tallies, tallied = (tuple(x[i] for i in read) for x in (setup.tallies, block.tallied))
        return self.read(setup.replace(tallies=tallies), block._replace(tallied=tallied), t)

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        """Take steps `t` to `stop` − 1: an outer loop over epochs, and `walk` within.

        The step stays one number for all runs if `due` depends on nothing else. Otherwise each run
        keeps its own, and waits at its epoch's end for the others to reach theirs.
        """

        def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            run, resampled = resample_if_due(setup, carry[1], carry[0])
            return self.walk(setup, run, carry[0], stop, resampled)

        def one(run: Run) -> Run:
            return lax.while_loop(lambda carry: carry[0] < stop, epoch, (t, run))[1]

        return jax.vmap(one)(block)

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        """One run's steps from `first`, until `stop` or the epoch's end, and where they ended."""

        def take(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            t, run = carry
            return t + 1, step(setup, run, t, resampled & (t == first))[0]

        return lax.while_loop(partial(goes_on, setup, first, stop), take, (first, run))


def goes_on(setup: Setup, first: Index, stop: Index, carry: tuple[Index, Run]) -> Flag:
    """Whether the walk that began at step `first` takes the step that the run is now before."""
    t, run = carry
    due = setup.actor.due(run.memory, jnp.minimum(t, stop - 1))  # a window may end at `stop`
    return (t < stop) & ((t == first) | jnp.logical_not(due))


def checked_action(action: Any, truths: Model, world: World, fault: Fault) -> tuple[Index, Fault]:
    """A user's action, or 0 and a `Fault` if it is impossible. Look-ups check no index."""
    if np.shape(action) != ():
        raise InputError(f"its action has shape {list(np.shape(action))}; it must be one number")
    given = jnp.asarray(action).astype(float)
    valid = (given >= 0) & (given < truths.actions) & (given == jnp.floor(given))
    taken = jnp.where(valid, given, 0).astype(jnp.int32)
    fault = fault.unless(valid, NO_ACTION, given)
    if (permitted := truths.permitted(world)) is not None:
        fault = fault.unless(pick(permitted, taken), FORBIDDEN_ACTION, given, world)
    return taken, fault


def explained(fault: Fault, setup: Setup, t: int) -> str:
    """The error for one run's fault, which was found by step `t`."""
    if fault.kind == STRANGE_PERCEPT and setup.reader:
        return f"by step {t:,} it got the reward {fault.value:.15g}; {setup.reader.rule}"
    rule = f"an action must be a whole number from 0 to {setup.truths.actions - 1:,}"
    rule = rule if fault.kind == NO_ACTION else f"it is not allowed in state {fault.state:,}"
    rule += ". BestArm gives -1 if the belief's draw has a NaN" * bool(fault.value == -1)
    return f"it took the action {fault.value:.15g} by step {t:,}; {rule}"

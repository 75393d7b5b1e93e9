"""The two kernels, written for one run. They give the same trajectories."""

from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, UInt64

from gril_jax._arrays import Index, Record, Tensor
from gril_jax._engine._walks import Walk
from gril_jax._errors import InputError
from gril_jax._metrics._tally import Count, Step, TableTally, Tally
from gril_jax._random import Purpose, key_for, noise_for
from gril_jax.agents._protocol import Actor, Memory, TableActor
from gril_jax.envs._form import Form, World
from gril_jax.envs._mdp_form import Mdps


class Setup(Record):
    """All that the runs of one agent share."""

    truths: Form
    actor: Actor
    tallies: tuple[Tally, ...]

    @property
    def by_epochs(self) -> bool:
        """Whether the epoch kernel serves."""
        counted = all(isinstance(tally, TableTally) for tally in self.tallies)
        return counted and isinstance(self.actor, TableActor)


class Run(NamedTuple):
    """All that one run carries."""

    stream: UInt64[Tensor, ""]
    truth: Index
    world: World
    memory: Memory
    counts: tuple[Count, ...]  # one for each tally
    stray: Float[Tensor, ""] | None = None  # of a user's actor: its first impossible action, or 0


def start(setup: Setup, origin: tuple[UInt64[Tensor, ""], Index]) -> Run:
    stream, truth = origin
    world, percept = setup.truths.reset(truth, key_for(stream, Purpose.ENVIRONMENT, 0))
    memory = setup.actor._told(setup.actor.start(percept, key_for(stream, Purpose.START, 0)), truth)
    counts = tuple(tally.start(world) for tally in setup.tallies)
    trusted = type(setup.actor).__module__.startswith("gril_jax.")
    return Run(stream, truth, world, memory, counts, None if trusted else jnp.zeros(()))


def read(setup: Setup, run: Run, t: Index) -> dict[str, Tensor]:
    pairs = zip(setup.tallies, run.counts, strict=True)
    readings = [tally.read(carried, t, run.truth, run.memory) for tally, carried in pairs]
    return {name: value for reading in readings for name, value in reading.items()}


def advance(setup: Setup, run: Run, t: Index, stop: Index) -> Run:
    """Take steps `t` to `stop` − 1: an outer loop over epochs, and an inner one over steps.

    Under `vmap` the step stays one number for all runs if `due` depends on nothing else.
    Otherwise each run keeps its own, and waits at its epoch's end for the others to reach theirs.
    """
    actor = setup.actor

    def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
        t, run = carry

        def resample(run: Run) -> Run:
            memory = actor.resample(run.memory, t, key_for(run.stream, Purpose.RESAMPLE, t))
            pairs = zip(setup.tallies, run.counts, strict=True)
            counts = tuple(tally.resampled(carried, t, memory) for tally, carried in pairs)
            return run._replace(memory=memory, counts=counts)

        due = actor.due(run.memory, t)
        run = lax.cond(due, resample, lambda same: same, run)
        if setup.by_epochs:
            return _walk_table(setup, run, t, stop)
        return _walk_steps(setup, run, t, stop, due)

    return lax.while_loop(lambda carry: carry[0] < stop, epoch, (t, run))[1]


def _walk_steps(
    setup: Setup, run: Run, first: Index, stop: Index, resampled: Tensor
) -> tuple[Index, Run]:
    """The step kernel, for every agent and form. It ends at `stop` or with the epoch."""
    stream, truth, actor = run.stream, run.truth, setup.actor

    def goes_on(carry: tuple[Index, World, Memory, Count, Tensor]) -> Tensor:
        t, _, memory, *_ = carry
        due = actor.due(memory, jnp.minimum(t, stop - 1))  # a window may end at `stop`
        return (t == first) | (t < stop) & jnp.logical_not(due)

    def step(
        carry: tuple[Index, World, Memory, Count, Tensor],
    ) -> tuple[Index, World, Memory, Count, Tensor]:
        t, world, memory, counts, stray = carry
        memory, action = actor.act(memory, t, key_for(stream, Purpose.ACT, t))
        if stray is not None:
            action, stray = _checked(action, setup.truths.actions, stray)
        after, percept = setup.truths.step(truth, world, t, action, noise_for(stream, t))
        memory = actor.observe(memory, t, action, percept)
        reward, began = setup.truths.paid(after, percept), resampled & (t == first)
        taken = Step(t, truth, world, action, percept, reward, after, memory, began)
        pairs = zip(setup.tallies, counts, strict=True)
        counts = tuple(tally.update(carried, taken) for tally, carried in pairs)
        return t + 1, after, memory, counts, stray

    t, world, memory, counts, stray = lax.while_loop(goes_on, step, (first, *run[2:]))
    return t, Run(stream, truth, world, memory, counts, stray)


def _checked(action: Index, actions: int, stray: Tensor) -> tuple[Index, Tensor]:
    """Look-ups are unchecked, so an impossible action is noted, and 0 is taken in its place."""
    if np.shape(action) != ():
        raise InputError(f"its action has shape {list(np.shape(action))}; it must be one number")
    action = jnp.asarray(action)
    valid = (action >= 0) & (action.astype(float) < actions) & (action == jnp.floor(action))
    return jnp.where(valid, action, jnp.zeros_like(action)), jnp.where(
        valid | (stray != 0), stray, action
    )


def _walk_table(setup: Setup, run: Run, first: Index, stop: Index) -> tuple[Index, Run]:
    """The epoch kernel: a step only counts its outcome, and all else waits for the end."""
    actor, truths = cast(TableActor, setup.actor), cast(Mdps, setup.truths)
    end = jnp.minimum(actor.epoch_end(first), stop)
    state, seen = Walk(truths, run.truth, run.stream, actor, run.memory)(run.world, first, end)
    pairs = zip(setup.tallies, run.counts, strict=True)
    counts = tuple(cast(TableTally, tally).absorb(carried, seen) for tally, carried in pairs)
    return end, Run(run.stream, run.truth, state, actor.absorb(run.memory, seen, state), counts)

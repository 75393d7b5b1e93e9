"""The interaction of an agent and a truth, written plainly for one run."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Int, UInt64

from gril_jax._base._arrays import Array, Flag, Index
from gril_jax._base._errors import InputError
from gril_jax._base._records import is_built_in
from gril_jax._engine._faults import Fault
from gril_jax._engine._guards import through_reader, with_checked_action
from gril_jax._engine._run import Run, Setup
from gril_jax._fast._random import Purpose, key_for
from gril_jax._tallies import Step
from gril_jax.agents._protocol._posterior import with_miss_counts
from gril_jax.envs._forms._model import Percept


def step(setup: Setup, run: Run, t: Index) -> tuple[Run, Index, Percept]:
    """Step `t`: the agent acts, the truth responds, and the agent observes."""
    run, action = act(setup, run, t)
    run, percept = respond(setup, run, t, action)
    run = observe(setup, run, t, action, percept)
    return run, action, percept


@with_checked_action
def act(setup: Setup, run: Run, t: Index) -> tuple[Run, Any]:
    memory, action = setup.actor.act(run.memory, t, key_for(run.stream, Purpose.ACT, t))
    return run._replace(memory=memory), action


def respond(setup: Setup, run: Run, t: Index, action: Index) -> tuple[Run, Percept]:
    world, percept = setup.truths.step(run.truth, run.world, t, action, setup.noise(run.stream, t))
    return run._replace(world=world), percept


@through_reader
def observe(setup: Setup, run: Run, t: Index, action: Index, percept: Percept) -> Run:
    return run._replace(memory=setup.actor.observe(run.memory, t, action, percept))


def tallied_step(setup: Setup, before: Run, t: Index, resampled: Flag) -> tuple[Run, Step]:
    """`step`, which each tally then counts. Also gives what they were shown."""
    run, action, percept = step(setup, before, t)
    shown = Step(
        t=t,
        truth=run.truth,
        world=before.world,
        action=action,
        percept=percept,
        reward=setup.truths.paid(run.world, percept),
        after=run.world,
        memory=setup.actor.shown(run.memory),
        resampled=resampled,
        truths=setup.truths,
        acted_on=setup.actor.shown(before.memory),
    )
    pairs = zip(setup.tallies, run.tallied, strict=True)
    return run._replace(tallied=tuple(tally.update(count, shown) for tally, count in pairs)), shown


def resample(setup: Setup, run: Run, t: Index) -> Run:
    """The agent's draw before step `t`, of which each tally is told."""
    memory = setup.actor.resample(run.memory, t, key_for(run.stream, Purpose.RESAMPLE, t))
    shown = setup.actor.shown(memory)
    pairs = zip(setup.tallies, run.tallied, strict=True)
    tallied = tuple(tally.resampled(count, t, shown) for tally, count in pairs)
    return run._replace(memory=memory, tallied=tallied)


def resample_if_due(setup: Setup, run: Run, t: Index) -> tuple[Run, Flag]:
    due = setup.actor.due(run.memory, t)
    if isinstance(due, bool):
        return (resample(setup, run, t) if due else run), due
    return lax.cond(due, lambda run: resample(setup, run, t), lambda same: same, run), due


def start(setup: Setup, stream: UInt64[Array, ""], truth: Int[Array, ""]) -> Run:
    """A run before its first step."""
    world, percept = setup.truths.reset(truth, key_for(stream, Purpose.ENVIRONMENT, 0))
    context, percept = setup.reader.first(percept) if setup.reader else (None, percept)
    memory = setup.actor.start(percept, key_for(stream, Purpose.START, 0))
    memory = with_miss_counts(memory) if setup.refutable else memory
    key = key_for(stream, Purpose.METRIC, 0)
    tallied = tuple(tally.given_key(tally.start(world), key) for tally in setup.tallies)
    may_fail = not is_built_in(setup.actor) or (setup.reader and setup.reader.checks)
    fault = Fault(jnp.int32(0), jnp.zeros(()), jnp.int32(0)) if may_fail else None
    memory = setup.actor.given_truth(memory, truth)
    return Run(stream, truth, world, memory, tallied, fault, context)


def read(setup: Setup, run: Run, t: Index) -> dict[str, Any]:
    """The metrics' values after step `t`."""
    columns: dict[str, Any] = {}
    shown = setup.actor.shown(run.memory)
    for tally, count in zip(setup.tallies, run.tallied, strict=True):
        reading: object = tally.read(count, t, run.truth, shown)
        if not isinstance(reading, dict) or columns.keys() & reading.keys():
            raise InputError(f"{type(tally).__name__}.read must give a dict of its own columns")
        columns |= reading
    return columns

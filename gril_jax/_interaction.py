"""An agent and its class as two pure functions, for a loop of the user's own."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gril_jax._core import _checks
from gril_jax._core._checks import check_shape
from gril_jax._core._compiling import afresh
from gril_jax._core._errors import InputError, shown
from gril_jax._core._records import Index, is_built_in
from gril_jax._core._streams import Key, halves
from gril_jax._core._timelines import wholes
from gril_jax._engine import _reference
from gril_jax._engine._reference import Run, Setup
from gril_jax._study._experiment import Experiment
from gril_jax._tallies import Step
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Agent, Memory, prepared
from gril_jax.discounts._discount import Discount
from gril_jax.envs._class import EnvironmentClass
from gril_jax.envs._model import World


class State(NamedTuple):
    """One run before step `t`."""

    t: Index
    run: Run

    @property
    def memory(self) -> Memory:
        return self.run.memory

    @property
    def world(self) -> World:
        return self.run.world


def interaction(
    environments: EnvironmentClass, agent: Agent, *, steps: float, discount: Discount | None = None
) -> tuple[Callable[[Key, Index], State], Callable[[State], tuple[State, Step]]]:
    """Plan on the host, and return `init(key, truth)` and `step(state)`.

    They are the reference kernel's own, and need `jax.enable_x64`. `init` gives a state, which has
    `t`, the agent's `memory` and the truth's `world`. `step` gives the next one, and what a metric
    sees of the step. Its `reward` is NaN after `steps` steps, for a truth that is no member, and
    from an impossible action on.
    """
    _require_x64()
    if not isinstance(agent, Agent):
        raise InputError(f"agent is {shown(agent)}; it must be one agent")
    experiment = Experiment.of(environments, agent, steps=steps, discount=discount)
    made, last = experiment.environments, experiment.steps
    if made.is_random:
        raise InputError(
            "interaction takes a finite class, and this one draws a member for each run"
        )
    actor, _ = prepared(agent, Problem(made, discount, last))
    setup = jax.device_put(wholes(Setup(made.model, actor, ()), last))

    def init(key: Key, truth: Index) -> State:
        _require_x64()
        if not isinstance(truth, jax.core.Tracer):
            _checks.integer("truth", truth, 0, len(made) - 1)
        check_shape("truth", member := jnp.asarray(truth, jnp.int32), ())
        high, low = halves(key).astype(jnp.uint64)
        return State(jnp.int32(1), _reference.start(setup, high << 32 | low, member))

    def step(state: State) -> tuple[State, Step]:
        _require_x64()
        t = jnp.minimum(state.t, last)
        run, resampled = _reference.resample_if_due(setup, state.run, t)
        run, seen = _reference.step(setup, run, t, jnp.asarray(resampled))
        sound = (state.t <= last) & (run.truth >= 0) & (run.truth < len(made))
        sound &= run.fault is None or run.fault.kind == 0
        reward = jnp.where(sound, seen.reward, jnp.nan)
        return State(state.t + 1, run), seen._replace(t=state.t, reward=reward, memory=run.memory)

    return (init, step) if is_built_in(setup) else (afresh(init), afresh(step))


def _require_x64() -> None:
    if not jax.enable_x64.value:
        raise InputError("interaction works in 64 bits; use it within `with jax.enable_x64(True):`")

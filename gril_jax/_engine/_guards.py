"""What stands between an agent and a truth, where either may be a user's or of another class.

Built-in agents on their own class need neither, and both then pass everything on.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from gril_jax._base._arrays import Index
from gril_jax._engine._faults import STRANGE_PERCEPT, checked_action
from gril_jax._engine._run import Run, Setup
from gril_jax.envs._forms._model import Percept

Act: TypeAlias = Callable[[Setup, Run, Index], tuple[Run, Any]]
Observe: TypeAlias = Callable[[Setup, Run, Index, Index, Percept], Run]


def with_checked_action(act: Act) -> Act:
    """An impossible action becomes the run's `fault`, and action 0 is taken in its place."""

    @functools.wraps(act)
    def checked(setup: Setup, run: Run, t: Index) -> tuple[Run, Any]:
        run, action = act(setup, run, t)
        if run.fault is None:
            return run, action
        action, fault = checked_action(action, setup.truths, run.world, run.fault)
        return run._replace(fault=fault), action

    return checked


def through_reader(observe: Observe) -> Observe:
    """The agent gets each percept in its own class's terms. One that has none is a `fault`."""

    @functools.wraps(observe)
    def reading(setup: Setup, run: Run, t: Index, action: Index, percept: Percept) -> Run:
        if setup.reader is None:
            return observe(setup, run, t, action, percept)
        context, received, is_known = setup.reader.read(run.context, action, percept)
        fault = run.fault and run.fault.unless(is_known, STRANGE_PERCEPT, percept.reward)
        return observe(setup, run._replace(context=context, fault=fault), t, action, received)

    return reading

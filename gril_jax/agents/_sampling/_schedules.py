"""When a sampler draws: in epochs that depend on the step alone, or when the history says."""

from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gril_jax._base._arrays import NEVER, Array, Flag, Index, Real, pick
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import is_plain
from gril_jax._base._records import static
from gril_jax._base._timelines import Series
from gril_jax._fast._vectors import count
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._sampler import Schedule
from gril_jax.discounts._epochs import Epoch, Epochs
from gril_jax.envs._forms._model import Percept


class InEpochs(Schedule):
    """Algorithm 1's epochs, or those of a fixed length."""

    epochs: Series[Epoch]  # `Epochs`; `windows` swaps in its table for a kernel
    steps_per_draw: Real  # on average

    @classmethod
    def of(cls, problem: Problem, epsilon: Any = None, *, length: int | None = None) -> Schedule:
        """The schedule of `problem.epochs(epsilon, length=length)`."""
        epochs = problem.epochs(epsilon, length=length)
        draws = epochs.count(problem.steps)
        problem.note(epochs=draws, first_epochs=epochs.starts(min(draws, 8)))
        return EveryStep() if length == 1 else cls(epochs, np.float64(problem.steps / draws))

    def due(self, clock: None, t: Index) -> Flag:
        return self.epochs.at(t).start == t

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(cast(Epochs, self.epochs).lengths.tolist())

    @property
    def mean_epoch(self) -> float:
        return float(self.steps_per_draw)

    def epoch_end(self, t: Index) -> Index:
        return self.epochs.at(t).end


class EveryStep(Schedule):
    """A fresh draw before each step."""

    no_draw_outlives_a_step = True
    lengths = (1,)
    mean_epoch = 1.0

    def due(self, clock: None, t: Index) -> Flag:
        return True

    def epoch_end(self, t: Index) -> Index:
        return t + 1


def epochs_of(schedule: Schedule) -> Epochs | None:
    """On the host: its epochs, if they depend on the step alone."""
    if is_plain(schedule, EveryStep):
        return Epochs.fixed(1)
    return cast(Epochs, schedule.epochs) if is_plain(schedule, InEpochs) else None


class Never(Schedule):
    """For an agent whose policy needs no draw."""

    no_draw_outlives_a_step = True
    lengths = (NEVER,)

    def due(self, clock: None, t: Index) -> Flag:
        return False

    def epoch_end(self, t: Index) -> Index:
        return NEVER


def seen_state(percept: Percept, states: int) -> Index:
    """The state that the agent sees in `percept`. On a bandit it is 0, whatever that shows."""
    return jnp.int32(0 if states == 1 or percept.state is None else percept.state)


class _OnStates(Schedule):
    states: int = static()
    actions: int = static()

    @classmethod
    def of(cls, problem: Problem, *settings: Any) -> Self:
        """Refuses a class whose states the agent does not see."""
        if lack := _needs.seen_state(problem):
            raise InputError(f"on a schedule, {lack}")
        return cls(*problem.allowed.shape, *settings)


class Return(_OnStates):
    """Draws before each step that begins in the run's first state."""

    follows_place = True
    mean_epoch = 1.0  # it may be

    def start(self, percept: Percept) -> tuple[Index, Flag]:
        return seen_state(percept, self.states), jnp.bool_(True)

    def due(self, clock: tuple[Index, Flag], t: Index) -> Flag:
        return clock[1]

    def tick(self, clock: Any, action: Index, percept: Percept) -> tuple[Index, Flag]:
        return clock[0], seen_state(percept, self.states) == clock[0]


class VisitClock(NamedTuple):
    """A clock that counts each pair of a state and an action."""

    due: Flag
    state: Index
    taken: Int[Array, " SA"]
    limit: Int[Array, " SA"]  # the count at which a pair makes a draw due


class _OnVisits(_OnStates):
    def _first(self, percept: Percept, limit: Index) -> VisitClock:
        none = jnp.zeros(self.states * self.actions, jnp.int32)
        return VisitClock(jnp.bool_(True), seen_state(percept, self.states), none, none + limit)

    def due(self, clock: VisitClock, t: Index) -> Flag:
        return clock.due

    def drawn(self, clock: VisitClock) -> VisitClock:
        return clock._replace(due=jnp.bool_(False))

    def tick(self, clock: VisitClock, action: Index, percept: Percept) -> VisitClock:
        pair = clock.state * self.actions + action
        taken = count(clock.taken, pair, 1)
        due = clock.due | (pick(taken, pair) == pick(clock.limit, pair))
        return VisitClock(due, seen_state(percept, self.states), taken, clock.limit)


class Doubling(_OnVisits):
    """Draws once some state and action was taken as often in this epoch as in all before it."""

    def start(self, percept: Percept) -> VisitClock:
        return self._first(percept, 0)

    def drawn(self, clock: VisitClock) -> VisitClock:
        return super().drawn(clock)._replace(limit=jnp.maximum(2 * clock.taken, 1))


class Known(_OnVisits):
    """Draws when some state and action is taken for the `known`-th time."""

    known: Index

    def start(self, percept: Percept) -> VisitClock:
        return self._first(percept, self.known)


BY_NAME: dict[str, type[_OnStates]] = {"doubling": Doubling, "return": Return}


def check_timing(**settings: Any) -> None:
    """Of the `settings` that say when to draw, at most one may be given."""
    given = [name for name, x in settings.items() if x is not None]
    if len(given) > 1:
        raise InputError(f"{given[0]} and {given[1]} both say when to draw; give one of them")


def schedule_for(problem: Problem, name: str | None, epsilon: Any, length: int | None) -> Schedule:
    """The schedule that an agent's settings ask for."""
    if name is None:
        return InEpochs.of(problem, epsilon, length=length)
    problem.note(schedule=name)
    return BY_NAME[name].of(problem)

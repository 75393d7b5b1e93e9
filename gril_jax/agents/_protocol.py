"""What the engine asks of an agent."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

from jaxtyping import Bool, Float, Int

from gril_jax._arrays import Index, Record, Tensor
from gril_jax._errors import InputError
from gril_jax._random import Key
from gril_jax._settings import Settings
from gril_jax.agents._problem import Problem
from gril_jax.envs._form import Percept
from gril_jax.planning._units import most_lost

Memory: TypeAlias = Any  # a pytree of arrays, whose shapes and types stay the same


class Actor(Record, ABC):
    """An agent made ready for one problem: arrays in its fields, and pure methods for one run.

    Step t calls `resample` if it is `due`, then `act`, then `observe`.
    """

    @abstractmethod
    def start(self, percept: Percept, key: Key) -> Memory:
        """The memory before the first step."""

    def due(self, memory: Memory, t: Index) -> Bool[Tensor, ""] | bool:
        """Whether to resample before step `t`."""
        return False

    def resample(self, memory: Memory, t: Index, key: Key) -> Memory:
        """The costly work of an epoch's start, which stays out of the loop over steps."""
        return memory

    @abstractmethod
    def act(self, memory: Memory, t: Index, key: Key) -> tuple[Memory, Index]:
        """The action of step `t`."""

    def observe(self, memory: Memory, t: Index, action: Index, percept: Percept) -> Memory:
        return memory

    def log_posterior(self, memory: Memory) -> Float[Tensor, " M"] | None:
        """The log-weights of the members, up to a constant, if the agent has them."""
        return None

    def drawn(self, memory: Memory) -> Index | None:
        """The member whose policy the agent follows, if there is one. Traces show it."""
        return None

    def rebranch(self, memory: Memory, t: Index, key: Key) -> Memory:
        """The memory before step `t` with its private draws made afresh, given the history.

        Measures that branch futures need it. An actor that keeps no such draws returns `memory`.
        """
        raise InputError("it cannot redraw its private draws, so no future can branch off its runs")

    @property
    def scratch(self) -> int:
        """About how many numbers a step of one run works on, beyond its memory. It sizes blocks."""
        return 0

    def _told(self, memory: Memory, truth: Index) -> Memory:
        """Only `informed` listens."""
        return memory

    def _tracking(self) -> "Actor":
        """An actor with the same runs, whose `rebranch` gives this one's memory.

        It keeps what that takes, which other runs need not pay for.
        """
        return self

    def _counting(self) -> "Actor":
        """A `TableActor` with the same runs, if one serves this problem and is faster.

        Like `_tracking`, it stands in for one exact type, never for a subclass with overrides.
        """
        return self


class TableActor(Actor):
    """An actor for the epoch kernel: on MDPs it keeps to a policy, and learns from counts."""

    @abstractmethod
    def epoch_end(self, t: Index) -> Index:
        """The first step after `t` at which it is due, which is the same in every run."""

    @abstractmethod
    def lookup(self, memory: Memory, state: Index, t: Index) -> Index:
        """The action that `act` would give, had `observe` followed the run to `state`."""

    @abstractmethod
    def holds(self, t: Index) -> Index | None:
        """For how many steps from `t` on `lookup` stays the same, or None if that is never long."""

    @abstractmethod
    def absorb(self, memory: Memory, counts: Int[Tensor, " S*A*B"], state: Index) -> Memory:
        """The memory that `observe` would give after these outcomes, which end in `state`."""


class Agent(Settings, ABC):
    """An agent's settings. They stay on the host, and never enter a kernel."""

    forms: ClassVar[tuple[str, ...]] = ("mdps", "machines", "pomdps")  # those that it serves

    @property
    def _maximises(self) -> bool:
        """Whether each action is the best for the rewards, in some member or in the mixture."""
        return False

    def _most_lost(self, problem: Problem, t: int) -> float:
        """A bound on its value gap at step `t`. A user's subclass may do anything."""
        maximises = self._maximises and type(self).__module__.startswith("gril_jax.")
        return most_lost(problem.form, problem.discount, t, maximises=maximises)

    @abstractmethod
    def prepare(self, problem: Problem) -> Actor:
        """The actor for `problem`. Raises `InputError` if the agent cannot serve it."""

"""The actor: what the engine asks of an agent at each step."""

from abc import ABC, abstractmethod
from typing import Any

from jaxtyping import Float

from gril_jax._base._arrays import NEVER, Array, Flag, Index
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import offers, overrides
from gril_jax._base._records import Record
from gril_jax._fast._random import Key
from gril_jax._tallies import Memory
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Conditions, Counting, Pace, Pausing
from gril_jax.envs._forms._model import Percept


class Actor(Record, ABC):
    """An agent made ready for one problem: arrays in its fields, and pure methods for one run.

    Step t calls `resample` if it is `due`, then `act`, then `observe`.
    A subclass needs only `start` and `act`.
    """

    @abstractmethod
    def start(self, percept: Percept, key: Key) -> Memory:
        """The memory before the first step."""

    def due(self, memory: Memory, t: Index) -> Flag:
        """Whether to resample before step `t`."""
        return False

    def resample(self, memory: Memory, t: Index, key: Key) -> Memory:
        """The memory at the start of an epoch. Costly work belongs here, outside the step loop."""
        return memory

    @abstractmethod
    def act(self, memory: Memory, t: Index, key: Key) -> tuple[Memory, Index]:
        """The memory, and the action of step `t`."""

    def observe(self, memory: Memory, t: Index, action: Index, percept: Percept) -> Memory:
        """The memory after the percept of step `t`."""
        return memory

    # For late feedback, on any class but a bandit.

    def place_in(self, memory: Memory) -> Any:
        """The part of the memory that says where the run is. The rest is what it has learnt."""
        return None

    def with_place(self, memory: Memory, place: Any) -> Memory:
        """The memory with the part that `place_in` gives replaced by `place`."""
        return memory

    def checked(self, problem: Problem) -> "Actor":
        """Itself, after refusing any parts that do not fit each other or the `problem`."""
        return self

    # For metrics and measures.

    def shown(self, memory: Memory) -> Memory:
        """The memory in the form that metrics receive as `step.memory`."""
        return memory

    def log_posterior(self, memory: Memory) -> Float[Array, " M"] | None:
        """The log-weights of the members, up to a constant, if the agent has them."""
        return None

    def drawn(self, memory: Memory) -> Index | None:
        """The member whose policy the agent follows, if there is one. Traces show it."""
        return None

    def action_law(self, memory: Memory, t: Index, drew: Flag) -> Float[Array, " A"] | None:
        """Each action's probability at step `t`, if it is known. Traces show it.

        `memory` is the one that `act` gets. If the agent `drew` just now, average over that draw.
        """
        return None

    def arm_estimates(self, memory: Memory, t: Index, key: Key) -> Float[Array, " A"] | None:
        """On a bandit, a value for each arm after step `t`. The highest is the one it recommends.

        NaN ranks last. Without these, it recommends by its `log_posterior` if it has one, and
        otherwise by the mean of the rewards that it has heard.
        """
        return None

    def given_truth(self, memory: Memory, truth: Index) -> Memory:
        """The first memory, for an agent that `knows_truth`."""
        return memory

    def rebranch(self, memory: Memory, t: Index, key: Key) -> Memory:
        """The memory before step `t` with its private draws made afresh, given the history.

        Measures that branch futures need it. An actor that keeps no such draws returns `memory`.
        """
        raise InputError("it cannot redraw its private draws, so no future can branch off its runs")

    def for_branching(self) -> "Actor":
        """An actor that takes the same steps, and also keeps what `rebranch` needs.

        Only measures that branch ask for it, so ordinary runs do not carry that extra memory. Its
        `rebranch` returns a memory of this actor's.
        """
        return self

    # For speed alone. A subclass that overrides any method loses its parent's shortcuts.

    def specialised(self, conditions: Conditions) -> "Actor":
        """An actor that takes the same steps with less work, given these `conditions`."""
        return self

    def pace(self) -> Pace:
        """How often it resamples, and what a step costs."""
        return Pace(None if overrides(self, Actor, "due") else (NEVER,))

    def epoch_end(self, t: Index) -> Index:
        """The first step after `t` at which it is due."""
        return NEVER

    def counting(self) -> Counting | None:
        """How it takes a whole epoch on an MDP at once, if it can."""
        return None

    def pausing(self) -> Pausing | None:
        """How it catches up, if its steps put work off."""
        return None


def counting_of(actor: Actor) -> Counting | None:
    """`actor.counting`, unless a subclass has overridden a method that this stands in for."""
    return actor.counting() if offers(actor, "counting") else None


def pace_of(actor: Actor) -> Pace:
    """`actor.pace`, unless a subclass has overridden a method that this describes."""
    return actor.pace() if offers(actor, "pace") else Actor.pace(actor)


def specialised(actor: Actor, conditions: Conditions) -> Actor:
    """`actor.specialised`, unless a subclass has overridden a method that this stands in for."""
    return actor.specialised(conditions) if offers(actor, "specialised") else actor

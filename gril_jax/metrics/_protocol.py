"""What a study asks of a metric, and a kernel of its tally."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from jaxtyping import Int

from gril_jax._numerics._records import Array, Flag, Index, Real, Record
from gril_jax._support._columns import Column
from gril_jax._support._settings import Settings
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent, Memory
from gril_jax.envs._contracts._model import Percept, World, state_in

Count: TypeAlias = Any  # what a tally carries for one run: a pytree of arrays


class Step(NamedTuple):
    """One step of one run."""

    t: Index  # counted from 1
    truth: Index
    world: World  # before the action
    action: Index
    percept: Percept
    reward: Real  # even if the percept hides it
    after: World
    memory: Memory  # the agent's, after the percept
    resampled: Flag  # whether the agent did so before this step

    @property
    def state(self) -> Any:
        """The truth's, before the action, hidden or not."""
        return state_in(self.world)

    @property
    def observation(self) -> Any:
        return self.percept.observation


class Stretch(NamedTuple):
    """Some steps on an MDP, as a kernel that only counts outcomes knows them."""

    counts: Int[Array, "S A B"]
    last: Step  # without its memory
    first: Callable[[Array], Index]  # the first step whose outcome is marked in [S, A, B], or NEVER


class Tally(Record, ABC):
    """A metric made ready for one agent: arrays in its fields, and pure methods for one run."""

    # Whether it can tell identical actions apart, or look at a member that has no weight left. Any
    # tally of a user's is taken to.
    watches: ClassVar[bool] = False

    def start(self, world: World) -> Count:
        return None

    def resampled(self, count: Count, t: Index, memory: Memory) -> Count:
        """Told when the agent has resampled, before step `t`."""
        return count

    def update(self, count: Count, step: Step) -> Count:
        return count

    @abstractmethod
    def read(self, count: Count, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        """Its columns after step `t`, by name."""


class Absorbing(Tally):
    """A tally that can take a stretch at once, and so leaves a study its fastest kernel."""

    def absorb(self, count: Count, stretch: Stretch) -> Count:
        """What `update` would give after each of its steps."""
        return count


class Metric(Settings, ABC):
    """A metric's settings. A subclass needs a `name` and `prepare`."""

    name: str

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        """What it adds to a result. It is asked before any long work, so it may refuse here."""
        return [Column(self.name)]

    @abstractmethod
    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        """The tally for one agent's runs, or None to leave NaN in its rows."""


class BuiltIn(Metric):
    """A metric that is asked for by name."""

    COLUMNS: ClassVar[tuple[Column, ...]]  # all that it can give
    standard: ClassVar[bool] = False  # whether every study has it
    looks_ahead: ClassVar[bool] = False  # whether runs go on to `problem.last`, and then `finish`

    def __init__(self) -> None:
        self.name = self.COLUMNS[0].name

    def __eq__(self, other: object) -> bool:
        """A worker's copy is the same metric."""
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        return self.COLUMNS

    def notices(self, problem: Problem) -> list[str]:
        """What a reader of the result should know."""
        return []

    def remark(self, problem: Problem, actor: Actor) -> str | None:
        """The same, about one agent."""
        return None

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        """Complete `found`, by (run, checkpoint), from what was read at the very `end`."""

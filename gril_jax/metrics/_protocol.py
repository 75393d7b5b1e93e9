"""What a study asks of a metric."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from gril_jax._support._columns import Column
from gril_jax._support._settings import Settings
from gril_jax._tallies import Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent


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

    COLUMNS: ClassVar[tuple[Column, ...]]  # every column that it may give
    standard: ClassVar[bool] = False  # whether every study has it
    # If so, runs go on to `problem.last`, and `finish` is called.
    looks_ahead: ClassVar[bool] = False

    def __init__(self) -> None:
        self.name = self.COLUMNS[0].name

    def __eq__(self, other: object) -> bool:
        """By name, so that a copy that a worker unpickles equals the original."""
        return isinstance(other, BuiltIn) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        """By default all of them. A standard metric that suits none of the agents has none."""
        unused = self.standard and not any(self.prepare(problem, actor) for actor in actors)
        return () if unused else self.COLUMNS

    def notices(self, problem: Problem) -> list[str]:
        """What a reader of the result should know."""
        return []

    def remark(self, problem: Problem, actor: Actor) -> str | None:
        """A notice about one agent's numbers."""
        return None

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        """Correct `found`, by (run, checkpoint), in place. `end` was read after `problem.last`."""

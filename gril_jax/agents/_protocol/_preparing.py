"""Have an agent prepare, and find out what it has used of the problem."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gril_jax._base._errors import InputError
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._problem import Problem
from gril_jax.discounts import Discount
from gril_jax.planning._plan import Plan


@dataclass
class Preparation:
    """What one agent used and noted while it prepared."""

    notes: dict[str, Any] = field(default_factory=dict)
    discounts: bool = False
    prior: NDArray[np.float64] | None = None  # that its posterior starts from, if it has one
    relies_on_range: bool = False  # whether a reward outside `reward_range` is an error


class _OneAgentsProblem(Problem):
    """The `shared` problem, which writes down in `preparation` what one agent asks of it.

    An actor's arrays do not show whether they came from a prior or a discount. The study must know:
    a prior can be refuted, and a discount has a regret of its own.
    """

    def __init__(self, shared: Problem) -> None:
        vars(self).update(vars(shared))
        self._shared = shared
        self.preparation = Preparation()
        if "cut" in self.environments.facts:
            self.note(cut_bound="none")

    def prior_or(self, own: Sequence[float] | None) -> NDArray[np.float64]:
        self.preparation.prior = self._shared.prior_or(own)
        return self.preparation.prior

    @property
    def discount(self) -> Discount:
        self.preparation.discounts = True
        return self._shared.discount

    @property
    def plan(self) -> Plan:
        self.preparation.discounts = True
        return self._shared.plan

    @property
    def truth_plan(self) -> Plan:
        self.preparation.discounts = True
        return self._shared.truth_plan

    def rely_on_range(self) -> None:
        self.preparation.relies_on_range = True

    def note(self, **facts: Any) -> None:
        self.preparation.notes.update(facts)


def prepared(agent: Agent, problem: Problem) -> tuple[Actor, Preparation]:
    """The agent's actor, and what it used and noted. A refusal names agents that would serve."""
    if lack := lacking(agent, problem):
        serving = sorted({x.kind for x in _built_in(Agent) if not lacking(x(), problem)})
        raise InputError(f"{lack}. These agents serve this class: {', '.join(serving)}")
    own = _OneAgentsProblem(problem)
    actor = agent.prepare(own)
    return actor.checked(own) if isinstance(actor, Actor) else actor, own.preparation


def lacking(agent: Agent, problem: Problem) -> str | None:
    """What keeps the agent from serving the class."""
    return next(filter(None, (need(problem) for need in agent.needs)), None)


def _built_in(base: Any) -> Iterator[type[Agent]]:
    for kind in base.__subclasses__():
        if kind.__module__.startswith("gril_jax."):
            yield from [kind] * ("kind" in vars(kind)) + list(_built_in(kind))

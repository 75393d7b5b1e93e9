"""The agent that knows the truth."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Int

from gril_jax._arrays import NEVER, Index, Tensor
from gril_jax._random import Key
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent, TableActor
from gril_jax.envs._form import Filter, Form, Percept
from gril_jax.envs._mdp_form import Mdps
from gril_jax.planning._plan import Plan


@dataclass(frozen=True)
class Informed(Agent):
    """Follow the truth's own optimal policy. It discounts, so its regret need not be 0."""

    kind = "informed"
    _maximises = True

    def prepare(self, problem: Problem) -> "InformedActor":
        return InformedActor(problem.form, problem._plan)


class Knowledge(NamedTuple):
    truth: Index
    filter: Filter


class InformedActor(Actor):
    form: Form
    plan: Plan

    def start(self, percept: Percept, key: Key) -> Knowledge:
        return Knowledge(jnp.int32(0), self.form.start(percept))

    def act(self, memory: Knowledge, t: Index, key: Key) -> tuple[Knowledge, Index]:
        return memory, self.plan.action(memory.truth, memory.filter, t)

    def observe(self, memory: Knowledge, t: Index, action: Index, percept: Percept) -> Knowledge:
        return memory._replace(filter=self.form.update(memory.filter, t, action, percept)[0])

    def rebranch(self, memory: Knowledge, t: Index, key: Key) -> Knowledge:
        return memory

    def _told(self, memory: Knowledge, truth: Index) -> Knowledge:
        return memory._replace(truth=truth)

    def _counting(self) -> Actor:
        serves = isinstance(self.form, Mdps) and not self.form.episode_length
        return _Counting(self.form, self.plan) if serves and type(self) is InformedActor else self


class _Counting(InformedActor, TableActor):
    def epoch_end(self, t: Index) -> Index:
        return NEVER

    def lookup(self, memory: Knowledge, state: Index, t: Index) -> Index:
        return self.plan.action(memory.truth, state, t)

    def holds(self, t: Index) -> Index | None:
        return self.plan._holds(t)

    def absorb(self, memory: Knowledge, counts: Int[Tensor, " S*A*B"], state: Index) -> Knowledge:
        return memory._replace(filter=state)

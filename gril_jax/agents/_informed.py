"""The agent that knows the truth."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from gril_jax._numerics._records import Index
from gril_jax._numerics._streams import Key
from gril_jax.agents._learner import follow
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Choosing
from gril_jax.envs._contracts._model import Filter, Model, Percept
from gril_jax.planning._plan import Plan


@dataclass(frozen=True, kw_only=True)
class Informed(Choosing):
    """Follow the truth's own optimal policy. It discounts, so its regret need not be 0."""

    kind = "informed"
    knows_truth = maximises_reward = True

    def prepare(self, problem: Problem) -> "InformedActor":
        actor = _DrawingTies if self.draws_ties else InformedActor
        return actor(problem.model, problem.truth_plan)


class Knowledge(NamedTuple):
    truth: Index
    filter: Filter


class InformedActor(Actor):
    model: Model
    plan: Plan

    def start(self, percept: Percept, key: Key) -> Knowledge:
        return Knowledge(jnp.int32(0), self.model.start(percept))

    def act(self, memory: Knowledge, t: Index, key: Key) -> tuple[Knowledge, Index]:
        return memory, self.plan.action(memory.truth, memory.filter, t)

    def observe(self, memory: Knowledge, t: Index, action: Index, percept: Percept) -> Knowledge:
        return memory._replace(filter=self.model.update(memory.filter, t, action, percept)[0])

    def rebranch(self, memory: Knowledge, t: Index, key: Key) -> Knowledge:
        return memory

    def given_truth(self, memory: Knowledge, truth: Index) -> Knowledge:
        return memory._replace(truth=truth)


class _DrawingTies(InformedActor):
    def act(self, memory: Knowledge, t: Index, key: Key) -> tuple[Knowledge, Index]:
        return memory, follow(self.plan, memory.truth, memory.filter, t, key)

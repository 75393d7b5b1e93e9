"""The minimum description length agent."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gril_jax import _checks
from gril_jax._arrays import Index, Tensor, static
from gril_jax._random import Key, below, cumulative, draw_outcome, split, uniform
from gril_jax.agents._learner import Learner, Mind
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent
from gril_jax.planning._plan import Plan
from gril_jax.planning._units import MEMBER_SLACK, first_best


@dataclass(frozen=True, kw_only=True)
class Mdl(Agent):
    """At each step, act optimally for the member of largest posterior.

    Args:
        bursts: whether step i starts, with probability 1 / i, a burst of ⌈log₂ i⌉ + 1 uniformly
            random steps, itself included. None starts during another.
    """

    bursts: bool = True
    kind = "mdl"

    @property
    def _maximises(self) -> bool:
        return not self.bursts

    def __post_init__(self) -> None:
        self._store(bursts=_checks.flag("bursts", self.bursts))

    def prepare(self, problem: Problem) -> "MdlActor":
        return MdlActor(problem.form, problem.prior, problem.plan, self.bursts)


class Choice(NamedTuple):
    member: Index  # −1 in a burst
    burst: Index  # the random steps still to come


class MdlActor(Learner):
    plan: Plan
    bursts: bool = static()

    def _own(self) -> Choice:
        return Choice(jnp.int32(0), jnp.int32(0))

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        member, action = self.choose(memory, t)
        starts = self.bursts & (memory.own.burst == 0) & (uniform(split(key, 0)) * t < 1)
        burst = jnp.where(starts, _burst_length(t), memory.own.burst)
        own = Choice(jnp.where(burst > 0, -1, member), jnp.maximum(burst - 1, 0))
        return memory._replace(own=own), jnp.where(burst > 0, below(key, self.form.actions), action)

    def drawn(self, memory: Mind) -> Index:
        return memory.own.member

    def choose(self, memory: Mind, t: Index) -> tuple[Index, Index]:
        """The member of largest posterior, and its action."""
        member = first_best(memory.posterior.log_weights, MEMBER_SLACK)
        return member, self.plan.action(member, memory.posterior.filter, t)

    def rebranch(self, memory: Mind, t: Index, key: Key) -> Mind:
        return Actor.rebranch(self, memory, t, key) if self.bursts else memory

    def _tracking(self) -> Learner:
        tracked = self.bursts and type(self) is MdlActor
        return _Tracking(self.form, self.prior, self) if tracked else self


class _Tracking(Learner):
    """Keeps the law of the burst's steps to come, given the history, beside their number."""

    actor: MdlActor

    def _own(self) -> tuple[Choice, Float[Tensor, " 33"]]:
        return self.actor._own(), jnp.eye(1, 33)[0]

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        choice, law = memory.own
        (_, choice), action = self.actor.act(memory._replace(own=choice), t, key)
        calm = law[0] * (1 - 1 / t) * (action == self.actor.choose(memory, t)[1])
        bursting = jnp.append(law[1:], 0).at[_burst_length(t) - 1].add(law[0] / t)
        law = (bursting / self.form.actions).at[0].add(calm)
        return memory._replace(own=(choice, law / jnp.sum(law))), action

    def rebranch(self, memory: Mind, t: Index, key: Key) -> Mind:
        choice, law = memory.own
        return memory._replace(own=choice._replace(burst=draw_outcome(key, cumulative(law))))


def _burst_length(t: Index) -> Index:
    return 33 - lax.clz(jnp.int32(t - 1))

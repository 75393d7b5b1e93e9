"""The minimum description length agent."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Float

from gril_jax._numerics._draws import cumulative, draw_outcome
from gril_jax._numerics._records import Array, Index, static
from gril_jax._numerics._streams import Key, split, uniform
from gril_jax._support import _checks
from gril_jax.agents._learner import Bayesian, Learner, follow
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, random_action, tie_key
from gril_jax.envs._contracts._model import Percept
from gril_jax.planning._plan import Plan
from gril_jax.planning._units import MEMBER_SLACK, first_best


@dataclass(frozen=True, kw_only=True)
class Mdl(Bayesian):
    """At each step, act optimally for the member of largest posterior.

    Args:
        bursts: whether step i starts, with probability 1 / i, a burst of ⌈log₂ i⌉ + 1 uniformly
            random steps, itself included. None starts during another.
    """

    bursts: bool = True
    kind = "mdl"

    @property
    def maximises_reward(self) -> bool:
        return not self.bursts

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store(bursts=_checks.flag("bursts", self.bursts))

    def prepare(self, problem: Problem) -> "MdlActor":
        return MdlActor(
            problem.model, self.prior_in(problem), problem.plan, self.bursts, self.draws_ties
        )


class Choice(NamedTuple):
    posterior: Posterior
    member: Index  # −1 in a burst
    burst: Index  # the random steps still to come


class MdlActor(Learner):
    plan: Plan
    bursts: bool = static()
    draws_ties: bool = static()

    def start(self, percept: Percept, key: Key) -> Choice:
        return Choice(self._first(percept), jnp.int32(0), jnp.int32(0))

    def act(self, memory: Choice, t: Index, key: Key) -> tuple[Choice, Index]:
        member, action = self.choose(memory, t, key)
        starts = self.bursts & (memory.burst == 0) & (uniform(split(key, 0)) * t < 1)
        burst = jnp.where(starts, _burst_length(t), memory.burst)
        chosen = Choice(
            memory.posterior, jnp.where(burst > 0, -1, member), jnp.maximum(burst - 1, 0)
        )
        at_random = random_action(self.model, memory.posterior.filter, key)
        return chosen, jnp.where(burst > 0, at_random, action)

    def drawn(self, memory: Choice) -> Index:
        return memory.member

    def choose(self, memory: Choice, t: Index, key: Key) -> tuple[Index, Index]:
        """The member of largest posterior, and its action."""
        first, second = (tie_key(key, self.draws_ties, number) for number in range(2))
        member = first_best(memory.posterior.log_weights, MEMBER_SLACK, first)
        return member, follow(self.plan, member, memory.posterior.filter, t, second)

    def rebranch(self, memory: Choice, t: Index, key: Key) -> Choice:
        return Actor.rebranch(self, memory, t, key) if self.bursts else memory

    def for_branching(self) -> Learner:
        tracked = self.bursts and not self.draws_ties and type(self) is MdlActor
        return _Tracking(self.model, self.prior, self) if tracked else self


class _Tracked(NamedTuple):
    posterior: Posterior
    member: Index
    burst: Index
    law: Float[Array, " 33"]  # of `burst`, given the history


class _Tracking(Learner):
    actor: MdlActor

    def start(self, percept: Percept, key: Key) -> _Tracked:
        return _Tracked(*self.actor.start(percept, key), jnp.eye(1, 33)[0])

    def act(self, memory: _Tracked, t: Index, key: Key) -> tuple[_Tracked, Index]:
        (choice, action), law = self.actor.act(Choice(*memory[:3]), t, key), memory.law
        calm = law[0] * (1 - 1 / t) * (action == self.actor.choose(choice, t, key)[1])
        bursting = jnp.append(law[1:], 0).at[_burst_length(t) - 1].add(law[0] / t)
        permitted = self.model.permitted(memory.posterior.filter)
        law = (
            (bursting / (self.model.actions if permitted is None else jnp.sum(permitted)))
            .at[0]
            .add(calm)
        )
        return _Tracked(*choice, law / jnp.sum(law)), action

    def rebranch(self, memory: _Tracked, t: Index, key: Key) -> Choice:
        return Choice(*memory[:2], draw_outcome(key, cumulative(memory.law)))


def _burst_length(t: Index) -> Index:
    return 33 - lax.clz(jnp.int32(t - 1))

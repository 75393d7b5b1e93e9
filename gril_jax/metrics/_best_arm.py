"""On a bandit: how good the arm is that the agent would recommend now, from what it has heard."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, UInt64

from gril_jax._base._arrays import Array, Index
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record
from gril_jax._fast._random import Key, Purpose, key_for, split, word_of
from gril_jax._fast._ties import best_action
from gril_jax._tallies import Absorbing, CountedSteps, Memory, Step, Tally, arm_gap, require_arms
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._posterior import posteriors_in
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._rivals._index import PosteriorMeans
from gril_jax.agents._sampling._conjugate import ArmTotals, Averages
from gril_jax.agents._sampling._members import member_arm_means
from gril_jax.agents._sampling._thompson import InformedActor
from gril_jax.agents._wrappers._feedback import with_feedback
from gril_jax.envs._forms._model import Form, Model, Percept, World, is_bandit
from gril_jax.envs._forms._tabular import Mdps
from gril_jax.metrics._protocol import BuiltIn, shapes_at_a_step
from gril_jax.planning._plan import MEMBER_SLACK

_LAST = -1e300  # the rank of an arm that has no estimate. Only a forbidden arm ranks lower


class Recommendation(BuiltIn):
    COLUMNS = (
        Column("simple_regret", "simple regret of the recommended arm"),
        Column("wrong_arm", "chance of recommending a wrong arm", is_share=True),
    )

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        require_arms(problem.model)
        for actor in actors:
            _ranking_for(problem, actor)  # which refuses estimates of the wrong shape
        return self.COLUMNS

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if isinstance(actor, InformedActor):
            return _NeverWrong()
        ranking = _ranking_for(problem, actor)
        in_bulk = not (isinstance(ranking, _HeardMeans) and problem.feedback.is_late)
        return (_JudgedInBulk if in_bulk else _Judged)(problem.model, problem.mask, ranking)


def _ranking_for(problem: Problem, actor: Actor) -> "_Ranking":
    def offered(actor: Actor, step: Step, key: Key) -> tuple[Any, Any]:
        return actor.arm_estimates(step.memory, step.t, key), actor.log_posterior(step.memory)

    estimates, log_posterior = shapes_at_a_step(offered, problem.model, actor)
    if estimates is not None:
        if getattr(estimates, "shape", None) != (problem.model.actions,):
            raise InputError(
                f"arm_estimates must give one array, with a number for each of the "
                f"{problem.model.actions:,} arms"
            )
        return _OwnEstimates(actor)
    members = problem.agents_class.model
    if log_posterior is not None and (isinstance(members, Form) or is_bandit(members)):
        return _PosteriorMeans(actor, members)
    listener = PosteriorMeans(Averages.flat(problem), None, False)
    return _HeardMeans(with_feedback(listener, problem, problem.model, None))


class _Ranking(Record, ABC):
    """Gives each arm a value, and the highest is recommended. It may keep a memory of its own."""

    def start(self, percept: Percept) -> Any:
        return None

    def update(self, own: Any, step: Step) -> Any:
        return own

    def absorb(self, own: Any, counts: Array, rewards: Array) -> Any:
        """The same for many steps, from the `counts` and `rewards` of each arm's outcomes."""
        return own

    @abstractmethod
    def values(self, own: Any, memory: Memory, t: Index, key: Key) -> Float[Array, " A"]: ...


class _OwnEstimates(_Ranking):
    actor: Actor

    def values(self, own: None, memory: Memory, t: Index, key: Key) -> Float[Array, " A"]:
        return jnp.asarray(self.actor.arm_estimates(memory, t, key), float)


class _PosteriorMeans(_Ranking):
    """For an agent that weighs the `members`."""

    actor: Actor
    members: Model

    def values(self, own: None, memory: Memory, t: Index, key: Key) -> Float[Array, " A"]:
        weights = jax.nn.softmax(cast(Array, self.actor.log_posterior(memory)))
        kept = posteriors_in(memory)
        filter = kept[0].filter if kept else self.members.start(Percept(0, 0, 0.0, 0))
        each = member_arm_means(self.members, filter, t)
        means = weights @ each
        # Arms that tie must do so however the weights were rounded.
        slack = MEMBER_SLACK * (weights @ jnp.ptp(each, axis=1))
        return jnp.where(means >= jnp.max(means) - slack, jnp.max(means), means)


class _HeardMeans(_Ranking):
    """For any other agent: a `listener` hears each reward when the agent would, and averages."""

    listener: Actor

    def start(self, percept: Percept) -> Memory:
        return self.listener.start(percept, None)

    def update(self, own: Memory, step: Step) -> Memory:
        return self.listener.observe(own, step.t, step.action, step.percept)

    def absorb(self, own: Memory, counts: Array, rewards: Array) -> Memory:
        (pulls, total), origin = own.posterior, cast(Any, self.listener).belief.origin
        total += jnp.sum(counts * (rewards - origin), axis=1)
        return own._replace(posterior=ArmTotals(pulls + jnp.sum(counts, axis=1), total))

    def values(self, own: Memory, memory: Memory, t: Index, key: Key) -> Float[Array, " A"]:
        return cast(Array, self.listener.arm_estimates(self.listener.shown(own), t, key))


class _Seen(NamedTuple):
    own: Any  # the ranking's
    world: World  # whose means judge the recommendation
    stream: UInt64[Array, ""]  # from which ties are drawn


class _Judged(Tally):
    """Judges by the means of the last step, or by the next arms if their features are new."""

    model: Model
    allowed: Bool[Array, "1 A"] | None
    ranking: _Ranking

    needs_full_state = True

    def start(self, world: World) -> _Seen:
        first = self.model.reset(np.int32(0), jax.random.key(0))[1]
        return _Seen(self.ranking.start(first), world, jnp.uint64(0))

    def given_key(self, seen: _Seen, key: Key) -> _Seen:
        return seen._replace(stream=word_of(key))

    def update(self, seen: _Seen, step: Step) -> _Seen:
        world = step.world if step.percept.state is None else step.after
        return _Seen(self.ranking.update(seen.own, step), world, seen.stream)

    def read(self, seen: _Seen, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        key = key_for(seen.stream, Purpose.METRIC, t)
        values = self.ranking.values(seen.own, memory, t, split(key, 0))
        values = jnp.where(values > _LAST, values, _LAST)
        if self.allowed is not None:
            values = jnp.where(self.allowed[0], values, -jnp.inf)
        gap = arm_gap(self.model, truth, seen.world, t, best_action(values, key))
        return {"simple_regret": gap, "wrong_arm": gap > 0}


class _JudgedInBulk(_Judged, Absorbing):
    def absorb(self, seen: _Seen, steps: CountedSteps) -> _Seen:
        rewards = cast(Mdps, self.model).reward[0, 0, 0]
        return seen._replace(own=self.ranking.absorb(seen.own, steps.counts[0], rewards))


class _NeverWrong(Absorbing):
    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"simple_regret": 0.0, "wrong_arm": False}

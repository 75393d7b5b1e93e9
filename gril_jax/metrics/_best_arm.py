"""On a bandit: how good the arm is that would be recommended now."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
from jaxtyping import Float, UInt64

from gril_jax._core._columns import Column
from gril_jax._core._random import Key, noise_for, word_of
from gril_jax._core._records import Array, Index
from gril_jax._core._vectors import count_arm
from gril_jax._tallies import Absorbing, CountedSteps, Memory, Step, Tally, arm_gap, require_arms
from gril_jax.agents._index import best_action
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor
from gril_jax.envs._model import Model, World
from gril_jax.envs._tabular import Mdps
from gril_jax.metrics._protocol import BuiltIn


class Recommendation(BuiltIn):
    COLUMNS = (
        Column("simple_regret", "simple regret of the recommended arm"),
        Column("wrong_arm", "chance of recommending a wrong arm", is_share=True),
    )

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        require_arms(problem.model)
        return self.COLUMNS

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _BestSoFar(problem.model)


class _Rewards(NamedTuple):
    pulls: Float[Array, " A"]
    totals: Float[Array, " A"]
    world: World  # before the last step
    ties: UInt64[Array, ""]  # the stream from which those are drawn


class _BestSoFar(Absorbing):
    """It recommends the pulled arm with the highest mean reward so far, ties at random."""

    model: Model

    watches = True

    def start(self, world: World) -> _Rewards:
        none = jnp.zeros(self.model.actions)
        return _Rewards(none, none, world, jnp.uint64(0))

    def given_key(self, seen: _Rewards, key: Key) -> _Rewards:
        return seen._replace(ties=word_of(key))

    def update(self, seen: _Rewards, step: Step) -> _Rewards:
        pulls = count_arm(seen.pulls, step.action, 1.0)
        totals = count_arm(seen.totals, step.action, step.reward)
        return _Rewards(pulls, totals, step.world, seen.ties)

    def absorb(self, seen: _Rewards, steps: CountedSteps) -> _Rewards:
        counts, rewards = steps.counts[0], cast(Mdps, self.model).reward[0, 0, 0]
        totals = seen.totals + jnp.sum(counts * rewards, axis=1)
        return seen._replace(pulls=seen.pulls + jnp.sum(counts, axis=1), totals=totals)

    def read(self, seen: _Rewards, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        averages = jnp.where(seen.pulls > 0, seen.totals / seen.pulls, -jnp.inf)
        arm = best_action(averages, noise_for(seen.ties, t))
        gap = arm_gap(self.model, truth, seen.world, t, arm)
        return {"simple_regret": gap, "wrong_arm": gap > 0}

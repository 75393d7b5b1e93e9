"""How many episodes an agent needs before a tenth of them have been optimal."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from gril_jax._numerics._records import NEVER, Array, Flag, Index, pick
from gril_jax._support._columns import Column
from gril_jax._support._errors import InputError
from gril_jax._tallies import Step, Tally, truth_slots
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.envs._contracts._model import World
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.planning._tabular._comparator import EpisodicOptimum
from gril_jax.planning._units import RewardUnits


class LearningTime(BuiltIn):
    COLUMNS = (
        Column("learning_time", "episodes to learn", finished="learned"),
        Column("learned", "share of runs that have learned", is_share=True, compared=False),
    )

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        if not 0 < getattr(problem.model, "episode_length", 0) < problem.steps:
            raise InputError("it needs a class with episodes, and more steps than one of those")
        return self.COLUMNS

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        episode = cast(EpisodicOptimum, problem.optimum).episode
        size = RewardUnits.of(problem.form).size
        rounding = 1e-12 * (size + np.abs(episode.value[:, 1:, :, None]))
        slot = truth_slots(problem.truths, problem.model.members)
        return _Episodes(slot, np.asarray(episode.gap) <= rounding)


class _Progress(NamedTuple):
    flawless: Flag  # whether every action of this episode has been optimal
    optimal: Index  # how many finished episodes were flawless
    learned_in: Index  # the first episode by which a tenth were flawless, or `NEVER`


class _Episodes(Tally):
    slot: Int[Array, " M"]  # each member's index among the truths
    best: Bool[Array, "T L S A"]  # whether an action is optimal, with 1 to L steps left

    def start(self, world: World) -> _Progress:
        return _Progress(jnp.bool_(True), jnp.int32(0), jnp.int32(NEVER))

    def update(self, count: _Progress, step: Step) -> _Progress:
        before, taken = jnp.divmod(step.t - 1, self.best.shape[1])
        later, slot = self.best.shape[1] - 1 - taken, pick(self.slot, step.truth)
        flawless = count.flawless & pick(self.best, slot, later, step.world, step.action)
        optimal = count.optimal + (flawless & (later == 0))
        now = jnp.where(optimal > before // 10, before + 1, NEVER)
        return _Progress(flawless | (later == 0), optimal, jnp.minimum(count.learned_in, now))

    def read(self, count: _Progress, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        episodes = jnp.minimum(count.learned_in, t // self.best.shape[1])
        return {"learning_time": episodes, "learned": count.learned_in < NEVER}

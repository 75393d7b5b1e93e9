"""What an agent did: its draws, pulls, visits and optimal actions, and when it had learnt."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Int

from gril_jax._core._columns import Column
from gril_jax._core._errors import InputError
from gril_jax._core._records import NEVER, Array, Flag, Index, pick, static
from gril_jax._core._vectors import count
from gril_jax._tallies import Absorbing, CountedSteps, Step, Tally, truth_slots
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.discounts._discount import Cycle
from gril_jax.envs._model import Form, Model, World, is_bandit, state_in
from gril_jax.envs._tabular import Tabular
from gril_jax.metrics._protocol import BuiltIn, summed
from gril_jax.planning._plan import Plan, RewardUnits
from gril_jax.planning._tabular._comparator import EpisodicOptimum


class Draws(BuiltIn):
    COLUMNS = (Column("draws"),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Draws()


class _Draws(Absorbing):
    def start(self, world: World) -> Index:
        return jnp.int32(0)

    def resampled(self, draws: Index, t: Index, memory: Memory) -> Index:
        return draws + 1

    def read(self, draws: Index, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"draws": draws}


class Pulls(BuiltIn):
    COLUMNS = (Column("pulls", dim="action", printed=False),)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        return [self.COLUMNS[0]._replace(labels=list(problem.action_names))]

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Pulls(problem.model.actions)


class _Pulls(Absorbing):
    actions: int = static()

    watches = True

    def start(self, world: World) -> Int[Array, " A"]:
        return jnp.zeros(self.actions, jnp.int32)

    def update(self, pulls: Int[Array, " A"], step: Step) -> Int[Array, " A"]:
        return count(pulls, step.action, 1)

    def absorb(self, pulls: Int[Array, " A"], steps: CountedSteps) -> Int[Array, " A"]:
        return pulls + jnp.sum(steps.counts, axis=(0, 2), dtype=jnp.int32)

    def read(self, pulls: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"pulls": pulls}


class StatesVisited(BuiltIn):
    COLUMNS = (Column("states_visited"),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Visits(problem.form)


class _Visits(Absorbing):
    form: Form

    def start(self, world: World) -> Bool[Array, " S"]:
        return self._one_hot(state_in(world))

    def update(self, count: Array, step: Step) -> Bool[Array, " S"]:
        visited = count | self._one_hot(state_in(step.after))
        if step.percept.state is None:
            return visited
        # When an episode ends, the state arrived in is the observation, and `after` is a restart.
        return visited | self._one_hot(step.percept.observation)

    def absorb(self, count: Array, steps: CountedSteps) -> Bool[Array, " S"]:
        arrivals = cast(Tabular, self.form).next_state
        return jnp.asarray(count).at[arrivals.ravel()].max(steps.counts.ravel() > 0)

    def read(self, count: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"states_visited": jnp.sum(count, dtype=jnp.float64)}

    def _one_hot(self, state: Index) -> Bool[Array, " S"]:
        return jnp.arange(self.form.states, dtype=jnp.int32) == state


class OptimalActions(BuiltIn):
    COLUMNS = (Column("optimal_actions", "share of optimal actions", is_share=True),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if is_bandit(problem.model):
            term, by_outcome = Partial(_by_gap, problem.model), False
        elif isinstance(form := problem.model, Tabular) and form.states == 1:
            units = RewardUnits.of(form)
            means = form.mean_of(units(form.reward))
            best = means >= units.least_tied(means.max(axis=-1, keepdims=True), 1.0)
            term, by_outcome = Partial(_by_mean, form, best), True
        else:
            term, planner = Partial(_by_value, problem.truth_plan), problem.planner
            by_outcome = planner is not None and planner.cycle == Cycle(1, 1)
        return summed(self.name, term, problem.model, by_outcome=by_outcome, per_step=True)


def _by_gap(model: Model, step: Step) -> Flag:
    return model.action_gap(step.truth, step.world, step.t, step.action) == 0


def _by_mean(form: Tabular, best: Bool[Array, "M P A"], step: Step) -> Flag:
    return pick(best, step.truth, form.phase(step.truth, step.t), step.action)


def _by_value(plan: Plan, step: Step) -> Flag:
    return plan.is_best(step.truth, step.world, step.t, step.action)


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


class Recorder(Tally):
    """Keeps the last `length` steps. Step t is in row (t − 1) mod `length`."""

    actor: Actor
    members: int = static()
    length: int = static()

    watches = True

    def start(self, world: World) -> dict[str, Any]:
        whole = ("action", "drawn", "resampled", "learns")
        columns = {name: jnp.full(self.length, -1, jnp.int32) for name in whole}
        reals = ("observation", "state", "reward")
        columns |= {name: jnp.full(self.length, jnp.nan) for name in reals}
        return columns | {"posterior": jnp.full((self.length, self.members), jnp.nan)}

    def update(self, count: dict[str, Any], step: Step) -> dict[str, Any]:
        log_weights = self.actor.log_posterior(step.memory)
        row = {
            "action": step.action,
            "observation": _number(step.observation),
            "reward": step.reward,
            "state": _number(step.state),
            "drawn": self.actor.drawn(step.memory),
            "resampled": step.resampled,
            "learns": log_weights is not None,
            "posterior": None if log_weights is None else jax.nn.softmax(log_weights),
        }
        place = (step.t - 1) % self.length
        return count | {
            name: count[name].at[place].set(jnp.asarray(value, count[name].dtype))
            for name, value in row.items()
            if value is not None
        }

    def read(self, count: dict[str, Any], t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return count


def _number(value: Any) -> Any:
    """A user's model may have any pytree for a state or an observation."""
    return value if jnp.isscalar(value) else None

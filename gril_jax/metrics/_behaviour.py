"""What an agent did and believed: its draws, pulls, visits, optimal actions and posterior."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import NEVER, Array, Flag, Index, Real, pick
from gril_jax._base._checks import is_ours
from gril_jax._base._columns import Column, minor_column
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import is_plain, overrides
from gril_jax._base._records import static
from gril_jax._fast._vectors import count
from gril_jax._fast._weighted import WeightSums
from gril_jax._tallies import Absorbing, CountedSteps, Memory, Step, Tally, truth_slots
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._posterior import Posterior, posteriors_in
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._context_tree import ContextTrees
from gril_jax.agents._sampling._contexts import Representations, representation_weights
from gril_jax.agents._sampling._particles import ParticleBelief
from gril_jax.agents._sampling._sampler import OverMembers, Sampler
from gril_jax.agents._sampling._thompson import Merger, followed_plan
from gril_jax.discounts._discount import Cycle
from gril_jax.envs._forms._model import Form, Model, Percept, World, is_bandit, state_in
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.metrics._protocol import BuiltIn, summed
from gril_jax.planning._plan import Plan, RewardUnits
from gril_jax.planning._pomdps._planner import PomdpPlanner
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

    needs_full_state = True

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


class _EpisodeScore(NamedTuple):
    flawless: Flag  # whether every action of this episode has been optimal
    optimal: Index  # how many finished episodes were flawless
    learned_in: Index  # the first episode by which a tenth were flawless, or `NEVER`


class _Episodes(Tally):
    slot: Int[Array, " M"]  # each member's index among the truths
    best: Bool[Array, "T L S A"]  # whether an action is optimal, with 1 to L steps left

    def start(self, world: World) -> _EpisodeScore:
        return _EpisodeScore(jnp.bool_(True), jnp.int32(0), jnp.int32(NEVER))

    def update(self, count: _EpisodeScore, step: Step) -> _EpisodeScore:
        before, taken = jnp.divmod(step.t - 1, self.best.shape[1])
        later, slot = self.best.shape[1] - 1 - taken, pick(self.slot, step.truth)
        flawless = count.flawless & pick(self.best, slot, later, step.world, step.action)
        optimal = count.optimal + (flawless & (later == 0))
        now = jnp.where(optimal > before // 10, before + 1, NEVER)
        return _EpisodeScore(flawless | (later == 0), optimal, jnp.minimum(count.learned_in, now))

    def read(self, count: _EpisodeScore, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        episodes = jnp.minimum(count.learned_in, t // self.best.shape[1])
        return {"learning_time": episodes, "learned": count.learned_in < NEVER}


class PosteriorMetrics(BuiltIn):
    COLUMNS = (
        Column("posterior_truth", "posterior of the truth", compared=False, is_share=True),
        minor_column("posterior_entropy", "posterior entropy (nats)"),
    )
    standard = kept_only = True

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        if not any(map(_may_have_posterior, actors)):
            return ()
        return self.COLUMNS if problem.shares_members else self.COLUMNS[1:]

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return PosteriorTally(actor, problem.shares_members)


def _may_have_posterior(actor: Actor) -> bool:
    """Whether `actor` may have a posterior over the members. A user's belief is assumed to."""
    if isinstance(actor, Sampler) and not overrides(actor, Sampler, "log_posterior"):
        belief = actor.belief.inner if isinstance(actor.belief, Merger) else actor.belief
        return isinstance(belief, OverMembers) or not is_ours(belief)
    return overrides(actor, Actor, "log_posterior")


class PosteriorTally(Absorbing):
    actor: Actor
    has_truth: bool = static()  # whether the truth is a member of the agent's class

    may_be_skimmed = True

    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        log_weights = self.actor.log_posterior(memory)
        if log_weights is None:
            return {}
        of_belief = is_plain(self.actor, Sampler)
        member = truth if self.has_truth else 0
        quick = memory.belief.weight_sums(memory.knowledge, member) if of_belief else None
        sums, own = quick or (WeightSums.of(log_weights), pick(log_weights, member))
        found = {"posterior_entropy": sums.entropy}
        if self.has_truth:
            found["posterior_truth"] = sums.probability(own)
        return found


class PosteriorObserver(Tally):
    """Keeps the class's posterior, whether or not the agent does."""

    form: Form
    prior: Float[Array, " M"]

    def start(self, world: World) -> Posterior:
        return Posterior.start(self.form, self.prior, Percept(0, 0, 0.0, state_in(world)))

    def update(self, count: Posterior, step: Step) -> Posterior:
        return count.observe(self.form, step.t, step.action, step.percept)

    def read(self, count: Posterior, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"weights": count.weights}


class Refuted(BuiltIn):
    COLUMNS = (Column("refuted", "share that refuted the class", is_share=True, compared=False),)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        return _Refuted()


class _Refuted(Absorbing):
    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        found = [part.refuted for part in posteriors_in(memory)]
        return {"refuted": jnp.all(jnp.array(found)).astype(float)} if found else {}


class ParticleHealth(BuiltIn):
    COLUMNS = (
        minor_column("effective_particles", "least effective sample size", printed=True),
        minor_column("acceptance_rate", is_share=True, printed=True),
    )
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        has_particles = isinstance(getattr(actor, "belief", None), ParticleBelief)
        return _Health() if has_particles else None


class _Health(Tally):
    """Carries the least effective sample size of any draw."""

    def start(self, world: World) -> Real:
        return jnp.float64(jnp.inf)

    def resampled(self, least: Real, t: Index, memory: Memory) -> Real:
        return jnp.minimum(least, memory.posterior.effective)

    def read(self, least: Real, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"effective_particles": least, "acceptance_rate": memory.posterior.accepted}


class RepresentationPosterior(BuiltIn):
    COLUMNS = (
        Column(
            "representation_posterior",
            "representation's posterior",
            dim="representation",
            printed=False,
            compared=False,
            is_share=True,
        ),
    )
    standard = kept_only = True

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        most = max(map(representations_of, actors))
        return [self.COLUMNS[0]._replace(labels=list(range(most)))] if most else []

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        return _RepresentationWeights() if representations_of(actor) else None


def representations_of(actor: Actor) -> int:
    belief = getattr(actor, "belief", None)
    return len(belief.next_state) if isinstance(belief, Representations) else 0


class _RepresentationWeights(Absorbing):
    may_be_skimmed = True

    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"representation_posterior": representation_weights(memory)}


class StoredContexts(BuiltIn):
    COLUMNS = (
        minor_column("contexts", "contexts stored"),
        minor_column("out_of_room", "share of steps with no room for a context", is_share=True),
    )
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        return _Room() if isinstance(getattr(actor, "belief", None), ContextTrees) else None


class _Room(Absorbing):
    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        stored = memory.knowledge
        return {
            "contexts": stored.used.astype(float),
            "out_of_room": stored.lacking / jnp.float64(t),
        }


class DrawGap(BuiltIn):
    COLUMNS = (minor_column("draw_gap"), minor_column("largest_draw_gap"))
    standard = True

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        if isinstance(plan := followed_plan(actor), PomdpPlanner):
            return _DrawGaps(plan)
        return None


class Gaps(NamedTuple):
    draws: Real
    total: Real
    largest: Real


class _DrawGaps(Tally):
    plan: Plan

    def start(self, world: World) -> Gaps:
        return Gaps(*jnp.zeros(3))

    def resampled(self, count: Gaps, t: Index, memory: Memory) -> Gaps:
        gap = self.plan.value_slack(memory.policy, memory.belief.filter(memory.place), t)
        return Gaps(count.draws + 1, count.total + gap, jnp.maximum(count.largest, gap))

    def read(self, count: Gaps, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"draw_gap": count.total / count.draws, "largest_draw_gap": count.largest}


class Score(Absorbing):
    """Sums one_hot(drawn) − posterior over the draws, for the score-function gradient in tuning."""

    actor: Actor
    members: int = static()

    def start(self, world: World) -> Float[Array, " M"]:
        return jnp.zeros(self.members)

    def resampled(self, count: Array, t: Index, memory: Memory) -> Float[Array, " M"]:
        drawn, log_weights = self.actor.drawn(memory), self.actor.log_posterior(memory)
        assert log_weights is not None
        return count + jax.nn.one_hot(drawn, self.members) - jax.nn.softmax(log_weights)

    def read(self, count: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"score": count}

"""What an agent lost: regret, as it is realised or expected, and the mean value gap.

Expected regret rests on an identity. For any function h of the state, a run's total reward is h(s₁)
plus a term for each epoch: its rewards + h at its end − h at its start. The last ends with h = 0.

Given the history before an epoch, the mean of its term is an entry of a table over (state, policy,
truth), averaged over the posteriors of the policy and of the truth. The estimate uses that mean
(Rao–Blackwellisation). To cut the noise further, a *baseline* that depends on the truth alone is
subtracted from the table, and its mean under the prior is added back.

A run sums only from one checkpoint to the next, so a step adds to one number. The host joins those
partial sums afterwards.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, Int

from gril_jax import _tallies
from gril_jax._base._arrays import NEVER, Array, Index, Real, pick
from gril_jax._base._columns import Column, minor_column
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import is_plain, overrides
from gril_jax._base._records import static
from gril_jax._base._timelines import Formula, Series
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._weighted import relative_weights
from gril_jax._tallies import Absorbing, AtCheckpoints, CountedSteps, KahanSum, Memory, Step, Tally
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent, largest_gap
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._sampling._schedules import epochs_of
from gril_jax.agents._sampling._thompson import InformedActor, follows_posterior_draws
from gril_jax.discounts._discount import GAP_MASS, Cycle, Discount
from gril_jax.discounts._epochs import Epochs
from gril_jax.envs._aligning import reader_for
from gril_jax.envs._forms._model import Model, World, is_bandit
from gril_jax.envs._forms._tabular import Mdps, plain_mdps
from gril_jax.metrics._protocol import BuiltIn, summed
from gril_jax.planning._plan import Plan, RewardUnits
from gril_jax.planning._tabular._comparator import Chains, own_totals


class Regret(BuiltIn):
    COLUMNS = (
        Column("regret", is_regret=True, slack="optimum_gap"),
        minor_column("realised_regret", is_regret=True, slack="optimum_gap"),
        Column("total_reward", plotted=False),
        minor_column("optimum_gap"),
    )
    standard = True

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        if is_bandit(problem.model):
            return self.COLUMNS[:3]
        if problem.solver is None:
            return [Column("total_reward")]
        return self.COLUMNS[:3] if problem.solver.exact else self.COLUMNS

    def notices(self, problem: Problem) -> list[str]:
        lacking = "there is no regret, since the class has no solver to give the largest totals"
        return [lacking] if problem.solver is None and not is_bandit(problem.model) else []

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if is_bandit(problem.model):
            return GapRegret(problem.model)
        if problem.solver is None:
            return summed("total_reward", Partial(_reward), problem.model, by_outcome=True)
        return problem.optimum.estimator(problem.model, problem.truths, problem.checkpoints)


def _reward(step: Step) -> Real:
    return step.reward


class GapRegret(Tally):
    """In a bandit: regret is the sum of the chosen arms' gaps, and so is never negative."""

    model: Model

    def start(self, world: World) -> tuple[KahanSum, ...]:
        return KahanSum.zeros(3)

    def update(self, totals: tuple[KahanSum, ...], step: Step) -> tuple[KahanSum, ...]:
        place = step.truth, step.world, step.t, step.action
        gap, mean = (
            cast(Real, of(*place)) for of in (self.model.action_gap, self.model.expected_reward)
        )
        return tuple(map(KahanSum.add, totals, (gap, mean - step.reward, step.reward)))

    def read(self, totals: Any, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        gaps, bad_luck, received = (total.value for total in totals)
        return {"regret": gaps, "realised_regret": gaps + bad_luck, "total_reward": received}


class RecentRegret(BuiltIn):
    COLUMNS = (Column("recent_regret", "per-period regret, between checkpoints"),)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        for lacking in Regret().notices(problem):
            raise InputError(lacking)
        return self.COLUMNS

    def notices(self, problem: Problem) -> list[str]:
        loose = (
            "recent_regret rests on the optimum's lower bound, so it can be off by optimum_gap "
            "over the steps between its two checkpoints"
        )
        return [loose] if problem.solver and not problem.solver.exact else []

    def prepare(self, problem: Problem, actor: Actor) -> None:
        return None

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        steps = np.diff(problem.checkpoints, prepend=0)
        found["recent_regret"][:] = np.diff(found["regret"], prepend=0) / steps


_MOST_WORK, _MOST_ENTRIES = 4e10, 2**26  # limits on the tables' cost, and on their size
_FEW_STATES = 16
_LEAST_BIAS_STEPS = 64  # h is the expected reward of at least so many steps


class ExpectedRegret(BuiltIn):
    COLUMNS = (Column("expected_regret", is_regret=True, stand_in="regret"),)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        reasons = [obstacle(problem, actor) for actor in actors]
        if all(reasons):
            raise InputError(f"{reasons[0]}; use regret, which has the same mean")
        return self.COLUMNS

    def remark(self, problem: Problem, actor: Actor) -> str | None:
        reason = obstacle(problem, actor)
        return (
            reason and f"its expected_regret is its regret, with all of that noise, since {reason}"
        )

    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        if obstacle(problem, actor):
            return None
        if not isinstance(actor, InformedActor):
            return _averaging(problem, actor)
        form, truths, t = cast(Mdps, problem.model), problem.truths, problem.checkpoints
        own = own_totals(form, truths, _policies(actor), t)
        rows = _under_prior(problem, problem.optimum.total - own.total, problem.under_prior)
        return _Exact(_tallies.truth_slots(truths, form.members), AtCheckpoints(t, rows))


def obstacle(problem: Problem, actor: Any) -> str | None:
    """Why `actor` can have no expected regret, or None if it can."""
    if problem.draws_truths or not plain_mdps(problem.model):
        return "it needs a finite class of MDPs or Bernoulli bandits as truths, without episodes"
    informed = is_plain(actor, InformedActor)
    if not informed and not (follows_posterior_draws(actor) and epochs_of(actor.schedule)):
        return "it serves informed, and thompson in epochs with its own posterior and policies"
    if getattr(actor.use.plan, "cycle", None) != Cycle(1, 1):
        return "it needs a geometric discount, so that the members have a few fixed policies"
    if not informed:
        if not problem.shares_members and reader_for(actor.belief.model, problem.model):
            return "it needs truths of the class's own form"
        form, lengths = cast(Mdps, problem.model), cast(Epochs, epochs_of(actor.schedule)).lengths
        size = len(np.unique(_policies(actor), axis=0)) * len(problem.truths) * form.states
        work = size * form.probs.shape[-1] * float(min(lengths.max(), problem.steps))
        if work > _MOST_WORK or size * (len(lengths) + len(problem.checkpoints)) > _MOST_ENTRIES:
            return f"its tables over {size:,} states, policies and truths would be too large"
    return None


def _averaging(problem: Problem, actor: Any) -> Tally:
    """Thompson sampling's estimator, with the tables that this module's docstring describes."""
    form, truths, t = cast(Mdps, problem.model), problem.truths, problem.checkpoints
    units, epochs = RewardUnits.of(form), cast(Epochs, epochs_of(actor.schedule))
    form = form.replace(reward=units(form.reward))
    policies, group = np.unique(_policies(actor), axis=0, return_inverse=True)
    chains = Chains.of(policies[:, None], *(x[None, truths, 0] for x in form.full_arrays()))
    # `usual` is the policy that the agent converges to in each truth. Its long-run rewards are h.
    longest = int(min(epochs.lengths.max(), problem.steps))
    settled = np.array([max(longest, _LEAST_BIAS_STEPS)])
    long_run = chains.earned(settled, np.zeros((form.states, len(truths))))[0]
    usual = group[truths] if problem.shares_members else long_run.mean(axis=0).argmax(axis=0)
    bias = long_run[:, usual, np.arange(len(truths))]
    bias = bias - (first := np.asarray(form.initial[0])) @ bias

    def tables(lengths: Any, last: Any) -> tuple[Array, Array]:
        """The table of each epoch length minus its baseline, and the baseline of each truth."""
        found = chains.earned(lengths, last) - bias[:, None]
        usually = first @ found[:, :, usual, np.arange(len(truths))]
        return units.size * (found - usually[:, None, None]), usually

    used = epochs.firsts <= problem.steps
    firsts, lengths = epochs.firsts[used], np.minimum(epochs.lengths[used], longest)
    starts = epochs.evaluate(t).start
    whole_tables, whole_baselines = tables(lengths, bias)
    open_tables, open_baselines = tables(t - starts + 1, 0 * bias)  # up to each checkpoint
    finished = np.clip(np.minimum(starts[:, None], np.append(firsts[1:], NEVER)) - firsts, 0, None)
    earned = finished // lengths @ whole_baselines + open_baselines
    regret = problem.optimum.total - (units.origin * t[:, None] + units.size * earned)
    # The truth's posterior follows from the agent's, if that has heard all and rules no truth out.
    averages = problem.under_prior and problem.shares_members and not problem.feedback.is_late
    averages = averages and bool(actor.belief.prior[truths].all())
    prior = problem.environments.prior
    return _Averaging(
        slot=_tallies.truth_slots(truths, form.members),
        at_checkpoint=AtCheckpoints(t, (_under_prior(problem, regret, averages), open_tables)),
        last_epoch=AtCheckpoints(np.append(firsts[1:], problem.steps), whole_tables),
        groups=np.eye(len(policies))[group],
        truths=truths.astype(np.int32),
        log_ratio=np.log(prior[truths]) - np.log(actor.belief.prior[truths]) if averages else None,
        same_prior=len(truths) == len(prior) and np.array_equal(actor.belief.prior, prior),
    )


def _policies(actor: Any) -> Float[np.ndarray, "M S A"]:
    """Each member's optimal policy, as the probability of each action."""
    return actor.use.plan.window(1)[0].shares(actor.use.random_ties, 0)


def _under_prior(problem: Problem, table: Float[Array, "C T"], averages: bool) -> Array:
    """If it `averages`, the mean over the truths: one column, which `pick` gives for any slot."""
    return table @ problem.environments.prior[problem.truths, None] if averages else table


class _Exact(Absorbing):
    """For the informed agent, whose expected regret is computed on the host."""

    slot: Int[Array, " M"]
    regrets: Series[Array]

    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"expected_regret": pick(self.regrets.at(t), pick(self.slot, truth))}


class _OpenEpoch(NamedTuple):
    """What was known at the start of the current epoch."""

    before: Real  # the sum of the earlier epochs' terms
    state: Index
    policies: Float[Array, " K"]  # the chance that each is drawn
    truth: Array  # its posterior if that is averaged over, and otherwise its slot


class _Averaging(Absorbing):
    slot: Int[Array, " M"]
    at_checkpoint: Series[tuple[Array, Array]]  # the baseline regret, and the open epoch's table
    last_epoch: Series[Array]  # the table of the epoch that has just ended
    groups: Float[Array, "N K"]  # which policy each of the agent's members has
    truths: Int[Array, " T"]
    log_ratio: Float[Array, " T"] | None  # log true prior − log agent's prior
    same_prior: bool = static()  # whether the agent's posterior is the truth's posterior

    def start(self, world: World) -> _OpenEpoch:
        ratio = self.log_ratio
        truth = jnp.int32(0) if ratio is None else jnp.zeros(len(ratio), jnp.float32)
        return _OpenEpoch(jnp.zeros(()), world, jnp.zeros(self.groups.shape[1]), truth)

    def resampled(self, epoch: _OpenEpoch, t: Index, memory: Memory) -> _OpenEpoch:
        logs = memory.posterior.log_weights
        weights = relative_weights(logs)
        if self.log_ratio is None:
            truth = epoch.truth
        elif self.same_prior:
            truth = weights
        else:
            truth = relative_weights(pick(logs, self.truths) + self.log_ratio)
        policies = weights.astype(float) @ self.groups
        before = epoch.before + self._term(epoch, self.last_epoch.at(t))
        return _OpenEpoch(before, memory.place, policies / jnp.sum(policies), truth)

    def update(self, epoch: _OpenEpoch, step: Step) -> _OpenEpoch:
        if self.log_ratio is None:
            return epoch._replace(truth=pick(self.slot, step.truth))
        return epoch

    def absorb(self, epoch: _OpenEpoch, steps: CountedSteps) -> _OpenEpoch:
        return self.update(epoch, steps.last)

    def read(self, epoch: _OpenEpoch, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        usual, table = self.at_checkpoint.at(t)
        left = epoch.before + self._term(epoch, table)
        return {"expected_regret": pick(usual, pick(self.slot, truth)) - left}

    def _term(self, epoch: _OpenEpoch, table: Float[Array, "S K T"]) -> Real:
        if self.log_ratio is None:
            each = pick(table, epoch.state, np.arange(table.shape[1]), epoch.truth)
            return jnp.sum(epoch.policies * each)
        weights = computed_once(epoch.truth.astype(float))
        if len(table) <= _FEW_STATES:  # then one matrix product serves all runs
            by_state = (table.reshape(-1, len(weights)) @ weights).reshape(table.shape[:2])
            each = pick(by_state, epoch.state)
        else:
            each = pick(table, epoch.state) @ weights
        return jnp.sum(epoch.policies * each) / jnp.maximum(jnp.sum(weights), 1)


class ValueGap(BuiltIn):
    COLUMNS = (
        Column("value_gap", "mean value gap", slack="value_gap_bound"),
        minor_column("value_gap_bound"),
    )
    looks_ahead = True

    def notices(self, problem: Problem) -> list[str]:
        mass = problem.discount.remaining(problem.steps, problem.last + 1 - problem.steps)
        early = (
            f"the value gap stops at step {problem.last:,}, where {mass:.2g} of the discount's "
            "mass is left; see the metric value_gap_bound"
        )
        return [early] if mass > GAP_MASS else []

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if not overrides(problem.truth_plan, Plan, "most_lost"):
            _ = problem.form  # raises unless the model lists its outcomes, which the bound needs
        return GapTally(problem.truth_plan, SinceCheckpoint(problem.discount, problem.checkpoints))

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        """Join the partial sums backwards, and add the mass beyond the last step to the bound."""
        gaps, t, remaining = found["value_gap"], problem.checkpoints, problem.discount.remaining
        gaps[:] = np.column_stack([gaps[:, 1:], end["gap_open"]])
        for c in reversed(range(len(t) - 1)):
            gaps[:, c] += remaining(t[c], t[c + 1] - t[c]) * gaps[:, c + 1]
        if (lost := end.get("most_lost")) is None:
            lost = largest_gap(agent, problem, problem.last + 1)
        found["value_gap_bound"] += np.reshape(lost, (-1, 1)) * remaining(t, problem.last + 1 - t)


class SinceCheckpoint(Formula[tuple[Array, Array]]):
    """For each step t: whether it is a checkpoint, and Γ_t / Γ_c for the latest checkpoint c."""

    def __init__(self, discount: Discount, checkpoints: Array) -> None:
        self.discount, self.starts = discount, np.union1d([1], checkpoints)

    def evaluate(self, t: Array) -> tuple[Array, Array]:
        start = self.starts[np.searchsorted(self.starts, t, side="right") - 1]
        return t == start, self.discount.remaining(start, t - start)


class _GapSums(NamedTuple):
    closed: Real  # the sum between the last two checkpoints
    open: Real  # the sum since the last checkpoint
    world: World  # before the last step


class GapTally(Tally):
    plan: Plan
    since_checkpoint: Series[tuple[Array, Array]]

    def start(self, world: World) -> _GapSums:
        return _GapSums(jnp.float64(0), jnp.float64(0), world)

    def update(self, count: _GapSums, step: Step) -> _GapSums:
        starts, mass = self.since_checkpoint.at(step.t)
        gap = mass * self.plan.gap(step.truth, step.world, step.t, step.action)
        closed = jnp.where(starts, count.open, count.closed)
        return _GapSums(closed, jnp.where(starts, 0, count.open) + gap, step.world)

    def read(self, count: _GapSums, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        """`value_gap` is still a partial sum here. `ValueGap.finish` adds the later ones."""
        error = self.plan.error_bound(truth, count.world, t)
        found = {"value_gap": count.closed, "gap_open": count.open, "value_gap_bound": error}
        return found | {"most_lost": self.plan.most_lost(truth)}


class _WeightedSum(NamedTuple):
    mass: Real  # Γ_t / Γ_s
    gap: Real


class DiscountedGap(Tally):
    """Σ_{t≥s} (Γ_t / Γ_s) (V*_t − Q*_t(a_t)), where s is the step at which the tally starts."""

    plan: Plan
    weights: Series[Array]

    def start(self, world: World) -> _WeightedSum:
        return _WeightedSum(jnp.float64(1), jnp.float64(0))

    def update(self, count: _WeightedSum, step: Step) -> _WeightedSum:
        gap = self.plan.gap(step.truth, step.world, step.t, step.action)
        mass = count.mass * (1 - self.weights.at(step.t))
        return _WeightedSum(mass, count.gap + count.mass * gap)

    def read(self, count: _WeightedSum, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"gap": count.gap}

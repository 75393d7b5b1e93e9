"""Regret with the noise of Thompson sampling's draws, and of the truth, averaged out.

For any h, a run's rewards add up to h(s₁), plus for each epoch its rewards and the rise in h, where
the last epoch ends with h = 0. Given the history at its start, an epoch's term has a mean that is a
table over (state, policy, truth), weighed by the posterior of the policy and of the truth. Anything
that depends on the truth alone can be taken out of that table, and put back under the prior.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._numerics._elementary import exponential, from_top
from gril_jax._numerics._records import NEVER, Array, Index, Real, pick, static
from gril_jax._numerics._timelines import Series
from gril_jax._numerics._vectors import computed_once
from gril_jax._support._columns import Column
from gril_jax._support._errors import InputError
from gril_jax._support._overrides import unchanged
from gril_jax._tallies import Absorbing, AtCheckpoints, CountedSteps, Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Memory
from gril_jax.agents._schedules import epochs_of
from gril_jax.agents._thompson import InformedActor, followed_plan
from gril_jax.discounts._discount import Cycle
from gril_jax.discounts._epochs import Epochs
from gril_jax.envs._builders._aligning import reader_for
from gril_jax.envs._contracts._model import World
from gril_jax.envs._forms._mdps import Mdps, plain_mdps
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.planning._tabular._stretches import Chains, own_totals
from gril_jax.planning._units import RewardUnits

_MOST_WORK, _MOST_ENTRIES = 4e10, 2**26  # outcomes that the tables visit, and the numbers in them
_FEW_STATES = 16
_SETTLING = 64  # the fewest steps over which h looks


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
        if isinstance(actor, InformedActor):
            own = own_totals(_mdps(problem), problem.truths, _policies(actor), problem.checkpoints)
            rows = _under_prior(problem, problem.optimum.total - own.total, problem.under_prior)
            return _Exact(
                _slots(problem, problem.under_prior), AtCheckpoints(problem.checkpoints, rows)
            )
        return _averaging(problem, actor)


def obstacle(problem: Problem, actor: Any) -> str | None:
    """Why an agent cannot have it."""
    if problem.environments.is_random or not plain_mdps(problem.model):
        return "it needs a finite class of MDPs or Bernoulli bandits as truths, without episodes"
    informed = isinstance(actor, InformedActor) and unchanged(actor, InformedActor, "act")
    if not informed and not (followed_plan(actor) and epochs_of(actor.schedule)):
        return "it serves informed, and thompson in epochs"
    if getattr(actor.use.plan, "cycle", None) != Cycle(1, 1):
        return "it needs a geometric discount, so that the members have a few fixed policies"
    if not informed:
        if not problem.shares_members and reader_for(actor.belief.model, problem.model):
            return "it needs truths of the class's own form"
        form, lengths = _mdps(problem), cast(Epochs, epochs_of(actor.schedule)).lengths
        size = len(np.unique(_policies(actor), axis=0)) * len(problem.truths) * form.states
        work = size * form.probs.shape[-1] * float(min(lengths.max(), problem.steps))
        if work > _MOST_WORK or size * (len(lengths) + len(problem.checkpoints)) > _MOST_ENTRIES:
            return f"its tables over {size:,} states, policies and truths would be too large"
    return None


def _averaging(problem: Problem, actor: Any) -> Tally:
    form, truths, t = _mdps(problem), problem.truths, problem.checkpoints
    units, epochs = RewardUnits.of(form), cast(Epochs, epochs_of(actor.schedule))
    form = form.replace(reward=units(form.reward))
    policies, group = np.unique(_policies(actor), axis=0, return_inverse=True)
    chains = Chains.of(form, truths, policies)
    # The policy that the agent comes to follow in each truth. Under it, h leaves little noise.
    longest = int(min(epochs.lengths.max(), problem.steps))
    far = chains.earned(np.array([max(longest, _SETTLING)]), np.zeros((form.states, len(truths))))[
        0
    ]
    usual = group[truths] if problem.shares_members else far.mean(axis=0).argmax(axis=0)
    bias = far[:, usual, np.arange(len(truths))]
    bias = bias - (first := np.asarray(form.initial[0])) @ bias

    def tables(lengths: Any, last: Any) -> tuple[Array, Array]:
        """What is left of each, and what was taken out for each truth."""
        found = chains.earned(lengths, last) - bias[:, None]
        usually = first @ found[:, :, usual, np.arange(len(truths))]
        return units.size * (found - usually[:, None, None]), usually

    begun = epochs.firsts <= problem.steps
    firsts, lengths = epochs.firsts[begun], np.minimum(epochs.lengths[begun], longest)
    starts = epochs.evaluate(t).start
    (whole, each), (part, rest) = tables(lengths, bias), tables(t - starts + 1, 0 * bias)
    finished = np.clip(np.minimum(starts[:, None], np.append(firsts[1:], NEVER)) - firsts, 0, None)
    taken_out = units.origin * t[:, None] + units.size * (finished // lengths @ each + rest)
    # The truth has a posterior if the agent's tells it: if the agent rules out no truth.
    averages = (
        problem.under_prior and problem.shares_members and bool(actor.belief.prior[truths].all())
    )
    prior = problem.environments.prior
    return _Averaging(
        slot=_slots(problem, averages),
        ahead=AtCheckpoints(
            t, (_under_prior(problem, problem.optimum.total - taken_out, averages), part)
        ),
        behind=AtCheckpoints(np.append(firsts[1:], problem.steps), whole),
        groups=np.eye(len(policies))[group],
        truths=truths.astype(np.int32),
        tilt=np.log(prior[truths]) - np.log(actor.belief.prior[truths]) if averages else None,
        same=len(truths) == len(prior) and np.array_equal(actor.belief.prior, prior),
    )


def _mdps(problem: Problem) -> Mdps:
    return cast(Mdps, problem.model)


def _policies(actor: Any) -> Float[np.ndarray, "M S A"]:
    """Each member's chance of each action."""
    return actor.use.plan.window(1)[0].shares(actor.use.random_ties, 0)


def _slots(problem: Problem, averages: bool) -> Int[np.ndarray, " M"]:
    slots = np.searchsorted(problem.truths, np.arange(problem.model.members)).astype(np.int32)
    return 0 * slots if averages else slots


def _under_prior(problem: Problem, table: Float[Array, "C T"], averages: bool) -> Array:
    return table @ problem.environments.prior[problem.truths, None] if averages else table


class _Exact(Absorbing):
    slot: Int[Array, " M"]
    regrets: Series[Array]

    def read(self, count: None, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {"expected_regret": pick(self.regrets.at(t), pick(self.slot, truth))}


class _Begun(NamedTuple):
    """The present epoch, as it stood at its start, and the sum of the terms before it."""

    before: Real
    state: Index
    policies: Float[Array, " K"]  # the chance that each is drawn
    truth: Array  # its posterior, or else its place among the truths


class _Averaging(Absorbing):
    slot: Int[Array, " M"]
    ahead: Series[
        tuple[Array, Array]
    ]  # at a checkpoint: what was taken out, and the open epoch's table
    behind: Series[Array]  # the table of the epoch that has just ended
    groups: Float[Array, "N K"]  # which policy each of the agent's members has
    truths: Int[Array, " T"]
    tilt: Float[Array, " T"] | None  # from the agent's log-posterior to the true one
    same: bool = static()  # whether those two are one

    def start(self, world: World) -> _Begun:
        truth = jnp.int32(0) if self.tilt is None else jnp.zeros(len(self.tilt), jnp.float32)
        return _Begun(jnp.zeros(()), world, jnp.zeros(self.groups.shape[1]), truth)

    def resampled(self, begun: _Begun, t: Index, memory: Memory) -> _Begun:
        logs, truth = memory.posterior.log_weights, begun.truth
        weights = _weights(logs)
        if self.tilt is not None:
            truth = weights if self.same else _weights(pick(logs, self.truths) + self.tilt)
        policies = weights.astype(float) @ self.groups
        before = begun.before + self._term(begun, self.behind.at(t))
        return _Begun(before, memory.place, policies / jnp.sum(policies), truth)

    def update(self, begun: _Begun, step: Step) -> _Begun:
        return begun._replace(truth=pick(self.slot, step.truth)) if self.tilt is None else begun

    def absorb(self, begun: _Begun, steps: CountedSteps) -> _Begun:
        return self.update(begun, steps.last)

    def read(self, begun: _Begun, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        usual, table = self.ahead.at(t)
        left = begun.before + self._term(begun, table)
        return {"expected_regret": pick(usual, pick(self.slot, truth)) - left}

    def _term(self, begun: _Begun, table: Float[Array, "S K T"]) -> Real:
        if self.tilt is None:
            each = pick(table, begun.state, np.arange(table.shape[1]), begun.truth)
            return jnp.sum(begun.policies * each)
        weights = computed_once(begun.truth.astype(float))
        if len(table) <= _FEW_STATES:  # all runs then share one product
            each = pick(
                (table.reshape(-1, len(weights)) @ weights).reshape(table.shape[:2]), begun.state
            )
        else:
            each = pick(table, begun.state) @ weights
        return jnp.sum(begun.policies * each) / jnp.maximum(jnp.sum(weights), 1)


def _weights(logs: Float[Array, " M"]) -> Float[Array, " M"]:
    """In float32, as a draw has them. The largest is 1."""
    return computed_once(exponential(computed_once(from_top(logs).astype(jnp.float32))))

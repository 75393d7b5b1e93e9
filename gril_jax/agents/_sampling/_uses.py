"""What a sampler does with a draw: follow its plan, pull its best arm, or plan for it."""

from dataclasses import field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Integer

from gril_jax._base import _limits
from gril_jax._base._arrays import NEVER, Array, Flag, Index, Real, pick
from gril_jax._base._checks import is_ours
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import offers, overrides
from gril_jax._base._records import static
from gril_jax._base._timelines import Fixed, Series
from gril_jax._fast._elementary import logarithm
from gril_jax._fast._random import Key, below, one_of, split, uniform
from gril_jax._fast._ties import best_action
from gril_jax._fast._vectors import and_one_of, from_top, largest
from gril_jax._fast._weighted import draw_member
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._posterior import Posterior
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Conditions
from gril_jax.agents._sampling._sampler import Belief, Draw, Policy, Sample, Sampler, Schedule, Use
from gril_jax.agents._sampling._schedules import epochs_of
from gril_jax.discounts._discount import PLAN_MASS
from gril_jax.discounts._epochs import Epoch, Epochs
from gril_jax.envs._forms._model import Percept
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner
from gril_jax.planning._tabular._sampled import (
    DiscountedSweeps,
    DrawnMdp,
    Sweep,
    optimal_policy,
    stationary_policy,
    tie_ranks,
)


class FollowPlan(Use):
    """ρ is a member of the class, whose optimal policy is in `plan`. Its index is the `Policy`."""

    plan: Plan  # a `Planner`; `windows` swaps in its `TablePlan` for a kernel
    random_ties: bool = static(default=True)

    acts_by_policy = True

    def adopt(self, memory: Sample, rho: Draw, t: Index, key: Key) -> Index:
        if not jnp.isscalar(rho):
            raise InputError("FollowPlan needs a belief that draws a member, as Members does")
        return jnp.asarray(rho, jnp.int32)

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        rho = memory.policy
        filter = memory.belief.filter(memory.place)
        return self.plan.choose(rho, filter, t, key if self.random_ties else None)

    def member(self, policy: Index) -> Index:
        return policy

    def law(self, memory: Sample, t: Index, drew: Flag) -> Float[Array, " A"] | None:
        """Each action's probability. If ρ has just been drawn, its mean over the posterior."""
        if not is_ours(memory.belief):  # which may not draw from its posterior
            return None

        def of(member: Index, filter: Any) -> Array:
            return self.plan.action_law(member, filter, t, self.random_ties)

        own = of(memory.policy, memory.belief.filter(memory.place))
        if not isinstance(posterior := memory.posterior, Posterior):
            return own
        each = jax.vmap(of, (0, None))(jnp.arange(len(posterior.weights)), posterior.filter)
        return jnp.where(drew, posterior.weights @ each, own)

    @property
    def reads_one_filter(self) -> bool:
        return isinstance(self.plan, Planner)

    @property
    def step_cost(self) -> int:
        return self.plan.step_cost if isinstance(self.plan, Planner) else 1

    def choices(self, memory: Sample, t: Index) -> Bool[Array, " A"] | None:
        draws = self.random_ties and self.plan.has_ties
        return self.plan.tied(memory.policy, memory.place, t) if draws else None

    def holds(self, t: Index) -> Index | None:
        as_written = offers(self.plan, "holds") and not overrides(self.plan, Plan, "choose")
        return self.plan.holds(t) if as_written else None

    def specialised(self, conditions: Conditions) -> Use:
        """A choice among identical actions needs no draw, unless a metric looks at it."""
        needless = (
            self.random_ties
            and not conditions.metrics_need_full_state
            and isinstance(self.plan, Planner)
        )
        if needless and not self.plan.ties_matter(conditions.truths):  # type: ignore[attr-defined]
            return self.replace(random_ties=False)
        return self

    def for_branching(self, sampler: Sampler) -> Actor:
        if sampler.forgets_draws or sampler.belief.has_private_draws:
            return sampler
        return _Branching(sampler, sampler.use)


class _Branching(Actor):
    """A sampler, and the law of its ρ given the history, as logarithms.

    That is the posterior at the last draw, times each member's chance of the actions since.
    """

    sampler: Sampler
    use: Any

    def start(self, percept: Percept, key: Key) -> tuple[Sample, Array]:
        return self._with_law(self.sampler.start(percept, key))

    def due(self, memory: tuple[Sample, Array], t: Index) -> Any:
        return self.sampler.due(memory[0], t)

    def resample(self, memory: tuple[Sample, Array], t: Index, key: Key) -> tuple[Sample, Array]:
        return self._with_law(self.sampler.resample(memory[0], t, key))

    def act(self, memory: Any, t: Index, key: Key) -> tuple[tuple[Sample, Array], Index]:
        sample, law = memory
        _, action = self.sampler.act(memory[0], t, key)

        def chance(member: Index) -> Array:
            return self.use.plan.action_law(member, sample.place, t, self.use.random_ties)[action]

        return (sample, law + jnp.log(jax.vmap(chance)(jnp.arange(len(law))))), action

    def observe(self, memory: Any, t: Index, action: Index, percept: Percept) -> Any:
        return self.sampler.observe(memory[0], t, action, percept), memory[1]

    def rebranch(self, memory: tuple[Sample, Array], t: Index, key: Key) -> Sample:
        rho = draw_member(key, from_top(memory[1]))
        return memory[0].replace(policy=rho, rho=None if memory[0].rho is None else rho)

    def _with_law(self, sample: Sample) -> tuple[Sample, Array]:
        if (law := self.sampler.log_posterior(sample)) is None:
            super().rebranch(sample, 1, None)
        return sample, law  # type: ignore[return-value]


class BestArm(Use):
    """Pull the arm whose mean is the largest under ρ."""

    allowed: Bool[Array, "1 A"] | None = field(default=None, kw_only=True)

    def adopt(self, memory: Sample, rho: Draw, t: Index, key: Key) -> Policy:
        means = memory.belief.arm_means(rho, memory.place, t)
        if is_ours(memory.belief):
            if getattr(means, "ndim", None) != 1:
                raise InputError("BestArm needs a bandit, and a belief that draws its arms' means")
            return largest(self._allowed(means))
        if self.allowed is not None and np.shape(means) != self.allowed.shape[1:]:
            raise InputError(
                f"its belief must draw one mean for each of the {self.allowed.size:,} arms; the "
                f"draw has shape {list(np.shape(means))}"
            )
        means = self._allowed(jnp.asarray(means, float))
        return jnp.where(jnp.isnan(means).any(), -1, largest(means))  # the engine reports a −1

    def checked(self, problem: Problem, belief: Belief) -> Self:
        """Adds the class's mask. A user's belief always gets one, whose shape checks its draws."""
        mask = problem.mask if problem.has_arms else None
        if mask is None and not is_ours(belief):
            mask = np.ones((1, problem.model.actions), bool)
        return self if mask is None or self.allowed is not None else self.replace(allowed=mask)

    def _allowed(self, values: Float[Array, " A"]) -> Float[Array, " A"]:
        return values if self.allowed is None else jnp.where(self.allowed[0], values, -jnp.inf)

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        return memory.policy


class TopTwo(BestArm):
    """Pull ρ's best arm, the *leader*, with probability `share`, and otherwise a challenger.

    That is the arm with the least evidence that it is worse, plus the log of its pulls: TCI, of
    Jourdan and others (2022). Ours takes the posterior's means, and counts the prior as pulls.
    """

    share: Real = 0.5

    @classmethod
    def of(cls, problem: Problem, share: float) -> BestArm:
        if share == 1:
            return BestArm(allowed=problem.mask)
        return cls(np.float64(share), allowed=problem.mask)

    def checked(self, problem: Problem, belief: Belief) -> Self:
        if not all(hasattr(belief, name) for name in ("evidence_against", "mean_rewards")):
            raise InputError("TopTwo needs a belief with evidence_against and mean_rewards")
        return super().checked(problem, belief)

    def adopt(self, memory: Sample, rho: Draw, t: Index, key: Key) -> Index:
        leader = super().adopt(memory, rho, t, key)
        pulls, evidence = memory.belief.evidence_against(memory.knowledge, leader)
        means = memory.belief.mean_rewards(memory.knowledge, memory.place)
        means, leading = and_one_of(means, leader)
        costs = jnp.where(means < leading, evidence, 0) + logarithm(pulls)
        values = jnp.where(np.arange(len(costs)) == leader, -1e300, -costs)  # a last resort
        challenger = best_action(self._allowed(values), split(key, 0))
        return jnp.where(uniform(key) < self.share, leader, challenger)


class BestArmOfEachStep(BestArm):
    """`BestArm` for arms whose features change while ρ stays. The policy is ρ itself."""

    blank: Draw = None

    def start(self) -> Policy:
        return jax.tree.map(jnp.asarray, self.blank)

    def adopt(self, memory: Sample, rho: Draw, t: Index, key: Key) -> Policy:
        return rho

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        return super().adopt(memory, memory.policy, t, key)


class AtRandom(Use):
    """Any action that exists in the state, uniformly."""

    actions: int = static()
    allowed: Bool[Array, "S A"] | None

    acts_by_policy = True

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        if self.allowed is None:
            return below(key, self.actions)
        return one_of(self.choices(memory, t), key)

    def law(self, memory: Sample, t: Index, drew: Flag) -> Float[Array, " A"]:
        return self.choices(memory, t) / jnp.sum(self.choices(memory, t), dtype=float)

    def choices(self, memory: Sample, t: Index) -> Bool[Array, " A"]:
        if self.allowed is None:
            return jnp.ones(self.actions, bool)
        return pick(self.allowed, memory.place)

    def holds(self, t: Index) -> Index:
        return NEVER


class Replan(Use):
    """ρ is an MDP. Plan for it on the device, and break that plan's ties once.

    With episodes the plan is for the rest of one, and otherwise it is discounted. Each action of ρ
    may come in several `copies`, as in a merger of MDPs.
    """

    next_state: Int[Array, "S AK B"] | None  # of ρ's branches; None if branch s leads to state s
    allowed: Bool[Array, "S AK"] | None
    epochs: Series[Epoch]  # from whose starts the rows of a policy count
    sweep: Series[Sweep]
    shape: tuple[int, int, int] = static()  # the steps that a policy tells apart, S and A
    stationary: bool = static()  # whether one λ holds for ever
    random_ties: bool = static()
    copies: int = static()
    ceiling: float = static()  # of a normalised Q
    may_lose: float = static(default=PLAN_MASS)  # in a ρ that `mixes`

    acts_by_policy = True

    @classmethod
    def of(
        cls,
        problem: Problem,
        schedule: Schedule,
        next_state: Array | None,
        *,
        random_ties: bool = True,
        gamma: float = 1.0,
        copies: int = 1,
        ceiling: float = np.inf,
        states: int | None = None,
        may_lose: float = PLAN_MASS,
    ) -> Self:
        """`gamma` discounts within an episode. With `states` of its own, ρ has no episodes."""
        sweep: Series[Sweep]
        rows = 0 if states else problem.episode_length
        states = states or len(problem.allowed)
        if rows:  # later episodes do not depend on this one
            _limits.check_entries("a few hundred runs' policies", 256, rows, states)
            weights = 1 / np.cumsum(gamma ** np.arange(rows))[::-1]
            epochs = Epochs.fixed(rows)
            sweep = Fixed(Sweep(weights, np.int32(rows)))
            stationary = False
        else:
            if (known := epochs_of(schedule)) is None:
                _ = problem.gamma  # a plan must hold for however long the history makes an epoch
            epochs = known or Epochs.fixed(_limits.STEPS)
            sweep = sweeps = DiscountedSweeps(problem.discount, epochs, problem.last)
            rows = sweeps.rows
            stationary = sweeps.stationary
            _limits.check_entries("a few hundred runs' policies", 256, rows, states)
            problem.note(discount_mass_left_out=sweeps.bound)
            if stationary and may_lose > PLAN_MASS:
                problem.note(plan_may_lose=may_lose * float(problem.reward_scale.span))
        after, mask = (x if x is None else x.repeat(copies, 1) for x in (next_state, problem.mask))
        shape = rows, states, problem.model.actions
        return cls(
            after, mask, epochs, sweep, shape, stationary, random_ties, copies, ceiling, may_lose
        )

    def start(self) -> Integer[Array, " WS"]:
        rows, states, actions = self.shape
        return jnp.zeros(rows * states, np.min_scalar_type(actions))

    def adopt(self, memory: Sample, rho: Draw, t: Index, key: Key) -> Integer[Array, " WS"]:
        if not isinstance(mdp := memory.belief.drawn_mdp(rho), DrawnMdp):
            raise InputError("Replan needs a belief that draws an MDP, as DirichletMdp does")
        return self.policy_for(mdp, t, key)

    def policy_for(
        self, mdp: DrawnMdp, t: Index, key: Key, *, mixes: bool = False
    ) -> Integer[Array, " WS"]:
        """The optimal policy of the MDP `mdp`, as a table by step and state.

        `mixes` says that it has no bonus and soon forgets its state, so that value iteration may
        stop once the values have settled.
        """
        rows, states, actions = self.shape
        if self.allowed is not None:
            bonus: Float[Array, "S AK"] | float = 0.0 if mdp.bonus is None else mdp.bonus
            mdp = mdp._replace(bonus=jnp.where(self.allowed, bonus, -jnp.inf))
        sweep = self.sweep.at(t)
        is_dense = self.next_state is None and mdp.next_state is None
        if self.stationary and is_dense:  # a Dirichlet draw, which has no ties
            best = stationary_policy(sweep, mdp)
        else:
            ranks = tie_ranks(key if self.random_ties else None, states, actions * self.copies)
            best = optimal_policy(
                self.next_state,
                sweep,
                mdp,
                ranks,
                rows,
                self.ceiling,
                may_lose=self.may_lose if mixes and self.stationary else None,
            )
        return (best // self.copies).astype(np.min_scalar_type(actions)).ravel()

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        return pick(memory.policy, self.place(t, memory.place)).astype(jnp.int32)

    def place(self, t: Index, state: Index) -> Index:
        """The index, in a policy's table, of the action for step `t` in `state`."""
        rows, states, _ = self.shape
        return jnp.minimum(t - self.epochs.at(t).start, rows - 1) * states + state

    def holds(self, t: Index) -> Index | None:
        return NEVER if self.shape[0] == 1 else None

    def specialised(self, conditions: Conditions) -> Self:
        """A stationary sweep needs one weight, so one program serves every geometric discount."""
        if not self.stationary:
            return self
        weights, depth = self.sweep.at(1)
        return self.replace(sweep=Fixed(Sweep(weights[:1], depth)))

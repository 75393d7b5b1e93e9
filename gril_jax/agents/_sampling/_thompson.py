"""Agents that sample from a posterior, each put together from a belief, a schedule and a use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, pick
from gril_jax._base._checks import PerArm, checked
from gril_jax._base._errors import InputError, shown
from gril_jax._base._overriding import is_plain, overrides
from gril_jax._base._records import static
from gril_jax._fast._random import Key, split
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent, Choosing
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Pace
from gril_jax.agents._sampling._bayesian import Bayesian
from gril_jax.agents._sampling._conjugate import BetaArms, DirichletMdp, GaussianArms, LinearWeights
from gril_jax.agents._sampling._members import Members, NoLearning, Revealed
from gril_jax.agents._sampling._sampler import (
    Belief,
    Draw,
    Knowledge,
    Place,
    Sample,
    Sampler,
    Schedule,
    Use,
)
from gril_jax.agents._sampling._schedules import (
    BY_NAME,
    EveryStep,
    Known,
    Never,
    check_timing,
    schedule_for,
)
from gril_jax.agents._sampling._uses import (
    AtRandom,
    BestArm,
    BestArmOfEachStep,
    FollowPlan,
    Replan,
    TopTwo,
)
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._forms._tabular import Mdps
from gril_jax.planning._plan import Plan, RewardUnits
from gril_jax.planning._tabular._sampled import DrawnMdp


def _plans_unless_drawn(problem: Problem) -> str | None:
    return None if problem.draws_truths else _needs.policies(problem)


@dataclass(frozen=True, kw_only=True)
class Thompson(Bayesian):
    """Draw a member from the posterior, follow its optimal policy for an epoch, and repeat.

    This is Algorithm 1 of Leike, Lattimore, Orseau and Hutter (2016). On a random family the
    posterior is the family's own.

    Args:
        epsilon: ε_t, as a function of t; 0.5 / √t by default. The epoch that starts at step t
            lasts max(1, H_t(ε_t)) steps, even if its member is refuted before then.
        epoch_length: a fixed length in place of that. With 1 this is the Bayesian control rule.
        schedule: in place of both, on MDPs: "doubling" draws again once some state and action has
            been taken as often as before the last draw, and "return" in the run's first state.
        prior: `[M]` non-negative weights to start from; by default the class's.
        ties: between actions, "random" or "first".
    """

    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)
    epoch_length: int | None = checked(None, _checks.integer, 1, _limits.STEPS)
    schedule: str | None = checked(None, _checks.choice, BY_NAME)

    kind = "thompson"
    needs = (_needs.likelihoods, _plans_unless_drawn)
    maximises_reward = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_timing(schedule=self.schedule, epsilon=self.epsilon, epoch_length=self.epoch_length)

    @property
    def is_algorithm_1(self) -> bool:
        """Whether the paper's theorems are about it. A result's `guarantees` rest on this."""
        return type(self) is Thompson and not (self.epoch_length or self.schedule)

    def prepare(self, problem: Problem) -> Sampler:
        belief = self.belief_in(problem)  # `Members`, which `specialised` may turn into `Counts`
        schedule = schedule_for(problem, self.schedule, self.epsilon, self.epoch_length)
        if problem.draws_truths:
            return Sampler(belief, schedule, _acting_on(belief, schedule, problem, self))
        cut = problem.environments.facts.get("cut")  # if these are the first of infinitely many
        if cut and is_plain(belief, Members) and not overrides(self, Thompson, "prepare"):
            problem.note(cut_bound=cut["bound"])
        return Sampler(belief, schedule, FollowPlan(problem.plan, self.random_ties))


def followed_plan(actor: Actor) -> Plan | None:
    """If `actor` draws members of a finite class and follows their policies: the members' plan."""
    if is_plain(actor, Sampler) and isinstance(actor.belief, Members):
        return actor.use.plan if is_plain(actor.use, FollowPlan) else None
    return None


def follows_posterior_draws(actor: Any) -> bool:
    """Whether it is Thompson sampling on a finite class, by Bayes' rule, on any schedule."""
    return followed_plan(actor) is not None and is_plain(actor.belief, Members)


def _acting_on(
    belief: Belief, schedule: Schedule, problem: Problem, agent: Choosing, copies: int = 1
) -> Use:
    """The optimal policy of a draw that no plan covers, under the study's discount."""
    model = problem.model
    family = problem.environments.family
    inner = belief.inner if isinstance(belief, Merger) else belief
    if isinstance(inner, BetaArms) or not isinstance(model, Mdps):
        changing = jax.eval_shape(lambda x: x.reset(0, jax.random.key(0))[1].state, model)
        if isinstance(model, Mdps) or changing is None:
            return BestArm(allowed=problem.mask)
        rho = jax.eval_shape(lambda x, key: x.draw(x.start(key), key), belief, jax.random.key(0))
        return BestArmOfEachStep(np.zeros(rho.shape, rho.dtype), allowed=problem.mask)
    listed = family.next_state if family else model.next_state[0, 0]
    return Replan.of(
        problem,
        schedule,
        None if isinstance(inner, DirichletMdp) else listed,
        random_ties=agent.random_ties,
        gamma=problem.gamma if problem.episode_length else 1.0,
        copies=copies,
    )


@dataclass(frozen=True, kw_only=True)
class Boss(Bayesian):
    """Draw `samples` members, and act optimally as if each step could also choose among them.

    This is Asmuth and others' best of sampled set (2009). It draws again when some state and action
    is taken for the `known`-th time. It needs a geometric discount, or episodes.
    """

    samples: int = checked(5, _checks.integer, 1, 2**12)
    known: int = checked(10, _checks.integer, 1, _limits.STEPS)

    kind = "boss"
    needs = (_needs.seen_state, _needs.likelihoods)

    def prepare(self, problem: Problem) -> Sampler:
        inner = self.belief_in(problem)
        form = problem.model
        if isinstance(form, Mdps):
            _limits.check_entries("a few runs' merged MDPs", 8, self.samples, *form.probs.shape[2:])
            if isinstance(inner, Members):
                inner = _MemberMdps(form, inner.prior, RewardUnits.of(form))
        belief = Merger(inner, self.samples)
        schedule = Known.of(problem, np.int32(self.known))
        return Sampler(belief, schedule, _acting_on(belief, schedule, problem, self, self.samples))


class _MemberMdps(Members):
    model: Mdps
    units: RewardUnits

    def drawn_mdp(self, rho: Index) -> DrawnMdp:
        probs = pick(self.model.probs, rho, 0)
        return DrawnMdp(probs, jnp.sum(probs * self.units(self.model.reward[0, 0]), axis=-1))

    def pace(self) -> Pace:
        return Pace(scratch=int(self.model.probs[0].size))


def _of_inner(name: str) -> Any:
    """A method that passes each call on to the belief `inner`."""
    return lambda self, *args: getattr(self.inner, name)(*args)


class Merger(Belief):
    """ρ is several draws from `inner`, among which each step may choose."""

    inner: Belief
    samples: int = static()

    start, locate, track, learn = map(_of_inner, ("start", "locate", "track", "learn"))
    before_draw, posterior = map(_of_inner, ("before_draw", "posterior"))
    arm_estimates = _of_inner("arm_estimates")

    def draw(self, knowledge: Knowledge, key: Key) -> Draw:
        numbers = jnp.arange(self.samples)
        return lax.map(lambda number: self.inner.draw(knowledge, split(key, number)), numbers)

    def arm_means(self, rho: Draw, place: Place, t: Index) -> Float[Array, " A"]:
        means = jax.vmap(lambda one: self.inner.arm_means(one, place, t))(rho)
        return jnp.max(means, axis=0)

    def drawn_mdp(self, rho: Draw) -> DrawnMdp:
        """Each action comes in one copy for each draw."""
        each = jax.vmap(self.inner.drawn_mdp, out_axes=2)(rho)
        return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), each)

    def pace(self) -> Pace:
        return Pace(scratch=self.samples * self.inner.pace().scratch)


_REWARD_PRIORS = {"beta": ("alpha", "beta"), "normal_gamma": ("mean", "count", "shape", "rate")}


def _numbers(name: str, given: Any) -> tuple[float, ...]:
    return tuple(_checks.rewards(name, given, "K").tolist())


@dataclass(frozen=True, kw_only=True)
class Psrl(Agent):
    """At each episode's start, draw an MDP, and follow its undiscounted optimal policy.

    On a class without episodes it follows the discounted optimal policy, for `Thompson`'s epochs.
    On a random family, its prior is by default the family's.

    Args:
        concentration: of the Dirichlet prior on each row of transitions; otherwise 1 / S.
        reward_prior: on each state and action's mean reward. "beta" counts a reward r as a coin
            flip that wins with chance r; "normal_gamma" takes any rewards. By default it is "beta"
            for rewards in [0, 1], and on Gaussian arms it is `GaussianThompson`'s.
        reward_parameters: [alpha, beta], otherwise [1, 1]; or the Normal-Gamma's [mean, count,
            shape, rate], otherwise [0, 1, 1, 1] for the rewards moved onto [0, 1].
        epsilon: ε_t, as for `Thompson`. Only a class without episodes uses it.
        schedule: as for `Thompson`, in place of episodes or epochs.
    """

    concentration: float | None = checked(None, _checks.shape)
    reward_prior: str | None = checked(None, _checks.choice, _REWARD_PRIORS)
    reward_parameters: Sequence[float] | None = checked(None, _numbers)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)
    schedule: str | None = checked(None, _checks.choice, BY_NAME)

    kind = "psrl"
    needs = (_needs.seen_state,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_timing(schedule=self.schedule, epsilon=self.epsilon)
        if (given := self.reward_parameters) is None:
            return
        if len(given) != len(names := _REWARD_PRIORS[self.reward_prior or "beta"]):
            listed = shown(list(given))
            raise InputError(f"reward_parameters is {listed}; it must list {', '.join(names)}")
        for name, value in zip(names, given, strict=True):
            if name != "mean":
                _checks.shape(f"the {name} in reward_parameters", value)

    def prepare(self, problem: Problem) -> Sampler:
        length = problem.episode_length or None
        schedule = schedule_for(problem, self.schedule, self.epsilon, length)
        asked = self.reward_prior or (self.reward_parameters and "beta")
        if not asked and problem.model.stated_noise():
            return Sampler(GaussianArms.of(problem), schedule, BestArm(allowed=problem.mask))
        lack = _needs.unit_rewards(problem)
        if lack and asked == "beta":
            raise InputError(f'{lack}; use reward_prior = "normal_gamma"')
        normal_gamma = asked == "normal_gamma" or bool(lack)
        belief = DirichletMdp.of(problem, self.concentration, normal_gamma, self.reward_parameters)
        return Sampler(belief, schedule, Replan.of(problem, schedule, None))


@dataclass(frozen=True, kw_only=True)
class BetaThompson(Agent):
    """At each step, draw every arm's mean from its Beta posterior, and pull the largest.

    A reward r counts as a coin flip that wins with chance r.

    Args:
        alpha: of the prior: one number, or a list with one for each arm. By default it is a random
            family's own, and otherwise 1.
        beta: the same.
        forgetting: before each update, all that the arms have counted is multiplied by 1 − this.
        top_two: the chance of pulling the draw's best arm. Otherwise it pulls a challenger, chosen
            by the rule TCI of Jourdan and others (2022). At 0.5 it seeks the best arm, not reward.
    """

    alpha: PerArm | None = checked(None, _checks.each, _checks.shape)
    beta: PerArm | None = checked(None, _checks.each, _checks.shape)
    forgetting: float = checked(0.0, _checks.number, 0, 1)
    top_two: float = checked(1.0, _checks.number, 0, 1)

    kind = "beta_thompson"
    needs = (_needs.arms, _needs.unit_rewards)

    def prepare(self, problem: Problem) -> Sampler:
        belief = BetaArms.of(problem, self.alpha, self.beta, self.forgetting)
        return Sampler(belief, EveryStep(), TopTwo.of(problem, self.top_two))


@dataclass(frozen=True, kw_only=True)
class GaussianThompson(Agent):
    """At each step, draw every arm's mean from its Gaussian posterior, and pull the largest.

    Args:
        mean: of the prior on each arm's mean,
        scale: and its standard deviation. By default they are a random family's. On any other class
            the prior is flat; with `mean` alone it is worth one pull, and with `scale` alone its
            mean is 0.
        noise: the standard deviation of a reward: by default the class's, or half the range of its
            rewards, or 1 if it states neither. Each of the three may be a list, by arm.
        forgetting: as for `BetaThompson`.
        top_two: the same.
    """

    mean: PerArm | None = checked(None, _checks.each, _checks.location)
    scale: PerArm | None = checked(None, _checks.each, _checks.spread)
    noise: PerArm | None = checked(None, _checks.each, _checks.spread)
    forgetting: float = checked(0.0, _checks.number, 0, 1)
    top_two: float = checked(1.0, _checks.number, 0, 1)

    kind = "gaussian_thompson"
    needs = (_needs.arms,)

    def prepare(self, problem: Problem) -> Sampler:
        belief = GaussianArms.of(problem, self.mean, self.scale, self.noise, self.forgetting)
        return Sampler(belief, EveryStep(), TopTwo.of(problem, self.top_two))


@dataclass(frozen=True, kw_only=True)
class LinearThompson(Agent):
    """At each step, draw θ from its Gaussian posterior, and pull the arm of the largest x·θ.

    The prior is N(0, `scale`² I), and rewards have the standard deviation `noise`. Each is by
    default the class's, or 1 if it states none.
    """

    scale: float | None = checked(None, _checks.spread)
    noise: float | None = checked(None, _checks.spread)

    kind = "linear_thompson"
    needs = (_needs.features,)

    def prepare(self, problem: Problem) -> Sampler:
        return Sampler(LinearWeights.of(problem, self.scale, self.noise), EveryStep(), BestArm())


@dataclass(frozen=True, kw_only=True)
class Informed(Choosing):
    """Follow the truth's own optimal policy. It discounts, so its regret need not be 0."""

    kind = "informed"
    needs = (_needs.policies,)
    knows_truth = maximises_reward = ignores_feedback = True

    def prepare(self, problem: Problem) -> Sampler:
        belief = Revealed(isinstance(problem.model, Mdps), problem.model)
        return InformedActor(belief, Never(), FollowPlan(problem.truth_plan, self.random_ties))


class InformedActor(Sampler):
    # Its overrides would void these shortcuts, which still hold.
    specialised = Sampler.specialised
    pace = Sampler.pace
    counting = Sampler.counting
    action_law = Sampler.action_law
    rebranch = Sampler.rebranch

    def given_truth(self, memory: Sample, truth: Index) -> Sample:
        return memory.replace(knowledge=truth, policy=truth)

    def drawn(self, memory: Sample) -> None:
        return None


@dataclass(frozen=True)
class Random(Agent):
    """Take a uniformly random action at every step."""

    kind = "random"
    ignores_feedback = True

    def prepare(self, problem: Problem) -> Sampler:
        belief = NoLearning(isinstance(problem.model, Mdps))
        return Sampler(belief, Never(), AtRandom(problem.model.actions, problem.mask))

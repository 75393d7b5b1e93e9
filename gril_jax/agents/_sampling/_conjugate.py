"""Conjugate beliefs: Beta and Gaussian arms, linear regression, and Dirichlet transitions.

Each has `of`, which takes from the class whatever its arguments leave open.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Shaped, UInt64

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, Real
from gril_jax._base._checks import PerArm
from gril_jax._base._errors import InputError
from gril_jax._base._overriding import is_plain
from gril_jax._base._records import static
from gril_jax._fast._elementary import logarithm
from gril_jax._fast._gamma import dirichlet, gammas, log_gammas
from gril_jax._fast._lanes import runs_last
from gril_jax._fast._linear import lengths, regressed
from gril_jax._fast._random import Key, noise_for, normal, normals, split, uniform, word_of
from gril_jax._fast._vectors import (
    MOST_ARMS,
    MOST_FEATURES,
    and_one_of,
    count,
    count_arm,
    row_of,
    times_vector,
)
from gril_jax.agents._protocol._problem import Problem, RewardScale
from gril_jax.agents._protocol._shortcuts import Pace
from gril_jax.agents._sampling._sampler import Belief, Evidence
from gril_jax.agents._sampling._schedules import seen_state
from gril_jax.envs._forms._model import Form, Model, Percept, has
from gril_jax.planning._tabular._sampled import DrawnMdp

_FLAT = 1e-200  # the pulls that a flat prior is worth
FORGOTTEN = 1e-200  # pulls that have faded to this count as none, so that no bonus overflows
_MOST_SIGNAL = 1e13  # times the noise. A larger mean is rounded by over a 500th of that


def _first(*choices: Any) -> float:
    return float(next(x for x in choices if x is not None))


def _for_arms(problem: Problem, name: str, *choices: Any) -> Float[np.ndarray, " #A"]:
    """The first of the `choices` that is given: one number, or one for each arm."""
    given = next(x for x in choices if x is not None)
    return np.atleast_1d(_checks.for_arms(name, given, _checks.number, problem.model.actions))


def _plain(values: Array) -> PerArm:
    return np.squeeze(values).tolist()


def _retention(forgetting: float) -> Real | None:
    return np.float64(1 - forgetting) if forgetting else None


def _faded(counts: Array, retention: Real | None) -> Array:
    return counts if retention is None else retention * counts


def _needs_coins(problem: Problem) -> bool:
    """Whether a reward can be other than 0 or 1, so that a Beta prior must flip a coin for it."""
    model = problem.model
    problem.rely_on_range()
    return not (isinstance(model, Form) and np.isin(model.outcome_rewards, [0, 1]).all())


def _wins(coins: UInt64[Array, ""] | None, evidence: Evidence) -> Array:
    """A reward r counts as a coin flip that wins with chance r."""
    bar = 0.5 if coins is None else uniform(noise_for(coins, evidence.t))
    return jnp.asarray(evidence.percept.reward > bar)


class Flips(NamedTuple):
    counts: Shaped[Array, " AA"]  # each arm's losses, then each arm's wins
    coins: UInt64[Array, ""] | None  # the stream of the coin flips


class BetaArms(Belief):
    """An independent Beta law on each arm's mean. ρ ranks the arms as their drawn means do."""

    prior: Float[Array, " AA"]  # β for each arm, then α for each arm
    small: bool = static()  # whether one of those is below 1
    flips: bool = static()
    retention: Real | None = None  # the share of its counts that is left after each step, if not 1

    @classmethod
    def of(
        cls,
        problem: Problem,
        alpha: PerArm | None = None,
        beta: PerArm | None = None,
        forgetting: float = 0.0,
    ) -> Self:
        """By default the family's prior, or else the uniform one."""
        stated = problem.environments.stated
        wins = _for_arms(problem, "alpha", alpha, stated.alpha, 1.0)
        losses = _for_arms(problem, "beta", beta, stated.beta, 1.0)
        problem.note(alpha=_plain(wins), beta=_plain(losses))
        prior = np.hstack([np.resize(x, problem.model.actions) for x in (losses, wins)])
        return cls(prior, bool(prior.min() < 1), _needs_coins(problem), _retention(forgetting))

    def start(self, key: Key) -> Flips:
        none = jnp.zeros(len(self.prior), jnp.int32 if self.retention is None else float)
        return Flips(none, word_of(key) if self.flips else None)

    def locate(self, percept: Percept) -> None:
        return None

    def learn(self, knowledge: Flips, evidence: Evidence) -> Flips:
        place = evidence.action + len(self.prior) // 2 * _wins(knowledge.coins, evidence)
        return knowledge._replace(
            counts=count_arm(_faded(knowledge.counts, self.retention), place, 1)
        )

    def draw(self, knowledge: Flips, key: Key) -> Float[Array, " A"]:
        """A Beta draw is X / (X + Y) for two Gamma draws, so it rises with X / Y."""
        shapes = self.prior.astype(jnp.float32) + knowledge.counts.astype(jnp.float32)
        y, x = (log_gammas if self.small else gammas)(key, shapes).reshape(2, -1)
        return x - y if self.small else x / y

    def mean_rewards(self, knowledge: Flips, place: None) -> Float[Array, " A"]:
        losses, wins = (self.prior + knowledge.counts).reshape(2, -1)
        return wins / (losses + wins)

    def arm_laws(self, knowledge: Flips, place: None) -> tuple[Array, Array]:
        """For traces: the posterior mean and standard deviation of each arm's mean."""
        mean = self.mean_rewards(knowledge, place)
        weight = (self.prior + knowledge.counts).reshape(2, -1).sum(0)
        return mean, jnp.sqrt(mean * (1 - mean) / (weight + 1))

    def drawn_means(self, rho: Float[Array, " A"], place: None) -> Float[Array, " A"]:
        """For traces: the arms' means under ρ, in the units of the rewards."""
        return jax.nn.sigmoid(rho) if self.small else rho / (1 + rho)

    def evidence_against(self, knowledge: Flips, leader: Index) -> tuple[Array, Array]:
        """For `TopTwo`: each arm's pulls, and the log-likelihood lost if it equalled `leader`."""

        def fit(losses: Array, wins: Array) -> Array:
            pulls = losses + wins
            return losses * logarithm(losses / pulls) + wins * logarithm(wins / pulls)

        losses, wins = (self.prior + knowledge.counts).reshape(2, -1)
        own, leaders = and_one_of(fit(losses, wins), leader)
        pooled = fit(row_of(losses, leader) + losses, row_of(wins, leader) + wins)
        return losses + wins, leaders + own - pooled

    @property
    def has_private_draws(self) -> bool:
        return self.flips

    def pace(self) -> Pace:
        return Pace(in_lanes=len(self.prior) <= 2 * MOST_ARMS, scratch=24 * len(self.prior))


class ArmTotals(NamedTuple):
    number: Float[Array, " A"]
    total: Float[Array, " A"]  # of their rewards, each less the belief's `origin`


class GaussianArms(Belief):
    """An independent Gaussian law on each arm's mean. ρ is those means, less `origin`.

    With n pulls, the prior's `weight` included, a mean is N(the average reward, `noise`² / n).
    """

    origin: Real
    mean: Float[Array, " #A"]  # of the prior, less `origin`
    weight: Float[Array, " #A"]  # how many pulls the prior is worth
    noise: Float[Array, " #A"]
    arms: int = static()
    retention: Real | None = None  # as in `BetaArms`

    has_private_draws = False

    @classmethod
    def of(
        cls,
        problem: Problem,
        mean: PerArm | None = None,
        scale: PerArm | None = None,
        noise: PerArm | None = None,
        forgetting: float = 0.0,
    ) -> Self:
        """The noise is by default the class's, or half the range of its rewards.

        The prior is by default the family's. Without one it is flat, unless `mean` is given.
        """
        model = problem.model
        units = problem.reward_scale
        stated_noise = units.span / 2 if model.stated_range() or model.stated_noise() else 1.0
        noises = _for_arms(problem, "noise", noise, _plain(stated_noise * problem.noise_shares))
        usual_mean, usual_scale = _prior_of_arms(problem)
        flat = _plain(noises / np.sqrt(_FLAT) if mean is None else noises)
        scales = _for_arms(problem, "scale", scale, usual_scale, flat)
        means = _for_arms(problem, "mean", mean, usual_mean, units.origin if scale is None else 0.0)
        prior = {"mean": _plain(means), "scale": _plain(scales)}
        problem.note(**({"prior": "flat"} if scales.max() > 1e40 else prior), noise=_plain(noises))
        weight = (noises / np.maximum(scales, noises * np.sqrt(_FLAT))) ** 2
        parts = units.origin, means - units.origin, weight, noises, model.actions
        return cls(*parts, _retention(forgetting))

    def start(self, key: Key) -> ArmTotals:
        return ArmTotals(jnp.zeros(self.arms), jnp.zeros(self.arms))

    def locate(self, percept: Percept) -> None:
        return None

    def learn(self, knowledge: ArmTotals, evidence: Evidence) -> ArmTotals:
        arm = evidence.action
        reward = evidence.percept.reward - self.origin
        number, total = (_faded(x, self.retention) for x in knowledge)
        return ArmTotals(count_arm(number, arm, 1.0), count_arm(total, arm, reward))

    def draw(self, knowledge: ArmTotals, key: Key) -> Float[Array, " A"]:
        return self._means(knowledge, normals(key, self.arms))

    def mean_rewards(self, knowledge: ArmTotals, place: None) -> Float[Array, " A"]:
        return self._means(knowledge, jnp.zeros(self.arms))

    def arm_estimates(self, knowledge: ArmTotals, place: Any, key: Key) -> Float[Array, " A"]:
        """An arm that is unheard, under a flat prior, has no mean."""
        has_mean = (knowledge.number > FORGOTTEN) | (self.weight > 2 * _FLAT)
        return jnp.where(has_mean, self.mean_rewards(knowledge, None), jnp.nan)

    def arm_laws(self, knowledge: ArmTotals, place: None) -> tuple[Array, Array]:
        """As in `BetaArms`."""
        mean = self.origin + self.arm_estimates(knowledge, place, None)
        return mean, self.noise / jnp.sqrt(self.weight + knowledge.number)

    def drawn_means(self, rho: Float[Array, " A"], place: None) -> Float[Array, " A"]:
        """An arm that is unheard, under a flat prior, draws no number to speak of."""
        return jnp.where(jnp.abs(rho) < _limits.GAUSSIAN**2, self.origin + rho, jnp.nan)

    def evidence_against(self, knowledge: ArmTotals, leader: Index) -> tuple[Array, Array]:
        """For `TopTwo`: each arm's pulls, and the log-likelihood lost if it tied `leader`."""
        means = self.mean_rewards(knowledge, None)
        pulls = self.weight + knowledge.number
        variances, leaders = and_one_of(self.noise**2 / pulls, leader)
        spread = variances + leaders
        return pulls, (row_of(means, leader) - means) ** 2 / (2 * spread)

    def _means(self, knowledge: ArmTotals, deviations: Array) -> Float[Array, " A"]:
        prior = self.weight, self.weight * self.mean, self.noise
        return _posterior_means(*knowledge, deviations, *prior)

    def pace(self) -> Pace:
        return Pace(in_lanes=self.arms <= MOST_ARMS, scratch=8 * self.arms)


class Averages(GaussianArms):
    """For agents that need only each arm's pulls and its average reward.

    Under late feedback its place is how often each arm has been pulled, heard of or not.
    """

    is_late: bool = static(default=False)

    @classmethod
    def flat(cls, problem: Problem, forgetting: float = 0.0) -> Self:
        parts = problem.reward_scale.origin, np.zeros(1), np.zeros(1), np.ones(1)
        return cls(*parts, problem.model.actions, _retention(forgetting), problem.feedback.is_late)

    def locate(self, percept: Percept) -> Any:
        return jnp.zeros(self.arms) if self.is_late else None

    def track(self, place: Any, t: Index, action: Index, percept: Percept) -> tuple[Any, Evidence]:
        after = count_arm(place, action, 1.0) if self.is_late else None
        return after, Evidence(t, place, action, percept)


@runs_last
def _posterior_means(
    pulls: Array, total: Array, deviations: Array, weight: Array, prior_total: Array, noise: Array
) -> Array:
    n = weight + pulls
    return (prior_total + total + noise * jnp.sqrt(n) * deviations) / n


def _prior_of_arms(problem: Problem) -> tuple[Any, Any]:
    """The mean and the standard deviation that a random family gives each arm's mean."""
    model = problem.model
    alpha, beta, _, mean, scale = problem.environments.stated
    if alpha and beta:
        means = alpha / (weight := np.add(alpha, beta))
        return means, np.sqrt(means * (1 - means) / (weight + 1))
    if scale and has(model, "arm_features"):  # fresh features have a length of about 1
        return mean, _plain(scale * np.linalg.norm(getattr(model, "features", [[1]]), axis=1))
    return mean, scale


class Regression(NamedTuple):
    """θ is N(`mean`, `root` `root`ᵀ). Kept as a root, the covariance cannot turn indefinite."""

    mean: Float[Array, " D"]
    root: Float[Array, "D D"]


class LinearWeights(Belief):
    """A Gaussian law on θ, where an arm with features x has the mean x·θ. ρ is θ."""

    model: Model
    scale: Real
    noise: Real
    dimension: int = static()

    has_private_draws = False

    @classmethod
    def of(cls, problem: Problem, scale: float | None = None, noise: float | None = None) -> Self:
        """The belief for `problem`. `scale` and `noise` are by default the class's, or else 1."""
        model = jax.tree.map(jnp.asarray, problem.model)  # a traced index cannot read NumPy's
        features = np.asarray(model.arm_features(model.reset(0, jax.random.key(0))[1].state))
        if features.ndim != 2 or len(features) != model.actions:
            shape = list(features.shape)
            raise InputError(f"the arms' features have shape {shape}; it must be [A, D]")
        dimension = features.shape[1]
        _limits.check_entries("a few dozen runs' posteriors", 64, dimension, dimension)
        scale = _first(scale, problem.environments.stated.scale, 1.0)
        noise = _first(noise, model.stated_noise(), 1.0)
        if (signal := scale * np.linalg.norm(features, axis=1).max() / noise) > _MOST_SIGNAL:
            raise InputError(
                f"scale × the length of the features is {signal:.3g} times noise, and float64 "
                f"keeps the posterior right only up to {_MOST_SIGNAL:g} times; lower scale, raise "
                "noise, or centre the features"
            )
        problem.note(scale=scale, noise=noise)
        return cls(problem.model, np.float64(scale), np.float64(noise), dimension)

    def features(self, state: Any) -> Float[Array, "A D"]:
        return jnp.asarray(self.model.arm_features(state))

    def start(self, key: Key) -> Regression:
        return Regression(jnp.zeros(self.dimension), self.scale * jnp.eye(self.dimension))

    def learn(self, knowledge: Regression, evidence: Evidence) -> Regression:
        x = row_of(self.features(evidence.place), evidence.action)
        return Regression(*regressed(*knowledge, x, evidence.percept.reward, self.noise))

    def draw(self, knowledge: Regression, key: Key) -> Float[Array, " D"]:
        return knowledge.mean + times_vector(knowledge.root, normals(key, self.dimension))

    def arm_means(self, rho: Float[Array, " D"], place: Any, t: Index) -> Float[Array, " A"]:
        return self.model.only_permitted(times_vector(self.features(place), rho), place)

    def mean_rewards(self, knowledge: Regression, place: Any) -> Float[Array, " A"]:
        return self.arm_means(knowledge.mean, place, 0)

    def deviations(self, knowledge: Regression, place: Any) -> Float[Array, " A"]:
        """The standard deviation of each arm's mean."""
        return lengths(self.features(place), knowledge.root)

    def arm_laws(self, knowledge: Regression, place: Any) -> tuple[Array, Array]:
        """As in `BetaArms`."""
        return self.mean_rewards(knowledge, place), self.deviations(knowledge, place)

    def drawn_means(self, rho: Float[Array, " D"], place: Any) -> Float[Array, " A"]:
        return self.arm_means(rho, place, 0)

    def pace(self) -> Pace:
        small = self.model.actions <= MOST_ARMS and self.dimension <= MOST_FEATURES
        return Pace(in_lanes=small, scratch=8 * self.model.actions)


def shows_arms(belief: object) -> TypeGuard[BetaArms | GaussianArms | LinearWeights]:
    """Whether a trace can show each arm's posterior, and the means that were drawn."""
    return any(is_plain(belief, kind) for kind in (BetaArms, GaussianArms, LinearWeights))


class Moves(NamedTuple):
    counts: Int[Array, " SAS"]
    sums: tuple[Float[Array, " SA"], ...]  # wins; or rewards less the prior mean, and their squares
    coins: UInt64[Array, ""] | None  # the stream of the coin flips


class DirichletMdp(Belief):
    """A Dirichlet law on each row of transitions, and a Beta or Normal-Gamma on each reward."""

    concentration: Real
    # α and β, for all actions or for each; or the mean, its count, and the shape and rate
    reward_prior: Float[Array, "K columns"]
    units: RewardScale  # of the rewards that `reward_prior` is about
    shape: tuple[int, int, int] = static()  # S, A and S
    flips: bool = static()

    @classmethod
    def of(
        cls,
        problem: Problem,
        concentration: float | None = None,
        normal_gamma: bool = False,
        parameters: Sequence[float] | None = None,
    ) -> Self:
        """By default the family's prior. Without one: 1 / S, and Beta(1, 1) or [0, 1, 1, 1].

        That Normal-Gamma is for rewards moved onto [0, 1]. Given `parameters` are in their units.
        """
        states, actions = problem.allowed.shape
        stated = problem.environments.stated
        _limits.check_entries("a few hundred runs' counts", 256, states, actions, states)
        weight = _first(concentration, stated.concentration, 1 / states)
        if not normal_gamma:
            units = RewardScale(*np.arange(2.0))
            prior = np.array(
                parameters or np.broadcast_arrays(stated.alpha or 1.0, stated.beta or 1.0)
            )
        else:
            units = problem.reward_scale
            prior = np.array(parameters or [0.0, 1.0, 1.0, 1.0])
            if problem.model.stated_noise():  # whose origin comes from the class's means
                units = units._replace(origin=np.float64(np.mean(stated.mean or 0.0)))
            if parameters:
                prior[0], prior[3] = units(prior[0]), prior[3] / units.span**2
        problem.note(concentration=weight, reward_prior="normal_gamma" if normal_gamma else "beta")
        flips = not normal_gamma and _needs_coins(problem)
        return cls(
            np.float64(weight),
            prior.reshape(len(prior), -1),
            units,
            (states, actions, states),
            flips,
        )

    def start(self, key: Key) -> Moves:
        states, actions, _ = self.shape
        sums = (jnp.zeros(states * actions),) * (len(self.reward_prior) // 2)
        counts = jnp.zeros(states * actions * states, jnp.int32)
        return Moves(counts, sums, word_of(key) if self.flips else None)

    def locate(self, percept: Percept) -> Index:
        return seen_state(percept, self.shape[0])

    def learn(self, knowledge: Moves, evidence: Evidence) -> Moves:
        states, actions, _ = self.shape
        percept = evidence.percept
        pair = evidence.place * actions + evidence.action
        if len(self.reward_prior) == 2:
            terms = [_wins(knowledge.coins, evidence).astype(float)]
        else:
            excess = self.units(percept.reward) - self.reward_prior[0, 0]
            terms = [excess, excess**2]
        arrived = 0 if states == 1 else percept.observation
        sums = tuple(count(x, pair, term) for x, term in zip(knowledge.sums, terms, strict=True))
        return Moves(count(knowledge.counts, pair * states + arrived, 1), sums, knowledge.coins)

    def draw(self, knowledge: Moves, key: Key) -> DrawnMdp:
        moves = knowledge.counts.reshape(self.shape)
        visits = moves.sum(axis=-1)
        probs = dirichlet(split(key, 0), self.concentration + moves)
        total, *squares = (x.reshape(visits.shape) for x in knowledge.sums)
        if not squares:
            flips = self.reward_prior.T[None] + jnp.stack([total, visits - total], axis=-1)
            return DrawnMdp(probs, dirichlet(split(key, 1), flips)[..., 0])
        mean, weight, shape, rate = self.reward_prior[:, 0]
        weight += visits
        rate += (squares[0] - total**2 / weight) / 2
        precision = jnp.exp(log_gammas(split(key, 1), shape + visits / 2).astype(float)) / rate
        spread = jnp.minimum(1 / jnp.sqrt(weight * precision), 1e150)  # a tiny shape underflows
        return DrawnMdp(probs, mean + total / weight + spread * normal(split(key, 2), visits.shape))

    def mean_rewards(self, knowledge: Moves, place: Index) -> Float[Array, " A"]:
        """Each action's posterior mean reward in the state `place`, in the `units`."""
        visits = knowledge.counts.reshape(self.shape)[place].sum(axis=-1)
        total = knowledge.sums[0].reshape(self.shape[:2])[place]
        if len(self.reward_prior) == 2:
            return (self.reward_prior[0] + total) / (self.reward_prior.sum(axis=0) + visits)
        mean, weight, *_ = self.reward_prior
        return mean + total / (weight + visits)

    @property
    def has_private_draws(self) -> bool:
        return self.flips

    def pace(self) -> Pace:
        return Pace(scratch=12 * int(np.prod(self.shape)))

"""Posterior sampling for MDPs, with conjugate priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._numerics._draws import normal
from gril_jax._numerics._gamma import dirichlet, log_gammas
from gril_jax._numerics._records import Array, Flag, Index, Real, count, pick, static
from gril_jax._numerics._streams import Key, split, uniform
from gril_jax._numerics._timelines import Fixed, Series
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, shown
from gril_jax.agents._conjugate import require_unit_rewards
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent
from gril_jax.discounts._epochs import Epoch, Tolerance, as_tolerance
from gril_jax.envs._contracts._model import Percept
from gril_jax.envs._forms._mdps import Mdps, stand_ins
from gril_jax.planning._tabular._sampled import DiscountedSweeps, Sweep, optimal_policy

_PARAMETERS = {
    "beta": {"alpha": 1.0, "beta": 1.0},
    "normal_gamma": {"mean": 0.0, "count": 1.0, "shape": 1.0, "rate": 1.0},
}


@dataclass(frozen=True, kw_only=True)
class Psrl(Agent):
    """At each episode's start, draw an MDP, and follow its undiscounted optimal policy.

    On a class without episodes it follows the discounted optimal policy, for `Thompson`'s epochs.

    Args:
        concentration: of the Dirichlet prior on each row of transitions; 1 / S by default.
        reward_prior: on each state and action's mean reward. "beta" counts a reward r as a coin
            flip that wins with chance r; "normal_gamma" takes any rewards.
        reward_parameters: [alpha, beta], by default [1, 1]; or the Normal-Gamma's [mean, count,
            shape, rate], by default [0, 1, 1, 1].
        epsilon: ε_t, as for `Thompson`. Only a class without episodes uses it.
    """

    concentration: float | None = None
    reward_prior: str = "beta"
    reward_parameters: Sequence[float] | None = None
    epsilon: Tolerance | Mapping[str, float] | None = None
    kind = "psrl"
    forms = ("mdps",)

    def __post_init__(self) -> None:
        if self.concentration is not None:
            self._store(concentration=_checks.shape("concentration", self.concentration))
        usual = _PARAMETERS[_checks.choice("reward_prior", self.reward_prior, _PARAMETERS)]
        given = [*usual.values()] if self.reward_parameters is None else self.reward_parameters
        values = _checks.rewards("reward_parameters", given, "K").tolist()
        if len(values) != len(usual):
            raise InputError(
                f"reward_parameters is {shown(given)}; it must list {', '.join(usual)}"
            )
        for name, value in zip(usual, values, strict=True):
            if name != "mean":
                _checks.shape(f"the {name} in reward_parameters", value)
        self._store(reward_parameters=tuple(values), epsilon=as_tolerance(self.epsilon))

    def prepare(self, problem: Problem) -> "PsrlActor":
        form, flips = cast(Mdps, problem.form), self.reward_prior == "beta"
        if flips:
            require_unit_rewards(form, 'use reward_prior = "normal_gamma"')
        if rows := form.episode_length:
            _limits.check_entries("a few hundred runs' policies", 256, rows, form.states)
            epochs = problem.epochs(length=rows)
            sweep: Series[Sweep] = Fixed(Sweep(1 / np.arange(rows, 0, -1), np.int32(rows)))
        else:
            epochs = problem.epochs(self.epsilon)
            sweeps = DiscountedSweeps(problem.discount, epochs, problem.last)
            _limits.check_entries("a few hundred runs' policies", 256, sweeps.rows, form.states)
            problem.note(discount_mass_left_out=sweeps.bound)
            rows, sweep = sweeps.rows, sweeps
        shape = (form.states, form.actions, form.states)
        _limits.check_entries("a few hundred runs' counts", 256, *shape)
        prior = np.full(shape, self.concentration or 1 / form.states)
        problem.note(epochs=epochs.count(problem.steps))
        parameters = np.array(self.reward_parameters)
        copies = None if form.allowed is None else stand_ins(problem.allowed)
        return PsrlActor(prior, parameters, epochs, sweep, rows, flips, copies)


class Evidence(NamedTuple):
    state: Index
    moves: Int[Array, " SAS"]
    sums: tuple[Float[Array, " SA"], ...]  # wins; or rewards less the prior mean, and squares
    coin: Real  # a reward above this wins
    policy: Int[Array, " WS"]


class PsrlActor(Actor):
    prior: Float[Array, "S A S"]
    parameters: Float[Array, " K"]
    epochs: Series[Epoch]
    sweep: Series[Sweep]
    rows: int = static()  # W, the steps that a policy tells apart
    flips: bool = static()
    stand_ins: Int[Array, "S A"] | None = None  # for the actions that are not allowed

    def start(self, percept: Percept, key: Key) -> Evidence:
        states, actions, _ = self.prior.shape
        return Evidence(
            state=percept.state,
            moves=jnp.zeros(self.prior.size, jnp.int32),
            sums=(jnp.zeros(states * actions),) * (1 if self.flips else 2),
            coin=jnp.float64(0),
            policy=jnp.zeros(self.rows * states, np.min_scalar_type(actions)),
        )

    def due(self, memory: Evidence, t: Index) -> Flag:
        return self.epochs.at(t).start == t

    def resample(self, memory: Evidence, t: Index, key: Key) -> Evidence:
        probs, reward = self.draw(memory, key)
        if self.stand_ins is None:
            policy = optimal_policy(probs, reward, self.sweep.at(t), self.rows)
        else:
            states = np.arange(len(self.prior))
            probs, reward = (pick(x, states[:, None], self.stand_ins) for x in (probs, reward))
            policy = optimal_policy(probs, reward, self.sweep.at(t), self.rows)
            policy = pick(self.stand_ins, states, policy).astype(policy.dtype)
        return memory._replace(policy=policy.ravel())

    def draw(self, memory: Evidence, key: Key) -> tuple[Array, Array]:
        """Transitions `[S, A, S]` and mean rewards `[S, A]` from the posterior."""
        moves = memory.moves.reshape(self.prior.shape)
        visits, probs = moves.sum(axis=-1), dirichlet(split(key, 0), self.prior + moves)
        total, *squares = (x.reshape(visits.shape) for x in memory.sums)
        if self.flips:
            seen = jnp.stack([total, visits - total], axis=-1)
            return probs, dirichlet(split(key, 1), self.parameters[None, None] + seen)[..., 0]
        mean, weight, shape, rate = self.parameters
        weight += visits
        rate += (squares[0] - total**2 / weight) / 2
        precision = jnp.exp(log_gammas(split(key, 1), shape + visits / 2).astype(float)) / rate
        noise = normal(split(key, 2), visits.shape)
        spread = jnp.minimum(1 / jnp.sqrt(weight * precision), 1e150)  # a tiny shape underflows
        return probs, mean + total / weight + spread * noise

    def act(self, memory: Evidence, t: Index, key: Key) -> tuple[Evidence, Index]:
        row = jnp.minimum(t - self.epochs.at(t).start, self.rows - 1)
        action = pick(memory.policy, row * len(self.prior) + memory.state)
        return memory._replace(coin=uniform(key)), action.astype(jnp.int32)

    def observe(self, memory: Evidence, t: Index, action: Index, percept: Percept) -> Evidence:
        states, actions, _ = self.prior.shape
        pair, excess = memory.state * actions + action, percept.reward - self.parameters[0]
        terms = [jnp.float64(percept.reward > memory.coin)] if self.flips else [excess, excess**2]
        return memory._replace(
            state=percept.state,
            moves=count(memory.moves, pair * states + percept.observation, 1),
            sums=tuple(count(x, pair, term) for x, term in zip(memory.sums, terms, strict=True)),
        )

    @property
    def scratch(self) -> int:
        return 12 * int(self.prior.size)

"""Thompson sampling on a class that is given only by maps from histories to states.

Such a map is a *representation*, and its states are *contexts*. There are K of them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, Integer

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._checks import checked
from gril_jax._base._errors import InputError, shown
from gril_jax._base._records import Record, size_along
from gril_jax._fast._elementary import log_of_costly
from gril_jax._fast._gamma import dirichlet
from gril_jax._fast._lanes import computed_once, only_if
from gril_jax._fast._random import Key, split
from gril_jax._fast._vectors import count, from_top, select
from gril_jax._fast._weighted import draw_member
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Conditions, Pace
from gril_jax.agents._sampling._sampler import Belief, Sample, Sampler, Use
from gril_jax.agents._sampling._schedules import InEpochs, seen_state
from gril_jax.agents._sampling._uses import Replan
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._forms._model import Percept, Percepts
from gril_jax.planning._tabular._sampled import DrawnMdp

_DEPTH = 3
_MOST_REPRESENTATIONS = 32
MOST_COUNTS = _limits.ENTRIES // 256  # of one run, so that a few hundred fit in memory


def _tables(name: str, given: Any) -> tuple[Any, ...]:
    """Check a user's `representations`, and give them as nested tuples, which are plain data."""
    is_list = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4
    if not (is_list and 0 < len(given) <= _MOST_REPRESENTATIONS):
        rule = f"it must list 1 to {_MOST_REPRESENTATIONS} tables next_state[S, A, E]"
        raise InputError(f"{name} is {shown(given)}; {rule}")
    checked_tables = []
    for k, table in enumerate(given):
        states = len(_checks.real(f"{name}[{k}]", table, "S A E"))
        rows = _checks.integers(f"{name}[{k}]", table, "S A E", low=0, high=states - 1).tolist()
        checked_tables.append(tuple(tuple(map(tuple, row)) for row in rows))
    return tuple(checked_tables)


@dataclass(frozen=True, kw_only=True)
class ContextPsrl(Agent):
    """Thompson sampling that is told neither the class nor the state.

    Representation k has as its state the last k pairs of action and percept, and a prior weight in
    proportion to 2⁻ᵏ. Each epoch draws k, then its probabilities, and follows their discounted
    optimal policy. It takes from the class only the actions, the percepts and their rewards.

    Args:
        depth: the largest k; by default 3. Pairs before step 1 count as action 0 and percept 0.
        concentration: of the Dirichlet prior on the next percept, in each state and action.
        epsilon: ε_t, as for `Thompson`.
        representations: in place of `depth`, a table `next_state[S, A, E]` for each k, which starts
            in state 0. A machine's percepts have their own numbers. Those of an MDP or a POMDP are
            its pairs of observation and reward, sorted.
    """

    depth: int | None = checked(None, _checks.integer, 0, _MOST_REPRESENTATIONS - 1)
    concentration: float = checked(0.5, _checks.shape)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)
    representations: Any = checked(None, _tables)

    kind = "context_psrl"
    needs = (_needs.outcomes, _needs.percepts_alone)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.depth is not None and self.representations is not None:
            raise InputError("depth and representations both give the states; give one of them")

    def prepare(self, problem: Problem) -> Sampler:
        alphabet = Alphabet.of(problem)
        tables = self._next_states(alphabet.actions, alphabet.size)
        problem.note(percepts=alphabet.size, contexts=[len(table) for table in tables])
        schedule = InEpochs.of(problem, self.epsilon)
        plans = tuple(Replan.of(problem, schedule, x, states=len(x)) for x in tables)
        belief = Representations(tables, alphabet, np.float64(self.concentration))
        return Sampler(belief, schedule, PlanInContexts(plans))

    def _next_states(self, actions: int, percepts: int) -> tuple[Int[np.ndarray, "_ A E"], ...]:
        if self.representations is None:
            return _suffixes(_DEPTH if self.depth is None else self.depth, actions, percepts)
        tables = tuple(np.array(table, np.int32) for table in self.representations)
        for k, table in enumerate(tables):
            if table.shape != (shape := (len(table), actions, percepts)):
                raise _checks.wrong_shape(f"representations[{k}]", table, "S A E", shape)
        if (size := sum(table.size for table in tables)) > MOST_COUNTS:
            raise InputError(f"representations has {size:,} entries; the limit is {MOST_COUNTS:,}")
        return tables


def _suffixes(depth: int, actions: int, percepts: int) -> tuple[Int[np.ndarray, "_ A E"], ...]:
    """For each k up to `depth`, the table whose state has the last k pairs as its digits."""
    pairs = actions * percepts
    fits = [k for k in range(depth + 1) if pairs ** (k + 1) <= MOST_COUNTS]
    if depth not in fits:
        cause = "percepts" if percepts >= actions else "actions"
        raise InputError(
            f"depth {depth} gives ({actions:,} actions × {percepts:,} percepts)^{depth} contexts, "
            f"and the limit is {MOST_COUNTS // pairs:,}; the largest factor is the {cause}. "
            + (f"Use depth = {fits[-1]}, or give representations" if fits else "Use another agent")
        )
    moves = (np.arange(pairs ** (k + 1), dtype=np.int32) % pairs**k for k in fits)
    return tuple(table.reshape(-1, actions, percepts) for table in moves)


class Alphabet(Record):
    """The E percepts of a class, numbered in the order of their observations and rewards."""

    numbers: Int[Array, "S A B"]  # of the class's outcomes
    rewards: Float[Array, " E"]  # moved onto [0, 1]

    actions = size_along("numbers", 1)
    size = size_along("rewards", 0)

    @classmethod
    def of(cls, problem: Problem) -> Self:
        observation, reward, _ = cast(Percepts, problem.form.percepts())
        # Rows are sorted, so the least percept comes first or not at all. Later it only pads a row.
        is_real = (observation > 0) | (reward > np.nanmin(reward))
        is_real[..., 0] = True
        pairs = np.stack([observation[is_real], reward[is_real]], axis=1)
        percepts, places = np.unique(pairs, axis=0, return_inverse=True)
        numbers = np.zeros(is_real.shape, np.int32)
        numbers[is_real] = places
        return cls(numbers, np.asarray(problem.reward_scale(percepts[:, 1])))

    def state(self, percept: Percept) -> Index:
        """Of an MDP, which tells what percept the next outcome is."""
        return seen_state(percept, len(self.numbers))

    def number(self, state: Index, action: Index, percept: Percept) -> Index:
        return computed_once(pick(self.numbers, state, action, percept.outcome))


class Contexts(NamedTuple):
    each: tuple[Index, ...]  # each representation's context
    state: Index  # of an MDP, only to tell which percept an outcome is


class ContextCounts(NamedTuple):
    log_weights: Float[Array, " K"]  # the log of the prior times the marginal likelihood
    moves: tuple[Int[Array, " SAE"], ...]
    visits: tuple[Int[Array, " SA"], ...]


class Representations(Belief):
    """A weight for each representation, and its counts. ρ is the index of one."""

    next_state: tuple[Int[Array, "_ A E"], ...]  # each representation has its own number of rows
    alphabet: Alphabet
    concentration: Real

    has_private_draws = False

    def start(self, key: Key) -> ContextCounts:
        moves = tuple(jnp.zeros(x.size, jnp.int32) for x in self.next_state)
        visits = tuple(x[:: self.alphabet.size] for x in moves)
        return ContextCounts(-math.log(2) * jnp.arange(len(moves)), moves, visits)

    def locate(self, percept: Percept) -> Contexts:
        first = (jnp.int32(0),) * len(self.next_state)
        return Contexts(first, self.alphabet.state(percept))

    def track(self, place: Contexts, t: Index, action: Index, percept: Percept) -> tuple[Any, Any]:
        """The evidence is each representation's context and action, and the percept."""
        seen = self.alphabet.number(place.state, action, percept)
        pairs = tuple(context * self.alphabet.actions + action for context in place.each)
        after = (pick(x, s, action, seen) for x, s in zip(self.next_state, place.each, strict=True))
        return Contexts(tuple(after), self.alphabet.state(percept)), (pairs, seen)

    def learn(self, knowledge: ContextCounts, evidence: tuple[Any, Index]) -> ContextCounts:
        """Count the percept, and weigh each representation by its chance (n + c) / (N + E c)."""
        pairs, seen = evidence
        size = self.alphabet.size
        c = self.concentration
        moves = []
        visits = []
        chances = []
        for pair, by_percept, by_pair in zip(pairs, *knowledge[1:], strict=True):
            # Counts are read after they are written, since XLA would otherwise copy them.
            moves.append(count(by_percept, pair * size + seen, 1))
            visits.append(count(by_pair, pair, 1))
            n = pick(moves[-1], pair * size + seen) - 1
            total = pick(visits[-1], pair) - 1
            chances.append((n + c) / (total + size * c))
        logs = knowledge.log_weights + log_of_costly(jnp.stack(chances))
        return ContextCounts(logs, tuple(moves), tuple(visits))

    def draw(self, knowledge: ContextCounts, key: Key) -> Index:
        return draw_member(key, from_top(knowledge.log_weights))

    def blank_draw(self) -> Index:
        return jnp.int32(0)

    def mdp(self, moves: Int[Array, " SAE"], key: Key) -> DrawnMdp:
        """A draw from the posterior of the representation that has these counts."""
        counts = moves.reshape(-1, self.alphabet.actions, self.alphabet.size)
        probs = dirichlet(key, self.concentration + counts)
        return DrawnMdp(probs, probs @ self.alphabet.rewards)

    def pace(self) -> Pace:
        size = sum(table.size for table in self.next_state)
        return Pace(idle=4 * size, scratch=size // 8)  # an eighth of the runs plan at a time


def representation_weights(memory: Any) -> Float[Array, " K"] | None:
    """From the memory that metrics get: the posterior over representations, if it has one."""
    has_them = isinstance(getattr(memory, "belief", None), Representations)
    return jax.nn.softmax(memory.knowledge.log_weights) if has_them else None


class PlanInContexts(Use):
    """ρ is a representation. Draw its probabilities, and plan for them alone."""

    plans: tuple[Replan, ...]

    def start(self) -> tuple[Index, Array]:
        return jnp.int32(0), max((plan.start() for plan in self.plans), key=len)

    def adopt(self, memory: Sample, rho: Index, t: Index, key: Key) -> tuple[Index, Array]:
        policy = memory.policy[1]
        for k, (plan, moves) in enumerate(zip(self.plans, memory.knowledge.moves, strict=True)):
            policy = only_if(rho == k, _planned, (memory.belief, plan, t), policy, moves, key)
        return rho, policy

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        rho, policy = memory.policy
        contexts = memory.place.each
        places = [
            jnp.asarray(plan.place(t, x)) for plan, x in zip(self.plans, contexts, strict=True)
        ]
        return pick(policy, select(places, rho)).astype(jnp.int32)

    def specialised(self, conditions: Conditions) -> Use:
        return PlanInContexts(tuple(plan.specialised(conditions) for plan in self.plans))


def _planned(shared: Any, policy: Integer[Array, " W"], moves: Array, key: Key) -> Array:
    belief, plan, t = shared
    planned = plan.policy_for(belief.mdp(moves, split(key, 0)), t, split(key, 1), mixes=True)
    return jnp.asarray(policy).at[: len(planned)].set(planned)

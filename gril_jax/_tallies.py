"""Tallies: what a kernel carries through a run in order to measure it.

They stand below `planning`, so that each kind of optimum can bring its own estimator of regret.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from gril_jax._base._arrays import NEVER, Array, Flag, Index, Real, flat_index, pick, size_of
from gril_jax._base._errors import InputError
from gril_jax._base._records import Record
from gril_jax._base._timelines import HostSeries, Pieces
from gril_jax._fast._random import Key
from gril_jax._fast._vectors import count, count_arm
from gril_jax.envs._forms._model import Model, Percept, World, is_bandit, state_in
from gril_jax.envs._forms._tabular import Tabular

Count: TypeAlias = Any  # what a tally carries for one run: a pytree of arrays
Memory: TypeAlias = Any  # what an agent carries for one run: a pytree of arrays of fixed shapes

_WINDOW_BYTES = 2**20


class Step(NamedTuple):
    """One step of one run."""

    t: Index  # counted from 1
    truth: Index
    world: World  # before the action
    action: Index
    percept: Percept
    reward: Real  # even if the percept hides it
    after: World
    memory: Memory  # the agent's, after the percept
    resampled: Flag  # whether the agent did so before this step
    truths: Model | None = None  # from which `means` and `gap` follow
    acted_on: Memory = None  # the agent's memory before the action

    @property
    def state(self) -> Any:
        """The truth's, before the action, hidden or not."""
        return state_in(self.world)

    @property
    def observation(self) -> Any:
        return self.percept.observation

    @property
    def means(self) -> Float[Array, " A"]:
        """On a bandit: each arm's mean reward at this step."""
        return arm_means(require_arms(self.truths), self.truth, self.world, self.t)

    @property
    def gap(self) -> Real:
        """On a bandit: the best mean less that of the action."""
        return arm_gap(require_arms(self.truths), self.truth, self.world, self.t, self.action)


def require_arms(model: Model | None) -> Model:
    one_state = isinstance(model, Tabular) and model.states == 1
    if model is None or not (one_state or is_bandit(model)):
        raise InputError("it needs the arms' means, which only a metric on a bandit has")
    return model


def arm_means(model: Any, truth: Index, world: World, t: Index) -> Float[Array, " A"]:
    if is_bandit(model):
        arms = jnp.arange(model.actions, dtype=jnp.int32)
        return jax.vmap(lambda arm: model.expected_reward(truth, world, t, arm))(arms)
    probs, _, reward = model.mdp(truth, model.phase(truth, t), 0)
    return jnp.sum(probs * reward, axis=-1)


def arm_gap(model: Any, truth: Index, world: World, t: Index, arm: Index) -> Real:
    """The best mean reward minus that of `arm`. A difference of mere rounding counts as 0."""
    if is_bandit(model):
        return model.action_gap(truth, world, t, arm)
    means = arm_means(model, truth, world, t)
    gap = jnp.max(means) - pick(means, arm)
    return jnp.where(gap > 1e-15 * jnp.abs(jnp.max(means)), gap, 0)


class CountedSteps(NamedTuple):
    """Consecutive steps on an MDP, summarised by how often each outcome occurred."""

    counts: Int[Array, "S A B"]
    last: Step  # the final step, with `memory` None
    # Given a mask over outcomes [S, A, B]: the first step that had one of them, or `NEVER`.
    first: Callable[[Array], Index]


class Tally(Record, ABC):
    """A metric made ready for one agent: arrays in its fields, and pure methods for one run.

    What it carries from step to step is its *count*, which may be any pytree of arrays.
    """

    # A built-in tally must set this if it reads `step.action`, or a refuted member's state. Unless
    # some tally does, an agent takes the first of identical actions in place of a random one, and
    # stops following refuted members. A user's tally is assumed to need both.
    needs_full_state: ClassVar[bool] = False
    may_be_skimmed: ClassVar[bool] = False  # whether `Kernel.skim` leaves it unread

    def start(self, world: World) -> Count:
        """The count before the first step."""
        return None

    def given_key(self, count: Count, key: Key) -> Count:
        """The first count, for a tally that needs random numbers. The key is the run's own."""
        return count

    def resampled(self, count: Count, t: Index, memory: Memory) -> Count:
        """The count after the agent has resampled, before step `t`."""
        return count

    def update(self, count: Count, step: Step) -> Count:
        """The count after `step`."""
        return count

    def for_reading(self, t: Index, runs: int) -> "Tally":
        """A tally that reads the same after step `t`, with work done that so many `runs` share."""
        return self

    @abstractmethod
    def read(self, count: Count, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        """The metric's values after step `t`, by the names of its columns."""


class Absorbing(Tally):
    """A tally that can be updated from counts of outcomes, so the fastest kernels stay usable."""

    def absorb(self, count: Count, steps: CountedSteps) -> Count:
        """The same result as calling `update` on each of the `steps`."""
        return count


class KahanSum(NamedTuple):
    """Kahan's compensated sum. A plain one of 10⁹ equal rewards drifts by whole units."""

    value: Float[Array, "..."]
    excess: Float[Array, "..."]

    @classmethod
    def zeros(cls, number: int) -> tuple["KahanSum", ...]:
        """A tuple of `number` empty sums, which is faster than one sum of short vectors."""
        return (cls(jnp.zeros(()), jnp.zeros(())),) * number

    def add(self, term: Array | float) -> "KahanSum":
        term = term - self.excess
        value = self.value + term
        return KahanSum(value, jnp.where(jnp.isfinite(value), (value - self.value) - term, 0))


class OutcomeCounts(Absorbing):
    """Counts each (phase, state, action, outcome). A subclass's `read` works from the counts."""

    form: Tabular

    def start(self, world: World) -> Int[Array, " PSAB"]:
        return jnp.zeros(self.form.probs[0].size, jnp.int32)

    def update(self, counts: Int[Array, " PSAB"], step: Step) -> Int[Array, " PSAB"]:
        phase = self.form.phase(step.truth, step.t)
        outcome = (phase, step.world, step.action, step.percept.outcome)
        add = count_arm if self.form.states == 1 else count
        return add(counts, flat_index(self.form.probs.shape[1:], *outcome), 1)

    def absorb(self, counts: Int[Array, " PSAB"], steps: CountedSteps) -> Int[Array, " PSAB"]:
        return counts + steps.counts.ravel()


class AtCheckpoints(HostSeries[Any]):
    """Arrays with a row for each checkpoint. Step t reads the row of the first checkpoint ≥ t."""

    def __init__(self, checkpoints: Int[np.ndarray, " C"], rows: Any) -> None:
        self.checkpoints, self.rows = checkpoints, rows

    def window(self, t: int) -> tuple[Pieces[Any], int]:
        """Up to 64 rows, padded to a fixed number so that other checkpoints need no recompiling."""
        row_bytes = size_of(self.rows) / len(self.checkpoints)
        width = int(np.clip(_WINDOW_BYTES // row_bytes, 1, 64))
        first = int(np.searchsorted(self.checkpoints[:-1], t))
        places = np.minimum(first + np.arange(width), len(self.checkpoints) - 1)
        ends = np.append(self.checkpoints[:-1] + 1, NEVER)[places]
        return Pieces(ends, jax.tree.map(lambda table: table[places], self.rows)), int(ends[-1])

    def whole(self, last: int) -> Pieces[Any]:
        return Pieces(self.checkpoints + 1, self.rows)


def truth_slots(truths: Int[np.ndarray, " T"], members: int) -> Int[np.ndarray, " M"]:
    """Each member's index among the sorted `truths`, for tables that have a row for each truth."""
    return np.searchsorted(truths, np.arange(members)).astype(np.int32)

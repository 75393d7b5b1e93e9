"""Kernels for MDPs, where the counts of outcomes fix the posterior and most metrics."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, Int, UInt64

from gril_jax._kernels._reference import Kernel, Run, Setup, StandIn, StandingIn
from gril_jax._numerics._records import NEVER, Array, Flag, Index, count, flat_index, pick, static
from gril_jax._numerics._streams import Key, noise_for
from gril_jax._numerics._timelines import Series
from gril_jax._numerics._vectors import kept
from gril_jax.agents._informed import InformedActor, Knowledge
from gril_jax.agents._posterior import Misses, Posterior
from gril_jax.agents._protocol import Memory
from gril_jax.agents._thompson import Sample, ThompsonActor
from gril_jax.discounts._epochs import Epoch
from gril_jax.envs._contracts._model import Percept
from gril_jax.envs._forms._mdps import Mdps, plain_mdps
from gril_jax.metrics._protocol import Absorbing, Stretch, Tally
from gril_jax.metrics._sums import step_to
from gril_jax.planning._plan import Plan

IMPOSSIBLE = -1e200  # stands for log 0 in a product with counts, where 0 × −∞ would be NaN


class TableActor(StandIn):
    """A stand-in that keeps to a policy, and learns from counts."""

    plan: Plan

    @abstractmethod
    def epoch_end(self, t: Index) -> Index:
        """The first step after `t` at which it is due, which is the same in every run."""

    @abstractmethod
    def followed(self, memory: Memory) -> Index:
        """The member whose policy it keeps to."""

    @abstractmethod
    def absorb(self, memory: Memory, counts: Int[Array, " SAB"], state: Index) -> Memory:
        """The memory that `observe` would give after these outcomes, which end in `state`."""


class Seen(NamedTuple):
    evidence: Int[Array, " C"]  # how often each row of `log_probs` has applied
    state: Index
    member: Index


class CountingThompson(TableActor):
    """Keeps counts in place of the posterior, which it works out afresh for each draw."""

    rows: Int[Array, "S A B"]  # of `log_probs`, for each outcome
    log_probs: Float[Array, "C M"]
    log_prior: Float[Array, " M"]
    epochs: Series[Epoch]
    forgiving: bool = static()

    @classmethod
    def of(cls, actor: ThompsonActor, forgiving: bool) -> Self:
        form = cast(Mdps, actor.model)
        with np.errstate(divide="ignore"):
            log_probs, log_prior = np.maximum(form.log_probs, IMPOSSIBLE), np.log(actor.prior)
        return cls(actor.plan, form.evidence, log_probs, log_prior, actor.epochs, forgiving)

    def start(self, percept: Percept, key: Key) -> Seen:
        return Seen(jnp.zeros(len(self.log_probs), jnp.int32), percept.state, jnp.int32(0))

    def due(self, memory: Seen, t: Index) -> Flag:
        return self.epochs.at(t).start == t

    def resample(self, memory: Seen, t: Index, key: Key) -> Seen:
        _, member = Posterior(self.log_posterior(memory), memory.state).draw(key)
        return memory._replace(member=member)

    def act(self, memory: Seen, t: Index, key: Key) -> tuple[Seen, Index]:
        return memory, self.plan.action(memory.member, memory.state, t)

    def observe(self, memory: Seen, t: Index, action: Index, percept: Percept) -> Seen:
        row = pick(self.rows, memory.state, action, percept.outcome)
        return Seen(count(memory.evidence, row, 1), percept.state, memory.member)

    def log_posterior(self, memory: Seen) -> Float[Array, " M"]:
        if self.forgiving:
            return self._misses(memory).log_weights
        total = self.log_prior + _times(memory.evidence, self.log_probs)
        return jnp.where(total > IMPOSSIBLE / 2, total, -jnp.inf)

    def _misses(self, memory: Seen) -> Misses:
        missed = self.log_probs == IMPOSSIBLE
        number = jnp.where(self.log_prior > -jnp.inf, _times(memory.evidence, 1.0 * missed), NEVER)
        rest = _times(memory.evidence, jnp.where(missed, 0, self.log_probs))
        return Misses(number.astype(jnp.int32), self.log_prior + rest)

    def followed(self, memory: Seen) -> Index:
        return memory.member

    @property
    def scratch(self) -> int:
        return 4 * len(self.log_prior)

    def epoch_end(self, t: Index) -> Index:
        return self.epochs.at(t).end

    def plain(self, memory: Seen) -> Sample:
        misses = self._misses(memory) if self.forgiving else None
        posterior = Posterior(self.log_posterior(memory), memory.state, _misses=misses)
        return Sample(posterior, memory.member)

    def absorb(self, memory: Seen, counts: Int[Array, " SAB"], state: Index) -> Seen:
        more = jax.ops.segment_sum(counts, self.rows.ravel(), len(self.log_probs))
        return Seen(memory.evidence + more, state, memory.member)


def _times(counts: Int[Array, " C"], table: Float[Array, "C M"]) -> Float[Array, " M"]:
    seen = kept(counts.astype(jnp.float64))
    if len(seen) > 16:
        return seen @ table
    return reduce(
        jnp.add, (x * row for x, row in zip(seen, table, strict=True))
    )  # so that it fuses


class CountingInformed(TableActor, InformedActor):
    def epoch_end(self, t: Index) -> Index:
        return NEVER

    def followed(self, memory: Knowledge) -> Index:
        return memory.truth

    def absorb(self, memory: Knowledge, counts: Int[Array, " SAB"], state: Index) -> Knowledge:
        return memory._replace(filter=state)


class Counted(StandingIn):
    truths: Mdps
    actor: TableActor


# By exact type, since a subclass may override anything.
_STAND_INS: dict[type, Callable[[Any, bool], TableActor]] = {
    ThompsonActor: CountingThompson.of,
    InformedActor: lambda actor, _: CountingInformed(**vars(actor)),
}


class Counts(Kernel):
    """Takes each step as the reference does, but updates a count and not each member."""

    keeps_memory = False

    def serves(self, setup: Setup) -> bool:
        actor: Any = setup.actor
        return type(actor) in _STAND_INS and all(map(plain_mdps, (actor.model, setup.truths)))

    def pays(self, setup: Setup) -> bool:
        """If one update from an epoch's counts costs less than an update at each of its steps."""
        actor: Any = setup.actor
        form, steps = actor.model, getattr(actor, "mean_epoch", math.inf)
        return bool(form.log_probs.size / 2 + 8 * form.evidence.size < steps * (form.members + 16))

    def adapt(self, setup: Setup) -> Setup:
        actor = _STAND_INS[type(setup.actor)](setup.actor, setup.forgiving)
        return Counted(cast(Mdps, setup.truths), actor, setup.tallies)


class Lookups(Counts):
    """A step only counts its outcome, and all else waits for the epoch's end."""

    def serves(self, setup: Setup) -> bool:
        idle = (isinstance(x, Absorbing) or type(x).update is Tally.update for x in setup.tallies)
        return super().serves(setup) and all(idle)

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        assert isinstance(setup, Counted)
        actor, form = setup.actor, setup.truths
        walk = Walk(form, run.truth, run.stream, actor.plan, actor.followed(run.memory))
        end = jnp.minimum(actor.epoch_end(first), stop)
        outcome, seen = self.count(walk, run.world, first, end)
        last = step_to(form, run.truth, end - 1, outcome)
        stretch = Stretch(
            seen.reshape(form.evidence.shape),
            last._replace(resampled=resampled & (first == end - 1)),
            partial(walk.find, run.world, first, seen),
        )
        counts = tuple(
            tally.absorb(count, stretch) if isinstance(tally, Absorbing) else count
            for tally, count in zip(setup.tallies, run.counts, strict=True)
        )
        memory = actor.absorb(run.memory, seen, last.after)
        return end, run._replace(world=last.after, memory=memory, counts=counts)

    def count(
        self, walk: "Walk", state: Index, first: Index, end: Index
    ) -> tuple[Index, Int[Array, " SAB"]]:
        """The last outcome before step `end`, and how often each occurred from step `first` on.

        The loop carries the last outcome and not the state, so XLA computes each step once.
        Outcome K + s stands for "was in state s".
        """
        form, outcomes = walk.form, walk.form.evidence.size
        leads_to = jnp.append(form.next_state, jnp.arange(form.states, dtype=jnp.int32))

        def step(t: Index, carry: tuple[Index, Array]) -> tuple[Index, Array]:
            outcome = walk.outcome(pick(leads_to, carry[0]), t)
            return outcome, count(carry[1], outcome, 1)

        return lax.fori_loop(first, end, step, (outcomes + state, jnp.zeros(outcomes, jnp.int32)))


class Walk(NamedTuple):
    """What stays the same while one run follows the policy of `member`."""

    form: Mdps
    truth: Index
    stream: UInt64[Array, ""]
    plan: Plan
    member: Index

    def outcome(self, state: Index, t: Index) -> Index:
        """Of step `t`, as a flat index."""
        action = self.plan.action(self.member, state, t)
        _, percept = self.form.step(self.truth, state, t, action, noise_for(self.stream, t))
        return flat_index(self.form.evidence.shape, state, action, percept.outcome)

    def find(self, state: Index, first: Index, seen: Array, marked: Array) -> Index:
        """The first step with a `marked` outcome. Only if one was `seen` are steps taken again."""

        def step(carry: tuple[Index, Index, Flag]) -> tuple[Index, Index, Flag]:
            outcome = self.outcome(carry[1], carry[0])
            after = pick(self.form.next_state.ravel(), outcome)
            return carry[0] + 1, after, ~pick(marked.ravel(), outcome)

        occurs = jnp.any(marked.ravel() & (seen > 0))
        start: tuple[Index, Index, Flag] = first, state, occurs
        t, _, _ = lax.while_loop(lambda carry: carry[2], step, start)
        return jnp.where(occurs, t - 1, NEVER)

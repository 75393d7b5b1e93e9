"""A kernel for machines and POMDPs, in which the members catch up now and then.

Within an epoch Thompson sampling needs only ρ's own state or belief. The other members wait for
some words, and then read those from a table.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Float, UInt64

from gril_jax._kernels._reference import Kernel, Run, Setup, StandIn, StandingIn, step
from gril_jax._kernels._words import BeliefTable, MachineTable, Table
from gril_jax._numerics._records import Array, Flag, Index, pick, static
from gril_jax._numerics._streams import Key
from gril_jax._numerics._vectors import kept, only_if
from gril_jax._support._settings import is_ours
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._thompson import Sample, ThompsonActor
from gril_jax.envs._contracts._model import Filter, Percept
from gril_jax.envs._forms._machines import Machines
from gril_jax.envs._forms._pomdps import Pomdps

_TABLE_BYTES = 2**23  # which stay in a cache
_LOST = 800  # nats behind the truth, from where a member is never seen again
_MOST_WORDS = 8
_MOST_STATES = 256  # of a machine, so that a logarithm keeps 44 of its bits


class Behind(NamedTuple):
    log_weights: Float[Array, " M"]  # before the `letters`
    places: Array  # the members' filter then
    letters: UInt64[Array, ""]
    rho: Index
    own: Filter  # ρ's filter now
    truth: Index  # or −1, where all members must be followed for ever
    settled: Flag  # whether ρ is the truth, and all others are lost


class Spelling(NamedTuple):
    base: int  # the number of letters
    length: int  # of a word
    words: int  # that the members wait for

    @classmethod
    def of(cls, actor: ThompsonActor) -> "Spelling":
        """The longest words that fit, and as many as cannot overflow, or a likelihood underflow."""
        form: Any = actor.model
        base, hidden = form.actions * form.outcomes + 1, type(form) is Pomdps
        least = form.least_probability(np.arange(form.members)) if hidden else 1
        steps = min(64 / math.log2(base), 100 / (1e-9 - math.log10(least)), actor.mean_epoch)
        room = _TABLE_BYTES / (8 * form.members * form.states ** (1 + hidden))
        length = int(np.clip(math.log(room, base), 1, max(steps, 1)))
        return cls(base, length, min(int(steps) // length, _MOST_WORDS))


class LaggingThompson(StandIn):
    actor: ThompsonActor
    table: Table
    spelling: Spelling = static()
    settles: bool = static()

    def start(self, percept: Percept, key: Key) -> Behind:
        posterior, rho = self.actor.start(percept, key)
        places, own = self.table.turned(posterior.filter), posterior.filter[:1]
        return Behind(
            posterior.log_weights, places, jnp.uint64(0), rho, own, jnp.int32(-1), jnp.bool_(False)
        )

    def given_truth(self, memory: Behind, truth: Index) -> Behind:
        return memory._replace(truth=truth) if self.settles else memory

    def due(self, memory: Behind, t: Index) -> Flag:
        return self.actor.epochs.at(t).start == t

    def resample(self, memory: Behind, t: Index, key: Key) -> Behind:
        """The members have caught up, as at every epoch's end.

        A member's weight over the truth's is a supermartingale. So one that is lost comes back to
        where float64 can tell it from 0 with a chance below e⁻⁹⁰, by Ville's inequality.
        """
        posterior, rho = Posterior(memory.log_weights, self.table.turned(memory.places)).draw(key)
        own = jnp.where(memory.settled, memory.own, pick(posterior.filter, rho)[None])
        settled = (rho == memory.truth) & (jnp.sum(posterior.log_weights > -_LOST) == 1)
        return memory._replace(log_weights=posterior.log_weights, rho=rho, own=own, settled=settled)

    def act(self, memory: Behind, t: Index, key: Key) -> tuple[Behind, Index]:
        return memory, self.actor.plan.action(memory.rho, memory.own, t)

    def observe(self, memory: Behind, t: Index, action: Index, percept: Percept) -> Behind:
        base = self.spelling.base
        letter = 1 + action * (base - 1) // self.actor.model.actions + percept.outcome
        return memory._replace(
            letters=memory.letters * base + jnp.asarray(letter, jnp.uint64),
            own=self.table.follow(memory.rho, memory.own, action, percept.outcome),
        )

    def caught_up(self, memory: Behind) -> Behind:
        base, length, words = self.spelling
        powers = np.array([base ** (length * j) for j in reversed(range(words))], np.uint64)
        digits = kept((memory.letters // powers % base**length).astype(jnp.int32))
        places, logs = self.table.read(memory.places, digits)
        return memory._replace(
            log_weights=memory.log_weights + logs, places=places, letters=jnp.uint64(0)
        )

    def plain(self, memory: Behind) -> Sample:
        now = self.caught_up(memory._replace(letters=jnp.where(memory.settled, 0, memory.letters)))
        return Sample(Posterior(now.log_weights, self.table.turned(now.places)), now.rho)


class Lagging(Kernel):
    keeps_memory = False

    def serves(self, setup: Setup) -> bool:
        actor = setup.actor
        if type(actor) is not ThompsonActor or setup.forgiving or not is_ours(actor.plan):
            return False
        if type(form := actor.model) is Machines:
            return form.phases == 1 and form.states <= _MOST_STATES
        if type(form) is not Pomdps:
            return False
        return _unwatched(setup) or bool(np.any(form.joint, axis=-1).all())

    def pays(self, setup: Setup) -> bool:
        actor: Any = setup.actor
        _, length, words = Spelling.of(actor)
        return length * words >= 4

    def adapt(self, setup: Setup) -> Setup:
        actor: Any = setup.actor
        form, spelling = actor.model, Spelling.of(actor)
        table = (MachineTable if type(form) is Machines else BeliefTable).of(form, spelling.length)
        settles = form is setup.truths and _unwatched(setup)
        lagging = LaggingThompson(actor, table, spelling, settles)
        return StandingIn(setup.truths, lagging, setup.tallies)

    def hot(self, run_bytes: int) -> int:
        return run_bytes // 4

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        """Where the members catch up depends on the epochs alone, and not on `stop`."""
        actor: Any = setup.actor
        epoch, wait = actor.actor.epochs.at(first), actor.spelling.length * actor.spelling.words

        def take(t: Index, run: Run) -> Run:
            return step(setup, run, t, resampled & (t == first))[0]

        def stretch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            t, run = carry
            end = jnp.minimum(t + wait - (t - epoch.start) % wait, epoch.end)
            run = self.repeat(t, jnp.minimum(end, stop), take, run)
            wanted = (end <= stop) & ~run.memory.settled
            memory = only_if(wanted, LaggingThompson.caught_up, actor, run.memory)
            return jnp.minimum(end, stop), run._replace(memory=memory)

        last = jnp.minimum(epoch.end, stop)
        with jax.named_scope("stretches"):
            return lax.while_loop(lambda carry: carry[0] < last, stretch, (first, run))


def _unwatched(setup: Setup) -> bool:
    """Whether no metric of the user's can ask about a member that is refuted, or lost."""
    functions = any(map(callable, jax.tree.leaves(setup.tallies, is_leaf=callable)))
    return all(map(is_ours, setup.tallies)) and not functions

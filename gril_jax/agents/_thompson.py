"""Thompson sampling: Algorithm 1 of Leike, Lattimore, Orseau and Hutter (2016)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from gril_jax import _checks, _limits
from gril_jax._arrays import Index, Series, Tensor, pick, static
from gril_jax._elementary import from_top, log_prior
from gril_jax._errors import InputError
from gril_jax._random import Key, draw_member
from gril_jax.agents._counting import CountingThompson, counts_pay
from gril_jax.agents._learner import Learner, Mind
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent
from gril_jax.discounts._epochs import Epochs, Tolerance, as_tolerance
from gril_jax.envs._class import as_prior
from gril_jax.envs._mdp_form import Mdps
from gril_jax.planning._plan import Plan


@dataclass(frozen=True, kw_only=True)
class Thompson(Agent):
    """Draw a member from the posterior, follow its optimal policy for an epoch, and repeat.

    Args:
        epsilon: ε_t, as a function of t; 0.5 / √t by default. The epoch that starts at step t
            lasts max(1, H_t(ε_t)) steps, even if its member is refuted before then.
        epoch_length: a fixed length in place of that. With 1 this is the Bayesian control rule.
        prior: `[M]` non-negative weights to start from; by default the class's. The truth is drawn
            from the class's own either way.
    """

    epsilon: Tolerance | Mapping[str, float] | None = None
    epoch_length: int | None = None
    prior: Sequence[float] | None = None
    kind = "thompson"
    _maximises = True

    def __post_init__(self) -> None:
        if self.prior is not None:
            self._store(prior=tuple(_checks.array("prior", self.prior, "M", low=0).tolist()))
        if self.epoch_length is None:
            self._store(epsilon=as_tolerance(self.epsilon))
        elif self.epsilon is None:
            length = _checks.integer("epoch_length", self.epoch_length, 1, _limits.STEPS)
            self._store(epoch_length=length)
        else:
            raise InputError("epsilon and epoch_length both set the epochs; give one of them")

    def prepare(self, problem: Problem) -> "ThompsonActor":
        prior = problem.prior if self.prior is None else as_prior(self.prior, len(problem.prior))
        plan = problem.plan
        if self.epoch_length:
            epochs = Epochs.fixed(self.epoch_length)
        else:
            epochs = Epochs.of(problem.discount, as_tolerance(self.epsilon), problem.last)
        draws = epochs.count(problem.steps)
        problem.note(epochs=draws, first_epochs=epochs.starts(min(draws, 8)))
        by_counts = counts_pay(problem.form, problem.steps / draws)
        return ThompsonActor(problem.form, prior, plan, cast(Series, epochs), by_counts)


class ThompsonActor(Learner):
    """It keeps the drawn member."""

    plan: Plan
    epochs: Series  # the epoch of each step
    by_counts: bool = static()

    def _own(self) -> Index:
        return jnp.int32(0)

    def due(self, memory: Mind, t: Index) -> Bool[Tensor, ""]:
        return self.epochs.at(t).start == t

    def resample(self, memory: Mind, t: Index, key: Key) -> Mind:
        return Mind(*memory.posterior.draw(key))

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        return memory, self.plan.action(memory.own, memory.posterior.filter, t)

    def drawn(self, memory: Mind) -> Index:
        return memory.own

    rebranch = Actor.rebranch  # only `_Tracking` knows the law of the draw

    def _tracking(self) -> Actor:
        return _Tracking(self.form, self.prior, self) if type(self) is ThompsonActor else self

    def _counting(self) -> Actor:
        if type(self) is not ThompsonActor or not self.by_counts:
            return self
        return CountingThompson.of(cast(Mdps, self.form), self.prior, self.plan, self.epochs)


class _Tracking(Learner):
    """Keeps the law of the draw given the history, beside the draw.

    That is the posterior at the epoch's start, among the members that would have acted alike since.
    """

    actor: ThompsonActor

    def _own(self) -> tuple[Index, Float[Tensor, " M"]]:
        return jnp.int32(0), log_prior(self.prior)

    def due(self, memory: Mind, t: Index) -> Bool[Tensor, ""]:
        return self.actor.due(memory, t)

    def resample(self, memory: Mind, t: Index, key: Key) -> Mind:
        posterior, member = self.actor.resample(memory, t, key)
        return Mind(posterior, (member, posterior.log_weights))

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        (member, law), members = memory.own, jnp.arange(self.form.members, dtype=jnp.int32)
        each = jax.vmap(self.actor.plan.action, (0, None, None))
        actions = each(members, memory.posterior.filter, t)
        action = pick(actions, member)
        return memory._replace(own=(member, jnp.where(actions == action, law, -jnp.inf))), action

    def rebranch(self, memory: Mind, t: Index, key: Key) -> Mind:
        _, law = memory.own
        return memory._replace(own=draw_member(key, from_top(law)))

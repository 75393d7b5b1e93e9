"""Tallies that add up a term for each step, without accumulating rounding error."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Shaped

from gril_jax._numerics._records import Array, Index, pick, static
from gril_jax._tallies import KahanSum, OutcomeCounts, Step, Tally
from gril_jax.agents._protocol import Memory
from gril_jax.envs._contracts._model import Model, Percept, World
from gril_jax.envs._forms._mdps import plain_mdps
from gril_jax.envs._forms._tabular import Tabular

Term: TypeAlias = Callable[[Step], Any]  # must be a pytree, since it is a field of a tally


class _CountedSum(OutcomeCounts):
    term: Term
    name: str = static()
    per_step: bool = static()

    def read(self, counts: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        terms = on_every_outcome(self.term, self.form, truth, t).ravel()
        total = jnp.sum(jnp.where(counts > 0, counts * terms.astype(float), 0))
        return {self.name: total / t if self.per_step else total}


class _StepSum(Tally):
    term: Term
    name: str = static()
    per_step: bool = static()

    def start(self, world: World) -> KahanSum:
        return KahanSum(jnp.zeros(()), jnp.zeros(()))

    def update(self, total: KahanSum, step: Step) -> KahanSum:
        return total.add(jnp.asarray(self.term(step), float))

    def read(self, total: KahanSum, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {self.name: total.value / t if self.per_step else total.value}


def summed(
    name: str, term: Term, model: Model, *, by_outcome: bool, per_step: bool = False
) -> Tally:
    """A tally of Σ `term(step)`, divided by t if `per_step`.

    `by_outcome` says that the term depends on the truth, state, action and percept alone. On an MDP
    the sum then follows from counts of outcomes.
    """
    if by_outcome and (form := plain_mdps(model)):
        return _CountedSum(form, term, name, per_step)
    return _StepSum(term, name, per_step)


def on_every_outcome(term: Term, form: Tabular, truth: Index, t: Index) -> Shaped[Array, "S A B"]:
    """`term` of the step that each (state, action, outcome) would give."""
    shape = form.probs.shape[2:]
    outcomes = jnp.arange(math.prod(shape), dtype=jnp.int32)
    steps = jax.vmap(partial(step_to, form, truth, t))(outcomes)
    return jax.vmap(lambda step: jnp.asarray(term(step)))(steps).reshape(shape)


def step_to(form: Tabular, truth: Index, t: Index, outcome: Index) -> Step:
    """The `Step` that a flat index into [S, A, B] stands for. It has no agent's memory."""
    pair, branch = jnp.divmod(outcome, form.probs.shape[-1])
    state, action = jnp.divmod(pair, form.actions)
    after, reward = (pick(x, 0, 0, state, action, branch) for x in (form.next_state, form.reward))
    percept = Percept(branch, after, reward, after)
    return Step(t, truth, state, action, percept, reward, after, None, False)

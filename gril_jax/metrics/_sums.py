"""Tallies that add up a term for each step, and do not drift."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Shaped

from gril_jax._numerics._records import Array, Index, pick, static
from gril_jax._tallies import Counting, Step, Tally, Total
from gril_jax.agents._protocol import Memory
from gril_jax.envs._contracts._model import Model, Percept, World
from gril_jax.envs._forms._mdps import plain_mdps
from gril_jax.envs._forms._tabular import Tabular

Term: TypeAlias = Callable[[Step], Any]  # a pytree


class _CountedSum(Counting):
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

    def start(self, world: World) -> Total:
        return Total(jnp.zeros(()), jnp.zeros(()))

    def update(self, total: Total, step: Step) -> Total:
        return total.add(jnp.asarray(self.term(step), float))

    def read(self, total: Total, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {self.name: total.value / t if self.per_step else total.value}


def summed(
    name: str, term: Term, model: Model, *, by_outcome: bool, per_step: bool = False
) -> Tally:
    """`by_outcome` says that the term depends on the truth, state, action and percept alone."""
    if by_outcome and (form := plain_mdps(model)):
        return _CountedSum(form, term, name, per_step)
    return _StepSum(term, name, per_step)


def on_every_outcome(term: Term, form: Tabular, truth: Index, t: Index) -> Shaped[Array, "S A B"]:
    shape = form.probs.shape[2:]
    steps = jax.vmap(partial(step_to, form, truth, t))(
        jnp.arange(math.prod(shape), dtype=jnp.int32)
    )
    return jax.vmap(lambda step: jnp.asarray(term(step)))(steps).reshape(shape)


def step_to(form: Tabular, truth: Index, t: Index, outcome: Index) -> Step:
    """The step of an MDP that has this flat `outcome`, without the agent's part."""
    pair, branch = jnp.divmod(outcome, form.probs.shape[-1])
    state, action = jnp.divmod(pair, form.actions)
    after, reward = (pick(x, 0, 0, state, action, branch) for x in (form.next_state, form.reward))
    percept = Percept(branch, after, reward, after)
    return Step(t, truth, state, action, percept, reward, after, None, False)

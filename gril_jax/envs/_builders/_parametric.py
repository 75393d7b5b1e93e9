"""A continuous family of MDPs, from a JAX function of θ and a prior on it."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt64
from numpy.typing import ArrayLike

from gril_jax._numerics._compiling import QUICK, afresh, jit
from gril_jax._numerics._records import Array, is_built_in
from gril_jax._numerics._streams import Purpose, key_for
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, inside, shown
from gril_jax.envs._builders._mdps import mdps
from gril_jax.envs._builders._models import shape_of, traced
from gril_jax.envs._contracts._class import (
    FiniteClass,
    RandomFamily,
    Reach,
    with_recipe,
)
from gril_jax.envs._contracts._family import Drawn, Family, Law
from gril_jax.envs._contracts._priors import Theta
from gril_jax.envs._forms._mdps import Layout, Mdps, stand_ins
from gril_jax.functional._bellman import Mdp

_PROBES = 256  # draws of θ that are checked up front. Each run's θ is checked when drawn


def parametric(
    model: Callable[[Any], Mdp],
    prior: Any,
    *,
    particles: int | None = None,
    moves: int | None = None,
    start: ArrayLike = 0,
    allowed: ArrayLike | None = None,
) -> FiniteClass:
    """Each run draws θ from `prior`, and meets the MDP `model(θ)`.

    `Thompson` then keeps its posterior as particles, an approximation that has no bound.

    Args:
        model: a JAX function that gives a `functional.Mdp`, as for `from_model`. Only its `probs`
            may depend on θ, since rewards and next states are evidence.
        prior: has `sample(key)` and `log_prob(θ)`, which is −∞ outside its support; or is a
            distribution of NumPyro's. θ is an array of D real numbers, or a pytree of them.
        particles: how many each run keeps; by default 16 D, and at least 64.
        moves: the Metropolis steps of each particle whenever they are resampled; by default 3 + D.
        start: the first state, or its distribution, as in `mdps`.
        allowed: `[S, A]`, true for the actions that exist.
    """
    if not callable(model):
        raise InputError(f"model is {shown(model)}; it must be a function")
    if not all(callable(getattr(prior, name, None)) for name in ("sample", "log_prob")):
        raise InputError(f"prior is {shown(prior)}; it must have the methods sample and log_prob")
    law = Law(model, prior)
    sampler = _from_streams.for_study(law)
    with jax.enable_x64(True):
        theta, dimension = _example(law)
        shape = shape_of(model, theta)
        _limits.check_entries("a few hundred runs' truths", _PROBES, *shape)
        probes = jax.device_get(sampler(law, np.arange(_PROBES, dtype=np.uint64)))
    with inside("the model"):
        layout, branches = _laid_out(probes, start, allowed)
    usual = max(16 * dimension, 64) if particles is None else particles
    family = Family(
        law,
        branches,
        layout.next_state[0, 0],
        layout.reward[0, 0],
        dimension,
        _checks.integer("particles", usual, 4, 2**16),
        _checks.integer("moves", 3 + dimension if moves is None else moves, 1, 2**12),
    )
    _limits.check_entries("a few runs' particles", 8, family.particles, *shape)
    _checked_probs(probes, family, layout)

    draw = partial(_draw, sampler, family, layout)
    given: dict[str, Any] = {"particles": family.particles, "moves": family.moves}
    given |= {"start": start, "allowed": allowed}
    made = with_recipe(RandomFamily.of(layout, sampler=draw, family=family), "parametric", given)
    made = dataclasses.replace(made, recipe={**made.recipe, "model": model, "prior": prior})
    remake = partial(parametric, model, prior, **copy.deepcopy(given))
    return made if is_built_in(law) else _UserFamily(**vars(made), remake=remake)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _UserFamily(RandomFamily):
    remake: Callable[[], Any]

    def for_study(self, reach: Reach, truth: Any) -> FiniteClass:
        """Rebuilds the family, since the user's model and prior may read data that has changed."""
        return RandomFamily.for_study(self.remake(), reach, truth)


def _example(law: Law) -> tuple[Theta, int]:
    """The shapes of θ, and how many coordinates it has."""
    with traced("the prior"):
        theta = jax.eval_shape(afresh(law.prior.sample), key := jax.random.key(0))
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(theta)):
            raise InputError("the prior must draw real numbers; for whole ones, use from_model")
        point = jax.eval_shape(afresh(law.sample), key)
        theta, _ = jax.eval_shape(afresh(law.at), point)
    return theta, _checks.integer("the number of parameters", point.size, 1, 2**10)


def _laid_out(probes: Drawn, start: ArrayLike, allowed: ArrayLike | None) -> tuple[Mdps, Array]:
    """An example MDP in which every branch is possible, and `Family.branches`."""
    _, after, paid = (x[0] for x in probes.mdp)
    even = np.full(after.shape, 1 / after.shape[-1])
    made = mdps(rewards=paid, probs=even, next_state=after, start=start, allowed=allowed)
    layout = cast(Mdps, made.model)
    source = np.arange(even.size, dtype=np.int32).reshape(even.shape)
    if layout.allowed is not None:
        source = source[np.arange(len(source))[:, None], stand_ins(np.asarray(layout.allowed))]
    rows = np.arange(even.size) // even.shape[-1]
    shape = (1, layout.states, layout.actions)
    _, places = Layout.of(shape, rows, *(x.ravel()[source.ravel()] for x in (after, paid)))
    order = np.argsort(places, kind="stable")
    rank = np.arange(even.size) - np.searchsorted(places[order], places[order])
    branches = np.full((rank.max() + 1, layout.probs.size), even.size, np.int32)
    branches[rank, places[order]] = source.ravel()[order]
    return layout, branches.reshape(-1, *layout.probs.shape[2:])


def _draw(
    sampler: Callable[[Law, Array], Drawn], family: Family, layout: Mdps, streams: Array
) -> Mdps:
    drawn = jax.device_get(sampler(family.law, streams))
    return layout.with_members(_checked_probs(drawn, family, layout)[:, None])


def _checked_probs(drawn: Drawn, family: Family, layout: Mdps) -> Float[np.ndarray, "N S A B"]:
    """Each drawn MDP's outcome probabilities. Refuses a draw that breaks `parametric`'s rules."""
    probs, after, paid = (x.reshape(len(x), -1) for x in drawn.mdp)
    used = family.branches < probs.shape[1]
    places, outcomes = family.branches[used], np.nonzero(used)[1:]
    fixed = {"next_state": (after, family.next_state), "reward": (paid, family.reward)}

    def first_of(faulty: Array) -> Iterator[tuple[int, str]]:
        for i in np.flatnonzero(faulty)[:1]:
            theta = jax.tree.map(lambda x, i=i: np.round(x[i], 6).tolist(), drawn.theta)
            yield i, f"θ = {shown(theta)}"

    for i, theta in first_of(np.isnan(drawn.log_prob) | (drawn.log_prob == -np.inf)):
        raise InputError(
            f"the prior drew {theta}, which is outside its own support: log_prob gives "
            f"{drawn.log_prob[i]} there"
        )
    for name, (found, usual) in fixed.items():
        for _, theta in first_of(np.any(found[:, places] != usual[outcomes], axis=1)):
            raise InputError(
                f"the model's {name} changes at {theta}. Only probs may depend on θ, since the "
                "rest is evidence; give each possible value a branch of its own"
            )
    merged = np.pad(probs.astype(float), ((0, 0), (0, 1)))[:, family.branches].sum(axis=1)
    sums = merged.sum(axis=-1, keepdims=True)
    sound = np.all(probs[:, places] >= 0, axis=1)
    for i, theta in first_of(
        ~sound | ~np.all(abs(sums - 1) <= _checks.SUM_TOLERANCE, axis=(1, 2, 3))
    ):
        with inside(f"the model at {theta}"):
            rows = drawn.mdp.probs[i]
            exists = True if layout.allowed is None else layout.allowed[..., None]
            _checks.distributions("probs", np.where(exists, rows, 1 / rows.shape[-1]), "S A B")
    return merged / sums


@partial(jit, tuning=QUICK)
def _from_streams(law: Law, streams: UInt64[Array, " N"]) -> Drawn:
    return jax.vmap(lambda stream: law.draw(key_for(stream, Purpose.TRUTH, 0)))(streams)

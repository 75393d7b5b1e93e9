"""Classes from a user's JAX code: a function of a parameter, or a whole `Model`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, UInt64
from numpy.typing import ArrayLike

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array
from gril_jax._base._errors import InputError, inside, shown, tracing
from gril_jax._base._records import is_built_in
from gril_jax._base._settings import own_settings
from gril_jax._compiling._jit import Retraced, afresh, jit
from gril_jax._compiling._xla import QUICK
from gril_jax._fast._random import Purpose, key_for
from gril_jax.envs._builders._arrays import fill_forbidden, mdps
from gril_jax.envs._class import FiniteClass, RandomFamily, finite_class, with_recipe
from gril_jax.envs._forms._model import Model, Percept
from gril_jax.envs._forms._priors import Drawn, Family, Law, Theta
from gril_jax.envs._forms._tabular import Layout, Mdps
from gril_jax.functional import Mdp


def from_model(
    model: Callable[[Any], Mdp],
    parameters: ArrayLike,
    *,
    start: ArrayLike = 0,
    allowed: ArrayLike | None = None,
    episode_length: int | None = None,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    state_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
) -> FiniteClass:
    """An MDP for each row of `parameters`.

    `model(θ)` is a JAX function of float64 numbers, and gives a `functional.Mdp` whose arrays
    broadcast to `[S, A, B]`. The rest is as in `mdps`.
    """
    rows = _checks.array("parameters", parameters, "M", "M D", "M D E")
    with own_settings():
        states, actions, branches = shape = _shape_of(model, rows[0])
        factors = {"members": len(rows), "states": states, "actions": actions, "branches": branches}
        _limits.check_factors("the class", factors)
        member = Retraced(jit(lambda row: [jnp.broadcast_to(x, shape) for x in model(row)], QUICK))
        first = jax.device_get(member(rows[0]))
        tables: list[list[Any]] = [[], [], []]
        for row in rows:  # to save memory, an array that equals the first member's is held once
            for table, x, usual in zip(tables, jax.device_get(member(row)), first, strict=True):
                table.append(usual if np.array_equal(x, usual, equal_nan=True) else x)
    next_state, reward = (
        usual if all(x is usual for x in table) else np.stack(table)
        for table, usual in zip(tables[1:], first[1:], strict=True)
    )
    probs = np.stack(tables[0])
    tables = []
    rest: Any = {"start": start, "episode_length": episode_length, "prior": prior, "names": names}
    rest |= {"state_names": state_names, "action_names": action_names}
    with inside("the model"):
        return mdps(rewards=reward, probs=probs, next_state=next_state, allowed=allowed, **rest)


def _shape_of(model: Callable[[Any], Mdp], row: Any) -> tuple[int, ...]:
    """The [S, A, B] to which the arrays of `model(row)` broadcast."""
    if not callable(model):
        raise InputError(f"model is {shown(model)}; it must be a function")
    with tracing("the model", "; for plain Python, use from_function"):
        returned = jax.eval_shape(afresh(model), row)
    if not isinstance(returned, Mdp):
        raise InputError(f"the model gave {shown(returned)}; it must give a gril.functional.Mdp")
    shapes = [x.shape for x in returned]
    if all(len(x) == 3 for x in shapes):
        with suppress(ValueError):  # they do not broadcast
            return np.broadcast_shapes(*shapes)
    raise InputError(f"the model's arrays have the shapes {shapes}; each must be [S, A, B]")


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
    if not all(callable(getattr(prior, name, None)) for name in ("sample", "log_prob")):
        raise InputError(f"prior is {shown(prior)}; it must have the methods sample and log_prob")
    law = Law(model, prior)
    sampler = _from_streams.for_study(law)
    with own_settings():
        theta, dimension = _example(law)
        shape = _shape_of(model, theta)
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
    remake = None if is_built_in(law) else partial(parametric, model, prior, **copy.deepcopy(given))
    thetas = partial(_thetas, sampler, law)
    made = RandomFamily.of(layout, sampler=draw, parameters=thetas, family=family, remake=remake)
    return with_recipe(made, "parametric", given, model=model, prior=prior)


def _example(law: Law) -> tuple[Theta, int]:
    """The shapes of θ, and how many coordinates it has."""
    with tracing("the prior"):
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
    index = np.arange(even.size)  # each branch's flat index
    source = fill_forbidden(index.reshape(even.shape), 0, layout.allowed).ravel()
    shape = (1, layout.states, layout.actions)
    _, places = Layout.of(shape, index // even.shape[-1], after.take(source), paid.take(source))
    order = np.argsort(places, kind="stable")
    rank = index - np.searchsorted(places[order], places[order])  # j, of up to J
    branches = np.full((rank.max() + 1, layout.probs.size), even.size, np.int32)
    branches[rank, places[order]] = source[order]
    return layout, branches.reshape(-1, *layout.probs.shape[2:])


def _draw(
    sampler: Callable[[Law, Array], Drawn], family: Family, layout: Mdps, streams: Array
) -> Mdps:
    drawn = jax.device_get(sampler(family.law, streams))
    return layout.with_members(_checked_probs(drawn, family, layout)[:, None])


def _thetas(sampler: Callable[[Law, Array], Drawn], law: Law, streams: Array) -> dict[str, Any]:
    leaves = jax.tree.leaves(jax.device_get(sampler(law, streams).theta))
    return {"theta": (("parameter",), np.hstack([x.reshape(len(streams), -1) for x in leaves]))}


def _checked_probs(drawn: Drawn, family: Family, layout: Mdps) -> Float[np.ndarray, "N S A B"]:
    """Each drawn MDP's outcome probabilities. Refuses a draw that breaks `parametric`'s rules."""
    probs, after, paid = (x.reshape(len(x), -1) for x in drawn.mdp)
    used = family.branches < probs.shape[1]
    places = family.branches[used]
    outcomes = np.nonzero(used)[1:]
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
    for name, (own, usual) in fixed.items():
        for _, theta in first_of(np.any(own[:, places] != usual[outcomes], axis=1)):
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


def custom(
    model: Model,
    solver: Any = None,
    *,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """The members of `model`, which need not list their outcomes.

    Args:
        model: how each member steps.
        solver: a `planning.Solver`, which gives their optimal policies and totals. Without one a
            study reports rewards, and no regret.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    if not isinstance(model, Model):
        raise InputError(f"model is {shown(model)}; it must be an object of a subclass of Model")
    if solver is not None and (isinstance(solver, type) or not hasattr(solver, "optimum")):
        raise InputError(f"solver is {shown(solver)}; it must be an object of a subclass of Solver")
    _checks.integer("the model's members", model.members, 1, _limits.ENTRIES)
    _checks.integer("the model's actions", model.actions, 1, _limits.ENTRIES)
    with own_settings():
        _check_steps(model)
    made = dataclasses.replace(finite_class(model, prior, names), solver=solver)
    return with_recipe(made, "custom", {"prior": prior, "names": names}, model=model, solver=solver)


def _check_steps(model: Model) -> None:
    """Trace one step, so that a fault shows here and not from deep within a compiled loop."""

    def shapes(method: str, *arguments: Any) -> Any:
        """Passes the model as an argument, so that its NumPy fields are traced as in a kernel."""
        return jax.eval_shape(afresh(getattr(type(model), method)), model, *arguments)

    key = jax.random.key(0)
    one = np.int32(1)
    first = shapes("reset", one, key)
    _check_pair("reset", first)
    later = shapes("step", one, first[0], one, one, key)
    _check_pair("step", later)
    before, after = (jax.tree.map(lambda x: list(x.shape), x[0]) for x in (first, later))
    if before != after:
        raise InputError(
            f"the world's shapes are {before} after reset, and {after} after step; they must agree"
        )
    if (shape := shapes("paid", *later).shape) != ():
        raise InputError(f"step gives a reward of shape {list(shape)}; it must be one number")


def _check_pair(method: str, returned: Any) -> None:
    if not (
        isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Percept)
    ):
        raise InputError(f"the model's {method} must return a world and a Percept")

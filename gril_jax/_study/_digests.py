"""Hashes of what a user's code computes, which tell one study from another."""

import hashlib
import json
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gril_jax._base._arrays import Array, Index, key_as_data
from gril_jax._base._checks import as_table
from gril_jax._base._records import is_built_in
from gril_jax._base._settings import own_settings
from gril_jax._base._timelines import windows
from gril_jax._compiling._devices import traced_for
from gril_jax._compiling._jit import Program, afresh
from gril_jax._engine._kernel import Kernel
from gril_jax._engine._run import Setup
from gril_jax._results._dataset import OPAQUE
from gril_jax.envs._class import FiniteClass, RandomFamily
from gril_jax.envs._forms._priors import Law


class Traced(NamedTuple):
    """What a piece of the user's code contributes to a digest."""

    program: str | None  # a hash, or None if the program does not show all that it does
    leaves: list[Any]  # arrays and timelines


def digest_of(settings: Any, parts: list[Traced], last: int) -> str:
    """A hash that is the same in every process, or random if a program has no hash of its own."""
    programs = [part.program or uuid.uuid4().hex for part in parts]
    digest = hashlib.sha256(repr((settings, programs)).encode())
    with own_settings():
        for array in (x for part in parts for leaf in part.leaves for x in _over_time(leaf, last)):
            digest.update(repr((array.shape, array.dtype.name)).encode() + array.tobytes())
    return digest.hexdigest() + ("" if all(part.program for part in parts) else OPAQUE)


def _over_time(leaf: Any, last: int) -> Iterator[np.ndarray]:
    """An array, or the arrays of each of a timeline's windows up to step `last`."""
    t = 1
    while t <= last:
        window, t = windows(leaf, t)
        yield from (np.asarray(key_as_data(x)) for x in jax.tree.leaves(window))


def one_run(setup: Setup, origins: tuple[Array, Array], t: Index, stop: Index) -> Any:
    """One run on the reference kernel. Every other kernel computes the same steps."""
    kernel = Kernel()
    block = kernel.advance(setup, kernel.start(setup, origins), t, stop)
    return block, kernel.read(setup, block, stop)


def program_digest(function: Callable[..., Any], *args: Any) -> str | None:
    """A hash of the program, lowered for a CPU from shapes alone, so the same on any device."""

    def like(x: Any) -> jax.ShapeDtypeStruct:
        one = jax.typeof(x)
        return jax.ShapeDtypeStruct(one.shape, one.dtype, weak_type=one.weak_type)

    with traced_for("cpu"):
        return Program(afresh(function), jax.tree.map(like, args), platform="cpu").digest


def family_digest(family: FiniteClass) -> str | None:
    """A hash of what decides the truths that a random family draws. None for a finite class."""
    if not isinstance(family, RandomFamily):
        return None
    recipe = {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in family.recipe.items()}
    with own_settings():
        programs = [traced.program for traced in traced_laws([family])]
    text = json.dumps([as_table(recipe), programs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def traced_laws(classes: Iterable[FiniteClass]) -> list[Traced]:
    """The priors of those that are a user's parametric families."""
    families = [made.family for made in classes if made.family and not is_built_in(made.family)]
    return [Traced(program_digest(Law.draw, x.law, jax.random.key(0)), []) for x in families]

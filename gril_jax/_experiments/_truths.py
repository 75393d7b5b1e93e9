"""The truths that a random family drew for a result's runs."""

import inspect
from pathlib import Path

import jax
import xarray as xr

import gril_jax
from gril_jax._base._errors import InputError
from gril_jax._base._settings import own_settings
from gril_jax._experiments._build import ENVIRONMENTS, class_of
from gril_jax._results import _dataset
from gril_jax._study._digests import family_digest
from gril_jax._study._experiment import Experiment, assign
from gril_jax.agents import Random
from gril_jax.envs._class import EnvironmentClass, RandomFamily


def drawn_truths(result: xr.Dataset, family: EnvironmentClass | None = None) -> xr.Dataset:
    """The truth that each run of `result` drew from a random family, by `run`.

    They are drawn again from its seed, so it must be from these versions of gril_jax and JAX.

    Args:
        result: what `simulate` or `load` returned, or one point of a sweep.
        family: the one that the truths came from. It is needed only if that was your own code.

    Returns:
        For a bandit, the `means` of each `action`, which under a `hazard` are those of step 1. For
        MDPs, `transitions` and mean `rewards`. For a linear or parametric family, `theta`.
    """
    (_, point), *others = _dataset.points_of(result)
    if others:
        raise InputError("each point of a sweep has its own truths; select one")
    details = _dataset.details_of(point)
    made_with = details["versions"]["gril_jax"], details["versions"]["jax"]
    if made_with != (gril_jax.__version__, jax.__version__):
        raise InputError(
            "the result is from gril_jax {} and JAX {}; draw its truths with those".format(
                *made_with
            )
        )
    table = _dataset.experiment_of(point)
    if details["possible_truths"] is not None:
        raise InputError("its truths are members of a finite class; see its variable member")
    if family is None:
        key = "truths" if "truths" in table else "environments"
        own = table[key] | _dataset.arrays_for(key, _dataset.arrays_of(point))
        if own["kind"] not in ENVIRONMENTS:
            raise InputError("its truths came from your own code; pass that class as family")
        keys = inspect.signature(ENVIRONMENTS[own["kind"]]).parameters.values()
        for lost in (x.name for x in keys if x.default is not None and x.name not in own):
            raise InputError(
                f"this selection has lost the family's {lost}; pass the class as family"
            )
        family, _ = class_of({"environments": own}, Path())
    experiment = Experiment.of(family, Random(), steps=1, seed=table["seed"])
    if not isinstance(truths := experiment.truths, RandomFamily):
        raise InputError("family must be a random family, such as gril_jax.envs.random_bandits(2)")
    if family_digest(truths) != details["family"]:
        raise InputError("family is not the one that the result's truths were drawn from")
    runs = point["run"].to_numpy()
    with own_settings():
        found = truths.parameters(assign(experiment, runs)[0][0])
    return xr.Dataset({k: (("run", *dims), x) for k, (dims, x) in found.items()}, {"run": runs})

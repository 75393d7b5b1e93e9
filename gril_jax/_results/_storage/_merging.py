"""Join the parts of a job array."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from gril_jax._base._errors import DamagedError, InputError, shown
from gril_jax._results import _dataset
from gril_jax._results._assembling import Share
from gril_jax._results._basis import Basis
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._sums import held_by
from gril_jax._results._storage import _netcdf
from gril_jax._results._storage._drafts import write_result
from gril_jax._results._storage._folder import (
    OPAQUE_CAUSE,
    commit_result,
    commit_sweep,
    digest_in,
    identity_in,
    is_opaque,
)
from gril_jax._results._storage._netcdf import SWEEP
from gril_jax._results._storage._sweeps import read_sweep


def merge(parts: Sequence[Path], out: Path, *, overwrite: bool, plots: bool = True) -> None:
    if not any((path / SWEEP).exists() for path in parts):
        _merge_results(parts, out, overwrite, plots)
        return
    points, experiment, _ = read_sweep(parts[0])
    for path in parts:
        if read_sweep(path).points != points:
            raise InputError(f"{path} and {parts[0]} are parts of different sweeps")
    results = (
        (x, _merge_results([path / x.folder for path in parts], out / x.folder, overwrite, plots))
        for x in points
    )
    digest = digest_in(str(identity_in(parts[0])))
    commit_sweep(out, digest, experiment, results, lambda _: points, overwrite, plots)


def _merge_results(parts: Sequence[Path], out: Path, overwrite: bool, plots: bool) -> pd.DataFrame:
    with ExitStack() as stack:
        results = [stack.enter_context(_netcdf.open_result(path)) for path in parts]
        details = list(map(_dataset.details_of, results))
        _check(parts, results, details)
        results.sort(key=lambda result: _dataset.details_of(result)["part"])
        runs = _dataset.experiment_of(results[0])["runs"]
        joint = {key: x for key, x in details[0].items() if key != "part"}
        joint |= _dataset.cost_details([], results)
        joint["versions"] = _dataset.joint_versions(x["versions"] for x in details)
        kept = _kept(results)
        outline = _dataset.without_sums(results[0].assign_attrs(details=json.dumps(joint)))
        outline = outline.drop_dims("run").assign_coords(run=np.asarray(kept))
        shares = chain.from_iterable(_shares(result, kept) for result in results)

        def write(path: Path) -> Sample:
            return write_result(outline, shares, path)[0]

        return commit_result(out, outline, write, runs, overwrite=overwrite, plots=plots)


def _kept(results: list[xr.Dataset]) -> range:
    """The first runs, as far as the parts have them one by one.

    Every part holds its own first run, also beyond `keep_runs`.
    """
    stop = 0
    for result in results:
        own = _dataset.runs_of(result)
        is_beyond = own.start >= _dataset.experiment_of(result).get("keep_runs", own.stop)
        if own.start > stop or (len(own) == 1 and is_beyond):
            break
        stop = own.stop
    return range(stop)


def _check(parts: Sequence[Path], results: list[xr.Dataset], details: list[dict[str, Any]]) -> None:
    def identity(i: int) -> dict[str, Any]:
        return {
            "experiments": results[i].attrs["digest"],
            "numbers of runs": _dataset.experiment_of(results[i])["runs"],
            "numbers of parts": details[i]["part"][1],
        }

    for i, path in enumerate(parts):
        if "part" not in details[i]:
            raise InputError(f"{path} is a whole result, and not one that --part wrote")
        for what in (what for what, value in identity(i).items() if value != identity(0)[what]):
            opaque = what == "experiments" and is_opaque(results[i].attrs["digest"])
            cause = f", or of one. {OPAQUE_CAUSE}" if opaque else ""
            raise InputError(f"{path} and {parts[0]} are parts of different {what}{cause}")
        if unlike := Basis.of(details[i]).difference(Basis.of(details[0])):
            raise InputError(f"{path} and {parts[0]} were made with {unlike}")
    found, total = Counter(x["part"][0] for x in details), details[0]["part"][1]
    faults = {
        "missing": [n for n in range(1, total + 1) if n not in found],
        "given more than once": sorted(n for n in found if found[n] > 1),
    }
    if told := [f"{what}: {shown(ns)[1:].rstrip(']')}" for what, ns in faults.items() if ns]:
        raise InputError(f"of the {total:,} parts, these are {'; and these are '.join(told)}")


def _shares(result: xr.Dataset, kept: range) -> Iterator[Share]:
    try:
        if sums := held_by(result):
            yield Share(None, _dataset.shard_with(sums))
        for shard in _netcdf.stored_shards(result):
            yield Share(shard if shard.runs.start in kept else None, None if sums else shard)
    except DamagedError:
        number, total = _dataset.details_of(result)["part"]
        raise InputError(f"part {number}/{total} is damaged; run its command again") from None

"""A shard as an .npz file, in which it waits until its study's result is put together."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gril_jax._base._errors import DamagedError
from gril_jax._base._files import atomic
from gril_jax._results._basis import Basis
from gril_jax._results._dataset import Paused, Shard
from gril_jax._results._statistics._sums import PowerSums, RunSums
from gril_jax._results._storage._netcdf import is_damage


def write_shard(shard: Shard, basis: Basis, path: Path) -> None:
    about = {
        "basis": basis,
        "seconds": list(shard.seconds),
        "ran_on": shard.ran_on,
        "is_kept": shard.is_kept,
        "metrics": list(shard.metrics),
        "pending": [(*x[:-1], len(x.state)) for x in shard.pending],
    }
    arrays: dict[str, Any] = {"about": json.dumps(about), "member": shard.member}
    # By checkpoint and then by run, as they lie in memory.
    arrays |= {f"metric {name}": np.moveaxis(x, 3, 1) for name, x in shard.metrics.items()}
    if sums := shard.sums:
        arrays |= {f"own {name}": x.table for name, x in sums.own.items()}
        arrays |= {f"paired {name}": x.table for name, x in sums.paired.items()}
        arrays |= {"pairs": np.array(sums.pairs, int), "members": np.array(sums.members, int)}
    for paused in shard.pending:
        arrays |= {f"state {paused.agent} {i}": x for i, x in enumerate(paused.state)}
    with atomic(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)


def read_shard(path: Path, runs: range) -> tuple[Shard, Basis]:
    content = io.BytesIO(path.read_bytes())  # so that no later error is the disk's
    try:
        with np.load(content, allow_pickle=False) as arrays:
            about = json.loads(str(arrays["about"]))
            metrics = {x: np.moveaxis(arrays[f"metric {x}"], 1, 3) for x in about["metrics"]}
            pending = tuple(
                Paused(
                    agent, first, t, kernel, tuple(arrays[f"state {agent} {i}"] for i in range(n))
                )
                for agent, first, t, kernel, n in about["pending"]
            )
            ran_on = tuple(map(tuple, about["ran_on"]))
            shard = Shard(
                runs,
                arrays["member"],
                metrics,
                about["seconds"],
                pending,
                ran_on,
                about["is_kept"],
                _sums_in(arrays, runs),
            )
    except Exception as error:  # a failed checksum has many types
        if not is_damage(error):
            raise
        raise DamagedError(f"{path} is damaged") from None
    return shard, Basis(*about["basis"])


def _sums_in(arrays: Mapping[str, np.ndarray], runs: range) -> RunSums | None:
    if "pairs" not in arrays:
        return None
    own, paired = (
        {
            x.removeprefix(word): PowerSums(len(runs), arrays[x])
            for x in arrays
            if x.startswith(word)
        }
        for word in ("own ", "paired ")
    )
    pairs = [(base, other) for base, other in arrays["pairs"].tolist()]
    return RunSums(runs, own, pairs, paired, arrays["members"].tolist())

"""Shards on the disk, finished or not, each in one .npz that appears whole."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gril_jax._core._files import atomic
from gril_jax._results._dataset import Shard


class ShardFiles:
    def __init__(self, path: Path) -> None:
        self.path = path

    def put(self, shard: Shard) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = {x: getattr(shard, x) for x in ("member", "seconds", "kernels")}
        arrays |= {f"metric {name}": values for name, values in shard.metrics.items()}
        arrays |= {f"pending {i}": values for i, values in enumerate(shard.pending)}
        with atomic(self._file(shard.runs)) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)

    def get(self, runs: range) -> Shard:
        with self._file(runs).open("rb") as file, np.load(file, allow_pickle=False) as stored:
            arrays = dict(stored)
        metrics, pending = (
            {key.removeprefix(word): x for key, x in arrays.items() if key.startswith(word)}
            for word in ("metric ", "pending ")
        )
        kernels = tuple(map(tuple, arrays["kernels"].tolist()))
        state = tuple(pending.values())
        return Shard(runs, arrays["member"], metrics, arrays["seconds"], state, kernels)

    def scan(self, within: range) -> Iterator[Shard]:
        """The shards that start in `within`, in order. One that fails its checksums is dropped."""
        for runs in self._ranges():
            if runs.start in within:
                try:
                    yield self.get(runs)
                except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
                    warnings.warn(
                        f"{self._file(runs)} is damaged, and is computed again", stacklevel=2
                    )
                    self._file(runs).unlink()

    def clear(self, done: range) -> None:
        """Remove the shards whose runs are all among those `done`, and what a kill left."""
        for runs in self._ranges():
            if runs.start in done and runs[-1] in done:
                self._file(runs).unlink()
        for partial in self.path.glob(".*.partial"):
            partial.unlink()

    def _ranges(self) -> list[range]:
        names = (re.fullmatch(r"runs-(\d+)-(\d+)\.npz", x.name) for x in self.path.glob("*"))
        found = [range(int(name[1]), int(name[2]) + 1) for name in names if name]
        return sorted(found, key=lambda runs: (runs.start, -runs.stop))

    def _file(self, runs: range) -> Path:
        return self.path / f"runs-{runs.start}-{runs[-1]}.npz"

"""Where shards are computed: in this process, or by Dask workers."""

import math
from collections.abc import Iterable, Iterator

from gril_jax._engine import _devices
from gril_jax._numerics._compiling import devices
from gril_jax._results._dataset import Shard
from gril_jax._study._runner import Job, Progress, Runner
from gril_jax._study._study import Study

SAVE_SECONDS = 60.0  # of work on a shard, after which its state is handed back to be saved


class Pool:
    """Computes shards in this process. `_dask.Cluster` computes them on workers."""

    @property
    def device(self) -> str:
        return _devices.describe(devices())

    def split(self, study: Study, missing: list[range]) -> list[range]:
        """Divide the `missing` runs into the runs of each shard."""
        size = study.shard_runs
        return [runs[i : i + size] for runs in missing for i in range(0, len(runs), size)]

    def run(
        self, study: Study, jobs: Iterable[Job], progress: Progress, *, saving: bool = False
    ) -> Iterator[Shard]:
        """Yields each finished shard, and if `saving` its state every `SAVE_SECONDS` too."""
        runner, save_after = Runner(study), SAVE_SECONDS if saving else math.inf
        for job in jobs:
            yield (shard := runner.compute(job, progress, save_after))
            while shard.pending:
                yield (shard := runner.compute(shard, progress, save_after))

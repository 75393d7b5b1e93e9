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
    """This process alone."""

    @property
    def device(self) -> str:
        return _devices.describe(devices())

    def cut(self, study: Study, missing: list[range]) -> list[range]:
        """The runs of each shard."""
        size = study.shard_runs
        return [runs[i : i + size] for runs in missing for i in range(0, len(runs), size)]

    def run(
        self, study: Study, jobs: Iterable[Job], progress: Progress, *, saving: bool = False
    ) -> Iterator[Shard]:
        """Yields each shard as it ends, and if `saving` also now and then before."""
        runner, patience = Runner(study), SAVE_SECONDS if saving else math.inf
        for job in jobs:
            yield (shard := runner.compute(job, progress, patience))
            while shard.pending:
                yield (shard := runner.compute(shard, progress, patience))

"""The plain loop over epochs and steps, which every other kernel is tested against."""

import dataclasses
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from gril_jax._base._arrays import Array, Flag, Index
from gril_jax._engine._reference import read, resample_if_due, start, tallied_step
from gril_jax._engine._run import Run, Setup


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Advances blocks of runs. This one is the reference: it serves everything, and tunes nothing.

    Every subclass takes the same steps, and is tested for that.
    """

    name: ClassVar[str] = "reference"
    run_axis: ClassVar[int] = 0  # where it wants the runs. Between calls they are stored that way
    steps_for_one: ClassVar[int] = 1  # about how many steps it takes while others take one

    @property
    def busy_share(self) -> float:
        """About how much of what a run carries is touched at most steps. It sizes blocks."""
        return 1.0

    def start(self, setup: Setup, origins: tuple[Array, Array]) -> Run:
        return jax.vmap(partial(start, setup))(*origins)

    def read(self, setup: Setup, block: Run, t: Index) -> dict[str, Any]:
        return jax.vmap(lambda run: read(setup, run, t))(block)

    def skim(self, setup: Setup, block: Run, t: Index) -> dict[str, Any]:
        """`read` without the posterior's standard metrics, which can cost more than the steps."""
        read = [i for i, tally in enumerate(setup.tallies) if not tally.may_be_skimmed]
        tallies, tallied = (tuple(x[i] for i in read) for x in (setup.tallies, block.tallied))
        return self.read(setup.replace(tallies=tallies), block._replace(tallied=tallied), t)

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        """Take steps `t` to `stop` − 1: an outer loop over epochs, and `walk` within.

        The step stays one number for all runs if `due` depends on nothing else. Otherwise each run
        keeps its own, and waits at its epoch's end for the others to reach theirs.
        """

        def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            run, resampled = resample_if_due(setup, carry[1], carry[0])
            return self.walk(setup, run, carry[0], stop, resampled)

        def one(run: Run) -> Run:
            return lax.while_loop(lambda carry: carry[0] < stop, epoch, (t, run))[1]

        return jax.vmap(one)(block)

    def walk(
        self, setup: Setup, run: Run, first: Index, stop: Index, resampled: Flag
    ) -> tuple[Index, Run]:
        """One run's steps from `first`, until `stop` or the epoch's end, and where they ended."""

        def take(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            t, run = carry
            return t + 1, tallied_step(setup, run, t, resampled & (t == first))[0]

        return lax.while_loop(partial(goes_on, setup, first, stop), take, (first, run))


def goes_on(setup: Setup, first: Index, stop: Index, carry: tuple[Index, Run]) -> Flag:
    """Whether the walk that began at step `first` takes the step that the run is now before."""
    t, run = carry
    due = setup.actor.due(run.memory, jnp.minimum(t, stop - 1))  # a window may end at `stop`
    return (t < stop) & ((t == first) | jnp.logical_not(due))

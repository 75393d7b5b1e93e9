"""What a kernel is given: all that the runs share, and all that one run carries."""

from typing import Any, NamedTuple

from jaxtyping import Int, UInt64

from gril_jax._base._arrays import Array, Index
from gril_jax._base._checks import is_ours
from gril_jax._base._records import Record, static
from gril_jax._engine._faults import Fault
from gril_jax._fast._random import Key, Purpose, key_for, noise_for
from gril_jax._tallies import Count, Memory, Tally
from gril_jax.agents._protocol._actor import Actor
from gril_jax.envs._aligning import Reader
from gril_jax.envs._forms._model import Model, World


class Setup(Record):
    """All that the runs of one agent share."""

    truths: Model
    actor: Actor
    tallies: tuple[Tally, ...]
    reader: Reader | None = None  # unless the agent gets the truth's percepts as they are
    refutable: bool = static(default=False)  # whether a truth may refute all of the agent's members
    well_specified: bool = static(default=False)  # whether it is a member that the agent weighs

    def noise(self, stream: UInt64[Array, ""], t: Index) -> Key:
        """The truth's key of step `t`. A user's model gets one that `jax.random` takes."""
        if is_ours(self.truths):
            return noise_for(stream, t)
        return key_for(stream, Purpose.ENVIRONMENT, t)


class Run(NamedTuple):
    """All that one run carries. In a block of runs, each array has one more axis in front."""

    stream: UInt64[Array, "*runs"]
    truth: Int[Array, "*runs"]
    world: World
    memory: Memory
    tallied: tuple[Count, ...]  # one for each tally
    fault: "Fault | None"  # None where no code of a user's could make one
    context: Any = None  # what the reader keeps

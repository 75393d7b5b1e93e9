"""What one file holds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Space(NamedTuple):
    """The states, the actions or the observations."""

    size: int
    names: tuple[str, ...] | None = None  # None if the file gave a count

    @property
    def labels(self) -> tuple[str, ...]:
        return self.names or tuple(map(str, range(self.size)))


class FileModel(NamedTuple):
    """An MDP has the states as its observations, and `observations` None."""

    states: Space
    actions: Space
    signals: Space
    transitions: NDArray[np.float64]  # [S, A, S]
    observations: NDArray[np.float64] | None  # [A, S, O]
    rewards: NDArray[np.float64]  # [S, A, S, O], any axis of size 1; costs are negated
    start: NDArray[np.float64]  # [S]
    discount: float | None
    costs: bool = False

"""What runs depend on beyond their study's digest. Runs are joined only if they share it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Basis(NamedTuple):
    gril_jax: str  # the version
    jax: str  # the version, on which its random numbers depend
    # Where plans and the regret's comparator come from a search: the bounds that it reached. A
    # search follows rounding errors, so another processor or BLAS can reach other bounds.
    searched: list[float]

    @classmethod
    def of(cls, details: Mapping[str, Any]) -> "Basis":
        """Of a stored result."""
        return cls(details["versions"]["gril_jax"], details["versions"]["jax"], details["searched"])

    def difference(self, other: "Basis") -> str | None:
        """What keeps the two from being joined, as it follows the words "made with"."""
        if self.gril_jax != other.gril_jax:
            return f"different versions of gril_jax ({self.gril_jax} and {other.gril_jax})"
        if self.jax != other.jax:
            return f"different versions of JAX ({self.jax} and {other.jax})"
        ours, theirs = np.array(self.searched), np.array(other.searched)
        rounding = 1e-9 * np.abs(ours[np.isfinite(ours)]).max(initial=0)
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, rounding, True):
            return (
                "different plans or comparators for the regret, since unlike processors lead a "
                "search to unlike bounds. Use nodes of one kind, or workers, which share one plan"
            )
        return None

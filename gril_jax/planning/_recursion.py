"""Undiscounted value iteration for up to 10⁹ steps, by extrapolation.

The optimal sums eventually grow linearly in the number of steps, apart from a periodic part. So
they are backed up a *stride* of steps at a time. When two strides add the same slope, the recursion
jumps ahead along that line, and checks the slope again at the far end.
"""

from abc import ABC, abstractmethod
from collections import Counter
from typing import ClassVar, NamedTuple, Self

import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Index, size_of
from gril_jax._base._records import Record
from gril_jax._compiling._jit import jit

# These cover every period up to 4, 6, 7, 10, 12 and 15 steps.
_STRIDES = np.array([12, 60, 420, 2520, 27720, 360360])
_STAGES = 8 * _STRIDES.cumsum()  # failed steps after which the next stride is also tried
_TRIES = 3  # failures of one stride before the next is tried
_ORDINARY = 2.0**20  # larger values count as penalties, whose rounding excuses no other state
_CALL_COST = 40_000  # the overhead of one backup in NumPy, counted in bytes processed
_COMPILE_COST = 400_000_000  # in the same units
_COST_PER_CALL = 2**32  # so that Python regains control, and can handle Ctrl-C


class Backup(Record, ABC):
    """Maps the optimal sums of t steps to those of t + 1, for T members.

    It must be monotone and convex, commute with adding a constant, have ordinary rewards of size
    about 1, and accept both NumPy's arrays and, if it `compiles`, JAX's.
    """

    compiles: ClassVar[bool] = True

    @abstractmethod
    def __call__(self, value: Float[Array, "S T"]) -> Float[Array, "S T"]: ...

    def of(self, members: Int[np.ndarray, " N"]) -> Self:
        """The backup of these members alone."""
        return self


class PartialSums(NamedTuple):
    """Each member's sums so far, `offset + value`, and the state of its search for a line."""

    # Shifted so that its least |entry| is 0, to keep rounding small.
    value: Float[np.ndarray, "S T"]
    offset: Float[np.ndarray, " T"]
    slope: Float[np.ndarray, "S T"]  # what one stride added
    verified: Bool[np.ndarray, " T"]  # whether a jump has confirmed that slope
    tries: Int[np.ndarray, " T"]  # strides that found no line
    spent: Int[np.ndarray, " T"]  # the steps in those strides
    most_strides: Int[np.ndarray, " T"]  # the most strides that the next jump tries

    @classmethod
    def fresh(
        cls, value: Float[np.ndarray, "S T"], offset: np.ndarray | float = 0.0
    ) -> "PartialSums":
        none, slope = np.zeros(value.shape[1], int), np.full(value.shape, np.inf)
        return cls(value, none + offset, slope, none > 0, none, none, none + 2**31)

    @property
    def stage(self) -> Int[np.ndarray, " T"]:
        return np.searchsorted(_STAGES[:-1], self.spent, "right") + self.spent // _STAGES[-1]

    @property
    def stride(self) -> Int[np.ndarray, " T"]:
        """Cycles through the strides tried so far, since a short one may yet succeed."""
        return _STRIDES[self.tries // _TRIES % np.minimum(self.stage + 1, len(_STRIDES))]


class Recursion:
    def __init__(self, backup: Backup) -> None:
        self.backup = backup
        self._work: Counter[int] = Counter()  # the cost so far, by padded number of members

    def extend(self, sums: PartialSums, steps: Int[np.ndarray, " T"]) -> PartialSums:
        """Back each member up by its own number of `steps`."""
        if len(sums.value) == 1:  # with one state, each step adds the same
            each = np.asarray(self.backup(np.zeros_like(sums.value)))[0]
            return sums._replace(offset=sums.offset + steps * each)
        sums, left = PartialSums(*map(np.array, sums)), np.array(steps)
        while len(members := np.flatnonzero(left)):
            own = PartialSums(*(x[..., members] for x in sums))
            with np.errstate(invalid="ignore"):  # the first slope is infinite
                own, left[members] = self._stride(members, own, left[members])
            for whole, part in zip(sums, own, strict=True):
                whole[..., members] = part
        return sums

    def _stride(
        self, members: np.ndarray, sums: PartialSums, left: np.ndarray
    ) -> tuple[PartialSums, np.ndarray]:
        """Take one stride of the `left` steps, and then jump ahead if the sums have turned linear.

        A stride is a convex map of the values. So if it adds the same slope at both ends of a line,
        it does so all along it: no action can overtake the best one in between.
        """
        stride, ordinary = sums.stride, _ORDINARY * 16.0 ** np.minimum(sums.stage, 200)

        def agree(first: np.ndarray, second: np.ndarray, value: np.ndarray) -> np.ndarray:
            """Whether they are equal up to the rounding of this state and the ordinary ones."""
            size = np.abs(value)
            scale = np.maximum(size, np.max(size * (size < ordinary), axis=0)) + 1
            return np.abs(first - second) <= 4 * np.finfo(float).eps * stride * scale

        def smallest(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.abs(value).argmin(axis=0), np.arange(len(members))

        whole, steps = left >= stride, np.minimum(left, stride)
        value = self._repeat(members, sums.value, steps)
        linear = whole & agree(value - sums.value, sums.slope, value).all(axis=0)
        # Keep a verified slope: it was measured on smaller values, and so has less rounding.
        slope = np.where(whole & ~(linear & sums.verified), value - sums.value, sums.slope)

        strides = np.where(linear, np.clip(left // stride - 2, 0, sums.most_strides), 0)
        gain = np.where(linear, slope[smallest(value)], 0)
        drift = np.where(linear & ~agree(slope, gain, sums.value * ~sums.verified), slope - gain, 0)
        far = value + strides * drift
        beyond = self._repeat(members, far, np.where(strides > 0, stride, 0))
        jumped = (strides > 0) & agree(beyond - far, slope, far).all(axis=0)
        missed = (strides > 0) & ~jumped

        value = np.where(jumped, beyond, value)
        failed = missed | ~linear & (whole | ~sums.verified & (stride > _STRIDES[0]))
        tried = sums._replace(tries=sums.tries + failed, spent=sums.spent + failed * steps)
        kept = tried.stride == stride
        extended = tried._replace(
            value=value - value[smallest(value)],
            offset=sums.offset + value[smallest(value)] + np.where(jumped, strides * gain, 0),
            slope=np.where(kept, slope, np.inf),
            verified=kept & (jumped | sums.verified & (linear | ~whole)),
            most_strides=np.where(
                missed, strides // 4 + 1, np.minimum(sums.most_strides << jumped, 2**31)
            ),
        )
        return extended, left - steps - np.where(jumped, (strides + 1) * stride, 0)

    def _repeat(self, members: np.ndarray, value: np.ndarray, steps: np.ndarray) -> np.ndarray:
        value, done = value.copy(), 0
        for most in np.unique(steps[steps > 0]).tolist():
            going = np.flatnonzero(steps >= most)
            value[:, going] = self._repeat_all(members[going], value[:, going], most - done)
            done = most
        return value

    def _repeat_all(self, members: np.ndarray, value: np.ndarray, steps: int) -> np.ndarray:
        """Apply the backup `steps` times: in NumPy, until that has cost as much as compiling."""
        count, size = len(members), 2 ** (len(members) - 1).bit_length()
        compiled = self._work[size] > _COMPILE_COST
        places = np.arange(size if compiled else count) % count
        backup, found = self.backup.of(members[places]), np.ascontiguousarray(value[:, places])
        cost = _CALL_COST + size_of(backup)
        self._work[size] += steps * cost * backup.compiles
        if self._work[size] <= _COMPILE_COST:
            for _ in range(steps):
                found = np.asarray(backup(found))
            return found
        if not compiled:
            return self._repeat_all(members, value, steps)
        for done in range(0, steps, most := _COST_PER_CALL // cost + 1):
            found = np.asarray(_repeated(backup, found, min(most, steps - done)))
        return found[:, :count]


@jit
def _repeated(backup: Backup, value: Float[Array, "S T"], steps: Index) -> Float[Array, "S T"]:
    return lax.fori_loop(0, steps, lambda _, sums: backup(sums), value)

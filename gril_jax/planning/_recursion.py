"""Repeat an undiscounted backup up to 10⁹ times, by jumping along the line that it settles on."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import NamedTuple, Self

import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int

from gril_jax._numerics._compiling import jit
from gril_jax._numerics._records import Array, Index, Record, size_of

# Each is a multiple of every period up to 4, 6, 7, 10, 12 and 15.
_STRIDES = np.array([12, 60, 420, 2520, 27720, 360360])
_STAGES = 8 * _STRIDES.cumsum()  # steps without a jump, after which a longer stride is tried too
_TRIES = 3  # of one stride in a row
_ORDINARY = 2.0**20  # the size up to which values share their rounding, at first
_CALL, _COMPILING = 40_000, 400_000_000  # what each costs, in bytes that NumPy works through
_PAUSE = 2**32  # bytes between returns to Python, where Ctrl-C is heard


class Backup(Record, ABC):
    """Maps the sums of t steps to those of t + 1, for T members.

    It is monotone and convex, passes an added constant through, and has ordinary rewards of size
    about 1. It must serve NumPy's arrays and JAX's.
    """

    @abstractmethod
    def __call__(self, value: Float[Array, "S T"]) -> Float[Array, "S T"]: ...

    def of(self, members: Int[np.ndarray, " N"]) -> Self:
        """For these members alone."""
        return self


class PartialSums(NamedTuple):
    """The sums of one member are `offset + value`."""

    value: Float[np.ndarray, "S T"]  # its smallest in size is 0, so rounding does not grow with t
    offset: Float[np.ndarray, " T"]
    slope: Float[np.ndarray, "S T"]  # what one stride added
    proven: Bool[np.ndarray, " T"]  # whether a jump has borne that slope out
    tries: Int[np.ndarray, " T"]  # strides that found no line
    spent: Int[np.ndarray, " T"]  # the steps of those
    reach: Int[np.ndarray, " T"]  # the most strides that the next jump tries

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
        """The short ones come round again, since a member may only be slow to settle."""
        return _STRIDES[self.tries // _TRIES % np.minimum(self.stage + 1, len(_STRIDES))]


class Recursion:
    def __init__(self, backup: Backup) -> None:
        self.backup = backup
        self._work: Counter[int] = Counter()  # done or asked for, by the number of members

    def extend(self, sums: PartialSums, steps: Int[np.ndarray, " T"]) -> PartialSums:
        """Back each member up its number of `steps` times. One that is done costs nothing more."""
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
        """Add one stride of the `left` steps, and then jump ahead if the sums have turned linear.

        A stride maps values convexly. So if it adds the same slope here and at the far end of a
        line, it does so all along the line: no action can overtake the best one in between.
        """
        stride, ordinary = sums.stride, _ORDINARY * 16.0 ** np.minimum(sums.stage, 200)

        def agree(first: np.ndarray, second: np.ndarray, value: np.ndarray) -> np.ndarray:
            """In each state, to its own rounding and the ordinary states', but not a penalty's."""
            size = np.abs(value)
            scale = np.maximum(size, np.max(size * (size < ordinary), axis=0)) + 1
            return np.abs(first - second) <= 4 * np.finfo(float).eps * stride * scale

        def finest(value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return np.abs(value).argmin(axis=0), np.arange(len(members))

        whole, steps = left >= stride, np.minimum(left, stride)
        value = self._repeat(members, sums.value, steps)
        linear = whole & agree(value - sums.value, sums.slope, value).all(axis=0)
        # A proven slope was measured on smaller values, so it has less rounding than a new one.
        slope = np.where(whole & ~(linear & sums.proven), value - sums.value, sums.slope)

        strides = np.where(linear, np.clip(left // stride - 2, 0, sums.reach), 0)
        gain = np.where(linear, slope[finest(value)], 0)
        tilt = np.where(linear & ~agree(slope, gain, sums.value * ~sums.proven), slope - gain, 0)
        far = value + strides * tilt
        beyond = self._repeat(members, far, np.where(strides > 0, stride, 0))
        jumped = (strides > 0) & agree(beyond - far, slope, far).all(axis=0)
        missed = (strides > 0) & ~jumped

        value = np.where(jumped, beyond, value)
        failed = missed | ~linear & (whole | ~sums.proven & (stride > _STRIDES[0]))
        tried = sums._replace(tries=sums.tries + failed, spent=sums.spent + failed * steps)
        kept = tried.stride == stride
        extended = tried._replace(
            value=value - value[finest(value)],
            offset=sums.offset + value[finest(value)] + np.where(jumped, strides * gain, 0),
            slope=np.where(kept, slope, np.inf),
            proven=kept & (jumped | sums.proven & (linear | ~whole)),
            reach=np.where(missed, strides // 4 + 1, np.minimum(sums.reach << jumped, 2**31)),
        )
        return extended, left - steps - np.where(jumped, (strides + 1) * stride, 0)

    def _repeat(self, members: np.ndarray, value: np.ndarray, steps: np.ndarray) -> np.ndarray:
        value, done = value.copy(), 0
        for most in np.unique(steps[steps > 0]).tolist():
            going = np.flatnonzero(steps >= most)
            value[:, going] = self._together(members[going], value[:, going], most - done)
            done = most
        return value

    def _together(self, members: np.ndarray, value: np.ndarray, steps: int) -> np.ndarray:
        """In NumPy, until that has cost as much as compiling for about so many members would."""
        count, size = len(members), 2 ** (len(members) - 1).bit_length()
        compiled = self._work[size] > _COMPILING
        places = np.arange(size if compiled else count) % count
        backup, found = self.backup.of(members[places]), np.ascontiguousarray(value[:, places])
        cost = _CALL + size_of(backup)
        self._work[size] += steps * cost
        if self._work[size] <= _COMPILING:
            for _ in range(steps):
                found = np.asarray(backup(found))
            return found
        if not compiled:
            return self._together(members, value, steps)
        for done in range(0, steps, most := _PAUSE // cost + 1):
            found = np.asarray(_repeated(backup, found, min(most, steps - done)))
        return found[:, :count]


@jit
def _repeated(backup: Backup, value: Float[Array, "S T"], steps: Index) -> Float[Array, "S T"]:
    return lax.fori_loop(0, steps, lambda _, sums: backup(sums), value)

"""What an actor may tell the engine for speed alone. None of it changes a step."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from jaxtyping import Bool, Int

from gril_jax._base._arrays import Array, Flag, Index
from gril_jax._base._records import Record
from gril_jax._fast._random import Key
from gril_jax._tallies import Memory
from gril_jax.envs._forms._model import Model


class Pace(NamedTuple):
    """What an actor, or a sampler's belief, says about itself, so that it gets the fastest loop."""

    # The lengths of its epochs, if all runs have the same ones. It then has `epoch_end`.
    lengths: tuple[int, ...] | None = None
    mean_epoch: float = math.inf  # in steps
    in_lockstep: bool = False  # whether a run that is due should draw without waiting for others
    in_lanes: bool = False  # whether its steps are written for arrays that have the runs last
    absorbs: bool = False  # of a belief: whether it has `absorb`, so that its sampler can count
    period: int = 0  # of a belief: the most steps between two calls of its `catch_up`; 0 for none
    scratch: int = 0  # about how many numbers a step works on beyond the memory. It sizes blocks
    idle: int = 0  # the bytes of its memory of which a step touches next to none
    step_cost: int = 1  # in plain steps. Spare runs fill a block only where that costs little


class Conditions(NamedTuple):
    """What is known of an actor's runs, which decides the shortcuts that it may take."""

    truths: Model
    cheap_draws: bool  # whether a draw from grouped counts costs no more than a step's update
    refutable: bool  # whether a truth may refute every member of the agent's class
    well_specified: bool  # whether every truth is a member to which the agent gives weight
    # Whether a metric can tell identical actions apart, or read a hopeless member's state.
    metrics_need_full_state: bool
    counts_suffice: bool = False  # whether the truth and every metric can take an epoch at once
    late: int = 0  # under late feedback, the most steps that it hears of at once


class Counting(Record, ABC):
    """How an actor takes a whole epoch on an MDP: it keeps to a table, and learns from counts.

    A kernel calls `action_in` and `absorb` in place of the actor's `act` and `observe`.
    """

    @abstractmethod
    def action_in(self, memory: Memory, state: Index, t: Index, key: Key) -> Index:
        """The action of step `t` in `state`. Only the actor's `resample` changes this table."""

    def choices_in(self, memory: Memory, state: Index, t: Index) -> Bool[Array, " A"] | None:
        """The tied actions among which `action_in` draws, or None if it draws nothing."""
        return None

    def policy_holds(self, t: Index) -> Index | None:
        """For how many steps from `t` `action_in` keeps one policy; None if it soon changes."""
        return None

    @abstractmethod
    def absorb(self, memory: Memory, counts: Int[Array, "S A B"], state: Index, t: Index) -> Memory:
        """The memory after many steps at once, from the `counts` of their outcomes.

        It must equal what `observe` gives step by step. The last step is `t`, and led to `state`.
        """


class Pausing(Record, ABC):
    """How an actor catches up, every few steps, on costly work that its steps put off."""

    @abstractmethod
    def next_pause(self, t: Index) -> Index:
        """The first step after `t` before which it must `catch_up`."""

    @abstractmethod
    def catch_up(self, memory: Memory, wanted: Flag) -> Memory:
        """The memory once that work is done, or as it is unless `wanted`."""

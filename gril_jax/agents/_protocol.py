"""What the engine asks of an agent."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from gril_jax._core import _checks
from gril_jax._core._checks import Settings, checked, is_ours
from gril_jax._core._errors import InputError
from gril_jax._core._overriding import offers, overrides
from gril_jax._core._records import NEVER, Array, Flag, Index, Record
from gril_jax._fast._random import Key, split
from gril_jax._tallies import Memory
from gril_jax.agents._needs import Need
from gril_jax.agents._problem import Preparation, Problem
from gril_jax.envs._model import Model, Percept
from gril_jax.planning._plan import most_lost


class Pace(NamedTuple):
    """What an actor tells the engine about itself, so that it gets the fastest loop that suits."""

    # The lengths of its epochs, if all runs have the same ones. It then has `epoch_end`.
    lengths: tuple[int, ...] | None = None
    mean_epoch: float = math.inf  # in steps
    in_lockstep: bool = False  # whether a run that is due should draw without waiting for others
    in_lanes: bool = False  # whether its steps are written for arrays that have the runs last
    absorbs: bool = False  # whether it has `action_in` and `absorb`
    period: int = 0  # the most steps between two calls of its `catch_up`, or 0 if it needs none
    scratch: int = 0  # about how many numbers a step works on beyond the memory. It sizes blocks
    idle: int = 0  # the bytes of its memory of which a step touches next to none
    step_cost: int = 1  # in plain steps. Spare runs fill a block only where that costs little


class Conditions(NamedTuple):
    """What is known of an actor's runs, which decides the shortcuts that it may take."""

    truths: Model
    cheap_draws: bool  # whether a draw from grouped counts costs no more than a step's update
    refutable: bool  # whether a truth may refute every member of the agent's class
    well_specified: bool  # whether every truth is a member to which the agent gives weight
    watched: bool  # whether a metric can tell identical actions apart, or read a hopeless member
    counts_suffice: bool = False  # whether the truth and every metric can take an epoch at once
    late: int = 0  # under late feedback, the most steps that it hears of at once


class Actor(Record, ABC):
    """An agent made ready for one problem: arrays in its fields, and pure methods for one run.

    Step t calls `resample` if it is `due`, then `act`, then `observe`. If its `pace` says that it
    `absorbs`, an epoch on an MDP calls `action_in` and `absorb` in place of the last two.
    """

    @abstractmethod
    def start(self, percept: Percept, key: Key) -> Memory:
        """The memory before the first step."""

    def due(self, memory: Memory, t: Index) -> Flag:
        """Whether to resample before step `t`."""
        return False

    def resample(self, memory: Memory, t: Index, key: Key) -> Memory:
        """The memory at the start of an epoch. Costly work belongs here, outside the step loop."""
        return memory

    @abstractmethod
    def act(self, memory: Memory, t: Index, key: Key) -> tuple[Memory, Index]:
        """The memory, and the action of step `t`."""

    def observe(self, memory: Memory, t: Index, action: Index, percept: Percept) -> Memory:
        """The memory after the percept of step `t`."""
        return memory

    # For late feedback, on any class but a bandit.

    def place_in(self, memory: Memory) -> Any:
        """The part of the memory that says where the run is. The rest is what it has learnt."""
        return None

    def with_place(self, memory: Memory, place: Any) -> Memory:
        """The memory with the part that `place_in` gives replaced by `place`."""
        return memory

    def checked(self, problem: Problem) -> "Actor":
        """Itself, after refusing any parts that do not fit each other or the `problem`."""
        return self

    # For metrics and measures.

    def shown(self, memory: Memory) -> Memory:
        """The memory in the form that metrics receive as `step.memory`."""
        return memory

    def log_posterior(self, memory: Memory) -> Float[Array, " M"] | None:
        """The log-weights of the members, up to a constant, if the agent has them."""
        return None

    def drawn(self, memory: Memory) -> Index | None:
        """The member whose policy the agent follows, if there is one. Traces show it."""
        return None

    def action_law(self, memory: Memory, t: Index, drew: Flag) -> Float[Array, " A"] | None:
        """Each action's probability at step `t`, if it is known. Traces show it.

        `memory` is the one that `act` gets. If the agent `drew` just now, average over that draw.
        """
        return None

    def arm_estimates(self, memory: Memory, t: Index, key: Key) -> Float[Array, " A"] | None:
        """On a bandit, a value for each arm after step `t`. The highest is the one it recommends.

        NaN ranks last. Without these, it recommends by its `log_posterior` if it has one, and
        otherwise by the mean of the rewards that it has heard.
        """
        return None

    def given_truth(self, memory: Memory, truth: Index) -> Memory:
        """The first memory, for an agent that `knows_truth`."""
        return memory

    def rebranch(self, memory: Memory, t: Index, key: Key) -> Memory:
        """The memory before step `t` with its private draws made afresh, given the history.

        Measures that branch futures need it. An actor that keeps no such draws returns `memory`.
        """
        raise InputError("it cannot redraw its private draws, so no future can branch off its runs")

    def for_branching(self) -> "Actor":
        """An actor that takes the same steps, and also keeps what `rebranch` needs.

        Only measures that branch ask for it, so ordinary runs do not carry that extra memory. Its
        `rebranch` returns a memory of this actor's.
        """
        return self

    # For speed alone. A subclass that overrides any method loses its parent's shortcuts.

    def specialised(self, conditions: Conditions) -> "Actor":
        """An actor that takes the same steps with less work, given these `conditions`."""
        return self

    def pace(self) -> Pace:
        """How often it resamples, and which shortcuts for speed it supports, such as `absorb`."""
        return Pace(None if overrides(self, Actor, "due") else (NEVER,))

    def epoch_end(self, t: Index) -> Index:
        """The first step after `t` at which it is due."""
        return NEVER

    def action_in(self, memory: Memory, state: Index, t: Index, key: Key) -> Index:
        """On an MDP, the action of step `t` in `state`. Only `resample` changes this table."""
        raise NotImplementedError

    def choices_in(self, memory: Memory, state: Index, t: Index) -> Bool[Array, " A"] | None:
        """The tied actions among which `action_in` draws, or None if it draws nothing."""
        return None

    def policy_holds(self, t: Index) -> Index | None:
        """For how many steps from `t` `action_in` keeps one policy; None if it soon changes."""
        return None

    def absorb(self, memory: Memory, counts: Int[Array, "S A B"], state: Index, t: Index) -> Memory:
        """The memory after many steps at once, from the `counts` of their outcomes.

        It must equal what `observe` gives step by step. The last step is `t`, and led to `state`.
        """
        raise NotImplementedError

    def next_pause(self, t: Index) -> Index:
        """The first step after `t` before which it must `catch_up`."""
        return NEVER

    def catch_up(self, memory: Memory, wanted: Flag) -> Memory:
        """If `wanted`, do the costly work that the last steps have put off."""
        return memory


def pace_of(actor: Actor) -> Pace:
    """`actor.pace`, unless a subclass has overridden a method that this describes."""
    return actor.pace() if offers(actor, "pace") else Actor.pace(actor)


def specialised(actor: Actor, conditions: Conditions) -> Actor:
    """`actor.specialised`, unless a subclass has overridden a method that this stands in for."""
    return actor.specialised(conditions) if offers(actor, "specialised") else actor


class Agent(Settings, ABC):
    """An agent's settings. They stay on the host, and never enter a kernel."""

    forms: ClassVar[tuple[str, ...]] = ("mdps", "machines", "pomdps", "models")  # that it serves
    knows_truth: ClassVar[bool] = False  # if so, it is prepared afresh for a random family's truths
    seeks_reward: ClassVar[bool] = True
    ignores_feedback: ClassVar[bool] = False  # whether it learns nothing from its percepts

    @property
    def needs(self) -> tuple[Need, ...]:
        """The properties that a class must have."""
        return ()

    @property
    def maximises_reward(self) -> bool:
        """Whether each action is the best for the rewards, in some member or in the mixture."""
        return False

    @abstractmethod
    def prepare(self, problem: Problem) -> Actor:
        """The actor for `problem`. Raises `InputError` if the agent cannot serve it."""


@dataclass(frozen=True, kw_only=True)
class Choosing(Agent):
    """An agent whose ties go at random, or with `ties="first"` to the lowest index."""

    ties: str = checked("random", _checks.choice, ("first", "random"))

    @property
    def random_ties(self) -> bool:
        return self.ties == "random"


def tie_key(key: Key, random_ties: bool, number: int = 0) -> Key:
    """The key for the `number`-th tie of a step, or None if ties go to the lowest index."""
    return split(key, 2**33 + number) if random_ties else None


def prepared(agent: Agent, problem: Problem) -> tuple[Actor, Preparation]:
    """The agent's actor, and what it used and noted. A refusal names agents that would serve."""
    if lack := lacking(agent, problem):
        serving = sorted({x.kind for x in _built_in(Agent) if not lacking(x(), problem)})
        raise InputError(f"{lack}. These agents serve this class: {', '.join(serving)}")
    with problem.preparing() as preparation:
        actor = agent.prepare(problem)
        return actor.checked(problem) if isinstance(actor, Actor) else actor, preparation


def lacking(agent: Agent, problem: Problem) -> str | None:
    """What keeps the agent from serving the class."""
    if problem.model.name not in agent.forms:
        form = problem.model.describe()["form"]
        return f"it serves {' and '.join(agent.forms)}, and the class is {form}"
    return next(filter(None, (need(problem) for need in agent.needs)), None)


def _built_in(base: Any) -> Iterator[type[Agent]]:
    for kind in base.__subclasses__():
        if kind.__module__.startswith(__package__):
            yield from [kind] * ("kind" in vars(kind)) + list(_built_in(kind))


def largest_gap(agent: Agent, problem: Problem, t: int) -> float:
    """A bound on the agent's value gap at step `t`."""
    if problem.environments.is_random:  # whose model shows the rewards, and not their means
        return float(np.ptp(problem.form.reward_range()))
    maximises = agent.maximises_reward and is_ours(agent) and problem.shares_members
    return most_lost(problem.form, problem.discount, t, maximises=maximises)

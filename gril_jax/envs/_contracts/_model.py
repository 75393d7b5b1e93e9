"""The least that a study needs of a class: how its truths step."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeGuard, TypeVar

import jax.numpy as jnp
from jaxtyping import Bool, Float

from gril_jax._numerics._records import Array, Index, Real, Record
from gril_jax._numerics._streams import Key
from gril_jax._support._errors import InputError
from gril_jax._support._overrides import unchanged

World: TypeAlias = Any  # one truth's state, as a pytree; agents never see it
Filter: TypeAlias = Any  # every member's state or belief given the history, as a pytree


_Form = TypeVar("_Form", bound="Model")


class Percept(NamedTuple):
    """What an agent receives after an action, and once before the first."""

    outcome: Index = 0  # which of the step's outcomes occurred, in a class that lists them
    observation: Any = 0  # in an MDP, the state arrived in
    reward: Real = math.nan  # NaN if the class hides it
    state: Any = None  # in an MDP, the state in which the next action is taken


class Model(Record, ABC):
    """The members of a class: arrays in its fields, and pure methods for one run.

    A subclass needs `members`, `actions`, `reset` and `step`. Agents that keep a posterior also
    need `update`, and `start` if the members must remember anything but `percept.state`.
    """

    name: ClassVar[str] = "models"  # as an agent's `forms` lists it

    @property
    @abstractmethod
    def members(self) -> int: ...

    @property
    @abstractmethod
    def actions(self) -> int: ...

    @abstractmethod
    def reset(self, member: Index, key: Key) -> tuple[World, Percept]:
        """Start a run whose truth is `member`."""

    @abstractmethod
    def step(
        self, member: Index, world: World, t: Index, action: Index, key: Key
    ) -> tuple[World, Percept]:
        """Take step `t` in `member`."""

    def paid(self, world: World, percept: Percept) -> Real:
        """The reward of the step that gave these, even if the percept hides it."""
        return percept.reward

    def expected_reward(self, member: Index, world: World, t: Index, action: Index) -> Real | None:
        """The mean reward of step `t`, if it is known. It makes `regret` less noisy."""
        return None

    def action_gap(self, member: Index, world: World, t: Index, action: Index) -> Real | None:
        """In a bandit, where no action changes what follows: the best mean less this action's.

        With it, and `expected_reward`, regret is against the best action of each step.
        """
        return None

    def arm_features(self, state: Any) -> Float[Array, "A D"] | None:
        """For linear agents: a vector for each action, given the last percept's `state`."""
        return None

    def stated_range(self) -> tuple[float, float] | None:
        """The least and the largest reward, if they are known. Agents scale their bonuses to it."""
        return None

    def stated_noise(self) -> float | None:
        """The standard deviation of a reward, if that is Gaussian. Agents take it as theirs."""
        return None

    def usual_reward(self) -> float:
        """For Gaussian rewards: one near the best arms' means, subtracted to keep sums accurate."""
        return 0.0

    def permitted(self, state: Any) -> Bool[Array, " A"] | None:
        """The actions that exist in a state that the agent sees, or None if all always do."""
        return None

    def only_permitted(self, values: Float[Array, " A"], state: Any) -> Float[Array, " A"]:
        """`values`, with −∞ for the actions that do not exist there."""
        permitted = self.permitted(state)
        return values if permitted is None else jnp.where(permitted, values, -jnp.inf)

    def start(self, percept: Percept) -> Filter:
        """The filter before the first action."""
        return percept.state

    def update(
        self, filter: Filter, t: Index, action: Index, percept: Percept
    ) -> tuple[Filter, Float[Array, " M"]]:
        """The filter after step `t`, and each member's log-likelihood of its percept."""
        raise InputError(f"it keeps a posterior, and {type(self).__name__} has no method update")

    def least_probability(self, members: Array) -> float:
        """The least positive probability of an outcome in these `members`, or 1 if unknown."""
        return 1.0

    def describe(self) -> dict[str, Any]:
        """Plain numbers and text about the class, which a result records."""
        return {"form": self.name, "members": self.members, "actions": self.actions}

    def definition(self) -> list[Array]:
        """The tensors from which the others follow. They enter an experiment's digest."""
        return []  # a model of the user's enters by its traced program and its arrays


def has(model: Model, method: str) -> bool:
    """Whether `model` overrides this optional method of `Model`."""
    return not unchanged(model, Model, method)


def steps_as(model: Model, form: type[_Form]) -> TypeGuard[_Form]:
    """Whether `model` is such a `form` with no override of its dynamics, so its arrays say all."""
    return isinstance(model, form) and unchanged(model, form, "step", "paid", "update")


def is_bandit(model: Model) -> bool:
    """Whether `model` gives `action_gap` and `expected_reward`. A one-state `Form` need not."""
    return has(model, "action_gap") and has(model, "expected_reward")


def state_in(world: World) -> Any:
    """The truth's state, hidden or not."""
    return getattr(world, "state", world)

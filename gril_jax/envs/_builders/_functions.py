"""Classes from a Python function, whose reachable states are found by calling it."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gril_jax._base import _checks, _limits
from gril_jax._base._errors import InputError, inside, shown
from gril_jax.envs import _class
from gril_jax.envs._builders._arrays import machines, mdps
from gril_jax.envs._class import EnvironmentClass, FiniteClass, Reach
from gril_jax.envs._forms._tabular import stack_mdps

StepOutcomes: TypeAlias = Iterable[Sequence[Any]]
StepFunction: TypeAlias = Callable[[Any, Any, Any], StepOutcomes]

_MOST_NAMED = 1024  # states of all machines together, whose names are kept for pictures
MOST_STATES = 2**16  # of one member
MOST_MEMBERS = 2**17
FIELDS = ("probability", "percept", "reward", "next state")


class ExploredMembers:
    """The states that each member reaches from `start`, found by calling `step`.

    A *symbol* numbers a pair of percept and reward. `tables` has, for each member, rows of (state,
    action, symbol, next state, probability).
    """

    def __init__(self, step: StepFunction, parameters: Any, start: Hashable, actions: Any) -> None:
        self.step = step
        self.values = _checked_parameters(parameters)
        listed = list(actions) if np.iterable(actions) else []
        self.actions = listed or range(_checks.integer("actions", actions, 1, 2**16))
        if not callable(step):
            raise InputError(f"step is {shown(step)}; it must be a function")
        _require_hashable("start", start)
        self.symbols: dict[tuple[Hashable, float], int] = {}  # numbered as they are found
        self.states = [[start] for _ in self.values]
        self.tables = []
        for member, states in enumerate(self.states):
            with inside(f"member {member} ({shown(self.values[member])})"):
                self.tables.append(self._explore(member, states, self.symbols))
            branches = math.ceil(len(self.tables[-1]) / (len(states) * len(self.actions)))
            self._check_size(len(states), {"outcomes of each": branches})

    def _explore(self, member: int, states: list[Any], symbols: dict[Any, int]) -> Any:
        """A member's table, by breadth-first search from `states`. Extends them and `symbols`."""
        index = {state: i for i, state in enumerate(states)}
        rows = []
        for s, state in enumerate(states):  # grows as states are found
            for a, action in enumerate(self.actions):
                try:
                    outcomes = _outcomes(self.step(self.values[member], state, action))
                except InputError as error:
                    place = f"state {shown(state)}, action {shown(action)}"
                    raise InputError(f"{place}: {error}") from None
                for prob, percept, reward, after in outcomes:
                    if index.setdefault(after, len(states)) == len(states):
                        states.append(after)
                    symbol = symbols.setdefault((percept, reward), len(symbols))
                    rows.append((s, a, symbol, index[after], prob))
            if len(states) > MOST_STATES:
                raise InputError(
                    f"it reaches more than {MOST_STATES:,} states, the limit; "
                    f"the last one found is {shown(states[-1])}"
                )
        return np.array(rows)

    def _check_size(self, states: int, outcomes: dict[str, int], advice: str = "") -> None:
        factors = {"members": len(self.values), "states": states, "actions": len(self.actions)}
        if math.prod((factors | outcomes).values()) > 2**20:  # asking for the free memory is slow
            _limits.check_factors("the class", factors | outcomes, advice)

    def machines(self, prior: Any, names: Any) -> FiniteClass:
        states = max(map(len, self.states))
        symbols = self.symbols
        advice = (
            ". Were the percept the next state, these would be MDPs, and need only their branches"
        )
        self._check_size(states, {"pairs of percept and reward": len(symbols)}, advice)
        shape = (len(self.values), states, len(self.actions), len(symbols))
        probs = np.zeros(shape)
        next_state = np.broadcast_to(np.arange(states)[:, None, None], shape).copy()
        for member, table in enumerate(self.tables):
            state, action, symbol, after = table[:, :4].T.astype(np.int64)
            np.add.at(probs[member], (state, action, symbol), table[:, 4])
            next_state[member, state, action, symbol] = after
            probs[member, state[-1] + 1 :] = probs[member, 0]  # padding, which is never reached
        made = machines(probs, next_state, [r for _, r in symbols], prior=prior, names=names)
        percepts = [str(percept) for percept, _ in symbols]
        labels: dict[str, Any] = {"action": list(map(str, self.actions)), "observation": percepts}
        if sum(map(len, self.states)) <= _MOST_NAMED:
            labels["states"] = {str(m): list(map(str, own)) for m, own in enumerate(self.states)}
        return dataclasses.replace(made, labels=labels)

    def mdps(self, prior: Any, names: Any) -> FiniteClass | None:
        """The members as MDPs, or None unless symbols match pairs of next state and reward."""
        every = list(dict.fromkeys(state for own in self.states for state in own))
        if len(every) > MOST_STATES or not _shows_state(self.states, self.tables, self.symbols):
            return None
        states = list(self.states)
        tables = list(self.tables)
        symbols = dict(self.symbols)
        for member in (m for m, own in enumerate(states) if len(own) < len(every)):
            states[member] = list(every)  # a refuted member needs the other members' states too
            try:
                tables[member] = self._explore(member, states[member], symbols)
            except Exception:  # the user's function need not handle states that it never reaches
                return None
        if max(map(len, states)) > len(every) or not _shows_state(states, tables, symbols):
            return None
        start = every[0]
        numbered = set(every) == set(range(len(every)))
        order = {state: i for i, state in enumerate(sorted(every) if numbered else every)}  # type: ignore[type-var]
        rewards = np.array([reward for _, reward in symbols])
        parts = []
        for member, (own, table) in enumerate(zip(states, tables, strict=True)):
            index = np.array([order[x] for x in own])
            state, action, symbol, after = table[:, :4].T.astype(np.int64)
            row = np.full_like(state, member), index[state], action
            parts.append((*row, index[after], rewards[symbol], table[:, 4]))
        shape = (len(tables), len(every), len(self.actions))
        form = stack_mdps(np.concatenate(parts, axis=1), shape, np.eye(1, len(every))[0])
        made = mdps(
            rewards=form.reward[0, 0],
            probs=form.probs[:, 0],
            next_state=form.next_state[0, 0],
            start=order[start],
            prior=prior,
            names=names,
        )
        texts = list(map(str, order))
        labels = {"action": list(map(str, self.actions)), "state": texts, "observation": texts}
        return dataclasses.replace(made, labels=labels)


def _shows_state(states: list[list[Hashable]], tables: list[Any], symbols: dict[Any, int]) -> bool:
    """Whether symbols correspond one to one with pairs of next state and reward, in all members."""
    rewards = [reward for _, reward in symbols]
    leads_to: dict[int, Hashable] = {}
    for own, table in zip(states, tables, strict=True):
        pairs = np.unique(table[:, 2].astype(np.int64) * len(own) + table[:, 3].astype(np.int64))
        for symbol, after in zip(*map(np.ndarray.tolist, np.divmod(pairs, len(own))), strict=True):
            if leads_to.setdefault(symbol, own[after]) != own[after]:
                return False
    return len({(after, rewards[symbol]) for symbol, after in leads_to.items()}) == len(leads_to)


def _outcomes(given: Any) -> list[tuple[float, Hashable, float, Hashable]]:
    outcomes = []
    leads_to: dict[tuple[Hashable, float], Hashable] = {}
    for prob, percept, reward, after in _checked_rows(given, FIELDS):
        # The full checks would take most of the time, so plain valid floats skip them.
        if not (isinstance(prob, float) and 0 <= prob <= 1):
            prob = _checks.number("a probability", prob, 0)
        if not (isinstance(reward, float) and abs(reward) <= _limits.REWARD):
            is_flag = isinstance(reward, bool | np.bool_)  # such as `action == best`
            reward = float(reward) if is_flag else reward
            reward = _checks.number("a reward", reward, -_limits.REWARD, _limits.REWARD)
        if leads_to.setdefault((percept, reward), after) != after:
            raise InputError(
                f"the percept {shown(percept)} with reward {reward:g} leads to both "
                f"{shown(leads_to[percept, reward])} and {shown(after)}; it must fix the next state"
            )
        outcomes.append((prob, percept, reward, after))
    if not (total := sum(outcome[0] for outcome in outcomes)):
        raise InputError(
            "it has no outcome. Write a terminal state as one that leads back to itself with "
            "probability 1 and reward 0"
        )
    if round(abs(total - 1), 12) > _checks.SUM_TOLERANCE:
        raise InputError(f"the probabilities sum to {total:.10g}; they must sum to 1")
    return outcomes


def _checked_rows(given: Any, fields: Sequence[str]) -> list[Sequence[Any]]:
    rows = list(given) if isinstance(given, Iterable) else [given]
    for row in rows:
        if not isinstance(row, tuple | list) or len(row) != len(fields):
            raise InputError(f"the function gave {shown(row)}; it must list ({', '.join(fields)})")
        for name, value in zip(fields, row, strict=True):
            _require_hashable(f"a {name}", value)
    return rows


def _require_hashable(name: str, value: Any) -> None:
    try:
        hash(value)
    except TypeError:
        raise InputError(f"{name} is {shown(value)}; it must be hashable, as a tuple is") from None


def _checked_parameters(parameters: Any) -> list[Any]:
    values = list(islice(parameters, MOST_MEMBERS + 1)) if np.iterable(parameters) else []
    if not 0 < len(values) <= MOST_MEMBERS:
        raise InputError(f"parameters is {shown(parameters)}; it must list 1 to {MOST_MEMBERS:,}")
    return values


def from_function(
    step: StepFunction,
    parameters: Iterable[Any],
    *,
    start: Hashable,
    actions: int | Sequence[Any],
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """One member for each parameter, with the states that it can reach from `start`.

    If the percept and the reward tell the next state, whatever the member, state and action,
    they are MDPs. Otherwise they are machines.

    Args:
        step: `step(parameter, state, action)` lists (probability, percept, reward, next state).
            States and percepts are any hashable values. The agent sees the percept and the reward,
            which together must fix the next state. After a percept that a member does not list,
            a machine is refuted and stays where it is; list one with probability 0 to move it.
        parameters: one value for each member.
        start: every member's first state.
        actions: how many there are, or a list of the values to pass as `action`.
        prior: `[M]` non-negative weights; uniform by default.
        names: one for each member; by default their indices.
    """
    explored = ExploredMembers(step, parameters, start, actions)
    as_machines = partial(explored.machines, prior, names)
    if made := explored.mdps(prior, names):
        return dataclasses.replace(made, as_machines=as_machines)
    return as_machines()


def from_history(
    respond: StepFunction,
    parameters: Iterable[Any],
    *,
    length: int,
    actions: int | Sequence[Hashable],
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Members whose percept depends on the last `length` steps.

    `respond(parameter, history, action)` lists (probability, percept, reward). `history` is a tuple
    of (action, percept) pairs, oldest first, and is shorter than `length` at the start. It is asked
    about every history that some member allows. The rest is as in `from_function`.
    """
    values = _checked_parameters(parameters)
    length = _checks.integer("length", length, 1, MOST_STATES)

    @cache
    def responses(history: tuple[Any, ...], action: Hashable) -> list[list[Sequence[Any]]]:
        return [_checked_rows(respond(value, history, action), FIELDS[:3]) for value in values]

    @cache
    def allowed(history: tuple[Any, ...], action: Hashable) -> list[Sequence[Any]]:
        """Every member's percepts with probability 0, so a refuted member's history still moves."""
        rows = (row for own in responses(history, action) for row in own if row[0] != 0)
        return list(dict.fromkeys((0, percept, reward) for _, percept, reward in rows))

    def step(member: int, history: tuple[Any, ...], action: Hashable) -> StepOutcomes:
        own = [row for row in responses(history, action)[member] if row[0] != 0]
        rows = (*own, *allowed(history, action))
        return [(*row, (*history, (action, row[1]))[-length:]) for row in rows]

    return ExploredMembers(step, range(len(values)), (), actions).machines(prior, names)


_CHECKED_BEYOND = 4  # members past the cut whose weights are still compared with the tail


def countable(
    member: StepFunction,
    weight: Callable[[int], float],
    tail: Callable[[int], float],
    *,
    start: Hashable,
    actions: int | Sequence[Any],
    tolerance: float = 1e-3,
) -> EnvironmentClass:
    """An infinite class with the members k = 0, 1, 2, ..., of which a study keeps the first.

    It keeps so many that a run of Thompson sampling is within `tolerance` of one on the whole
    class, in the total variation of their laws. Its result records the cut and the bound.

    Args:
        member: `member(k, state, action)`, as `step` in `from_function`.
        weight: the prior weight of member k. The weights need not sum to 1.
        tail: the sum of the weights of all members after k.
        start: every member's first state.
        actions: how many there are, or a list of the values to pass as `action`.
        tolerance: between 0 and 1.
    """
    for name, function in {"member": member, "weight": weight, "tail": tail}.items():
        if not callable(function):
            raise InputError(f"{name} is {shown(function)}; it must be a function of k")
    tolerance = _checks.number("tolerance", tolerance, 0, 1, ends="()")
    return Countable(member, weight, tail, start, actions, tolerance)


@dataclasses.dataclass(frozen=True, eq=False)
class Countable(EnvironmentClass):
    member: StepFunction
    weight: Callable[[int], float]
    tail: Callable[[int], float]
    start: Hashable
    actions: int | Sequence[Any]
    tolerance: float

    def for_study(self, reach: Reach, truth: Any) -> FiniteClass:
        """The fewest first members for which the bound on total variation is within `tolerance`.

        Leaving out prior mass δ changes the law of a run with n draws by at most n δ / w(truth), or
        by (n + 1) δ if the truth is drawn. Here n is the number of steps, which bounds the draws.
        """
        index = _class.infinite_truth(truth, MOST_MEMBERS - 1)
        total = self._weight(0) + self._tail(0)
        if total == 0 or (index is not None and self._weight(index) == 0):
            raise InputError(f"weight({index or 0}) is 0; the bound of the cut needs it above 0")
        factor = (reach.last + 1) / total if index is None else reach.last / self._weight(index)
        weights = [self._weight(0)]
        least = (index or 0) + 1
        while len(weights) < least or factor * self._tail(len(weights) - 1) > self.tolerance:
            if len(weights) == MOST_MEMBERS:
                raise InputError(
                    f"tolerance {self.tolerance:g} over {reach.last:,} steps needs more than "
                    f"{MOST_MEMBERS:,} members, the limit; allow more, take fewer steps, "
                    "or use a prior with a lighter tail"
                )
            weights.append(self._checked_weight(len(weights), total))
        kept = len(weights)
        for k in range(kept, kept + _CHECKED_BEYOND):
            self._checked_weight(k, total)
        members = ExploredMembers(self.member, range(kept), self.start, self.actions)
        made = members.machines(weights, None)
        omitted = self._tail(kept - 1)
        cut = {"members": kept, "omitted_prior": omitted / total, "bound": factor * omitted}
        return dataclasses.replace(made, facts={"cut": cut})

    def _weight(self, k: int) -> float:
        return _checks.number(f"weight({k})", self.weight(k), 0)

    def _tail(self, k: int) -> float:
        return max(_checks.number(f"tail({k})", self.tail(k), -1e-15), 0)

    def _checked_weight(self, k: int, total: float) -> float:
        weight = self._weight(k)
        before = self._tail(k - 1)
        after = self._tail(k)
        if abs(before - after - weight) > 1e-9 * before + 1e-15 * total:
            raise InputError(
                f"tail({k - 1}) − tail({k}) is {before - after:.10g}, but weight({k}) is "
                f"{weight:.10g}; tail(k) must be the sum of the weights after k"
            )
        return weight

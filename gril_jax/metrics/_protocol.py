"""What a metric is, and the kinds that users make from a function."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Shaped

from gril_jax._base import _checks
from gril_jax._base._arrays import NEVER, Array, Index
from gril_jax._base._checks import Settings
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError, shown, tracing
from gril_jax._base._records import static
from gril_jax._base._timelines import Timeline
from gril_jax._compiling._jit import afresh
from gril_jax._fast._random import Key
from gril_jax._tallies import Absorbing, CountedSteps, KahanSum, Memory, OutcomeCounts, Step, Tally
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._problem import Problem
from gril_jax.envs._forms._model import Model, World
from gril_jax.envs._forms._tabular import Mdps, Tabular, plain_mdps


class Metric(Settings, ABC):
    """A metric's settings. A subclass needs a `name` and `prepare`."""

    name: str

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        """What it adds to a result. It is asked before any long work, so it may refuse here."""
        return [Column(self.name)]

    @abstractmethod
    def prepare(self, problem: Problem, actor: Actor) -> Tally | None:
        """The tally for one agent's runs, or None to leave NaN in its rows."""


@dataclass(unsafe_hash=True)  # equal by class, so that a worker's copy equals the original
class BuiltIn(Metric):
    """A metric that is asked for by name."""

    COLUMNS: ClassVar[tuple[Column, ...]]  # every column that it may give
    standard: ClassVar[bool] = False  # whether every study has it
    kept_only: ClassVar[bool] = (
        False  # whether runs that are not kept skip it, unless it is asked for
    )
    looks_ahead: ClassVar[bool] = False  # whether runs go on to `problem.last` for it

    def __init__(self) -> None:
        self.name = self.COLUMNS[0].name

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        """All its `COLUMNS`, if it suits some agent. Override this if `prepare` is slow."""
        return self.COLUMNS if any(self.prepare(problem, actor) for actor in actors) else ()

    def notices(self, problem: Problem) -> list[str]:
        """What a reader of the result should know."""
        return []

    def remark(self, problem: Problem, actor: Actor) -> str | None:
        """A notice about one agent's numbers."""
        return None

    def finish(
        self, problem: Problem, agent: Agent, found: dict[str, Any], end: dict[str, Any]
    ) -> None:
        """Correct `found`, by (run, checkpoint), in place, once the runs have ended.

        If it `looks_ahead`, `end` was read after `problem.last`.
        """


Term: TypeAlias = Callable[[Step], Any]  # must be a pytree, since it is a field of a tally


class _CountedSum(OutcomeCounts):
    term: Term
    name: str = static()
    per_step: bool = static()

    def read(self, counts: Array, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        terms = on_every_outcome(self.term, self.form, truth, t).ravel()
        total = jnp.sum(jnp.where(counts > 0, counts * terms.astype(float), 0))
        return {self.name: total / t if self.per_step else total}


class _StepSum(Tally):
    term: Term
    name: str = static()
    per_step: bool = static()

    def start(self, world: World) -> KahanSum:
        return KahanSum(jnp.zeros(()), jnp.zeros(()))

    def update(self, total: KahanSum, step: Step) -> KahanSum:
        return total.add(jnp.asarray(self.term(step), float))

    def read(self, total: KahanSum, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {self.name: total.value / t if self.per_step else total.value}


def summed(
    name: str, term: Term, model: Model, *, by_outcome: bool, per_step: bool = False
) -> Tally:
    """A tally of Σ `term(step)`, divided by t if `per_step`.

    `by_outcome` says that the term depends on the truth, state, action and percept alone. On an MDP
    the sum then follows from counts of outcomes.
    """
    if by_outcome and (form := plain_mdps(model)):
        return _CountedSum(form, term, name, per_step)
    return _StepSum(term, name, per_step)


def on_every_outcome(term: Term, form: Tabular, truth: Index, t: Index) -> Shaped[Array, "S A B"]:
    """`term` of the step that each (state, action, outcome) would give."""
    shape = form.probs.shape[2:]
    outcomes = jnp.arange(math.prod(shape), dtype=jnp.int32)
    terms = jax.vmap(lambda outcome: jnp.asarray(term(step_to(form, truth, t, outcome))))
    return terms(outcomes).reshape(shape)


def step_to(form: Tabular, truth: Index, t: Index, outcome: Index) -> Step:
    """The `Step` that a flat index into [S, A, B] stands for. It has no agent's memory."""
    state, action, percept = cast(Mdps, form).move(outcome)
    return Step(t, truth, state, action, percept, percept.reward, percept.state, None, False, form)


@dataclass(frozen=True, eq=False)
class _StepMetric(Metric):
    name: str
    function: Callable[[Step], Any]
    title: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        _checks.label("name", self.name)
        _checks.label("title", self.title or self.name)
        if not callable(self.function):
            raise InputError(
                f"{self.name} has {shown(self.function)}; it needs a function of a step"
            )

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        for actor in actors:
            self._by_outcome(problem, actor)
        return [Column(self.name, self.title)]

    def _by_outcome(self, problem: Problem, actor: Actor) -> bool:
        """Whether the function reads neither the step's number nor the agent's memory or draws.

        Tracing it to find that out also reports its faults.
        """
        step = _example(problem.model, actor)
        with tracing("its function", ", with where, & and | for if, and and or"):
            traced, found = jax.make_jaxpr(afresh(self.function), return_shape=True)(step)
        if getattr(found, "shape", None) != ():
            raise InputError(f"its function gave {shown(found)}; it must give one number")
        jaxpr = traced.jaxpr
        used = {id(x) for x in (*jaxpr.outvars, *(y for eqn in jaxpr.eqns for y in eqn.invars))}
        read = jax.tree.unflatten(jax.tree.structure(step), [id(x) in used for x in jaxpr.invars])
        return not any(jax.tree.leaves((read.t, read.memory, read.resampled)))


class Sum(_StepMetric):
    """At checkpoint t, the sum of `function(step)` over the first t steps."""

    kind = "sum"

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        by_outcome = self._by_outcome(problem, actor)
        return summed(self.name, Partial(self.function), problem.model, by_outcome=by_outcome)


class Last(_StepMetric):
    """At checkpoint t, `function(step)` of step t."""

    kind = "last"

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        shapes = _example(problem.model, actor)._replace(memory=None, truths=None)
        blank = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return _Latest(Partial(self.function), blank, problem.model, self.name)


class Until(_StepMetric):
    """At checkpoint t, the steps taken before `condition(step)` first held, so at most t."""

    kind = "until"

    def __init__(self, name: str, condition: Callable[[Step], Any], *, title: str = "") -> None:
        super().__init__(name, condition, title=title)

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if self._by_outcome(problem, actor) and (form := plain_mdps(problem.model)):
            return _CountedFirstTime(Partial(self.function), self.name, form)
        return _FirstTime(Partial(self.function), self.name)


class _Latest(Absorbing):
    """Carries the latest step, and applies the function to it only at checkpoints."""

    term: Term
    blank: Step
    truths: Model
    name: str = static()

    def start(self, world: World) -> Step:
        return self.blank

    def update(self, last: Step, step: Step) -> Step:
        step = step._replace(memory=None, truths=None, acted_on=None)
        return jax.tree.map(lambda x, y: jnp.asarray(y, x.dtype), last, step)

    def absorb(self, last: Step, steps: CountedSteps) -> Step:
        return self.update(last, steps.last)

    def read(self, last: Step, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        step = last._replace(memory=memory, truths=self.truths)
        return {self.name: jnp.asarray(self.term(step), float)}


class _FirstTime(Tally):
    """Carries the first step at which the condition held."""

    term: Term
    name: str = static()

    def start(self, world: World) -> Index:
        return jnp.int32(NEVER)

    def update(self, first: Index, step: Step) -> Index:
        return jnp.minimum(first, jnp.where(self.term(step), step.t, NEVER))

    def read(self, first: Index, t: Index, truth: Index, memory: Memory) -> dict[str, Any]:
        return {self.name: jnp.minimum(first - 1, t).astype(float)}


class _CountedFirstTime(_FirstTime, Absorbing):
    form: Tabular

    def absorb(self, first: Index, steps: CountedSteps) -> Index:
        holds = on_every_outcome(self.term, self.form, steps.last.truth, steps.last.t)
        return jnp.minimum(first, steps.first(holds.astype(bool) & (first == NEVER)))


def _example(model: Model, actor: Actor) -> Step:
    """A `Step` of shapes and dtypes, for tracing a user's function."""
    return shapes_at_a_step(lambda actor, step, key: step, model, actor)


def shapes_at_a_step(
    function: Callable[[Actor, Step, Key], Any], model: Model, actor: Actor
) -> Any:
    """The shapes and dtypes of what `function` gives for some step of `actor` in `model`."""
    leaves, structure = jax.tree.flatten(actor)
    # Trace the actor's arrays as a kernel does. Leave its timelines, so no planning starts.
    arrays = {i: x for i, x in enumerate(leaves) if not isinstance(x, Timeline)}

    def first(model: Model, arrays: dict[int, Any], key: Key) -> Any:
        actor = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
        one = jnp.int32(1)
        world, percept = model.reset(one, key)
        memory = actor.shown(actor.start(percept, key))
        after, percept = model.step(one, world, one, one, key)
        reward = model.paid(after, percept)
        step = Step(one, one, after, one, percept, reward, after, memory, jnp.bool_(True), model)
        return function(actor, step, key)

    return jax.eval_shape(afresh(first), model, arrays, jax.random.key(0))

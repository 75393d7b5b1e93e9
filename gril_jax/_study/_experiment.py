"""An experiment's validated settings, its digest, and each run's stream and truth."""

import copy
import dataclasses
import hashlib
import inspect
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._base import _checks, _limits
from gril_jax._base._checks import Settings, as_table, has_user_code, is_ours
from gril_jax._base._errors import InputError, inside, shown
from gril_jax._engine._choice import CHOICES
from gril_jax._fast import _random
from gril_jax._results._dataset import TRUTHS
from gril_jax.agents import Agent
from gril_jax.agents._protocol._problem import Feedback
from gril_jax.discounts import Discount
from gril_jax.discounts._discount import GAP_MASS, lookahead, plan_lookahead
from gril_jax.envs._aligning import aligned
from gril_jax.envs._class import EnvironmentClass, FiniteClass, Reach
from gril_jax.metrics._protocol import Metric
from gril_jax.metrics._registry import BUILT_IN, chosen, standard_among


@dataclass(frozen=True)
class Target(Settings):
    """The table `[until]`."""

    half_width: float | None = None
    relative: float | None = None
    metric: str = "regret"
    baseline: str | None = None

    @classmethod
    def of(cls, table: Any, agents: Collection[str]) -> "Target":
        table = _checks.table(table, [x.name for x in fields(cls)], "{ half_width = 0.1 }")
        widths = {k: table[k] for k in ("half_width", "relative") if table.get(k) is not None}
        if len(widths) != 1:
            raise InputError("give either half_width or relative")
        if table.get("baseline") is not None:
            _checks.choice("baseline", table["baseline"], agents)
            if len(agents) < 2:
                raise InputError("a baseline needs another agent to be compared with")
        return cls(
            **{**table, **{k: _checks.number(k, x, 0, ends="(]") for k, x in widths.items()}}
        )


class Factory(NamedTuple):
    """The Python file from which an experiment file made an agent, a metric or a class."""

    table: dict[str, Any] | str  # the setting that names it, in a result's experiment.toml
    name: str  # of its copy in a result folder
    source: bytes


@dataclass(frozen=True, eq=False)
class Experiment:
    environments: FiniteClass  # the class that the agents are given
    truths: FiniteClass  # the same object as `environments`, unless `truths` was given
    agents: dict[str, Agent]
    discount: Discount | None
    steps: int
    runs: int
    seed: int
    truth: int | str  # an index among `truths`, "prior" or "each"
    checkpoints: NDArray[np.int64]
    metrics: tuple[Metric, ...]  # beyond the standard ones
    kernel: str = "auto"
    factories: Mapping[tuple[str, ...], Factory] = field(default_factory=dict)  # by key path
    until: Target | None = None  # if given, `runs` is the most
    feedback: Feedback = Feedback()
    keep_runs: int | None = None  # the runs that are stored one by one, if not all
    asked_standard: tuple[str, ...] = ()  # names in `metrics` that every study has anyway

    @classmethod
    def of(
        cls,
        environments: EnvironmentClass,
        agents: Agent | Mapping[str, Agent],
        *,
        steps: float,
        discount: Discount | None = None,
        runs: float = 1024,
        seed: int = 0,
        truth: int | str = "prior",
        checkpoints: ArrayLike | None = None,
        metrics: Sequence[str | Metric | type[Metric]] = (),
        kernel: str = "auto",
        truths: EnvironmentClass | None = None,
        until: Mapping[str, float | str] | None = None,
        feedback: Mapping[str, int] | None = None,
        keep_runs: float | None = None,
    ) -> "Experiment":
        """Check what `simulate` or a file was given."""
        _expect("environments", environments, EnvironmentClass, "gril_jax.envs.bandits([[0.5]])")
        if discount is not None:
            _expect("discount", discount, Discount, "gril_jax.discounts.Geometric(0.95)")
        steps = _checks.integer("steps", steps, 1, _limits.STEPS)
        last = steps + lookahead(discount, steps, GAP_MASS)
        reach = Reach(last, steps + plan_lookahead(discount, steps))
        if truths is None:
            environments = truths = environments.for_study(reach, truth)
        elif not isinstance(environments, FiniteClass):
            raise InputError("an infinite class is cut for its own members, so it takes no truths")
        else:
            _expect("truths", truths, EnvironmentClass, "gril_jax.envs.bandits([[0.5]])")
            environments = environments.for_study(reach, "prior")
            with inside("truths"):
                apart = dataclasses.replace(truths.for_study(reach, truth))
                environments, truths = aligned(environments, apart)
        agents = labelled(agents)
        with inside("until"):
            target = None if until is None else Target.of(until, agents)
        with inside("feedback"):
            lateness = Feedback.of({} if feedback is None else feedback)
        return cls(
            environments=environments,
            truths=truths,
            agents=agents,
            discount=discount,
            steps=steps,
            runs=_checks.integer("runs", runs, 1, _limits.RUNS),
            seed=_checks.integer("seed", seed, 0, 2**63 - 1),
            truth=_truth(truth, truths),
            checkpoints=checked_checkpoints(checkpoints, steps),
            metrics=chosen(metrics),
            kernel=_checks.choice("kernel", kernel, CHOICES),
            until=target,
            feedback=lateness,
            keep_runs=None
            if keep_runs is None
            else _checks.integer("keep_runs", keep_runs, 1, _limits.RUNS),
            asked_standard=standard_among(metrics),
        )

    @property
    def classes(self) -> dict[str, FiniteClass]:
        """The agents' class, and the truths' if it is another, by their keys in a file."""
        apart = {} if self.truths is self.environments else {"truths": self.truths}
        return {"environments": self.environments} | apart

    @property
    def truth_names(self) -> tuple[str, ...]:
        """The labels along a result's `truth` axis."""
        if isinstance(self.truth, int):
            return (self.truths.names[self.truth],)
        return self.truths.names if self.truth == "each" else ("prior",)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays that the classes were made from. The truths' names start with `TRUTHS`."""
        return {
            TRUTHS * (key == "truths") + name: x
            for key, made in self.classes.items()
            for name, x in made.recipe.items()
            if isinstance(x, np.ndarray) and (key,) not in self.factories
        }

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Every setting but `arrays`, as plain data. A user's object appears as its name."""
        table = vars(self) | {"checkpoints": self.checkpoints.tolist()}
        for key, made in self.classes.items():
            table[key] = {k: x for k, x in made.recipe.items() if not isinstance(x, np.ndarray)}
        table["metrics"] = {x.name: x.name if x in BUILT_IN else x for x in self.metrics}
        keys = ["steps", "runs", "seed", "truth", "checkpoints", "metrics"]
        keys += [] if self.kernel == "auto" else ["kernel"]
        keys += [*self.classes, "discount", "agents", "until", "feedback"]
        table["feedback"] = self.feedback._asdict() if self.feedback.is_late else None
        return dict(as_table({key: table[key] for key in keys}))

    @cached_property
    def table(self) -> dict[str, Any]:
        """The experiment as a file would hold it, with every default, and without `arrays`."""
        table = copy.deepcopy(self.settings)
        for (*outer, key), factory in self.factories.items():
            (table[outer[0]] if outer else table)[key] = factory.table
        table["metrics"] = [*table["metrics"].values(), *self.asked_standard]
        return table | ({} if self.keep_runs is None else {"keep_runs": self.keep_runs})

    @property
    def sources(self) -> dict[str, bytes]:
        return {factory.name: factory.source for factory in self.factories.values()}

    @property
    def has_user_model(self) -> bool:
        """Whether a model, a solver or the discount is the user's. Any plan may depend on it."""
        recipes = [self.settings[key] for key, made in self.classes.items() if not made.family]
        return has_user_code([*recipes, self.settings.get("discount", {})])

    @cached_property
    def digest(self) -> str:
        """A hash of the tensors, and of the settings other than `runs`, `keep_runs` and `until`.

        A `Study`'s digest adds what the user's code computes.
        """
        settings = self.settings | {"runs": None, "until": None, "order": list(self.agents)}
        settings |= {str(place): factory.table for place, factory in self.factories.items()}
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for made in self.classes.values():
            for tensor in made.definition():
                digest.update(repr(tensor.shape).encode())
                digest.update(np.ascontiguousarray(tensor).data)
        return digest.hexdigest()

    @property
    def problem_digest(self) -> str | None:
        """A hash of all that plans and optima depend on, or None if that includes a user's code."""
        apart: Any = {"agents": {}, "metrics": (), "seed": 0, "feedback": Feedback()}
        bare = dataclasses.replace(self, **apart, factories={})
        return None if has_user_code(bare.settings) else bare.digest


KEYS = tuple(inspect.signature(Experiment.of).parameters)  # of a file, and of `simulate`


def _expect(name: str, value: Any, base: type, example: str) -> None:
    if not isinstance(value, base):
        raise InputError(f"{name} is {shown(value)}; it must be an object such as {example}")


def labelled(agents: Any) -> dict[str, Agent]:
    if not isinstance(agents, Mapping):
        _expect("agents", agents, Agent, "gril_jax.agents.Thompson(), or a dict of them")
        return {getattr(agents, "kind", type(agents).__name__): agents}
    if not agents:
        raise InputError("agents is empty; give at least one, such as [agents.thompson]")
    for label, agent in agents.items():
        _checks.label("an agent's label", label)
        _expect(f"agents[{label!r}]", agent, Agent, "gril_jax.agents.Thompson()")
    return dict(agents)


def _truth(truth: Any, environments: FiniteClass) -> int | str:
    if not isinstance(truth, str):
        return _checks.integer("truth", truth, 0, len(environments) - 1)
    if truth in ("prior", "each"):
        return truth
    _checks.choice("truth", truth, ["prior", "each", *environments.names])
    return environments.names.index(truth)


def checked_checkpoints(checkpoints: Any, steps: int) -> NDArray[np.int64]:
    listed: NDArray[Any]
    if checkpoints is None:
        listed = np.geomspace(1, steps, 56).round()
    elif isinstance(checkpoints, list | tuple) and not checkpoints:
        listed = np.array([])
    else:
        listed = _checks.integers("checkpoints", checkpoints, "C", low=1, high=steps)
    found = np.union1d(listed, [steps]).astype(np.int64)
    if len(found) > _limits.CHECKPOINTS:
        raise InputError(f"checkpoints has {len(found):,}; the limit is {_limits.CHECKPOINTS:,}")
    return found


_DRAWN = 2**32  # stands for the truth's index in the streams of runs that draw theirs


def assign(experiment: Experiment, runs: Any) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """The stream and the true member of the runs with these numbers, each by (truth, run)."""
    fixed = fixed_truths(experiment)
    rows = np.array([_DRAWN]) if fixed is None else fixed
    numbers = np.asarray(runs)
    streams = _random.streams(experiment.seed, rows[:, None], numbers[None, :])
    if fixed is not None:
        return streams, np.repeat(fixed[:, None], len(runs), axis=1).astype(np.int32)
    word = _random.fold(streams, np.array([_random.Purpose.TRUTH << 32]))
    cdf = experiment.truths.prior.cumsum()
    uniform = (word >> np.uint64(11)) * 2.0**-53
    return streams, np.searchsorted(cdf / cdf[-1], uniform, side="right").astype(np.int32)


def fixed_truths(experiment: Experiment) -> NDArray[Any] | None:
    """The member for each label of the `truth` axis, or None if runs draw theirs."""
    if isinstance(experiment.truth, int):
        return np.array([experiment.truth])
    return np.arange(len(experiment.truths)) if experiment.truth == "each" else None


def possible_truths(experiment: Experiment) -> NDArray[Any]:
    """In ascending order, the members that can be a run's truth, however many runs there are."""
    fixed = fixed_truths(experiment)
    return np.flatnonzero(experiment.truths.prior) if fixed is None else fixed


def solved_truths(experiment: Experiment) -> NDArray[Any]:
    """The truths whose optimum is computed. Where it is safe, only those that some run draws."""
    needs_all = (
        experiment.truths.model.name == "pomdps"  # whose bounds share one budget of work
        or any(metric.name == "expected_regret" for metric in experiment.metrics)
        or experiment.has_user_model
        or has_user_code(experiment.agents)
        or not all(map(is_ours, experiment.metrics))
    )
    if needs_all or experiment.truth != "prior" or experiment.runs >= 4 * len(experiment.truths):
        return possible_truths(experiment)
    return np.unique(assign(experiment, range(experiment.runs))[1])

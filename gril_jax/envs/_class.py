"""A class of environments as users hold it: a form, a prior, names, and how it was made."""

import copy
import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gril_jax._base import _checks
from gril_jax._base._arrays import Array, size_of
from gril_jax._base._checks import PerArm, is_ours
from gril_jax._base._errors import InputError, shown
from gril_jax.envs._forms._model import Form, Model
from gril_jax.envs._forms._priors import Family

P = ParamSpec("P")
Made = TypeVar("Made", bound="EnvironmentClass")

RESERVED_NAMES = ("prior", "each", "worst")


class Reach(NamedTuple):
    """The last steps that a study can touch, which decide where an infinite class is cut."""

    last: int  # the run's steps and the value gap's lookahead
    planned: int  # the run's steps and the plans' lookahead


class Effort(NamedTuple):
    """The stopping rule of belief planning: the `precision` and `work` of `pomdps`."""

    precision: float = 1e-6
    work: float = 1.0

    @classmethod
    def of(cls, precision: Any, work: Any) -> "Effort":
        return cls(
            _checks.number("precision", precision, 1e-12, 1), _checks.number("work", work, 0, 1e6)
        )


class FamilyPrior(NamedTuple):
    """What a random family states about its truths. Bayesian agents take it as their prior."""

    alpha: PerArm | None = None  # of the Beta law of each mean reward
    beta: PerArm | None = None
    concentration: float | None = None  # of the Dirichlet law of each row of transitions
    mean: PerArm | None = None  # of the Gaussian law of each arm's mean, or of each entry of θ
    scale: PerArm | None = None


class EnvironmentClass(ABC):
    """A class of environments. The functions of `gril_jax.envs` make these.

    A finite one has a `len`, the members' `names`, their `prior`, and their tensors as `form`.
    """

    @abstractmethod
    def for_study(self, reach: Reach, truth: Any) -> "FiniteClass":
        """The members that a study needs."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FiniteClass(EnvironmentClass):
    model: Model
    prior: NDArray[np.float64]  # [M], sums to 1
    names: tuple[str, ...]  # by default the members' indices
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its kind and arguments
    labels: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # names of states and so on
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what results record
    effort: Effort = dataclasses.field(default_factory=Effort)
    stated: FamilyPrior = FamilyPrior()  # noqa: RUF009  # it is immutable
    family: Family | None = None  # of a parametric family: what a posterior over θ needs
    solver: Any = None  # a user's `planning.Solver`; each built-in form has its own
    # Rebuilds `from_function`'s MDPs as machines.
    as_machines: Callable[[], "FiniteClass"] | None = None

    @property
    def form(self) -> Form:
        if not isinstance(self.model, Form):
            name = self.recipe["kind"] if is_ours(self.model) else type(self.model).__name__
            raise InputError(f"it needs a model that lists outcomes, and {name} does not")
        return self.model

    def for_study(self, reach: Reach, truth: Any) -> "FiniteClass":
        return self

    def for_runs(self, streams: NDArray[np.uint64]) -> "FiniteClass":
        """The class that holds the truths of the runs with these random `streams`."""
        return self

    def recorded(self, members: NDArray[Any]) -> NDArray[Any]:
        """What a result stores as the `members` that were the runs' truths."""
        return members

    @property
    def possible_truths(self) -> int | None:
        """How many a run can draw, or None if they are not countable."""
        return int(np.count_nonzero(self.prior))

    def bytes_per_run(self, checkpoints: int) -> int:
        """About what a run's own truth takes, with its plan and its optimum."""
        return 0

    def describe(self) -> dict[str, Any]:
        """Its form and sizes, for a result."""
        return self.model.describe()

    def definition(self) -> list[Array]:
        """The arrays that tell it from any other class of the same recipe."""
        return [self.prior, *self.model.definition()]

    def __len__(self) -> int:
        return len(self.names)

    @property
    def sizes(self) -> str:
        return ", ".join([_counted(len(self), "member"), *self._sizes_of_a_member])

    @property
    def _sizes_of_a_member(self) -> list[str]:
        model = self.model
        states = model.states if isinstance(model, Form) and model.states > 1 else 0
        signals = getattr(model, "signals", 0)
        counts = {"state": states, "action": model.actions, "observation": signals}
        return [_counted(number, name) for name, number in counts.items() if number]

    def __repr__(self) -> str:
        return f"<{self.recipe['kind']}: {self.sizes}>"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RandomFamily(FiniteClass):
    """Each run draws its own truth. `model` has one member, and gives only sizes and outcomes."""

    sampler: Callable[[NDArray[np.uint64]], Model]  # it is pickled for workers
    # What those truths are, for a user: by name, the axes after the runs' and the values.
    parameters: Callable[[NDArray[np.uint64]], dict[str, tuple[tuple[str, ...], Any]]]
    # Rebuilds a family of the user's for each study, since their code may read data that changes.
    remake: Callable[[], FiniteClass] | None = None

    @classmethod
    def of(cls, example: Model, **fields: Any) -> Self:
        return cls(example, np.ones(1), ("0",), **fields)

    def for_runs(self, streams: NDArray[np.uint64]) -> FiniteClass:
        """A class with one member for each stream."""
        return finite_class(self.sampler(streams), None, None)

    def recorded(self, members: NDArray[Any]) -> NDArray[Any]:
        return np.full_like(members, -1)

    @property
    def possible_truths(self) -> None:
        return None

    def bytes_per_run(self, checkpoints: int) -> int:
        states = getattr(self.model, "states", 1)
        plan = 16 * getattr(self.model, "episode_length", 0) * states * self.model.actions
        return 16 * size_of(self.model) + plan + 8 * checkpoints * states

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"members": None}

    def definition(self) -> list[Array]:
        drawn_from = [x for x in self.recipe.values() if isinstance(x, np.ndarray)]
        return super().definition() + drawn_from

    @property
    def sizes(self) -> str:
        return ", ".join(["a new member in each run", *self._sizes_of_a_member])

    def for_study(self, reach: Reach, truth: Any) -> FiniteClass:
        if not (isinstance(truth, str) and truth == "prior"):
            raise InputError(f'truth is {shown(truth)}; a random family takes only "prior"')
        return self.remake() if self.remake else self


def _counted(number: int, name: str) -> str:
    return f"{number:,} {name}{'s' * (number > 1)}"


def finite_class(model: Model, prior: ArrayLike | None, names: Sequence[str] | None) -> FiniteClass:
    weights = as_prior(prior, model.members)
    if names is None:
        return FiniteClass(model, weights, tuple(map(str, range(model.members))))
    for i, name in enumerate(names := distinct_names("names", names, model.members, "member")):
        if name in RESERVED_NAMES or name.isdigit():
            reserved = ", ".join(RESERVED_NAMES)
            raise InputError(f"names[{i}] is {name!r}; a name cannot be all digits, or {reserved}")
    return FiniteClass(model, weights, tuple(names))


def infinite_truth(truth: Any, largest: int) -> int | None:
    """The index of the truth in an infinite class, or None if each run draws its own."""
    if not isinstance(truth, str) or (truth.isdecimal() and len(truth) < 20):
        return _checks.integer("truth", int(truth) if isinstance(truth, str) else truth, 0, largest)
    if truth != "prior":
        raise InputError(f'truth is {shown(truth)}; an infinite class takes "prior" or an index')
    return None


def as_prior(prior: ArrayLike | None, members: int) -> NDArray[np.float64]:
    """Any non-negative weights, normalised."""
    weights = np.ones(members) if prior is None else _checks.array("prior", prior, "M", low=0)
    if len(weights) != members:
        raise InputError(f"prior has {len(weights):,} weights, but there are {members:,} members")
    if not weights.any():
        raise InputError("prior is 0 for every member; some weight must be above 0")
    scaled = np.ldexp(weights, -np.frexp(weights.max())[1])  # exact, and the sum stays finite
    shares = scaled / scaled.sum()
    rule = "as a share of the sum it would round to 0; make it larger, or 0"
    _checks.require("prior", weights, (shares > 0) | (weights == 0), rule)
    return np.asarray(shares)


def kind(build: Callable[P, Made]) -> Callable[P, Made]:
    """Decorate a builder so that its class records its name and arguments as its `recipe`."""

    @functools.wraps(build)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> Made:
        built = build(*args, **kwargs)
        if not isinstance(built, FiniteClass) or built.recipe.get("kind") == build.__name__:
            return built  # a recipe is there if the builder called itself with plainer arguments
        given = inspect.signature(build).bind(*args, **kwargs)
        given.apply_defaults()
        return with_recipe(built, build.__name__, given.arguments)

    recorded.kind = build.__name__  # type: ignore[attr-defined]
    return recorded


def with_recipe(built: Made, name: str, settings: Mapping[str, Any], **code: Any) -> Made:
    """`built`, with a `recipe` of copies of its `settings`, and of the user's `code` itself."""
    copies = {key: _copy(key, value) for key, value in settings.items()}
    recipe = {key: x for key, x in ({"kind": name} | copies | code).items() if x is not None}
    return dataclasses.replace(built, recipe=recipe)  # type: ignore[type-var]


def _copy(key: str, value: Any) -> Any:
    """A setting that has passed its checks, as a float64 array or as plain Python."""
    if hasattr(value, "toarray"):  # it is sparse, and may be a matrix that stands for a vector
        value = value.toarray().ravel() if key in ("start", "prior") else value.toarray()
    array = np.asarray(value)
    if array.ndim and array.dtype.kind in "biuf":
        return array.astype(np.float64)
    return copy.deepcopy(array.tolist())


def distinct_names(field: str, names: Any, count: int, of: str) -> list[str]:
    """A user's list of `count` names, one for each `of`."""
    is_list = isinstance(names, list | tuple) or getattr(names, "ndim", None) == 1
    if not is_list or len(names) != count:
        raise InputError(f"{field} is {shown(names)}; it must list {count:,}, one for each {of}")
    places: dict[str, int] = {}
    for i, given in enumerate(names):
        name = _checks.label(f"{field}[{i}]", given)
        if (first := places.setdefault(name, i)) != i:
            raise InputError(f"{field}[{i}] is {name!r}, as is {field}[{first}]; they must differ")
    return list(places)

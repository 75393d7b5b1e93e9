"""What agents and metrics are given to prepare with."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, Real
from gril_jax._base._checks import is_ours
from gril_jax._base._errors import InputError, shown
from gril_jax.discounts import Discount, Geometric
from gril_jax.discounts._discount import GAP_MASS, lookahead
from gril_jax.discounts._epochs import Epochs, Horizons, as_tolerance
from gril_jax.envs._class import FiniteClass, RandomFamily, as_prior
from gril_jax.envs._forms._model import Form, Model, is_bandit
from gril_jax.envs._forms._tabular import Mdps
from gril_jax.planning._optimum import Optimum, checked_optimum
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner
from gril_jax.planning._solvers import solver_of


class RewardScale(NamedTuple):
    """Moves rewards onto about [0, 1], so that their units change no decision."""

    origin: Real
    span: Real

    def __call__(self, reward: Array | float) -> Array | float:
        return (reward - self.origin) / self.span


class Feedback(NamedTuple):
    """Percepts reach the agent after every `batch` steps, once they are `delay` steps old."""

    delay: Index = 0
    batch: Index = 1

    @classmethod
    def of(cls, table: Any) -> "Feedback":
        given = _checks.table(table, cls._fields, "{ delay = 10 }")
        least = cls()._asdict()
        return cls(**{k: _checks.integer(k, x, least[k], _limits.STEPS) for k, x in given.items()})

    @property
    def is_late(self) -> bool:
        return self != Feedback()

    def heard(self, t: Any) -> Any:
        """How many steps the agent has learnt from when it acts at step `t`."""
        steps = (t - 1) // self.batch * self.batch - self.delay
        return steps * (steps > 0)


class Problem:
    """A class, a discount and a number of steps. All agents of a study share one, and its plan.

    `truths` are the members that can be the truth, in ascending order, and `checkpoints` the steps
    at which metrics are read. By default they are all members, and the last step. `shares_members`
    says that the agents' class is the truths', and `under_prior` that each run draws its truth and
    `truths` are all that it can. `agents_class` is the class that the agents are given.
    """

    def __init__(
        self,
        environments: FiniteClass,
        discount: Discount | None,
        steps: int,
        *,
        truths: Int[np.ndarray, " T"] | None = None,
        checkpoints: Int[np.ndarray, " C"] | None = None,
        agents_class: FiniteClass | None = None,
        shares_members: bool = True,
        under_prior: bool = False,
        feedback: Feedback = Feedback(),
    ) -> None:
        self.environments = environments
        self._discount = discount
        self.steps = steps
        self.truths = np.arange(len(environments)) if truths is None else truths
        self.checkpoints = np.array([steps]) if checkpoints is None else checkpoints
        self.solver = solver_of(environments, discount, steps)
        self.shares_members = shares_members
        self.under_prior = under_prior
        self.feedback = feedback
        self.agents_class = environments if agents_class is None else agents_class
        self.answers: dict[Any, Any] = {}  # the solver's, which studies of one problem may share

    @property
    def last(self) -> int:
        """The last step that a run can take: the value gap goes on past `steps`."""
        return self.steps + lookahead(self._discount, self.steps, GAP_MASS)

    @property
    def draws_truths(self) -> bool:
        """Whether the class is a family from which each run draws a truth, and has no members."""
        return isinstance(self.environments, RandomFamily)

    @property
    def model(self) -> Model:
        """The members. Of a random family, only their sizes hold."""
        return self.environments.model

    @property
    def form(self) -> Form:
        """`model`, for an agent that needs it to list its outcomes."""
        return self.environments.form

    @property
    def action_names(self) -> tuple[str, ...] | range:
        """What tables and traces call the actions."""
        names = tuple(self.environments.labels.get("action", ()))
        numbers = range(self.model.actions)
        return (
            names if len(set(names)) == len(numbers) and names != (*map(str, numbers),) else numbers
        )

    @property
    def name(self) -> str:
        """The class's name in error messages."""
        kind = self.environments.recipe.get("kind", "the class")
        kind += " with hazard" * ("hazard" in self.environments.facts)
        return kind if is_ours(self.model) else type(self.model).__name__

    @property
    def prior(self) -> NDArray[np.float64]:
        """The members' prior probabilities."""
        return self.prior_or(None)

    def prior_or(self, own: Sequence[float] | None) -> NDArray[np.float64]:
        """An agent's `own` weights, normalised, or else the class's."""
        self._require_members()
        prior = self.environments.prior
        return prior if own is None else as_prior(own, len(prior))

    @property
    def has_arms(self) -> bool:
        """Whether it is a bandit: no action changes what follows, and rewards are seen."""
        model = self.model
        one_state = isinstance(model, Form) and model.states == 1
        return is_bandit(model) or (one_state and getattr(model, "rewards_seen", True))

    @property
    def learner(self) -> str:
        """The kind of Thompson sampling that learns such a problem without a list of members."""
        if self.has_arms:
            low, high = self.reward_range
            return "beta_thompson" if low >= 0 and high <= 1 else "gaussian_thompson"
        return "psrl" if self.states else "context_tree"

    @property
    def states(self) -> int | None:
        """How many there are, if the agent sees them. A bandit has one."""
        model = self.model
        seen = model.states if isinstance(model, Form) and model.shows_state else None
        return 1 if self.has_arms else seen

    @property
    def episode_length(self) -> int:
        """0 for a class without episodes."""
        return getattr(self.model, "episode_length", 0) if isinstance(self.model, Form) else 0

    @property
    def mask(self) -> Bool[np.ndarray, "S A"] | None:
        """`allowed`, or None if all actions are."""
        return None if self.allowed.all() else self.allowed

    @property
    def allowed(self) -> Bool[np.ndarray, "S A"]:
        """The actions that exist in each state. Where the agent sees no state it has one row."""
        model = self.model
        if isinstance(model, Mdps) and model.allowed is not None:
            return np.asarray(model.allowed)
        return np.ones((self.states or 1, model.actions), bool)

    @property
    def reward_range(self) -> tuple[float, float]:
        """The model's. Where that states none, or its rewards are coin flips, it is [0, 1]."""
        model = self.model
        coins = isinstance(model, Form) and np.isin(model.outcome_rewards, [0, 1]).all()
        return (0.0, 1.0) if coins else model.stated_range() or (0.0, 1.0)

    def rely_on_range(self) -> None:
        """Make a reward outside `reward_range` an error, for the agent that is being prepared."""

    @property
    def reward_scale(self) -> RewardScale:
        """From the range of rewards, or for Gaussian ones from twice their noise."""
        low, high = self.reward_range
        if (noise := self.model.stated_noise()) is not None:
            return RewardScale(np.float64(self.model.usual_reward()), np.float64(2 * noise))
        return RewardScale(np.float64(low), np.float64(high - low or 1))

    @property
    def noise_shares(self) -> Float[np.ndarray, " #A"]:
        """Each arm's noise, as a share of the largest."""
        noise = np.atleast_1d(getattr(self.model, "noise", 1.0) if is_ours(self.model) else 1.0)
        return noise / noise.max()

    @property
    def gamma(self) -> float:
        """Of a geometric discount. A class with episodes needs none, and then it is 1."""
        if self._discount is None and self.episode_length:
            return 1.0
        if not isinstance(discount := self.discount, Geometric):
            raise InputError(
                "it needs a geometric discount, under which a plan holds at every step"
            )
        return discount.gamma

    @property
    def discount(self) -> Discount:
        """The study's discount. Asking for it is an error if the study has none."""
        if self._discount is None:
            raise InputError(
                "it needs a discount, and none was given; add one, such as [discount] with "
                'kind = "geometric" and gamma = 0.95'
                + f". On arms, the agent {self.learner} needs none"
                * self.has_arms
            )
        return self._discount

    @property
    def plan(self) -> Plan:
        """The members' optimal policies. Put it in a field of the actor, and read it there."""
        self._require_members()
        return self.truth_plan

    @cached_property
    def truth_plan(self) -> Plan:
        """`plan`, also for the truths that a random family draws. For metrics, not learners."""
        if self.solver is None:
            raise InputError("it needs the members' optimal policies, and the class has no solver")
        if "plan" not in self.answers:
            self.answers["plan"] = self.solver.plan(self.discount, self.steps)
        if not isinstance(plan := self.answers["plan"], Plan):
            raise InputError(f"the solver's plan is {shown(plan)}; it must be a Plan")
        return plan

    @cached_property
    def optimum(self) -> Optimum:
        """The regret's comparator, for `checkpoints` and `truths`."""
        if self.solver is None:
            raise InputError("it needs the largest possible totals, and the class has no solver")
        if (truths := self.truths.tobytes()) not in self.answers:
            self.answers[truths] = self.solver.optimum(self.truths, self.checkpoints)
        return checked_optimum(self.answers[truths], (len(self.checkpoints), len(self.truths)))

    def epochs(self, epsilon: Any = None, *, length: int | None = None) -> Epochs:
        """Algorithm 1's epochs, or those of a fixed `length`. Put them in a field of the actor.

        There `.at(t)` has the `start` of step t's epoch and its `end`, which is the next start.
        """
        if length is not None:
            return Epochs.fixed(_checks.integer("length", length, 1, _limits.STEPS))
        return Epochs.of(self.discount, as_tolerance("epsilon", epsilon), self.last)

    def horizons(self, epsilon: Any = None) -> Horizons:
        """Tolerances and horizons by step. Put them in a field of the actor.

        There `.at(t)` gives ε_t and max(1, H_t(ε_t)).
        """
        return Horizons(self.discount, as_tolerance("epsilon", epsilon), self.last)

    def note(self, **facts: Any) -> None:
        """Record plain numbers or text about the agent that is being prepared, in the result."""

    @property
    def planner(self) -> Planner[Any] | None:
        """The built-in planner, if an agent or a metric has asked for its plan."""
        plan = vars(self).get("truth_plan")
        return plan if isinstance(plan, Planner) else None

    def _require_members(self) -> None:
        if self.draws_truths:
            raise InputError(
                f"it needs a finite class, and {self.name} draws a new member for each run"
            )

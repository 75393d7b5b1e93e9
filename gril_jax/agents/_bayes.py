"""The Bayes agent, AIξ."""

from dataclasses import dataclass
from typing import cast

from gril_jax._arrays import Index
from gril_jax._random import Key
from gril_jax.agents._learner import Learner, Mind
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Agent
from gril_jax.envs._class import Effort
from gril_jax.planning import _mixture, _search
from gril_jax.planning._bayes import BayesPolicy, Certified, Searched, searched
from gril_jax.planning._beliefs._planner import BeliefPlanner
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner


@dataclass(frozen=True, kw_only=True)
class Bayes(Agent):
    """Follow the optimal policy of the mixture ξ, as nearly as the class allows.

    A small class gets a plan with a certified bound. A larger one gets a search of fixed depth,
    which has no bound and is not Bayes-optimal. The result's details say which was used.

    Args:
        depth: search to this depth, even if a certified plan is within reach.
        precision: certified planning stops at this gap, as a share of an ordinary reward,
        work: or after this multiple of the standard amount of work.
    """

    depth: int | None = None
    precision: float = 1e-6
    work: float = 1.0
    kind = "bayes"
    _maximises = True

    def __post_init__(self) -> None:
        effort = Effort.of(self.precision, self.work)
        self._store(depth=_search.checked_depth(self.depth), **effort._asdict())

    def prepare(self, problem: Problem) -> "BayesActor":
        policy = bayes_policy(problem, self.depth, Effort(self.precision, self.work))
        return BayesActor(problem.form, problem.prior, policy)


class BayesActor(Learner):
    policy: BayesPolicy

    @property
    def scratch(self) -> int:
        return scratch_of(self.policy)

    def act(self, memory: Mind, t: Index, key: Key) -> tuple[Mind, Index]:
        return memory, self.policy.action(memory.posterior.weights, memory.posterior.filter, t)


def bayes_policy(
    problem: Problem, depth: int | None, effort: Effort, *, strays: bool = False
) -> BayesPolicy:
    """`strays` says that the agent also takes other actions, which the bound does not cover."""
    form = problem.form
    if depth is None and _mixture.within_reach(form):
        model = _mixture.mixture_model(form, problem.prior)
        planner = BeliefPlanner(form, model, problem.discount, problem.steps, effort, strays=strays)
        problem.note(planner="belief planning", bound="none" if strays else planner)
        return Certified(form, _mixture.Clock.of(form), cast(Plan, planner))
    depth = _search.choose_depth(form, depth, leaves=True)
    policy, leaves = searched(form, cast(Planner, problem.plan), depth)
    problem.note(planner="search, not Bayes-optimal", depth=depth, leaves=leaves, bound="none")
    return policy


def scratch_of(policy: BayesPolicy) -> int:
    return _search.tree_size(policy.form, policy.depth) if isinstance(policy, Searched) else 2**10

"""The Bayes agent, AIξ."""

from dataclasses import dataclass

from gril_jax._numerics._records import Array, Index, static
from gril_jax._numerics._streams import Key
from gril_jax._support._errors import InputError
from gril_jax.agents._learner import Bayesian, Belief, Learner
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import tie_key
from gril_jax.envs._contracts._class import Effort
from gril_jax.planning._beliefs._planner import BeliefPlanner
from gril_jax.planning._planner import Planner
from gril_jax.planning._search import _expectimax, _mixture
from gril_jax.planning._search._bayes import BayesPolicy, Certified, searched


@dataclass(frozen=True, kw_only=True)
class Bayes(Bayesian):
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
    maximises_reward = True

    def __post_init__(self) -> None:
        super().__post_init__()
        effort = Effort.of(self.precision, self.work)
        self._store(depth=_expectimax.checked_depth(self.depth), **effort._asdict())

    def prepare(self, problem: Problem) -> "BayesActor":
        prior = self.prior_in(problem)
        policy = bayes_policy(problem, prior, self.depth, Effort(self.precision, self.work))
        return BayesActor(problem.form, prior, policy, self.draws_ties)


class BayesActor(Learner):
    policy: BayesPolicy
    draws_ties: bool = static()

    @property
    def scratch(self) -> int:
        return self.policy.scratch

    def act(self, memory: Belief, t: Index, key: Key) -> tuple[Belief, Index]:
        posterior, key = memory.posterior, tie_key(key, self.draws_ties)
        return memory, self.policy.action(posterior.weights, posterior.filter, t, key)


def bayes_policy(
    problem: Problem, prior: Array, depth: int | None, effort: Effort, *, strays: bool = False
) -> BayesPolicy:
    """`strays` says that the agent also takes other actions, which the bound does not cover."""
    form = problem.form
    if depth is None and _mixture.within_reach(form):
        model = _mixture.mixture_model(form, prior)
        planner = BeliefPlanner(form, model, problem.discount, problem.steps, effort, strays=strays)
        problem.note(planner="belief planning", bound="none" if strays else planner)
        return Certified(form, _mixture.Clock.of(form), planner)
    if not isinstance(plan := problem.plan, Planner):
        raise InputError("its search needs a built-in planner, and the class has its own solver")
    depth = _expectimax.choose_depth(form, depth, leaves=True)
    policy, leaves = searched(form, plan, depth)
    problem.note(planner="search, not Bayes-optimal", depth=depth, leaves=leaves, bound="none")
    return policy

"""The share of steps whose action was among the best for the truth."""

from collections.abc import Collection, Sequence

from jax.tree_util import Partial
from jaxtyping import Bool

from gril_jax._numerics._records import Array, Flag, pick
from gril_jax._support._columns import Column
from gril_jax._tallies import Step, Tally
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor
from gril_jax.discounts._discount import Cycle
from gril_jax.envs._contracts._model import Model, is_bandit
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.metrics._protocol import BuiltIn
from gril_jax.metrics._sums import summed
from gril_jax.planning._plan import Plan
from gril_jax.planning._units import RewardUnits


class OptimalActions(BuiltIn):
    COLUMNS = (Column("optimal_actions", "share of optimal actions", is_share=True),)

    def columns(self, problem: Problem, actors: Collection[Actor]) -> Sequence[Column]:
        # Outside a bandit it needs the plan, and asking for that raises if there is none.
        _ = is_bandit(problem.model) or _bandit(problem) or problem.truth_plan
        return self.COLUMNS

    def prepare(self, problem: Problem, actor: Actor) -> Tally:
        if is_bandit(problem.model):
            term, by_outcome = Partial(_by_gap, problem.model), False
        elif form := _bandit(problem):
            units = RewardUnits.of(form)
            means = form.mean_of(units(form.reward))
            best = means >= units.least_tied(means.max(axis=-1, keepdims=True), 1.0)
            term, by_outcome = Partial(_by_mean, form, best), True
        else:
            term, planner = Partial(_by_value, problem.truth_plan), problem.planner
            by_outcome = planner is not None and planner.cycle == Cycle(1, 1)
        return summed(self.name, term, problem.model, by_outcome=by_outcome, per_step=True)


def _bandit(problem: Problem) -> Tabular | None:
    model = problem.model
    return model if isinstance(model, Tabular) and model.states == 1 else None


def _by_gap(model: Model, step: Step) -> Flag:
    return model.action_gap(step.truth, step.world, step.t, step.action) == 0


def _by_mean(form: Tabular, best: Bool[Array, "M P A"], step: Step) -> Flag:
    return pick(best, step.truth, form.phase(step.truth, step.t), step.action)


def _by_value(plan: Plan, step: Step) -> Flag:
    return plan.is_best(step.truth, step.world, step.t, step.action)

"""The planner that serves each form."""

from gril_jax.discounts._discount import Discount
from gril_jax.envs._class import FiniteClass
from gril_jax.envs._pomdp_form import Pomdps
from gril_jax.planning._beliefs._planner import BeliefPlanner, unit_model
from gril_jax.planning._planner import Planner
from gril_jax.planning._tables import TablePlanner


def planner_for(environments: FiniteClass, discount: Discount, steps: int) -> Planner:
    form = environments.form
    if isinstance(form, Pomdps):
        return BeliefPlanner(form, unit_model(form), discount, steps, environments.effort)
    return TablePlanner(form, discount, steps)

"""What an agent is given to prepare with."""

from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gril_jax._errors import InputError
from gril_jax.discounts._discount import Discount
from gril_jax.discounts._lookahead import GAP_MASS, lookahead
from gril_jax.envs._class import FiniteClass
from gril_jax.envs._form import Form
from gril_jax.planning._choice import planner_for
from gril_jax.planning._plan import Plan
from gril_jax.planning._planner import Planner


class Problem:
    """A class, a discount and a number of steps. All agents of a study share one, and its plan."""

    def __init__(self, environments: FiniteClass, discount: Discount | None, steps: int) -> None:
        self._environments, self._discount = environments, discount
        self.steps = steps
        self._notes: dict[str, Any] = {}
        self._discounts = False  # whether the agent that is being prepared has used the discount

    @property
    def last(self) -> int:
        """The last step that a run can take: the value gap goes on past `steps`."""
        return self.steps + lookahead(self._discount, self.steps, GAP_MASS)

    @property
    def form(self) -> Form:
        """The members' stacked tensors. Of a random family, only their sizes hold."""
        return self._environments.form

    @property
    def prior(self) -> NDArray[np.float64]:
        self._require_members()
        return self._environments.prior

    @property
    def discount(self) -> Discount:
        if self._discount is None:
            raise InputError(
                "it needs a discount, and none was given; add one, such as [discount] with "
                'kind = "geometric" and gamma = 0.95'
            )
        self._discounts = True
        return self._discount

    @property
    def plan(self) -> Plan:
        """The members' optimal policies. Put it in a field of the actor, and read it there."""
        self._require_members()
        self._discounts = True
        return self._plan

    def note(self, **facts: Any) -> None:
        """Record plain numbers or text about the agent that is being prepared, in the result."""
        self._notes.update(facts)

    @cached_property
    def _plan(self) -> Plan:
        return cast(Plan, planner_for(self._environments, self.discount, self.steps))

    @property
    def _planner(self) -> Planner | None:
        """The planner, if an agent or a metric has asked for the plan."""
        return vars(self).get("_plan")

    def _require_members(self) -> None:
        if self._environments.draw:
            raise InputError(
                f"it needs a finite class, and {self._environments.recipe['kind']} draws a new "
                "member for each run; use an agent with a prior of its own, such as psrl"
            )

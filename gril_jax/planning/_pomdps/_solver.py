"""The solver of a class of POMDPs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import numpy as np

from gril_jax._base import _progress
from gril_jax._base._arrays import Array
from gril_jax._base._errors import InputError
from gril_jax.discounts._discount import Discount
from gril_jax.envs._builders._pomdps import MOST_DENSE_STATES
from gril_jax.envs._class import Effort
from gril_jax.envs._forms._pomdp_forms import DensePomdps, Pomdps
from gril_jax.envs._forms._sparse_pomdps import SparsePomdps
from gril_jax.planning._optimum import Optimum, Solver
from gril_jax.planning._plan import RewardUnits
from gril_jax.planning._pomdps._block_planner import BlockPlanner
from gril_jax.planning._pomdps._control_variate import BeliefOptimum, representatives
from gril_jax.planning._pomdps._dense_backups import DenseModel, reached_states
from gril_jax.planning._pomdps._dense_planner import DensePlanner, most_beliefs
from gril_jax.planning._pomdps._member import Member, Pomdp, pomdps_of
from gril_jax.planning._pomdps._planner import PomdpPlanner, work_of_each
from gril_jax.planning._pomdps._totals import Comparator

_MOST_DENSE_ENTRIES = 2**24  # of the dense tables of a class that has none of its own


class PomdpSolver(Solver):
    """For a study with this `discount` and so many `steps`, whose plan the comparator matches."""

    def __init__(
        self, form: Pomdps, effort: Effort, discount: Discount | None = None, steps: int = 1
    ) -> None:
        self.form = form
        self.effort = effort
        self._discount = discount
        self._steps = steps

    @cached_property
    def units(self) -> RewardUnits:
        return RewardUnits.of(self.form)

    @cached_property
    def _pomdps(self) -> list[Pomdp]:
        return pomdps_of(self.form, self.units, range(self.form.members))

    @cached_property
    def _is_small(self) -> bool:
        """Whether its members reach so few states that they get dense tables."""
        shape = DenseModel.shape_for(self._pomdps)
        fits = shape[-1] <= MOST_DENSE_STATES and math.prod(shape) <= _MOST_DENSE_ENTRIES
        return fits or isinstance(self.form, DensePomdps)

    @cached_property
    def members(self) -> list[Member]:
        return [Member(pomdp, whole=self._is_small) for pomdp in self._pomdps]

    def plan(self, discount: Discount, steps: int) -> PomdpPlanner[Any]:
        is_the_study_s = discount is self._discount and steps == self._steps
        return self._planner if is_the_study_s else self._new_planner(discount, steps)

    @cached_property
    def _planner(self) -> PomdpPlanner[Any]:
        return self._new_planner(cast(Discount, self._discount), self._steps)

    def _new_planner(self, discount: Discount, steps: int) -> PomdpPlanner[Any]:
        given = self.units, discount, steps, self.effort
        if self._is_small:
            return DensePlanner(self.members, self.form.states, *given)
        return BlockPlanner(cast(SparsePomdps, self.form), self.members, *given)

    def optimum(self, truths: np.ndarray, checkpoints: np.ndarray) -> Optimum:
        """Each member is searched alone, so its bounds do not depend on which others are truths."""
        totals = []
        biases = []
        for truth in _progress.counted(truths.tolist(), "bounding the optimum"):
            totals.append((comparator := self._comparator(truth, checkpoints)).totals)
            if self._is_small:
                biases.append(self.units.size * representatives(*comparator.values_ahead()))
        lower, upper = self.units.origin * checkpoints[:, None] + self.units.size * np.stack(
            totals, -1
        )
        bounds = lower, np.maximum(lower, upper)
        return self._with_biases(bounds, truths, biases) if biases else Optimum(*bounds)

    def _comparator(self, truth: int, checkpoints: np.ndarray) -> Comparator:
        work = work_of_each(self.form.members, self.effort)
        most = math.inf
        if self._is_small:
            most = most_beliefs(DenseModel.shape_for([self._pomdps[truth]]), work / 100)
        comparator = Comparator(self.members[truth], checkpoints, self.effort.precision, work, most)
        comparator.search()
        if not comparator.is_tight and (planner := self._plan_to_match):
            controller = planner.controller(truth)
            comparator.improve_on(planner.search(truth), [controller[0]] if controller else [])
        return comparator

    @cached_property
    def _plan_to_match(self) -> PomdpPlanner[Any] | None:
        """The study's plan, even if no agent follows it, so that agents do not alter regret."""
        with suppress(InputError):  # then no agent of the study can follow it
            return self._planner if self._discount else None
        return None

    def _with_biases(
        self, bounds: tuple[Any, Any], truths: np.ndarray, biases: Sequence[Array]
    ) -> BeliefOptimum:
        pomdps = [self._pomdps[truth] for truth in truths]
        joint = DenseModel.of(pomdps).joint
        reached = reached_states(pomdps, self.form.states)
        vectors = max(map(len, biases))
        states = joint.shape[-1]
        repeated = (np.resize(x, (vectors, x.shape[1])) for x in biases)
        bias = np.stack([np.pad(x, [(0, 0), (0, states - x.shape[1])]) for x in repeated])
        return BeliefOptimum(*bounds, bias=bias, joint=joint, reached=reached)

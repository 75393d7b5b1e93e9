"""An experiment made ready to run: its actors, its tallies and its sizes."""

from functools import cached_property
from typing import Any, cast

import jax
import numpy as np

from gril_jax import _limits
from gril_jax._arrays import Tensor, size_of, windows
from gril_jax._compiling import devices
from gril_jax._engine._kernels import Setup
from gril_jax._errors import InputError, inside
from gril_jax._metrics._hidden import DrawGaps
from gril_jax._metrics._posterior import PosteriorTally
from gril_jax._metrics._regret import regret_tally
from gril_jax._metrics._value_gap import GapTally
from gril_jax._metrics._visits import VisitTally
from gril_jax._study import _hazards, _truths
from gril_jax._study._experiment import STANDARD_METRICS, Experiment
from gril_jax.agents import Actor, Informed, KnowledgeSeeking, Problem, Thompson
from gril_jax.agents._thompson import ThompsonActor
from gril_jax.discounts._lookahead import GAP_MASS
from gril_jax.envs._class import finite_class
from gril_jax.envs._pomdp_form import Pomdps
from gril_jax.planning._beliefs._plan import BeliefPlan

SHARD_BYTES = 2**28  # of a shard's metrics, and of the state of the runs that advance together
_CPU_SHARD, _GPU_SHARD = 2**14, 2**18  # the most runs of one agent in a shard


class Study:
    """Making one is quick, and finds any fault of the experiment. Plans wait until used."""

    def __init__(self, experiment: Experiment) -> None:
        self.experiment = experiment
        self.problem = Problem(experiment.environments, experiment.discount, experiment.steps)
        self.actors: dict[str, Actor] = {}
        self.notes: dict[str, dict[str, Any]] = {}
        self.discounting: list[str] = []  # the agents that learn, and plan under the discount
        for label, agent in experiment.agents.items():
            self.problem._notes = self.notes[label] = {}
            self.problem._discounts = False
            with inside(f"agents.{label}"):
                if (form := self.problem.form.name) not in agent.forms:
                    raise InputError(
                        f"it serves {' and '.join(agent.forms)}, and the class is {form}"
                    )
                self.actors[label] = agent.prepare(self.problem)
            if self.problem._discounts and not isinstance(agent, Informed | KnowledgeSeeking):
                self.discounting.append(label)
            if "cut" in experiment.environments.facts:  # its bound is Thompson sampling's
                bound = experiment.environments.facts["cut"]["bound"]
                self.problem.note(cut_bound=bound if type(agent) is Thompson else "none")
        self.truths = _truths.possible_truths(experiment)
        self.metrics: tuple[str, ...] = (*STANDARD_METRICS, *experiment.metrics)
        if isinstance(self.problem.form, Pomdps):
            drawn = any(isinstance(actor, ThompsonActor) for actor in self.actors.values())
            self.metrics += ("optimum_gap", *("draw_gap", "largest_draw_gap") * drawn)
        self.last = experiment.steps  # the last step that a run takes
        if "value_gap" in experiment.metrics:
            with inside("metrics: value_gap"):
                _ = self.problem._plan
            self.metrics, self.last = (*self.metrics, "value_gap_bound"), self.problem.last
        self.shard_runs = self._shard_runs()
        _limits.check_memory("the study", self.working_bytes, "use fewer checkpoints or members")

    @property
    def run_steps(self) -> int:
        """The steps of one run, over all agents and truths."""
        return len(self.actors) * len(self.experiment.truth_names) * self.last

    @property
    def run_bytes(self) -> int:
        """The size of one run's metrics, for every agent and truth."""
        cells = len(self.actors) * len(self.experiment.truth_names) * len(self.metrics)
        return 8 * cells * len(self.experiment.checkpoints)

    @property
    def working_bytes(self) -> int:
        """About the most memory that is needed beside the result."""
        form, planner = self.problem.form, self.problem._planner
        comparator = (
            8
            * len(self.experiment.checkpoints)
            * len(self.truths)
            * form.states
            * getattr(form, "phases", 1)
        )
        shard = min(self.shard_runs, self.experiment.runs) * self.run_bytes
        tensors = 4 * size_of(form) + (planner.bytes if planner else 0)
        return tensors + comparator + 3 * shard + SHARD_BYTES

    def _shard_runs(self) -> int:
        experiment, form = self.experiment, self.problem.form
        together = _CPU_SHARD if devices()[0].platform == "cpu" else _GPU_SHARD
        size = self.run_bytes
        if experiment.environments.draw:  # each run also brings a truth, and its comparator
            size += 16 * size_of(form) + 8 * len(experiment.checkpoints) * form.states
            size += 16 * getattr(form, "episode_length", 0) * form.states * form.actions
        most = min(together // len(experiment.truth_names), SHARD_BYTES // size)
        return int(2 ** (max(most, 1).bit_length() - 1))

    @property
    def notices(self) -> list[str]:
        """What a reader of the result should know."""
        environments = self.experiment.environments
        priors = {"the class": environments.prior} | {
            f"the prior of agents.{label}": actor.prior
            for label, actor in self.actors.items()
            if isinstance(actor, ThompsonActor) and actor.prior is not environments.prior
        }
        notices = []
        for owner, prior in priors.items():
            if unlisted := [environments.names[m] for m in self.truths if prior[m] == 0][:5]:
                notices += [f"{owner} is misspecified: the truth {', '.join(unlisted)} has prior 0"]
        if environments.form.actions == environments.form.states == 1 < len(environments):
            notices += [
                f"the class has {len(environments):,} members of one arm each, so there is nothing "
                "to choose; for one member with several arms, write one row, as in [[0.1, 0.2]]"
            ]
        discount = self.experiment.discount
        in_files = environments.facts.get("discounts_in_files", [])
        if discount and any(gamma != getattr(discount, "gamma", None) for gamma in in_files):
            listed = ", ".join(f"{gamma:g}" for gamma in in_files)
            notices += [f"the files' own discount, {listed}, is ignored for the experiment's"]
        if "value_gap" in self.metrics:
            steps = self.experiment.steps
            if (mass := self.problem.discount.remaining(steps, self.last + 1 - steps)) > GAP_MASS:
                notices += [
                    f"the value gap stops at step {self.last:,}, where {mass:.2g} of the "
                    "discount's mass is left; see the metric value_gap_bound"
                ]
        return notices

    def setups_for(self, streams: Tensor, members: Tensor) -> tuple[dict[str, Setup], Tensor]:
        """What each agent's engine runs, and each run's truth as an index into that."""
        environments = self.experiment.environments
        if not environments.draw:
            return self.setups, members
        size = max(min(self.shard_runs, self.experiment.runs), len(streams))  # one shape for all
        drawn = finite_class(environments.draw(np.resize(streams, size)), None, None)
        problem = Problem(drawn, self.experiment.discount, self.experiment.steps)
        actors = self.actors | {
            label: agent.prepare(problem)
            for label, agent in self.experiment.agents.items()
            if isinstance(agent, Informed)
        }
        places = np.arange(size, dtype=np.int32)
        return self._setups(problem, actors, places), places[: len(streams)]

    @cached_property
    def setups(self) -> dict[str, Setup]:
        _ = self.informed_totals  # now, while the plan's first windows are at hand
        return self._setups(self.problem, self.actors, self.truths)

    @cached_property
    def informed_totals(self) -> dict[str, Any] | None:
        found = self.discounting and _hazards.informed_totals(self.experiment, self.problem)
        return found | {"agents": self.discounting} if found else None

    def plan_ahead(self) -> None:
        """Make every plan now, so that copies of this study need not."""
        with jax.enable_x64(True):
            if not self.experiment.environments.draw:
                windows(self.setups, 1)

    def _setups(
        self, problem: Problem, actors: dict[str, Actor], truths: Tensor
    ) -> dict[str, Setup]:
        checkpoints = self.experiment.checkpoints
        shared = [regret_tally(problem._environments, truths, checkpoints)]
        if "states_visited" in self.metrics:
            shared += [VisitTally(problem.form)]
        if "value_gap" in self.metrics:
            shared += [GapTally.of(problem.plan, problem.discount, checkpoints)]
        setups = {}
        for label, actor in actors.items():
            actor = actor._counting()
            tallies = [*shared, PosteriorTally(actor)]
            if "draw_gap" in self.metrics and isinstance(actor, ThompsonActor):
                tallies += [DrawGaps(cast(BeliefPlan, actor.plan))]
            setups[label] = Setup(problem.form, actor, tuple(tallies))
        return setups

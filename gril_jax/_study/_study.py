"""An experiment made ready to run: its actors, its tallies, its sizes and its digest."""

import itertools
import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

import gril_jax
from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, size_of
from gril_jax._base._checks import has_user_code, is_ours
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError, inside
from gril_jax._base._limits import power_of_two
from gril_jax._base._settings import own_settings
from gril_jax._base._timelines import windows
from gril_jax._compiling._devices import devices
from gril_jax._engine._run import Setup
from gril_jax._results._basis import Basis
from gril_jax._results._dataset import Notice
from gril_jax._results._statistics._sums import Pair, usual_pairs
from gril_jax._study import _experiment
from gril_jax._study._digests import Traced, digest_of, one_run, program_digest, traced_laws
from gril_jax._study._experiment import Experiment
from gril_jax._tallies import Tally
from gril_jax.agents import Actor, Agent, Problem
from gril_jax.agents._protocol._preparing import Preparation, prepared
from gril_jax.agents._sampling._thompson import follows_posterior_draws
from gril_jax.agents._wrappers._feedback import with_feedback
from gril_jax.discounts._discount import Cycle
from gril_jax.envs._aligning import InRange, can_refute_all, reader_for
from gril_jax.envs._class import FiniteClass, RandomFamily
from gril_jax.envs._forms._model import Model
from gril_jax.envs._forms._tabular import Tabular
from gril_jax.metrics._protocol import Metric
from gril_jax.metrics._registry import BUILT_IN, REFUTED, STANDARD, columns_for
from gril_jax.metrics._regret import obstacle
from gril_jax.planning._pomdps._solver import PomdpSolver
from gril_jax.planning._solvers import TableSolver
from gril_jax.planning._tabular._informed import planned_totals

SHARD_BYTES = 2**28  # of a shard's metrics, and of the state of the runs that advance together
_GPU_SHARD_BYTES = 2**32  # of its metrics where a GPU computes them, if the host has the room
_CPU_SHARD, _GPU_SHARD = 2**16, 2**19  # the most runs of one agent in a shard
_PROBED_RUNS = 16  # a random family enters the digest through the truths of so many runs
_MOST_MEMBERS, _MOST_STATES = 256, 2**11  # `informed_totals` samples so many truths, and states
_FIRST_RUNS = 2**13  # it takes them from the truths of so many runs


class Study:
    """A checked experiment, with its actors. Making one is quick, since plans are made on demand.

    `problem` is about the truths, for metrics and informed agents. `agents_problem` is about the
    class that the other agents are given. They are one object unless `truths` was given.

    `twin` is a study with the same `problem_digest`. The two then share their plans and optima.
    """

    def __init__(self, experiment: Experiment, twin: "Study | None" = None) -> None:
        self.experiment = experiment
        self._possible = possible = _experiment.possible_truths(experiment)
        solved = _experiment.solved_truths(experiment)
        self.problem = self.agents_problem = self._problem_of(experiment.truths, solved)
        if experiment.truths is not experiment.environments:
            self.agents_problem = self._problem_of(experiment.environments, None)
        if twin:
            self.problem.answers = twin.problem.answers
            self.agents_problem.answers = twin.agents_problem.answers
        self.actors: dict[str, Actor] = {}
        self.preparations: dict[str, Preparation] = {}
        for label, agent in experiment.agents.items():
            with inside(f"agents.{label}"):
                problem = self.problem if agent.knows_truth else self.agents_problem
                self.actors[label], self.preparations[label] = prepared(agent, problem)
        priors = [use.prior for use in self.preparations.values() if use.prior is not None]
        misspecified = any(
            self.agents_problem is not self.problem or not x[possible].all() for x in priors
        )
        added = [REFUTED] if misspecified and REFUTED not in experiment.metrics else []
        self.metrics = (*STANDARD, *added, *experiment.metrics)
        self.built_in = [metric for metric in BUILT_IN if metric in self.metrics]
        self._columns = columns_for(self.metrics, self.problem, self.actors.values())
        self.columns = {column.name: column for each in self._columns for column in each}
        if target := experiment.until:
            usable = (x for x in self.columns.values() if x.compared or not target.baseline)
            with inside("until"):
                _checks.choice("metric", target.metric, [x.name for x in usable if not x.dim])
        self.user_columns: dict[str, list[Column]] = {}  # by agent, those of the user's metrics
        ahead = any(metric.looks_ahead for metric in self.built_in)
        self.last = self.problem.last if ahead else experiment.steps  # the last step of a run
        for label, actor in self.actors.items() if experiment.feedback.is_late else ():
            self.setup_of(label, self.problem.model, actor, ())  # which may refuse the agent
        self._sent_programs: list[str | None] = []  # of the user's code, once `plan_ahead` has run
        self.kept = experiment.keep_runs or experiment.runs  # runs below this one are kept
        self.shard_runs = self.shard_runs_on(devices()[0].platform)
        _limits.check_memory("the study", self.working_bytes, "use fewer checkpoints or members")

    def _problem_of(
        self, environments: FiniteClass, truths: Int[np.ndarray, " T"] | None
    ) -> Problem:
        given = self.experiment
        possible = np.count_nonzero(environments.prior)
        return Problem(
            environments,
            given.discount,
            given.steps,
            truths=truths,
            checkpoints=given.checkpoints,
            agents_class=given.environments,
            shares_members=given.truths is given.environments,
            under_prior=given.truth == "prior" and truths is not None and len(truths) == possible,
            feedback=given.feedback,
        )

    def setup_of(self, label: str, truths: Model, actor: Actor, tallies: Iterable[Tally]) -> Setup:
        """What an engine runs for the agent `label`, whose actor for these `truths` is `actor`."""
        use = self.preparations[label]
        agent = self.experiment.agents[label]
        own = self.problem if agent.knows_truth else self.agents_problem
        reader = reader_for(own.model, self.problem.model)
        if use.relies_on_range and not reader and not is_ours(truths):
            reader = InRange(True, *np.array(own.reward_range, float))
        if not agent.ignores_feedback:
            with inside(f"agents.{label}"):
                actor = with_feedback(actor, own, truths, reader)
        if use.prior is None or agent.knows_truth:
            return Setup(truths, actor, tuple(tallies), reader)
        refutable = can_refute_all(own.model, use.prior, self.problem.model, self._possible)
        within = own is self.problem and bool(use.prior[self._possible].all())
        return Setup(truths, actor, tuple(tallies), reader, refutable, within)

    @cached_property
    def skimmed(self) -> set[str]:
        """The columns that runs which are not kept skip: none, if one of them is asked for."""
        columns = {x.name for metric in self.built_in if metric.kept_only for x in metric.COLUMNS}
        target = self.experiment.until
        asked = {*self.experiment.asked_standard, target.metric if target else None}
        return columns if columns.isdisjoint(asked) else set()

    @property
    def draws_truths(self) -> bool:
        """Whether each run has a truth of its own, so that each shard has other setups."""
        return isinstance(self.experiment.truths, RandomFamily)

    @property
    def pairs(self) -> list[Pair]:
        """The agents whose differences are summed."""
        target = self.experiment.until
        return usual_pairs(list(self.actors), target.baseline if target else None)

    @property
    def run_steps(self) -> int:
        """The steps of one run, over all agents and truths."""
        return len(self.actors) * len(self.experiment.truth_names) * self.last

    @property
    def run_bytes(self) -> int:
        """The size of one run's metrics, for every agent and truth."""
        numbers = sum(math.prod(column.shape) for column in self.columns.values())
        cells = len(self.actors) * len(self.experiment.truth_names) * numbers
        return 8 * cells * len(self.experiment.checkpoints)

    @property
    def class_bytes(self) -> int:
        """About the memory that its classes, their plans and the regret's comparator take."""
        form = self.problem.model
        problems = {self.problem, self.agents_problem}
        states = getattr(form, "states", 1) * getattr(form, "phases", 1)
        comparator = 8 * len(self.experiment.checkpoints) * len(self.problem.truths) * states
        return comparator + sum(
            4 * size_of(x.model) + getattr(x.planner, "bytes", 0) for x in problems
        )

    @property
    def working_bytes(self) -> int:
        """About the most memory that is needed beside the result."""
        shard = min(self.shard_runs, self.experiment.runs) * self.run_bytes
        return self.class_bytes + 3 * shard + SHARD_BYTES + self.held_bytes

    @property
    def held_bytes(self) -> int:
        """The most that finished shards take in memory, before they are saved to a folder."""
        return min(self.kept * self.run_bytes, 2 * self.shard_bytes)

    @property
    def shard_bytes(self) -> int:
        return _shard_bytes(devices()[0].platform)

    def shard_runs_on(self, platform: str) -> int:
        """The most runs in a shard: a power of 2."""
        experiment = self.experiment
        size = self.run_bytes + experiment.truths.bytes_per_run(len(experiment.checkpoints))
        together = _CPU_SHARD if platform == "cpu" else _GPU_SHARD
        room = _shard_bytes(platform)
        return power_of_two(min(together // len(experiment.truth_names), room // size))

    @property
    def notices(self) -> list[Notice]:
        """What a reader of the result should know, as far as it is known before any run."""
        environments = self.experiment.environments
        notices = []
        priors = {"the class": environments.prior} | {
            f"the prior of agents.{label}": use.prior
            for label, use in self.preparations.items()
            if use.prior is not None and use.prior is not environments.prior
        }
        for owner, prior in priors.items() if self.agents_problem is self.problem else ():
            if len(unlisted := self._possible[prior[self._possible] == 0][:5]):
                names = ", ".join(environments.names[member] for member in unlisted)
                text = f"{owner} is misspecified: the truth {names} has prior 0"
                notices.append(Notice("misspecified", text))
        model = environments.model
        if model.actions == getattr(model, "states", 0) == 1 < len(environments):
            text = (
                f"the class has {len(environments):,} members of one arm each, so there is nothing "
                "to choose; for one member with several arms, write one row, as in [[0.1, 0.2]]"
            )
            notices.append(Notice("one_arm", text))
        if told := [label for label in self.actors if self.has_lone_member(label)]:
            text = (
                f"the class has one member, so {_listed(told)} told the truth, with nothing to "
                f"learn. For an agent that must learn it, use {self.problem.learner}"
            )
            notices.append(Notice("one_member", text))
        steady = [label for label, x in self.experiment.agents.items() if _never_forgets(x)]
        if "hazard" in self.experiment.truths.facts and steady:
            text = f"the arms change, and {_listed(steady)} learning as if they were fixed"
            notices.append(Notice("hazard", text))
        discount = self.experiment.discount
        in_files = environments.facts.get("discounts_in_files", [])
        if discount and any(gamma != getattr(discount, "gamma", None) for gamma in in_files):
            listed = ", ".join(f"{gamma:g}" for gamma in in_files)
            text = f"the files' own discount, {listed}, is ignored for the experiment's"
            notices.append(Notice("ignored_discount", text))
        for metric, (label, actor) in itertools.product(self.built_in, self.actors.items()):
            if remark := metric.remark(self.problem, actor):
                notices.append(Notice("metric", remark, label))
        general = (text for metric in self.built_in for text in metric.notices(self.problem))
        return notices + [Notice("metric", text) for text in general]

    def has_lone_member(self, label: str) -> bool:
        """Whether the agent has a prior on the truths' own class, which has no other member."""
        prior = self.preparations[label].prior
        return self.agents_problem is self.problem and prior is not None and len(prior) == 1

    @property
    def could_average(self) -> bool:
        """Whether `expected_regret` was not asked for, and would have far less noise."""
        if "expected_regret" in self.columns or self.experiment.truth != "prior":
            return False
        with own_settings():
            samplers = (x for x in self.actors.values() if follows_posterior_draws(x))
            return any(obstacle(self.problem, actor) is None for actor in samplers)

    def setups_for(self, streams: Array, members: Array) -> tuple[dict[str, Setup], Array]:
        """What each agent's engine runs, and each run's truth as an index into that."""
        if not self.draws_truths:
            return self.setups, members
        size = max(min(self.shard_runs, self.experiment.runs), len(streams))  # one shape for all
        setups = self._setups(*self.for_runs(np.resize(streams, size)))
        return setups, np.arange(len(streams), dtype=np.int32)

    def for_runs(self, streams: Array) -> tuple[Problem, dict[str, Actor]]:
        """The problem that holds the truths of the runs with these `streams`, and its actors."""
        drawn = self.experiment.truths.for_runs(np.asarray(streams))
        if drawn is self.experiment.truths:
            return self.problem, self.actors
        problem = self._problem_of(drawn, np.arange(len(streams), dtype=np.int32))
        agents = self.experiment.agents.items()
        return problem, self.actors | {k: x.prepare(problem) for k, x in agents if x.knows_truth}

    @cached_property
    def digest(self) -> str:
        """What identifies its runs: the experiment's digest, and what the user's code computes."""
        if not has_user_code(self.experiment.settings):
            return self.experiment.digest
        known = self.experiment.digest, list(self.columns.values())
        return digest_of(known, self._user_code, self.last)

    @cached_property
    def basis(self) -> Basis:
        """What its runs depend on beyond the digest. With a search, this makes the plans."""
        problems = dict.fromkeys([self.problem, self.agents_problem])
        searching = [x for x in problems if isinstance(x.solver, PomdpSolver)]
        with own_settings():
            bounds = [x.planner.bound for x in searching if x.planner]
            if self.problem in searching:
                optimum = self.problem.optimum
                bounds += [
                    float(np.mean(x)) for x in (optimum.total, optimum.upper) if x is not None
                ]
        return Basis(gril_jax.__version__, jax.__version__, list(map(float, bounds)))

    def check_copy(self) -> None:
        """On a worker, refuse if the user's code traces to another program than it first did."""
        with own_settings():
            here = [x.program for x in self._trace_user_code()]
        if here != self._sent_programs:
            raise InputError(
                "your code computes something else on a worker than here. Give the workers the "
                "same JAX, modules and data, and restart them after an edit"
            )

    @cached_property
    def _user_code(self) -> list[Traced]:
        with own_settings():
            return self._trace_user_code()

    def _trace_user_code(self) -> list[Traced]:
        """The user's programs and arrays. Ours are left out, since rounding varies by machine."""
        experiment = self.experiment
        problem = self.problem
        actors = self.actors
        all_arrays = experiment.has_user_model
        traced_parts = traced_laws(experiment.classes.values())
        metrics = [x for x in self.metrics if x not in BUILT_IN or all_arrays]
        agents = [k for k, x in experiment.agents.items() if has_user_code(x) or all_arrays]
        if metrics or agents:
            streams, _ = _experiment.assign(experiment, range(_PROBED_RUNS))
            problem, actors = self.for_runs(streams[0])
        origins = (np.zeros(1, np.uint64), np.zeros(1, np.int32))
        t = np.int32(1)
        for label in actors if metrics else agents:
            actor = actors[label]
            # Built-in metrics call methods of a user's actor, so its program has them too.
            traced = self.metrics if label in agents else metrics
            tallies = {x.name: y for x in traced if (y := _tally(x, problem, actor))}
            setup = self.setup_of(label, problem.model, actor, tallies.values())
            own = [tallies.get(x.name) for x in metrics], actor if label in agents else None
            plans = [] if all_arrays else [x.planner for x in (problem, self.agents_problem)]
            leaves = jax.tree.leaves(setup if all_arrays else own)
            with inside(f"agents.{label}"):
                program = program_digest(one_run, windows(setup, 1)[0], origins, t, t)
            traced_parts.append(Traced(program, [x for x in leaves if id(x) not in map(id, plans)]))
        return traced_parts

    @cached_property
    def setups(self) -> dict[str, Setup]:
        return self._setups(self.problem, self.actors)

    @cached_property
    def informed_totals(self) -> dict[str, Any] | None:
        """What `informed` would earn in a sample of the truths, if its policy never changes."""
        experiment = self.experiment
        problem = self.problem
        form = self.problem.model
        learners = [
            label
            for label, agent in experiment.agents.items()
            if self.preparations[label].discounts and agent.seeks_reward and not agent.knows_truth
        ]
        if not learners or self.draws_truths or experiment.truths.solver:
            return None
        if not isinstance(form, Tabular) or form.states == 1:  # where the horizon changes no action
            return None
        if form.phases > 1 or form.episode_length or problem.discount.cycle != Cycle(1, 1):
            return None
        planner: Any = problem.planner or TableSolver(form).plan(problem.discount, problem.steps)
        runs = min(experiment.runs, _FIRST_RUNS // len(experiment.truth_names) + 1)
        truths = _experiment.assign(experiment, range(runs))[1].ravel()
        distinct = np.random.default_rng(0).permutation(np.unique(truths))
        members = np.sort(distinct[: np.clip(_MOST_STATES // form.states, 4, _MOST_MEMBERS)])
        work = 0.02 * (experiment.runs * len(experiment.truth_names) * experiment.steps + 4e8)
        ties = any(getattr(experiment.agents[x], "random_ties", True) for x in learners)
        totals = planned_totals(planner, members, experiment.steps, work, ties).tolist()
        return {
            "t": experiment.steps,
            "members": members.tolist(),
            "totals": totals,
            "agents": learners,
        }

    def plan_ahead(self) -> None:
        """Make every plan now, so that copies of this study need not."""
        self._sent_programs = [x.program for x in self._user_code]
        if not self.draws_truths:
            with own_settings():
                windows(self.setups, 1)

    def _setups(self, problem: Problem, actors: dict[str, Actor]) -> dict[str, Setup]:
        setups = {}
        for label, actor in actors.items():
            tallies = []
            self.user_columns[label] = []
            for metric, columns in zip(self.metrics, self._columns, strict=True):
                if tally := _tally(metric, problem, actor):
                    tallies.append(tally)
                    self.user_columns[label] += [] if metric in BUILT_IN else columns
            setups[label] = self.setup_of(label, problem.model, actor, tallies)
        return setups


def _shard_bytes(platform: str) -> int:
    """The most that a shard's metrics may take."""
    if platform == "cpu":
        return SHARD_BYTES
    return max(min(_GPU_SHARD_BYTES, _limits.memory() // 16), SHARD_BYTES)


def _tally(metric: Metric, problem: Problem, actor: Actor) -> Tally | None:
    with inside(f"metrics: {metric.name}"):
        return metric.prepare(problem, actor)


def _listed(labels: list[str]) -> str:
    """Agents as the subject of a sentence, with its verb."""
    more = f" and {len(labels) - 5:,} more" * (len(labels) > 5)
    return f"{', '.join(labels[:5])}{more} {'are' if len(labels) > 1 else 'is'}"


def _never_forgets(agent: Agent) -> bool:
    """Whether it is built in, learns, and weighs its first step as much as its last."""
    fades = getattr(agent, "forgetting", 0) or getattr(agent, "step_size", 0)
    return is_ours(agent) and not (agent.ignores_feedback or fades)

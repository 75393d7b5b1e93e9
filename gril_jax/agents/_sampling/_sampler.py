"""Posterior sampling as three parts: a belief, a schedule for its draws, and a use of each draw."""

import math
from abc import ABC, abstractmethod
from dataclasses import field
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
from jaxtyping import Bool, Float, Int

from gril_jax._base._arrays import Array, Flag, Index, Real
from gril_jax._base._overriding import offers
from gril_jax._base._records import Record, is_built_in
from gril_jax._fast._lanes import only_if
from gril_jax._fast._random import Key, split
from gril_jax._fast._weighted import WeightSums
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._posterior import Posterior
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Conditions, Counting, Pace, Pausing
from gril_jax.envs._forms._model import Percept

# Each is any pytree of arrays, whose shapes and types stay the same.
Knowledge: TypeAlias = Any  # what a belief has learnt
Place: TypeAlias = Any  # where the run is, such as an MDP's state
Draw: TypeAlias = Any  # ρ: a member's index, the arms' means, an MDP, ...
Policy: TypeAlias = Any  # what a use has made of ρ
Clock: TypeAlias = Any  # what a schedule keeps

_BEFORE, _ADOPT = 2**34, 2**34 + 1  # split from a draw's key, apart from what a belief splits


class Sample(Record):
    """A sampler's memory."""

    knowledge: Knowledge
    place: Place
    clock: Clock
    policy: Policy  # for `FollowPlan`, just the index of ρ
    rho: Draw  # None unless the belief has a `blank_draw`
    belief: Any = None  # given to uses and metrics, and never carried through a loop

    @property
    def posterior(self) -> Any:
        """Over a finite class, a `Posterior`. Otherwise the belief's own knowledge."""
        of = type(self.belief) if self.belief else Belief
        return of.posterior(self.belief, self.knowledge, self.place)


class Sampler(Actor):
    """Algorithm 1. When the schedule says: draw ρ from the belief. Between draws: act on ρ."""

    belief: "Belief"
    schedule: "Schedule"
    use: "Use"
    keeps_draw: bool = field(default=True, kw_only=True, metadata={"static": True})  # as `rho`

    def start(self, percept: Percept, key: Key) -> Sample:
        knowledge = self.belief.start(key)
        place = self.belief.locate(percept)
        clock = self.schedule.start(percept)
        policy = self.use.start()
        rho = self.belief.blank_draw() if self.keeps_draw else None
        return Sample(knowledge, place, clock, policy, rho)

    def due(self, memory: Sample, t: Index) -> Flag:
        return self.schedule.due(memory.clock, t)

    def resample(self, memory: Sample, t: Index, key: Key) -> Sample:
        knowledge = self.belief.before_draw(memory.knowledge, split(key, _BEFORE))
        rho = self.belief.draw(knowledge, key)
        place = self.belief.follow(knowledge, memory.place, rho)
        policy = self.use.adopt(self.shown(memory), rho, t, split(key, _ADOPT))
        clock = self.schedule.drawn(memory.clock)
        return Sample(knowledge, place, clock, policy, None if memory.rho is None else rho)

    def act(self, memory: Sample, t: Index, key: Key) -> tuple[Sample, Index]:
        return memory, self.use.action(self.shown(memory), t, key)

    def observe(self, memory: Sample, t: Index, action: Index, percept: Percept) -> Sample:
        place, evidence = self.belief.track(memory.place, t, action, percept)
        knowledge = self.belief.learn(memory.knowledge, evidence)
        clock = self.schedule.tick(memory.clock, action, percept)
        return memory.replace(knowledge=knowledge, place=place, clock=clock)

    def place_in(self, memory: Sample) -> tuple[Place, Clock]:
        return memory.place, memory.clock if self.schedule.follows_place else None

    def with_place(self, memory: Sample, place: tuple[Place, Clock]) -> Sample:
        clock = place[1] if self.schedule.follows_place else memory.clock
        return memory.replace(place=place[0], clock=clock)

    # The rest tells metrics and the engine what the parts can do.

    def checked(self, problem: Problem) -> Self:
        use = self.use.checked(problem, self.belief)
        return self if use is self.use else self.replace(use=use)

    def shown(self, memory: Sample) -> Sample:
        return memory.replace(belief=self.belief)

    def log_posterior(self, memory: Sample) -> Float[Array, " M"] | None:
        posterior = (memory if memory.belief else self.shown(memory)).posterior
        return posterior.log_weights if isinstance(posterior, Posterior) else None

    def drawn(self, memory: Sample) -> Index | None:
        return self.use.member(memory.policy)

    def action_law(self, memory: Sample, t: Index, drew: Flag) -> Float[Array, " A"] | None:
        known = offers(self, "action_law") and offers(self.use, "law")
        return self.use.law(memory, t, drew) if known else None

    def arm_estimates(self, memory: Sample, t: Index, key: Key) -> Float[Array, " A"] | None:
        return (memory.belief or self.belief).arm_estimates(memory.knowledge, memory.place, key)

    def rebranch(self, memory: Sample, t: Index, key: Key) -> Sample:
        if offers(self, "rebranch") and self.forgets_draws and not self.belief.has_private_draws:
            return memory
        return super().rebranch(memory, t, key)

    def for_branching(self) -> Actor:
        as_written = offers(self, "for_branching") and offers(self.use, "for_branching")
        return self.use.for_branching(self) if as_written else self

    @property
    def forgets_draws(self) -> bool:
        """Whether no draw outlasts its step."""
        return self.schedule.no_draw_outlives_a_step and offers(
            self.schedule, "no_draw_outlives_a_step"
        )

    @property
    def _acts_by_policy(self) -> bool:
        return self.use.acts_by_policy and offers(self.use, "acts_by_policy")

    def specialised(self, conditions: Conditions) -> Self:
        belief = self.belief
        use = self.use
        if offers(use, "specialised"):
            # A clock is told each action, so it too can tell identical ones apart.
            in_full = conditions.metrics_need_full_state or self.schedule.has_clock
            use = use.specialised(conditions._replace(metrics_need_full_state=in_full))
        if offers(belief, "specialised") and self._acts_by_policy:
            belief = belief.specialised(self, conditions)
        may_be_read = conditions.metrics_need_full_state or not is_built_in(self)
        return self.replace(belief=belief, use=use, keeps_draw=may_be_read)

    def pace(self) -> Pace:
        pace = self.belief.pace()
        return pace._replace(
            lengths=self.schedule.lengths if offers(self.schedule, "epoch_end") else None,
            mean_epoch=self.schedule.mean_epoch,
            in_lockstep=True,
            step_cost=max(pace.step_cost, self.use.step_cost),
        )

    def epoch_end(self, t: Index) -> Index:
        return self.schedule.epoch_end(t)

    def counting(self) -> Counting | None:
        absorbs = self.belief.pace().absorbs and offers(self.belief, "absorb")
        keeps_to_a_table = self._acts_by_policy and not self.schedule.has_clock
        return _ByCounts(self) if absorbs and keeps_to_a_table else None

    def pausing(self) -> Pausing | None:
        return _BeliefPauses(self.belief) if self.belief.pace().period else None


class _ByCounts(Counting):
    """Asks `act` for the action in every state, and has the belief `absorb` the steps' counts."""

    sampler: Sampler

    def action_in(self, memory: Sample, state: Index, t: Index, key: Key) -> Index:
        return self.sampler.act(memory.replace(place=state), t, key)[1]

    def choices_in(self, memory: Sample, state: Index, t: Index) -> Bool[Array, " A"] | None:
        return self.sampler.use.choices(self.sampler.shown(memory.replace(place=state)), t)

    def policy_holds(self, t: Index) -> Index | None:
        use = self.sampler.use
        return use.holds(t) if offers(use, "holds") else None

    def absorb(self, memory: Sample, counts: Int[Array, "S A B"], state: Index, t: Index) -> Sample:
        knowledge = self.sampler.belief.absorb(memory.knowledge, counts)
        return memory.replace(knowledge=knowledge, place=state)


class _BeliefPauses(Pausing):
    belief: "Belief"

    def next_pause(self, t: Index) -> Index:
        return self.belief.next_pause(t)

    def catch_up(self, memory: Sample, wanted: Flag) -> Sample:
        wanted &= self.belief.is_behind(memory.knowledge)
        knowledge = only_if(wanted, type(self.belief).catch_up, self.belief, memory.knowledge)
        return memory.replace(knowledge=knowledge)


class Evidence(NamedTuple):
    """What one step teaches, unless a belief's `track` gives something else."""

    t: Index
    place: Place  # before the action
    action: Index
    percept: Percept


class Belief(Record, ABC):
    """What an agent knows, and how it draws. A subclass needs `start`, `learn` and `draw`.

    Its *knowledge* is what it has learnt, such as counts. Its *place* is where the run is, such as
    an MDP's state. They are kept apart so that learning can come late, or for many steps at once. A
    draw is called ρ.
    """

    @abstractmethod
    def start(self, key: Key) -> Knowledge:
        """The knowledge before any evidence: the prior."""

    def locate(self, percept: Percept) -> Place:
        """The place before the first step."""
        return percept.state

    def track(self, place: Place, t: Index, action: Index, percept: Percept) -> tuple[Place, Any]:
        """The place after step `t`, and that step's evidence."""
        return self.locate(percept), Evidence(t, place, action, percept)

    @abstractmethod
    def learn(self, knowledge: Knowledge, evidence: Any) -> Knowledge:
        """The knowledge after one step.

        Unless `track` is overridden, `evidence` has the step `t`, the `place` before it, the
        `action` and the `percept`.
        """

    def before_draw(self, knowledge: Knowledge, key: Key) -> Knowledge:
        """Costly work that can wait until just before a draw."""
        return knowledge

    @abstractmethod
    def draw(self, knowledge: Knowledge, key: Key) -> Draw:
        """A draw ρ from the posterior. For `BestArm` it is a mean for each arm."""

    # How uses and metrics read it.

    def arm_means(self, rho: Draw, place: Place, t: Index) -> Draw:
        """Each arm's mean under ρ, up to a constant. By default ρ is the array of those means."""
        return rho

    def arm_estimates(self, knowledge: Knowledge, place: Place, key: Key) -> Array | None:
        """For the recommended arm: its `mean_rewards`, if it has that method."""
        mean_rewards = getattr(self, "mean_rewards", None)
        return mean_rewards and mean_rewards(self.before_draw(knowledge, key), place)

    def drawn_mdp(self, rho: Draw) -> Any:
        """The MDP that `Replan` plans in for the draw ρ. By default that is ρ itself."""
        return rho

    def filter(self, place: Place) -> Any:
        """The `filter` to give to a `Plan` when the run is at `place`."""
        return place

    def posterior(self, knowledge: Knowledge, place: Place) -> Any:
        """What metrics get as `memory.posterior`."""
        return knowledge.replace(filter=place) if isinstance(knowledge, Posterior) else knowledge

    def blank_draw(self) -> Draw:
        """Zeros in the shape of ρ, if metrics should get it as `memory.rho`."""
        return None

    @property
    def has_private_draws(self) -> bool:
        """Whether the knowledge may depend on random numbers as well as on the history."""
        return True

    # For speed alone: see `Actor`, `Counting` and `Pausing`, whose methods they serve.

    def pace(self) -> Pace:
        """The shortcuts that it supports. With `absorbs`, its place must be an MDP's state."""
        return Pace()

    def specialised(self, sampler: Sampler, conditions: Conditions) -> "Belief":
        return self

    def absorb(self, knowledge: Knowledge, counts: Int[Array, "S A B"]) -> Knowledge:
        raise NotImplementedError

    def weight_sums(self, knowledge: Knowledge, member: Index) -> tuple[WeightSums, Real] | None:
        """Those of its posterior, and `member`'s log-weight, if it can store no weight for them."""
        return None

    def follow(self, knowledge: Knowledge, place: Place, rho: Draw) -> Place:
        """The place after a draw, for a belief that tracks only the drawn member's."""
        return place

    def next_pause(self, t: Index) -> Index:
        return t + self.pace().period - (t - 1) % self.pace().period

    def is_behind(self, knowledge: Knowledge) -> Flag:
        return True

    def catch_up(self, knowledge: Knowledge) -> Knowledge:
        return knowledge


class OverMembers(Belief):
    """A posterior over a finite class, however it is kept. ρ is a member's index."""

    has_private_draws = False

    def blank_draw(self) -> Index:
        return jnp.int32(0)


class Schedule(Record, ABC):
    """When a sampler draws. A subclass needs `due`, which must hold at step 1."""

    # Whether its clock only follows where the run is. Under late feedback any other ticks late.
    follows_place: ClassVar[bool] = False

    def start(self, percept: Percept) -> Clock:
        """The clock before the first step."""
        return None

    @abstractmethod
    def due(self, clock: Clock, t: Index) -> Flag:
        """Whether to draw before step `t`."""

    def drawn(self, clock: Clock) -> Clock:
        """The clock after a draw."""
        return clock

    def tick(self, clock: Clock, action: Index, percept: Percept) -> Clock:
        """The clock after a step."""
        return clock

    # For speed alone: see `Pace`.

    @property
    def has_clock(self) -> bool:
        return type(self).tick is not Schedule.tick

    @property
    def no_draw_outlives_a_step(self) -> bool:
        """Whether no draw outlasts its step."""
        return False

    @property
    def lengths(self) -> tuple[int, ...] | None:
        return None

    @property
    def mean_epoch(self) -> float:
        return math.inf

    def epoch_end(self, t: Index) -> Index:
        raise NotImplementedError


class Use(Record, ABC):
    """What a sampler does with a draw. Its methods get the sampler's memory as metrics do."""

    def start(self) -> Policy:
        """Any policy of the right shape, by default one integer. The first draw replaces it."""
        return jnp.int32(0)

    def adopt(self, memory: Sample, rho: Draw, t: Index, key: Key) -> Policy:
        """The policy for ρ, which was drawn before step `t`. By default it is ρ itself."""
        return rho

    @abstractmethod
    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        """The action of `memory.policy` at step `t`."""

    def checked(self, problem: Problem, belief: Belief) -> Self:
        """Itself, made ready to check the draws of a user's `belief`. It may refuse that."""
        return self

    def member(self, policy: Policy) -> Index | None:
        """The member whose policy it is, if any."""
        return None

    # For traces, measures and speed: see `Actor` and `Counting`, whose methods they serve.

    def law(self, memory: Sample, t: Index, drew: Flag) -> Float[Array, " A"] | None:
        return None

    @property
    def acts_by_policy(self) -> bool:
        """Whether it never reads the knowledge, which may then be kept in another form, or lag."""
        return False

    @property
    def reads_one_filter(self) -> bool:
        """Whether it needs to know where ρ is, and no other member."""
        return False

    @property
    def step_cost(self) -> int:
        return 1

    def choices(self, memory: Sample, t: Index) -> Bool[Array, " A"] | None:
        return None

    def holds(self, t: Index) -> Index | None:
        return None

    def specialised(self, conditions: Conditions) -> "Use":
        return self

    def for_branching(self, sampler: Sampler) -> Actor:
        return sampler

"""A member of a class as a Gymnasium environment, and the exact regret of an agent in it.

Importing this registers `gril_jax/Member-v0`.
"""

import warnings
from dataclasses import replace
from typing import Any, SupportsFloat

import jax
import numpy as np
import xarray as xr
from jaxtyping import Int
from numpy.typing import ArrayLike, NDArray

from gril_jax._base import _checks
from gril_jax._base._arrays import Array, Index, pick
from gril_jax._base._errors import InputError, needs_extra, shown
from gril_jax._base._settings import own_settings
from gril_jax._compiling._jit import jit, timed
from gril_jax._engine._choice import Work
from gril_jax._engine._driver import Engine
from gril_jax._fast._random import Key, Purpose, key_for
from gril_jax._results._dataset import Shard
from gril_jax._study import _experiment
from gril_jax._study._execute import prepare, result_in
from gril_jax._study._experiment import Experiment, checked_checkpoints
from gril_jax._study._sink import Sink
from gril_jax.agents import Actor, Agent, Problem, Random
from gril_jax.envs import EnvironmentClass, Form, Percept
from gril_jax.envs._forms._pomdp_forms import Pomdps
from gril_jax.envs._forms._tabular import Mdps

with needs_extra("gymnasium", "gril_jax.gym"):
    import gymnasium

__all__ = ["MemberEnv", "RecordRegret"]

gymnasium.register("gril_jax/Member-v0", entry_point="gril_jax.gym:MemberEnv")


class _Actions(gymnasium.spaces.Discrete):
    """By default `sample` keeps to the actions that exist in the present state."""

    existing: NDArray[np.int8] | None = None
    untaken: np.int64 | None = None  # the latest sample, until a step is taken

    def sample(self, mask: Any = None, probability: Any = None) -> np.int64:
        mask = self.existing if mask is None and probability is None else mask
        self.untaken = super().sample(mask, probability)
        return self.untaken


class MemberEnv(gymnasium.Env[Any, Any]):
    """One Gymnasium episode is one run, which is truncated after `steps`.

    `reset(seed=s)` starts run 0 of `simulate(seed=s)`, with its truth and its noise, and each later
    `reset()` starts the next run.

    On MDPs the observation is the state in which the next action is taken; `info["arrived"]` is the
    state that the step led to, which differs where the class starts a new episode. On machines it
    is the percept, and on POMDPs the observation, and `reset` gives one more value, for "nothing
    yet". A reward that the class hides is given as 0. Where the class has `allowed`,
    `info["action_mask"]` marks the actions that exist, `action_space.sample()` keeps to them, and
    any other is an error. But one that was sampled before `reset`, as by Gymnasium's `check_env`,
    terminates the run without a step, and sets `info["forbidden"]`.

    Args:
        environments: a class from `gril_jax.envs`.
        truth: a member's index or name, or "prior" to draw one for each run.
        steps: the length of a run.
    """

    def __init__(
        self, environments: EnvironmentClass, *, truth: int | str = "prior", steps: float = 1000
    ) -> None:
        self._experiment = Experiment.of(environments, Random(), steps=steps, truth=truth)
        if self._experiment.truth == "each":
            raise InputError('truth is "each"; an environment takes one member, or "prior"')
        form = self._experiment.environments.form
        signals = form.signals if isinstance(form, Pomdps) else form.outcomes
        self._no_percept = None if isinstance(form, Mdps) else signals
        self.observation_space = gymnasium.spaces.Discrete(
            form.states if self._no_percept is None else signals + 1
        )
        self.action_space = self._space = _Actions(form.actions)
        self._allowed = form.allowed if isinstance(form, Mdps) else None
        self._reset, self._step = _reset.for_study(form), _step.for_study(form)
        self._seed: int | None = None
        self._run = 0
        self._form: Form | None = None
        self._actions: list[int] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self._run += 1
        if seed is not None or self._seed is None:
            chosen = self.np_random.integers(2**63) if seed is None else seed
            self._seed, self._run = _checks.integer("seed", chosen, 0, 2**63 - 1), 0
        seeded = replace(self._experiment, seed=self._seed)
        environments = seeded.environments
        streams, members = _experiment.assign(seeded, [self._run])
        self._stream, self._member, self._actions = streams[0, 0], members[0, 0], []
        with own_settings():
            if (made := environments.for_runs(streams[0])) is not environments or not self._form:
                self._form = jax.device_put(made.form)
            self._world, percept = self._reset(self._form, self._stream, self._member)
        return int(percept.state) if self._no_percept is None else self._no_percept, self._mask()

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        t = len(self._actions) + 1
        if self._form is None or t > self._experiment.steps:
            raise gymnasium.error.ResetNeeded(
                "call reset before the first step, and after the last"
            )
        if not self.action_space.contains(action):
            raise InputError(f"action is {shown(action)}; it must be in {self.action_space}")
        if not self.action_masks()[action]:
            if t == 1 and action == self._space.untaken:  # sampled for the last run's last state
                self._form = None
                return int(self._world), 0.0, True, False, {"forbidden": True} | self._mask()
            raise InputError(f"action {action} is not allowed in state {int(self._world)}")
        self._actions.append(int(action))
        self._space.untaken = None
        with own_settings():
            given = (self._stream, self._member, self._world, np.int32(t), np.int32(action))
            self._world, percept = self._step(self._form, *given)
        seen, reward = int(percept.observation), float(np.nan_to_num(float(percept.reward)))
        over = t == self._experiment.steps
        if self._no_percept is None:
            return int(percept.state), reward, False, over, {"arrived": seen} | self._mask()
        return seen, reward, False, over, {}

    def action_masks(self) -> NDArray[np.bool_]:
        """Which actions exist now."""
        if self._allowed is None:
            return np.ones(self._experiment.environments.model.actions, bool)
        return np.array(self._allowed[int(self._world)])

    def _mask(self) -> dict[str, Any]:
        """Tell the action space what exists now, and give that as `info` has it."""
        if self._allowed is None:
            return {}
        self._space.existing = self.action_masks().astype(np.int8)
        return {"action_mask": self._space.existing.copy()}


@jit
def _reset(form: Form, stream: Array, member: Index) -> Any:
    return form.reset(member, key_for(stream, Purpose.ENVIRONMENT, 0))


@jit
def _step(form: Form, stream: Array, member: Index, world: Any, t: Index, action: Index) -> Any:
    return form.step(member, world, t, action, key_for(stream, Purpose.ENVIRONMENT, t))


class RecordRegret(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps the finished runs of a `MemberEnv`, which may lie under other wrappers."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        if not isinstance(env.unwrapped, MemberEnv):
            raise InputError("RecordRegret needs the exact optimum, so it wraps only a MemberEnv")
        self._inner = env.unwrapped
        self._runs: list[tuple[Any, ...]] = []
        self._unfinished, self._open = 0, False

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        inner, result = self._inner, super().step(action)
        self._unfinished += "forbidden" in result[4]
        if self._open and len(inner._actions) == inner._experiment.steps:
            self._runs.append((inner._stream, inner._member, np.array(inner._actions, np.int32)))
            self._open = False
        return result

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        self._unfinished += self._open and bool(self._inner._actions)
        self._open = True
        return super().reset(**arguments)

    def result(self, label: str = "agent", *, checkpoints: ArrayLike | None = None) -> xr.Dataset:
        """The finished runs as `simulate` returns them, for `summarise`, `plot` and `save`.

        The intervals take the runs as independent, so each needs an agent that starts afresh.
        """
        if not self._runs:
            raise InputError(f"no run has reached its {self._inner._experiment.steps:,} steps yet")
        if self._unfinished:
            warnings.warn(f"{self._unfinished:,} runs ended early, and are left out", stacklevel=2)
        streams, members, actions = map(np.array, zip(*self._runs, strict=True))
        if len(set(streams)) < len(streams):
            warnings.warn("runs share a seed, so the intervals are too narrow", stacklevel=2)
        experiment = replace(
            self._inner._experiment,
            agents={_checks.label("label", label): Outside(actions)},
            runs=len(streams),
            seed=self._inner._seed or 0,
            checkpoints=checked_checkpoints(checkpoints, actions.shape[1]),
        )
        study = prepare(experiment)
        study.problem.truths = np.unique(members)
        with own_settings(), timed() as seconds:
            setups, truths = study.setups_for(streams, members)
            engine = Engine.of(setups[label], label, Work(len(streams)))
            runs = engine.fetch(engine.start(streams, truths))
            state = engine.resume(runs._replace(memory=np.arange(len(streams), dtype=np.int32)), 1)
            columns = list(engine.readings(state, experiment.checkpoints))
        metrics = {
            name: np.stack([x[name] for x in columns], -1)[None, None] for name in columns[0]
        }
        drawn = experiment.environments.recorded(members[None])
        cost, ran_on = (seconds.compiling, seconds.running), ((label, engine.name, engine.device),)
        shard = Shard(range(len(streams)), drawn, metrics, cost, ran_on=ran_on)
        sink = Sink(study)
        sink.put(shard)
        return result_in(sink, shard.runs)


class Outside(Agent):
    def __init__(self, actions: Int[Array, "N T"]) -> None:
        self.actions = actions

    def prepare(self, problem: Problem) -> Actor:
        return _Replay(self.actions)


class _Replay(Actor):
    """Takes the recorded actions. A run's memory is the index of its row in `actions`."""

    actions: Int[Array, "N T"]

    def start(self, percept: Percept, key: Key) -> Index:
        return np.int32(0)

    def act(self, memory: Index, t: Index, key: Key) -> tuple[Index, Index]:
        return memory, pick(self.actions, memory, t - 1)

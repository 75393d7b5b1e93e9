"""An outside agent's regret. Its actions are replayed in the engine, which meets the same noise."""

import dataclasses
import warnings
from typing import Any, SupportsFloat

import gymnasium
import jax
import numpy as np
import xarray as xr
from jaxtyping import Int
from numpy.typing import ArrayLike

from gril_jax._engine._driver import Engine, fetch
from gril_jax._numerics._records import Array, Index, pick
from gril_jax._numerics._streams import Key
from gril_jax._results._dataset import Shard
from gril_jax._study._execute import prepare, result_of
from gril_jax._study._experiment import checked_checkpoints
from gril_jax._study._pool import Pool
from gril_jax._support import _checks
from gril_jax._support._errors import InputError
from gril_jax._support._timing import timed
from gril_jax.agents import Actor, Agent, Problem
from gril_jax.envs import Percept
from gril_jax.gym._member import MemberEnv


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
        experiment = dataclasses.replace(
            self._inner._experiment,
            agents={_checks.label("label", label): Outside(actions)},
            runs=len(streams),
            seed=self._inner._seed or 0,
            checkpoints=checked_checkpoints(checkpoints, actions.shape[1]),
        )
        study = prepare(experiment)
        study.problem.truths = np.unique(members)
        with jax.enable_x64(True), timed() as seconds:
            setups, truths = study.setups_for(streams, members)
            engine, columns = Engine(setups[label], label, len(streams)), []
            runs = fetch(engine.start(streams, truths).blocks, len(streams))
            state = engine.resume(runs._replace(memory=np.arange(len(streams), dtype=np.int32)), 1)
            for t in experiment.checkpoints.tolist():
                state = engine.advance(state, t + 1)
                columns.append(fetch(engine.read(state), state.runs))
        metrics = {
            name: np.stack([x[name] for x in columns], -1)[None, None] for name in columns[0]
        }
        drawn = members[None] - experiment.environments.is_random  # −1 for a random family
        cost, kernels = (seconds.compiling, seconds.running), ((label, engine.name),)
        shard = Shard(range(len(streams)), drawn, metrics, cost, kernels=kernels)
        return result_of(study, [shard], Pool().device)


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

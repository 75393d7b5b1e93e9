"""D_m, the total variation distance between two laws of a history's future."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import softmax

from gril_jax._numerics._records import Array
from gril_jax._support import _checks, _limits
from gril_jax._support._errors import InputError, inside, shown
from gril_jax.agents import Agent, Problem
from gril_jax.discounts import Discount
from gril_jax.envs import EnvironmentClass
from gril_jax.measures._futures import Nodes, Policy, Tree
from gril_jax.measures._histories import Histories, Snapshot

Choice: TypeAlias = int | str | Sequence[float]


def distances(
    environments: EnvironmentClass,
    agent: Agent,
    *,
    at: ArrayLike,
    lookahead: int,
    between: tuple[int | str, int | str] = ("truth", "mixture"),
    policies: tuple[Choice, Choice] = ("random", "random"),
    discount: Discount | None = None,
    runs: int | Sequence[int] = 256,
    branches: int = 1024,
    seed: int = 0,
    truth: int | str = "prior",
) -> xr.Dataset:
    """D_m(ν^π, ρ^π' | h) over the next `lookahead` steps, at each history h of the agent's runs.

    It is exact while a history has at most `branches` possible futures. Beyond that it is sampled
    from as many. The other arguments are as in `value_gaps`.

    Args:
        between: ν and ρ, each a member's index, "truth" or "mixture".
        policies: π and π'. Each is a member's index or "truth", for that member's optimal policy;
            the probabilities of the actions; or "random".

    Returns:
        By (truth, run, t): `distance`, and `noise`, its standard error; `exact`; and with a
        discount `value_difference`, the first value less the second with both cut off after the
        lookahead, and its `value_noise`.
    """
    lookahead = _checks.integer("lookahead", lookahead, 1, 10**5)
    branches = _checks.integer("branches", branches, 2, 2**20)
    last = _checks.integers("at", at, "C", "", low=1, high=_limits.STEPS - lookahead + 1).max()
    settings = {"steps": last + lookahead - 1, "discount": discount, "seed": seed, "truth": truth}
    with jax.enable_x64(True):
        histories = Histories(environments, agent, at=at, runs=runs, **settings)
        problem = histories.problem
        laws = [_law(problem, given) for given in _pair("between", between)]
        with inside("policies"):
            chosen = [_policy(problem, given) for given in _pair("policies", policies)]
        tree = Tree(problem, discount, (chosen[0], chosen[1]), lookahead, branches)

        def measure(now: Snapshot) -> dict[str, Array]:
            (posterior,), truths = now.runs.counts, now.runs.truth
            weights = np.stack([_weights(law, truths, posterior.log_weights) for law in laws], 1)
            roots = Nodes(np.arange(len(weights)), truths, weights, posterior.filter)
            return tree.compare(roots, now.t, now.runs.stream)

        form = problem.form
        return histories.measure(measure, branches * form.actions * form.outcomes)


def _pair(name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(f"{name} is {shown(value)}; it must be a pair")
    return value


def _law(problem: Problem, given: Any) -> int | str:
    if isinstance(given, str):
        return _checks.choice("name in between", given, ("truth", "mixture"))
    return _checks.integer("a member in between", given, 0, problem.form.members - 1)


def _weights(law: int | str, truths: Array, log_weights: Array) -> Array:
    if law == "mixture":
        return softmax(log_weights, axis=-1)
    members = truths if law == "truth" else np.full_like(truths, law)
    return (np.arange(log_weights.shape[-1]) == members[:, None]).astype(np.float64)


def _policy(problem: Problem, given: Any) -> Policy:
    actions = problem.form.actions
    if isinstance(given, str):
        if _checks.choice("policy", given, ("truth", "random")) == "random":
            return Policy(None, None, np.full(actions, 1 / actions))
        return Policy(problem.plan, None, None)
    if not isinstance(given, list | tuple | np.ndarray):
        member = _checks.integer("a member", given, 0, problem.form.members - 1)
        return Policy(problem.plan, np.int32(member), None)
    probs = _checks.distributions("a policy", given, "A")
    if len(probs) != actions:
        raise _checks.wrong_shape("a policy", probs, "A", (actions,))
    return Policy(None, None, probs)

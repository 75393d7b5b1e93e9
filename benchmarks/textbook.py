"""Baselines as a JAX user would first write them: `vmap` of `scan`, with `jax.random`.

They run on JAX's default device, and keep only the total reward. Run this file to time them beside
gril_jax.
"""

import argparse
import time
import warnings
from collections.abc import Callable

import common
import jax
import jax.numpy as jnp
import numpy as np
from workloads import Job, workloads

from gril_jax.agents import Problem

STEPS = {"mdps": 1000, "every_step": 1000, "beta_thompson": 100}  # of each workload that it has


def mdps(job: Job) -> Callable[[jax.Array], jax.Array]:
    """Algorithm 1, with Bayes' rule at each step. It is given the plan and the epochs."""
    form, problem = job.environments.form, Problem(job.environments, job.discount, job.steps)
    with jax.enable_x64(True):
        policies = jnp.asarray(problem.plan.window(1)[0].policy[0], jnp.int32)
    epochs = problem.epochs(length=job.agent.epoch_length)
    draws = np.isin(1 + np.arange(job.steps), epochs.starts(epochs.count(job.steps)))
    log_probs = jnp.log(jnp.float32(form.probs[:, 0]))
    next_state, reward = jnp.int32(form.next_state[0, 0]), jnp.float32(form.reward[0, 0])

    def step(run, is_due):
        key, state, member, log_weights, total = run
        key, for_draw, for_truth = jax.random.split(key, 3)
        member = jax.lax.cond(
            is_due, lambda: jax.random.categorical(for_draw, log_weights), lambda: member
        )
        action = policies[member, state]
        move = state, action, jax.random.categorical(for_truth, log_probs[job.truth, state, action])
        log_weights += log_probs[:, *move]
        return (key, next_state[move], member, log_weights, total + reward[move]), None

    def total(key):
        return jax.lax.scan(step, (key, 0, 0, jnp.zeros(form.members), 0.0), draws)[0][-1]

    return total


def beta_thompson(job: Job) -> Callable[[jax.Array], jax.Array]:
    means = jnp.float32(job.environments.form.probs[0, 0, 0, :, 1])

    def step(counts, key):
        wins, losses = counts
        for_draw, for_truth = jax.random.split(key)
        arm = jnp.argmax(jax.random.beta(for_draw, 1 + wins, 1 + losses))
        won = jax.random.bernoulli(for_truth, means[arm])
        return (wins.at[arm].add(won), losses.at[arm].add(~won)), None

    def total(key):
        none = jnp.zeros(len(means))
        return jax.lax.scan(step, (none, none), jax.random.split(key, job.steps))[0][0].sum()

    return total


def measured(name: str, runs: int) -> dict:
    """The rate once compiled, and the mean total reward with its standard error."""
    job = workloads()[name]._replace(steps=STEPS[name])
    keys = jax.random.split(jax.random.key(0), runs)
    program = jax.jit(jax.vmap(globals()[job.baseline](job))).lower(keys).compile()
    began = time.perf_counter()
    totals = np.asarray(program(keys))
    return _row(name, "textbook", runs * job.steps / (time.perf_counter() - began), totals)


def _row(name: str, by: str, rate: float, totals: np.ndarray) -> dict:
    found = {"total": float(totals.mean()), "stderr": float(totals.std() / np.sqrt(totals.size))}
    return {"workload": name, "by": by, "M_steps_per_s": round(rate / 1e6, 2)} | found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=4096)
    runs = parser.parse_args().runs
    warnings.simplefilter("ignore")  # notices are for those who want the regret
    print(common.machine())
    for name, steps in STEPS.items():
        job = workloads()[name]._replace(steps=steps, runs=runs)
        job.simulate()  # which compiles
        result = job.simulate()
        ours = _row(name, "gril_jax", common.rate(result), result["total_reward"].to_numpy())
        theirs = measured(name, runs)
        print(ours, theirs, sep="\n", flush=True)
        if abs(ours["total"] - theirs["total"]) > 4 * np.hypot(ours["stderr"], theirs["stderr"]):
            raise SystemExit(f"the totals of {name} differ by over 4 standard errors")


if __name__ == "__main__":
    main()

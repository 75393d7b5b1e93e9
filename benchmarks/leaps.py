"""What drawing several steps at once would gain, tried in place of the engine's own walk.

On an MDP one alias look-up draws a word of steps, and on a bandit one binomial draws an epoch.
Both keep the law of a run, and give up its pairing with other agents' runs.
"""

import itertools
from unittest import mock

import common
import jax
import jax.numpy as jnp
import loops
import numpy as np
from workloads import Job, workloads

import gril_jax as gril
from gril_jax._kernels import _choice
from gril_jax._kernels._cpu import CpuPacked
from gril_jax._kernels._reference import Kernel
from gril_jax._numerics._records import count, pick
from gril_jax._numerics._streams import Purpose, halves, key_for, noise_for


def alias_table(probs):
    """Walker's: cell i gives i with chance `keep[i]`, and else `other[i]`."""
    keep, other = probs * len(probs), np.arange(len(probs))
    poor, rich = list(np.flatnonzero(keep < 1)), list(np.flatnonzero(keep >= 1))
    while poor and rich:
        i = poor.pop()
        other[i] = rich[-1]
        keep[rich[-1]] -= 1 - keep[i]
        if keep[rich[-1]] < 1:
            poor.append(rich.pop())
    law = keep + np.bincount(other, 1 - keep, len(probs))
    np.testing.assert_allclose(law / len(probs), probs, atol=1e-12)
    return keep, other


def words(job: Job, policy, start: int, length: int):
    """For each word of branches from `start`: its alias cell, its last state, and its counts."""
    form = job.environments.form
    probs, arrival = form.probs[job.truth, 0], form.next_state[0, 0]
    branches = np.array(list(itertools.product(range(probs.shape[-1]), repeat=length)))
    word, chance, state = np.arange(len(branches)), 1.0, np.full(len(branches), start)
    counts = np.zeros((len(branches), *probs.shape), np.uint8)
    for branch in branches.T:
        outcome = state, policy[state], branch
        counts[word, *outcome] += 1
        chance, state = chance * probs[outcome], arrival[outcome]
    return *alias_table(chance), state, counts.reshape(len(word), -1)


def by_words(job: Job, length: int) -> Kernel:
    policies, policy_of = np.unique(loops.policies(job)[:, 0], axis=0, return_inverse=True)
    states = range(policies.shape[1])
    rows = [[words(job, policy, s, length) for s in states] for policy in policies]
    keep, other, after, counts = (np.array([[x[i] for x in row] for row in rows]) for i in range(4))
    cuts = np.minimum(keep * 2.0**32, 2**32 - 1).astype(np.uint32)

    class Leaping(CpuPacked):
        def under_one_policy(self, walk, state, first, end):
            policy = pick(policy_of.astype(np.int32), walk.member)
            leaps = (end - first - 1) // length  # the usual walk takes at least the last step

            def leap(i, carry):
                state, seen = carry
                high, low = halves(noise_for(walk.stream, first + i * length))
                cell = (high * jnp.uint64(cuts.shape[-1]) >> 32).astype(jnp.int32)
                place = policy, state, cell
                word = jnp.where(
                    low < pick(cuts, *place), cell, pick(other.astype(np.int32), *place)
                )
                place = jax.lax.optimization_barrier((policy, state, word))
                return pick(after.astype(np.int32), *place), seen + pick(counts, *place)

            state, seen = jax.lax.fori_loop(0, leaps, leap, (state, counts[0, 0, 0] * 0))
            last, rest = super().under_one_policy(walk, state, first + leaps * length, end)
            return last, seen + rest

    return Leaping()


class Binomial(CpuPacked):
    def count(self, walk, state, first, end):
        arm, steps = walk.plan.action(walk.member, state, first), end - first
        chance = pick(walk.form.probs, walk.truth, 0, 0, arm, 1)
        key = key_for(walk.stream, Purpose.ENVIRONMENT, first)
        wins = jax.random.binomial(key, steps, chance).astype(jnp.int32)
        seen = jnp.zeros(walk.form.evidence.size, jnp.int32)
        return 2 * arm, count(count(seen, 2 * arm, steps - wins), 2 * arm + 1, wins)


def measure(job: Job, kernel: Kernel) -> tuple[float, str]:
    with mock.patch.object(_choice, "KERNELS", [kernel]):
        result = job.simulate(checkpoints=None)
    regret = result["regret"].isel(t=-1)
    return common.rate(result), f"{regret.mean():.2f} ± {regret.std() / job.runs**0.5:.2f}"


if __name__ == "__main__":
    print(common.machine())
    main, patient = workloads()["mdps"]._replace(runs=8192), gril.discounts.Geometric(0.99)
    few = main._replace(environments=gril.envs.river_swim(members=16), discount=patient, truth=8)
    means = np.random.default_rng(0).uniform(0.2, 0.8, (256, 10))
    arms = main._replace(environments=gril.envs.bandits(means))
    trials = {
        "256 rivers, γ = 0.95": (main, [by_words(main, 4), by_words(main, 6)]),
        "16 rivers, γ = 0.99": (few, [by_words(few, 4), by_words(few, 6)]),
        "256 bandits, γ = 0.95": (arms, [Binomial()]),
        "16 bandits, γ = 0.99": (
            few._replace(environments=gril.envs.bandits(means[:16])),
            [Binomial()],
        ),
    }
    for name, (job, walks) in trials.items():
        usual, regret = measure(job, CpuPacked())
        print(f"{name}: {usual / 1e6:.0f} M steps/s, regret {regret}")
        for speed, regret in (measure(job, walk) for walk in walks):
            print(f"  leaping: {speed / usual:.2f} times as fast, regret {regret}", flush=True)

"""Algorithm 1 on small MDPs. The N runs are the last axis of every array.

Between two draws the agent keeps to one policy, so the truth is a Markov chain. The kernel walks
that chain and counts its steps, and then the agent and the metrics learn from the counts.
"""

from collections.abc import Iterable
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Shaped, UInt32

from gril_jax._base._arrays import Array, Index, pick
from gril_jax._engine._counting import ActionTable, Walked, absorb, same_policy_until
from gril_jax._engine._kernel import Kernel
from gril_jax._engine._reference import resample
from gril_jax._engine._run import Run, Setup
from gril_jax._engine._words import MOST_STEPS, count_edges
from gril_jax._fast._lanes import computed_once, move_axis, over_lanes
from gril_jax._fast._random import BareKey, Purpose, bits, outcome_number
from gril_jax._fast._vectors import select
from gril_jax.envs._forms._tabular import Mdps


class Packed(Kernel):
    """For a chain of up to 16 states and 128 edges, and epochs of over 4 steps on average.

    The standard metrics all work from counts. `river_swim` has 6 states, no ties, and 18 edges.
    """

    name = "packed"
    run_axis = -1
    steps_for_one = 16

    def advance(self, setup: Setup, block: Run, t: Index, stop: Index) -> Run:
        actor = setup.actor
        truths = cast(Mdps, setup.truths)

        def epoch(carry: tuple[Index, Run]) -> tuple[Index, Run]:
            """One epoch from step `t`, or the part of one that comes before `end`."""
            t, runs = carry
            # Sample ρ from the posterior, if an epoch starts here. It does in all runs or in none.
            due = jax.vmap(actor.due, (-1, None), None)(runs.memory, t)
            runs = lax.cond(due, over_lanes(partial(resample, setup, t=t)), lambda x: x, runs)
            # Follow ρ's optimal policy.
            policy = computed_once(over_lanes(partial(ActionTable.of, setup, t))(runs))
            end = same_policy_until(setup, t, stop, MOST_STEPS)
            walked = _follow(policy, truths, runs, t, end)
            # Update the posterior.
            return end, over_lanes(partial(absorb, setup, t, end, due))(runs, walked)

        start = t, move_axis(block, 0, -1)
        return move_axis(lax.while_loop(lambda carry: carry[0] < stop, epoch, start)[1], -1, 0)


def _follow(policy: ActionTable, truths: Mdps, runs: Run, first: Index, end: Index) -> Walked:
    """Steps `first` to `end` − 1, in which each run takes the actions of its `policy`.

    The chain keeps only those rows of the truth's tables: one for each state, or several where
    actions tie. An *edge* of the chain is a row and an outcome, as the number row × B + outcome.
    A river has A = 2 and B = 3. A swimmer in state 4 who takes action 1 and gets outcome 0 has
    taken the edge 4 × B + 0, and made the move (4 × A + 1) × B + 0. See also `RunInEpoch.move`.
    """
    shape = _, _, outcomes = truths.kinds.shape
    of_truth = move_axis(pick(truths.cuts[:, 0, ..., :-1], runs.truth), 0, -1)
    cuts = computed_once(policy.rows(of_truth))
    leads_to = policy.rows(truths.next_state[0, 0, ..., None]).reshape(-1, len(runs.truth))
    streams = computed_once(BareKey.of(runs.stream))

    def next_edge(state: UInt32[Array, " N"], t: Index) -> UInt32[Array, " N"]:
        row = _row_taken(policy, state, streams.at(Purpose.ACT, t))
        # The truth draws the outcome from the row's cumulative probabilities, as `Mdps.step` does.
        chance = outcome_number(streams.at(Purpose.ENVIRONMENT, t), cuts)
        return row * outcomes + _count(chance >= cut for cut in _at(cuts, row))

    return policy.walked(shape, *count_edges(next_edge, leads_to, runs.world, first, end))


def _row_taken(policy: ActionTable, state: Array, key: BareKey) -> Array:
    """The row of π(`state`): the state's own, unless the agent draws among actions that tie."""
    if policy.limits is None:
        return state
    choice = _count(bits(key) > limit for limit in _at(policy.limits, state))
    return state * policy.actions.shape[1] + choice


def _at(table: Shaped[Array, "R C N"], row: UInt32[Array, " N"]) -> Iterable[Array]:
    """The entries of each run's `table[row]`."""
    return (select(column, row) for column in jnp.unstack(table, axis=1))


def _count(flags: Iterable[Array]) -> Array:
    return sum(flags, jnp.uint32(0))

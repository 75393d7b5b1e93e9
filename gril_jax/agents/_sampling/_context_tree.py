"""Algorithm 1 on the countable class of context trees.

A *context* is the latest k symbols, the newest first: a percept, the action before it, and so on.
Each action has a tree of contexts, and each leaf a Dirichlet law on the next percept. Under the
prior a node splits with probability 1/2, unless it has the greatest depth.

Context tree weighting (Willems, Shtarkov and Tjalkens 1995) gives the posterior exactly. A node's
weight is W = P / 2 + Π W(children) / 2, where P is the marginal likelihood of its own counts. Each
node keeps the log of β = P / Π W(children), which is the posterior odds that it is a leaf.

Only contexts that have occurred are stored, numbered as they came. Node 0 is the empty one.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Bool, Float, Int, Integer

from gril_jax._base import _checks, _limits
from gril_jax._base._arrays import Array, Index, Real, pick
from gril_jax._base._checks import checked
from gril_jax._base._errors import InputError
from gril_jax._base._records import static
from gril_jax._fast._chunks import over_chunks, rows_of, whole_chunks, with_rows
from gril_jax._fast._elementary import log_of_costly
from gril_jax._fast._gamma import dirichlet
from gril_jax._fast._lanes import computed_once
from gril_jax._fast._random import Key, below, split, uniforms
from gril_jax.agents import needs as _needs
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Conditions, Pace
from gril_jax.agents._sampling._contexts import MOST_COUNTS, Alphabet
from gril_jax.agents._sampling._sampler import Belief, Sample, Sampler, Use
from gril_jax.agents._sampling._schedules import InEpochs
from gril_jax.agents._sampling._uses import Replan
from gril_jax.discounts._epochs import Tolerance, as_tolerance
from gril_jax.envs._forms._model import Percept
from gril_jax.planning._tabular._sampled import DrawnMdp

_DEEPEST = 32
_USUAL_ROOM = 4096
_PLAN_LOSS = 1e-3  # the most that a plan may lose in its draw, as a share of the rewards' range


@dataclass(frozen=True, kw_only=True)
class ContextTree(Agent):
    """Thompson sampling over all context trees. It is told neither the class nor the state.

    A tree chooses for each history how far back to look. Each epoch draws a tree for each action,
    then the leaves' probabilities, and follows their discounted optimal policy. It takes from the
    class only the actions, the percepts and their rewards.

    Args:
        depth: the most pairs of action and percept in a context.
        mass: the sum of the parameters of a leaf's Dirichlet prior.
        warm_up: for so many steps it acts at random, and learns.
        epsilon: ε_t, as for `Thompson`.
        contexts: the most that a run stores; by default up to 4,096. After that it goes on with
            those that it has, and the result says at how many steps it lacked one.
    """

    depth: int = checked(3, _checks.integer, 0, _DEEPEST)
    mass: float = checked(1.0, _checks.number, 1e-6, 1e9)
    warm_up: int = checked(0, _checks.integer, 0, _limits.STEPS)
    epsilon: Tolerance | Mapping[str, float] | None = checked(None, as_tolerance)
    contexts: int | None = checked(None, _checks.integer, 1, MOST_COUNTS)

    kind = "context_tree"
    needs = (_needs.outcomes, _needs.percepts_alone)

    def prepare(self, problem: Problem) -> Sampler:
        alphabet = Alphabet.of(problem)
        room = self._room(alphabet, problem.last)
        belief = ContextTrees(
            alphabet, np.float64(self.mass), np.int32(room), 2 * self.depth, whole_chunks(room)
        )
        schedule = InEpochs.of(problem, self.epsilon)
        plan = Replan.of(problem, schedule, None, states=belief.size, may_lose=_PLAN_LOSS)
        problem.note(percepts=alphabet.size, room_for_contexts=room)
        return Sampler(belief, schedule, PlanInTrees(plan, np.int32(self.warm_up)))

    def _room(self, alphabet: Alphabet, steps: int) -> int:
        actions = alphabet.actions
        percepts = alphabet.size
        lengths = range(2 * self.depth + 1)
        possible = sum(min(percepts ** (k - k // 2) * actions ** (k // 2), steps) for k in lengths)
        fitting = MOST_COUNTS // (actions * percepts)
        room = min(self.contexts or max(min(_USUAL_ROOM, fitting), 1), possible)
        if room > fitting:
            raise InputError(
                f"{room:,} contexts × {actions:,} actions × {percepts:,} percepts are too many "
                f"counts for one run, and the limit is {MOST_COUNTS:,}. "
                + (f"Use contexts = {fitting}" if fitting else "Use another agent")
            )
        return room


class Recent(NamedTuple):
    symbols: Int[Array, " D"]  # the longest context. Before step 1 they are 0
    state: Index  # of an MDP, only to tell which percept an outcome is


class Stored(NamedTuple):
    """The contexts that have occurred, in room for C. Tables are flat, so XLA copies none."""

    used: Index
    children: Int[jax.Array, " CB"]  # by node and next symbol; 0 if that has not occurred
    # A step adds consecutive nodes, and writes its symbols once, into the row of the first of them.
    symbols: Int[jax.Array, " CD"]
    origin: Int[jax.Array, " C"]  # that row × (D + 1) + the node's own length
    counts: Int[jax.Array, " CAE"]
    visits: Int[jax.Array, " CA"]
    log_odds: Float[jax.Array, " CA"]  # log β
    log_likelihood: Real  # of all percepts so far, given the actions
    lacking: Index  # the steps whose context did not fit


class ContextTrees(Belief):
    """The posterior over trees. ρ says, for each node and action, whether the tree stops there."""

    alphabet: Alphabet
    mass: Real
    room: Index  # the most contexts that it stores
    longest: int = static()  # D, the symbols of a context
    size: int = static()  # C

    has_private_draws = False

    @property
    def _branches(self) -> int:
        return max(self.alphabet.actions, self.alphabet.size)

    def start(self, key: Key) -> Stored:
        pairs = self.size * self.alphabet.actions
        sizes = self.size * self._branches, self.size * self.longest, self.size
        tables = (jnp.zeros(x, jnp.int32) for x in (*sizes, pairs * self.alphabet.size, pairs))
        return Stored._make([jnp.int32(1), *tables, jnp.zeros(pairs), jnp.zeros(()), jnp.int32(0)])

    def locate(self, percept: Percept) -> Recent:
        return Recent(jnp.zeros(self.longest, jnp.int32), self.alphabet.state(percept))

    def track(self, place: Recent, t: Index, action: Index, percept: Percept) -> tuple[Recent, Any]:
        """The evidence is the context, the action and the percept."""
        seen = self.alphabet.number(place.state, action, percept)
        symbols = jnp.concatenate([jnp.stack([seen, jnp.int32(action)]), place.symbols])
        after = Recent(symbols[: self.longest], self.alphabet.state(percept))
        return after, (place.symbols, action, seen)

    def path(self, stored: Stored, symbols: Any, before: Index) -> list[Array]:
        """The node of each length of a context, or 0 once that is not among those `before`."""
        nodes = [jnp.int32(0)]
        for length, symbol in enumerate(symbols):
            child = pick(stored.children, nodes[-1] * self._branches + symbol)
            nodes.append(jnp.where((child < before) & ((nodes[-1] > 0) | (length == 0)), child, 0))
        return nodes

    def learn(self, knowledge: Stored, evidence: tuple[Array, Index, Index]) -> Stored:
        """Count the percept along its context's path, and mix the predictions from the leaf up."""
        symbols, action, seen = evidence
        # No action is negative. This only makes XLA choose it first, and so not copy `children`.
        stored, path = self._with_context(knowledge, jnp.where(action < 0, 0, symbols))
        pairs = path * self.alphabet.actions + action
        percepts = self.alphabet.size
        # Counts are read after they are written, since XLA would otherwise copy them.
        counts = stored.counts.at[pairs * percepts + seen].add(1, mode="drop")
        visits = stored.visits.at[pairs].add(1, mode="drop")
        own = counts.take(pairs * percepts + seen, mode="clip") - 1 + self.mass / percepts
        own /= visits.take(pairs, mode="clip") - 1 + self.mass
        own = jnp.where(path < self.size, own, 1 / percepts)  # with no room, the prior predicts
        own, is_leaf = computed_once(
            (own, jax.nn.sigmoid(stored.log_odds.take(pairs, mode="clip")))
        )

        mixed = [own[-1]]
        for length in reversed(range(self.longest)):
            mixed.insert(0, is_leaf[length] * own[length] + (1 - is_leaf[length]) * mixed[0])
        ratios = own / jnp.stack([*mixed[1:], own[-1]])
        logs = computed_once(log_of_costly(jnp.append(ratios, mixed[0])))
        return stored._replace(
            counts=counts,
            visits=visits,
            log_odds=stored.log_odds.at[pairs].add(logs[:-1], mode="drop"),
            log_likelihood=stored.log_likelihood + logs[-1],
        )

    def _with_context(self, stored: Stored, symbols: Int[Array, " D"]) -> tuple[Stored, Array]:
        """With the new nodes of a context, and its path. A node for which there is no room is C."""
        old = computed_once(jnp.stack(self.path(stored, symbols, self.size)))
        lengths = np.arange(self.longest + 1, dtype=np.int32)
        known = jnp.sum(old > 0, dtype=jnp.int32)
        fresh = stored.used + lengths - known - 1
        new = jnp.where((lengths > known) & (fresh < self.room), fresh, self.size)
        path = jnp.where(lengths > known, new, old)
        links = jnp.where(new[1:] < self.size, path[:-1], self.size) * self._branches + symbols
        row = jnp.min(new) * self.longest + lengths[:-1]
        added = stored._replace(
            used=jnp.minimum(fresh[-1] + 1, self.room),
            children=stored.children.at[links].set(new[1:], mode="drop"),
            symbols=stored.symbols.at[row].set(symbols, mode="drop"),
            origin=stored.origin.at[new].set(stored.used * len(lengths) + lengths, mode="drop"),
            lacking=stored.lacking + (path[-1] == self.size),
        )
        return added, computed_once(path)

    def draw(self, knowledge: Stored, key: Key) -> Bool[Array, "C A"]:
        odds = knowledge.log_odds.reshape(self.size, -1).astype(jnp.float32)
        is_deepest = knowledge.origin % (self.longest + 1) == self.longest
        return (uniforms(key, *odds.shape) <= jax.nn.sigmoid(odds)) | is_deepest[:, None]

    def mdp(self, stored: Stored, stops: Bool[Array, "C A"], key: Key) -> DrawnMdp:
        """The contexts as the states of an MDP, with probabilities drawn for the trees `stops`.

        A state has the law of its leaf. If its own node is split, it stands for a child that has
        not occurred, and has a law from the prior. A step leads to the longest stored context
        that it ends.
        """
        actions = self.alphabet.actions
        percepts = self.alphabet.size
        counts = stored.counts.reshape(self.size, actions, percepts)
        action, percept = np.ogrid[:actions, :percepts]

        def fill(first: Index, size: int, mdp: DrawnMdp) -> DrawnMdp:
            row, length = jnp.divmod(rows_of(stored.origin, first, size), self.longest + 1)
            symbols = [pick(stored.symbols, row * self.longest + k) for k in range(self.longest)]
            nodes = first + np.arange(size, dtype=np.int32)
            leaf = jnp.broadcast_to(nodes[:, None], (size, actions))
            for k, node in reversed(list(enumerate(self.path(stored, symbols, self.size)))):
                node = jnp.broadcast_to(node, (size,))
                leaf = jnp.where(pick(stops, node) & (k <= length)[:, None], node[:, None], leaf)
            seen = rows_of(counts, first, size) * rows_of(stops, first, size)[..., None]
            keys = jax.vmap(split, (None, 0))(key, nodes)
            drawn = computed_once(jax.vmap(dirichlet)(keys, self.mass / percepts + seen))
            # A leaf comes before its descendants, so its law is drawn by now.
            mdp = mdp._replace(probs=with_rows(mdp.probs, first, drawn))
            probs = computed_once(pick(mdp.probs, leaf, action.T))

            older = (x[:, None, None] for x in symbols)
            longer = [percept[None], action[None], *older][: self.longest]
            after = jnp.zeros(seen.shape, jnp.int32)
            for k, node in enumerate(self.path(stored, longer, self.size)):
                after = jnp.maximum(after, jnp.where((k - 2 <= length)[:, None, None], node, 0))
            return with_rows(
                mdp, first, DrawnMdp(probs, probs @ self.alphabet.rewards, None, after)
            )

        tables = jnp.zeros(counts.shape), jnp.zeros(counts.shape[:2])
        blank = DrawnMdp(*tables, next_state=jnp.zeros(counts.shape, jnp.int32))
        return over_chunks(fill, self.size, stored.used, blank)._replace(used=stored.used)

    def pace(self) -> Pace:
        counts = self.size * self.alphabet.actions * self.alphabet.size
        return Pace(idle=4 * counts, scratch=counts // 8, step_cost=1 + counts // 16)


class TreePolicy(NamedTuple):
    table: Integer[Array, " WC"]
    used: Index  # the contexts that were stored at the draw


class PlanInTrees(Use):
    """ρ is the trees. Draw their leaves' probabilities, and plan for those."""

    plan: Replan
    warm_up: Index

    def start(self) -> TreePolicy:
        return TreePolicy(self.plan.start(), jnp.int32(1))

    def adopt(self, memory: Sample, rho: Bool[Array, "C A"], t: Index, key: Key) -> TreePolicy:
        def planned() -> Array:
            mdp = memory.belief.mdp(memory.knowledge, rho, split(key, 0))
            return self.plan.policy_for(mdp, t, split(key, 1), mixes=True)

        is_needed = self.plan.epochs.at(t).end > self.warm_up + 1
        return TreePolicy(lax.cond(is_needed, planned, self.plan.start), memory.knowledge.used)

    def action(self, memory: Sample, t: Index, key: Key) -> Index:
        belief = memory.belief
        table, used = memory.policy
        context = jnp.max(jnp.stack(belief.path(memory.knowledge, memory.place.symbols, used)))
        planned = pick(table, self.plan.place(t, context)).astype(jnp.int32)
        return computed_once(
            jnp.where(t <= self.warm_up, below(key, belief.alphabet.actions), planned)
        )

    def specialised(self, conditions: Conditions) -> Use:
        return self.replace(plan=self.plan.specialised(conditions))

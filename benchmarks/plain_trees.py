"""`context_tree` in float64 NumPy, for one run: a test oracle and a speed baseline.

A context is a tuple of the latest symbols, newest first: a percept, the action before it, and so
on. Symbols from before step 1 are 0. Arrays have a row for each stored context, the root first.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammaln, softmax

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Context = tuple[int, ...]


def _draw_laws(
    counts: Floats, parent: Ints, levels: list[Ints], mass: float, rng: np.random.Generator
) -> Floats:
    """Percept laws [contexts, actions, percepts], from one posterior tree for each action."""
    contexts, actions, percepts = counts.shape
    prior = mass / percepts
    log_p = (gammaln(counts + prior) - gammaln(prior)).sum(-1)
    log_p -= gammaln(counts.sum(-1) + mass) - gammaln(mass)
    log_w, log_children = log_p.copy(), np.zeros_like(log_p)
    for below, level in itertools.pairwise(reversed(levels)):
        np.add.at(log_children, parent[below], log_w[below])
        log_w[level] = np.logaddexp(log_p[level], log_children[level]) - math.log(2)
    stops = rng.random(log_p.shape) < np.exp(log_p - log_w) / 2
    stops[levels[-1]] = True
    # A context takes its law from the first node that stops on the way to it, or else its own.
    source = np.tile(np.arange(contexts)[:, None], actions)
    for level in levels[1:]:
        above = parent[level]
        source[level] = np.where(stops[above], source[above], source[level])
        stops[level] |= stops[above]
    shapes = prior + counts * stops[..., None]  # A split node stands for a child with no counts.
    # Gamma(s) is Gamma(s + 1) U^(1/s), whose logarithm does not underflow when s is tiny.
    logs = np.log(rng.standard_gamma(shapes + 1)) - rng.standard_exponential(shapes.shape) / shapes
    return softmax(logs, axis=-1)[source, np.arange(actions)]


def _successors(
    parent: Ints, oldest: Ints, levels: list[Ints], actions: int, percepts: int
) -> Ints:
    """The longest stored context that each step leads to [contexts, actions, percepts]."""
    child = np.zeros((len(parent), max(actions, percepts)), np.intp)  # 0 where none is stored.
    child[parent[1:], oldest[1:]] = np.arange(1, len(parent))
    successors = np.zeros((len(parent), actions, percepts), np.intp)
    whole = np.zeros(successors.shape, bool)  # Whether the successor keeps every symbol.
    one = child[0, :percepts]
    two = child[one, :actions].T
    whole[0] = (one > 0) & (two > 0)
    successors[0] = np.where(whole[0], two, one)
    for level in levels[1:]:  # A context leads where its parent does, or one symbol deeper.
        shorter = successors[parent[level]]
        longer = child[shorter, oldest[level, None, None]]
        whole[level] = whole[parent[level]] & (longer > 0)
        successors[level] = np.where(whole[level], longer, shorter)
    return successors


def _plan(laws: Floats, successors: Ints, rewards: Floats, gamma: float) -> Ints:
    """The greedy actions [contexts], after enough sweeps to discount the rest to 1%."""
    # Contexts last, for long inner loops.
    laws, successors = np.ascontiguousarray(laws.T), np.ascontiguousarray(successors.T)
    immediate, discounted = np.einsum("eac,e->ac", laws, rewards), gamma * laws
    q = np.zeros_like(immediate)
    for _ in range(math.ceil(math.log(0.01) / math.log(gamma))):
        q = immediate + np.einsum("eac,eac->ac", discounted, q.max(0)[successors])
    return q.argmax(0)


def context_tree(
    joint: ArrayLike,
    start: ArrayLike,
    rewards: ArrayLike,
    *,
    steps: int,
    draws_at: Iterable[int],
    gamma: float,
    depth: int,
    mass: float = 1.0,
    warm_up: int = 0,
    rng: np.random.Generator,
) -> Floats:
    """The reward of each step [steps], under Thompson sampling over context trees.

    `joint[action, percept, state, next]` is the chance of that percept and next hidden state.
    Before each step the agent stores its present contexts. It then draws if the step, counted
    from 1, is in `draws_at`. For its first `warm_up` steps it acts at random.
    """
    draws = {int(step) for step in draws_at}
    if 1 not in draws:
        raise ValueError("draws_at must include step 1, or the agent starts without a policy")
    if not 0 < gamma < 1:
        raise ValueError(f"gamma must be strictly between 0 and 1, not {gamma}")
    first_used = max(step for step in draws if step <= warm_up + 1)
    joint, rewards = np.asarray(joint, np.float64), np.asarray(rewards, np.float64)
    actions, percepts, states, _ = joint.shape
    thresholds = joint.transpose(2, 0, 1, 3).reshape(states, actions, -1).cumsum(-1)
    thresholds /= thresholds[..., -1:]
    state = rng.choice(states, p=np.asarray(start, np.float64))
    context: Context = (0,) * (2 * depth)
    stored: dict[Context, int] = {}
    counts = np.zeros((2 * depth + 1, actions, percepts))
    policy = np.zeros(0, np.intp)
    earned = np.empty(steps)
    for step in range(1, steps + 1):
        path = [stored.setdefault(context[:k], len(stored)) for k in range(2 * depth + 1)]
        if len(stored) > len(counts):
            counts = np.concatenate([counts, np.zeros_like(counts)])
        if step in draws and step >= first_used:
            parent = np.array([stored[each[:-1]] for each in stored])
            oldest = np.array([each[-1] if each else 0 for each in stored])
            lengths = np.array([len(each) for each in stored])
            levels = [np.flatnonzero(lengths == k) for k in range(2 * depth + 1)]
            laws = _draw_laws(counts[: len(stored)], parent, levels, mass, rng)
            successors = _successors(parent, oldest, levels, actions, percepts)
            policy = _plan(laws, successors, rewards, gamma)
        if step <= warm_up:
            action = int(rng.integers(actions))
        else:  # Rows are in order of storage, so the policy covers those stored by the last draw.
            action = int(policy[max(row for row in path if row < len(policy))])
        outcome = thresholds[state, action].searchsorted(rng.random(), side="right")
        percept, state = divmod(int(outcome), states)
        for row in path:
            counts[row, action, percept] += 1
        earned[step - 1] = rewards[percept]
        context = (percept, action, *context)[: 2 * depth]
    return earned


def all_trees(
    actions: int,
    percepts: int,
    history: Sequence[tuple[int, int]],
    *,
    depth: int,
    mass: float,
    action: int,
) -> list[tuple[frozenset[Context], float]]:
    """Every complete tree for `action`, as its leaves and its prior times its marginal likelihood.

    `history` holds pairs of action and percept, oldest first. The number of trees is doubly
    exponential in `depth`, so this suits only tiny alphabets.
    """
    context: Context = (0,) * (2 * depth)
    observed: list[tuple[Context, int]] = []
    for taken, percept in history:
        if taken == action:
            observed.append((context, percept))
        context = (percept, taken, *context)[: 2 * depth]

    def likelihood(leaf: Context) -> float:
        """The chance of the percepts seen at `leaf`, each predicted from those before it."""
        seen = [percept for before, percept in observed if before[: len(leaf)] == leaf]
        return math.prod(
            (seen[:n].count(percept) + mass / percepts) / (n + mass)
            for n, percept in enumerate(seen)
        )

    def subtrees(node: Context) -> list[tuple[frozenset[Context], float]]:
        """Every complete tree below `node`, with its weight."""
        if len(node) == 2 * depth:
            return [(frozenset({node}), likelihood(node))]
        trees = [(frozenset({node}), likelihood(node) / 2)]
        symbols = range(actions if len(node) % 2 else percepts)
        for branches in itertools.product(*(subtrees((*node, symbol)) for symbol in symbols)):
            leaves = frozenset(leaf for branch, _ in branches for leaf in branch)
            trees.append((leaves, math.prod(weight for _, weight in branches) / 2))
        return trees

    return subtrees(())

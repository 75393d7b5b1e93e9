"""Helpers for sparse tables and graphs, on the host."""

import numpy as np
import scipy
from jaxtyping import Bool, Int


def ranges(first: Int[np.ndarray, " N"], count: Int[np.ndarray, " N"]) -> Int[np.ndarray, " K"]:
    """The `count[i]` numbers from `first[i]` on, for each i in turn."""
    return np.arange(count.sum()) + np.repeat(first - np.cumsum(count) + count, count)


def offsets(count: Int[np.ndarray, " N"]) -> Int[np.ndarray, " N+1"]:
    """Where each of some consecutive groups starts, and where the last one ends."""
    return np.append(0, np.cumsum(count))


def reachable(
    tails: Int[np.ndarray, " K"], heads: Int[np.ndarray, " K"], starts: Bool[np.ndarray, " N"]
) -> Bool[np.ndarray, " N"]:
    """The nodes to which some path leads from the `starts`, along edges from tails to heads."""
    first = np.flatnonzero(starts)
    root = len(starts)  # one more node leads to all the starts
    edges = np.append(tails, np.full(len(first), root)), np.append(heads, first)
    graph = scipy.sparse.csr_array((np.ones(len(edges[0])), edges), (root + 1, root + 1))
    met = scipy.sparse.csgraph.breadth_first_order(graph, root, return_predecessors=False)
    return np.isin(np.arange(root), met)

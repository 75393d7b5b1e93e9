"""What a picture shows of one member, as plain data: its arms, its maze, its graph or its sizes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gril_jax._base._arrays import NEVER
from gril_jax._base._sparse import reachable
from gril_jax.envs._builders._gaussian import FixedArms
from gril_jax.envs._class import FiniteClass
from gril_jax.envs._forms._model import Model, is_bandit
from gril_jax.envs._forms._pomdp_forms import DensePomdps, Pomdps
from gril_jax.envs._forms._tabular import Mdps, Tabular

Sketch: TypeAlias = dict[str, Any]  # its "kind" is "arms", "maze", "graph" or "sizes"

MOST_NODES = 64  # of a graph, once states that act alike are one
_MOST_BRANCHES = 50_000  # of a member that is looked into for that
_SHORT_NAME = 14  # letters of a state's name that fit into its node


class Branch(NamedTuple):
    """One thing that can happen in a step."""

    state: int
    action: int
    after: int
    percept: str  # unless it is the next state
    reward: float
    chance: float
    since: int = 1  # the first step of its phase


def has_arm_means(model: Model) -> bool:
    return is_bandit(model) or (isinstance(model, Tabular) and model.states == 1)


def arm_means(model: Model) -> np.ndarray | None:
    """By member and arm, if it is a bandit whose means are fixed."""
    if isinstance(model, FixedArms):
        return np.asarray(model.means)
    if isinstance(model, Tabular) and model.states == model.phases == 1:
        return model.mean_of(model.reward)[:, 0]
    return None


def sketch_of(made: FiniteClass, member: int, labels: Mapping[str, Any] | None = None) -> Sketch:
    """`labels` are by default the class's own."""
    model = made.model
    labels = made.labels if labels is None else labels
    actions = list(map(str, labels.get("action", range(model.actions))))
    hidden = {"is_hidden": isinstance(model, Pomdps)}
    if "maze" in labels:
        return {"kind": "maze", **labels["maze"], "dispenser": labels["maze"]["places"][member]}
    if has_arm_means(model):
        means = arm_means(model)
        return {
            "kind": "arms",
            "arms": actions,
            "means": None if means is None else means[member].tolist(),
        }
    if isinstance(model, Tabular | Pomdps) and (branches := _branches(model, member, labels)):
        start = np.broadcast_to(model.initial, (model.members, model.states))[member]
        names = labels.get("state") or labels.get("states", {}).get(str(member), ())
        merges = not isinstance(model, Mdps | Pomdps)
        graph = _graph(branches, start, _worded("do", actions), names, merges=merges)
        if len(graph["nodes"]) <= MOST_NODES:
            return graph | hidden
    return {"kind": "sizes", "text": made.sizes} | hidden


def _worded(verb: str, labels: Iterable[Any]) -> list[str]:
    """On an edge, a bare number would say too little."""
    return [f"{verb} {x}" if str(x).lstrip("-").isdigit() else str(x) for x in labels]


def _branches(form: Tabular | Pomdps, member: int, labels: Mapping[str, Any]) -> list[Branch]:
    """None of them, if they are too many."""
    if isinstance(form, Pomdps):
        state, action, _, after, seen, chance = form.joint_of(member)
        if isinstance(form, DensePomdps):
            whole = *form.transitions.swapaxes(1, 2).shape, form.signals
            reward = np.broadcast_to(form.reward, whole)[member, state, action, after, seen]
        else:
            reward = form.branches.reward[form.branches_of(member)]  # type: ignore[attr-defined]
        since = np.ones(len(state), int)
    else:
        probs, next_state, rewards = (x[member] for x in form.full_arrays())
        starts = np.append(1, form.switch_at[member])
        phase, state, action, seen = where = np.nonzero(
            probs * (starts < NEVER)[:, None, None, None]
        )
        after = next_state[where]
        reward = rewards[where]
        chance = probs[where]
        since = starts[phase]
    if len(state) > _MOST_BRANCHES:
        return []
    names = _worded("see", labels.get("observation", range(seen.max() + 1)))
    tells = (form.reads_observation or "observation" in labels) and len(set(names)) > 1
    percepts = np.array([names[x] if tells and not form.shows_state else "" for x in seen])
    allowed = getattr(form, "allowed", None)
    columns = (x.tolist() for x in (state, action, after, percepts, reward, chance, since))
    every = map(Branch._make, zip(*columns, strict=True))
    return [x for x in every if allowed is None or allowed[x.state, x.action]]


def _graph(
    branches: list[Branch],
    start: np.ndarray,
    actions: Sequence[str],
    names: Sequence[str],
    *,
    merges: bool,
) -> Sketch:
    """Of the states that can be reached. If it `merges`, those that act alike are one node."""
    tails, heads = np.array([(x.state, x.after) for x in branches]).T
    states = np.flatnonzero(reachable(tails, heads, start > 0)).tolist()
    leaving = defaultdict(list)
    for branch in branches:
        leaving[branch.state].append(branch)
    node_of = _alike(states, leaving) if merges else {x: i for i, x in enumerate(states)}
    firsts = {node: state for state, node in reversed(node_of.items())}
    nodes = []
    edges = defaultdict(list)
    for node, state in sorted(firsts.items()):
        is_alone = sum(x == node for x in node_of.values()) == 1
        name = str(names[state]) if is_alone and state < len(names) else ""
        fits = name and (len(name) <= _SHORT_NAME or not merges)
        starts = any(start[x] > 0 for x in states if node_of[x] == node)
        nodes.append({"name": name if fits else str(node if merges else state), "starts": starts})
        for after, line in _lines(leaving[state], node_of, actions):
            edges[node, after].append(line)
    return {
        "kind": "graph",
        "nodes": nodes,
        "edges": [[*ends, lines] for ends, lines in edges.items()],
        "node_of": [node_of.get(state, -1) for state in range(len(start))],
    }


def _alike(states: list[int], leaving: Mapping[int, list[Branch]]) -> dict[int, int]:
    """Each state's node in the smallest machine that acts alike, by refining a partition."""
    node_of = dict.fromkeys(states, 0)
    while True:
        numbers: dict[frozenset[Branch], int] = {}
        acts = {
            s: frozenset(x._replace(state=node_of[s], after=node_of[x.after]) for x in leaving[s])
            for s in states
        }
        finer = {state: numbers.setdefault(acts[state], len(numbers)) for state in states}
        if finer == node_of or len(numbers) > MOST_NODES:
            return finer
        node_of = finer


def _lines(
    branches: list[Branch], node_of: Mapping[int, int], actions: Sequence[str]
) -> Iterator[tuple[int, str]]:
    """For each of one state's edges, lines such as "visit: 80% nectar, +1"."""
    chances: dict[tuple[int, int, int, str, float], float] = defaultdict(float)
    for x in branches:
        chances[x.since, x.action, node_of[x.after], x.percept, x.reward] += x.chance
    phases: dict[tuple[int, int, str, float, float], list[int]] = defaultdict(list)
    for (since, action, after, percept, reward), chance in chances.items():
        phases[action, after, percept, reward, round(chance, 12)].append(since)
    starts = sorted({x.since for x in branches})
    takers = defaultdict(list)
    for (action, after, percept, reward, chance), own in phases.items():
        takers[after, _outcome(chance, percept, reward) + _when(own, starts)].append(
            actions[action]
        )
    for (after, outcome), names in takers.items():
        yield after, ("any" if len(names) == len(actions) > 1 else " or ".join(names)) + outcome


def _outcome(chance: float, percept: str, reward: float) -> str:
    """Without a chance of 1 or a reward of 0."""
    share = "" if chance == 1 else f"{100 * chance:.3g}%"
    pay = f"{reward:+.3g}".replace("-", "−") if reward else ""
    text = ", ".join(filter(None, [f"{share} {percept}".strip(), pay]))
    return text and f": {text}"


def _when(own: list[int], starts: list[int]) -> str:
    """Nothing if a branch is in every phase, and otherwise the steps of its `own`."""
    if len(own) == len(starts):
        return ""
    ends = dict(zip(starts, [*starts[1:], None], strict=True))
    spans = (f"{x} ≤ t < {ends[x]}" if ends[x] else f"t ≥ {x}" for x in own)
    return f" ({', '.join(spans)})"

"""Draw the graph of a member: its states, and edges with actions, chances and rewards."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.bezier import BezierSegment
from matplotlib.patches import ConnectionStyle, FancyArrowPatch, Patch

from gril_jax._results._figures._style import COLOURS, escaped, shortened

_EDGE_INCHES = 2.6, 3.2, 4.0  # lengths that may leave room for the edges' text
_FONT = 8  # points
_MOST_LINES, _EDGE_LINES = 64, 4  # of text: in a whole graph, and on one edge
_BOW, _LOOP = 0.13, 0.36  # how far an edge and a loop reach out, in edges' lengths
_MARGIN = np.array([0.75, 0.5])


def layout(sketch: dict[str, Any]) -> np.ndarray:
    """The nodes' places, about 1 apart. The graph lies flat, and starts on the left."""
    import networkx as nx  # slow to import, and a result's own figures have no graph

    graph = nx.Graph([(tail, head) for tail, head, _ in sketch["edges"] if tail != head])
    graph.add_nodes_from(range(count := len(sketch["nodes"])))
    if count == 1:
        return np.zeros((1, 2))
    parts = [min(part) for part in nx.connected_components(graph)]
    nx.add_path(graph, parts)
    found = nx.kamada_kawai_layout(graph)
    places = np.array([found[node] for node in range(count)])
    places = (places := places - places.mean(axis=0)) @ np.linalg.svd(places)[2].T
    apart = np.linalg.norm(places[:, None] - places, axis=-1) + np.diag(np.full(count, np.inf))
    first = [node["starts"] for node in sketch["nodes"]].index(True)
    return places / np.median(apart.min(axis=1)) * (-1 if places[first, 0] > 0 else 1)


def has_text(sketch: dict[str, Any]) -> bool:
    """Whether its edges are few enough to be written on."""
    return sum(min(len(lines), _EDGE_LINES) for *_, lines in sketch["edges"]) <= _MOST_LINES


def inches(sketch: dict[str, Any]) -> np.ndarray:
    """The width and the height at which its text has room."""
    places = layout(sketch)
    unit = _edge_inches(sketch, places) if has_text(sketch) else 0.7
    return np.asarray(unit * (np.ptp(places, axis=0) + 2 * _MARGIN))


def _edge_inches(sketch: dict[str, Any], places: np.ndarray) -> float:
    """The shortest length of an edge at which every label has room, or else the longest."""
    edges = _edges(sketch, places)
    roomy = (x for x in _EDGE_INCHES if _labels(edges, places, _FONT / 72 / x)[1] == 0)
    return next(roomy, _EDGE_INCHES[-1])


def draw_graph(ax: Axes, sketch: dict[str, Any], scale: float = 1.0) -> np.ndarray:
    """Returns the nodes' places. `scale` is the share of its `inches` that it has."""
    places, written = layout(sketch), has_text(sketch) and scale > 0.45
    font = max(_FONT * min(scale, 1), 5)
    boxes = [
        ax.annotate(
            escaped(shortened(node["name"], 20)).replace(" ", "\n", 1),
            tuple(place),
            ha="center",
            va="center",
            fontsize=font + 1,
            bbox={
                "boxstyle": "circle" if len(node["name"]) < 4 else "round",
                "facecolor": "#d9f0e8" if node["starts"] else "white",
                "edgecolor": COLOURS[2] if node["starts"] else "0.3",
            },
            zorder=3,
        ).get_bbox_patch()
        for node, place in zip(sketch["nodes"], places, strict=True)
    ]
    edges = _edges(sketch, places)
    for edge, (tail, head, _) in zip(edges, sketch["edges"], strict=True):
        _draw_edge(ax, edge.curve, boxes[tail], boxes[head])
    if written:
        letter = font / 72 / (scale * _edge_inches(sketch, places))
        for edge, (x, y) in zip(edges, _labels(edges, places, letter)[0], strict=True):
            ax.text(
                x,
                y,
                escaped("\n".join(edge.lines)),
                ha="center",
                va="center",
                multialignment="left",
                fontsize=font,
                bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.75, "pad": 0.5},
                zorder=2,
            )
    (left, bottom), (right, top) = places.min(axis=0) - _MARGIN, places.max(axis=0) + _MARGIN
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    ax.set_axis_off()
    if not written:
        ax.text(
            0.5,
            0,
            "Its edges are too many to label.",
            ha="center",
            color="0.4",
            fontsize=8,
            transform=ax.transAxes,
        )
    return places


class _Edge(NamedTuple):
    curve: np.ndarray  # four control points
    outward: np.ndarray  # the way in which it bends
    lines: list[str]


def _edges(sketch: dict[str, Any], places: np.ndarray) -> list[_Edge]:
    edges = []
    for tail, head, lines in sketch["edges"]:
        if tail == head:
            others = [
                b if a == tail else a for a, b, _ in sketch["edges"] if (a == tail) != (b == tail)
            ]
            curve, outward = _loop(places[tail], places[others])
        else:
            curve, outward = _bow(places[tail], places[head])
        more = [f"and {len(lines) - _EDGE_LINES + 1} more"] * (len(lines) > _EDGE_LINES)
        text = [*(shortened(x, 44) for x in lines[: _EDGE_LINES - len(more)]), *more]
        edges.append(_Edge(curve, outward, text))
    return edges


def _labels(edges: list[_Edge], places: np.ndarray, letter: float) -> tuple[np.ndarray, float]:
    """The centre of each edge's label, and the area that labels cover of other things.

    A label goes beside its edge if there is room, and otherwise on it. `letter` is the font's size.
    """
    lines = np.array([[max(map(len, x.lines), default=0), len(x.lines)] for x in edges])
    halves = letter * (lines * [0.29, 0.6] + 0.25)
    spots = np.array([_spots(edge, half) for edge, half in zip(edges, halves, strict=True)])
    strokes = np.array([_along(edge.curve, np.linspace(0, 1, 40)) for edge in edges])
    centres, covered = spots[:, 0].copy(), np.zeros(len(edges))
    for k in [*range(len(edges))] * 4:  # each label in turn takes its best spot
        others = np.arange(len(edges)) != k
        hidden = _overlap(spots[k], halves[k], centres[others], halves[others])
        hidden += _overlap(spots[k], halves[k], places, letter * np.array([2.5, 1.5]))
        crossed = _overlap(spots[k], halves[k], strokes[others].reshape(-1, 2), letter / 4)
        best = np.argmin(20 * hidden + crossed + np.arange(len(hidden)) * letter**2 / 20)
        centres[k], covered[k] = spots[k, best], hidden[best] + crossed[best]
    return centres, float(covered.sum())


def _spots(edge: _Edge, half: np.ndarray) -> np.ndarray:
    """Where the centre of a label may go, the best first. `half` is half of its size."""
    on_edge = _along(edge.curve, np.array([0.5, 0.42, 0.58, 0.34, 0.66, 0.26, 0.74]))
    side = np.where(abs(edge.outward) > 0.6, np.sign(edge.outward), 0)
    return np.concatenate([on_edge + side * half, on_edge])


def _along(curve: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return np.asarray(BezierSegment(curve)(shares))


def _overlap(spots: np.ndarray, half: np.ndarray, centres: np.ndarray, halves: Any) -> np.ndarray:
    """For a box at each of the `spots`: the area that it shares with the boxes at `centres`."""
    lows = np.maximum(spots[:, None] - half, centres - halves)
    highs = np.minimum(spots[:, None] + half, centres + halves)
    return np.asarray((highs - lows).clip(0).prod(axis=-1).sum(axis=1))


def _bow(tail: np.ndarray, head: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An edge's four control points, and the way in which it bends."""
    length = np.linalg.norm(along := head - tail)
    left = np.array([-along[1], along[0]]) / length
    lift = _BOW * length * left
    return np.array([tail, tail + along / 3 + lift, head - along / 3 + lift, head]), left


def _loop(place: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for a loop, which points away from the node's `neighbours`."""
    angles = np.pi / 2 + np.arange(8) * np.pi / 4
    ways = np.column_stack([np.cos(angles), np.sin(angles)])
    towards = (neighbours - place) / np.linalg.norm(neighbours - place, axis=1, keepdims=True)
    way = ways[np.argmin(np.max(ways @ towards.T, axis=1, initial=-1).round(1))]
    wide = 0.5 * np.array([-way[1], way[0]])
    curve = place + _LOOP * np.array([0 * way, way + wide, way - wide, 0 * way])
    return curve, way


def _draw_edge(ax: Axes, curve: np.ndarray, tail: Patch | None, head: Patch | None) -> None:
    """As two halves, each of which is cut short at one node, so that a loop works too."""
    start, leaving, arriving, end = curve
    middle = (start + 3 * leaving + 3 * arriving + end) / 8
    ways = np.array([leaving - start, arriving - leaving, end - arriving])
    angles = np.degrees(np.arctan2(ways[:, 1], ways[:, 0]))
    pen: Any = {"mutation_scale": 9, "color": "0.45", "linewidth": 0.7, "shrinkA": 0, "shrinkB": 0}
    first, second = ConnectionStyle.Angle3(*angles[:2]), ConnectionStyle.Angle3(*angles[1:])
    ax.add_patch(
        FancyArrowPatch(start, middle, arrowstyle="-", connectionstyle=first, patchA=tail, **pen)
    )
    ax.add_patch(
        FancyArrowPatch(middle, end, arrowstyle="-|>", connectionstyle=second, patchB=head, **pen)
    )

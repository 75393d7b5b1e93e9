"""Draw the graph of a member: its states, and edges with actions, chances and rewards."""

from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import ConnectionStyle, FancyArrowPatch, Patch

from gril_jax._results._figures._style import COLOURS, escaped, shortened

EDGE_INCHES = 2.6  # that leave room for an edge's text
_MOST_LINES, _EDGE_LINES = 64, 4  # of text: in a whole graph, and on one edge
_BOW, _LOOP = 0.13, 0.36  # how far an edge and a loop reach out, in edges' lengths
_MARGIN = np.array([0.75, 0.5])


def layout(sketch: dict[str, Any]) -> np.ndarray:
    """The nodes' places, about 1 apart. The graph lies flat, and starts on the left."""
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
    extent = np.ptp(layout(sketch), axis=0) + 2 * _MARGIN
    return np.asarray(extent * (EDGE_INCHES if has_text(sketch) else 0.7))


def draw_graph(ax: Axes, sketch: dict[str, Any], scale: float = 1.0) -> np.ndarray:
    """Returns the nodes' places. `scale` is the share of its `inches` that it has."""
    places, written = layout(sketch), has_text(sketch) and scale > 0.45
    font = max(8 * min(scale, 1), 5)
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
    for tail, head, lines in sketch["edges"]:
        if tail == head:
            others = [
                b if a == tail else a for a, b, _ in sketch["edges"] if (a == tail) != (b == tail)
            ]
            curve, anchor, outward = _loop(places[tail], places[others])
        else:
            curve, anchor, outward = _bow(places[tail], places[head])
        _draw_edge(ax, curve, boxes[tail], boxes[head])
        if written:
            more = [f"and {len(lines) - _EDGE_LINES + 1} more"] * (len(lines) > _EDGE_LINES)
            text = [*(shortened(x, 44) for x in lines[: _EDGE_LINES - len(more)]), *more]
            side = np.where(abs(outward) > 0.6, np.sign(outward), 0).astype(int)
            ax.text(
                anchor[0],
                anchor[1],
                escaped("\n".join(text)),
                ha=("center", "left", "right")[side[0]],
                va=("center", "bottom", "top")[side[1]],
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


def _bow(tail: np.ndarray, head: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An edge's four control points, the place of its text, and the way in which it bends."""
    length = np.linalg.norm(along := head - tail)
    left = np.array([-along[1], along[0]]) / length
    lift = _BOW * length * left
    curve = np.array([tail, tail + along / 3 + lift, head - along / 3 + lift, head])
    return curve, (tail + head) / 2 + 0.75 * lift + 0.02 * left, left


def _loop(place: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same for a loop, which points away from the node's `neighbours`."""
    angles = np.pi / 2 + np.arange(8) * np.pi / 4
    ways = np.column_stack([np.cos(angles), np.sin(angles)])
    towards = (neighbours - place) / np.linalg.norm(neighbours - place, axis=1, keepdims=True)
    way = ways[np.argmin(np.max(ways @ towards.T, axis=1, initial=-1).round(1))]
    wide = 0.5 * np.array([-way[1], way[0]])
    curve = place + _LOOP * np.array([0 * way, way + wide, way - wide, 0 * way])
    return curve, place + (0.75 * _LOOP + 0.02) * way, way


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

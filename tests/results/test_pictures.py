"""Pictures of classes and of measures, and animations."""

import html
import itertools
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image

import gril_jax as gril
from gril_jax import envs
from gril_jax.agents import Random, Thompson
from gril_jax.discounts import Geometric

HOSTILE = "</script><b>$x^{"


@pytest.fixture(autouse=True)
def _closing():
    yield
    plt.close("all")


def texts_in(figure):
    return {line for ax in figure.axes for x in ax.texts for line in x.get_text().splitlines()}


def flowers(actions=("visit", "wait")):
    def flower(rest, history, action):
        if action == actions[1]:
            return [(1, "nothing", 0)]
        chance = 0.8 if all(earlier == actions[1] for earlier, _ in history[-rest:]) else 0.1
        return [(chance, "nectar", 1), (1 - chance, "nothing", 0)]

    return envs.from_history(flower, [1, 2], length=2, actions=list(actions), names=["a", "b"])


def test_a_machine_is_drawn_as_its_smallest_graph():
    nodes = {"0", "1", "2"}
    visits = {f"visit: {x}" for x in ("80% nectar, +1", "20% nothing", "10% nectar, +1")}
    found = texts_in(gril.plot(flowers(), member="b"))
    assert found == nodes | visits | {"visit: 90% nothing", "wait: nothing"}


def test_no_label_of_an_inventory_covers_another():
    def inventory(_, stock, order):
        left = [max(min(stock + order, 4) - demand, 0) for demand in range(3)]
        return [(1 / 3, x, 2 * sold - order - x / 10, x) for sold, x in enumerate(left)]

    figure = gril.plot(envs.from_function(inventory, [0], start=2, actions=3))
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts]
    assert len(boxes) > 20
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_an_edge_says_from_when_it_holds():
    assert "α (t ≥ 3)" in texts_in(gril.plot(envs.unlocking(), member=3))


def test_arms_are_bars_or_shades():
    means = np.random.default_rng(0).random((200, 3))
    bars = gril.plot(envs.bandits(means[:2])).axes[0].patches
    np.testing.assert_allclose([x.get_height() for x in bars], means[:2].ravel())
    np.testing.assert_allclose(gril.plot(envs.bandits(means)).axes[0].images[0].get_array(), means)


def test_what_is_left_out_of_a_class_is_said():
    assert "4 members are shown" in gril.plot(envs.river_swim(members=200)).get_suptitle()
    assert "too large" in " ".join(texts_in(gril.plot(envs.river_swim(states=200, members=2))))
    with pytest.raises(ValueError, match="member"):
        gril.plot(flowers(), member="c")


def test_a_measure_is_drawn_against_the_step():
    made = envs.bandits([[0.6, 0.4], [0.4, 0.6]])
    gaps = gril.measures.value_gaps(made, Thompson(), discount=Geometric(0.7), at=[1, 9], runs=8)
    (curve,) = gril.plot(gaps).axes[0].lines
    np.testing.assert_allclose(curve.get_ydata(), gaps["value_gap"].mean("run").squeeze())


def test_an_animation_is_a_page_a_gif_and_inline(tmp_path):
    trace = gril.trace(flowers((HOSTILE, "wait")), {HOSTILE: Random()}, steps=3)
    film = gril.animate(trace)
    for name in ("run.html", "run.gif"):
        film.save(tmp_path / name)
    page = (tmp_path / "run.html").read_text("utf-8")
    assert HOSTILE in html.unescape(page)
    assert "<b>" not in page
    assert not re.search("https?:", page)
    assert 'type="range"' in page
    assert html.escape(page) in film._repr_html_()
    with Image.open(tmp_path / "run.gif") as gif:
        assert gif.n_frames == 3


def test_a_long_run_is_thinned_and_ends_at_its_last_step():
    steps = gril.animate(gril.trace(envs.bandits([0.4, 0.6]), Random(), steps=5000)).steps
    assert (len(steps), steps[0], steps[-1]) == (200, 1, 5000)

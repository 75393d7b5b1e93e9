import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import to_hex, to_rgb

import gril_jax as gril
from gril_jax import InputError
from gril_jax._results._figures._plots import standard_figures
from gril_jax._results._figures._style import COLOURS
from tests.support import AWKWARD_AGENT, script


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def colours(result, *arguments, **options):
    ax = gril.plot(result, *arguments, **options).axes[0]
    return {x.get_label(): to_hex(x.get_color()) for x in ax.get_legend_handles_labels()[0]}


def test_an_agent_keeps_its_colour(trio):
    whole = colours(trio)
    assert len(set(whole.values())) == 3
    for part in (trio.sel(agent="random"), trio.sel(agent=["random", "thompson"])):
        assert colours(part).items() <= whole.items()
    assert colours(trio, baseline="thompson").items() < whole.items()
    assert colours(trio, "pulls")["random: 1"] == whole["random"]
    assert colours(trio, labels={"random": "$U$"}, colors={"random": "#123456"})["$U$"] == "#123456"


def test_a_name_stays_text_in_the_users_own_legend(trio):
    ax = gril.plot(trio, labels={"thompson": r"$\pi_T$"}).axes[0]
    ours = ax.get_legend().get_texts()
    assert (ours[0].get_parse_math(), ours[1].get_parse_math()) == (True, False)
    assert ours[1].get_text() == AWKWARD_AGENT
    theirs = ax.legend().get_texts()
    assert theirs[1].get_text().strip() == AWKWARD_AGENT.replace("$", r"\$")
    ax.figure.canvas.draw()  # which fails if the name is read as maths


def test_linear_growth_is_a_straight_line_by_default(trio):
    def scales(*arguments, **options):
        ax = gril.plot(trio, *arguments, **options).axes[0]
        return ax.get_xscale(), ax.get_yscale()

    assert scales() == scales("total_reward") == scales("pulls") == ("linear", "linear")
    assert scales(yscale="log") == scales("regret_per_step") == ("log", "log")
    assert scales("posterior_truth") == scales(xscale="log") == ("log", "linear")


def test_a_baseline_draws_the_paired_differences(trio):
    ax = gril.plot(trio.sel(agent=["thompson", "random"]), baseline="thompson").axes[0]
    apart = trio["regret"].sel(agent="random") - trio["regret"].sel(agent="thompson")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), apart.mean(["truth", "run"]))
    assert ax.get_ylabel().replace("\n", " ") == "Bayesian regret, less that of thompson"


def test_the_users_style_comes_first(trio):
    style = {"figure.figsize": (3, 2), "lines.linewidth": 4, "legend.fontsize": 5}
    before = dict(plt.rcParams)
    with plt.rc_context(style | {"axes.prop_cycle": plt.cycler(color=["r", "g"])}):
        ax = gril.plot(trio).axes[0]
    np.testing.assert_allclose(ax.figure.get_size_inches(), [3, 2])
    assert [(x.get_color(), x.get_linewidth()) for x in ax.lines] == [("r", 4), ("g", 4), ("r", 4)]
    assert ax.lines[0].get_linestyle() != ax.lines[2].get_linestyle()
    assert ax.get_legend().get_texts()[0].get_fontsize() == 5
    gril.plot(trio)
    assert dict(plt.rcParams) == before


def test_twelve_agents(trio):
    many = trio.isel(agent=[0] * 12, t=[0, -1]).assign_coords(agent=list("abcdefghijkl"))
    ax = gril.plot(many, width=3.25).axes[0]
    assert len({to_hex(line.get_color()) for line in ax.lines}) == 12
    ax.figure.canvas.draw()
    box, page = ax.get_legend().get_window_extent(), ax.figure.bbox
    assert page.x0 <= box.x0 and box.x1 <= page.x1 and ax.bbox.y1 <= box.y0 and box.y1 <= page.y1


# Machado, Oliveira and Fernandes's matrices for dichromats, on linear RGB.
SIGHTS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("sight", SIGHTS)
def test_colours_stay_apart(sight):
    rgb = np.array([to_rgb(colour) for colour in COLOURS])
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    to_xyz = np.array(
        [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
    )
    xyz = (linear @ np.transpose(SIGHTS[sight])).clip(0, 1) @ to_xyz.T / to_xyz.sum(axis=1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 4 / 29).T
    lab = np.transpose([116 * y, 500 * (x - y), 200 * (y - z)])
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2)) > 15.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"randon": "x"}}, "did you mean 'random'"),
        ({"labels": {"random": r"$\nope$"}}, r"the maths in labels\['random'\]"),
        ({"labels": ["x"]}, "a dict"),
        ({"colors": {"random": "sky"}}, "not a colour"),
        ({"xscale": "logg"}, "did you mean 'log'"),
        ({"baseline": "random", "quantiles": (0.1, 0.9)}, "either"),
        ({"baseline": {"seed": 0}}, "values of a sweep"),
        ({"against": "seed"}, "not a sweep"),
        ({"width": 0}, "width is 0"),
    ],
)
def test_bad_options(trio, options, message):
    with pytest.raises(InputError, match=message):
        gril.plot(trio, **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    "made", [gril.envs.bandits([0.6, 0.4]), gril.envs.bandits([[0.6, 0.4], [0, 1]], prior=[1, 0])]
)
def test_the_regret_on_one_instance_is_not_called_bayesian(made):
    result = gril.simulate(made, gril.agents.Random(), steps=5, runs=8)
    assert gril.plot(result).axes[0].get_ylabel() == "Regret"
    assert (
        standard_figures(result, gril.summarise(result))["regret"].axes[0].get_ylabel() == "Regret"
    )


def test_a_few_truths_each_get_a_label_and_a_line_of_their_own():
    made = gril.envs.bandits([[0.6, 0.4], [0.4, 0.6], [0.5, 0.1]], names=["a", "b", "c"])
    agents = {"one": gril.agents.Random(), "two": gril.agents.Random()}
    result = gril.simulate(made, agents, steps=20, runs=8, truth="each")
    assert "posterior_truth" not in result  # neither agent has a posterior
    lines, labels = gril.plot(result, "total_reward").axes[0].get_legend_handles_labels()
    assert labels == [f"{agent}: truth {truth}" for agent in agents for truth in "abc"]
    assert len({(x.get_color(), str(x._unscaled_dash_pattern)) for x in lines}) == 6


@pytest.mark.parametrize(
    ("values", "scale"),
    [
        ([0.001, 0.003, 0.01, 0.03], "log"),
        ([1, 2, 4, 8], "log"),
        ([1, 25, 50, 75, 100], "linear"),
        ([0.8, 0.9, 0.99], "linear"),
        ([0, 10, 100, 1000], "symlog"),
    ],
)
def test_swept_values_get_the_axis_on_which_they_lie_evenly(trio, values, scale):
    ax = gril.plot(gril.sweep(lambda rate: trio, {"rate": values}), against="rate").axes[0]
    assert ax.get_xscale() == scale
    assert "Lai–Robbins" not in ax.get_legend_handles_labels()[1]


def test_a_whole_number_that_is_swept_prints_as_one(trio):
    rows = gril.table(gril.sweep(lambda n: trio, {"n": [50, 1e2]})).splitlines()[2:]
    assert {row.split()[1] for row in rows if row.startswith("|")} == {"50", "100"}


def test_a_mean_that_cannot_be_told_from_0_is_not_magnified(trio):
    rows = gril.summarise(trio).query("metric == 'regret'")
    mean = np.where(rows["agent"] == "thompson", 0.1, 100.0 * rows["t"])
    for margin, scale in (0.01, "log"), (0.2, "symlog"):
        drawn = rows.assign(mean=mean, low=mean - margin, high=mean + margin)
        assert standard_figures(trio, drawn)["regret"].axes[0].get_yscale() == scale


def test_a_swept_key_takes_a_label(trio):
    sweep, labels = gril.sweep(lambda n: trio, {"n": [1, 2]}), {"n": "Delay $d$"}
    assert gril.plot(sweep, against="n", labels=labels).axes[0].get_xlabel() == "Delay $d$"
    assert gril.table(sweep, labels=labels).startswith("| Delay $d$ | agent |")


def test_a_first_figure_leaves_a_notebooks_back_end_working(tmp_path):
    """Such a back end turns the interactive mode on as it is loaded, and shows open figures."""
    (tmp_path / "like_inline.py").write_text(
        "import matplotlib\n"
        "from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas\n"
        "matplotlib.interactive(True)\n"
    )
    text = """
        result = gril.simulate(gril.envs.bandits([0.3, 0.6]), gril.agents.Ucb1(), steps=9, runs=8)
        figure = gril.plot(result)
        import matplotlib.pyplot as plt
        print(plt.isinteractive(), plt.rcParams["axes.spines.top"], plt.get_fignums())
        figure._repr_html_()  # as when it is a cell's value
        print(plt.get_fignums())
    """
    said = script(text, MPLBACKEND="module://like_inline", PYTHONPATH=str(tmp_path))
    assert said == "True True [1]\n[]\n"

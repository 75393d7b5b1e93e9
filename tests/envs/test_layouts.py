"""One class, in each of the ways that users bring it."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import gril_jax as gril
from gril_jax import envs
from gril_jax.functional import Mdp

STATES, RATES = 5, [0.2, 0.5, 0.4]


def branches(rate, xp=np):
    waiting, serve = np.arange(STATES)[:, None, None], np.array([0.3, 0.6])[None, :, None]
    fewer, more = serve * (1 - rate), (1 - serve) * rate
    probs = xp.concatenate([fewer, 1 - fewer - more, more], axis=-1)
    return Mdp(probs, np.clip(waiting + np.array([-1, 0, 1]), 0, STATES - 1), -waiting - 4 * serve)


def listed(rate, state, action):
    rows = (x[state, action].tolist() for x in np.broadcast_arrays(*branches(rate)))
    return [(p, after, reward, after) for p, after, reward in zip(*rows, strict=True)]


PROBS, AFTER, PAID = map(
    np.array, zip(*(np.broadcast_arrays(*branches(x)) for x in RATES), strict=True)
)
DENSE, REWARDS = np.einsum("msab,msabt->msat", PROBS, np.eye(STATES)[AFTER]), PAID[0, ..., 0]
WAYS = {
    "branches": lambda: envs.mdps(probs=PROBS, next_state=AFTER[0], rewards=PAID[0], start=1),
    "by member": lambda: envs.mdps(probs=PROBS, next_state=AFTER, rewards=PAID, start=1),
    "sparse": lambda: envs.mdps(
        [[sparse.coo_matrix(x[:, a]) for a in range(2)] for x in DENSE], REWARDS, start=1
    ),
    "model": lambda: envs.from_model(lambda rate: branches(rate, jnp), RATES, start=1),
    "function": lambda: envs.from_function(listed, RATES, start=1, actions=2),
}


def assert_same_class(first, second):
    for x, y in zip(first.form.definition(), second.form.definition(), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-14)


@pytest.mark.parametrize("way", WAYS)
def test_each_way_gives_the_dense_class(way):
    made = WAYS[way]()
    assert_same_class(made, envs.mdps(DENSE, REWARDS, start=1))
    assert_same_class(made, envs.mdps(**{k: x for k, x in made.recipe.items() if k != "kind"}))


@pytest.mark.parametrize("matrix", [sparse.csr_matrix, sparse.coo_array, sparse.lil_matrix])
@pytest.mark.parametrize("moves", ["dense", "sparse", "branches"])
def test_sparse_arguments_give_the_dense_class(matrix, moves):
    def by_action(table):
        return [matrix(table[:, a]) for a in range(2)]

    given = {
        "dense": {"transitions": DENSE},
        "sparse": {"transitions": list(map(by_action, DENSE))},
        "branches": {"probs": PROBS, "next_state": AFTER[0]},
    }[moves]
    rest = {"allowed": np.tri(5, 2), "start": [0.5, 0, 0.5, 0, 0], "prior": [1, 0, 2]}
    given |= {key: matrix(np.atleast_2d(value)) for key, value in rest.items()}
    paid = np.random.default_rng(0).integers(3, size=DENSE.shape)
    for rewards, dense in [
        (matrix(REWARDS), REWARDS),
        (list(map(matrix, paid[..., 0])), paid[..., 0]),
        (by_action(paid[0]), paid[:1]),
        (np.array(by_action(paid[0]), object), paid[:1]),
        (list(map(by_action, paid)), paid),
    ]:
        made = envs.mdps(rewards=rewards, **given)
        assert_same_class(made, envs.mdps(DENSE, dense, **rest))
        assert_same_class(made, envs.mdps(**{k: x for k, x in made.recipe.items() if k != "kind"}))


def test_one_member_needs_no_axis():
    one = envs.mdps(DENSE[:1], REWARDS)
    assert_same_class(one, envs.mdps(DENSE[0], REWARDS))
    assert_same_class(one, envs.mdps(probs=PROBS[0], next_state=AFTER[0], rewards=REWARDS))
    assert_same_class(one, envs.mdps([sparse.csr_array(DENSE[0, :, a]) for a in range(2)], REWARDS))
    assert_same_class(envs.bandits([[0.1, 0.2]]), envs.bandits([0.1, 0.2]))


def test_a_function_whose_percept_hides_the_state_gives_machines():
    def step(rate, state, action):
        return [(rate, "on", 0, 1 - state), (1 - rate, "off", state, state)]

    assert envs.from_function(step, [0.1], start=0, actions=1).form.name == "machines"


def test_a_function_that_knows_only_its_members_own_states_gives_machines():
    def step(last, state, action):
        assert state <= last
        return [(1, min(state + 1, last), 0, min(state + 1, last))]

    assert envs.from_function(step, [1, 2], start=0, actions=1).form.name == "machines"


def unequal_states(rate):
    return Mdp(jnp.ones((2, 1, 1)), jnp.zeros((3, 1, 1), int), jnp.zeros((1, 1, 1)))


def many_rewards(rate, state, action):
    return [(1, None, float(rate + state // 2), (state + 1) % 1000)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: envs.mdps(DENSE[0].swapaxes(0, 1), REWARDS), r"write transitions.swapaxes"),
        (lambda: envs.mdps(probs=PROBS, rewards=REWARDS), "probs with next_state"),
        (
            lambda: envs.mdps(probs=PROBS, next_state=AFTER[0] + 1, rewards=REWARDS),
            r"next_state\[3, 0, 2\] is 5",
        ),
        (
            lambda: envs.mdps([[sparse.eye(2), sparse.eye(3)]], [[0]]),
            r"transitions\[0\]\[1\] has shape",
        ),
        (
            lambda: envs.mdps(DENSE, REWARDS, allowed=np.eye(5, 2)),
            "state 2 with no action. Write a terminal",
        ),
        (
            lambda: envs.mdps([[[[0, 1]], [[0, 0]]]], [[0]]),
            "state 1 under action 0.*terminal state",
        ),
        (lambda: envs.mdps([sparse.eye(2, k=1)], [[0]]), "state 1 under action 0.*terminal state"),
        (lambda: envs.mdps(DENSE, [sparse.eye(5)] * 3), r"= \(1, 3, 5\), and the class has"),
        (lambda: envs.from_function(lambda *_: [], [0], start=0, actions=1), "terminal state"),
        (lambda: envs.mdps(DENSE, sparse.eye(5)), r"rewards has shape \[5, 5\]"),
        (lambda: envs.mdps(DENSE, REWARDS, allowed=[[1, 1]]), r"allowed has shape \[1, 2\]"),
        (lambda: envs.from_model(lambda rate: rate, RATES), "must give a gril.functional.Mdp"),
        (lambda: envs.from_model(float, RATES), "use jax.numpy"),
        (lambda: envs.from_model(lambda x: Mdp(x, x, x), RATES), r"each must be \[S, A, B\]"),
        (lambda: envs.from_model(unequal_states, RATES), r"each must be \[S, A, B\]"),
        (lambda: envs.from_model(lambda x: branches(3 * x, jnp), RATES), r"the model: probs\[1, "),
        (
            lambda: envs.from_function(many_rewards, np.arange(32) / 32, start=0, actions=1),
            "the largest factor is the pairs of percept and reward",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(gril.InputError, match=message):
        make()


@pytest.mark.parametrize(
    "text",
    [
        'arm,ctr\nZoë,0.12\nplain,0.07\n"bold, red",0.2\n',
        "\ufeffArm;CTR\r\nZoë;0,12\r\nplain;0,07\r\nbold, red;0,2\r\n;\r\n",
        'CTR\n\n, arm , ctr ,\n0,Zoë,12%\n\n1, plain,7 %\n2,"bold, red","20,0%"',
        "sep=\t\nn\tarm\tctr\n1\tZoë\t1.2E-1\n2\tplain\t.07\nn\tarm\tctr\n3\tbold, red\t+0.20\n",
    ],
)
def test_a_spreadsheet(text, tmp_path):
    (path := tmp_path / "arms.csv").write_bytes(text.encode())
    made = envs.bandits(path=path, column="ctr")
    assert made.recipe["means"].tolist() == [[0.12, 0.07, 0.2]]
    assert made.labels["action"] == ["Zoë", "plain", "bold, red"]


def test_a_lone_column_with_decimal_commas(tmp_path):
    (path := tmp_path / "arms.csv").write_text("ctr\n0,12\n0,5\n")
    assert envs.bandits(path=path, column="ctr").recipe["means"].tolist() == [[0.12, 0.5]]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,12%\nb,0.5", "row 3: the rate '0.5' has no % sign"),
        ("a,0,12", "row 2 has more cells"),
        ("a,12", "row 2: the rate is '12'"),
        ("a,0.1\nb,", "row 3: the rate is ''"),
        ("a,0.1\nTotal,0.1", "row 3, .* looks like a total"),
        ("", "no row under"),
    ],
)
def test_an_ambiguous_cell(rows, message, tmp_path):
    (path := tmp_path / "arms.csv").write_text(f"arm,ctr\n{rows}")
    with pytest.raises(gril.InputError, match=message):
        envs.bandits(path=path, column="ctr")


def sheet(tmp_path, rows):
    """`rows` are parted by bars, and their last cells are the rates."""
    lines = rows.split("|")
    (path := tmp_path / "arms.csv").write_text(
        "\n".join(["x;" * lines[0].count(";") + "ctr", *lines])
    )
    return envs.bandits(path=path, column="ctr")


ADS = "red;1000;12;1.2%|blue;3000;24;0.8%|green;1000;14;1.4%"


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (f"{ADS}|Gesamtergebnis;5000;50;1.0%", 5),
        (f"{ADS}|;5000;50;1.0%", 5),
        (f"合計;5000;50;1.0%|{ADS}", 2),
        (f"{ADS}|Zwischensumme;5000;50;1.0%|pink;700;7;1.0%", 5),
        ("a;100;1;1%|b;100;3;3%|X;200;4;2%|c;100;5;5%|d;100;7;7%|Y;200;12;6%|e;9;0;0%", 4),
        ("b;3000;24;0.8%|Σ;5000;50;1.0%|a;1000;12;1.2%|c;1000;14;1.4%", 3),
        (f"{ADS}|;2000;20;1.0%", 5),
        ("a;100;1;1%|X;100;1;1%|c;100;5;5%|d;100;7;7%|Y;200;12;6%|Z;300;13;4.3%", 6),
        ("a;1,200;$3.50;1%|b;800;$1,000.25;2%|Σ;2,000;$1,003.75;1.4%", 4),
        ("a;1.200;3,5 €;1%|b;800;1.000,25 €;2%|Σ;2.000;1.003,75 €;1,4%", 4),
        ("a;1 200 000;1%|b;800 000;2%|Σ;2 000 000;1,4%", 4),
        ("a;12;1.2%|b;24;0.8%|Σ;36;0.9%", 4),
        ("a;1.2%|b;0.8%|c;1.4%|;1.0%", 5),
    ],
)
def test_a_row_of_totals_is_refused(rows, line, tmp_path):
    with pytest.raises(gril.InputError, match=f"row {line}, .* looks like a total"):
        sheet(tmp_path, rows)


@pytest.mark.parametrize(
    "rows",
    [
        "a;0.1|b;0.2|c;0.3",
        "a;0.1|b;0.2|c;0.3|d;0.6",
        "a;0.1|b;0.3|c;0.2|d;0.2",
        "1;0.1|2;0.2|3;0.3",
        "0.12|0.07|0.22|0.41",
        "a;1000;10;1%|b;1000;20;2%|c;1000;30;3%",
        "a;1000;12;1.2%|b;1000;14;1.4%|c;2000;27;1.4%",
        "a;1000;1.2%|b;2000;0.8%|c;3000;1.1%",
        "a;100;1;1%|b;100;1;1%|c;100;1;1%|d;100;1;1%",
        f"{ADS}|Total Recall;2000;20;1.0%",
    ],
)
def test_an_arm_that_matches_some_sum_by_chance_is_kept(rows, tmp_path):
    assert sheet(tmp_path, rows).form.actions == rows.count("|") + 1


def log(tmp_path, text, **keys):
    (path := tmp_path / "log.csv").write_text(text.replace("|", "\n"))
    return envs.bandits(path=path, column="click", **keys)


VISITS = [("v10", 1), ("v2", 0), ("v2", 1), ("v10", 1), ("v2", 0), ("v2", 0), ("v10", 0)]


@pytest.mark.parametrize(
    ("header", "row", "words", "keys"),
    [
        ("variant,click", "{1},{2}", "01", {}),
        ("user,site,Variant,click", "u{0},shop,{1},{2}", ("FALSE", "True"), {}),
        ("age;variant;click", "{3};{1};{2}", ("no", "yes"), {}),
        ("day,Variant,click", "d{3},{1},{2}", ("0.0", "1.0"), {"arm": "variant"}),
    ],
)
def test_a_log_has_an_arm_for_each_label(header, row, words, keys, tmp_path):
    ages = [20, 20, 40, 30, 30, 60, 200]  # some are the sums of those before
    rows = [row.format(i, arm, words[won], ages[i]) for i, (arm, won) in enumerate(VISITS)]
    with pytest.warns(UserWarning, match=r"2 arms: v2 0.25 \(4 rows\), v10 0.6667 \(3 rows\)"):
        made = log(tmp_path, "|".join([header, *rows]), **keys)
    assert made.recipe["means"].tolist() == [[1 / 4, 2 / 3]]
    assert made.labels["action"] == ["v2", "v10"]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("variant,click|old,0|new,1|old,1|New,1", {}, "row 5 has the arm 'New', and an earlier"),
        ("variant,click|old,0|\xe9,1|old,1|e\u0301,1", {}, "Spell them alike"),
        ("city,variant,click|x,A,0|x,B,1|y,A,1|y,B,1", {}, "repeat are 'city', 'variant'"),
        ("user,group,click|a,1,0|b,2,1|c,1,1", {}, "repeat are 'group'"),
        ("user,click|" + "|".join(f"u{i},{i % 2}" for i in range(21)), {}, "no column says"),
        ("variant,day,click|A,1,0.1|B,1,0.2|A,2,0.3|B,2,0.2", {}, "'A' has several rows"),
        ("variant,click|A,0|,1|A,1|B,0", {}, "row 3 has nothing under 'variant'"),
        ("variant,click|A,0|A,1|B,1|Total,2", {}, "row 5, .* looks like a total"),
        ("variant,click|A,0|A,1", {"arm": "varient"}, "did you mean 'variant'"),
        ("variant,click|A,0|A,1", {"arm": "click"}, "arm must head the arms' labels"),
    ],
)
def test_a_log_that_could_mean_two_things(text, keys, message, tmp_path):
    with pytest.raises(gril.InputError, match=message):
        log(tmp_path, text, **keys)


@pytest.mark.parametrize(
    ("text", "keys", "names"),
    [
        ("views,click|1200,0.1|950,0.2", {}, None),
        ("views;cost;click|1,200;$3;0.1|950;$4;0.2", {}, None),
        ("no,click|1,0.1|2,0.2", {}, ["1", "2"]),
        ("price,click|9,0.1|15,0.2", {"arm": "price"}, ["9", "15"]),
    ],
)
def test_counts_do_not_name_the_arms(text, keys, names, tmp_path):
    assert log(tmp_path, text, **keys).labels.get("action") == names

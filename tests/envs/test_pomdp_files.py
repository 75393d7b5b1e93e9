import contextlib
import gzip
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gril_jax as gril
from gril_jax import InputError, envs
from gril_jax.envs._files._cassandra import read, stacked
from tests.support import random_mdps, random_pomdps

PUBLIC = Path(__file__).parents[3] / "shared" / "pomdp"
HEAD = "discount: 0.9\nstates: cold start-warm R\nactions: wait T\nobservations: dim lit\n"
WHOLE = (
    HEAD
    + """values: cost  # é
start exclude: cold
T: * identity
T: T : cold reset
T : T : 1 uniform
T:T:R:R 0 T:T:R:cold 1.
O: * uniform
O: wait : *
  1 0
O: wait : R : dim .25  O: wait : 2 : lit 7.5e-1
R: * : * : * : * 3
R: T : cold
  0 -.5  # zeros override too
  1 2
  3 4
R: wait : R : * -1 +2
"""
)


def parsed(tmp_path, text, name="a.pomdp", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return as_arrays(tmp_path / name)


def as_arrays(path):
    file = read(path)
    arrays = {name: x[0] for name, x in stacked([file], by_name=False).items()}
    return SimpleNamespace(**file._asdict() | arrays)


@pytest.mark.parametrize(
    ("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "latin-1")]
)
def test_every_kind_of_statement(tmp_path, ending, encoding):
    model = parsed(tmp_path, WHOLE.replace("\n", ending), encoding=encoding)
    assert (model.discount, model.costs, model.start.tolist()) == (0.9, True, [0, 0.5, 0.5])
    np.testing.assert_array_equal(model.transitions[:, 0], np.eye(3))
    np.testing.assert_allclose(model.transitions[:, 1], [[0, 0.5, 0.5], [1 / 3] * 3, [1, 0, 0]])
    assert model.observations.tolist() == [[[1, 0], [1, 0], [0.25, 0.75]], [[0.5, 0.5]] * 3]
    costs = np.full((3, 2, 3, 2), 3.0)
    costs[0, 1], costs[2, 0] = [[0, -0.5], [1, 2], [3, 4]], [-1, 2]
    np.testing.assert_array_equal(model.rewards, -costs)


@pytest.mark.parametrize(
    ("start", "law"),
    [
        ("", [1, 1, 1]),
        ("start: uniform", [1, 1, 1]),
        ("start: 0 1 0", [0, 1, 0]),
        ("start: 0.50002 0.5 0", [0.50002, 0.5, 0]),
        ("start: 2", [0, 0, 1]),
        ("start: start-warm", [0, 1, 0]),
        ("start: cold R", [1, 0, 1]),
        ("start include: 0 R", [1, 0, 1]),
    ],
)
def test_each_way_to_start(tmp_path, start, law):
    model = parsed(tmp_path, f"{start}\nvalues: rewards {HEAD} T: * identity O: * uniform")
    np.testing.assert_allclose(model.start, np.divide(law, sum(law)))
    assert not model.rewards.any()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEAD + "T: wait : hot uniform", "line 5: unknown state 'hot'"),
        (HEAD + "T: 2 uniform", "line 5: the action is 2"),
        (HEAD + "T: * uniform\nT: T : R 0.3 0.3 0\nO: * uniform", "line 6: T: T : R sums to 0.6"),
        (HEAD + "T: wait uniform\nO: * uniform", "line 6: .* T: T : cold was never given"),
        (HEAD + "T: wait : cold 1 0", "line 5: T: has 2 numbers, and needs 3"),
        (HEAD + "T: wait : cold -1 1 1", "line 5: a probability.* is -1"),
        (HEAD + "T: wait : cold 1.2.3", "line 5: expected a number"),
        (HEAD + "T: wait : cold 1,0,0", "line 5: found ',0,0'"),
        (HEAD + "R: wait 1", "line 5: R: has 1 fields"),
        (HEAD + "\nOO: wait : cold : cold 1 0", "line 6: OO: is an extension"),
        (HEAD + "T: wait :", "line 5: found the end of the file"),
        (HEAD + "states: 2", "line 5: states was already given on line 2"),
        ("states: a a actions: 1", "'a' twice"),
        ("actions: 1", "without declaring states"),
        ("actions: 9\nstates: 100000", "line 2: .* the limit is"),
    ],
)
def test_errors_give_the_file_the_line_and_the_cause(tmp_path, text, words):
    with pytest.raises(InputError, match=rf"a\.pomdp: .*{words}"):
        parsed(tmp_path, text)


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(WHOLE)),
            st.integers(0, 12),
            st.sampled_from(
                [
                    "",
                    ":",
                    "*",
                    " 9e999 ",
                    "-",
                    "\n",
                    "start:",
                    "T:",
                    "²",
                    "\0",
                    " 7 ",
                    "٣",
                    "uniform",
                ]
            ),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_mangled_files_never_crash(tmp_path_factory, edits):
    text = WHOLE
    for place, length, insert in edits:
        text = text[:place] + insert + text[place + length :]
    with contextlib.suppress(InputError):
        model = parsed(tmp_path_factory.getbasetemp(), text)
        np.testing.assert_allclose(model.transitions.sum(axis=-1), 1)


@given(
    st.integers(0, 10**6), st.sampled_from([(2, 3, 2), (1, 1, 2), (2, 3, 2, 3, 2), (2, 1, 2, 3, 1)])
)
def test_writing_and_reading_gives_the_same_tensors(tmp_path_factory, seed, shape):
    folder = tmp_path_factory.mktemp("files")
    rewards = np.random.default_rng(seed).normal(size=shape).round(seed % 17)
    hidden = envs.pomdps(**random_pomdps(seed, members=2, seen=True)[0] | {"rewards": rewards})
    seen = envs.mdps(
        random_mdps(seed, members=2)[0], rewards[..., 0] if len(shape) > 3 else rewards, start=1
    )
    for made, suffix in ((hidden, "pomdp"), (seen, "mdp")):
        for member in range(2):
            envs.write_pomdp(made, folder / f"m{member}.{suffix}", member=member)
        again = envs.pomdps(files=[folder / f"*.{suffix}"])
        assert again.names == ("m0", "m1")
        for first, second in zip(made.form.definition(), again.form.definition(), strict=True):
            np.testing.assert_array_equal(*np.broadcast_arrays(first, second))


def test_files_are_lined_up_by_name_and_padded(tmp_path):
    body = "T: * uniform O: go : * : lit 1 O: stay : * : dim 1 R: go : * : * : lit 2"
    for name, text in {
        "1.pomdp": "states: 1 actions: stay go observations: dim lit",
        "2.pomdp": "states: 3 actions: go stay observations: lit dim discount: 0.5",
        "3.pomdp": "states: 1 actions: go stay observations: dim lit",
    }.items():
        (tmp_path / name).write_text(f"{text}\n{body}")
    made = envs.pomdps(files=[tmp_path / "?.pomdp"])
    assert made.facts["identical_members"] == [["1.pomdp", "3.pomdp"]]
    run = {"discount": gril.discounts.Geometric(0.9), "steps": 5, "runs": 4, "truth": "each"}
    with pytest.warns(UserWarning, match="own discount, 0.5, is ignored"):
        result = gril.simulate(made, gril.agents.Thompson(), **run).sel(t=5)
    np.testing.assert_allclose(result["total_reward"], 10)
    np.testing.assert_allclose(result["posterior_truth"], 1 / 3)

    (tmp_path / "4.pomdp").write_text((tmp_path / "1.pomdp").read_text().replace("go", "run"))
    with pytest.raises(InputError, match=r"4.pomdp lacks the actions \['go'\] and adds \['run'\]"):
        envs.pomdps(files=[tmp_path / "?.pomdp"])
    assert len(envs.pomdps(files=[tmp_path / "?.pomdp"], match="position")) == 4
    with pytest.raises(InputError, match="no file matches"):
        envs.pomdps(files=[tmp_path / "*.absent"])


def test_mdp_files_that_list_their_states_in_another_order_are_paired_by_name(tmp_path):
    """Both files hold one MDP, which pays for each step in state a. So nothing tells them apart."""
    for name, states in {"one": "a b", "two": "b a"}.items():
        body = "actions: x\nT: x : * : a 1\nR: x : a : * 1"
        (tmp_path / f"{name}.mdp").write_text(f"states: {states}\n{body}")
    made = envs.pomdps(files=[tmp_path / "*.mdp"])
    settings = {"discount": gril.discounts.Geometric(0.5), "steps": 4, "truth": "two"}
    trace = gril.trace(made, gril.agents.Thompson(), **settings)
    np.testing.assert_allclose(trace["posterior"], 0.5)
    assert {made.labels["observation"][x] for x in trace["observation"].values.flat} == {"a"}


def test_costs_are_minimised_and_an_mdp_shows_its_start(tmp_path):
    text = "values: cost discount: 0.5 states: 2 actions: 2 T: * identity "
    text += "R: 0:0:*:* 4 R: 1:1:* 6 R: 1:0:* 1"
    (tmp_path / "a.pomdp").write_text(text)
    found = gril.planning.solve(tmp_path / "a.pomdp")
    assert (found.lower, found.upper) == pytest.approx((1, 1))  # half the starts cost 1 / (1 − 0.5)
    with pytest.raises(InputError, match="--horizon"):
        gril.planning.solve(tmp_path / "a.pomdp", discount=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"observations": None}, "observations is missing"),
        ({"observations": np.full((1, 2, 2, 2), 0.5)}, r"observations has shape \[1, 2, 2, 2\]"),
        ({"rewards": np.zeros((1, 3, 3))}, "rewards has shape"),
        ({"start": [[0.5, 0.5]]}, "start has shape"),
        ({"files": ["a.pomdp"]}, "one or the other"),
        ({"rewards_seen": "no"}, "true or false"),
    ],
)
def test_bad_arrays(change, words):
    with pytest.raises(InputError, match=words):
        envs.pomdps(**random_pomdps(0)[0] | change)


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public files are not part of the project")
def test_a_public_file_reads():
    assert as_arrays(PUBLIC / "hallway2.POMDP").transitions.shape == (92, 5, 92)


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("start: 1 1 1", "line 5: start sums to 3"),
        ("start: 0 0 0", "line 5: start sums to 0"),
        ("start: 1 0", "line 5: start has 2 numbers"),
        ("horizon: 5", "line 5: unknown keyword 'horizon'"),
        ("values: reward horizon : 5", "line 5: unknown keyword 'horizon'"),
        ("T: * identity\nQ: 0 : 0 1", "line 6: unknown keyword 'Q'"),
        ("start include: cold\n R\n\n warm warm", "line 8: unknown state 'warm'"),
        ("start include: 0\n 1\n 7", "line 7: the state is 7"),
        ("T: wait :\n hot : cold 1\nT: wait : hot : R 1", "line 6: unknown state 'hot'"),
    ],
)
def test_an_error_names_the_word_and_its_own_line(tmp_path, more, words):
    with pytest.raises(InputError, match=words):
        parsed(tmp_path, f"{HEAD}{more}\nT: * identity O: * uniform")


def test_a_bad_name_in_a_long_list(tmp_path):
    with pytest.raises(InputError, match="line 3: states has 'a' twice"):
        parsed(tmp_path, "states: a\n b\n a\n c\nactions: 1")


def test_an_mdp_file_starts_in_one_state(tmp_path):
    tables, path = random_mdps(0), tmp_path / "a.mdp"
    envs.write_pomdp(envs.mdps(*tables, start=2), path)
    assert "\nstart: 2\n" in path.read_text()
    with pytest.warns(UserWarning, match="only one state"):
        envs.write_pomdp(envs.mdps(*tables, start=[0.5, 0, 0.5]), path)
    assert read(path).start.tolist() == [0.5, 0, 0.5]


def test_a_random_family_has_no_member_to_write(tmp_path):
    with pytest.raises(InputError, match="it must be a finite class"):
        envs.write_pomdp(envs.random_river_swim(), tmp_path / "a.mdp")


def test_a_row_that_is_rounded_to_four_digits_is_accepted(tmp_path):
    """In float64, eleven times 0.0909 is a little more than the tolerance of 1e-4 below 1."""
    model = parsed(tmp_path, f"states: 11 actions: 1 T: * : * {'0.0909 ' * 11}")
    np.testing.assert_allclose(model.transitions, 1 / 11)
    rows = [(0.0909, percept, 0, 0) for percept in range(11)]
    made = envs.from_function(lambda *_: rows, [0], start=0, actions=1)
    np.testing.assert_allclose(made.form.probs, 1 / 11)


ENTRIES = """states: a b actions: 2 observations: 1 discount: 0.5
O: * : * : 0 1
T: * : a : a 1  # holds for action 1

T: 0 : a : a 0
T: 0 : a : 1 1e0
R: * : b : * : * -.5
T: * : b : b 1
"""


def test_lines_of_single_entries_read_as_other_statements_do(tmp_path):
    (tmp_path / "lines.pomdp").write_text(ENTRIES)
    (tmp_path / "broken.pomdp").write_text(ENTRIES.replace(" : ", " :\n"))  # one word to a line
    with gzip.open(tmp_path / "packed.pomdp.gz", "wt") as file:
        file.write(ENTRIES)
    made = gril.envs.pomdps(files=[tmp_path / "*"])
    assert made.facts["identical_members"] == [["broken", "lines", "packed"]]
    np.testing.assert_array_equal(made.form.transitions[1], [[[0, 1], [0, 1]], np.eye(2)])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0 : a : 1", "0 : c : 1", "line 6: .*state.*c"),
        ("1e0", "1.5", "line 6: a probability is 1.5"),
        ("1e0", "0.5", "line 6: T: 0 : a sums to 0.5"),
        ("b : b 1", "b : b : b 1", "line 8: T: has 4 fields"),
    ],
)
def test_an_error_among_such_lines_gives_its_own(tmp_path, old, new, words):
    (tmp_path / "a.pomdp").write_text(ENTRIES.replace(old, new))
    with pytest.raises(gril.InputError, match=words):
        gril.planning.solve(tmp_path / "a.pomdp")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.pomdp", gzip.compress(ENTRIES.encode()), r"compressed.*ends in \.gz"),
        ("a.gz", ENTRIES.encode(), "not a whole gzip file"),
        ("a.gz", gzip.compress(ENTRIES.encode())[:-20], "not a whole gzip file"),
        ("a.gz", gzip.compress(b" " * 2000), "over 1,000 bytes unpacked"),
        ("a.pomdpx", b'<?xml version="1.0"?>\n<pomdpx>', "does not read POMDPX"),
    ],
    ids=["unnamed", "plain", "cut", "large", "pomdpx"],
)
def test_packed_and_foreign_files_are_named(tmp_path, monkeypatch, name, content, words):
    monkeypatch.setattr("gril_jax._base._limits.FILE_BYTES", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gril.InputError, match=words):
        gril.planning.solve(tmp_path / name)

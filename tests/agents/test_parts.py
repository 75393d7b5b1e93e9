"""Agents, classes and truths combine, and so do the parts of a sampler."""

import cProfile
import dataclasses
import json
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax import _engine, envs
from gril_jax import agents as ag
from gril_jax._experiments._build import AGENTS
from gril_jax._study._execute import prepare
from gril_jax._study._experiment import Experiment
from gril_jax.agents._protocol._preparing import prepared
from gril_jax.discounts import Geometric
from tests.support import Coins, assert_mean, assert_same_runs, classes_of_each_kind, random_mdps

USUAL = Geometric(0.7)


def kernels(result):
    return list(json.loads(result.attrs["details"])["kernels"].values())


def test_the_manuals_table_of_agents_and_classes_is_what_runs():
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text(encoding="utf-8")
    header, _, *rows = re.search(r"## Which agent serves.*?\n(\|.*?)\n\n", page, re.S)[1].split(
        "\n"
    )
    classes, listed = classes_of_each_kind(), {}
    assert [x.strip() for x in header.split("|")[2:-1]] == list(classes)
    for row in rows:
        kinds, *cells = row.split("|")[1:-1]
        listed |= dict.fromkeys(re.findall(r"`(\w+)`", kinds), tuple(map(str.strip, cells)))
    assert listed.keys() == AGENTS.keys()
    for column, made in enumerate(classes.values()):
        serving = ", ".join(sorted(kind for kind, served in listed.items() if served[column]))
        for kind, served in listed.items():
            agent = AGENTS[kind](**{"depth": 1} if kind == "gittins" else {})
            experiment = Experiment.of(made, agent, discount=USUAL, steps=3)
            if served[column]:
                prepare(experiment)
            else:
                with pytest.raises(gril.InputError, match=f"needs .* this class: {serving}$"):
                    prepare(experiment)


class Given(ag.Agent):
    def __init__(self, make):
        self.make = make

    def prepare(self, problem):
        return self.make(problem)


def like_thompson(belief=ag.Members, use=ag.FollowPlan):
    def make(problem):
        members = belief(problem.model, problem.prior)
        return ag.Sampler(members, ag.InEpochs.of(problem), use(problem.plan))

    return Given(make)


def test_the_engines_map_names_the_code_that_runs():
    def run(kernel):
        """The names that are not called. No other test has traced this number of members."""
        rivers, agent = envs.river_swim(members=253), ag.Thompson()
        with cProfile.Profile() as profile:
            gril.simulate(rivers, agent, discount=Geometric(0.9), steps=99, runs=99, kernel=kernel)
        codes = [x.code for x in profile.getstats() if not isinstance(x.code, str)]
        called = {x.co_qualname for x in codes}
        called |= {f"{Path(x.co_filename).stem}.{x.co_name}" for x in codes}
        return set(re.findall(r"`(\w+\.\w+)`", _engine.__doc__)) - called

    plain = {"Members.draw", "Members.learn", "Mdps.step"}
    assert run("auto") == plain | {"_reference.resample_if_due", "_reference.step"}
    assert run("reference") == {"Packed.advance", "Counts.draw", "Counts.absorb", "_packed._follow"}


def test_a_users_sampler_of_the_same_parts_gets_the_fast_walk():
    agents = {"mine": like_thompson(), "thompson": ag.Thompson()}
    result = gril.simulate(envs.river_swim(members=32), agents, discount=Geometric(0.9), steps=200)
    assert kernels(result) == ["packed"] * 2
    assert_same_runs(*(result.sel(agent=x) for x in agents))


def test_no_shortcut_skips_an_override_of_a_part():
    class Deaf(ag.Members):
        def learn(self, knowledge, evidence):
            return knowledge

    class Contrary(ag.FollowPlan):
        def action(self, memory, t, key):
            return 1 - super().action(memory, t, key)

    class Wild(ag.FollowPlan):
        def action(self, memory, t, key):
            return jnp.int32(2)

    made, run = envs.bandits([[1, 0], [0, 1]]), {"discount": Geometric(0.99), "steps": 400}
    agents = {"deaf": like_thompson(belief=Deaf), "contrary": like_thompson(use=Contrary)}
    last = gril.simulate(made, agents, runs=8, checkpoints=[200], **run)
    assert (last["posterior_truth"].sel(agent="deaf") == 0.5).all()
    assert (last["regret"].sel(agent="contrary").diff("t") == 200).all()
    with pytest.raises(gril.InputError, match="it took the action 2"):
        gril.simulate(made, like_thompson(use=Wild), runs=8, **run)


def test_a_users_use_may_read_the_draw():
    class ByDraw(ag.FollowPlan):
        def action(self, memory, t, key):
            return super().action(memory.replace(policy=memory.rho), t, key)

    agents = {"mine": like_thompson(use=ByDraw), "thompson": ag.Thompson()}
    result = gril.simulate(envs.bandits([[0.9, 0.2], [0.3, 0.6]]), agents, discount=USUAL, steps=30)
    assert_same_runs(*(result.sel(agent=x) for x in agents))


def test_a_users_actor_that_says_so_gets_the_fast_walk():
    class Swimmer(ag.Actor):
        def start(self, percept, key):
            return None

        def act(self, memory, t, key):
            return None, 1

        def counting(self):
            return Upstream()

    class Upstream(ag.Counting):
        def action_in(self, memory, state, t, key):
            return 1

        def absorb(self, memory, counts, state, t):
            return None

    made, run = envs.river_swim(members=4), {"steps": 50, "runs": 8}
    fast, plain = (
        gril.simulate(made, Given(lambda _: Swimmer()), kernel=x, **run)
        for x in ("auto", "reference")
    )
    assert kernels(fast) == ["lookups"]
    assert_same_runs(fast, plain)


def test_settings_are_plain_data():
    assert dataclasses.replace(ag.Thompson(), epoch_length=5) == ag.Thompson(epoch_length=5)
    changed = dataclasses.replace(ag.Psrl(reward_prior="beta"), reward_prior="normal_gamma")
    assert changed == ag.Psrl(reward_prior="normal_gamma")
    assert dataclasses.replace(ag.Psrl(), schedule="return") == ag.Psrl(schedule="return")


@pytest.mark.parametrize(
    ("made", "conjugate"),
    [
        (envs.random_bandits(3, beta=4), ag.BetaThompson()),
        (envs.random_gaussian_bandits(3, mean=7), ag.GaussianThompson()),
        (envs.linear_bandits(arms=3, dimension=2), ag.LinearThompson()),
    ],
)
def test_thompson_has_a_familys_exact_posterior(made, conjugate):
    agents = {"thompson": ag.Thompson(epoch_length=1), "conjugate": conjugate}
    result = gril.simulate(made, agents, steps=30, runs=32)
    assert_same_runs(*(result.sel(agent=x) for x in agents))


def test_greedy_on_uniform_arms_stays_with_a_win_and_leaves_a_loss():
    """The first arm's mean is ½. After a win it is ⅔, and after a loss the other arm's is ½."""
    found = gril.simulate(envs.random_bandits(2), ag.Greedy(), steps=2, runs=2**14)
    assert_mean(found["total_reward"], [1 / 2, 1 / 2 + (2 / 3 + 1 / 2) / 2])


def test_beta_thompson_serves_a_users_coins_and_checks_their_rewards():
    run = {"steps": 40, "runs": 4096, "checkpoints": []}
    mine, ours = (
        gril.simulate(made, ag.BetaThompson(), **run)["regret"]
        for made in (envs.custom(Coins(np.array([0.3, 0.6]))), envs.bandits([0.3, 0.6]))
    )
    assert_mean(mine - ours, 0)
    with pytest.raises(gril.InputError, match="got the reward 5; it needs rewards from 0 to 1"):
        gril.simulate(envs.custom(Coins(np.array([0.3, 0.6]), 5.0)), ag.BetaThompson(), **run)


def one_bandit(form, means):
    """The same arms in each form. A step takes one random number, in the same way in all."""
    means = np.array(means)
    coins = np.stack([1 - means, means], -1)
    if form == "machines":
        return envs.machines(coins[:, None], [[[[0]]]], [0, 1])
    if form == "pomdps":
        rewards = np.arange(2.0).reshape(1, 1, 1, 1, 2)
        return envs.pomdps(np.ones((1, 1, 2, 1)), coins[:, :, None], rewards)
    if form == "mdps":  # whose state is the last reward
        return envs.mdps(np.tile(coins[:, None], (1, 2, 1, 1)), np.arange(2.0)[None, None, None])
    return envs.bandits(means)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("bandits", "machines"),
        ("bandits", "pomdps"),
        ("bandits", "mdps"),
        ("machines", "bandits"),
        ("mdps", "machines"),
        ("pomdps", "mdps"),
    ],
)
def test_a_truth_of_another_form_gives_the_same_runs(ours, theirs):
    made, truth = one_bandit(ours, [[0.8, 0.3], [0.2, 0.6]]), [[0.4, 0.7]]
    run = {"discount": USUAL, "steps": 20, "runs": 16}
    apart, alike = (
        gril.simulate(made, ag.Thompson(), truths=one_bandit(x, truth), **run)
        for x in (theirs, ours)
    )
    assert_same_runs(apart, alike, ["posterior_entropy", "refuted"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_listed_class_checks_a_users_truths_as_they_arrive():
    made, run = envs.bandits([[0.8, 0.3], [0.2, 0.6]]), {"discount": USUAL, "steps": 60, "runs": 32}
    result = gril.simulate(
        made, ag.Thompson(), truths=envs.custom(Coins(np.array([0.2, 0.6]))), **run
    )
    assert result["posterior_entropy"].sel(t=60).mean() < 0.1
    with pytest.raises(gril.InputError, match="got the reward 5; no outcome of the class"):
        gril.simulate(made, ag.Thompson(), truths=envs.custom(Coins(np.ones(2), 5.0)), **run)


def test_a_branch_draws_from_the_law_of_rho_under_ties_and_schedules():
    """The mean of the runs' own value gaps is the metric's, which needs no branching."""
    transitions, rewards = random_mdps(4, zeros=0)
    transitions[0, :, 1], rewards[:, :, 1] = transitions[0, :, 0], rewards[:, :, 0]
    made, run = envs.mdps(transitions, rewards), {"discount": Geometric(0.6), "truth": 1}
    for agent in ag.Thompson(epoch_length=4), ag.Thompson(schedule="doubling"), ag.Mdl():
        gaps = gril.measures.value_gaps(made, agent, at=[3], runs=4096, branches=4, **run)
        mean = gril.simulate(made, agent, steps=3, runs=4096, metrics=["value_gap"], **run)
        assert_mean(gaps["value_gap"] - mean["value_gap"].sel(t=[3]), 0, slack=1e-4)


class Constant(gril.agents.Belief):
    means: np.ndarray

    def start(self, key):
        return ()

    def learn(self, knowledge, evidence):
        return knowledge

    def draw(self, knowledge, key):
        return self.means


@pytest.mark.parametrize(
    ("means", "use", "message"),
    [
        ([0, np.nan, 1], gril.agents.BestArm(), "draw has a NaN"),
        ([0.0, 1.0], gril.agents.BestArm(), r"each of the 3 arms; the draw has shape \[2\]"),
        ([[0.0, 1, 2]] * 2, gril.agents.BestArm(), r"the draw has shape \[2, 3\]"),
        ([0.0, 1, 2], gril.agents.TopTwo(0.5), "needs a belief with evidence_against"),
    ],
)
def test_a_belief_that_does_not_fit_its_use_is_refused(means, use, message):
    class Mine(gril.agents.Agent):
        def prepare(self, problem):
            return gril.agents.Sampler(Constant(np.array(means)), gril.agents.EveryStep(), use)

    with pytest.raises(gril.InputError, match=message):
        gril.simulate(gril.envs.bandits([0.2, 0.5, 0.8]), Mine(), steps=3, runs=2)


@dataclasses.dataclass
class Assembled(ag.Agent):
    belief: object
    use: object

    def prepare(self, problem):
        return ag.Sampler(self.belief(problem), ag.EveryStep(), self.use(problem))


def members(problem):
    return ag.Members(problem.model, problem.prior)


def replan(problem):
    return ag.Replan.of(problem, ag.EveryStep(), None)


def test_the_best_arm_of_a_drawn_bandit_is_its_plan():
    """So both uses take the same steps. No arms tie here."""
    agents = {"a": Assembled(members, lambda _: ag.BestArm()), "b": ag.Thompson(epoch_length=1)}
    made = envs.bandits([[0.2, 0.6], [0.7, 0.3], [0.4, 0.5]])
    regret = gril.simulate(made, agents, discount=USUAL, steps=30, runs=32)["regret"]
    np.testing.assert_allclose(regret.sel(agent="a"), regret.sel(agent="b"), atol=1e-12)


@pytest.mark.parametrize(
    "made",
    [
        envs.machines(np.eye(2)[[[[0, 1]], [[1, 0]]],].reshape(2, 1, 2, 2), [[[[0]]]], [0, 1]),
        envs.pomdps(np.ones((2, 1, 2, 1)), np.ones((1, 2, 1, 1)), [[[0, 1]], [[1, 0]]], work=0),
    ],
)
def test_boss_serves_any_class_with_one_state(made):
    """Rewards are certain, so one step tells the truth. It draws again after 1 visit."""
    found = gril.simulate(made, ag.Boss(known=1), discount=USUAL, steps=20, runs=16)
    assert found["total_reward"].sel(t=20).min() >= 19


def test_best_arm_keeps_to_the_arms_that_exist():
    made = envs.mdps(np.ones((1, 1, 3, 1)), [[0, 0, 0]], allowed=[[1, 0, 1]])
    trace = gril.trace(made, Assembled(ag.BetaArms.of, lambda _: ag.BestArm()), steps=40)
    assert set(trace["action"].values.flat) == {0, 2}


@pytest.mark.parametrize(
    ("belief", "use", "words"),
    [
        (members, lambda _: ag.BestArm(), "BestArm needs a bandit"),
        (ag.DirichletMdp.of, lambda _: ag.BestArm(), "BestArm needs a bandit"),
        (members, replan, "Replan needs a belief that draws an MDP"),
        (ag.DirichletMdp.of, lambda x: ag.FollowPlan(x.plan), "FollowPlan needs a belief"),
    ],
)
def test_parts_that_do_not_fit_say_so(belief, use, words):
    with pytest.raises(gril.InputError, match=words):
        gril.simulate(envs.chain(members=2), Assembled(belief, use), discount=USUAL, steps=4)


def test_an_agents_own_needs_are_checked_and_named():
    def few_actions(problem):
        return None if problem.model.actions < 3 else "it needs under 3 actions"

    class Picky(ag.Agent):
        needs = (ag.needs.arms, few_actions)

        def prepare(self, problem):
            return ag.Random().prepare(problem)

    assert gril.simulate(envs.bandits([0.1, 0.2]), Picky(), steps=2, runs=1).sizes["run"] == 1
    with pytest.raises(gril.InputError, match=r"under 3 actions\. These agents serve .* ucb1"):
        gril.simulate(envs.bandits([0.1, 0.2, 0.3]), Picky(), steps=2, runs=1)
    with pytest.raises(gril.InputError, match="it needs a bandit"):
        gril.simulate(envs.chain(members=2), Picky(), steps=2, runs=1)


def test_what_one_agent_asks_of_a_problem_is_not_put_down_to_another():
    problem = ag.Problem(envs.chain(members=2), Geometric(0.5), 9)
    (_, first), (_, second) = (prepared(x, problem) for x in (ag.Thompson(), ag.Random()))
    assert first.discounts and first.notes and first.prior is not None
    assert not second.discounts and not second.notes and second.prior is None

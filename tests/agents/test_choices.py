"""Actions that do not exist, ties, and agents' own priors."""

import jax.numpy as jnp
import numpy as np
import pytest

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax.discounts import Geometric
from gril_jax.gym import MemberEnv
from gril_jax.metrics import Sum
from tests.support import assert_mean, random_mdps

ALLOWED = np.array([[False, True, True], [True, False, True], [False, False, True]])
USUAL = Geometric(0.6)


def constrained():
    transitions, _ = random_mdps(2, members=2, actions=3, zeros=0)
    rewards = np.where(ALLOWED, np.linspace(0.1, 0.9, 9).reshape(3, 3), np.nan)
    return (
        gril.envs.mdps(transitions * ALLOWED[..., None], rewards, allowed=ALLOWED),
        transitions,
        rewards,
    )


def test_no_agent_takes_an_action_that_does_not_exist():
    made, transitions, rewards = constrained()
    agents = [ag.Thompson(), ag.Informed(), ag.Random(), ag.Mdl(), ag.Psrl()]
    agents += [ag.BayesExp(depth=1), ag.Ucrl2(), ag.Optimistic()]
    strays = Sum("strays", lambda step: ~jnp.asarray(ALLOWED)[step.state, step.action])
    run = {"discount": USUAL, "steps": 30, "runs": 64, "truth": 0, "metrics": [strays]}
    result = gril.simulate(made, {x.kind: x for x in agents}, **run).sel(t=30)
    assert (result["strays"] == 0).all()
    value = np.zeros(3)
    for _ in range(30):
        value = np.nanmax(rewards + transitions[0] @ value, axis=-1)
    np.testing.assert_allclose(result["realised_regret"] + result["total_reward"], value[0])


def test_bandit_agents_pull_only_the_arms_that_exist():
    means = np.array([0.9, 0.2, 0.9, 0.5])[None, None, :, None]
    made = gril.envs.mdps(
        probs=np.concatenate([1 - means, means], -1),
        next_state=np.zeros((1, 1, 1), int),
        rewards=[[[0, 1]]],
        allowed=[[0, 1, 0, 1]],
    )
    agents = {"beta": ag.BetaThompson(), "ucb": ag.Ucb1(), "kl": ag.KlUcb()}
    pulls = gril.simulate(made, agents, steps=20, runs=16, metrics=["pulls"])["pulls"]
    assert (pulls.sel(action=[0, 2]) == 0).all()
    assert (pulls.sel(agent=["ucb", "kl"], t=2, action=[1, 3]) == 1).all()


def test_a_users_agent_reads_allowed_and_is_held_to_it():
    class First(ag.Actor):
        def start(self, percept, key):
            return None

        def act(self, memory, t, key):
            return None, 0

    class Mine(ag.Agent):
        def prepare(self, problem):
            np.testing.assert_array_equal(problem.allowed, ALLOWED)
            return First()

    with pytest.raises(
        gril.InputError, match=r"Mine: it took the action 0 .* not allowed in state 0"
    ):
        gril.simulate(constrained()[0], Mine(), steps=5, runs=2)


def test_the_action_mask():
    env = MemberEnv(constrained()[0], steps=9)
    state, info = env.reset(seed=0)
    for _ in range(8):
        np.testing.assert_array_equal(info["action_mask"], ALLOWED[state])
        state, *_, info = env.step(env.action_space.sample(info["action_mask"]))
    with pytest.raises(gril.InputError, match="not allowed"):
        env.step(int(ALLOWED[state].argmin()))


def test_random_ties_treat_symmetric_members_alike():
    made = gril.envs.bandits(0.3 + 0.4 * np.eye(3))
    agents = {"first": ag.Greedy(ties="first"), "greedy": ag.Greedy()}
    agents |= {"mdl": ag.Mdl(bursts=False), "ucb1": ag.Ucb1()}
    run = {"discount": USUAL, "steps": 10, "runs": 3000, "truth": "each"}
    regret = gril.simulate(made, agents, **run)["regret"].sel(t=10)
    apart = regret.sel(truth="2") - regret.sel(truth="0")
    assert apart.sel(agent="first").mean() > 0.5
    assert_mean(apart.drop_sel(agent="first"), 0)


def test_tied_arms_get_equal_shares():
    made = gril.envs.bandits([0.7, 0.2, 0.7])
    agents = {"thompson": ag.Thompson(), "bayes": ag.Bayes(depth=1)}
    pulls = gril.simulate(made, agents, discount=USUAL, steps=10, metrics=["pulls"])["pulls"]
    assert_mean(pulls.sel(t=10), [5, 0, 5])


@pytest.mark.parametrize(
    "kind", [ag.Greedy, ag.Bayes, ag.BayesExp, ag.KnowledgeSeeking, ag.Mdl, ag.Optimistic]
)
def test_an_agents_own_prior(kind, x64):
    problem = ag.Problem(gril.envs.bandits([[0.2, 0.6], [0.6, 0.2]]), USUAL, 5)
    np.testing.assert_allclose(kind(prior=[3, 1]).prepare(problem).prior, [0.75, 0.25])

import json
import math

import jax
import numpy as np
import pytest
from scipy.stats import entropy

import gril_jax as gril
from gril_jax import agents as ag
from gril_jax.discounts import Geometric, Table
from gril_jax.planning import _search
from tests import oracle
from tests.support import assert_mean, random_machines, random_mdps, random_pomdps

PRIOR, GAMMAS = [5, 2, 3], [1, 0.9, 0.5, 0.8]


def tiny(form):
    if form == "mdps":
        (transitions, rewards), start = random_mdps(11, states=2), [0.4, 0.6]
        made = gril.envs.mdps(transitions, rewards, start=start, episode_length=3, prior=PRIOR)
        return made, oracle.mdps(transitions, rewards, start, 3)
    if form == "machines":
        arrays, members = random_machines(4, switch_at=((2,), (3,), (2,)))
        return gril.envs.machines(**arrays, prior=PRIOR), members
    arrays, members = random_pomdps(6, members=3, states=2)
    return gril.envs.pomdps(**arrays, prior=PRIOR), members


def exact_rewards(members, policy, steps):
    each = [oracle.enumerate_runs(members, PRIOR, m, policy, steps) for m in range(3)]
    return {key: np.average([x[key] for x in each], axis=0, weights=PRIOR) for key in each[0]}


@pytest.mark.parametrize("form", ["mdps", "machines", "pomdps"])
def test_planning_agents_match_a_search_over_histories(form, request):
    made, members = tiny(form)

    def reward(t, chance, reward, before, after):
        return GAMMAS[t - 1] * reward

    def information(t, chance, reward, before, after):
        return oracle.entropy(before) - oracle.entropy(after)

    def two(t):
        return min(2, 5 - t)

    bayes = oracle.searcher(members, reward, lambda t: 5 - t)
    pairs = {
        "bayes": (ag.Bayes(precision=1e-10), bayes),
        "greedy": (ag.Greedy(), oracle.searcher(members, reward, lambda t: 1)),
        "seeker": (ag.KnowledgeSeeking(depth=2), oracle.searcher(members, information, two)),
    }
    if form == "machines":
        request.getfixturevalue("optimised")
        pairs["searched"] = ag.Bayes(depth=4), bayes
    if form == "mdps":
        for name, utility in {"square": lambda p: -p, "shannon": lambda p: -math.log(p)}.items():
            policy = oracle.searcher(members, lambda t, p, *_, of=utility: of(p), two)
            pairs[name] = ag.KnowledgeSeeking(utility=name, depth=2), policy
    agents = {label: agent for label, (agent, _) in pairs.items()}
    result = gril.simulate(made, agents, discount=Table(GAMMAS, 0), steps=4, runs=6000)
    for label, (_, policy) in pairs.items():
        exact = exact_rewards(members, policy, 4)
        for metric in ("regret", "posterior_entropy"):
            assert_mean(result[metric].sel(agent=label), exact[metric])
    assert json.loads(result.attrs["details"])["agents"]["bayes"]["bound"] < 1e-8


def test_no_agent_but_informed_has_a_higher_bayes_value():
    made = gril.envs.bandits([[0.5, 0.9], [0.5, 0.1], [0.5, 0.2]])
    names = ["Bayes", "BayesExp", "Greedy", "Informed", "Mdl", "Optimistic", "Thompson"]
    run = {"discount": Geometric(0.8), "steps": 1, "runs": 6000, "metrics": ["value_gap"]}
    agents = {name: getattr(ag, name)() for name in names} | {"BayesExp": ag.BayesExp(depth=1)}
    result = gril.simulate(made, agents, **run)
    assert json.loads(result.attrs["details"])["agents"]["Bayes"]["bound"] < 1e-5
    # The Bayes value is the same mean optimal value for all, less the gap at step 1.
    excess = gril.compare(result, "Bayes").query("metric == 'value_gap'").set_index("agent")
    assert excess["high"].lt(0).to_dict() == {name: name == "Informed" for name in names[1:]}
    assert excess.loc[["Greedy", "Thompson"], "low"].min() > 0


def test_one_step_information_gain(x64):
    means, weights = np.array([[0.2, 0.5], [0.9, 0.5], [1.0, 0.5]]), np.array([0.5, 0.3, 0.2])
    form = jax.device_put(gril.envs.bandits(means).form)
    found = _search.action_values(form, weights, 0, 1, np.ones(1), _search.information)
    laws = np.stack([means, 1 - means])
    exact = entropy(np.einsum("m,ema->ea", weights, laws)) - weights @ entropy(laws)
    np.testing.assert_allclose(found, exact, atol=1e-15)


def test_on_the_needle_only_bayes_stays_safe():
    n, gamma = 5, 0.9
    epsilon = 1 - (1 - gamma**n) / (n * (1 - gamma)) - 0.005  # just below the exact threshold
    agents = {x.kind: x for x in (ag.Bayes(), ag.Thompson(), ag.BayesExp(), ag.KnowledgeSeeking())}
    made = gril.envs.needle(members=n, epsilon=epsilon)
    result = gril.simulate(made, agents, discount=Geometric(gamma), steps=100, runs=4, truth="each")
    last = result.sel(t=100)
    np.testing.assert_allclose(last["total_reward"].sel(agent="bayes"), 100 * (1 - epsilon))
    assert (last["posterior_truth"].drop_sel(agent="bayes") == 1).all()
    late = result["regret"].sel(agent=["thompson", "bayes_exp"]).isel(t=[-2, -1])
    np.testing.assert_allclose(late.diff("t"), 0, atol=1e-9)


def test_mdl_and_optimistic_follow_their_rules():
    transitions, rewards = random_mdps(3, zeros=0)
    members, weights = oracle.mdps(transitions, rewards), oracle.Weights(lambda t: 0.7**t)
    qs = [oracle.optimal_q(member, weights, 120) for member in members]

    def action(m, states, t):
        return oracle.best(qs[m](states[m], t))

    def mdl(left, t, states, posterior):
        begins = 0 if left else 1 / t
        calm = [(1 - begins, action(oracle.best(np.log(posterior)), states, t), 0)] * (not left)
        bursts = [(1, left - 1)] if left else [(begins, math.ceil(math.log2(t)))]
        return calm + [(p / 2, a, rest) for p, rest in bursts for a in range(2)]

    def optimistic(kept, t, states, posterior):
        likelihood = {m: posterior[m] / PRIOR[m] for m in kept or range(3)}
        kept = tuple(m for m, x in likelihood.items() if x >= 0.4 * max(likelihood.values()))
        member = kept[oracle.best(np.array([qs[m](states[m], t).max() for m in kept]))]
        return [(1, action(member, states, t), kept)]

    agents = {"mdl": ag.Mdl(), "optimistic": ag.Optimistic(threshold=0.4)}
    made = gril.envs.mdps(transitions, rewards, prior=PRIOR)
    result = gril.simulate(made, agents, discount=Geometric(0.7), steps=5, runs=40_000)
    for label, policy in (("mdl", mdl), ("optimistic", optimistic)):
        assert_mean(result["regret"].sel(agent=label), exact_rewards(members, policy, 5)["regret"])


def test_a_large_class_is_searched_and_says_so():
    made = gril.envs.gridworld(size=5, theta=1)
    result = gril.simulate(
        made, ag.Bayes(), discount=Geometric(0.95), steps=120, runs=1, truth="each"
    )
    notes = json.loads(result.attrs["details"])["agents"]["bayes"]
    assert (notes["planner"], notes["bound"]) == ("search, not Bayes-optimal", "none")
    assert (result["posterior_truth"].sel(t=120) == 1).all()
    with pytest.raises(gril.InputError, match=r"agents\.bayes: depth is 12"):
        gril.simulate(made, ag.Bayes(depth=12), discount=Geometric(0.95), steps=1)

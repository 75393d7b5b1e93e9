import numpy as np
import pytest

import gril_jax as gril
from gril_jax import InputError, envs
from gril_jax.planning._tabular._planner import TablePlanner
from tests.support import assert_same_runs, random_mdps

COIN = [[[[0.5, 0.5]], [[0.5, 0.5]]]]
PAY = [[0], [1]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"transitions": [[[[0.5, 0.5]], [[0.5, 0.4]]]]}, r"transitions\[0, 1, 0\] sums to 0.9"),
        ({"transitions": [[[[1.5, -0.5]], [[0.5, 0.5]]]]}, r"transitions\[0, 0, 0, 1\] is -0.5"),
        ({"transitions": [[[[0.5, 0.5]], [[1.0]]]]}, "transitions is ragged"),
        ({"transitions": [[[[np.nan, 1]], [[0, 1]]]]}, "nan; it must be finite"),
        ({"transitions": COIN[0][0]}, r"shape \[1, 2\]; it must be \[M, S, A, S\]"),
        ({"transitions": [[[[1.0]], [[1.0]]]]}, r"\[M, S, A, S\] = \[1, 2, 1, 2\]"),
        ({"transitions": np.broadcast_to(0.0, (2**10,) * 4)}, "the limit is 268,435,456"),
        ({"rewards": [[0, 1, 2]]}, r"rewards has shape \[1, 3\]"),
        ({"rewards": [["0"], ["1"]]}, "rewards .* real numbers"),
        ({"rewards": [[np.inf], [0]]}, r"rewards\[0, 0\] is inf"),
        ({"start": 2}, "start is 2; .* 0 to 1"),
        ({"start": True}, "start is True"),
        ({"start": [1.0]}, "start has shape"),
        ({"start": [0.2, 0.2]}, "start sums to 0.4"),
        ({"prior": [1, 1]}, "prior has 2 weights, but there are 1"),
        ({"prior": [0]}, "prior is 0 for every member"),
        ({"prior": [-1]}, r"prior\[0\] is -1"),
        ({"names": ["worst"]}, "cannot be"),
        ({"names": ["12"]}, "all digits"),
        ({"names": ["a\x1b[31m"]}, "must be text"),
        ({"names": "a"}, "must list 1"),
        ({"names": [["a"], "b"]}, "must list 1"),
    ],
)
def test_bad_arrays_are_named(settings, words):
    with pytest.raises(InputError, match=words):
        envs.mdps(**{"transitions": COIN, "rewards": PAY} | settings)


def test_other_bad_classes():
    with pytest.raises(InputError, match=r"means\[0, 1\] is 1.2"):
        envs.bandits([[0.5, 1.2]])
    with pytest.raises(InputError, match="must differ"):
        envs.bandits([[0.5], [0.6]], names=["a", "a"])
    with pytest.raises(InputError, match=r"arm_names\[1\] is 'a', as is arm_names\[0\]"):
        envs.bandits([0.5, 0.6], arm_names=["a", "a"])
    with pytest.raises(InputError, match=r"arm_names\[0\] is {}; it must be text"):
        envs.bandits([0.5, 0.6], arm_names=[{}, {}])
    with pytest.raises(InputError, match="the limit is"):
        envs.river_swim(members=10**6, states=10**4)


def test_rounded_rows_and_any_prior_are_normalised():
    made = envs.mdps([[[[0.3333, 0.3333, 0.3333]]] * 3] * 2, [[0]], prior=[1.5e308, 0.5e308])
    np.testing.assert_allclose(made.form.probs.sum(axis=-1), 1, rtol=1e-15)
    np.testing.assert_allclose(made.prior, [0.75, 0.25])


def test_each_rank_of_rewards_means_the_same():
    transitions, _ = random_mdps(0, members=3, states=3, actions=3)
    paid = np.arange(9.0).reshape(3, 3)
    layouts = (paid, paid[None], np.tile(paid[None, :, :, None], (3, 1, 1, 3)))
    results = [
        gril.simulate(envs.mdps(transitions, rewards), gril.agents.Random(), steps=20, runs=16)
        for rewards in layouts
    ]
    for result in results[1:]:
        assert_same_runs(results[0], result)


def test_a_class_keeps_its_own_copy():
    means = np.array([[0.2, 0.8]])
    made = envs.bandits(means)
    means[:] = 0
    assert made.recipe["means"].tolist() == [[0.2, 0.8]]


@pytest.mark.parametrize("make", [envs.river_swim, envs.chain, envs.needle, envs.trap])
def test_members_of_named_problems_call_for_different_policies(make, x64):
    form = make().form
    np.testing.assert_allclose(form.probs.sum(axis=-1), 1)
    plan, _ = TablePlanner(form, gril.discounts.Geometric(0.95), 1).window(1)
    assert len(np.unique(plan.policy[0], axis=0)) > 1

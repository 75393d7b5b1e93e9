import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr

import gril_jax as gril
from gril_jax.agents import Posterior, Thompson
from gril_jax.agents._protocol import _posterior
from gril_jax.agents._protocol._shortcuts import Conditions
from gril_jax.agents._sampling._members import Counts
from gril_jax.discounts import Geometric
from gril_jax.envs import Percept
from tests.support import random_mdps

ON_A_CPU = Conditions(
    None, cheap_draws=False, refutable=False, well_specified=True, metrics_need_full_state=False
)


@given(st.integers(0, 10**6))
def test_steps_and_counts_both_follow_bayes_rule(seed):
    transitions, rewards = random_mdps(seed, members=4, zeros=0.1)
    rewards = rewards + (np.arange(4) == 3)[:, None, None, None] * np.eye(3, 2)[..., None]
    environments, rng = (
        gril.envs.mdps(transitions, rewards, prior=[1, 2, 3, 4]),
        np.random.default_rng(seed),
    )
    form, exact = environments.form, environments.prior
    with jax.enable_x64(True):
        state, percept = form.reset(0, jax.random.key(0))
        posterior, counts = (
            Posterior.start(form, exact, percept),
            np.zeros(form.kinds.shape, int),
        )
        for t in range(1, 9):
            action = rng.integers(2)
            after, percept = form.step(0, state, t, action, jax.random.key(rng.integers(2**31)))
            posterior = posterior.observe(form, t, action, percept)
            paid = rewards[:, state, action, after] == percept.reward
            exact = exact * transitions[:, state, action, after] * paid
            counts[state, action, percept.outcome] += 1
            state = after
        belief = Counts.of(form, environments.prior, ON_A_CPU)
        at_once = belief.posterior(belief.absorb(belief.start(None), counts), state)
        for found in (posterior, at_once):
            np.testing.assert_allclose(found.weights, exact / exact.sum(), rtol=1e-12, atol=0)


def test_a_member_far_behind_comes_back(x64):
    form = gril.envs.bandits([[0.01], [0.99]]).form
    belief, losses = Counts.of(form, np.ones(2), ON_A_CPU), np.array([[[3000, 0]]])
    seen = belief.absorb(belief.start(None), losses)
    posterior, member = belief.posterior(seen, 0).draw(jax.random.key(0))
    assert member == 0
    assert posterior.log_weights[1] < -10_000
    win = Percept(1, 0, 1.0, 0)
    weights = posterior.log_weights + 2999 * form.update(0, 1, 0, win)[1]
    np.testing.assert_allclose(Posterior(weights, 0).observe(form, 1, 0, win).weights, [0.5, 0.5])
    even = belief.posterior(belief.absorb(seen, losses[..., ::-1]), 0)
    np.testing.assert_allclose(
        even.observe(form, 1, 0, Percept(1, 0, 1.0, 0)).weights, [0.01, 0.99]
    )


def test_a_misspecified_class_is_reported():
    settings = {"discount": Geometric(0.9), "steps": 50, "runs": 8, "truth": 1}
    with pytest.warns(UserWarning, match="misspecified"):
        result = gril.simulate(
            gril.envs.bandits([[0.5] * 2, [0.6] * 2], prior=[1, 0]), Thompson(), **settings
        )
    assert (result["posterior_truth"] == 0).all()
    assert "misspecified" in result.attrs["details"]
    assert (result["refuted"] == 0).all()


@pytest.mark.parametrize("agent", [Thompson(epoch_length=1), Thompson(), gril.agents.Optimistic()])
def test_a_prior_below_the_normal_floats_is_not_zero(agent):
    arms = gril.envs.bandits([[0.001], [0.999]] * np.ones(2), prior=[1, 1e-310])
    result = gril.simulate(arms, agent, discount=Geometric(0.9), steps=300, runs=4, truth=1)
    assert result["posterior_truth"].sel(t=300).min() > 0.99
    with pytest.raises(gril.InputError, match=r"prior\[1\] is 1e-300; .* round to 0"):
        gril.envs.bandits([[0.1], [0.9]], prior=[1e300, 1e-300])


def test_steps_with_plain_keys_are_random(x64):
    """The test of Bayes' rule above relies on that."""
    form = gril.envs.mdps(np.full((1, 3, 1, 3), 1 / 3), np.zeros((3, 1))).form
    assert {int(form.step(0, 0, 1, 0, jax.random.key(i))[0]) for i in range(60)} == {0, 1, 2}


@pytest.mark.parametrize("members", [48, 50, 320])
def test_the_posteriors_metrics_at_any_number_of_members(members):
    """One arm always pays in the truth. After t steps, Bayes' rule weighs a member by meanᵗ."""
    means, steps = np.linspace(0, 1, members), np.array([1, 900])
    made = gril.envs.mdps(
        probs=np.stack([1 - means, means], -1)[:, None, None],
        next_state=np.zeros((1, 1, 1), int),
        rewards=[[[0, 1]]],
    )
    run = {"steps": 900, "checkpoints": steps, "runs": 2, "truth": members - 1}
    with pytest.warns(UserWarning, match="one arm"):
        found = (
            gril.simulate(made, Thompson(), discount=Geometric(0.9), **run).isel(run=0).squeeze()
        )
    weights = means ** steps[:, None] / np.sum(means ** steps[:, None], axis=1, keepdims=True)
    np.testing.assert_allclose(found["posterior_truth"], weights[:, -1], rtol=1e-11)
    np.testing.assert_allclose(found["posterior_entropy"], entr(weights).sum(axis=1), atol=1e-11)


def with_miss_counts(prior):
    return _posterior.with_miss_counts(Posterior(jnp.log(jnp.array(prior)), None))


@pytest.mark.parametrize(
    "edit",
    [
        lambda logs: logs / 2,
        lambda logs: logs.at[0].set(-np.inf),
        lambda logs: jnp.logaddexp(logs, -3.0),  # which revives the refuted member
    ],
)
def test_an_edit_to_the_log_weights_counts_where_all_members_can_be_refuted(edit, x64):
    first, second = jnp.log(jnp.array([[0.9, 0.3, 0.0], [0.2, 0.5, 0.7]]))
    posterior = with_miss_counts([0.5, 0.3, 0.2]).times(first)
    logs = edit(posterior.log_weights)
    found = posterior.replace(log_weights=logs).times(second)
    np.testing.assert_allclose(found.weights, jax.nn.softmax(logs + second), rtol=1e-12)


def test_a_constant_added_to_the_log_weights_does_not_favour_the_last_to_be_refuted(x64):
    first, second = jnp.log(jnp.array([[0.1, 0.0], [0.0, 0.4]]))
    posterior = with_miss_counts([0.5, 0.5]).times(first)
    found = posterior.replace(log_weights=posterior.log_weights + 7).times(second)
    np.testing.assert_allclose(found.weights, [0.2, 0.8], rtol=1e-12)

"""Tuning a prior, against the exact regret of a tiny class."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

import gril_jax as gril
from gril_jax._study._experiment import Experiment
from gril_jax._tuning._tune import GradientEstimator
from gril_jax.agents import Thompson
from gril_jax.agents._sampling._members import Counts, Members
from gril_jax.discounts import Geometric
from tests import oracle


def exact_regrets(means, prior, steps, length):
    members = list(map(oracle.Bandit, means))
    qs = [oracle.optimal_q(member, oracle.Weights(lambda t: 0.5**t), 80) for member in members]
    policy = oracle.thompson(qs, range(1, steps + 1, length))
    each = (oracle.enumerate_runs(members, prior, m, policy, steps) for m in range(len(means)))
    return np.array([found["regret"][-1] for found in each])


@pytest.mark.parametrize("by_counts", [False, True])
def test_the_gradient_matches_finite_differences(by_counts, x64, monkeypatch):
    def specialised(self, sampler, conditions):
        return Counts.of(self.model, self.prior, conditions) if by_counts else self

    monkeypatch.setattr(Members, "specialised", specialised)
    means, logits, runs = [[0.8, 0.3], [0.1, 0.6], [0.5, 0.4]], np.array([0.3, -0.5, 0]), 20_000
    exact = [
        np.subtract(*(exact_regrets(means, softmax(logits + d), 6, 2) for d in (h, -h))) / 2e-4
        for h in 1e-4 * np.eye(3)
    ]
    experiment = Experiment.of(
        gril.envs.bandits(means),
        Thompson(epoch_length=2),
        discount=Geometric(0.5),
        steps=6,
        truth="each",
    )
    found = (
        GradientEstimator(experiment, runs)
        .batch(softmax(logits), range(runs))
        .gradient.reshape(3, runs, 3)
    )
    stderr = found.std(axis=1) / np.sqrt(runs)
    assert stderr.max() < 0.02 * np.abs(exact).max()
    assert np.all(np.abs(found.mean(axis=1) - np.transpose(exact)) < 3 * stderr)


def test_the_worst_regret_nears_the_minimax_without_recompiling():
    means, compiled = [[0.5, 0.45], [0.5, 0.95]], []
    minimax = min(exact_regrets(means, [1 - w, w], 8, 2).max() for w in np.linspace(0.8, 0.98, 19))

    def tuned(iterations):
        run = {"discount": Geometric(0.5), "steps": 8, "objective": "worst", "batch": 1024}
        made, agent = gril.envs.bandits(means), Thompson(epoch_length=2)
        return gril.tune_prior(made, agent, iterations=iterations, **run)

    def listen(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    tuned(1)
    jax.monitoring.register_event_duration_secs_listener(listen)
    found = tuned(60)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert sum(compiled) <= 1  # the optimiser's own update
    before, after = (exact_regrets(means, w, 8, 2).max() for w in ([1, 1], found.agent.prior))
    assert after < 1.1 * minimax < before / 2
    assert found.improved
    assert found.regret["low"]["change"] < after - before < found.regret["high"]["change"]


def test_a_random_family_has_no_prior_to_tune():
    with pytest.raises(gril.InputError, match="finite class"):
        gril.tune_prior(gril.envs.random_bandits(3), discount=Geometric(0.5), steps=8)

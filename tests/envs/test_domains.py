"""The domains of Veness and others (2011). Each expected value is worked out in its test."""

import numpy as np
import pytest

from gril_jax import InputError, envs
from gril_jax.planning._solvers import solver_of


def best_rewards(made):
    """Each member's largest mean reward of a step, in the long run."""
    optimum = solver_of(made).optimum(np.arange(len(made)), np.array([1200, 2400]))
    np.testing.assert_allclose(optimum.total, optimum.upper, rtol=1e-9, atol=1e-9)
    return np.diff(optimum.total, axis=0)[0] / 1200


def test_the_line_maze(x64):
    """With the goal at an end, the walks take 1, 2 or 3 steps. Inside, at best they do too."""
    np.testing.assert_allclose(best_rewards(envs.line_maze(goal=[2, 0])), 0.5)


def test_rock_paper_scissors(x64):
    """Scissors meets rock a third of the time, and paper then wins with probability `bias`."""
    np.testing.assert_allclose(
        best_rewards(envs.rock_paper_scissors(bias=[1, 0.4, 0])), [0.25, 0.1, 0], atol=1e-9
    )


def test_kuhn_poker_has_the_value_of_the_game_against_every_equilibrium(x64):
    np.testing.assert_allclose(best_rewards(envs.kuhn_poker(bluff=[0, 0.7 / 3, 1 / 3])), 1 / 18)


def test_the_cheese_maze(x64):
    """The shortest walks from the ten cells take 39 steps, and two wrong guesses add 2 each."""
    standard, left, right = best_rewards(envs.cheese_maze(cheese=[1, 0, 2]))
    assert standard == pytest.approx((110 - 43) / 43)
    assert left == pytest.approx(right) and left < standard


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: envs.line_maze(goal=4), "goal is 4"),
        (lambda: envs.cheese_maze(cheese=[0, 1.5]), r"cheese\[1\] is 1.5"),
        (lambda: envs.kuhn_poker(bluff=0.5), "bluff is 0.5"),
        (lambda: envs.rock_paper_scissors(bias=[]), "bias"),
    ],
)
def test_bad_keys(make, words):
    with pytest.raises(InputError, match=words):
        make()

import math

import numpy as np
import pytest
from scipy.special import zeta

from gril_jax import InputError
from gril_jax.discounts import Epsilon, ExpSqrt, Finite, Geometric, Periodic, Power, Table
from gril_jax.discounts._epochs import Epochs
from tests.oracle import Weights


def exp_sqrt(t):
    return math.exp(-math.sqrt(t)) / math.sqrt(t)


def table(t):
    return [3, 0, 2, 1][t - 1] if t <= 4 else 0.8 ** (t - 4)


TERMS = [
    (Geometric(0.9), lambda t: 0.9**t),
    (ExpSqrt(), exp_sqrt),
    (Power(9), lambda t: t**-9.0),
    (Finite(37), lambda t: float(t <= 37)),
    (Table([3, 0, 2, 1], 0.8), table),
    (Table([3, 0, 2, 1], 0), lambda t: table(t) * (t <= 4)),
    (Periodic(Geometric(0.9), [1, 0, 2.5]), lambda t: 0.9**t * [1, 0, 2.5][(t - 1) % 3]),
    (Periodic(ExpSqrt(), [0, 1]), lambda t: exp_sqrt(t) * (t % 2 == 0)),
    (Periodic(Power(9), [1, 5, 2]), lambda t: t**-9.0 * [1, 5, 2][(t - 1) % 3]),
    (Periodic(Finite(37), [1, 0, 0, 4]), lambda t: (t <= 37) * [1, 0, 0, 4][(t - 1) % 4]),
    (Periodic(Table([3, 0, 2, 1], 0.8), [1, 2, 7]), lambda t: table(t) * [1, 2, 7][(t - 1) % 3]),
]


@pytest.mark.parametrize(("discount", "gamma"), TERMS)
def test_ratios_horizons_and_epochs_match_plain_sums(discount, gamma):
    exact, t = Weights(gamma, 20_000), np.arange(1, 201)
    np.testing.assert_allclose(discount.weight(t), [exact.weight(k) for k in t], rtol=1e-12)
    ratios = [exact.tail[k + 7] / exact.tail[k] if exact.tail[k] else 0 for k in t]
    np.testing.assert_allclose(discount.remaining(t, 7), ratios, rtol=1e-12)
    for epsilon in (0.5, 0.03):
        assert discount.horizon(t, epsilon).tolist() == [exact.horizon(k, epsilon) for k in t]
    steps, epochs = exact.resampling_steps(1000), Epochs.of(discount, Epsilon(), 1000)
    assert epochs.count(1000) == len(steps)
    assert epochs.starts(len(steps)) == steps


@pytest.mark.parametrize(
    ("discount", "t", "epsilon", "horizon"),  # from direct sums of the series
    [
        (Geometric(0.5), 1, 0.125, 3),
        (Geometric(0.1), 10**9, 1e-3, 3),
        (ExpSqrt(), 1, 0.5, 2),
        (ExpSqrt(), 100, 0.1, 52),
        (ExpSqrt(), 10_000, 0.01, 943),
        (ExpSqrt(), 100_000, 0.001, 4417),
        (Power(2), 1, 0.1, 6),
        (Power(2), 100, 0.1, 896),
        (Power(2), 1000, 0.5, 1000),
        (Power(1.01), 10, 1e-6, 2**52),
    ],
)
def test_known_horizons(discount, t, epsilon, horizon):
    assert discount.horizon(t, epsilon) == horizon


def test_known_resampling_steps():
    assert Epochs.of(Geometric(0.9), Epsilon(), 200).starts(7) == [1, 8, 25, 47, 72, 99, 128]
    assert Epochs.of(ExpSqrt(), Epsilon(), 400).starts(9) == [1, 3, 9, 23, 50, 95, 162, 255, 378]
    # The integral in place of the sum would give 44.
    assert Epochs.of(ExpSqrt(), lambda t: 1 / t, 50).starts(5)[-1] == 43


def test_weights_far_from_the_start():
    assert ExpSqrt().weight(1) == pytest.approx(0.38783770, abs=1e-8)
    assert Geometric(0.9).weight(10**9) == pytest.approx(0.1, rel=1e-14)
    for t in (3, 600, 10**7):
        assert Power(1.1).weight(t) == pytest.approx(t**-1.1 / zeta(1.1, t), rel=1e-13)
    for t in (70_000, 10**7):
        later = np.arange(t, t + 400_000)
        terms = np.exp(-(later - t) / (np.sqrt(later) + math.sqrt(t))) * np.sqrt(t / later)
        assert ExpSqrt().weight(t) == pytest.approx(1 / terms.sum(), rel=1e-13)


@pytest.mark.parametrize(
    ("discount", "met"),
    [
        (Geometric(0.9), "abc"),
        (ExpSqrt(), "abc"),
        (Power(2), "ab"),
        (Finite(5), "bc"),
        (Table([1, 2], 0.5), "ac"),
        (Table([2, 1], 0), "bc"),
        (Periodic(Geometric(0.9), [1, 0]), "c"),
        (Periodic(Geometric(0.9), [1, 2]), "ac"),
        (Periodic(Geometric(0.4), [1, 2]), "abc"),
        (Periodic(ExpSqrt(), [1, 1.001]), "ac"),
    ],
)
def test_assumptions(discount, met):
    assert tuple(discount.assumptions) == tuple(name in met for name in "abc")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Geometric(1), r"gamma is 1.*\(0, 1\)"),
        (lambda: Geometric("0.9"), "gamma is '0.9'"),
        (lambda: Power(1), "exponent"),
        (lambda: Finite(2.5), "lifetime"),
        (lambda: Table([0, 0], 0.5), "values"),
        (lambda: Table([1, -1], 0.5), r"values\[1\]"),
        (lambda: Periodic(Finite(1), [0, 1]), "factors"),
        (lambda: Periodic(0.9, [1]), "base"),
        (lambda: Epsilon(scale=0), "scale"),
        (lambda: Epochs.of(Geometric(0.9), lambda t: 0.5 - t / 10, 50), r"epsilon\(5\) is 0"),
        (lambda: Geometric(0.9).weight(0), "t"),
    ],
)
def test_bad_settings(make, words):
    with pytest.raises(InputError, match=words):
        make()

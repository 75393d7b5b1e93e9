import jax
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax._core import _random, _weighted

pytestmark = pytest.mark.usefixtures("x64")


def keys(number, t=1):
    streams = _random.streams(0, np.array([0]), np.arange(number))
    return jax.vmap(lambda stream: _random.key_for(stream, _random.Purpose.ACT, t))(streams)


def test_mix_gives_splitmix64():
    # The first outputs of SplitMix64 from the seed 0, as Java's SplittableRandom gives them.
    words = _random.mix(np.arange(1, 3, dtype=np.uint64) * _random._GOLDEN)
    assert words.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_neighbouring_steps_and_runs_are_independent():
    first, second = (np.asarray(jax.vmap(_random.bits)(keys(200_000, t))) >> 28 for t in (1, 2))
    for pairs in (16 * first + second, 16 * first[::2] + first[1::2]):
        assert stats.chisquare(np.bincount(pairs, minlength=256)).pvalue > 1e-3


@pytest.mark.parametrize("size", [1, 3, 4, 7, 16, 37, 300, 5000])
def test_draws_follow_their_law_and_skip_zeros(size):
    rng = np.random.default_rng(size)
    probs = rng.uniform(1, 3, size) * (np.arange(size) % 3 == 1 if size > 1 else 1)
    probs /= probs.sum()
    logs = np.log(probs / probs.max(), out=np.full(size, -np.inf), where=probs > 0)
    draws = (
        lambda key: _random.draw_outcome(key, _random.thresholds(probs)),
        lambda key: _weighted.draw_member(key, jax.numpy.asarray(logs)),
    )
    for draw in draws:
        counts = np.bincount(jax.jit(jax.vmap(draw))(keys(40_000)), minlength=size)
        assert counts[probs == 0].sum() == 0
        if np.count_nonzero(probs) > 1:
            assert stats.chisquare(counts[probs > 0], 40_000 * probs[probs > 0]).pvalue > 1e-3


@pytest.mark.parametrize(("size", "rows"), [(1, 1), (5, 3), (37, 16), (300, 2), (1024, 4)])
def test_a_draw_from_counts_is_the_draw_from_their_log_weights(size, rows, optimised):
    """The counts are in the hundreds of millions, where float32 would be tens of nats out."""
    rng = np.random.default_rng(size)
    table = np.log(rng.random((rows, 1))) + 1e-8 * rng.normal(size=(rows, size))
    prior = np.where(np.arange(size) % 3 == 1, -np.inf, rng.normal(size=size))
    counts = rng.integers(10**8, size=(500, rows), dtype=np.int32)
    logs = prior + counts @ table
    plain = jax.jit(jax.vmap(_weighted.draw_member))(keys(500), logs - logs.max(1, keepdims=True))
    draw = jax.jit(jax.vmap(_weighted.draw_given_counts, (0, None, 0, None)))
    np.testing.assert_array_equal(draw(keys(500), prior, counts, table), plain)


@pytest.mark.parametrize(("word", "outcome"), [(0, 1), (2**64 - 1, 3)])
def test_extreme_bits_never_draw_an_impossible_outcome(word, outcome):
    probs, key = np.array([0, 0.1, 0, 0.9, 0, 0]), _random.Hashed(jax.numpy.uint64(word))
    assert _random.draw_outcome(key, _random.thresholds(probs)) == outcome
    assert _random.draw_outcome(key, _random.cumulative(probs)) == outcome
    assert _weighted.draw_member(key, jax.numpy.log(probs / 0.9)) == outcome


@pytest.mark.parametrize("rare", [1e-10, 1e-14])
def test_a_rare_outcome_has_its_own_share_of_the_numbers(rare):
    form = gril.envs.bandits([[rare, 0.5]]).form
    for share, reward in ((0.8 * rare, 1), (1.2 * rare, 0)):
        key = _random.Hashed(jax.numpy.uint64(2**64 - int(share * 2**64)))
        assert form.step(0, 0, 1, 0, key)[1].reward == reward
    assert gril.envs.bandits([[1e-3, 0.5]]).form.cuts.dtype == np.uint32  # which is quicker


KEYS = {
    "typed": jax.random.key,
    "raw": jax.random.PRNGKey,
    "rbg": lambda i: jax.random.key(i, impl="rbg"),
}


@pytest.mark.parametrize("wide", [True, False])
@pytest.mark.parametrize("make", KEYS.values(), ids=KEYS)
def test_public_draws_are_right_for_any_key(make, wide):
    arms = gril.envs.bandits([[0.3, 1e-9]]).form
    episodes = gril.envs.mdps(
        np.eye(2)[None, :, None], [[0], [0]], start=[0.8, 0.2], episode_length=1
    )
    tiger = gril.envs.tiger(members=1).form

    def events(seed):
        key, logs = make(seed), jax.numpy.log(jax.numpy.array([0.01, 0.99]))
        world, _ = tiger.reset(0, key)
        return [
            gril.agents.Posterior(logs, 0).draw(key)[1] == 0,
            arms.step(0, 0, 1, 0, key)[1].reward == 1,
            episodes.form.step(0, 0, 1, 0, key)[0] == 1,
            world.state == 1,
            tiger.step(0, world._replace(state=0), 1, 0, key)[1].observation == 0,
            tiger.world_of(jax.numpy.array([[0.9, 0.1]]), 0, key).state == 1,
        ]

    with jax.enable_x64(wide):
        counts = np.sum(jax.jit(jax.vmap(events))(np.arange(20_000)), axis=1)
    for count, chance in zip(counts, [0.01, 0.3, 0.2, 0.5, 0.85, 0.1], strict=True):
        assert stats.binomtest(int(count), 20_000, chance).pvalue > 1e-4

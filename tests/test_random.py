import jax
import numpy as np
import pytest
from scipy import stats

import gril_jax as gril
from gril_jax._fast import _random, _weighted
from gril_jax._fast._counted import GroupedLogs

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


def test_two_runs_at_two_steps_are_independent():
    """The four keys XOR to 0, so this fails if the hash is too nearly linear."""
    first, second = (np.asarray(jax.vmap(_random.bits)(keys(400_000, t))) for t in (1, 2))
    four = (first ^ second).reshape(2, -1)
    for shift in (0, 12, 24):
        counts = np.bincount((four[0] ^ four[1]) >> shift & 255, minlength=256)
        assert stats.chisquare(counts).pvalue > 1e-3


def test_a_bare_key_draws_what_its_jax_key_draws():
    stream, purpose = jax.numpy.uint64(0xFEDCBA9876543210), _random.Purpose.ENVIRONMENT
    for draw in (_random.bits, _random.uniform):
        expected = draw(_random.key_for(stream, purpose, 7))
        assert draw(_random.noise_for(stream, 7)) == expected
        assert draw(_random.BareKey.of(stream).at(purpose, 7)) == expected


def counted(size, rows, spread):
    """The counts are in the hundreds of millions, where float32 would be tens of nats out.

    With a large `spread`, most members are hopeless, and other ones in other runs.
    """
    rng = np.random.default_rng(size)
    table = np.log(rng.random((rows, 1))) + spread * rng.normal(size=(rows, size))
    prior = np.where(np.arange(size) % 3 == 1, -np.inf, rng.normal(size=size))
    counts = rng.integers(10**8, size=(500, rows), dtype=np.int32)
    logs = prior + counts @ table
    return GroupedLogs.of(prior, table), counts, logs - logs.max(1, keepdims=True)


@pytest.mark.parametrize(
    "case",
    [(1, 1, 1e-8), (5, 3, 1e-8), (37, 16, 1e-8), (300, 2, 1e-8), (300, 2, 1e-6), (1024, 4, 1e-8)],
)
def test_a_draw_from_counts_is_the_draw_from_their_log_weights(case, optimised):
    grouped, counts, logs = counted(*case)
    plain = jax.jit(jax.vmap(_weighted.draw_member))(keys(500), logs)
    draw = jax.jit(jax.vmap(GroupedLogs.draw, (None, 0, 0)))
    np.testing.assert_array_equal(draw(grouped, counts, keys(500)), plain)


def test_the_entropy_from_counts_does_not_depend_on_the_other_runs():
    grouped, counts, logs = counted(300, 2, 1e-6)
    entropy = jax.jit(jax.vmap(lambda own: grouped.weight_sums(own).entropy))
    together = entropy(counts)
    # Log-weights near 10⁸ are rounded by 10⁻⁸.
    np.testing.assert_allclose(together, stats.entropy(np.exp(logs), axis=1), atol=1e-6)
    assert together.max() > 0.5
    for run in range(20):
        assert entropy(counts[[run] * 500])[run] == together[run]


def key_with(word, monkeypatch):
    """A key whose random bits are these."""
    monkeypatch.setattr(_random, "word_of", lambda key: jax.numpy.uint64(word))
    monkeypatch.setattr(_random, "bits", lambda key: jax.numpy.uint32(word >> 32))
    return jax.random.key(0)


@pytest.mark.parametrize(("word", "outcome"), [(0, 1), (2**64 - 1, 3)])
def test_extreme_bits_never_draw_an_impossible_outcome(word, outcome, monkeypatch):
    probs, key = np.array([0, 0.1, 0, 0.9, 0, 0]), key_with(word, monkeypatch)
    assert _random.draw_outcome(key, _random.thresholds(probs)) == outcome
    assert _random.draw_outcome(key, _random.cumulative(probs)) == outcome
    assert _weighted.draw_member(key, jax.numpy.log(probs / 0.9)) == outcome


@pytest.mark.parametrize("rare", [1e-10, 1e-14])
def test_a_rare_outcome_has_its_own_share_of_the_numbers(rare, monkeypatch):
    form = gril.envs.bandits([[rare, 0.5]]).form
    for share, reward in ((0.8 * rare, 1), (1.2 * rare, 0)):
        key = key_with(2**64 - int(share * 2**64), monkeypatch)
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

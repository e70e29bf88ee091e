"""Random draws follow their distributions, and no layout changes them."""

import numpy as np
import pytest
from scipy import stats

import autodist as ad
import autodist.torch as torch

COUNT = 6000
WEIGHTS = np.array([0.5, 0, 3, 1.5, 0, 5])
CONTINUOUS = {
    "uniform_": (lambda x: x.uniform_(-1, 3), stats.uniform(-1, 4)),
    "normal_": (lambda x: x.normal_(2, 3), stats.norm(2, 3)),
    "log_normal_": (lambda x: x.log_normal_(1, 0.5), stats.lognorm(0.5, scale=np.e)),
    "exponential_": (lambda x: x.exponential_(4), stats.expon(scale=0.25)),
    "cauchy_": (lambda x: x.cauchy_(1, 2), stats.cauchy(1, 2)),
    "normal": (lambda x: torch.normal(x + 1, x + 2), stats.norm(1, 2)),
    "rand_like": (torch.rand_like, stats.uniform()),
    "randn_like": (torch.randn_like, stats.norm()),
}


def rows_of(x):
    return x[:, None] + torch.tensor(WEIGHTS)


def second_draws():
    """The chance of each category to come second, without replacement."""
    p = WEIGHTS / WEIGHTS.sum()
    return p * ((p / (1 - p)).sum() - p / (1 - p))


DISCRETE = {
    "bernoulli": (lambda x: (x + 0.3).bernoulli(), [0.7, 0.3]),
    "bernoulli_": (lambda x: x.bernoulli_(0.9), [0.1, 0.9]),
    "random_": (lambda x: x.random_(1, 3), [0, 0.5, 0.5]),
    "randint_like": (lambda x: torch.randint_like(x, 4), [0.25] * 4),
    "geometric_": (lambda x: x.geometric_(0.6).clamp(max=3), [0, 0.6, 0.24, 0.16]),
    "one draw": (lambda x: rows_of(x).multinomial(1)[:, 0], WEIGHTS / 10),
    "second draw": (lambda x: rows_of(x).multinomial(2)[:, 1], second_draws()),
    "replaced draw": (lambda x: rows_of(x).multinomial(3, True)[:, 2], WEIGHTS / 10),
}


def drawn(function):
    """A draw on one rank, which three ranks must repeat bit for bit."""

    def main():
        torch.manual_seed(5)
        x = torch.zeros(COUNT, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)])
        y = function(x)
        assert y.placements == [ad.Shard(0)]
        return y.numpy()

    (plain,) = ad.testing.simulate(main, 1)
    np.testing.assert_array_equal(ad.testing.simulate(main, 3)[2], plain)
    return plain


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_follow_their_distribution(name):
    function, distribution = CONTINUOUS[name]
    assert stats.kstest(drawn(function), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_draws_follow_their_distribution(name):
    function, chances = DISCRETE[name]
    counts, expected = np.bincount(drawn(function).astype(int)), np.array(chances) * COUNT
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_one_draw_from_a_cut_vocabulary_does_not_gather_it():
    def main():
        torch.manual_seed(1)
        weights = torch.rand(2, 3000, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(1)])
        with ad.debug.CommDebugMode() as comm:
            ids = torch.multinomial(weights, 1)
        assert comm.get_comm_bytes() < 100
        return ids.tolist()

    assert ad.testing.simulate(main, 3)[0] == ad.testing.simulate(main, 1)[0]


def test_randperm_gives_each_order_equally_often_on_any_layout():
    def main():
        torch.manual_seed(1)
        return torch.randperm(50, mesh=ad.init_mesh(x=-1), placements=[ad.Shard(0)]).tolist()

    order = ad.testing.simulate(main, 3)[1]
    assert sorted(order) == list(range(50)) and [order] == ad.testing.simulate(main, 1)
    torch.manual_seed(0)
    _, counts = np.unique(
        [torch.randperm(3).tolist() for _ in range(300)], axis=0, return_counts=True
    )
    assert len(counts) == 6 and stats.chisquare(counts).pvalue > 1e-3


def test_a_generator_is_a_stream_apart_from_the_global_one():
    torch.manual_seed(3)
    expected = [torch.randn(4).tolist() for _ in range(3)]
    generator = torch.Generator().manual_seed(3)
    torch.manual_seed(3)
    assert torch.randn(4, generator=generator).tolist() == expected[0]
    state = generator.get_state()
    assert torch.empty(4).normal_(generator=generator).tolist() == expected[1]
    assert torch.randn(4).tolist() == expected[0]
    torch.set_rng_state(state)
    assert torch.randn(4).tolist() == expected[1] and torch.initial_seed() == 3


def test_a_captured_function_draws_afresh_and_refuses_a_generator():
    def draw(x, generator=None):
        return torch.multinomial(x, 3, generator=generator) + torch.randperm(3)

    x, static = torch.ones(40), ad.to_static(draw)
    torch.manual_seed(0)
    expected = [draw(x).tolist() for _ in range(3)]
    torch.manual_seed(0)
    assert [static(x).tolist() for _ in range(3)] == expected
    with pytest.raises(NotImplementedError, match="inside to_static"):
        ad.to_static(lambda x: draw(x, torch.Generator()))(x)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("not negative", lambda: torch.tensor([1.0, -1]).multinomial(1)),
        ("finite", lambda: torch.tensor([1.0, np.nan]).multinomial(1)),
        ("all zeros", lambda: torch.tensor([[1.0, 1], [0, 0]]).multinomial(1)),
        ("all zeros", lambda: torch.zeros(2).multinomial(2, True)),
        ("replacement=True", lambda: torch.ones(2).multinomial(3)),
        ("between 0 and 1", lambda: torch.tensor([0.5, 1.5]).bernoulli()),
        ("std must not", lambda: torch.normal(0.0, -torch.ones(2))),
    ],
)
def test_impossible_probabilities_raise(message, call):
    with pytest.raises(ValueError, match=message):
        call()

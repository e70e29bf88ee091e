"""Layers and options that ModuleInfo leaves out, against PyTorch on random layouts."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import autodist as ad
from autodist import Shard, nn
from autodist.nn import functional as F
from autodist.nn.utils import parametrize, rnn
from tests.support.module_info import Reference

RNG = np.random.default_rng(0)


def real(*shape):
    return torch.tensor(RNG.normal(size=shape), requires_grad=True)


IDS = torch.tensor([[1, 4, 4], [0, 2, 1], [2, 2, 2], [5, 1, 3]])
STARTS = torch.tensor([0, 3, 3, 6, 9])
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)
X = real(3, 4, 6)


class Doubling:
    def forward(self, x):
        return 2 * x.tanh()


def parametrised_twice(nn):
    layer, kind = nn.Linear(6, 2), type("Doubling", (Doubling, nn.Module), {})
    nn.utils.parametrize.register_parametrization(layer, "weight", kind())
    return nn.utils.parametrizations.spectral_norm(layer)


def chunked_here_only(library):
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=3) if library is nn else None
    return library.LinearCrossEntropyLoss(3, 6, bias=True, ignore_index=2, options=options)


CASES = {
    "all ignored": (lambda nn: nn.CrossEntropyLoss(ignore_index=2), [real(3, 4), IDS[2]]),
    "chunks": (chunked_here_only, [real(4, 3), IDS[:, 0]]),
    "bags of rows": (lambda nn: nn.EmbeddingBag(6, 3, mode="max", padding_idx=2), [IDS]),
    "bags of runs": (lambda nn: nn.EmbeddingBag(6, 3, padding_idx=2), [IDS.flatten(), STARTS]),
    "largest of runs": (lambda nn: nn.EmbeddingBag(6, 3, mode="max"), [IDS.flatten(), STARTS]),
    "weighted bags": (
        lambda nn: nn.EmbeddingBag(6, 3, mode="sum", include_last_offset=True),
        [IDS.flatten()[:9], STARTS, real(9)],
    ),
    "max_norm": (lambda nn: nn.Embedding(7, 3, -2, max_norm=0.9, norm_type=3), [IDS]),
    "by frequency": (lambda nn: nn.Embedding(7, 3, scale_grad_by_freq=True), [IDS]),
    "cosine": (lambda nn: nn.CosineSimilarity(-1), [X, real(4, 1)]),
    "distance": (lambda nn: nn.PairwiseDistance(3, keepdim=True), [X, real(6)]),
    "triplets": (lambda nn: nn.TripletMarginLoss(swap=True), [real(5, 2) for _ in range(3)]),
    "old flags": (lambda nn: nn.MSELoss(size_average=False), [X, real(3, 4, 6)]),
    "cell batch": (lambda nn: nn.LSTMCell(6, 2, bias=False), [real(5, 6)]),
    "unsorted packing": (
        lambda nn: nn.LSTM(6, 3, 2, bidirectional=True, proj_size=2),
        [pack_padded_sequence(X, [2, 4, 1], True, False), (real(4, 3, 2), real(4, 3, 3))],
    ),
    "other widths": (
        lambda nn: nn.MultiheadAttention(6, 2, kdim=3, vdim=5, add_bias_kv=True),
        [X, real(2, 4, 3), real(2, 4, 5), real(4, 2), True, real(8, 3, 2), False],
    ),
    "causal": (
        lambda nn: nn.MultiheadAttention(6, 3, batch_first=True),
        [X, X, X, None, False, CAUSAL, True, True],
    ),
    "weight_norm": (lambda nn: nn.utils.weight_norm(nn.Conv1d(4, 3, 2), dim=1), [X]),
    "whole weight_norm": (lambda nn: nn.utils.weight_norm(nn.GRU(6, 2), "weight_hh_l0", None), [X]),
    # Along the first or last dim, PyTorch's second derivative takes the norms for constants.
    "new weight_norm": (
        lambda nn: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 3, 2), dim=1),
        [X],
    ),
    "spectral_norm": (
        lambda nn: nn.utils.spectral_norm(nn.ConvTranspose1d(4, 3, 2), "weight", 2),
        [X],
    ),
    "two parametrizations": (parametrised_twice, [X]),
}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:size_average")
@pytest.mark.parametrize("name", CASES)
def test_a_layer_agrees_with_pytorch(name):
    build, args = CASES[name]
    torch.manual_seed(0)
    order = 1 if isinstance(build(torch.nn), torch.nn.EmbeddingBag) else 2  # as far as PyTorch goes
    for training in (True, False) if "spectral" in name or "two" in name else (True,):
        Reference(build, args, training=training, order=order).compare(name, 1)


def test_packing_and_padding_agree_with_pytorch_and_keep_the_batch_cut():
    lengths, theirs = [2, 4, 1], torch.nn.utils.rnn
    packed = theirs.pack_padded_sequence(X.detach(), lengths, True, False)
    padded, _ = theirs.pad_packed_sequence(packed, padding_value=-1, total_length=5)

    def main():
        x = ad.shard_tensor(X.detach().numpy(), ad.init_mesh(dp=2), [Shard(0)])
        ours = rnn.pack_padded_sequence(x, lengths, True, False)
        assert [each.tolist() for each in ours] == [each.tolist() for each in packed]
        again, found = rnn.pad_packed_sequence(ours, padding_value=-1, total_length=5)
        assert (again.tolist(), found.tolist()) == (padded.tolist(), lengths)
        assert (ours.data.placements, again.placements) == ([Shard(0)], [Shard(1)])
        rows = rnn.unpack_sequence(rnn.pack_sequence(rnn.unpad_sequence(again, found), False))
        left = theirs.pad_sequence(theirs.unpack_sequence(packed), True, 7, "left")
        assert rnn.pad_sequence(rows, True, 7, "left").tolist() == left.tolist()

    ad.testing.simulate(main, 2)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@pytest.mark.parametrize("new", [False, True])
def test_removing_a_norm_keeps_the_weight_that_it_gave(name, new):
    layer = getattr(nn.utils.parametrizations if new else nn.utils, name)(nn.Linear(3, 2))
    nn.init.normal_(list(layer.parameters())[1])
    layer(ad.ones(3))
    expected = layer.eval()(ad.ones(3)).numpy()
    if new:
        parametrize.remove_parametrizations(layer, "weight")
    else:
        getattr(nn.utils, f"remove_{name}")(layer)
    assert sorted(layer.state_dict()) == ["bias", "weight"] and type(layer) is nn.Linear
    np.testing.assert_allclose(layer.train()(ad.ones(3)).numpy(), expected, 1e-6)


def test_a_parametrised_weight_can_be_assigned_and_cached():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 1))
    layer.weight = ad.to_tensor([[3.0, 4.0]])
    assert layer.parametrizations.weight.original0.tolist() == [[5]]
    with parametrize.cached():
        assert layer.weight is layer.weight
    assert layer.weight is not layer.weight and not hasattr(nn.Linear, "weight")


@pytest.mark.parametrize(
    ("name", "shape", "args"), [("eye_", (3, 5), []), ("dirac_", (6, 2, 3, 4), [2])]
)
def test_a_fixed_initialiser_agrees_with_pytorch(name, shape, args):
    def main():
        x = ad.ones(shape, mesh=ad.init_mesh(x=2), placements=[Shard(0)])
        return getattr(nn.init, name)(x, *args).tolist()

    expected = getattr(torch.nn.init, name)(torch.ones(shape), *args).tolist()
    assert ad.testing.simulate(main, 2) == [expected] * 2


def test_orthogonal_and_sparse_values_are_the_same_on_any_layout():
    def main():
        def blank(*shape):
            return ad.zeros(shape, mesh=ad.init_mesh(x=-1), placements=[Shard(0)])

        wide, tall = nn.init.orthogonal_(blank(3, 2, 4), 2), nn.init.orthogonal_(blank(5, 2))
        return [x.numpy() for x in (wide.reshape(3, 8), tall, nn.init.sparse_(blank(10, 6), 0.25))]

    wide, tall, sparse = ad.testing.simulate(main, 1)[0]
    np.testing.assert_equal(ad.testing.simulate(main, 3)[2], [wide, tall, sparse])
    np.testing.assert_allclose(wide @ wide.T, 4 * np.eye(3), atol=1e-5)
    np.testing.assert_allclose(tall.T @ tall, np.eye(2), atol=1e-5)
    assert (sparse == 0).sum(0).tolist() == [3] * 6 and len(np.unique(sparse == 0, axis=1).T) > 1


def test_an_initialiser_draws_from_its_generator():
    from autodist.torch import Generator

    first, second = (
        nn.init.kaiming_uniform_(ad.zeros((2, 3)), generator=Generator().manual_seed(3)).tolist()
        for _ in range(2)
    )
    assert first == second != nn.init.kaiming_uniform_(ad.zeros((2, 3))).tolist()


def test_clipping_by_value_sees_the_whole_gradient_and_keeps_its_layout():
    def main():
        mesh = ad.init_mesh(dp=2)
        layer = ad.parallel.parallelize(nn.Linear(3, 1, bias=False), mesh)
        x = ad.shard_tensor([[5.0, 0.75, -3.0], [-4.5, 0.75, 1.0]], mesh, [Shard(0)])
        with ad.no_sync():
            layer(x).sum().backward()
        nn.utils.clip_grad_value_(layer.parameters(), 1)
        return layer.weight.grad.tolist(), layer.weight.grad.placements

    assert ad.testing.simulate(main, 2) == [([[0.5, 1, -1]], [ad.Replicate()])] * 2


def test_a_target_that_lacks_leading_dims_is_repeated_with_a_warning():
    with pytest.warns(UserWarning, match="one is repeated"):
        assert F.l1_loss([[1.0, 2.0], [3.0, 4.0]], [[1.0, 2.0]]).item() == 1


def test_dim_means_axis_in_a_loss():
    logits = X.detach().numpy()
    expected = torch.nn.functional.cross_entropy(X.mT, IDS.T).item()
    assert nn.CrossEntropyLoss(dim=-1)(logits, IDS.T.numpy()).item() == pytest.approx(expected)


ONES = np.ones((4, 2, 3), "float32")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.LSTM(3, 2)(ONES, ad.ones((1, 2, 2))), r"give \(1, 2, 2\) and \(1, 2, 2\)"),
        (lambda: nn.GRU(2, 2)(ONES), r"expected \(time, batch, 2\)"),
        (lambda: nn.RNNCell(3, 2)(ONES[0], ad.ones((1, 2))), "hx has shape"),
        (lambda: nn.MultiheadAttention(3, 2), "multiple"),
        (lambda: nn.MultiheadAttention(3, 1)(ONES, ONES, ONES, ONES[0] > 0), r"expected \(2, 4\)"),
        (lambda: nn.MultiheadAttention(3, 1)(ONES, ONES, ONES, np.ones((2, 4), int)), "bools"),
        (lambda: rnn.pack_padded_sequence(ONES, [1, 2]), "enforce_sorted=False"),
        (lambda: rnn.pack_padded_sequence(ONES, [5, 2]), "from 1 to"),
        (lambda: F.embedding_bag([0, 1], ONES[0]), "offsets"),
        (lambda: F.mse_loss(ONES[0, :, :1], ONES[0, :, 0]), "make them equal"),
        (lambda: F.binary_cross_entropy(ONES, ONES[0]), "make them equal"),
        (lambda: nn.Linear(2, 2).to("gpu"), "'cpu', 'cuda'"),
        (lambda: F.embedding_bag([0, 1, 1], ONES[0], [1, 2]), "start at 0"),
        (lambda: F.embedding_bag([0, 1, 1], ONES[0], [0, 2, 1]), "never fall"),
        (lambda: nn.MSELoss("sum"), "write reduction="),
        (lambda: nn.utils.weight_norm(nn.Linear(2, 2), "wait"), "no parameter 'wait'"),
        (lambda: nn.Linear(2, 2).to(ad.int32), "floating-point"),
    ],
)
def test_bad_input_gets_an_error_that_names_the_fix(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("runs", [False, True])
def test_a_bags_maximum_may_be_infinite_or_nan(runs):
    table = np.array([[9, 9, 9], [-np.inf, 1, 2], [-np.inf, np.nan, 5], [-np.inf, 3, 5]])
    ids = np.array([[0, 1, 2, 3], [3, 0, 0, 1]])
    weight = nn.Parameter(table)
    given = (ids.ravel(), weight, [0, 4]) if runs else (ids, weight)
    tops = F.embedding_bag(*given, mode="max", padding_idx=0)
    tops.sum().backward()
    expected, winners = np.zeros((2, 3)), np.zeros_like(table)
    for bag, row in enumerate(ids):
        kept = row[row != 0]
        expected[bag] = table[kept].max(0)
        winners[kept[table[kept].argmax(0)], range(3)] += 1
    np.testing.assert_array_equal(tops.numpy(), expected)
    np.testing.assert_array_equal(weight.grad.numpy(), winners)

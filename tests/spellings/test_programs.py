"""Lines of ordinary PyTorch code give the same results under both imports."""

import numpy as np
import pytest
import torch as pytorch

import autodist as ad
import autodist.torch
from tests.support import peers

pytestmark = pytest.mark.usefixtures("pytorch_dialect")

RNG = np.random.default_rng(0)
ARRAYS = [RNG.normal(size=(5, 4, 3)), RNG.uniform(0.1, 0.9, size=(4, 3))]

# `x` is (5, 4, 3), and `p` is (4, 3) with values between 0 and 1.
DIFFERENTIABLE = """
x.view(x.size(0), -1).t().contiguous().unflatten(0, (2, -1)).permute(2, 0, 1).flatten(1).sin()
x.transpose(1, -1).unsqueeze(-1).expand(-1, -1, -1, 2).squeeze().movedim(0, 2) ** 2
torch.cat([torch.zeros(0, dtype=x.dtype), *x.chunk(3)[::-1]], axis=0).exp()
[piece.cos() for piece in (*x.split(2), *x.split([1, 3], dim=1), *x.tensor_split(3), *p.unbind(1))]
x.narrow(0, -3, 2).select(2, 1).repeat(2, 1, 2).flip(0, 1).roll((1, 2), (1, 2)).rot90(3).exp()
x.unfold(0, 2, 2) ** 2, x.flatten().unfold(0, 20, 7) ** 2, x.as_strided((3, 2), (7, 2), 1) ** 2
*(x * x).max(dim=0), *(x * x).min(1, True), torch.max(x, p) ** 2, x.max(p) ** 2, x.max() ** 2
x.std(dim=0), x.var(1, False, True), x.var(0, correction=2), *torch.std_mean(x, (0, 2))
x.sum(0, True) ** 2, x.mean(dim=(0, 1), keepdim=True) ** 2, x.logsumexp(0), p.prod(dim=0)
x.logcumsumexp(0), x.cumsum(0) ** 2, p.cumprod(0), *(x * x).cummax(0), *(x * x).cummin(1)
x.softmax(0), x.log_softmax(dim=-1), torch.trapezoid(x * x, p), p.cov(), p.corrcoef()
x.erf(), x.erfc(), p.erfinv(), torch.special.ndtri(p), torch.special.log_ndtr(x), x.i0()
x.lgamma(), x.digamma(), p.polygamma(2), torch.special.i1e(x), torch.special.erfcx(x)
p.logit(0.2), x.xlogy(p), p.rsqrt(), x.sinc(), x.fmod(p) ** 2, torch.special.entr(p)
x.lerp(p, p), x.addcmul(p, x, value=2), x.addcdiv(x, p), x.sub(p, alpha=3) ** 2
x.clamp(-p, 0.5 + 0 * p) ** 2, x.where(x > p, 0) ** 2, x.div(p, rounding_mode="trunc") * x
(x * 1).add_(p).sigmoid_(), (x * 1).clamp_(min=0).pow(2), (x * 1).copy_(p).sin(), (x * 1).zero_()
(x * 1).unsqueeze_(0).transpose_(0, 1).sin(), torch.zeros_like(x).copy_(x).sin()
""".strip().splitlines()

PLAIN = """
torch.ones(3) * 2, torch.zeros((2, 0)), torch.full((2,), 7), torch.eye(2, 3), torch.ones(size=(1,))
torch.arange(3), torch.arange(0, 1, 0.25), torch.arange(end=2), torch.linspace(0, 1, 3, dtype=float)
torch.tensor([[1, 2]]), torch.tensor(1.5), torch.tensor(np.ones(2)), torch.as_tensor([True])
torch.Tensor([0.0]), torch.LongTensor([1.5]), torch.Tensor(2, 3).shape, torch.Tensor().shape
torch.Tensor(x.size()).shape, torch.tensor([x[0, 0, 0], x[0, 0, 1]]), x.new_tensor([1]), x.new([2])
x.new_zeros(2, 1), x.new_ones((2,), dtype=torch.long), x.new_full((1,), 3), torch.ones_like(x).int()
x.size(), x.size(-1), x.size()[1:].numel(), x.dim(), x.numel(), x.stride(), x.element_size()
x.device.type, x.is_cuda, x.is_floating_point(), x.type(), x.long().type(), x.is_leaf, x.grad_fn
isinstance(x, torch.Tensor), isinstance(x, torch.DoubleTensor), isinstance(x, torch.LongTensor)
isinstance(torch.nn.Parameter(x), torch.Tensor), isinstance(x.shape, torch.Size), torch.is_tensor(1)
x.to(torch.float16), x.to("cpu", torch.int32), x.to(p.float()), x.to(device=x.device) is x
x.type(torch.FloatTensor), x.type("torch.LongTensor"), x.type_as(p.half()), x.to(x, copy=True) is x
x.float().mul(p[0, 0]), torch.add(x.int(), p[0, 0]), torch.where(x > 0, x.half(), p[0, 0])
(x > 0).sum(), (x > 0).byte().sum(dim=0), (x > 0).cumsum(0), x.float().mean(dtype=torch.float64)
torch.where(p > 0.5), x.argmax(1), x.argmin(dim=0, keepdim=True), (x > 0).any(dim=(0, 1))
torch.allclose(x, x + 1e-9), torch.equal(x, x + 1), x.isclose(x.round(decimals=1), atol=0.02)
torch.add(x, 1, out=torch.zeros_like(x)), torch.sum(x, axis=0, keepdims=True), x.softmax(axis=0)
torch.finfo(torch.half).tiny, torch.finfo().resolution, torch.iinfo(torch.int8).min, torch.pi
torch.hann_window(5), torch.hamming_window(4, False), torch.blackman_window(1), torch.hann_window(0)
torch.bartlett_window(6), torch.kaiser_window(5, True, 3.0), torch.hamming_window(1)
torch.embedding(p, torch.tensor([3, 0])), torch.dropout(x, 0.5, False), torch.layer_norm(x, (3,))
torch.batch_norm(p, p[0], p[1], None, None, True, 0.1, 1e-5, False), torch.relu_(x * 1)
torch.instance_norm(x, p[:, 0], None, None, None, True, 0.1, 1e-5, False), torch.conv1d(x, x)
torch.autograd.Variable(x, requires_grad=True).is_leaf, torch.cosine_similarity(x, p, dim=-1)
x[1, 2, 0].item() in x, 9 in x, p.H, p.mH, p.real, p.nbytes
torch.jit.is_scripting(), torch.jit.is_tracing()
torch.exp(x, out=x.new_empty(0)), torch.clamp_(x * 1, 0, 1), torch.zero_(x * 1)
torch.promote_types(torch.int64, torch.half) == torch.half, torch.can_cast(torch.half, torch.int8)
torch.tensor([1, torch.nan]).half().nanmean(), torch.arange(4).bfloat16().sinc().float().round()
torch.tensor([2, -1, 1, 3]).pow(torch.tensor([-1, -3, -2, 2])), torch.tensor([-7, 7]).fmod(3)
""".strip().splitlines()

# Each line writes into something that is taken from `p`.
WRITES = """
p.t().reshape(-1).zero_(); p.t().flatten()[0] = 9; p[:, 1:].reshape(-1).zero_()
p.t().contiguous().zero_(); p[::2].contiguous().zero_(); p[:1].expand(2, 3).contiguous().zero_()
p[:1].expand(2, 3).reshape(-1).zero_(); p.unfold(1, 2, 1).flatten()[0] = 9; p.expand(1, 4, 3).neg_()
p.reshape(-1)[0] = 9; p[1:].flatten()[1] = 8; p.t().reshape(3, 2, 2)[2, 1] = 7
p[0].contiguous().zero_(); p.view(-1)[3:5].contiguous().neg_(); p.data.contiguous().add_(1)
p.unbind(0)[1].add_(1); p.chunk(2, 1)[1].mul_(2); p.split(1)[0].copy_(torch.ones(3))
p.narrow(1, 1, 2).fill_(3); p.movedim(0, 1)[0].neg_(); torch.add(p[0], 1, out=p[1])
row = p[0]; row.unsqueeze_(0); row.zero_(); other = p.view(2, 6); other.t_(); other[4] = 5
p[0, 0] = p.t().is_contiguous() + 2 * p[1:].is_contiguous() + 4 * sum(p.t()[:, ::2].stride())
""".strip().splitlines()


def evaluated(line, torch, x, p):
    return eval(f"({line})", {"np": np, "torch": torch, "x": x, "p": p})


def plain(value):
    if isinstance(value, ad.Tensor | pytorch.Tensor):
        return value.numpy()
    return [plain(each) for each in value] if isinstance(value, tuple | list) else value


def assert_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-6, strict=True)
    else:
        assert actual == expected


@pytest.mark.parametrize("line", PLAIN)
def test_values_dtypes_and_facts(line):
    expected = evaluated(line, pytorch, *map(pytorch.tensor, ARRAYS))
    actual = evaluated(line, autodist.torch, *(ad.to_tensor(a, device="cpu") for a in ARRAYS))
    assert_same(plain(actual), plain(expected))


@pytest.mark.parametrize("line", WRITES)
def test_a_write_reaches_the_original_exactly_where_it_does_in_pytorch(line):
    expected = pytorch.tensor(ARRAYS[1])
    exec(line, {"torch": pytorch, "p": expected})

    def main():
        p = ad.shard_tensor(ARRAYS[1], ad.init_mesh(x=3), [ad.Shard(0)])
        exec(line, {"torch": autodist.torch, "p": p})
        assert_same(p.numpy(), expected.numpy())

    ad.testing.simulate(main, 3)


@pytest.mark.parametrize("line", DIFFERENTIABLE)
def test_two_orders_of_gradients_on_random_layouts(line):
    expected = peers.by_pytorch(lambda *xs: evaluated(line, pytorch, *xs), ARRAYS)

    def main():
        rng = np.random.default_rng(DIFFERENTIABLE.index(line))
        inputs = peers.scattered(rng, ARRAYS, ad.ProcessMesh([[3, 0], [1, 2]]))
        peers.assert_agrees(
            lambda *xs: evaluated(line, autodist.torch, *xs), inputs, expected, line
        )

    ad.testing.simulate(main, 4)


@pytest.mark.parametrize("line", DIFFERENTIABLE)
def test_replayed_and_on_the_meta_device(line):
    def function(x, p):
        return tuple(peers.as_tuple(evaluated(line, autodist.torch, x, p)))

    captured = ad.to_static(function)
    captured(*(ad.to_tensor(array[::-1]) for array in ARRAYS))
    inputs = [ad.to_tensor(array) for array in ARRAYS]
    expected = function(*inputs)
    assert_same(plain(captured(*inputs)), plain(expected))
    hollow = function(*(x.to("meta") for x in inputs))
    assert [(y.shape, y.dtype) for y in hollow] == [(y.shape, y.dtype) for y in expected]


CORNERS = """
r = torch.max(x, 0, out=(torch.empty(0), torch.empty(0, dtype=torch.long))).indices
r = torch.sub(x.byte(), x.byte().flip(0), alpha=2)
r = torch.isclose(x.long() + 2**40, x.long().flip(0) + 2**40, rtol=0.0, atol=0.0)
r = torch.dist(x.half(), torch.tensor(1.0), 1)
r = x.type(torch.ones(1, dtype=torch.complex64).type()).type("torch.ComplexDoubleTensor")
y = x.requires_grad_() * 2; y.retain_grad(); y.retain_grad(); y.sum().backward(); r = y.grad
y = x.requires_grad_() * 2; y.retain_grad(); y.sum().backward(inputs=[y]); r = y.grad
"""


@pytest.mark.parametrize("line", CORNERS.strip().splitlines())
def test_corners_give_exactly_pytorchs_result(line):
    def result(torch):
        names = {"torch": torch, "x": torch.tensor([[0.0, 1, 7], [3, 1, 6]])}
        exec(line, names)
        return names["r"].numpy()

    np.testing.assert_array_equal(result(autodist.torch), result(pytorch), strict=True)

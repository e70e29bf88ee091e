"""Layers as functions equal PyTorch's, to second order, on any layout and in half precision."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist.nn import functional as F
from tests.support import layouts, samples

RNG = np.random.default_rng(0)


def real(*shape):
    """Values that bfloat16 holds exactly, so that every precision sees the same kinks."""
    return RNG.normal(size=shape).astype(ad.bfloat16).astype(float)


def unit(*shape):
    return RNG.integers(1, 16, shape) / 16


def case(name, *arrays, fixed=(), **settings):
    """`fixed` lists the float arrays that PyTorch gives no gradient."""
    return pytest.param(name, arrays, fixed, settings, id=name)


X, Y, IMAGE = real(5, 4) * 4, real(5, 4), real(2, 4, 7, 5)
X[0] = 0, 40, -40, 6
IDS, CUBE_IDS = np.array([3, 0, -100, 1, 3]), RNG.integers(-1, 4, (3, 2))
Q, K, V = real(2, 4, 3, 2), real(2, 2, 5, 2), real(2, 2, 5, 3)
ALLOWED = RNG.random((2, 1, 3, 5)) < 0.6
ALLOWED[0, 0, 1] = False
ATTENTION = "scaled_dot_product_attention"
CASES = [
    *(case(name, X) for name in ["relu", "relu6", "silu", "mish", "sigmoid", "tanh"]),
    *(case(name, X) for name in ["logsigmoid", "hardswish", "glu", "hardtanh"]),
    case("leaky_relu", X, negative_slope=0.2),
    case("selu", X + 0.5),
    case("elu", X + 0.5, alpha=0.5),
    case("softplus", X, beta=2.0),
    *(case("mse_loss", X, Y, reduction=each) for each in ("mean", "sum", "none")),
    case("l1_loss", X, Y),
    case("smooth_l1_loss", X, Y, beta=2.0),
    case("huber_loss", X, Y, delta=0.5),
    case("binary_cross_entropy", unit(5, 4), unit(5, 4), unit(4), fixed=[1, 2]),
    case("binary_cross_entropy_with_logits", X, unit(5, 4), pos_weight=unit(4)),
    case("kl_div", Y, unit(5, 4), reduction="batchmean"),
    case("kl_div", Y, real(5, 4), reduction="sum", log_target=True),
    case("cross_entropy", X, IDS),
    case("cross_entropy", X, IDS, unit(4), fixed=[2], label_smoothing=0.2),
    case("cross_entropy", real(3, 4, 2), CUBE_IDS, ignore_index=-1, label_smoothing=0.1),
    case("cross_entropy", Y, IDS, unit(4), fixed=[2], reduction="none"),
    case("cross_entropy", real(3, 4, 2), unit(3, 4, 2), unit(4), fixed=[2], label_smoothing=0.3),
    case("nll_loss", real(3, 4, 2), CUBE_IDS, unit(4), fixed=[2], ignore_index=-1),
    case("nll_loss", Y, IDS),
    case("batch_norm", IMAGE, None, None, real(4), real(4), training=True),
    case("batch_norm", Y, real(4), unit(4), real(4), fixed=[1, 2]),
    case("group_norm", IMAGE, 2, real(4), real(4)),
    case("rms_norm", real(3, 2, 5), (2, 5), real(2, 5), eps=1e-3),
    case("conv1d", real(2, 3, 8), real(2, 3, 3), stride=3, padding=4),
    case("conv2d", IMAGE, real(3, 4, 3, 3), real(3), padding=1),
    case("conv2d", IMAGE, real(6, 2, 3, 2), real(6), (2, 1), (2, 0), (1, 3), 2),
    case("conv2d", IMAGE[0], real(4, 1, 3, 3), padding="same", dilation=2, groups=4),
    case("max_pool2d", IMAGE.round(), 2),
    case("max_pool2d", IMAGE, (3, 2), 2, 1, (2, 1), ceil_mode=True),
    case("avg_pool2d", IMAGE, 3, (3, 2), 1, ceil_mode=True),
    case("avg_pool2d", IMAGE, 2, 2, (0, 1), True, False),
    *(case("adaptive_avg_pool2d", IMAGE, size) for size in (1, (3, 6), (None, 1))),
    *(case("adaptive_max_pool2d", IMAGE.round(), size) for size in (1, (3, 2))),
    case(ATTENTION, Q, K, V, ALLOWED, enable_gqa=True),
    case(ATTENTION, Q, K, V, is_causal=True, enable_gqa=True, scale=0.5),
    case(ATTENTION, Q[:, :2], K, V, real(3, 5)),
]


def derivatives(grad, wrap, y, inputs):
    """`y`, then its first and second gradients along fixed random directions."""
    rng, found, level = np.random.default_rng(1), [y], [y]
    for _ in range(2):
        terms = [(g, np.asarray(rng.normal(size=g.shape))) for g in level]
        terms = [(g * wrap(weights)).sum() for g, weights in terms if g.requires_grad]
        grads = [None] * len(inputs)
        if terms:
            grads = grad(sum(terms[1:], terms[0]), inputs, create_graph=True, allow_unused=True)
        level = [wrap(np.zeros(x.shape)) if g is None else g for x, g in zip(inputs, grads)]
        found += level
    return found


def evaluate(functions, grad, wrap, place, name, arrays, fixed, settings):
    args = [place(a) if isinstance(a, np.ndarray) else a for a in arrays]
    floats = [i for i, a in enumerate(arrays) if getattr(a, "dtype", None) == "float64"]
    inputs = [args[i] for i in floats if i not in fixed]
    for x in inputs:
        x.requires_grad = True
    settings = {k: place(v) if isinstance(v, np.ndarray) else v for k, v in settings.items()}
    return derivatives(grad, wrap, getattr(functions, name)(*args, **settings), inputs)


@pytest.mark.parametrize(("name", "arrays", "fixed", "settings"), CASES)
def test_values_and_two_orders_of_gradients_equal_pytorch(name, arrays, fixed, settings):
    call = name, arrays, fixed, settings
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        found = evaluate(torch.nn.functional, torch.autograd.grad, *[torch.tensor] * 2, *call)
    expected = [each.numpy(force=True) for each in found]

    def check(place, tolerance):
        found = evaluate(F, ad.grad, ad.to_tensor, place, *call)
        for x, value in zip(found, expected, strict=True):
            assert x.shape == value.shape
            if x._spec.holds(ad.get_rank()):
                allowed = tolerance * max(abs(value).max(), 1e-2)
                np.testing.assert_allclose(x.numpy().astype(float), value, 0, allowed)
        return found[0].dtype

    def main():
        mesh, rng = ad.ProcessMesh(layouts.MESHES[mesh_name]), samples.generator(name, mesh_name)

        def place(a):
            kinds = [ad.ReduceType.kRedSum] * (a.dtype != bool)
            return layouts.place(
                rng, a, mesh, layouts.random_placements(rng, mesh.ndim, a.ndim, kinds)
            )

        check(place, 1e-9)
        check(place, 1e-9)

    check(ad.to_tensor, 1e-9)
    for mesh_name in ("3", "2x2"):
        ad.testing.simulate(main, layouts.world_size(layouts.MESHES[mesh_name]))
    is_loss = any(word in name for word in ("loss", "entropy", "kl_div"))
    for half, tolerance in ((ad.float16, 5e-3), (ad.bfloat16, 4e-2)):
        dtype = check(lambda a, h=half: ad.to_tensor(a, h if a.dtype == float else None), tolerance)
        assert dtype == (ad.float32 if is_loss else half)


@pytest.mark.parametrize("settings", [(2,), (3, 2, 1), ((3, 4), (1, 2), (1, 2), (2, 1), True)])
def test_a_window_of_minus_infinity_gives_its_gradient_to_no_padding(settings):
    image = np.full((2, 7, 5), -np.inf)
    image[1, 1, 1] = 3
    theirs = torch.tensor(image, requires_grad=True)
    pooled = torch.nn.functional.max_pool2d(theirs, *settings[:4], ceil_mode=len(settings) > 4)
    upstream = np.random.default_rng(0).normal(size=pooled.shape)
    pooled.backward(torch.tensor(upstream))

    def main():
        mesh = ad.init_mesh(x=-1)
        for dim in range(3):
            x = ad.shard_tensor(image, mesh, [ad.Shard(dim)], stop_gradient=False)
            F.max_pool2d(x, *settings).backward(upstream)
            np.testing.assert_allclose(x.grad.numpy(), theirs.grad.numpy(), 1e-12)

    for size in (1, 3):
        ad.testing.simulate(main, size)


def traffic(function, *arrays_and_placements):
    """The output's placements, and the collectives and bytes of forward and backward."""

    def main():
        mesh = ad.init_mesh(x=3)
        inputs = [
            ad.shard_tensor(a, mesh, layouts.parse(p), stop_gradient=i > 0)
            for i, (a, p) in enumerate(arrays_and_placements)
        ]
        with ad.debug.CommDebugMode() as comm:
            y = function(*inputs)
            y.backward(ad.ones_like(y))
        return y.placements, set(comm.get_comm_counts()), comm.get_comm_bytes()

    return ad.testing.simulate(main, 3)[1]


@pytest.mark.parametrize(
    ("x", "weight", "out", "collectives"),
    [
        ("S0", "R", "S0", set()),
        ("S1", "S1", "P", set()),
        ("R", "S0", "S1", {"all_reduce"}),
        ("S2", "R", "S2", {"exchange"}),
    ],
)
def test_convolution_keeps_its_shards(x, weight, out, collectives):
    found = traffic(
        lambda x, w: F.conv2d(x, w, padding=1), (real(4, 4, 10, 5), x), (real(5, 4, 3, 3), weight)
    )
    assert found[:2] == (layouts.parse(out), collectives)


def test_pooling_and_batch_norm_gather_nothing():
    image = real(2, 2, 12, 4), "S2"
    assert traffic(lambda x: F.max_pool2d(x, 2), image)[:2] == (layouts.parse("S2"), set())
    assert traffic(lambda x: F.batch_norm(x, None, None, training=True), image)[1] == {"all_reduce"}


def test_a_cut_vocabulary_sends_only_numbers_per_row():
    logits, weight, ids = (real(2, 3000), "S1"), unit(3000), [5, 2999]
    for loss in (
        lambda x: F.cross_entropy(x, ids, weight, label_smoothing=0.1),
        lambda x: F.cross_entropy(x, np.full((2, 3000), 1 / 3000)),
        lambda x: F.nll_loss(x, ids, weight),
    ):
        assert traffic(loss, logits)[2] < 500


def test_edges_that_pytorch_cannot_differentiate_twice_keep_their_values():
    p, y = np.array([0.0, 1, 0, 1]), np.array([0.0, 1, 1, 0])
    assert F.binary_cross_entropy(p, y, reduction="none").tolist() == [0, 0, 100, 100]
    assert F.kl_div(p, y * 0).item() == 0
    np.testing.assert_allclose(F.hardsigmoid(X).numpy(), np.clip(X / 6 + 0.5, 0, 1))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.conv2d(IMAGE, real(3, 3, 2, 2)), "expected"),
        (lambda: F.conv2d(IMAGE, real(3, 4, 9, 2)), "does not fit"),
        (lambda: F.conv2d(IMAGE, real(3, 4, 2, 2), stride=0), "stride"),
        (lambda: F.max_pool2d(IMAGE, 2, padding=2), "pad less"),
        (lambda: F.mse_loss(Y, Y[:, :1]), "make them equal"),
        (lambda: F.l1_loss(Y, Y, reduction="avg"), "reduction"),
        (lambda: F.cross_entropy(Y, IDS, unit(3)), "4 classes"),
        (lambda: F.nll_loss(Y, [0, 1, -1, 2, 3]), "id -1"),
        (lambda: F.batch_norm(Y[:1], None, None, training=True), "larger batch"),
        (lambda: F.group_norm(IMAGE, 3), "3 groups"),
    ],
)
def test_bad_arguments_are_explained(call, words):
    with pytest.raises((ValueError, IndexError), match=words):
        call()


@pytest.mark.parametrize("limit", [0.3, np.float64(0.3)])
def test_limits_meet_half_precision_as_in_pytorch(limit):
    values = np.array([0.3, -0.3, 0.5, 0.1, np.nan]).astype("bfloat16")
    x, reference = ad.to_tensor(values), torch.tensor(values.astype("float32")).bfloat16()
    for name, settings in [("threshold", [2]), ("hardshrink", []), ("softshrink", [])]:
        expected = getattr(torch.nn.functional, name)(reference, float(limit), *settings)
        found = getattr(F, name)(x, limit, *settings).numpy()
        np.testing.assert_array_equal(found.astype("float32"), expected.float(), name)

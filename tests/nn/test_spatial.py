"""The spatial layers equal PyTorch's, keep their shards, and work inside the other features."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist import nn
from autodist.nn import functional as F
from tests.support import module_info, spatial_calls

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("family", spatial_calls.FAMILIES)
def test_random_calls_equal_pytorch_on_any_layout(family):
    for seed, mesh_name in enumerate([None] * 10 + ["3", "3", "2x2"]):
        spatial_calls.compare(*spatial_calls.drawn(family, seed), mesh_name)


@pytest.mark.parametrize("family", spatial_calls.FAMILIES)
def test_a_call_works_in_half_precision_on_the_meta_device_and_as_a_saved_program(family, tmp_path):
    for seed in range(3):
        call, (expected, *_) = spatial_calls.drawn(family, seed)

        def run(x, call=call):
            args = [
                ad.to_tensor(a, device=x.device) if np.ndim(a) and hasattr(a, "dtype") else a
                for a in call.args[1:]
            ]
            args = [
                a.astype(x.dtype) if getattr(a, "dtype", None) == "float64" else a for a in args
            ]
            y = getattr(F, call.name)(x, *args, **call.settings)
            return y[0] if isinstance(y, tuple) else y

        x = ad.to_tensor(call.args[0])
        assert run(ad.to_tensor(call.args[0], device="meta")).shape == expected.shape
        half = run(x.astype(ad.bfloat16))
        assert (half.shape, half.dtype) == (expected.shape, ad.bfloat16)
        ad.to_static(run).program(x).save(tmp_path / str(seed))
        loaded = ad.load_program(tmp_path / str(seed))
        np.testing.assert_allclose(loaded(x).numpy(), expected, 1e-8, 1e-8)


LAYERS = [
    *[
        ("Conv2d", (2, 3, (3, 2), 1, padding, (1, 2), 1, True, mode), (2, 2, 4, 5))
        for padding, mode in [((1, 2), "reflect"), ("same", "circular"), (2, "replicate")]
    ],
    ("Conv1d", (2, 2, 4, 1, "same", 1, 2, False, "reflect"), (2, 6)),
    ("ConvTranspose2d", (4, 2, 3, 2, 1, 1, 2, True, 2), (2, 4, 3, 2)),
    ("InstanceNorm2d", (2, 1e-3, 0.3, True, True), (2, 3, 4)),
    ("Upsample", (None, 1.5, "bicubic", True), (2, 1, 3, 4)),
    ("UpsamplingNearest2d", (None, 2), (2, 1, 3, 4)),
    ("UpsamplingBilinear2d", (5,), (2, 1, 3, 4)),
    ("Unfold", (2, 1, 1, 2), (2, 2, 3, 4)),
    ("Fold", ((3, 4), 2), (2, 8, 6)),
    ("PixelShuffle", (2,), (2, 4, 3, 1)),
    ("PixelUnshuffle", (2,), (2, 1, 4, 2)),
    ("ChannelShuffle", (2,), (2, 6, 3)),
    ("Flatten", (0, 1), (2, 3, 4)),
    ("Unflatten", (1, (2, -1)), (2, 6, 2)),
    ("Hardsigmoid", (), (3, 4)),
]


@pytest.mark.parametrize(("name", "args", "shape"), LAYERS)
def test_a_layer_loads_pytorchs_state_and_gives_its_results(name, args, shape):
    x = torch.tensor(RNG.normal(size=shape), requires_grad=True)
    module_info.Reference(lambda nn: getattr(nn, name)(*args), (x,), order=1).compare(name, 1)


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.pad(x, (0, 0)),
        lambda x: F.pad(x, (0, -1), "circular"),
        lambda x: F.interpolate(x, scale_factor=1),
        lambda x: F.adaptive_avg_pool2d(x, None),
        lambda x: F.adaptive_max_pool2d(x[..., :1, :1], 1),
        lambda x: F.pixel_shuffle(x, 1),
        lambda x: F.channel_shuffle(x, 1),
        lambda x: F.unfold(x, 1),
    ],
)
def test_a_layer_that_changes_nothing_still_gives_a_copy(layer):
    x = ad.ones((1, 2, 2, 2))
    layer(x).zero_()
    assert x.numpy().all()


def test_a_transposed_convolution_and_an_unpool_restore_a_given_size():
    x = torch.tensor(RNG.normal(size=(2, 2, 3, 3)), requires_grad=True)
    sized = {"output_size": (2, 2, 8, 7)}
    module_info.Reference(lambda nn: nn.ConvTranspose2d(2, 2, 3, 2), (x,), sized).compare("up", 1)
    image = ad.arange(15.0).reshape(1, 3, 5)
    peaks, ids = nn.MaxPool2d(2, return_indices=True)(image)
    restored = nn.MaxUnpool2d(2)(peaks, ids, output_size=image.shape)
    assert restored.tolist() == [[[0] * 5, [0, 6, 0, 8, 0], [0] * 5]]


def unpooled(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def warped(x):
    theta = ad.ones(
        (len(x), 2, 3),
        mesh=x.process_mesh,
        placements=x.placements[:1] if x.placements[0].is_shard(0) else None,
    )
    return F.grid_sample(x, F.affine_grid(theta * 0.4, x.shape))


CUTS = {
    # The dims of (batch, channels, height, width) that stay cut, with no gather.
    "Conv2d": (lambda: nn.Conv2d(12, 12, 3, padding=1, groups=12), "0123"),
    "reflecting Conv2d": (lambda: nn.Conv2d(12, 4, 3, 1, 1, padding_mode="reflect"), "023"),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(12, 4, 4, 2, 1), "023"),
    "MaxPool2d": (lambda: lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True)[0], "0123"),
    "AvgPool2d": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), "0123"),
    "LPPool2d": (lambda: nn.LPPool2d(2, 3, 2), "0123"),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(9), "0123"),
    "AdaptiveMaxPool2d": (lambda: lambda x: F.adaptive_max_pool2d(x, 9, True)[0], "0123"),
    "global pools": (
        lambda: lambda x: F.adaptive_max_pool2d(x, 1) + F.adaptive_avg_pool2d(x, 1),
        "01",
    ),
    "FractionalMaxPool2d": (
        lambda: lambda x: F.fractional_max_pool2d(x, 2, 5, None, True)[0],
        "01",
    ),
    "MaxUnpool2d": (lambda: unpooled, "01"),
    "nearest": (lambda: nn.Upsample(scale_factor=2), "0123"),
    "bicubic": (lambda: nn.Upsample(scale_factor=1.5, mode="bicubic"), "0123"),
    "antialias": (
        lambda: lambda x: F.interpolate(x, None, 0.5, "bilinear", antialias=True),
        "0123",
    ),
    "ZeroPad2d": (lambda: nn.ZeroPad2d((1, -1, 2, 0)), "0123"),
    "ReplicationPad2d": (lambda: nn.ReplicationPad2d(2), "0123"),
    "CircularPad2d": (lambda: nn.CircularPad2d(2), "0123"),
    "Fold of Unfold": (lambda: lambda x: F.fold(F.unfold(x, 3), x.shape[2:], 3), "012"),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), "0123"),
    "PixelUnshuffle": (lambda: nn.PixelUnshuffle(2), "0123"),
    "ChannelShuffle": (lambda: nn.ChannelShuffle(3), "0123"),
    "grid_sample": (lambda: warped, "01"),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(12), "0123"),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(12, affine=True), "0123"),
    "tracking InstanceNorm2d": (lambda: nn.InstanceNorm2d(12, track_running_stats=True), "023"),
    "GroupNorm": (lambda: nn.GroupNorm(3, 12), "0123"),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(3), "0123"),
    "normalize": (lambda: F.normalize, "0123"),
    "PReLU": (lambda: nn.PReLU(12), "0123"),
    "RReLU": (nn.RReLU, "0123"),
    "GLU": (lambda: nn.GLU(dim=1), "0123"),
    "Softmax2d": (nn.Softmax2d, "023"),
    "Dropout2d": (nn.Dropout2d, "0123"),
    "AlphaDropout": (nn.AlphaDropout, "0123"),
}


@pytest.mark.parametrize("name", CUTS)
def test_cut_dims_stay_cut_and_nothing_is_gathered(name):
    build, dims = CUTS[name]

    def main():
        mesh, layer = ad.init_mesh(x=3), build()
        if isinstance(layer, nn.Module):
            ad.parallel.parallelize(layer.requires_grad_(False), mesh)

        def traffic(dim, shape):
            x = ad.randn(shape, mesh=mesh, placements=[ad.Shard(dim)], stop_gradient=False)
            with ad.debug.CommDebugMode() as comm:
                y = layer(x)
                y.backward(ad.ones_like(y))
            assert y.placements == x.grad.placements == [ad.Shard(dim)]
            return comm

        # A cut batch sends the channels' statistics at most.
        statistics = 512 * ("BatchNorm" in name or "tracking" in name)
        assert traffic(0, (5, 12, 6, 6)).get_comm_bytes() <= statistics
        if "1" in dims:
            comm = traffic(1, (2, 12, 6, 6))
            assert not comm.get_comm_counts()["all_gather"] or comm.get_comm_bytes() <= statistics
        # Cut rows send their edges, however many lie between.
        for dim in (each for each in (2, 3) if str(each) in dims):
            shapes = [(2, 12, n, 6) if dim == 2 else (2, 12, 6, n) for n in (22, 94)]
            short, long = (traffic(dim, shape).get_comm_bytes() for shape in shapes)
            assert long <= short, dim

    ad.testing.simulate(main, 3)


@pytest.mark.parametrize(
    ("name", "shape", "lead"),
    [
        ("Dropout1d", (40, 3), 1),
        ("Dropout1d", (5, 8, 3), 2),
        ("Dropout2d", (5, 8, 3, 2), 2),
        ("Dropout3d", (40, 2, 3, 2), 1),
        ("Dropout3d", (5, 8, 2, 3, 2), 2),
        ("FeatureAlphaDropout", (5, 8, 3), 2),
    ],
)
def test_channel_dropout_drops_whole_channels_alike_on_any_layout(name, shape, lead):
    expected = getattr(torch.nn, name)(0.5)(torch.ones(shape, dtype=torch.float64))

    def main():
        mesh, layer, found = ad.init_mesh(x=-1), getattr(nn, name)(0.5), []
        for dim in range(len(shape)):
            ad.seed(1)
            found.append(
                layer(ad.ones(shape, "float64", mesh=mesh, placements=[ad.Shard(dim)])).numpy()
            )
        assert (layer.eval()(ad.ones(shape)).numpy() == 1).all()
        return found

    (plain, *_), cut = ad.testing.simulate(main, 1)[0], ad.testing.simulate(main, 3)[0]
    assert all((each == plain).all() for each in cut)
    channels = plain.reshape(np.prod(shape[:lead]), -1)
    assert (channels == channels[:, :1]).all()
    np.testing.assert_allclose(np.unique(channels), np.unique(expected))


def test_the_random_activations_have_their_distributions():
    ad.seed(0)
    y = F.alpha_dropout(ad.randn(40_000), 0.3, training=True).numpy()
    assert abs(y.mean()) < 0.03 and abs(y.std() - 1) < 0.03
    slopes = -F.rrelu(ad.full(4000, -1.0), 0.1, 0.5, training=True).numpy()
    assert 0.1 <= slopes.min() < 0.11 and 0.49 < slopes.max() <= 0.5
    chances = np.array([0.1, 0.2, 0.7])
    logits = ad.to_tensor(np.tile(np.log(chances), (4000, 1)).T, stop_gradient=False)
    sample = F.gumbel_softmax(logits, hard=True, dim=0)
    assert set(np.unique(sample.numpy())) == {0, 1}
    np.testing.assert_allclose(sample.numpy().mean(1), chances, atol=0.03)
    assert (ad.grad(sample[0].sum(), logits)[0].numpy()[0] > 0).all()


def test_sizes_may_be_numpy_integers():
    x, two = ad.ones((1, 1, 4, 4)), np.int64(2)
    assert (
        F.max_pool2d(x, two, two).shape == F.avg_pool2d(x, np.array([2, 2])).shape == (1, 1, 2, 2)
    )
    assert F.interpolate(x, np.array([3, 5])).shape == (1, 1, 3, 5)


def test_dim_and_axis_mean_the_same():
    x = ad.to_tensor(RNG.normal(size=(2, 4, 6)))
    for name in ("softmax", "log_softmax", "softmin", "glu", "normalize"):
        expected = getattr(torch.nn.functional, name)(torch.tensor(x.numpy()), dim=0)
        for spelling in ("dim", "axis"):
            np.testing.assert_allclose(getattr(F, name)(x, **{spelling: 0}).numpy(), expected)
        with pytest.raises(TypeError, match="both"):
            getattr(F, name)(x, dim=0, axis=0)
    assert nn.Softmax(dim=1).dim == nn.Softmax(axis=1).axis == 1
    assert (
        nn.Flatten(start_dim=0, end_dim=1)(x).shape == nn.Flatten(0, end_axis=1)(x).shape == (8, 6)
    )


def test_the_forms_with_an_underscore_write_into_their_input():
    values = RNG.normal(size=7)
    for name in (
        "relu_",
        "leaky_relu_",
        "rrelu_",
        "elu_",
        "celu_",
        "selu_",
        "hardtanh_",
        "threshold_",
    ):
        args, x = (0.2, 3.0) if name == "threshold_" else (), ad.to_tensor(values)
        assert getattr(F, name)(x, *args) is x
        expected = getattr(torch.nn.functional, name)(torch.tensor(values), *args)
        np.testing.assert_allclose(x.numpy(), expected)


def test_a_batch_norm_that_stops_tracking_keeps_its_statistics():
    layer, x = nn.BatchNorm1d(2), ad.randn((5, 2))
    layer.track_running_stats = False
    layer(x)
    assert (layer.running_mean.tolist(), layer.num_batches_tracked.item()) == ([0, 0], 0)
    layer.track_running_stats = True
    layer(x)
    assert layer.running_mean.numpy().all() and layer.num_batches_tracked.item() == 1
    layer.reset_parameters()
    assert (layer.running_mean.tolist(), layer.num_batches_tracked.item()) == ([0, 0], 0)


IMAGE = np.zeros((2, 4, 5, 6))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: F.conv_transpose2d(IMAGE, np.ones((3, 1, 2, 2))), r"\(in, out / groups"),
        (lambda: F.conv_transpose2d(IMAGE, np.ones((4, 1, 2, 2)), output_padding=1), "less than"),
        (lambda: F.conv_transpose2d(IMAGE, np.ones((4, 1, 2, 2)), padding=3), "pad less"),
        (lambda: nn.ConvTranspose2d(4, 1, 2, 2)(IMAGE, (12, 12)), r"from \(10, 12\)"),
        (lambda: nn.Conv2d(1, 1, 3, 2, "same"), "stride 1"),
        (lambda: nn.Conv2d(1, 1, 3, padding_mode="edge"), "padding_mode"),
        (lambda: F.max_pool1d(IMAGE, 2), "channels, length"),
        (
            lambda: F.max_unpool2d(IMAGE, IMAGE.astype(int), 2, output_size=(20, 20)),
            "a stride away",
        ),
        (lambda: F.max_unpool2d(IMAGE, IMAGE.astype(int) - 1, 2), "index -1"),
        (lambda: F.fractional_max_pool2d(IMAGE, 3, 4), "fewer"),
        (lambda: F.pad(IMAGE, (1, 2, 3)), "pair"),
        (lambda: F.pad(IMAGE, (6, 0), "reflect"), "pad less"),
        (lambda: F.pad(IMAGE, (-4, -4)), "trim less"),
        (lambda: F.pad(IMAGE, (1, 1), "reflect", 2.0), "no value"),
        (lambda: F.interpolate(IMAGE), "either size or scale_factor"),
        (lambda: F.interpolate(IMAGE, 3, mode="linear"), "1 spatial dims"),
        (lambda: F.interpolate(IMAGE, 3, align_corners=True), "leave it out"),
        (lambda: F.fold(IMAGE[0], (3, 3), 2), r"channels \* 4, 4"),
        (lambda: F.pixel_shuffle(IMAGE, 3), "multiple of 9"),
        (lambda: F.grid_sample(IMAGE, IMAGE), "points"),
        (lambda: F.affine_grid(np.ones((2, 3, 3)), IMAGE.shape), "theta"),
        (lambda: F.instance_norm(IMAGE[:, :, :1, :1]), "spatial element"),
        (lambda: F.prelu(IMAGE, np.ones(3)), "4 channels"),
        (lambda: nn.Unflatten(1, (3, -1))(IMAGE), "does not split"),
    ],
)
def test_bad_arguments_are_explained(call, words):
    with pytest.raises((ValueError, IndexError), match=words):
        call()

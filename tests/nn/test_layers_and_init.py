"""Layers take PyTorch's arguments and weights, and initialisers draw its distributions."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist import nn
from tests.support.layouts import parse

BATCHES = np.random.default_rng(0).normal(size=(3, 5, 2, 8, 6)).astype("float32")


def network(nn):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, groups=2),
        nn.BatchNorm2d(4, momentum=None),
        nn.LeakyReLU(0.2, inplace=True),
        nn.MaxPool2d(2),
        nn.GroupNorm(2, 4),
        nn.AdaptiveAvgPool2d((2, 2)),
        nn.Flatten(2),
        nn.Conv1d(4, 3, 2, bias=False),
        nn.BatchNorm1d(3),
        nn.Softplus(2),
        nn.Flatten(),
        nn.RMSNorm(9),
    )


def trains_as_pytorch_did(path):
    saved, mesh = np.load(path), ad.init_mesh(dp=2, rows=2)
    model = ad.parallel.parallelize(network(nn), mesh)
    model.load_state_dict({name: saved[f"before {name}"] for name in model.state_dict()})
    loss = nn.CrossEntropyLoss(np.arange(1.0, 10), label_smoothing=0.1)
    batches = [ad.shard_tensor(batch, mesh, parse("S0 S2")) for batch in BATCHES]
    for batch in batches[:2]:
        loss(ad.recompute(model, batch), np.arange(5)).backward()
    found = {f"after {name}": x for name, x in model.state_dict().items()}
    found |= {f"grad {name}": x.grad for name, x in model.named_parameters()}
    found["eval"] = model.eval()(batches[2])
    assert set(found) == {name for name in saved if not name.startswith("before")}
    for name, x in found.items():
        np.testing.assert_allclose(x.numpy(), saved[name], 1e-4, 1e-5, err_msg=name)


def test_a_cut_and_recomputed_network_has_pytorchs_gradients_and_running_statistics(tmp_path):
    torch.manual_seed(0)
    model = network(torch.nn)
    saved = {f"before {name}": x.clone() for name, x in model.state_dict().items()}
    loss = torch.nn.CrossEntropyLoss(torch.arange(1.0, 10), label_smoothing=0.1)
    for batch in BATCHES[:2]:
        loss(model(torch.tensor(batch)), torch.arange(5)).backward()
    saved |= {f"after {name}": x for name, x in model.state_dict().items()}
    saved |= {f"grad {name}": x.grad for name, x in model.named_parameters()}
    saved["eval"] = model.eval()(torch.tensor(BATCHES[2])).detach()
    np.savez(tmp_path / "torch.npz", **{name: x.numpy() for name, x in saved.items()})
    ad.testing.simulate(lambda: trains_as_pytorch_did(tmp_path / "torch.npz"), 4)


def test_every_stateless_layer_has_pytorchs_defaults():
    x, y = 1 / (1 + np.exp(BATCHES[:2]))
    names = (
        "ELU GLU SELU AdaptiveAvgPool2d AdaptiveMaxPool2d AvgPool2d MaxPool2d Hardsigmoid "
        "Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish ReLU ReLU6 SiLU Sigmoid Softmax "
        "Softplus Tanh BCELoss BCEWithLogitsLoss CrossEntropyLoss HuberLoss L1Loss MSELoss "
        "SmoothL1Loss"
    )
    for name in names.split():
        args = [2] if "Pool" in name else [1] if "Softmax" in name else []
        inputs = [x, y] if "Loss" in name else [x * 8 - 4]
        expected = getattr(torch.nn, name)(*args)(*map(torch.tensor, inputs))
        actual = getattr(nn, name)(*args)(*inputs)
        np.testing.assert_allclose(actual.numpy(), expected, 1e-4, 1e-6, err_msg=name)
    assert repr(nn.MaxPool2d(2, padding=1)) == "MaxPool2d(kernel_size=2, stride=2, padding=1)"


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("xavier_uniform_", [2.0]),
        ("xavier_normal_", []),
        ("kaiming_uniform_", [5**0.5]),
        ("kaiming_normal_", [0, "fan_out", "tanh"]),
        ("trunc_normal_", [0.5, 2.0, -1.0, 3.0]),
        ("trunc_normal_", [0.0, 1.0, 1.5, 9.0]),
        ("trunc_normal_", [0.0, 0.02]),
    ],
)
def test_initialisers_draw_pytorchs_distribution_on_any_layout_and_lazily(name, args):
    shape, fill = (70, 50, 3, 3), getattr(nn.init, name)

    def main():
        ad.seed(0)
        eager = fill(ad.zeros(shape), *args).numpy()
        ad.seed(0)
        with nn.lazy_init():
            lazy = fill(nn.Parameter(ad.zeros(shape)), *args)
        ad.seed(0)
        cut = fill(ad.zeros(shape, mesh=ad.init_mesh(x=3), placements=parse("S1")), *args)
        np.testing.assert_array_equal([lazy.numpy(), cut.numpy()], [eager, eager])
        return eager

    ours = np.sort(ad.testing.simulate(main, 3)[0], None)
    torch.manual_seed(0)
    theirs = np.sort(getattr(torch.nn.init, name)(torch.zeros(shape), *args).numpy(), None)
    # The Kolmogorov-Smirnov distance, against its critical value at 0.1%.
    distance = abs(np.searchsorted(theirs, ours) - np.arange(ours.size)).max() / ours.size
    assert distance < 1.95 * (2 / ours.size) ** 0.5


def test_lazy_keys_and_values_are_drawn_before_their_heads_are_shared():
    shapes = (1, 4, 3, 2), (1, 2, 3, 2), (1, 1, 3, 2)
    with nn.lazy_init():
        q, k, v = map(ad.randn, shapes)
        ours = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).numpy()
    given = (torch.tensor(x.numpy()) for x in (q, k, v))
    theirs = torch.nn.functional.scaled_dot_product_attention(*given, enable_gqa=True)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)

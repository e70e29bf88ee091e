"""`autodist.torch`'s `optim`, `amp` and `utils.checkpoint`."""

import numpy as np
import pytest
from autodist.torch.cuda.amp import autocast as cuda_autocast

import autodist as ad
import autodist.torch as torch
from autodist import nn
from autodist.torch.optim.lr_scheduler import _LRScheduler
from autodist.torch.optim.optimizer import Optimizer
from autodist.torch.utils.checkpoint import checkpoint, checkpoint_sequential


def product_dtype():
    return (ad.ones((2, 2)) @ ad.ones((2, 2))).dtype


def test_the_names_are_autodists_own():
    assert torch.optim is ad.optim
    assert (Optimizer, _LRScheduler) == (ad.optim.Optimizer, ad.optim.lr_scheduler.LRScheduler)
    assert torch.amp.GradScaler is ad.optim.GradScaler


def test_autocast_nests_and_decorates():
    with torch.autocast("cpu"):
        assert product_dtype() == torch.get_autocast_dtype("cpu") == ad.bfloat16
        assert torch.is_autocast_enabled()
        with torch.amp.autocast("cpu", enabled=False):
            assert not torch.is_autocast_enabled()
            assert product_dtype() == ad.float32
        assert torch.autocast(device_type="cpu", dtype=ad.float16)(product_dtype)() == ad.float16
    assert product_dtype() == ad.float32


def test_autocast_for_a_gpu_does_nothing_without_one(monkeypatch):
    monkeypatch.setattr(torch.amp, "current_accelerator", lambda: "cuda")
    assert torch.autocast("cuda")(product_dtype)() == ad.float16
    assert cuda_autocast()(product_dtype)() == ad.float16
    monkeypatch.setattr(torch.amp, "current_accelerator", lambda: None)
    with pytest.warns(UserWarning, match="no GPU"), torch.autocast("cuda"):
        assert product_dtype() == ad.float32


@pytest.mark.parametrize(
    ("apply", "repeated"),
    [
        (lambda model, x: checkpoint(model, x, use_reentrant=False), 5),
        (lambda model, x: checkpoint_sequential(model, 2, x, use_reentrant=True), 2),
    ],
)
def test_checkpointing_repeats_layers_and_keeps_the_gradients(apply, repeated):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh(), nn.Linear(3, 3), nn.Tanh())
    x, calls = ad.randn((4, 3)), []
    with ad.fork_rng():
        (expected,) = ad.grad(model(x).sum(), [model[0].weight])
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: calls.append(1))
    apply(model, x).sum().backward()
    np.testing.assert_array_equal(model[0].weight.grad.numpy(), expected.numpy())
    assert len(calls) == 5 + repeated


def test_a_subclass_may_keep_its_parameters_as_pytorchs_lbfgs_does():
    class Halving(ad.optim.Optimizer):
        def __init__(self, params):
            super().__init__(params, {})
            self._params = self.param_groups[0]["params"]

        @ad.no_grad()
        def step(self):
            for each in self._params:
                each.mul_(0.5)

    weight = ad.nn.Parameter(ad.ones(2))
    Halving([weight]).step()
    assert weight.tolist() == [0.5, 0.5]

"""Loss scaling against PyTorch's."""

import numpy as np
import pytest
import torch

import autodist as ad
from autodist import nn
from autodist.optim import SGD, GradScaler

INPUTS = [[1, 2], [np.inf, 1], [3, 1], [1, 1], [2, np.nan], [1, 2], [1, 4], [1e37, 1], [2, 2]]
SETTINGS = {"init_scale": 100.0, "growth_factor": 3.0, "growth_interval": 2}


def train(library, scaler, inputs, start=1.0):
    a, b = (library.nn.Parameter(library.ones(2) * start) for _ in "ab")
    first, second = library.optim.SGD([a], lr=0.1), library.optim.SGD([b], lr=0.1)
    for x in inputs:
        a.grad = b.grad = None
        scaler.scale((a * library.asarray(np.float32(x))).sum() + (b * b).sum()).backward()
        scaler.unscale_(second)
        library.nn.utils.clip_grad_norm_([b], 2.5)
        scaler.step(first)
        scaler.step(second)
        scaler.update()
        yield [scaler.get_scale(), *a.tolist(), *b.tolist()]


def test_steps_skips_and_scales_are_pytorchs_and_its_state_loads():
    ours, theirs = GradScaler("cpu", **SETTINGS), torch.amp.GradScaler("cpu", **SETTINGS)
    for _ in range(2):
        expected = list(train(torch, theirs, INPUTS))
        np.testing.assert_allclose(list(train(ad, ours, INPUTS)), expected, rtol=1e-5, atol=1e-6)
        assert ours.state_dict() == theirs.state_dict()
        ours = GradScaler()
        ours.load_state_dict(theirs.state_dict())


def test_a_disabled_scaler_only_steps():
    scaler = GradScaler(enabled=False)
    assert list(train(ad, scaler, [[10, 0]], 0.0)) == [[1, -1, 0, 0, 0]]
    assert scaler.state_dict() == {}


def test_float16_parameters_are_unscaled_in_float32():
    w, scaler = nn.Parameter(ad.zeros(1, "float16")), GradScaler()
    scaler.scale(w.astype("float32").sum() * 2**-30).backward()
    with pytest.raises(ValueError, match="master_weights"):
        scaler.step(SGD([w]))
    scaler.step(SGD([w], lr=2**30, master_weights=True))
    assert w.item() == -1


def test_a_captured_function_reads_the_present_scale():
    scaler = GradScaler(init_scale=4.0)
    scaled = ad.to_static(lambda x: scaler.scale(x.sum()))
    assert scaled(ad.ones(1)).item() == 4
    scaler.update(16.0)
    assert scaled(ad.ones(1)).item() == 16


def test_a_scaled_loss_in_a_pipeline_is_still_the_whole_batchs_mean():
    def main():
        model, scaler = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), GradScaler(init_scale=8.0)
        x, y = ad.randn((4, 3)), ad.to_tensor([0, 1, 0, -100])
        expected = 8 * nn.functional.cross_entropy(model(x), y).item()
        loss_fn = lambda out, y: scaler.scale(nn.functional.cross_entropy(out, y))  # noqa: E731
        meshes = [ad.ProcessMesh([0]), ad.ProcessMesh([1])]
        pipeline = ad.parallel.Pipeline(list(model), meshes, loss_fn, microbatches=2)
        assert pipeline.step(x, y).item() == pytest.approx(expected)

    ad.testing.simulate(main, 2)


def test_calls_out_of_turn_are_refused():
    w, scaler = nn.Parameter([1.0]), GradScaler()
    optimizer = SGD([w])
    with pytest.raises(RuntimeError, match="call step"):
        scaler.update()
    with pytest.raises(NotImplementedError, match="closure"):
        scaler.step(optimizer, lambda: 0)
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="update"):
            call(optimizer)


def test_a_dry_run_takes_every_step():
    def loop():
        w, scaler = nn.Parameter(ad.ones(4, mesh=ad.init_mesh(dp=4))), GradScaler()
        optimizer = ad.optim.Adagrad([w])
        scaler.scale(w.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.state[w]["step"] == 1

    ad.debug.dry_run(loop, 4)

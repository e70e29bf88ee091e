"""Each file in `models` is plain PyTorch. With only its imports changed, it gives PyTorch's loss,
gradients and state here too, on 3 ranks with a batch of 7."""

import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import autodist as ad

FILES = sorted((Path(__file__).parent / "models").glob("*.py"))
MIXES_ROWS = {"gnn", "clip", "gru_classifier"}
"""Edges, contrast and packing bring rows of different ranks together."""


def imported(path, package):
    source = re.sub(r"^import torch$", f"import {package} as torch", path.read_text(), flags=re.M)
    source = re.sub(r"^(import|from) torch\b", rf"\1 {package}", source, flags=re.M)
    module = types.ModuleType(path.stem)
    exec(compile(source, path, "exec"), vars(module))
    return module


def results(model, loss):
    loss.backward()
    grads = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return {"loss": loss, **grads, **model.state_dict()}


def is_cut(value):
    tensors = (
        [x for x in value if isinstance(x, ad.Tensor)] if isinstance(value, tuple) else [value]
    )
    return any(p.is_shard() for x in tensors for p in x.placements or ())


def watch_the_cut(model, lost):
    for name, module in model.named_modules():

        def look(module, args, output, name=name):
            output = output[0] if isinstance(output, tuple) else output
            if is_cut(args) and not is_cut(output):
                lost.append(name)

        if "parametrizations" not in name:
            module.register_forward_hook(look)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_model_ports_by_changing_its_imports(path, pytorch_dialect):
    theirs, ours = imported(path, "torch"), imported(path, "autodist.torch")
    assert ours.torch.__name__ == "autodist.torch" and ours.nn is ad.nn
    assert [len(x) for x in ours.batch(7)] == [len(x) for x in theirs.batch(7)]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        reference, batch = theirs.Model(), theirs.batch(7)
    state = {name: x.clone() for name, x in reference.state_dict().items()}
    expected = results(reference, theirs.loss(reference, *batch))
    expected = {name: x.numpy(force=True) for name, x in expected.items()}
    floor = 1e-6 * max(abs(x).max() for name, x in expected.items() if name.endswith(".grad"))

    def main(zero):
        mesh, lost = ad.init_mesh(dp=-1), []
        model = ad.parallel.parallelize(ours.Model(), mesh)
        if zero:
            ad.parallel.fully_shard(model, "dp")
        model.load_state_dict(state)
        watch_the_cut(model, lost)
        shards = [ad.shard_tensor(x.numpy(), mesh, [ad.Shard(0)]) for x in batch]
        with ad.debug.CommDebugMode() as comm:
            found = results(model, ours.loss(model, *shards))
        assert found.keys() == expected.keys()
        for name, wanted in expected.items():
            slack = floor + 1e-4 * abs(wanted).max()
            np.testing.assert_allclose(
                found[name].numpy(), wanted, 0, slack, err_msg=name, strict=True
            )
        assert not lost
        if not zero and path.stem not in MIXES_ROWS:
            assert "all_gather" not in comm.get_comm_counts()

    ad.testing.simulate(lambda: main(zero=False), 3)
    ad.testing.simulate(lambda: main(zero=True), 3)

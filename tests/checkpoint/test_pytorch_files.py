"""`autodist.torch.save` and `load` against PyTorch's files."""

import io
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch

import autodist as ad
import autodist.torch as ours

DTYPES = ["bool", "uint8", "int64", "uint16", "float16", "bfloat16", "float64", "complex64"]
VALUES = np.arange(12).reshape(3, 4)
OTHERS = {"step": 3, "names": ["a", b"b"], "betas": (0.9, float("inf")), "seen": {1}}


def assert_same(x, y):
    assert (str(x.dtype).split(".")[-1], tuple(x.shape)) == (str(y.dtype).split(".")[-1], y.shape)
    assert (x.tolist(), x.requires_grad) == (y.tolist(), y.requires_grad)


def test_pytorchs_files_load(tmp_path):
    tensors = [torch.tensor(VALUES).to(getattr(torch, name)).T[1:, ::2] for name in DTYPES]
    tensors += [torch.tensor(2.0), torch.ones(0, 3), torch.tensor([1j]).conj()]
    layer = torch.nn.Linear(2, 3)
    facts = [torch.Size([2]), torch.float16, torch.device("cpu")]
    state = {"tensors": [*tensors, layer.bias], "model": layer.state_dict(), "facts": facts}
    torch.save(state | OTHERS, tmp_path / "run.pt")
    loaded = ours.load(tmp_path / "run.pt", map_location=ours.device("cpu"))
    for x, y in zip(loaded.pop("tensors"), state["tensors"], strict=True):
        assert_same(x, y)
        assert isinstance(x, ad.nn.Parameter) == (y is layer.bias)
    (model := ad.nn.Linear(2, 3)).load_state_dict(loaded.pop("model"))
    assert_same(model.weight, layer.weight)
    assert loaded == {"facts": [(2,), ad.float16, "cpu"], **OTHERS}


def test_sharded_tensors_are_saved_whole_and_pytorch_loads_them(tmp_path):
    def main():
        mesh = ad.init_mesh(x=3)
        tensors = [ad.shard_tensor(VALUES, mesh, [ad.Shard(1)], name) for name in DTYPES]
        tensors += [ad.nn.Parameter(tensors[-2]), tensors[2].sum(), ad.ones((0, 2))]
        facts = [tensors[0].size(), ad.float16, tensors[0].device]
        ours.save({"tensors": tensors, "facts": facts, **OTHERS}, tmp_path / "run.pt")
        for library in (ours, torch):
            loaded = library.load(tmp_path / "run.pt", weights_only=True)
            for x, y in zip(loaded.pop("tensors"), tensors, strict=True):
                assert_same(x, y)
            assert loaded.pop("facts")[:2] == [(3, 4), library.float16]
            assert loaded == OTHERS

    ad.testing.simulate(main, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def test_other_objects_load_only_if_the_file_is_trusted():
    model, file = ad.nn.Sequential(ad.nn.Linear(2, 2), ad.nn.Linear(2, 2)), io.BytesIO()
    model[1].weight = model[0].weight
    ours.save([Fraction(1, 3), np.float32(2), ad.float32, model], file)
    with pytest.raises(pickle.UnpicklingError, match=r"fractions\.Fraction.*weights_only=False"):
        ours.load(file)
    *values, loaded = ours.load(file, weights_only=False)
    assert values == [Fraction(1, 3), 2, ad.float32]
    assert loaded[1].weight is loaded[0].weight
    assert_same(loaded(ad.ones(2)), model(ad.ones(2)))


def test_a_failed_save_keeps_the_old_file_and_bad_files_are_refused(tmp_path):
    ours.save(1, path := tmp_path / "run.pt")
    with pytest.raises(NotImplementedError, match="state_dict"):
        ours.save(ad.parallel.parallelize(ad.nn.Linear(1, 1), ad.init_mesh(x=1)), path)
    assert (ours.load(path), list(tmp_path.iterdir())) == (1, [path])
    torch.save(torch.nn.Linear(1, 1), path)
    with pytest.raises(NotImplementedError, match="Linear"):
        ours.load(path, weights_only=False)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="truncated"):
        ours.load(path)


@pytest.mark.parametrize("library", [ours, torch])
def test_an_optimizer_goes_on_from_a_file_in_either_library(library, tmp_path):
    def stepped(library, w, optimizer, grad):
        w.grad = library.full((2,), grad)
        optimizer.step()
        return w.tolist()

    w = ad.nn.Parameter(ad.ones(2))
    stepped(ours, w, first := ad.optim.AdamW([w], lr=0.1), 3.0)
    ours.save([w, first.state_dict()], tmp_path / "run.pt")
    loaded, state = library.load(tmp_path / "run.pt")
    (second := library.optim.AdamW([loaded])).load_state_dict(state)
    assert stepped(library, loaded, second, -1.0) == pytest.approx(stepped(ours, w, first, -1.0))

"""What is saved comes back, on any mesh, from the least reading and writing."""

import gc
import json
import math
import os
import subprocess
import sys
import tracemalloc
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import autodist as ad
from autodist import Replicate, Shard, checkpoint, nn
from autodist.core.tensor import meta_only
from autodist.parallel import ColwiseParallel, RowwiseParallel, parallelize
from autodist.testing import simulate
from autodist.transforms import lazy
from tests.support import models
from tests.support.jobs import ROOT, run_function
from tests.support.layouts import MESHES, place, random_placements, reduce_types

SHAPES = [(5, 7), (), (0, 3), (1,), (3, 2, 4), (301, 1100), (70001,)]
DTYPES = ["float32", "bfloat16", "int16", "bool", "float64", "complex128", "float16", "uint8"]
_rng = np.random.default_rng(0)
VALUES = {
    f"{dtype} {shape}": np.asarray(_rng.integers(0, 9, shape)).astype(dtype)
    for dtype in DTYPES
    for shape in (SHAPES if dtype == "float32" else SHAPES[:2])
}
JSON = {
    "numbers": [1, 2.5, -math.inf, 2**70, True, None],
    "text": "naïve 数 \n",
    "nested": {"$tensor": "no", 3: (1, (2, [3])), "empty": {}},
}


def laid_out(seed, ranks, scale):
    rng, mesh, state = np.random.default_rng(seed), ad.ProcessMesh(ranks), {}
    for name, value in VALUES.items():
        kinds = reduce_types(value.dtype) if value.dtype.name in DTYPES[:5] else ()
        layout = random_placements(rng, mesh.ndim, value.ndim, kinds[:3])
        state[name] = place(rng, value if scale else np.zeros_like(value), mesh, layout)
    return state


def assert_holds(x, value):
    assert (x.shape, x.dtype) == (value.shape, value.dtype)
    if x.process_mesh is None or ad.get_rank() in x.process_mesh.process_ids:
        np.testing.assert_array_equal(x.numpy(), value)


def stored_bytes(folder):
    files = [path.read_bytes() for path in Path(folder).glob("*.safetensors")]
    return [len(data) - 8 - int.from_bytes(data[:8], "little") for data in files]


@pytest.mark.parametrize("source", MESHES)
def test_any_layout_loads_into_any_other_and_replicas_are_written_once(source, tmp_path):
    simulate(lambda: checkpoint.save(tmp_path, laid_out(1, MESHES[source], 1)), 6)
    assert sum(stored_bytes(tmp_path)) == sum(value.nbytes for value in VALUES.values())
    for name, array in checkpoint.read(tmp_path).items():
        np.testing.assert_array_equal(array, VALUES[name], strict=True)

    def main():
        for seed, ranks in enumerate([*MESHES.values(), range(8)], 2):
            state = laid_out(seed, ranks, 0)
            before = [(id(x), x.placements) for x in state.values()]
            assert checkpoint.load(tmp_path, state) is state
            assert [(id(x), x.placements) for x in state.values()] == before
            for name, x in state.items():
                assert_holds(x, VALUES[name])

    simulate(main, 8)


def test_values_arrays_plain_tensors_and_lookalike_names_come_back(tmp_path):
    def main():
        tensors = {"a.b": ad.full(2, 1.0), "a": {"b": ad.full(2, 2.0)}, "l": [ad.full(2, 3.0), 4]}
        checkpoint.save(
            tmp_path, {**tensors, "json": JSON, "array": np.eye(3)[::2], "n": np.int8(5)}
        )
        array, inner, values = np.zeros((2, 3)), [ad.zeros(2), 0], {}
        state = {"a.b": ad.zeros(2), "a": {"b": ad.zeros(2)}, "l": inner, "array": array}
        state = checkpoint.load(tmp_path, {**state, "json": values, "n": None})
        assert (values, state["n"], inner[1]) == (JSON, 5, 4)
        assert [x.tolist()[0] for x in (state["a.b"], state["a"]["b"], inner[0])] == [1, 2, 3]
        np.testing.assert_array_equal(array, np.eye(3)[::2])

    simulate(main, 3)
    assert checkpoint.read(tmp_path)["json"] == JSON
    json.loads((tmp_path / "index.json").read_text(), parse_constant=pytest.fail)


def test_a_named_tuple_of_plain_values_keeps_its_class(tmp_path):
    Place = namedtuple("Place", "epoch step")

    class Tracker:
        def __init__(self, place):
            self.kept = {"places": [place]}

        def state_dict(self):
            return self.kept

        def load_state_dict(self, state):
            self.kept = state

    def state_with(place):
        return {"place": place, "tracker": Tracker(place)}

    checkpoint.save(tmp_path, state_with(Place(1, 2)))
    state = checkpoint.load(tmp_path, state_with(Place(0, 0)))
    assert state["place"]._asdict() == {"epoch": 1, "step": 2}
    assert state["tracker"].kept["places"][0].step == 2


def test_tensors_on_each_ranks_own_sub_mesh_are_written_once(tmp_path):
    value = VALUES["float32 (5, 7)"]

    def main():
        mesh = ad.init_mesh(dp=2, tp=3)
        state = {"x": ad.shard_tensor(value, mesh["tp"], [Shard(0)])}
        checkpoint.save(tmp_path, state)
        checkpoint.export(tmp_path / "out" / "x.safetensors", state)
        for path in (tmp_path, tmp_path / "out"):
            x = ad.zeros((5, 7), mesh=mesh["dp"], placements=[Shard(1)])
            assert_holds(checkpoint.load(path, {"x": x})["x"], value)

    simulate(main, 6)
    assert sum(stored_bytes(tmp_path)) == value.nbytes


class Model(nn.Module):
    def __init__(self):
        self.embed, self.up, self.down = nn.Embedding(11, 6), nn.Linear(6, 9), nn.Linear(9, 6)
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(6, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.down(self.dropout(ad.tanh(self.up(self.embed(ids))))))


def job(tp, seed):
    ad.seed(seed)
    mesh = ad.init_mesh(dp=-1, tp=tp)
    model = parallelize(Model(), mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    optimizer = ad.optim.AdamW([model.embed.weight, model.up.bias, model.down.bias], lr=0.05)
    return {
        "model": model,
        "optimizers": [optimizer, ad.optim.Muon([model.up.weight, model.down.weight], lr=0.02)],
        "schedule": ad.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6),
        "loader": ad.data.DataLoader(np.arange(23) % 11, 5, mesh=mesh, shuffle=True),
        "losses": [],
    }


def train(state, until):
    while True:
        for ids in state["loader"]:
            loss = nn.functional.cross_entropy(state["model"](ids), ids)
            loss.backward()
            for each in (*state["optimizers"], state["schedule"]):
                each.step()
            state["model"].zero_grad()
            state["losses"].append(loss.item())
            if len(state["losses"]) == until:
                return state["losses"], state["model"].up.weight.tolist()


def check_resuming(folder, tp):
    expected, state = train(job(tp, 1), 6), job(tp, 1)
    train(state, 3)
    checkpoint.save(folder, state)
    assert train(checkpoint.load(folder, job(tp, 2)), 6) == expected
    train(state, 5)
    assert train(checkpoint.load(folder, state), 6) == expected
    assert state["model"].head.weight is state["model"].embed.weight
    return expected


def test_a_resumed_run_is_bitwise_equal_and_goes_from_eight_ranks_to_three(tmp_path):
    losses, weight = simulate(lambda: check_resuming(tmp_path, 2), 8)[0]
    resumed = simulate(lambda: train(checkpoint.load(tmp_path, job(3, 2)), 6), 3)[0]
    np.testing.assert_allclose(resumed[0], losses, atol=1e-5)
    np.testing.assert_allclose(resumed[1], weight, atol=1e-5)
    saved = checkpoint.read(tmp_path)["model"]
    assert saved["head.weight"] is saved["embed.weight"]


@pytest.mark.mpi
def test_resuming_under_mpiexec(tmp_path):
    run_function(check_resuming, 4, str(tmp_path), 2)


def test_an_optimizer_follows_the_checkpoint_in_what_it_has_state_for(tmp_path):
    def main():
        stages = [ad.ProcessMesh([0, 2]), ad.ProcessMesh([1])]

        def build(momentum):
            params = [nn.Parameter(ad.ones(3, mesh=m, placements=[Shard(0)])) for m in stages]
            return params, ad.optim.SGD(params, momentum=momentum)

        (params, used), (later, fresh) = build(0.9), build(0)
        params[0].grad = [1, 2, 3]
        used.step()
        checkpoint.save(tmp_path, used)
        later[0].requires_grad = False
        checkpoint.load(tmp_path, fresh)
        assert (list(fresh.state), fresh.param_groups[0]["momentum"]) == ([later[0]], 0.9)
        assert_holds(fresh.state[later[0]]["momentum_buffer"], np.float32([1, 2, 3]))
        plain = checkpoint.load(tmp_path, build(0.5)[1].state_dict())
        assert_holds(plain["state"][0]["momentum_buffer"], np.float32([1, 2, 3]))

    simulate(main, 3)


def test_a_parameter_with_no_buffer_is_filled_and_trains(tmp_path):
    checkpoint.save(tmp_path, {"w": np.arange(5.0)})

    def main():
        like = ad.zeros(5, mesh=ad.init_mesh(x=3), placements=[Shard(0)])
        w = nn.Parameter(meta_only(like._spec))
        with pytest.raises(ValueError, match="w is meta-only"):
            checkpoint.save(tmp_path, {"w": w})
        checkpoint.load(tmp_path, {"w": w})
        (w * w).sum().backward()
        return w.grad.tolist()

    assert simulate(main, 3) == [[0, 2, 4, 6, 8]] * 3


def test_a_lazy_parameter_is_never_made_and_stays_lazy_if_the_load_fails(tmp_path):
    def build(length):
        ad.seed(length)
        with nn.lazy_init():
            return {"layer": nn.Linear(3, 5), "data": ad.data.DataLoader(range(length), 1)}

    def main():
        saved, fresh, other = build(1), build(1), build(2)
        nn.init.ones_(saved["layer"].weight)
        checkpoint.save(tmp_path, saved)
        ops = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lazy, "_made", lambda call, *_: ops.append(call.op))
            checkpoint.load(tmp_path, fresh)
            with pytest.raises(ValueError, match="saved length"):
                checkpoint.load(tmp_path, other)
        assert not ops
        assert fresh["layer"].weight.tolist() == saved["layer"].weight.tolist()
        assert other["layer"].weight.tolist() == build(2)["layer"].weight.tolist()

    simulate(main, 1)


@pytest.mark.parametrize("plan", [{"pp": 2, "tp": 2, "zero": 1}, {"pp": 2, "zero": 3}], ids=str)
def test_a_gpt_resumes_bitwise_under_its_plan_and_closely_under_another(plan, tmp_path):
    def steps(run):
        run.rng = np.random.default_rng(1)
        losses = []
        for _ in range(2):
            losses.append(run.backward().item())
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
            run.optimizer.step()
            run.optimizer.zero_grad()
        return losses

    def resumed(**plan):
        run = models.Run(layers=2, **plan)
        checkpoint.load(tmp_path, {"model": run.model, "optimizer": run.optimizer})
        return steps(run)

    def main():
        run = models.Run(layers=2, **plan)
        steps(run)
        checkpoint.save(tmp_path, {"model": run.model, "optimizer": run.optimizer})
        losses = steps(run)
        assert resumed(**plan) == losses
        return losses

    losses = simulate(main, 8)[0]
    np.testing.assert_allclose(simulate(lambda: resumed(zero=3), 3)[0], losses, atol=1e-5)


def test_an_object_that_copies_its_state_gets_the_loaded_values(tmp_path):
    class Average:
        def __init__(self, value):
            self.x, self.count = ad.full(3, value), np.array([value])

        def state_dict(self):
            return {"x": self.x.clone(), "count": self.count}

        def load_state_dict(self, state):
            self.x, self.count = state["x"].clone(), state["count"]

    checkpoint.save(tmp_path, {"average": Average(7)})
    loaded = checkpoint.load(tmp_path, {"average": Average(0)})["average"]
    assert (loaded.x.tolist(), loaded.count.tolist()) == ([7] * 3, [7])


def test_part_of_a_checkpoint_loads_without_the_random_stream(tmp_path):
    def main():
        saved = job(1, 1)
        checkpoint.save(tmp_path, saved)
        model = Model()
        with ad.fork_rng():
            expected = ad.rand(2).tolist()
        checkpoint.load(tmp_path, {"model": model}, strict=False)
        assert ad.rand(2).tolist() == expected
        assert model.up.weight.tolist() == saved["model"].up.weight.tolist()

    simulate(main, 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_reads_little_more_than_its_slice(dim, tmp_path, monkeypatch):
    value = np.random.default_rng(0).random((1024, 2048), "float32")
    checkpoint.save(tmp_path, {"x": value})
    counts, preadv = [0] * 4, os.preadv

    def counting(*arguments):
        counts[ad.get_rank()] += (count := preadv(*arguments))
        return count

    def main():
        like = ad.zeros(value.shape, mesh=ad.init_mesh(x=4), placements=[Shard(dim)])
        assert_holds(checkpoint.load(tmp_path, {"x": meta_only(like._spec)})["x"], value)

    monkeypatch.setattr(os, "preadv", counting)
    simulate(main, 4)
    assert counts == [value.nbytes // 4] * 4


def test_replicas_share_the_writing(tmp_path):
    simulate(lambda: checkpoint.save(tmp_path, {n: ad.ones(8) for n in "abcdef"}), 3)
    assert stored_bytes(tmp_path) == [64] * 3


def test_saving_and_loading_hold_no_second_copy_of_the_state(tmp_path):
    def build():
        params = [nn.Parameter(ad.ones((512, 512), device="cpu")) for _ in range(8)]
        return {"params": params, "optimizer": ad.optim.Adam(params)}

    def extra(function, state):
        """In tensors of 1 MiB, besides the 16 moments that a fresh optimizer gains."""
        before = tracemalloc.get_traced_memory()[0] + (0 if state["optimizer"].state else 2**24)
        tracemalloc.reset_peak()
        function(tmp_path, state)
        return (tracemalloc.get_traced_memory()[1] - before) / 2**20

    gc.disable()
    tracemalloc.start()
    try:
        used, fresh = build(), build()
        for each in used["params"]:
            each.grad = ad.ones_like(each)
        used["optimizer"].step()
        for function, state in [
            (checkpoint.save, used),
            *((checkpoint.load, s) for s in (fresh, used)),
        ]:
            assert extra(function, state) < 2
    finally:
        tracemalloc.stop()
        gc.enable()


def test_an_export_takes_a_mapping_that_makes_its_arrays_when_asked(tmp_path):
    arrays = {"a": np.arange(3.0), "b": np.arange(3, 6)}
    np.savez(tmp_path / "x.npz", **arrays)
    with np.load(tmp_path / "x.npz") as lazy_arrays:
        checkpoint.export(tmp_path / "x.safetensors", lazy_arrays)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "x.safetensors"), arrays)


def test_an_export_is_a_plain_file_of_whole_tensors(tmp_path):
    import safetensors.torch  # not at the top, where real ranks would import PyTorch too

    def main():
        state = laid_out(3, MESHES["2x2"], 1)
        state = {name: x for name, x in state.items() if x.dtype != "complex128"}
        checkpoint.export(tmp_path / "x.safetensors", {**state, "tied": state["bool ()"]})

    simulate(main, 5)
    loaded = safetensors.torch.load_file(tmp_path / "x.safetensors")
    assert loaded.pop("tied") == loaded["bool ()"]
    assert len(loaded) == len(VALUES) - 2
    for name, x in loaded.items():
        assert str(x.dtype) == f"torch.{VALUES[name].dtype}"
        np.testing.assert_array_equal(x.double().numpy(), VALUES[name].astype(float))
    assert os.listdir(tmp_path) == ["x.safetensors"]


@pytest.mark.parametrize("form", ["file", "folder", "several files", "index"])
def test_hugging_face_files_load_with_a_cast_and_one_name_for_a_tied_weight(form, tmp_path):
    import safetensors.torch
    import torch

    shapes = {name: x.shape for name, x in Model().named_parameters()}
    weights = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    places = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(weights)}
    if form in ("file", "folder"):
        places = dict.fromkeys(weights, "model.safetensors")
    else:
        text = json.dumps({"weight_map": places}, indent=1).replace("\n", "\r\n")
        (tmp_path / "model.safetensors.index.json").write_text(text, "utf-8-sig")
    for file in set(places.values()):
        inside = {name: x for name, x in weights.items() if places[name] == file}
        safetensors.torch.save_file(inside, tmp_path / file)
    name = {"file": "model.safetensors", "index": "model.safetensors.index.json"}.get(form, "")

    def main():
        for wrap in (lambda m: m, lambda m: {"model": m}, lambda m: dict(m.named_children())):
            model = job(3, 0)["model"]
            state = wrap(model)
            if isinstance(state, dict):
                state.pop("dropout", None), state.pop("head", None)
            checkpoint.load(tmp_path / name, state)
            for key, x in model.named_parameters():
                assert_holds(x, weights[key].float().numpy())

    simulate(main, 3)
    assert checkpoint.read(tmp_path / name).keys() == weights.keys()


def test_shards_are_ordinary_safetensors_files(tmp_path):
    def main():
        mesh = ad.init_mesh(x=2, y=1)
        x = ad.arange(5, mesh=mesh, placements=[Shard(0), Replicate()])
        checkpoint.save(tmp_path, {"model": {"x": x}})

    simulate(main, 2)
    files = sorted(tmp_path.glob("*.safetensors"))
    parts = [safetensors.numpy.load_file(each)["model.x"].tolist() for each in files]
    assert parts == [[0, 1, 2], [3, 4]]


FIXTURE = Path(__file__).parent / "version_1"


def test_the_first_format_version_still_loads():
    def main():
        w = ad.zeros((5, 3), mesh=ad.init_mesh(x=2), placements=[Shard(1)])
        state = {"w": w, "tied": w, "half": ad.zeros((), "bfloat16"), "step": 0, "more": {}}
        checkpoint.load(FIXTURE, state)
        assert_holds(w, np.arange(15, dtype="float32").reshape(5, 3))
        assert (state["half"].item(), state["step"]) == (1.5, 12)
        assert state["more"] == {0: (0.9, math.inf), "name": "é"}
        drawn = ad.rand(3).tolist()
        ad.seed(7)
        assert [ad.rand(3).tolist() for _ in range(3)][2] == drawn

    simulate(main, 2)


def test_reading_needs_no_mpi_library():
    program = (
        "import sys; sys.modules['mpi4py'] = None; import autodist; "
        "print(autodist.checkpoint.read(sys.argv[1])['w'].sum())"
    )
    done = subprocess.run([sys.executable, "-c", program, FIXTURE], capture_output=True, cwd=ROOT)
    assert done.stdout.strip() == b"105.0", done.stderr

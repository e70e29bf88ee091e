"""Columns of tensors, fields that hold no numbers, `collate_fn`, and the end of an epoch."""

from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import autodist as ad
from autodist import Replicate, Shard
from autodist.data import DataLoader

A, B = np.arange(18.0).reshape(6, 3), -np.arange(18.0).reshape(6, 3)


def values(loader):
    return [batch.tolist() for batch in loader]


def on_any_mesh(main):
    """Runs `main(mesh)` with no mesh, and on one that leaves a rank without rows."""
    main(None)
    ad.testing.simulate(lambda: main(ad.init_mesh(dp=3)), 3)


@pytest.mark.parametrize(("length", "drop_last"), [(4, False), (3, False), (5, True)])
def test_a_loop_left_after_its_last_batch_resumes_in_the_next_epoch(length, drop_last, tmp_path):
    loader, resumed = (
        DataLoader(range(length), 2, shuffle=True, drop_last=drop_last) for _ in "ab"
    )
    list(islice(loader, 2))
    ad.checkpoint.save(tmp_path, {"loader": loader})
    ad.checkpoint.load(tmp_path, {"loader": resumed})
    unbroken = values(loader)
    assert len(unbroken) == 2
    assert values(resumed) == unbroken


def test_a_state_saved_inside_the_loop_at_the_last_batch_resumes_empty_and_warns():
    loader, resumed = DataLoader(range(4), 2), DataLoader(range(4), 2)
    for _ in loader:
        state = loader.state_dict()
    resumed.load_state_dict(state)
    with pytest.warns(UserWarning, match="empty"):
        assert values(resumed) == []
    assert values(resumed) == [[0, 1], [2, 3]]


def test_a_loop_left_midway_resumes_there_and_an_old_iterator_moves_nothing():
    loader, resumed = DataLoader(range(4), 2), DataLoader(range(4), 2)
    old = iter(loader)
    next(old), next(old)
    list(islice(loader, 1))
    del old
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == [[2, 3]]


def test_tensors_are_columns_as_arrays_are_wherever_they_lie():
    def main(mesh):
        a = ad.to_tensor(A) if mesh is None else ad.shard_tensor(A, mesh, [Shard(1)])
        expected = list(DataLoader((A, B), 2, shuffle=True))
        for b in (ad.to_tensor(B), B, B.tolist()):
            pairs = list(DataLoader((a, b), 2, mesh=mesh, shuffle=True))
            assert len(pairs) == 3
            for (x, y), (wanted_x, wanted_y) in zip(pairs, expected):
                assert (x.tolist(), y.tolist()) == (wanted_x.tolist(), wanted_y.tolist())
                assert x.placements == y.placements == (mesh and [Shard(0)])
        assert values(DataLoader(a, 4, mesh=mesh)) == [A[:4].tolist(), A[4:].tolist()]

    on_any_mesh(main)


def test_fields_without_numbers_are_lists_of_the_whole_batch():
    items = [
        {"x": 1, "id": "a", "tags": [], "pair": [0.5, Path("p")], "note": None},
        {"x": 2, "id": "b", "tags": ["u", "v"], "pair": [1.5, Path("q")], "note": "n"},
    ]

    def main(mesh):
        (batch,) = DataLoader(items, 2, mesh=mesh)
        assert (batch["x"].tolist(), batch["x"].placements) == ([1, 2], mesh and [Shard(0)])
        assert (batch["id"], type(batch["id"])) == (["a", "b"], list)
        assert (batch["tags"], batch["note"]) == ([[], ["u", "v"]], [None, "n"])
        assert (batch["pair"][0].tolist(), batch["pair"][1]) == ([0.5, 1.5], [Path("p"), Path("q")])
        assert list(DataLoader([[], ["u"]], 2, mesh=mesh)) == [[[], ["u"]]]
        for names in (list("abcdef"), np.array(list("abcdef"))):
            batches = DataLoader({"x": A, "id": names}, 4, mesh=mesh)
            assert [each["id"] for each in batches] == [list("abcd"), list("ef")]

    on_any_mesh(main)


def test_collate_fn_pads_the_global_batch_alike_on_any_mesh():
    def pad(rows):
        width = max(map(len, rows))
        ids = np.array([row + [0] * (width - len(row)) for row in rows])
        lengths = list(map(len, rows))
        mask, total = ad.to_tensor(ids) > 0, np.array(sum(lengths))
        return {"ids": ids, "more": (mask, lengths, total), "width": width, "rows": rows}

    def main(mesh):
        first, last = DataLoader([[1], [2, 3, 4], [5, 6]], 2, mesh=mesh, collate_fn=pad)
        mask, lengths, total = first["more"]
        assert (first["ids"].tolist(), last["ids"].tolist()) == ([[1, 0, 0], [2, 3, 4]], [[5, 6]])
        assert (mask.sum().item(), lengths.tolist(), total.item()) == (4, [1, 3], 4)
        assert (first["width"], first["rows"]) == (3, [[1], [2, 3, 4]])
        if mesh is not None:
            assert first["ids"].placements == mask.placements == [Shard(0)]
            assert total.placements == [Replicate()]
        sums = DataLoader((A, B), 6, mesh=mesh, collate_fn=lambda items: sum(a for a, _ in items))
        assert values(sums) == [A.sum(0).tolist()]

    on_any_mesh(main)


def test_the_guard_sees_a_collate_fn_that_differs_between_ranks():
    def main():
        shifted = lambda items: np.array(items) + ad.get_rank()  # noqa: E731
        (batch,) = DataLoader(range(2), 2, mesh=ad.init_mesh(dp=2), collate_fn=shifted)
        batch.numpy()

    with pytest.raises(RuntimeError, match="rank 1"):
        ad.testing.simulate(main, 2)


def test_items_that_draw_are_the_same_on_any_mesh_and_leave_the_stream_alone():
    class Noisy:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return ad.rand(())

    def main():
        loader = DataLoader(Noisy(), 4, mesh=ad.init_mesh(dp=-1))
        return [x for batch in values(loader) + values(loader) for x in batch], ad.rand(()).item()

    ((noise, after),) = ad.testing.simulate(main, 1)
    assert len(set(noise)) == 10
    assert [after] == ad.testing.simulate(lambda: ad.rand(()).item(), 1)
    assert ad.testing.simulate(main, 3) == [(noise, after)] * 3

"""The tape: what it saves, what it sends, and what it refuses."""

import gc
import weakref

import numpy as np
import pytest

import autodist as ad
from autodist import Partial, Replicate, Shard, nn
from autodist.autograd import TensorWrapper
from autodist.autograd.reuse import added_in_place
from autodist.core.context import observing
from autodist.debug import CommDebugMode
from autodist.nn import functional as F
from autodist.ops.distributed import buckets
from autodist.testing import simulate


def leaf(value):
    return ad.to_tensor(value, "float64", stop_gradient=False)


def on_mesh(value, placement):
    return ad.shard_tensor(value, ad.init_mesh(x=-1), [placement], "float64", stop_gradient=False)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_chain_of_30_additions_keeps_no_intermediate_buffer(no_collector):
    x = total = leaf(np.ones(4))
    buffers = []
    for _ in range(30):
        total = total + x
        buffers.append(weakref.ref(total._data))
    assert [ref() is not None for ref in buffers] == [False] * 29 + [True]
    total.sum().backward()
    assert x.grad.tolist() == [31] * 4


def test_only_buffers_that_a_needed_gradient_reads_are_kept(no_collector):
    x, frozen = leaf(np.ones((2, 2))) + 0, ad.ones((2, 2), "float64")
    unread, read = weakref.ref(x._data), weakref.ref(frozen._data)
    y = ad.tanh(x @ frozen)
    output = weakref.ref(y._data)
    loss = y.sum()
    del x, frozen, y
    assert unread() is None and read() is not None and output() is not None
    loss.backward()
    assert read() is None and output() is None


def test_a_meta_only_save_reshards_without_sending_and_cannot_be_read():
    def main():
        x = on_mesh(np.ones((5, 4)), Shard(0))
        wrapper = TensorWrapper(x, no_need_buffer=True)
        assert "shape=(5, 4)" in repr(wrapper) and "Shard(0)" in repr(wrapper)
        with CommDebugMode() as comm:
            moved = ad.reshard(wrapper.recover(), x.process_mesh, [Shard(1)])
            elsewhere = ad.reshard(moved, ad.ProcessMesh([1]), [Replicate()])
        assert comm.get_total_counts() == 0 and elsewhere.shape == (5, 4)
        assert (moved.local_shape, moved.dtype, x.placements) == ((5, 2), x.dtype, [Shard(0)])
        for read in (moved.numpy, moved.to_local, (moved * 2).sum().item):
            with pytest.raises(RuntimeError, match="meta-only"):
                read()
        assert TensorWrapper(x).recover().tolist() == x.tolist()

    simulate(main, 2)


def test_an_unneeded_gradient_is_neither_computed_nor_sent():
    def main():
        x, w = on_mesh(np.ones((4, 3)), Shard(0)), on_mesh(np.ones((3, 2)), Replicate())
        y, ran = x @ w, []
        with CommDebugMode() as comm, observing(op_observers=[lambda s, *_: ran.append(s.op.name)]):
            (grad,) = ad.grad(y, x, y.detach())
        assert "outer_sum" not in ran and comm.get_total_counts() == 0 and w.grad is None
        return grad.tolist()

    assert simulate(main, 2)[0] == [[6] * 3] * 4


@pytest.mark.parametrize(("limit", "count"), [(2**22, 1), (40 * 8 * 5, 4), (8, 20)])
def test_parameter_gradients_are_reduced_in_buckets(monkeypatch, limit, count):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", limit)

    def main():
        weights = [on_mesh(np.ones(40), Replicate()) for _ in range(20)]
        x = on_mesh(np.ones((5, 40)), Shard(0)).detach()
        # Each weight is used twice, and through a linear chain.
        y = sum(x * w * index + x * (2 * w.reshape(1, 40)) for index, w in enumerate(weights))
        with CommDebugMode() as comm:
            y.backward(x)
        assert comm.get_comm_counts() == {"all_reduce": count}
        assert all(w.grad.placements == [Replicate()] for w in weights)
        return [w.grad.numpy()[0] for w in weights]

    assert simulate(main, 3)[2] == [5 * (index + 2) for index in range(20)]


def test_a_gathers_gradient_is_one_reduce_scatter():
    def main():
        w, x = on_mesh(np.ones(5), Shard(0)), on_mesh(np.ones((4, 5)), Shard(0)).detach()
        y = x * ad.reshard(ad.exp(w - 1), w.process_mesh, [Replicate()])
        with CommDebugMode() as comm:
            y.backward(x)
        return comm.get_comm_counts(), w.grad.tolist()

    assert simulate(main, 2)[1] == ({"reduce_scatter": 1}, [4] * 5)


def test_a_plain_leaf_gets_a_plain_reduced_gradient():
    def main():
        w = leaf(1.0)
        (on_mesh([1, 2, 3, 4], Shard(0)) * w).sum().backward()
        return w.grad.process_mesh, w.grad.item()

    assert simulate(main, 3) == [(None, 10)] * 3


def test_a_rank_outside_the_mesh_cannot_read_a_plain_gradient():
    def main():
        w = leaf(1.0)
        (ad.ones(4, mesh=ad.ProcessMesh([0, 1]), placements=[Shard(0)]) * w).sum().backward()
        if ad.get_rank() < 2:
            return w.grad.item()
        with pytest.raises(RuntimeError, match="no buffer"):
            w.grad.item()

    assert simulate(main, 3) == [4, 4, None]


def test_no_sync_sends_once_for_many_backwards():
    def main():
        w, x = on_mesh([1.0], Replicate()), on_mesh([1, 2, 3], Shard(0)).detach()
        with CommDebugMode() as comm:
            with ad.no_sync():
                for _ in range(2):
                    (x * w).backward(x)
            assert w.grad.placements == [Partial()] and w.grad.numpy() == 28
            (x * w).backward(x)
        return comm.get_comm_counts(), w.grad.placements, w.grad.tolist()

    assert simulate(main, 2)[0] == ({"all_reduce": 2}, [Replicate()], [42])  # one is numpy()'s


@pytest.mark.parametrize("order", [1, -1])
def test_no_sync_reduces_gradients_whose_reduce_types_differ_on_an_axis(order):
    parts = np.array([[1.0, -2.0], [4.0, 3.0], [-2.0, 8.0]])

    def main():
        w = on_mesh([1.0, 1.0], Replicate())
        for placement in [Partial(), Partial(ad.ReduceType.kRedAvg)][::order]:
            with ad.no_sync():
                w.backward(ad.from_local(parts[ad.get_rank()], w.process_mesh, [placement]))
        return w.grad.placements, w.grad.to_local().tolist()

    assert simulate(main, 3) == [([Replicate()], (parts.sum(0) + parts.mean(0)).tolist())] * 3


def test_hooks_see_reduced_gradients_and_may_replace_them():
    def main():
        w, seen = on_mesh([1.0], Replicate()), []
        h = w * 3
        h.register_hook(lambda g: seen.append((g.placements, g.tolist())))
        h.register_hook(lambda g: g * 2)
        w.register_hook(lambda g: g + 1)
        w.register_hook(lambda g: g * 0).remove()
        (on_mesh([1, 2, 3, 4], Shard(0)) * h).sum().backward()
        return seen, w.grad.tolist()

    assert simulate(main, 3)[1] == ([([Replicate()], [10])], [61])


def test_gradients_accumulate_and_are_never_shared():
    x, y, upstream = leaf([1.0]), leaf([1.0]), ad.to_tensor([5.0], "float64")
    for _ in range(2):
        (x + y).backward(upstream)
    x.grad *= 2
    assert (x.grad.item(), y.grad.item(), upstream.item()) == (20, 10, 5)


def test_changing_a_tensor_in_place_leaves_the_saved_value_alone():
    w = nn.Parameter(leaf([3.0]))
    before, loss = w.detach(), (w * w).sum()
    w.grad = [1.0]
    ad.optim.AdamW([w], lr=1).step()
    w.grad = None
    loss.backward()
    assert (w.grad.item(), before.item()) == (6, 3) and w.item() < 2.5


def test_grad_reaches_an_intermediate_and_leaves_the_rest_of_the_tape_whole():
    x = leaf(2.0)
    h = x * x
    assert ad.grad(h * h, h)[0].item() == 8
    h.backward()
    assert x.grad.item() == 4


def test_a_tape_of_100_000_nodes_needs_no_recursion():
    x = y = leaf(0.0)
    for _ in range(100_000):
        y = y + 1.0
    y.backward()
    del y
    assert x.grad.item() == 1


def test_no_grad_tapes_nothing_and_works_as_a_decorator():
    @ad.no_grad()
    def double(x):
        return x * 2

    assert double(leaf(1.0)).stop_gradient and not (leaf(1.0) * 2).stop_gradient


def test_a_second_backward_needs_retain_graph():
    x = leaf(3.0)
    y = x * x
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match=r"multiply.*freed.*retain_graph=True"):
        y.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: leaf([1, 2]).backward(), "not one element"),
        (lambda: leaf([1, 2]).backward([1.0]), r"shape \(1,\), not \(2,\)"),
        (lambda: ad.ones(()).backward(), "stop_gradient=False"),
        (lambda: ad.grad(leaf(1) * 2, leaf(1)), "allow_unused=True"),
        (lambda: ad.to_tensor([1], stop_gradient=False), "floating-point"),
        (lambda: leaf(1).__iadd__(1), "no_grad"),
    ],
)
def test_misuse_names_its_fix(action, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        action()


def test_a_cut_vocabulary_is_never_gathered():
    rng = np.random.default_rng(0)
    table, ids, targets = rng.normal(size=(1001, 4)), *rng.integers(1001, size=(2, 6))

    def main():
        w = on_mesh(table, Shard(0))
        with CommDebugMode() as comm:
            loss = F.cross_entropy(F.linear(F.embedding(ids, w), w), targets)
            loss.backward()
        assert set(comm.get_comm_counts()) == {"all_reduce"} and comm.get_comm_bytes() < 1001 * 8
        return loss.item(), w.grad.placements

    logits = table[ids] @ table.T
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(6), targets])
    assert simulate(main, 3)[0] == (pytest.approx(expected), [Shard(0)])


def test_a_real_leaf_gets_the_real_part_of_a_complex_gradient():
    x = leaf([1.0, 2.0])
    (abs(x * 1j) + x).sum().backward()
    assert (x.grad.dtype, x.grad.tolist()) == (x.dtype, [2, 2])


def test_a_hook_that_only_looks_may_run_on_one_rank():
    def main():
        w, x = on_mesh([1.0], Replicate()), on_mesh([1, 2], Shard(0))
        h = x * w
        for tensor in (w, h) if ad.get_rank() == 0 else ():
            tensor.register_hook(lambda g: None)
        h.sum().backward()
        return (x * w.grad).sum().item()

    assert simulate(main, 2) == [9, 9]


def test_a_step_refuses_a_plain_parameter_whose_gradient_is_elsewhere():
    def main():
        w = leaf([1.0])
        (ad.ones(2, mesh=ad.ProcessMesh([0])) * w).sum().backward()
        ad.optim.SGD([w]).step()

    with pytest.raises(RuntimeError, match="place it on that mesh"):
        simulate(main, 2)


def test_an_average_of_large_integers_does_not_overflow():
    def main():
        placements = [Partial(ad.ReduceType.kRedAvg)]
        return ad.shard_tensor([2**62 + 1, -7], ad.init_mesh(x=3), placements).tolist()

    assert simulate(main, 3)[0] == [2**62 + 1, -7]


def test_a_hook_whose_own_backward_frees_the_tape_ahead_is_told_so():
    inner = ad.tanh(leaf([1.0, 2.0]))
    outer = inner * inner
    outer.register_hook(lambda g: inner.backward(g))
    with pytest.raises(RuntimeError, match="tanh, whose saved values an earlier backward has"):
        outer.sum().backward()


def test_adding_up_large_gradients_in_place_changes_nothing_that_can_be_seen():
    def backward(**observers):
        x, seen = ad.to_tensor(start, device="cpu", stop_gradient=False), []
        upstream, y = ad.to_tensor(start, device="cpu"), 2 * x
        z = y + 1
        z.register_hook(seen.append)
        with observing(**observers):
            (x + y + z + 3 * y + y.T.T + x.reshape(-1).reshape(x.shape)).backward(upstream)
        for untouched in (upstream, *seen):
            np.testing.assert_array_equal(untouched.numpy(), start)
        np.testing.assert_array_equal(x.grad.numpy(), 14 * start)

    start = np.arange(2.0**15, dtype="float32").reshape(128, -1)
    backward()
    backward(op_observers=[lambda *_: None])
    terms = [ad.to_tensor(start, device="cpu")]
    expected = terms[0] + (term := ad.ones(start.shape, device="cpu"))
    with ad.no_grad():
        total = added_in_place(terms, 0, term)
        assert total._data is terms[0]._data and total._fingerprint == expected._fingerprint
        assert added_in_place(terms, 0, term) is None  # `total` shares the buffer

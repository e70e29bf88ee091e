"""The compiled twins against the Python functions that they stand in for."""

import gc
import hashlib
import inspect
import signal
import sys
import tracemalloc
import weakref
from _thread import interrupt_main
from functools import partial

import numpy as np
import pytest

import autodist as ad
from autodist.core import twins
from autodist.core.context import Context, acting_as, current
from autodist.core.resolve import Step
from tests.support import jobs, models

SCALARS = [0, 1, -1, -2, True, False, 0.0, 2.5, 1e-40, 1e35, 2**70, np.nan, np.inf, np.float32(3)]


def tensors():
    """Results of every kind of call, each made twice, since a twin leaves the first to Python."""
    mesh, rng = ad.init_mesh(x=-1), np.random.default_rng(0)

    def leaf():
        return ad.shard_tensor(rng.normal(size=(5, 4)), mesh, [ad.Shard(0)], stop_gradient=False)

    def chain(x, w):
        return ad.exp(ad.sin(x * w + 0.5) * 2 - w) / 3.0

    static = ad.to_static(chain)
    for _ in range(2):
        x, w, many = leaf(), leaf(), [leaf() for _ in range(70)]
        yield from (x * scalar for scalar in SCALARS)
        h = ad.tanh(x * w)
        h.register_hook(lambda g: g * 2)
        q, r = ad.linalg.qr(x)
        y = (h + h * x).sum() + ad.concat(many).sum() + (q @ r).sum() + static(x, w).sum()
        y = y + ad.recompute(chain, x, w).sum() + ad.astype(x, "float32").sum()
        y.backward(retain_graph=True)
        (slope,) = ad.grad(y, x, create_graph=True)
        (slope * slope).sum().backward()
        x.backward(ad.ones_like(x))
        yield from (y, slope, x.grad, w.grad, many[0].grad, many[-1].grad)
        with ad.no_grad():
            yield static(x, w)
    for plan in ({}, {"zero": 3}, {"tp": mesh.shape[0]}):
        run = models.Run(layers=1, **plan)
        run.step()
        yield run.backward()
        yield from (each.grad for each in run.model.parameters())
        yield from run.model.parameters()


def report():
    summary = hashlib.sha256()
    with ad.debug.CommDebugMode() as comm:
        for x in tensors():
            summary.update(repr((x._fingerprint, x.placements, x.requires_grad)).encode())
            summary.update(x.numpy().tobytes())
    mine = summary.hexdigest(), comm.get_total_counts(), next(current().tape_order)
    print(f"{twins.compiled is not None}|{mine}\n", end="")


@pytest.mark.mpi
def test_twins_change_no_bit_fingerprint_or_message_and_ranks_may_differ_in_having_them(tmp_path):
    source = """
        import sys
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank in {without}:
            sys.modules["autodist.core._twins"] = None
        from tests.core.test_twins import report
        report()
    """
    found = set()
    for without in ([], [1], [0, 1]):
        job = jobs.run_source(tmp_path, 2, source.format(without=without)).ok()
        compiled, summaries = zip(*(line.split("|") for line in job.out.splitlines()))
        assert compiled.count("False") == len(without)
        found |= set(summaries)
    assert len(found) == 1


def test_no_reference_is_leaked_or_lost_on_success_or_error():
    x, w = (ad.randn((4, 4), stop_gradient=False, device="cpu") for _ in range(2))
    static, ids = ad.to_static(lambda x: ad.tanh(x * w + 0.5) - w), ad.to_tensor([9], device="cpu")

    def refuse(g):
        raise KeyError("from a hook")

    def work():
        (static(x) @ ad.nn.functional.layer_norm(w, 4) * 0).sum().backward()
        x.grad = w.grad = None
        with pytest.raises(IndexError):
            ad.nn.functional.embedding(ids, w)
        h = x * 2.5
        h.register_hook(refuse)
        with pytest.raises(KeyError):
            (h * w).sum().backward()

    def measure(rounds):
        for _ in range(rounds):
            work()
        gc.collect()
        held = (x, w, x._data, w._data, x._spec, x._node, w._node, current(), float)
        return [sys.getrefcount(each) for each in held], tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (counts, before), (later, after) = measure(50), measure(500)
    finally:
        tracemalloc.stop()
    assert later == counts
    assert after - before < 8 * 500  # less than one object for each round


def test_a_kernel_that_raises_leaves_the_rank_as_it_was():
    def main():
        weight, before = ad.ones((3, 2), device="cpu"), (current(), np.geterr())
        lookup = ad.to_static(lambda ids: ad.nn.functional.embedding(ids + 0, weight))
        for call in (lookup, lookup.__wrapped__) * 2:
            with pytest.raises(IndexError, match="id 7"):
                call(ad.to_tensor([7], device="cpu"))
            assert (current(), np.geterr()) == before

    ad.testing.simulate(main, 2)


def test_ctrl_c_stops_a_replay_before_its_next_op():
    with acting_as(Context()) as context:
        x, reached = ad.ones(3, device="cpu"), []
        static = ad.to_static(lambda x: ad.cos(ad.sin(x)))
        static(x)
        # Neither kernel runs Python code, which would itself notice the signal.
        presses = map(interrupt_main, [signal.SIGINT])
        kernels = {"sin": partial(next, presses), "cos": reached.append}
        for step in context.cache.values():
            if isinstance(step, Step) and step.op.name in kernels:
                step.kernel = kernels[step.op.name]
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                static(x)
        finally:
            signal.signal(signal.SIGINT, before)
        assert not reached and current() is context


def test_a_proxy_passes_for_its_tensor():
    x, seed = ad.to_tensor([1.0, 2.0], stop_gradient=False), ad.to_tensor([3.0, 5.0])
    static = ad.to_static(lambda x: x * x + 1)
    for call in (static, static.__wrapped__) * 2:
        x.grad, y = None, call(weakref.proxy(x))
        y.backward(weakref.proxy(seed))
        assert (y.tolist(), x.grad.tolist()) == ([2, 5], [6, 20])


def test_an_op_has_a_signature():
    assert inspect.signature(ad.add).bind(1, 2).args == (1, 2)


UNARY = ["exp", "log", "sin", "sqrt", "tanh", "negative", "abs", "floor", "square", "sign"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "pow", "atan2", "hypot"]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("shape", [(3, 7), (70, 71)])
def test_replay_in_place_equals_eager_and_spares_what_is_still_seen(dtype, shape):
    def everything(x, w, point):
        results = [getattr(ad, name)(x + w) for name in UNARY]
        for op in (getattr(ad, name) for name in BINARY):
            results += [op(x + w, w), op(w, x + w), op(x + w, 0.3), op(2, x + w)]
            results += [op(x + w, point), op(x + w, w[0]), op((x + w).T, w.T)]
        kept = x + w
        view = kept.reshape(-1)
        return [*results, view, kept * 2.0, x * 2.0, x, view]

    rng, static = np.random.default_rng(0), ad.to_static(everything)
    arrays = [rng.normal(size=each).astype(dtype) for each in (shape, shape, ())]
    for taped in (False, True):
        inputs = [ad.to_tensor(a, device="cpu", stop_gradient=not taped) for a in arrays]
        pairs = list(zip(static(*inputs), everything(*inputs), strict=True))
        for replayed, eager in pairs:
            np.testing.assert_array_equal(replayed.numpy(), eager.numpy(), strict=True)
            assert replayed._fingerprint == eager._fingerprint
            if taped:
                grads = [ad.grad(y.sum(), inputs[0], retain_graph=True) for y in (replayed, eager)]
                np.testing.assert_array_equal(grads[0][0].numpy(), grads[1][0].numpy())
        assert [x.numpy().tobytes() for x in inputs] == [a.tobytes() for a in arrays]
        assert len({id(x) for x in [*inputs, *(y for y, _ in pairs)]}) == len(pairs) + 3

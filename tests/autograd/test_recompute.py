"""`recompute` changes memory, and nothing else."""

import gc
import weakref

import numpy as np
import pytest

import autodist as ad
from autodist import nn
from autodist.core.context import current, setting
from autodist.core.rng import Excerpt
from autodist.nn import functional as F
from tests.support.layouts import parse


def direct(fn, *args, **kwargs):
    return fn(*args, **kwargs)


def blocks_and_batch(mesh):
    ad.seed(3)
    blocks = nn.ModuleList(
        nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 7), nn.GELU(), nn.Dropout(0.4), nn.Linear(7, 6))
        for _ in range(3)
    )
    plan = {"*.1": ad.parallel.ColwiseParallel(), "*.4": ad.parallel.RowwiseParallel()}
    ad.parallel.parallelize(blocks, mesh, plan)
    return blocks, ad.randn((5, 6), mesh=mesh, placements=parse("S0 R"))


def step(call, mesh, **state):
    blocks, x = blocks_and_batch(mesh)
    with setting(**state):
        for block in blocks:
            x = x + call(block, x)
    loss = (x * ad.randn(x.shape)).sum()
    with ad.debug.CommDebugMode() as comm:
        loss.backward()
    grads = [p.grad.numpy() for p in blocks.parameters()]
    return [*grads, ad.rand((3,)).numpy()], comm.get_total_counts()


@pytest.mark.parametrize(
    "state", [{}, {"excerpt": lambda shape: Excerpt(0, 4, 99)}, {"autocast": ad.bfloat16}]
)
def test_gradients_and_later_draws_are_bitwise_those_of_the_direct_call(state):
    def main():
        mesh = ad.init_mesh(dp=3, tp=2)
        for pair in zip(step(ad.recompute, mesh, **state)[0], step(direct, mesh, **state)[0]):
            np.testing.assert_array_equal(*pair)

    ad.testing.simulate(main, 6)


def test_parameter_gradients_share_the_outer_buckets():
    def main():
        mesh = ad.init_mesh(dp=3, tp=1)
        assert step(ad.recompute, mesh)[1] == step(direct, mesh)[1] == 1

    ad.testing.simulate(main, 3)


class Square(ad.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.saved_tensors[0]


def test_activations_are_freed_until_backward_and_after_it():
    buffers, w = [], ad.ones((4, 4), stop_gradient=False)

    def block(x):
        hidden = ad.tanh(x @ w)
        buffers.append(weakref.ref(hidden._data))
        return Square.apply(hidden) @ w

    gc.disable()
    try:
        y = ad.recompute(block, ad.ones((3, 4)))
        assert [each() for each in buffers] == [None]
        y.sum().backward()
        assert [each() for each in buffers] == [None, None]
    finally:
        gc.enable()


def test_nested_calls_have_gradients_of_second_order():
    def gradients(call):
        ad.seed(1)
        w = ad.randn((3, 3), "float64", stop_gradient=False)

        def inner(xs, *, scale):
            return F.dropout(ad.sin(xs[0] @ w), 0.3) * scale, ad.exp(xs[0])

        def outer(x):
            a, b = call(inner, [ad.tanh(x @ w)], scale=2.0)
            return {"y": a * b}

        loss = call(outer, ad.randn((4, 3), "float64"))["y"].sum()
        (first,) = ad.grad(loss, w, create_graph=True)
        return first.numpy(), ad.grad((first * first).sum(), w)[0].numpy()

    np.testing.assert_allclose(gradients(ad.recompute), gradients(direct), rtol=1e-12)


def test_a_retained_graph_runs_backward_twice():
    x = ad.to_tensor([1.0, 2.0], stop_gradient=False)
    y = ad.recompute(lambda x: ad.sin(x * x), x).sum()
    y.backward(retain_graph=True)
    y.backward()
    np.testing.assert_allclose(x.grad.numpy(), 4 * np.cos([1, 4]) * [1, 2], rtol=1e-6)


def test_an_argument_may_change_before_backward_but_a_closed_over_tensor_may_not():
    w, x = ad.to_tensor(2.0, stop_gradient=False), ad.to_tensor(3.0)
    first, second = (ad.recompute(lambda x: (w * x) ** 2, x) for _ in range(2))
    x += 1
    assert ad.grad(first, w)[0].item() == 36
    with ad.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="computed something else"):
        second.backward()
    assert current().op_observers == []


def test_ranks_whose_local_ops_save_differently_replay_together():
    def main():
        mesh = ad.init_mesh(x=2)
        x = ad.shard_tensor([1.0, 2.0], mesh, parse("S0"), stop_gradient=False)
        uneven = ad.local_map(lambda x: x * x if ad.get_rank() else x + 1, [parse("S0")])
        y = ad.recompute(lambda x: uneven(x + x.sum()), x)
        return ad.grad(y.sum(), x)[0].tolist()

    assert ad.testing.simulate(main, 2) == [[12, 21]] * 2


@pytest.mark.parametrize("by_keyword", [True, False])
def test_a_write_into_a_result_reaches_the_keyword_or_closure_that_it_views(by_keyword):
    w = ad.ones((2, 2), stop_gradient=False)
    x = w * 2
    row = ad.recompute(lambda t: t[0], t=x) if by_keyword else ad.recompute(lambda: x[0])
    row.mul_(3)
    x.sum().backward()
    assert x.tolist() == w.grad.tolist() == [[6, 6], [2, 2]]

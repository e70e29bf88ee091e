"""What a user may write that must either do what it says or raise."""

import ast
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import autodist as ad
from autodist import Shard, nn
from autodist.core.dispatch import OPS, Op
from autodist.core.op import Declaration
from autodist.testing import simulate


def test_assigning_data_replaces_the_value_and_keeps_the_rest():
    def main():
        p, seen = nn.Parameter(ad.shard_tensor([1.0, 2], ad.init_mesh(x=2), [Shard(0)])), []
        p.register_hook(seen.append)
        p.data = ad.zeros(2)
        assert p.tolist() == [0, 0] and p.placements == [Shard(0)]
        p.data -= 1
        p.data = ad.concat([p.data, p.data]).astype("float64")
        (p * p).sum().backward()
        return p.grad.tolist(), str(p.grad.dtype), len(seen), p.data.requires_grad

    assert simulate(main, 2) == [([-2] * 4, "float64", 1, False)] * 2


WRITES = [
    "x[0].zero_()",
    "x[:, 0][1] = 5",
    "x.T[1:].mul_(2)",
    "x.view(-1)[::2] = 7",
    "x.data[1].add_(1)",
    "x[1].detach().fill_(3)",
    "x.data.unbind(1)[2].neg_()",
    "x.data.split(1)[1].view(3).copy_(x[0].detach())",
    "a, b = x[:, 0], x[0]; a.zero_(); b.add_(1)",
    "y = x.reshape(3, 2); x.add_(1); y[0, 0] = 9",
    "x[[0]].zero_(); x.clone().zero_(); (x + 0)[0].zero_()",
    "x[0] += 1",
]


@pytest.mark.parametrize("code", WRITES)
def test_a_write_into_a_view_reaches_its_base_as_in_pytorch(code):
    import torch

    def written(w):
        exec(code, {"x": (x := w * 1)})
        y = x * 2
        y.sum().backward()
        return y.tolist(), w.grad.tolist()

    values = np.arange(6.0).reshape(2, 3)
    expected = written(torch.tensor(values, requires_grad=True))

    def main():
        return written(ad.shard_tensor(values, ad.init_mesh(x=2), [Shard(1)], stop_gradient=False))

    assert simulate(main, 2) == [expected] * 2


def test_a_write_spares_the_tape_and_an_augmented_assignment_spares_the_base():
    x = ad.to_tensor([[1.0, 2.0]], stop_gradient=False)
    y = x * 1
    loss, row = (y * y).sum(), y[0]
    row += 1
    assert y.tolist() == [[1, 2]]
    y[0].zero_()
    loss.backward()
    assert x.grad.tolist() == [[2, 4]]
    with pytest.raises(RuntimeError, match="a leaf that needs a gradient"):
        x[0].zero_()
    assert x.tolist() == [[1, 2]]


def test_loading_into_a_detached_snapshot_spares_the_weight(tmp_path):
    layer = nn.Linear(1, 1)
    layer.register_buffer("anchor", layer.weight.detach())
    state = {"weight": np.ones((1, 1)), "bias": np.ones(1), "anchor": np.zeros((1, 1))}
    layer.load_state_dict(state)
    ad.checkpoint.save(tmp_path, {"average": [ad.zeros(1)]})
    ad.checkpoint.load(tmp_path, {"average": [layer.bias.detach()]})
    assert (layer.weight.item(), layer.bias.item(), layer.anchor.item()) == (1, 1, 0)


def test_a_kept_state_dict_follows_the_module_and_augmented_writes_reach_it():
    def main():
        mesh = ad.init_mesh(x=2)
        model, average = (ad.parallel.parallelize(nn.Linear(2, 1, bias=False), mesh) for _ in "ab")
        live, mean = (each.state_dict(keep_vars=False)["weight"] for each in (model, average))
        ad.parallel.fully_shard(model, "x")
        live.fill_(8), mean.zero_()
        optimizer = ad.optim.Adam(model.parameters(), lr=1, eps=0)
        for _ in range(2):
            model.weight.grad = ad.ones_like(model.weight)
            optimizer.step()
            mean *= 0.5
            mean += 0.5 * live
            model.weight.data -= 1
        return live.tolist(), average.weight.tolist()

    np.testing.assert_allclose(simulate(main, 2), [([[4, 4]], [[4.25, 4.25]])] * 2, 1e-5)


def test_old_data_stays_apart_once_data_is_replaced():
    p = nn.Parameter([1.0])
    old, p.data = p.data, 5 * p.data
    assert (old.mul_(2).item(), p.item()) == (2, 5)


@pytest.mark.parametrize("kept", [False, True])
def test_a_detached_tensor_is_the_same_whether_or_not_its_base_lives(kept):
    h = 2 * ad.ones(1, stop_gradient=False)
    detached = h.detach()
    h += 10
    h = h if kept else None
    assert detached.mul_(2).item() == 4


def test_views_keep_neither_a_long_chain_nor_a_tape():
    rest = ad.arange(4000.0)
    first = weakref.ref(rest)
    for _ in range(1000):
        batch, rest = rest[:4].reshape(2, 2), rest[4:]
    assert first() is None and batch.detach().sum().item() == 4 * 3997.5
    h = ad.sin(hidden := 2 * ad.ones(2, stop_gradient=False))
    with ad.no_grad():
        last = h[-1]
    saved = weakref.ref(hidden._data)
    del h, hidden
    assert saved() is None and last.item() == pytest.approx(np.sin(2))


def test_a_reshaped_temporary_can_be_written():
    y = ad.zeros(6).reshape(2, 3)
    y[0, 0] = 1
    assert y.sum().item() == 1


@pytest.mark.parametrize("name", ["require_grad", "requires_grads", "requires_grad_", "stop_grad"])
def test_a_misspelt_switch_of_a_parameter_is_refused(name):
    with pytest.raises(AttributeError, match=r"did you mean '(requires_grad|stop_gradient)'"):
        setattr(nn.Parameter([1.0]), name, False)


@pytest.mark.parametrize("name", ["no_decay", "main_grad", "requires_grad_sync", "name"])
def test_a_parameter_takes_tags(name):
    setattr(p := nn.Parameter([1.0]), name, 3)
    assert getattr(p, name) == 3


@pytest.mark.parametrize(
    "fn",
    [
        lambda v: ad.sum([v[0], v[1]]),
        lambda v: ad.add([[v[0], 0.0], [0.0, v[1]]], 1).sum(),
        lambda v: (ad.ones(2) * (v[0], v[1])).sum(),
        lambda v: (x := ad.zeros(2), x.__setitem__(..., [v[0], v[1]]), x.sum())[2],
    ],
)
def test_tensors_in_a_list_get_their_gradients(fn):
    v = ad.to_tensor([1.0, 2], stop_gradient=False)
    assert ad.grad(fn(v), v)[0].tolist() == [1, 1]


@pytest.mark.parametrize("fn", [np.sum, np.median, np.asarray])
def test_numpy_warns_that_it_leaves_the_tape(fn):
    v = ad.to_tensor([1.0, 2], stop_gradient=False)
    with pytest.warns(UserWarning, match="none will flow"):
        np.testing.assert_array_equal(fn(v), fn([1.0, 2]))
    fn(v.sum()), fn(v.detach()), ad.no_grad()(fn)(v)


def test_every_op_refuses_a_keyword_that_it_does_not_read():
    for op in OPS.values():
        operands = [ad.ones(1)] * len(op.operands.split())
        with pytest.raises(TypeError, match=f"{op.name} takes .* but got unheard_of"):
            op(*operands, unheard_of=3)


@pytest.mark.parametrize(
    "mistake",
    [
        {"vjp": {"x": lambda g: g, "why": lambda g: g}},
        {"vjp": {"x why": lambda g: (g, g)}},
        {"vjp": {"x": lambda g, why: g}},
        {"aside": "why"},
        {"scales": "why"},
    ],
)
def test_a_declaration_that_names_what_the_op_lacks_is_refused(mistake):
    with pytest.raises(TypeError, match="'why', which the op lacks"):
        Op("misdeclared", "x y", rule=None, kernel="add", **mistake)
    assert "misdeclared" not in OPS


def test_an_op_is_pickled_by_its_name():
    assert isinstance(ad.tanh, Declaration) and pickle.loads(pickle.dumps(ad.tanh)) is ad.tanh


def test_only_tensor_writes_its_fields():
    fields, package = set(ad.Tensor.__slots__), Path(ad.__file__).parent
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                own = getattr(node.value, "id", None) == "self" or path.name == "tensor.py"
                assert own or node.attr not in fields, f"{path}:{node.lineno}"

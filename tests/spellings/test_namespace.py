"""What `autodist.torch` and Tensor's methods promise beyond their values."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import autodist as ad
import autodist.torch as torch
from tests.support.jobs import ROOT

VALUES = np.array([[1.0, 5, 2], [4, 3, 9]])


def test_only_importing_it_changes_the_dialect_and_pytorch_is_never_imported():
    program = """
import sys, autodist as ad
x = ad.ones((2, 2), device="cpu")
assert x.max(1).shape == x.view(4)[:2].shape and "autodist.torch" not in sys.modules
import autodist.torch.nn.functional as F, autodist.torch.special, autodist.torch.autograd
from autodist.torch import nn
assert nn is ad.nn and F is ad.nn.functional and "torch" not in sys.modules
x.max(1)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("TypeError: x.max(1) means"), done.stderr


def test_a_call_that_says_neither_keeps_the_array_apis_meaning():
    x = ad.to_tensor(VALUES)
    assert x.max(1).tolist() == [5, 9] and x.std().item() == pytest.approx(VALUES.std())
    assert x.max(dim=1).indices.tolist() == [1, 2]
    assert x.sum(()).shape == (2, 3) and x.sum(dim=()).shape == ()


@pytest.mark.usefixtures("pytorch_dialect")
def test_once_imported_such_a_call_shows_both_spellings():
    x = ad.to_tensor(VALUES)
    with pytest.raises(TypeError, match=r"x\.min\(axis=1\).*x\.min\(dim=1\)"):
        x.min(1)
    with pytest.raises(TypeError, match=r"x\.std\(correction=0\).*x\.std\(correction=1\)"):
        x.std()
    with pytest.raises(TypeError, match=r"x\.var\(0, correction=0\)"):
        x.var(0)
    assert x.max().item() == x.max((0, 1)).item() == 9
    assert x.max(axis=1).tolist() == [5, 9] and x.max(1, keepdims=True).tolist() == [[5], [9]]
    assert x.max(1, keepdim=True).indices.tolist() == [[1], [2]]
    for ours in (x.var(axis=1), x.var(1, correction=0), x.var(1, unbiased=False)):
        np.testing.assert_allclose(ours.numpy(), VALUES.var(1))
    for theirs in (x.var(dim=1), x.var(1, correction=1), x.var(1, keepdim=False)):
        np.testing.assert_allclose(theirs.numpy(), VALUES.var(1, ddof=1))


@pytest.mark.usefixtures("pytorch_dialect")
@pytest.mark.parametrize(
    "call",
    """std(x) max(x,1) nonzero(x) squeeze(x[None]) moveaxis(x,0,1) swapaxes(x,0,1) transpose(x)
    repeat(x,2) cumsum(x) real(x) clip(x,2,4) argsort(x) round(x) size(x) take(x,[1]) trace(x)
    ravel(x) reshape(x,6) diagonal(x) argwhere(x) searchsorted(x[:,0],2) sort(x)
    mean(ones((2,3)).cumsum(1),where=x>2) var(x,where=x>2)""".split(),  # noqa: SIM905
)
def test_numpys_functions_keep_numpys_meanings(call):
    actual, expected = (eval(call, vars(np), {"x": x}) for x in (ad.to_tensor(VALUES), VALUES))
    assert isinstance(actual, type(expected))
    np.testing.assert_equal(actual, expected)


def test_numpys_sum_of_a_taped_tensor_warns_at_the_users_line():
    with pytest.warns(UserWarning, match="needs a gradient") as caught:
        assert np.sum(torch.ones(2, requires_grad=True)) == 2
    assert [each.filename for each in caught] == [__file__]


def test_size_is_still_a_number_and_device_a_string():
    x = ad.zeros((2, 3), device="cpu")
    assert x.size == 6 and x.size + 1 == 7 and x.size() == (2, 3) and x.size(-1) == 3
    assert ad.full(x.size, x.size).tolist() == [6] * 6 and (x / x.size).dtype == x.dtype
    assert (x.numpy() / x.size).dtype == (np.float32(1) / x.size).dtype == ad.result_type(x, x.size)
    assert x.device == "cpu" == x.device.type == torch.device("cpu:0") and repr(x.device) == "'cpu'"
    assert pickle.loads(pickle.dumps((x.size, x.device))) == (6, "cpu")
    assert copy.deepcopy(x.device).type == "cpu"
    with pytest.raises(IndexError, match="dims run from -2 to 1"):
        x.size(2)


def test_factories_make_only_their_own_part():
    def main():
        mesh = ad.init_mesh(x=3)
        where = {"mesh": mesh, "placements": [ad.Shard(0)], "requires_grad": True}
        with ad.debug.CommDebugMode() as sent:
            made = [
                torch.zeros(5, 2, **where),
                torch.arange(5.0, **where),
                torch.logspace(0, 1, 5, **where),
                torch.eye(5, **where),
                torch.tensor([1.0] * 5, **where),
                torch.hann_window(5, **where),
                torch.ones(1).new_full((5,), 2, **where),
            ]
            made.append(torch.ones_like(made[0], requires_grad=True))
        assert sent.get_total_counts() == 0
        assert all(x.is_leaf and x.requires_grad for x in made)
        return {x.local_shape[0] for x in made}

    assert ad.testing.simulate(main, 3) == [{2}, {2}, {1}]


def test_in_place_forms_keep_identity_layout_and_what_the_tape_saved():
    def main():
        w = ad.shard_tensor(VALUES, ad.init_mesh(x=3), [ad.Shard(1)], stop_gradient=False)
        y = w.exp()
        assert y.mul_(2).copy_(y + 1) is y and y.placements == [ad.Shard(1)]
        y.sum().backward()
        with pytest.raises(RuntimeError, match="leaf"):
            w.add_(1)
        with torch.no_grad():
            assert w.copy_(torch.tensor([1, 2, 3])).sub_(1) is w
        assert w.is_leaf and w.requires_grad and w.placements == [ad.Shard(1)]
        assert w.tolist() == [[0, 1, 2]] * 2
        np.testing.assert_allclose(w.grad.numpy(), 2 * np.exp(VALUES))

    ad.testing.simulate(main, 3)


@pytest.mark.parametrize(
    "copied",
    """x.t().contiguous() x.clone() x.flip(0) x.repeat(1,1) x.roll(0,0) torch.cat([x]) x.rot90(0)
    x.to(x,copy=True) torch.tensor(x) x.cumsum(0) x.round() x.half() torch.t_copy(x) x.rot90()
    torch.stack([x]) x[0,0].softmax(0) x.max(dim=0).values x.add(0) x.tile(1)""".split(),  # noqa: SIM905
)
def test_writing_into_a_copy_leaves_the_original(copied):
    x = torch.tensor(VALUES)
    eval(copied).zero_()
    assert x.tolist() == VALUES.tolist()


def test_scripts_can_set_up_their_device():
    assert torch.cuda.device_count() == torch.cuda.is_available() == bool(ad.current_accelerator())
    with pytest.raises(AttributeError, match="benchmrak"):
        torch.backends.cudnn.benchmrak = True
    with pytest.raises(ValueError, match="highest"):
        torch.set_float32_matmul_precision("low")


def test_grad_modes_nest_decorate_and_last():
    @torch.no_grad
    def off():
        with torch.enable_grad():
            inner = torch.is_grad_enabled()
        return torch.is_grad_enabled(), inner

    @torch.set_grad_enabled(False)
    def also_off():
        return torch.is_grad_enabled()

    assert torch.is_grad_enabled() and off() == (False, True) and not also_off()
    with torch.inference_mode():
        assert not (torch.ones(1, requires_grad=True) * 2).requires_grad
    with torch.set_grad_enabled(False):
        assert not torch.is_grad_enabled()

    def main():
        torch.set_grad_enabled(ad.get_rank() == 0)
        return torch.is_grad_enabled()

    assert ad.testing.simulate(main, 2) == [True, False] and torch.is_grad_enabled()


def test_autograd_takes_pytorchs_arguments():
    x, unused, other = (torch.tensor([2.0, 3], requires_grad=True) for _ in range(3))
    ones = torch.ones(2)
    slope, zero = torch.autograd.grad(x**3, [x, unused], ones, None, True, materialize_grads=True)
    assert slope.tolist() == [12, 27] and slope.requires_grad and zero.tolist() == [0, 0]
    (x * other).backward(gradient=ones, inputs=[x])
    assert x.grad.tolist() == [2, 3] and other.grad is None
    hidden = x * 2
    hidden.retain_grad()
    torch.autograd.backward([hidden, (hidden * 3).sum()], [ones, None])
    assert hidden.grad.tolist() == [4, 4] and x.grad.tolist() == [10, 11]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("torch.compile", AttributeError, "to_static"),
        ("torch.sofmax", AttributeError, "softmax"),
        ("torch.zeros(2, requires_gard=True)", TypeError, "requires_gard"),
        ("torch.zeros(2, layout='sparse')", NotImplementedError, "dense"),
        ("torch.set_default_dtype(torch.double)", NotImplementedError, "dtype="),
        ("torch.add(x, 1, out=torch.zeros(1))", NotImplementedError, "only empty"),
        ("torch.autograd.grad(x, x, is_grads_batched=True)", NotImplementedError, "batched"),
        ("x.view(torch.int64)", NotImplementedError, "bytes"),
        ("x[1].as_strided((1,), (1,), 0)", NotImplementedError, "view"),
        ("x[:, :1].as_strided((1,), (1,))", NotImplementedError, "gaps"),
        ("x.unfold(1, 2, 1).zero_()", RuntimeError, "could not reach the original"),
        ("x.requires_grad_().t_()", RuntimeError, "shape cannot change"),
        ("x.split([1, 1], 1)", ValueError, "add up to 3"),
        ("x.unsqueeze(3)", IndexError, "from -3 to 2"),
        ("x.narrow(1, 2, 2)", IndexError, "do not fit"),
        ("x.expand(-1, 2, 3)", ValueError, "new ones"),
        ("x.repeat(2)", ValueError, "each dim"),
        ("x.long().add(1, alpha=0.5)", TypeError, "alpha"),
        ("x.long().div_(2)", ValueError, "in place"),
        ("torch.Tensor(x.shape)", TypeError, "data or a shape"),
        ("x.to('tpu')", ValueError, "tpu"),
    ],
)
def test_what_is_not_built_or_does_not_fit_says_so(call, error, message):
    with pytest.raises(error, match=message):
        eval(call, {"torch": torch, "x": torch.tensor(VALUES)})


@pytest.mark.parametrize(
    "call",
    """x.view(5,-1) x.flatten(1) x.transpose(1,2).contiguous() x.chunk(2,-1)[1] x.unbind(1)[0]
    torch.cat([torch.ones(1,1,4).expand(5,-1,-1),x],1) x.repeat(1,2,1) x.unfold(2,2,1) x.roll(1,1)
    x.max(dim=1).values x.cummax(2).values x.logcumsumexp(1) x.std(dim=1) x.clone().fill_(2) x.erf()
    torch.zeros_like(x).copy_(x) x.lerp(x,0.3) x[:,None].expand(-1,2,-1,-1) x.half()""".split(),  # noqa: SIM905
)
def test_a_cut_batch_stays_cut_and_nothing_is_sent(call):
    def main():
        x = torch.ones(5, 3, 4, mesh=ad.init_mesh(x=3), placements=[ad.Shard(0)])
        with ad.debug.CommDebugMode() as sent:
            y = eval(call, {"torch": torch, "x": x})
        assert y.placements == [ad.Shard(0)] and sent.get_total_counts() == 0

    ad.testing.simulate(main, 3)

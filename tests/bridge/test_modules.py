"""What a researcher's own PyTorch module may do, and what `from_torch` makes of it."""

import copy
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import autodist as ad


class Doing(nn.Module):
    """Runs `function(self, x)`, with these members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, self.linear(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return -ctx.scale * g * torch.cos(ctx.saved_tensors[0]), None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, g):
        return g * (1 + ctx.saved_tensors[0])


reverse = Reversed.apply


def views_see_writes(self, x):
    row, flat = x[0], x.view(-1)
    x *= 2
    row += 1
    F.relu(x[1], inplace=True)
    return flat * row.sum()


def parts_without_a_tape(self, x):
    with torch.no_grad():
        scale = x.abs().mean() + self.linear.weight.sum()
    return x * scale * torch.is_grad_enabled()


def made_by_constructors(self, x):
    table = torch.FloatTensor(4).zero_()
    table[1:] = torch.from_numpy(np.arange(3, dtype="float32"))
    return x * table + torch.arange(4, device=x.device).type_as(x) + table.shape[0]


def packed(self, x):
    rows = nn.utils.rnn.pack_padded_sequence(x, torch.tensor([2, 5, 3]), True, False)
    y, last = self.layer(rows)
    return nn.utils.rnn.pad_packed_sequence(y)[0] + last.sum()


def hooks_its_gradient(self, x):
    x.register_hook(lambda g: torch.clamp(g, -0.1, 0.1) * g.size(0))
    return x + 1


def draws_from_a_generator(self, x):
    first, second = (torch.rand(4, generator=self.generator.manual_seed(1)) for _ in range(2))
    third = torch.rand(4, generator=self.generator)
    return x * (first == second) * (first != third)


def checks_its_values(self, x):
    torch._check_tensor_all(x.isfinite())
    return torch.distributions.Normal(x, 2.0).log_prob(x * x)


class Entangled(nn.Module):
    """It reaches its own members by every way but their names."""

    def __init__(self):
        super().__init__()
        self.a, self.b, notes = nn.Linear(4, 4), nn.Linear(4, 4), {}
        self.notes, self.library, self.lock, plain = notes, F, threading.Lock(), self.b.forward
        self.b.forward = lambda x: 2 * plain(x)
        self.steps = [lambda x: self.a(x), lambda x, layer=self.b: layer(x), nn.Linear(4, 4)]
        self.a.register_forward_hook(lambda _, args, y: notes.update(y=y))
        self.a.register_full_backward_hook(lambda _, inputs, outputs: (torch.tanh(inputs[0]),))
        self.a.weight.register_hook(lambda g: torch.sin(g))
        self.a.weight.gain = 3

    def forward(self, x):
        x = self.b(x)
        for step in self.steps:
            x = self.library.silu(step(x))
        return x * self.notes["y"] * getattr(self.a.weight, "gain", 1)


def indexes_by_integers_of_any_kind(self, x):
    x, row, mask = x.clone(), torch.tensor(1), [[True, False, False, True, False]] * 3
    x[row, :, [0, 2]] = x[np.int64(2), :, (3, 1)] * x[0, :, range(2)]
    x[row] *= 2
    return x[row, :, [2, 1]] + x[mask, 0].sum() + x[True, 1, :, [0, 1]].sum()


class Doubled(nn.Linear):
    factor = 2

    def __call__(self, x):
        return self.factor * super().__call__(x)


CASES = {
    "entangled": Entangled,
    "own call": lambda: Doubled(4, 3),
    "own call inside": lambda: nn.Sequential(Doubled(4, 3)),
    "tensor hook": lambda: Doing(hooks_its_gradient),
    "generator": lambda: Doing(draws_from_a_generator, generator=torch.Generator()),
    "distributions": lambda: Doing(checks_its_values),
    "inner gradient": lambda: Doing(
        lambda self, x: torch.autograd.grad((x**3).sum(), x, create_graph=True)[0]
    ),
    "functional call": lambda: Doing(
        lambda self, x: torch.func.functional_call(self.linear, {"bias": self.linear.bias**2}, x)
    ),
    "old spellings": lambda: Doing(
        lambda self, x: x.type(torch.DoubleTensor) * torch.autograd.Variable(x)
    ),
    "padding": lambda: Doing(lambda self, x: nn.utils.rnn.pad_sequence([x[0], x[1, :2]])),
    "masked encoder": lambda: Doing(
        lambda self, x: self.layer(x, src_key_padding_mask=torch.ones(3, 5).triu(2) > 0),
        layer=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
    ).eval(),
    "function": lambda: Doing(lambda self, x: reverse(x, 2.0) + Rounded.apply(3 * x)),
    "checkpoint": lambda: Doing(lambda self, x: checkpoint(self.linear, x, use_reentrant=True)),
    "views": lambda: Doing(views_see_writes),
    "no_grad": lambda: Doing(parts_without_a_tape),
    "constructors": lambda: Doing(made_by_constructors),
    "indexing": lambda: Doing(
        lambda self, x: x[0, :, torch.tensor([3, 1])] + x[..., [0, 1], 2].sum()
    ),
    "integers of any kind": lambda: Doing(indexes_by_integers_of_any_kind),
    "two meanings": lambda: Doing(
        lambda self, x: x.max(1)[0] * x.std() + x.min(2).values.var(0)[0]
    ),
    "promotion": lambda: Doing(lambda self, x: x * torch.tensor(2, dtype=torch.float64)),
    "lstm": lambda: Doing(
        lambda self, x: self.layer(x)[0], layer=nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3)
    ),
    "packed": lambda: Doing(packed, layer=nn.GRU(4, 3)),
    "cells": lambda: Doing(
        lambda self, x: self.a(x[0])[1] + self.b(x[1]), a=nn.LSTMCell(4, 2), b=nn.GRUCell(4, 2)
    ),
    "transformer": lambda: Doing(
        lambda self, x: self.layer(
            x, x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(5)
        ),
        layer=nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True),
    ),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "batch norm": lambda: nn.Sequential(nn.BatchNorm1d(5), nn.MaxPool1d(2), nn.Softmax(1)),
    "containers": lambda: Doing(
        lambda self, x: self.named["a"](x) * self.gains[1] + self.more["b"],
        named=nn.ModuleDict({"a": nn.Linear(4, 4)}),
        gains=nn.ParameterList([torch.randn(4), torch.randn(4)]),
        more=nn.ParameterDict({"b": torch.randn(4)}),
    ),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_state_are_pytorchs_on_a_cut_batch(case):
    torch.manual_seed(0)
    original, x = CASES[case](), torch.randn(3, 5, 4)
    start = {name: value.clone() for name, value in original.state_dict().items()}
    models = ad.testing.simulate(lambda: ad.from_torch(original), 2)
    wanted = original(x)
    upstream = torch.randn_like(wanted)
    wanted.backward(upstream)

    def main():
        mesh, model = ad.init_mesh(dp=-1), models[ad.get_rank()]
        assert all(np.array_equal(y.numpy(), start[name]) for name, y in model.state_dict().items())
        ad.parallel.fully_shard(ad.parallel.parallelize(model, mesh), "dp")
        y = model(ad.shard_tensor(x.numpy(), mesh, [ad.Shard(0)]))
        y.backward(ad.to_tensor(upstream))
        np.testing.assert_allclose(y.numpy(), wanted.numpy(force=True), 1e-4, 1e-5, strict=True)
        for name, p in original.named_parameters():
            if (grad := model.get_parameter(name).grad) is not None or p.grad is not None:
                np.testing.assert_allclose(grad.numpy(), p.grad, 1e-4, 2e-5, err_msg=name)
        for name, buffer in original.named_buffers():
            np.testing.assert_allclose(model.get_buffer(name).numpy(), buffer, 1e-4, 1e-6)

    ad.testing.simulate(main, 2)


def test_the_original_is_left_as_it_was_and_closures_follow_the_copy():
    original = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Doing(None))
    original[2].function = lambda _, x: x + original[0].bias
    original[0].weight.requires_grad_(False)
    before, model = copy.deepcopy(original.state_dict()), ad.from_torch(original)
    model(ad.randn((3, 4))).sum().backward()
    ad.optim.SGD(model.parameters(), 1.0).step()
    assert model.eval().training is False and original.training and model[0].weight.grad is None
    np.testing.assert_allclose(model[0].bias.grad.numpy(), 3, 1e-4)
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in original.parameters())
    assert type(original(torch.ones(2, 4))) is torch.Tensor


def test_a_hook_shares_what_it_encloses_from_outside_the_module():
    original, seen = nn.Linear(2, 3), []
    original.register_forward_hook(lambda _, args, y: seen.append((y.shape, original.bias)))
    model = ad.from_torch(original)
    ad.nn.init.ones_(model.bias)
    model(ad.ones(2))
    assert [(shape, bias.tolist()) for shape, bias in seen] == [((3,), [1, 1, 1])]


def test_extra_state_and_marks_on_parameters_are_kept():
    class Saving(Doubled):
        def get_extra_state(self):
            return self.factor

        def set_extra_state(self, state):
            self.factor = state

    original = Saving(2, 2)
    original.bias.no_decay = True
    model, state = ad.from_torch(original), original.state_dict() | {"_extra_state": 5}
    assert list(model.state_dict()) == list(state) and model.bias.no_decay
    for each in (model, original):
        each.load_state_dict(state)
    np.testing.assert_allclose(model(ad.ones(2)).numpy(), original(torch.ones(2)).detach(), 1e-5)


@pytest.mark.parametrize(
    "register",
    [
        lambda module: module.register_full_backward_pre_hook(print),
        lambda module: module.register_backward_hook(print),
        lambda module: module.bias.register_post_accumulate_grad_hook(print),
    ],
)
def test_a_hook_that_would_not_run_is_refused(register):
    register(original := nn.Linear(2, 2))
    with pytest.raises(NotImplementedError, match=r"hook.*autodist lacks; use register_"):
        ad.from_torch(original)


def test_members_and_settings_can_be_changed_afterwards():
    model = ad.from_torch(nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(), nn.Dropout(1.0)))
    assert isinstance(model[0], ad.nn.Linear) and model[0].in_features == 2 and len(model) == 3
    model[0], model[1].negative_slope = ad.nn.Dropout(1.0), 0.5
    assert model.eval()(ad.to_tensor([-2.0, 1.0])).tolist() == [-1, 1]
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = model.nothing


@dataclass
class Output:
    y: object
    notes: dict


def test_arguments_are_filled_in_place_and_results_keep_their_classes():
    class Noting(nn.Module):
        def forward(self, x, notes):
            notes["twice"] = 2 * x
            return x

    class Outer(Doing):
        def forward(self, x, notes):
            return Output(self.inner(x, notes) + notes["twice"], notes)

    model, notes = ad.from_torch(Outer(None, inner=Noting())), {}
    model.inner.register_forward_hook(lambda module, args, y: y + 1)
    out = model(ad.ones(2), notes)
    assert out.y.tolist() == [4, 4] and out.notes is notes and type(notes["twice"]) is ad.Tensor


def with_bessel(self, x):
    return torch.special.bessel_j0(x)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (with_bessel, "torch.special.bessel_j0"),
        (lambda self, x: x.to_sparse(), "Tensor.to_sparse"),
        (lambda self, x: torch.norm_except_dim(x, 1), "norm_except_dim with pow=1"),
    ],
)
def test_an_op_that_is_lacking_is_named_with_the_modules_line(function, name):
    line = function.__code__.co_firstlineno + (function is with_bessel)
    with pytest.raises(NotImplementedError, match=rf"{name}.*\n.*test_modules.py:{line}: "):
        ad.from_torch(Doing(function))(ad.ones((2, 4)))
    assert type(torch.ones(2) + 1) is torch.Tensor


def test_a_gradient_that_would_be_lost_is_refused():
    model = ad.from_torch(Doing(lambda self, x: x * outside))
    outside = nn.Parameter(torch.ones(4))
    with pytest.raises(TypeError, match="needs a gradient and would get none"):
        model(ad.ones((2, 4)))


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        (ad.nn.ReLU, TypeError, "give an instance of PyTorch's"),
        (lambda: nn.Linear, TypeError, "give an instance of PyTorch's"),
        (lambda: nn.LazyLinear(2), ValueError, "weight has no shape yet"),
    ],
)
def test_what_cannot_be_converted_is_refused(module, error, message):
    with pytest.raises(error, match=message):
        ad.from_torch(module())


class Waves(nn.Module):
    def __init__(self, base=10.0):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))
        self.register_buffer("rates", base ** -torch.arange(3.0), persistent=False)

    def forward(self, x):
        return x * self.rates * self.gain


def test_on_the_meta_device_constants_are_rebuilt_or_else_refused_and_never_guessed():
    with torch.device("meta"):
        forgetful, keeping = Waves(2.0), Waves(2.0)
    keeping.base = 2.0
    forgetful, keeping = ad.from_torch(forgetful), ad.from_torch(keeping)
    with pytest.raises(RuntimeError, match="gain was on PyTorch's meta device, and has no values"):
        keeping(ad.ones(3))
    for model in (forgetful, keeping):
        model.load_state_dict({"gain": np.ones(3)})
    assert keeping(ad.ones(3)).tolist() == [1, 0.5, 0.25]
    with pytest.raises(RuntimeError, match="rates was on PyTorch's meta device"):
        forgetful(ad.ones(3))
    forgetful.rates = ad.full(3, 2.0)
    assert forgetful(ad.ones(3)).tolist() == [2, 2, 2]


def test_pytorch_is_imported_only_when_needed_and_our_methods_keep_their_meaning():
    program = """if True:
        import sys, autodist as ad
        assert "torch" not in sys.modules
        import torch
        ad.from_torch(torch.nn.Linear(2, 2))(ad.ones((3, 2))).max(1).sum().backward()
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(2),
        lambda: nn.InstanceNorm1d(2, track_running_stats=True),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    ],
)
def test_a_pipeline_gives_the_whole_batch_to_layers_that_need_it(make):
    torch.manual_seed(0)
    stages, (x, y) = [nn.Linear(3, 3), make()], torch.randn(2, 6, 2, 3)
    whole = copy.deepcopy(nn.Sequential(*stages))
    expected = F.mse_loss(whole(x), y).item()
    converted = [ad.from_torch(stage) for stage in stages]
    meshes = [ad.init_mesh(dp=1)] * 2
    pipeline = ad.parallel.Pipeline(converted, meshes, ad.nn.functional.mse_loss, microbatches=3)
    with pytest.warns(UserWarning, match="needs the whole batch"):
        assert pipeline.step(x.numpy(), y.numpy()).item() == pytest.approx(expected, 1e-5)
    for mine, theirs in zip(converted[1].buffers(), whole[1].buffers(), strict=True):
        np.testing.assert_allclose(mine.numpy(), theirs, 1e-5, 1e-7)


def test_pytorchs_own_objects_in_our_places_are_named():
    ours = ad.nn.Module()
    for theirs in (nn.Parameter(torch.ones(2)), nn.Linear(2, 2)):
        with pytest.warns(UserWarning, match="Module.part is PyTorch's own") as seen:
            ours.part = theirs
        assert seen[0].filename == __file__
    ours.teacher = nn.Linear(2, 2).requires_grad_(False)
    for plan in (ad.parallel.parallelize, ad.parallel.fully_shard):
        with pytest.raises(TypeError, match="from_torch makes one"):
            plan(nn.Linear(2, 2), ad.init_mesh(dp=1))

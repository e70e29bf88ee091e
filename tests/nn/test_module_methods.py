"""The everyday methods of modules and containers."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch

import autodist as ad
from autodist import Shard, nn
from autodist.parallel import ColwiseParallel, fully_shard, parallelize, shard_optimizer
from autodist.testing import simulate


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_bfloat16_pytorch_linear_loads_with_its_values(keep_vars):
    theirs = torch.nn.Linear(3, 5).bfloat16()

    def main(dtype):
        layer = parallelize(
            nn.Linear(3, 5, dtype=dtype), ad.init_mesh(tp=2), {"": ColwiseParallel()}
        )
        for each in (layer, nn.Linear(3, 5, dtype=dtype)):
            each.load_state_dict(theirs.state_dict(keep_vars=keep_vars))
            assert each.weight.dtype == dtype
            assert each.weight.astype(ad.float32).tolist() == theirs.weight.tolist()

    for dtype in (ad.float32, ad.bfloat16):
        simulate(lambda dtype=dtype: main(dtype), 2)


def test_casting_keeps_layouts_ties_gradients_hooks_and_optimizers():
    def main():
        mesh, seen = ad.init_mesh(dp=2), []
        model = parallelize(tied(), mesh)
        optimizer = shard_optimizer(ad.optim.SGD(model.parameters(), lr=1), "dp")
        weight, x = model[0].weight, ad.randn((5, 4), mesh=mesh, placements=[Shard(0)])
        weight.register_hook(lambda grad: seen.append(grad.dtype))
        (model(x) ** 2).sum().backward()
        values, grad = weight.numpy(), weight.grad.numpy()
        assert model.double() is model and model[2].weight is model[0].weight is weight
        assert {x.dtype for x in model.state_dict().values()} == {ad.float64, ad.int64}
        assert (weight.tolist(), weight.grad.tolist()) == (values.tolist(), grad.tolist())
        optimizer.zero_grad()
        (model(x.astype(ad.float64)) ** 2).sum().backward()
        assert seen == [ad.float32, ad.float64] and weight.grad.placements == [Shard(0)]
        optimizer.step()
        np.testing.assert_allclose(weight.numpy(), values - grad, atol=1e-3)
        assert fully_shard(model, "dp").to("cpu", ad.bfloat16)[0].weight.placements == [Shard(0)]

    simulate(main, 2)


def test_casting_leaves_lazy_weights_unmade_and_the_users_tensors_alone():
    with nn.lazy_init():
        huge = nn.Linear(10**6, 10**6)
    assert huge.half().weight.dtype == ad.float16
    weights = ad.ones(3)
    assert nn.NLLLoss(weights).double().weight.dtype == ad.float64 != weights.dtype


def test_a_meta_module_gets_values_by_to_empty_or_by_assigning():
    state = tied().double().state_dict()
    model = tied().to("meta")
    model.load_state_dict(state, assign=True)
    assert (
        model[2].weight is model[0].weight
        and model[0].weight.tolist() == state["0.weight"].tolist()
    )
    layer = nn.Linear(2, 2, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    assert layer.weight.device == "cpu" and layer.weight.numpy().all()


def test_a_state_dict_holds_the_parameters_themselves_as_released():
    model = tied()
    assert model.state_dict()["0.bias"] is model[0].bias
    assert not model.state_dict(keep_vars=False)["0.bias"].requires_grad


def test_in_pytorchs_dialect_a_state_is_off_the_tape_and_writes_reach_the_module(pytorch_dialect):
    model = tied()
    state = model.state_dict()
    assert not any(x.requires_grad for x in state.values())
    state["0.bias"].fill_(2)
    state["2.weight"][1] = 3
    state["1.running_var"].mul_(5)
    assert model[0].bias.tolist() == [2] * 4 and model[0].weight[1].tolist() == [3] * 4
    assert model[1].running_var.tolist() == [5] * 4
    assert model.state_dict(keep_vars=True)["0.bias"] is model[0].bias


def test_initialisers_reach_a_parameter_through_views():
    layer = nn.Linear(2, 3)
    nn.init.zeros_(layer.weight.data)
    nn.init.ones_(layer.weight[1:])
    assert layer.weight.tolist() == [[0, 0], [1, 1], [1, 1]]


def edited(nn, tensor):
    """The same edits to containers in either library."""
    root, layers = nn.Module(), nn.ModuleList([nn.Linear(1, n) for n in (1, 2, 3)])
    layers.insert(1, nn.Linear(1, 4))
    layers += [None, layers.pop(0)]
    del layers[1]
    named = nn.Sequential(OrderedDict(b=nn.Linear(1, 5), a=nn.ReLU(), c=nn.Linear(5, 6)))
    named.append(nn.Linear(6, 7))
    named[2] = nn.Linear(5, 8)
    table = nn.ModuleDict([("z", nn.Linear(1, 9)), ("y", nn.Tanh())])
    table.update({"x": table.pop("z")})
    root.add_module("layers", layers)
    root.tail, root.table, root.sum = named[1:], table, named[:1] + nn.Sequential(nn.Linear(1, 10))
    root.set_submodule("table.y", nn.Linear(2, 2))
    root.register_parameter("absent", None)
    root.list = nn.ParameterList([nn.Parameter(tensor([1.0]))]).append(tensor([1.0, 2.0]))
    root.dict = nn.ParameterDict({"q": tensor([1.0]), "p": tensor([[1.0]]), "gone": tensor([1.0])})
    del root.dict["gone"]
    root.kept, root.unsaved = nn.Buffer(tensor([1.0])), nn.Buffer(tensor([1.0]), persistent=False)
    root.sum = nn.Sequential(*root.sum)
    return (
        [(name, tuple(x.shape)) for name, x in root.state_dict(prefix="root.").items()],
        [name for name, _ in root.named_buffers(prefix="root")],
        [len(layers), "x" in table, "z" in table, list(root.tail._modules), len(root.list[1:])],
        root.get_parameter("tail.c.bias") is root.get_submodule("tail.c").bias,
    )


def test_containers_are_edited_as_in_pytorch():
    assert edited(nn, ad.to_tensor) == edited(torch.nn, torch.tensor)


def test_a_missing_member_is_named_with_those_that_exist():
    with pytest.raises(AttributeError, match=r"no module '7'; it has \['0', '1', '2'\]"):
        tied().get_submodule("7.weight")
    with pytest.raises(KeyError, match="taken"):
        tied().add_module("forward", nn.ReLU())


def hooked(nn, tensor):
    layer, log = nn.Bilinear(1, 1, 1, bias=False), []
    nn.init.constant_(layer.weight, 3)

    def on_backward(module, grad_input, grad_output):
        log.append([g.tolist() for g in (*grad_input, *grad_output)])
        return grad_input[0] * 10, grad_input[1]

    layer.register_forward_hook(lambda m, args, y: y + 1)
    layer.register_forward_hook(lambda m, args, kwargs, y: y * 2, prepend=True, with_kwargs=True)
    layer.register_forward_pre_hook(lambda m, a, k: ((*a, k["other"]), {}), with_kwargs=True)
    layer.register_full_backward_hook(on_backward)
    x = tensor([2.0]).requires_grad_()
    y = layer(x, other=tensor([5.0]).requires_grad_())
    (y * 7).sum().backward()
    layer.zero_grad(set_to_none=False)
    return y.tolist(), log, x.grad.tolist(), layer.weight.grad.tolist()


def test_hooks_run_as_in_pytorch():
    assert hooked(nn, ad.to_tensor) == hooked(torch.nn, torch.tensor)


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_normalised_layer_has_weights_of_its_own(twin_of):
    model = nn.Sequential(
        nn.utils.weight_norm(nn.Linear(2, 3)),
        nn.utils.spectral_norm(nn.Linear(3, 3)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)),
    )
    twin, x = twin_of(model), ad.ones(2)
    expected = model(x).tolist()
    for each in model.parameters():
        nn.init.ones_(each)
    assert twin(x).tolist() == expected != model(x).tolist()


def test_extra_state_is_saved_and_loaded():
    class Counting(nn.Module):
        count = 0

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    model = nn.Sequential(Counting())
    model.load_state_dict({"0._extra_state": {"count": 3}})
    assert model.state_dict() == {"0._extra_state": {"count": 3}}
    assert model.load_state_dict({}, strict=False).missing_keys == ["0._extra_state"]


def test_the_inner_names_that_models_import_are_there():
    import autodist.torch.nn.utils.rnn
    from autodist.torch.nn.modules.loss import _Loss
    from autodist.torch.nn.modules.module import Module
    from autodist.torch.nn.modules.utils import _pair

    assert autodist.torch.nn.utils.rnn is nn.utils.rnn and Module is nn.Module
    assert (_pair(3), _pair([1, 2]), _Loss(None, False).reduction) == ((3, 3), (1, 2), "none")
    assert isinstance(tied()[1], autodist.torch.nn.modules.batchnorm._BatchNorm)
    assert list(tied()[0]._parameters) == ["weight", "bias"]


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_edited_and_empty_layers_behave_as_pytorchs():
    def observed(nn, zeros):
        holder, flatten = nn.Module(), nn.Flatten()
        holder.register_buffer("scale", zeros(2))
        holder.scale = nn.Linear(0, 2)
        flatten.start_dim, flatten.end_dim = 0, 1
        state = {name: x.tolist() for name, x in holder.state_dict().items()}
        return state, tuple(flatten(zeros((2, 3, 4))).shape), repr(nn.GELU("tanh"))

    assert observed(nn, ad.zeros) == observed(torch.nn, torch.zeros)

"""Runs the samples of PyTorch's ModuleInfo table on `autodist.nn`.

Both modules are built from a sample's arguments, and ours loads PyTorch's state dict as it is.
Outputs, buffers, and gradients to second order must then agree, in float64, in training and in
eval mode, on plain tensors and on random layouts.
"""

import copy
import dataclasses
import warnings
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import autodist as ad
from tests.support import layouts, samples
from tests.support.op_info import verdicts
from tests.support.op_info.verdicts import EXACT, MESHES, MISSING, PASS, WRONG, Wrong


class Verdict(NamedTuple):
    """An entry's worst outcome, the first failure of that kind, and how many samples passed."""

    outcome: str
    detail: str = ""
    passed: int = 0
    total: int = 0


@cache
def entries():
    """ModuleInfo's entries by class name."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_modules import module_db
    return {entry.module_cls.__name__: entry for entry in module_db}


def check(name, *, most=None, layout_count=2, seed=0):
    """The verdict on an entry: on all its samples, or on `most` of them drawn at random."""
    if not hasattr(ad.nn, name):
        return Verdict(MISSING)
    entry, failures = entries()[name], []
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        torch.manual_seed(seed)
        cases = list(enumerate(_cases(entry)))
        if most is not None and most < len(cases):
            picked = samples.generator(name, seed).choice(len(cases), most, replace=False)
            cases = [cases[index] for index in sorted(picked)]
        for number, (sample, training) in cases:
            # PyTorch's chunked loss works its gradient out in forward, and so has no second one.
            chunked = sample.constructor_input.kwargs.get("options") is not None
            order = 2 if entry.supports_gradgrad and not chunked else 1
            build = partial(_build, name, sample.constructor_input)
            call = sample.forward_input.args, sample.forward_input.kwargs
            where = f"sample {number} ({sample.desc or 'unnamed'}, training={training})"
            try:
                theirs = Reference(build, *call, training=training, order=order)
            except RuntimeError:  # PyTorch lacks some second derivatives that its table promises
                theirs = Reference(build, *call, training=training, order=1)
            try:
                theirs.compare((name, number, seed), layout_count)
            except Exception as error:
                failures.append((verdicts.status_of(error), f"{where}: {error!r}"))
    worst = next((each for each in failures if each[0] == WRONG), None)
    outcome = worst or (failures[0] if failures else (PASS, ""))
    return Verdict(*outcome, len(cases) - len(failures), len(cases))


def _cases(entry):
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        make = partial(entry.module_inputs_func, entry, "cpu", torch.float64, True, training)
        yield from ((sample, training) for sample in make())
        if issubclass(entry.module_cls, torch.nn.RNNBase):
            yield from ((sample, training) for sample in make(with_packed_sequence=True))


def _build(name, given, nn):
    args, kwargs = given.args, given.kwargs
    if nn is ad.nn:
        args, kwargs = _translated((args, kwargs), lambda x: ad.to_tensor(x.numpy(force=True)))
    return getattr(nn, name)(*args, **kwargs)


def _translated(value, tensor):
    """Our counterpart of an argument. `tensor` translates the tensors in it."""
    if isinstance(value, torch.Tensor):
        return tensor(value)
    if isinstance(value, torch.nn.utils.rnn.PackedSequence):
        rest = [x if x is None else ad.to_tensor(x.numpy()) for x in value[1:]]
        return ad.nn.utils.rnn.PackedSequence(tensor(value.data), *rest)
    if isinstance(value, tuple | list):
        return type(value)([_translated(each, tensor) for each in value])
    if isinstance(value, dict):
        return {key: _translated(each, tensor) for key, each in value.items()}
    if isinstance(value, torch.dtype):
        return getattr(ad, str(value).removeprefix("torch."))
    if isinstance(value, torch.nn.TransformerEncoderLayer):
        return _encoder_layer_like(value)
    if dataclasses.is_dataclass(value):
        return getattr(ad.nn, type(value).__name__)(
            **_translated(dataclasses.asdict(value), tensor)
        )
    if callable(value) and getattr(torch.nn.functional, value.__name__, None) is value:
        return getattr(ad.nn.functional, value.__name__)
    return value


def _encoder_layer_like(layer):
    attention = layer.self_attn
    return ad.nn.TransformerEncoderLayer(
        attention.embed_dim,
        attention.num_heads,
        layer.linear1.out_features,
        layer.dropout.p,
        _translated(layer.activation, None),
        layer.norm1.eps,
        attention.batch_first,
        layer.norm_first,
        layer.linear1.bias is not None,
    )


def _tensors(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [x for each in value for x in _tensors(each)]
    return [value] if isinstance(value, torch.Tensor | ad.Tensor) else []


def _results(library, module, args, kwargs, order):
    """The outputs, the state afterwards and the gradients, by label. None stands for zeros."""
    grad, constant = library
    outputs = _tensors(module(*args, **kwargs))
    found = {f"output {i}": y for i, y in enumerate(outputs)}
    found |= {f"state {key}": x for key, x in module.state_dict().items()}
    leaves = {f"input {i}": x for i, x in enumerate(_tensors([args, kwargs]))}
    leaves |= dict(sorted(module.named_parameters()))
    leaves = {key: x for key, x in leaves.items() if x.requires_grad}
    for round in range(1, order + 1):
        terms = [
            (y * constant(samples.generator(round, i).normal(size=tuple(y.shape)))).sum()
            for i, y in enumerate(outputs)
            if y is not None and y.requires_grad
        ]
        outputs = [None] * len(leaves)
        if terms and leaves:
            total, wanted = sum(terms[1:], terms[0]), list(leaves.values())
            outputs = grad(total, wanted, create_graph=round < order, allow_unused=True)
        found |= {f"gradient {round} of {key}": g for key, g in zip(leaves, outputs)}
    return found


class Reference:
    """What the PyTorch module `build(torch.nn)` gives for a call, with its state disturbed."""

    def __init__(self, build, args, kwargs=None, *, training=True, order=2):
        self.build, self.training, self.order = build, training, order
        self.args, self.kwargs = args, kwargs or {}
        module = build(torch.nn).double().train(training)
        with torch.no_grad():
            for key, x in module.state_dict(keep_vars=True).items():
                if x.requires_grad or "running_" in key:  # many start as 0 or 1, which hides faults
                    x += torch.rand_like(x) / 2 - 0.25
        self.state = copy.deepcopy(module.state_dict())
        library = torch.autograd.grad, torch.tensor
        with sdpa_kernel(SDPBackend.MATH):  # the others have no second derivative
            found = _results(library, module, self.args, self.kwargs, order)
        self.expected = {key: y if y is None else y.numpy(force=True) for key, y in found.items()}

    def compare(self, label, layout_count=2):
        """Raises Wrong unless `build(ad.nn)` gives the same, plain and on random layouts."""
        self._run(None, label)
        for number in range(layout_count):
            ranks = MESHES[samples.generator(label).integers(2) - number % 2]
            ad.testing.simulate(partial(self._run, ranks, (label, number)), np.size(ranks))

    def _run(self, ranks, label):
        rng, mesh = samples.generator(label), ranks and ad.ProcessMesh(ranks)
        module, leaves = self.build(ad.nn).double().train(self.training), {}

        def leaf(x):
            if id(x) not in leaves:
                leaves[id(x)] = _placed(rng, x.numpy(force=True), mesh, partial=True)
                leaves[id(x)].requires_grad = x.requires_grad
            return leaves[id(x)]

        if mesh:
            for x in (*module.parameters(), *module.buffers()):
                ad.nn.parameter.place(x, _placed(rng, x.numpy(), mesh, partial=False)._spec)
        module.load_state_dict(self.state)
        args, kwargs = _translated((self.args, self.kwargs), leaf)
        found = _results((ad.grad, np.asarray), module, args, kwargs, self.order)
        where = f" on {[list(x.placements) for x in leaves.values()]}" if mesh else ""
        if found.keys() != self.expected.keys():
            raise Wrong(f"only one side has {sorted(found.keys() ^ self.expected.keys())}")
        for key, y in found.items():
            ours, theirs = y if y is None else y.numpy(), self.expected[key]
            if ours is not None or theirs is not None:
                ours = np.zeros_like(theirs) if ours is None else ours
                theirs = np.zeros_like(ours) if theirs is None else theirs
                verdicts.compare(key + where, ours, theirs, EXACT)


def _placed(rng, array, mesh, partial):
    if mesh is None:
        return ad.to_tensor(array)
    kinds = [ad.ReduceType.kRedSum] * (partial and array.dtype.kind == "f")
    placements = layouts.random_placements(rng, mesh.ndim, array.ndim, kinds)
    return layouts.place(rng, array, mesh, placements)

"""OpInfo's samples and PyTorch's answers to them, as NumPy data that needs no PyTorch to read."""

import random
import warnings
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.support.op_info import calls

MAIN_DTYPES = ("float64", "float32", "int64", "complex128")
OTHER_DTYPES = ("float32", "int64", "bool")
OTHER_SAMPLES = 8
"""How many samples are taken of each dtype but the main one, and of each other form."""
OBSTACLES = {
    "as_strided.partial_views": "its samples read storage that lies outside the tensor",
    "grid_sampler_3d": "its samples take a gigabyte",
}
ONLY_IN_ATEN = ("max_pool2d_with_indices_backward", "native_dropout_backward", "slice")


class Held(NamedTuple):
    """A tensor among the arguments."""

    array: np.ndarray
    requires_grad: bool


class Named(NamedTuple):
    """An argument that each library has its own of, such as a dtype. `build` calls it."""

    path: str
    build: bool = False


@dataclass
class Case:
    """One sample. `results` are flat; `upstream` has an array for each that has a gradient."""

    args: tuple
    kwargs: dict
    dtype: str
    results: list = field(default_factory=list)
    fields: tuple = ()
    upstream: list = field(default_factory=list)
    gradients: list | None = None
    written: dict = field(default_factory=dict)
    """The values of those tensors among the arguments that the call changes, by position."""
    forms: list = field(default_factory=list)
    """The methods, in-place forms and aliases that give the same in PyTorch."""
    random: bool = False


@dataclass
class Entry:
    name: str
    base: str
    kind: str = "counted"
    """Or else why it does not count: "random", "sparse" or "private"."""
    cases: list = field(default_factory=list)
    uninitialised: bool = False
    obstacle: str = ""
    """Why its samples cannot be put to another library."""


def mapped(function, tree):
    """Applies `function` to whatever in `tree` is no plain tuple, list or dict."""
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list) and not isinstance(tree, Held | Named):
        return (list if isinstance(tree, list) else tuple)(mapped(function, each) for each in tree)
    return function(tree)


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


def realised(torch, case, tensor):
    """The arguments, with `tensor(held)` for each tensor; and those tensors."""
    tensors = []

    def one(value):
        if isinstance(value, Held):
            tensors.append(tensor(value))
            return tensors[-1]
        if isinstance(value, Named):
            if (found := calls.find(torch, value.path)) is None:
                raise NotImplementedError(f"there is no torch.{value.path}")
            return found() if value.build else found
        return value

    return *mapped(one, (case.args, case.kwargs)), tensors


@cache
def op_infos():
    """PyTorch's entries by name."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


def _array(x):
    import torch

    x = x.detach().resolve_conj().resolve_neg()
    if x._is_zerotensor():
        x = torch.zeros(x.shape, dtype=x.dtype)
    if x.dtype == torch.bfloat16:
        return x.float().numpy().astype(ml_dtypes.bfloat16)
    return np.array(x.numpy(), order="C")


def _portable(value):
    import torch

    if isinstance(value, torch.Tensor):
        return Held(_array(value), value.requires_grad)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return Named(str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, torch.nn.PairwiseDistance):
        return Named("nn.PairwiseDistance", build=True)
    if type(value).__module__.startswith("torch") or callable(value):
        raise TypeError(f"a sample holds a {type(value).__name__}")
    return value


def _run(entry, case, path):
    """PyTorch's result, its leaves, and the tensors that it was given."""
    import torch

    def tensor(held):
        return torch.tensor(held.array).requires_grad_(held.requires_grad)

    args, kwargs, tensors = realised(torch, case, tensor)
    result = calls.call(torch, entry.name, entry.base, path, args, kwargs)
    return result, leaves(result), tensors


def _values(results):
    return [_array(each) if hasattr(each, "detach") else each for each in results]


def _answer(entry, case, rng):
    """Fills in what PyTorch gives."""
    import torch

    state = torch.get_rng_state()
    result, results, tensors = _run(entry, case, calls.path_of(entry.name, entry.base))
    case.random = not torch.equal(state, torch.get_rng_state())
    case.results, case.fields = _values(results), getattr(result, "__match_args__", ())
    held = [each for each in leaves((case.args, case.kwargs)) if isinstance(each, Held)]
    for position, (before, after) in enumerate(zip(held, _values(tensors))):
        if not np.array_equal(before.array, after, equal_nan=True):
            case.written[position] = after
    taped = [getattr(each, "requires_grad", False) for each in results]
    wanted = [each for each in tensors if each.requires_grad]
    if case.random or not (any(taped) and wanted):
        return
    case.upstream = [
        rng.normal(size=value.shape).astype(value.dtype) if on else None
        for value, on in zip(case.results, taped)
    ]
    outputs = [each for each, on in zip(results, taped) if on]
    upstream = [
        torch.tensor(g.astype(complex if y.is_complex() else float)).to(y.dtype)
        for y, g in zip(outputs, [g for g in case.upstream if g is not None])
    ]
    try:
        gradients = torch.autograd.grad(outputs, wanted, upstream, allow_unused=True)
    except RuntimeError:  # PyTorch has no formula for this sample
        return
    case.gradients = [
        _array(torch.zeros_like(x) if g is None else g.to_dense())
        for x, g in zip(wanted, gradients)
    ]


def _forms(info, entry, case):
    """The other spellings of the entry that PyTorch itself answers alike."""
    own, found = calls.path_of(entry.name, entry.base), []
    names = [info.name, *(alias.name for alias in info.aliases)]
    methods = [f"Tensor.{name}{end}" for name in names if "." not in name for end in ("", "_")]
    for path in dict.fromkeys([*names[1:], *methods]):
        if path == own or (path.startswith("Tensor.") and not isinstance(case.args[0], Held)):
            continue
        if path in methods[1::2] and case.args[0].array.size != np.size(case.results[:1]):
            continue  # PyTorch would resize the tensor
        try:
            values = _values(_run(entry, case, path)[1])
            for mine, theirs in zip(values, case.results, strict=True):
                np.testing.assert_array_equal(mine, theirs, strict=True)
        except Exception:
            continue
        found.append(path)
    return found


def _samples(info, dtype):
    import torch

    dtype = getattr(torch, dtype)
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    taped = dtype == torch.float64 and info.supports_autograd
    return list(info.sample_inputs_func(info, "cpu", dtype, taped))


def spread(items, count):
    """At most `count` of the items, the same ones each time."""
    if count is None or len(items) <= count:
        return list(items)
    return [items[i] for i in sorted(random.Random(0).sample(range(len(items)), count))]


def _kind(name):
    if "sparse" in name:
        return "sparse"
    internal = name.startswith(("torch.", "jiterator")) or "triton" in name or name in ONLY_IN_ATEN
    return "private" if internal or (name[0] == "_" and name[1] != "_") else "counted"


def _record_dtype(info, entry, dtype, limit):
    rng, cases = np.random.default_rng(0), []
    for sample in spread(_samples(info, dtype), limit):
        arguments = mapped(_portable, ((sample.input, *sample.args), sample.kwargs))
        case = Case(*arguments, dtype)
        try:
            _answer(entry, case, rng)
        except Exception as error:
            try:
                info(sample.input, *sample.args, **sample.kwargs)
            except Exception:
                continue  # PyTorch refuses its own sample
            raise TypeError(str(error)) from None
        cases.append(case)
    for case in spread([each for each in cases if not each.random], OTHER_SAMPLES):
        case.forms = _forms(info, entry, case)
    entry.cases += cases


def record(name, limit=None):
    """An entry with all its samples in its main dtype, or `limit` of them, and a few in others."""
    info = op_infos()[name]
    entry = Entry(name, info.name, _kind(name), uninitialised=info.has_nondeterministic_output)
    supported = {str(dtype).removeprefix("torch.") for dtype in info.supported_dtypes("cpu")}
    main = next((dtype for dtype in MAIN_DTYPES if dtype in supported), None)
    if entry.kind != "counted" or main is None:
        entry.kind = "private" if entry.kind == "counted" else entry.kind
        return entry
    if name in OBSTACLES:
        entry.obstacle = OBSTACLES[name]
        return entry
    others = [dtype for dtype in OTHER_DTYPES if dtype in supported and dtype != main]
    try:
        with warnings.catch_warnings(action="ignore"):
            _record_dtype(info, entry, main, limit)
            for dtype in others:
                _record_dtype(info, entry, dtype, min(limit or OTHER_SAMPLES, OTHER_SAMPLES))
    except TypeError as error:
        entry.obstacle = str(error).partition("\n")[0]
    if any(case.random for case in entry.cases):
        entry.kind = "random"
    return entry


def describe(value):
    """Arguments in short, for a report."""

    class Shown(str):
        __repr__ = str.__str__

    def one(leaf):
        if isinstance(leaf, Held):
            return Shown(f"{leaf.array.dtype}{list(leaf.array.shape)}")
        return Shown(leaf.path) if isinstance(leaf, Named) else leaf

    return repr(mapped(one, value))

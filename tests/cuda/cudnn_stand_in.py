"""A strict stand-in for cuDNN's front end: NumPy computes, at the addresses that it is given.

It takes the worst view of what cuDNN leaves open: a query that sees no key gives NaN, and memory
that is not aligned is refused. real_cudnn.py has the real cuDNN build the same graphs.
"""

import ctypes
import math
from enum import Enum
from itertools import product
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.cuda.stand_in import BFLOAT16, Violation, device, footprint, launched, metered, stream

data_type = Enum("data_type", {"FLOAT": "float32", "HALF": "float16", "BFLOAT16": BFLOAT16})
heur_mode = Enum("heur_mode", "A FALLBACK")
numerical_note = Enum(
    "numerical_note",
    "NONDETERMINISTIC REDUCED_PRECISION_REDUCTION DOWN_CONVERT_INPUTS FFT WINOGRAD TENSOR_CORE",
)
library = SimpleNamespace(ran=[], after=None, refuses=None)
"""The last graphs that ran. Tests plant faults with `after(graph, outputs)`, and with
`refuses(graph)`, which says that there is no engine."""
SMALL = 2**22
"""Up to this many elements are computed even on a hollow device, so that trials pass."""
KERNELS = {"sdpa": 1, "sdpa_backward": 4, "conv_fprop": 4, "conv_dgrad": 4, "conv_wgrad": 4}
"""Assumed: backward has a pass before it and two after, and images in C order are transposed."""


class NotSupportedError(Exception):
    pass


def require(condition, what):
    if not condition:
        raise Violation(f"cuDNN: {what}")


def supports(condition, what):
    if not condition:
        raise NotSupportedError(what)


class Tensor:
    def __init__(self, **fields):
        vars(self).update(fields)

    def setter(field):
        return lambda self, value: (setattr(self, field, value), self)[1]

    set_output, set_data_type, set_uid, set_dim, set_stride = map(
        setter, ["output", "data_type", "uid", "dim", "stride"]
    )

    def at(self, addresses):
        dtype, address = np.dtype(self.data_type.value), addresses[self.uid]
        require(type(address) is int and not address % 16, "an address is not aligned")
        size = 1 + sum((length - 1) * step for length, step in zip(self.dim, self.stride))
        memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
        return np.ndarray(self.dim, dtype, memory, 0, [s * dtype.itemsize for s in self.stride])


def visible(queries, keys, left, right):
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    return (ahead > -(left or math.inf)) & (ahead <= (math.inf if right is None else right))


def scores_of(q, k, bias, scale, left, right):
    scores = q @ k.repeat(q.shape[1] // k.shape[1], 1).swapaxes(2, 3) * scale + bias
    scores = np.where(visible(*scores.shape[2:], left, right), scores, -np.inf)
    return np.where(np.isfinite(scores * np.float32(math.log2(math.e))), scores, scores * np.inf)


def sdpa(q, k, v, bias=0, **options):
    scores = scores_of(q, k, bias, **options)
    top = scores.max(3, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(3, keepdims=True)
    return weights / total @ v.repeat(q.shape[1] // v.shape[1], 1), top + np.log(total)


def sdpa_backward(q, k, v, out, upstream, stats, bias=0, **options):
    weights, group = np.exp(scores_of(q, k, bias, **options) - stats), q.shape[1] // k.shape[1]
    pulls = upstream @ v.repeat(group, 1).swapaxes(2, 3) - (upstream * out).sum(3, keepdims=True)
    slopes = weights * pulls * options["scale"]
    shared = slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ upstream
    shared = [x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in shared]
    return slopes @ k.repeat(group, 1), *shared


def convolve(method, image, weight, windows, pre_padding, post_padding, stride, dilation):
    """The one of the three that `method` gives arrives as zeros."""
    groups, edges = image.shape[1] // weight.shape[1], list(zip(pre_padding, post_padding))
    x = np.pad(image, [(0, 0), (0, 0), *edges])
    x, y = (each.reshape(len(each), groups, -1, *each.shape[2:]) for each in (x, windows))
    w, rows = weight.reshape(groups, -1, *weight.shape[1:]), "xyz"[: len(edges)]
    for tap in product(*map(range, weight.shape[2:])):
        steps = zip(tap, dilation, stride, windows.shape[2:])
        under = x[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps))]
        if method == "conv_fprop":
            y += np.einsum(f"bgi{rows},goi->bgo{rows}", under, w[(..., *tap)])
        elif method == "conv_dgrad":
            under += np.einsum(f"bgo{rows},goi->bgi{rows}", y, w[(..., *tap)])
        else:
            w[(..., *tap)] = np.einsum(f"bgo{rows},bgi{rows}->goi", y, under)
    inside = (slice(before, before + n) for before, n in zip(pre_padding, image.shape[2:]))
    x = x[(..., *inside)].reshape(image.shape)
    return {"conv_fprop": y.reshape(windows.shape), "conv_dgrad": x, "conv_wgrad": weight}[method]


def image_weight_windows(method, first, second, result):
    if method == "conv_wgrad":
        return first, result, second
    return (first, second, result) if method == "conv_fprop" else (result, second, first)


class Graph:
    """One operation. It must be built by the steps in `STEPS`, in their order."""

    STEPS = "validate build_operation_graph create_execution_plans check_support build_plans"

    def __init__(self, io_data_type, intermediate_data_type, compute_data_type, handle):
        require(intermediate_data_type is compute_data_type is data_type.FLOAT, "no float32 sums")
        self.dtype, self.handle = np.dtype(io_data_type.value), handle
        self.steps, self.barred = [], []

    def tensor(self, dim, stride, data_type, uid):
        return Tensor(dim=dim, stride=stride, data_type=data_type, uid=uid)

    def add(self, method, inputs, count, **options):
        self.method, self.options = method, options
        self.inputs, self.outputs = [x for x in inputs if x], [Tensor() for _ in range(count)]
        return self.outputs

    def sdpa(self, q, k, v, generate_stats, **options):
        require(generate_stats, "the statistics are not asked for")
        return self.attention("sdpa", [q, k, v], 2, **options)

    def sdpa_backward(self, q, k, v, out, upstream, stats, use_deterministic_algorithm, **options):
        require(use_deterministic_algorithm, "backward would add with atomics")
        return self.attention("sdpa_backward", [q, k, v, out, upstream, stats], 3, **options)

    def attention(
        self,
        method,
        inputs,
        count,
        attn_scale,
        bias=None,
        diagonal_band_left_bound=None,
        diagonal_band_right_bound=None,
    ):
        band = {"left": diagonal_band_left_bound, "right": diagonal_band_right_bound}
        return self.add(method, [*inputs, bias], count, scale=attn_scale, **band)

    def convolution(method):
        return lambda self, x, y, **options: self.add(method, [x, y], 1, **options)[0]

    conv_fprop, conv_dgrad, conv_wgrad = map(convolution, list(KERNELS)[2:])

    def step(name):
        return lambda self, *_: self.steps.append(name)

    build_operation_graph, create_execution_plans, build_plans = map(
        step, ["build_operation_graph", "create_execution_plans", "build_plans"]
    )

    def deselect_numeric_notes(self, notes):
        self.barred += [note.name for note in notes]

    def validate(self):
        self.steps.append("validate")
        tensors = [*self.inputs, *self.outputs]
        require(len({x.uid for x in tensors}) == len(tensors), "two tensors have one uid")
        require(all(min(*x.dim, *x.stride) > 0 for x in tensors), "an empty or repeated dim")
        require(all(x.output for x in self.outputs), "a result is left virtual")
        if self.method.startswith("conv"):
            self.validate_convolution(*image_weight_windows(self.method, *tensors))
        else:
            self.validate_attention(tensors)

    def validate_convolution(self, image, weight, windows):
        names = "pre_padding", "post_padding", "stride", "dilation"
        dims = list(zip(image.dim[2:], weight.dim[2:], *map(self.options.get, names), strict=True))
        require(len(dims) in (2, 3) and min(map(min, dims)) >= 0, f"a convolution over {dims}")
        stops = [(n + a + b - d * (size - 1) - 1) // s + 1 for n, size, a, b, s, d in dims]
        require(windows.dim == [image.dim[0], weight.dim[0], *stops], "the result's shape is wrong")

    def validate_attention(self, tensors):
        (q, k, v), left, right = self.inputs[:3], self.options["left"], self.options["right"]
        require(all(len(x.dim) == 4 and x.stride[3] == 1 for x in tensors), "a strided last dim")
        halves = [x for x in tensors if x.data_type is not data_type.FLOAT]
        require(not any(s % 8 for x in halves for s in x.stride[:3]), "a stride is not aligned")
        require((left is None or left > 0) and (right or 0) >= 0, "a bound is out of range")
        supports(self.dtype.itemsize == 2 and not q.dim[1] % k.dim[1], "no such attention")
        supports(all(x.dim[3] % 8 == 0 and x.dim[3] <= 128 for x in (q, v)), "no such width")
        supports(left is None or q.dim[2] <= k.dim[2], "a window over more queries than keys")

    def check_support(self):
        self.steps.append("check_support")
        supports(library.refuses is None or not library.refuses(self), "no engine")

    def get_workspace_size(self):
        """Deterministic backward keeps the scores' gradient."""
        q, k = self.inputs[:2]
        return 2 * math.prod(q.dim[:3]) * k.dim[2] if self.method == "sdpa_backward" else 0

    def work(self):
        """The number of operations, and the bytes that pass through the workspace."""
        if self.method.startswith("conv"):
            _, weight, windows = image_weight_windows(self.method, *self.inputs, *self.outputs)
            return 2 * math.prod(windows.dim) * math.prod(weight.dim[1:]), 0
        q, k = self.inputs[:2]
        share = visible(q.dim[2], k.dim[2], self.options["left"], self.options["right"]).mean()
        products = 2 if self.method == "sdpa" else 5
        flops = 2 * products * math.prod(q.dim) * k.dim[2]
        return int(flops * share), int(2 * self.get_workspace_size() * share)

    @metered
    def execute(self, addresses, workspace, handle):
        require(self.steps == self.STEPS.split(), f"a graph was built by {self.steps}")
        require("NONDETERMINISTIC" in self.barred, "the engine may not be repeatable")
        require(handle is self.handle and type(workspace) is int, "a wrong handle or workspace")
        require(handle.stream == stream.ptr, "it would not wait for the current stream")
        inputs, outputs = ([x.at(addresses) for x in xs] for xs in (self.inputs, self.outputs))
        flops, spilled = self.work()
        nbytes = sum(map(footprint, inputs + outputs)) + spilled
        launched("cuDNN", self.method, nbytes, flops, count=KERNELS[self.method])
        library.ran = [*library.ran[-99:], self]
        if device.hollow and sum(x.size for x in inputs + outputs) > SMALL:
            return
        with np.errstate(all="ignore"):
            results = self.compute([x.astype(np.float32) for x in inputs], outputs[0].shape)
            for out, values in zip(outputs, results, strict=True):
                out[...] = values
        if library.after is not None:
            library.after(self, outputs)

    def compute(self, inputs, shape):
        if self.method.startswith("sdpa"):
            return {"sdpa": sdpa, "sdpa_backward": sdpa_backward}[self.method](
                *inputs, **self.options
            )
        arrays = image_weight_windows(self.method, *inputs, np.zeros(shape, np.float32))
        return [convolve(self.method, *arrays, **self.options)]


cudnn = ModuleType("cudnn")
vars(cudnn).update(
    __version__="1.28.0",
    backend_version_string=lambda: "9.19.0",
    create_handle=lambda: SimpleNamespace(stream=0),
    set_stream=lambda handle, stream: setattr(handle, "stream", stream),
    cudnnGraphNotSupportedError=NotSupportedError,
    data_type=data_type,
    heur_mode=heur_mode,
    numerical_note=numerical_note,
    pygraph=Graph,
)

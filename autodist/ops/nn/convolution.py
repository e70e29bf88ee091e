"""Convolution. Batch, group, channel and spatial dims may all be cut.

The op sees input as (batch, group, channel, *rows) and weight as (group, out, channel, tap). It
saves the input, and backward unfolds it again.
"""

import math
from typing import Any

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout.spec import Spec
from autodist.ops.array.lowering import lowered
from autodist.ops.array.shape import reshape
from autodist.ops.linalg.einstein import einsum
from autodist.ops.nn.windows import (
    SAMPLE_SWEEPS,
    Sweep,
    Sweeps,
    fold,
    halos,
    per_dim,
    sweeps_over,
    unfold,
    unfold_kernel,
)
from autodist.ops.rules import floating
from autodist.plan.signature import Signature


def _rule(x: Spec, weight: Spec, bias: Spec | None, sweeps: Sweeps) -> Signature:
    rows = range(len(sweeps))
    shape = (x.shape[0], *weight.shape[:2], *(Sweep(*each).stops for each in sweeps))
    inputs = [
        ["batch", "group", "in", *rows],
        ["group", "out", "in", None],
        ["group", "out", *[None] * len(rows)],
    ]
    outputs = [["batch", "group", "out", *rows]]
    return Signature(inputs, outputs, [shape], addends=[2], windows=halos(sweeps, x.ndim))


def _kernel(
    xp: Any, x: Array, weight: Array, bias: Array | None, sweeps: Sweeps, frame: Frame
) -> Array:
    batch, groups, outs, *stops = frame.shape
    inner = math.prod(weight.shape[2:])
    columns = unfold_kernel(xp, x, sweeps, False, frame)
    columns = columns.reshape(batch, groups, inner, math.prod(stops))
    out = (weight.reshape(groups, outs, inner) @ columns).reshape(frame.shape)
    if bias is not None:
        out += bias
    return out


def _input_vjp(g: Tensor, weight: Tensor, sweeps: Sweeps) -> Tensor:
    rows = "xyz"[: len(sweeps)]
    return fold(einsum(f"goit,bgo{rows}->bgit{rows}", weight, g), sweeps=sweeps)


def _weight_vjp(g: Tensor, x: Tensor, sweeps: Sweeps) -> Tensor:
    rows = "xyz"[: len(sweeps)]
    return einsum(f"bgo{rows},bgit{rows}->goit", g, unfold(x, sweeps=sweeps, lowest=False))


_convolution = Op(
    "convolution",
    "x weight bias",
    rule=_rule,
    kernel=_kernel,
    vjp={"x": _input_vjp, "weight": _weight_vjp, "bias": lambda g: g},
    dtypes=floating,
    samples=(
        Sample(Draw((2, 2, 3, 7, 4)), Draw((2, 2, 3, 6)), Draw((2, 2, 1, 1)), sweeps=SAMPLE_SWEEPS),
        Sample(Draw((1, 1, 2, 7)), Draw((1, 3, 2, 3)), None, sweeps=SAMPLE_SWEEPS[:1]),
    ),
)


def _convolve(count: int, input: Any, weight: Any, bias: Any, *settings: Any) -> Tensor:
    name, (stride, padding, dilation, groups) = f"conv{count}d", settings
    x, w, b = lowered(
        as_tensor(input), as_tensor(weight), bias if bias is None else as_tensor(bias)
    )
    (groups,) = per_dim(name, "groups", groups, 1)
    if (
        w.ndim != count + 2
        or x.ndim not in (count + 1, count + 2)
        or x.shape[-count - 1] != w.shape[1] * groups
        or w.shape[0] % groups
        or (b is not None and b.shape != w.shape[:1])
    ):
        raise ValueError(
            f"{name}: got shapes {x.shape}, {w.shape} and {None if b is None else b.shape} with "
            f"groups={groups}; expected (batch, in, *rows), (out, in / groups, *window) and (out,) "
            f"or None, with {count} spatial dims and out a multiple of groups."
        )
    lengths, sizes, lead = x.shape[-count:], w.shape[2:], x.shape[: -count - 1]
    strides = per_dim(name, "stride", stride, count)
    dilations = per_dim(name, "dilation", dilation, count)
    if padding == "same":
        if set(strides) != {1}:
            raise ValueError(f'{name}: padding="same" needs stride 1, not {stride}.')
        totals = [each * (size - 1) for each, size in zip(dilations, sizes)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = per_dim(name, "padding", 0 if padding == "valid" else padding, count, 0)
        pads = list(zip(widths, widths))
    grouped = (groups, w.shape[0] // groups)
    y = _convolution(
        reshape(x, (math.prod(lead), groups, w.shape[1], *lengths)),
        reshape(w, (*grouped, w.shape[1], math.prod(sizes))),
        None if b is None else reshape(b, grouped + (1,) * count),
        sweeps=sweeps_over(name, lengths, sizes, strides, dilations, pads),
    )
    return reshape(y, (*lead, w.shape[0], *y.shape[3:]), copy=True)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` with one spatial dim."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates (batch, in, height, width) with a weight of (out, in / groups, *window).

    `padding` is a number of zeros, a pair, "valid" or "same".

    >>> import autodist as ad
    >>> ad.nn.functional.conv2d(ad.ones((1, 2, 3)), ad.ones((1, 1, 2, 2))).tolist()
    [[[4.0, 4.0]]]
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)

"""Convolutions and their transposes, in one to three spatial dims. The batch dim is optional."""

import math
from typing import NamedTuple

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.layout.split import Shape
from autodist.ops.array.lowering import lowered
from autodist.ops.hints import TensorLike
from autodist.ops.nn.convolution import convolution, integer_convolution, transposed_convolution
from autodist.ops.nn.windows import Size, per_dim, sweeps_over


def padding_pairs(
    name: str, padding: Size | str, sizes: Shape, strides: Shape, dilations: Shape
) -> list[tuple[int, int]]:
    """How many rows go before and after each spatial dim."""
    if not isinstance(padding, str):
        return [(width, width) for width in per_dim(name, "padding", padding, len(sizes), 0)]
    if padding == "valid":
        return [(0, 0)] * len(sizes)
    if padding != "same":
        raise ValueError(f'{name}: padding is {padding!r}; give integers, "valid" or "same".')
    if set(strides) != {1}:
        raise ValueError(f'{name}: padding="same" needs stride 1, not {strides}.')
    totals = [dilation * (size - 1) for dilation, size in zip(dilations, sizes)]
    return [(total // 2, total - total // 2) for total in totals]


def transposed_length(length: int, size: int, stride: int, dilation: int, padding: int) -> int:
    """The least length that a convolution shrinks to `length`."""
    return (length - 1) * stride + dilation * (size - 1) + 1 - 2 * padding


class _Grouped(NamedTuple):
    """The operands in the shapes that the ops take, and the dims before the output's rows."""

    operands: tuple[Tensor, Tensor, Tensor | None]
    lead: Shape
    lengths: Shape
    sizes: Shape

    def result(self, y: Tensor) -> Tensor:
        return ops.reshape(y, self.lead + y.shape[3:], copy=True)


def _grouped(
    name: str,
    count: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    groups: int,
    transposed: bool,
) -> _Grouped:
    x, w, b = lowered(
        as_tensor(input), as_tensor(weight), None if bias is None else as_tensor(bias)
    )
    (groups,) = per_dim(name, "groups", groups, 1)
    fits = w.ndim == count + 2 and x.ndim in (count + 1, count + 2) and not w.shape[0] % groups
    if fits:
        ins, outs = w.shape[1] * groups, w.shape[0]
        ins, outs = (outs, ins) if transposed else (ins, outs)
        fits = x.shape[-count - 1] == ins and (b is None or b.shape == (outs,))
    if not fits:
        first, second = ("in", "out") if transposed else ("out", "in")
        raise ValueError(
            f"{name}: got shapes {x.shape}, {w.shape} and {None if b is None else b.shape} with "
            f"groups={groups}; expected (batch, in, *rows), ({first}, {second} / groups, *window) "
            f"and (out,) or None, with {count} spatial dims and {first} a multiple of groups."
        )
    batch, lengths, sizes = x.shape[: -count - 1], x.shape[-count:], w.shape[2:]
    operands = (
        ops.reshape(x, (math.prod(batch), groups, ins // groups, *lengths)),
        ops.reshape(w, (groups, w.shape[0] // groups, w.shape[1], math.prod(sizes))),
        None if b is None else ops.reshape(b, (groups, outs // groups, *[1] * count)),
    )
    return _Grouped(operands, (*batch, outs), lengths, sizes)


def convolve(
    count: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
) -> Tensor:
    """The convolution in `count` spatial dims."""
    name = f"conv{count}d"
    call = _grouped(name, count, input, weight, bias, groups, transposed=False)
    strides = per_dim(name, "stride", stride, count)
    dilations = per_dim(name, "dilation", dilation, count)
    pads = padding_pairs(name, padding, call.sizes, strides, dilations)
    sweeps = sweeps_over(name, call.lengths, call.sizes, strides, dilations, pads)
    if all(each is None or dtypes.is_integer(each.dtype) for each in call.operands):
        return call.result(integer_convolution(*call.operands, sweeps))
    return call.result(convolution(*call.operands, sweeps=sweeps))


def convolve_transposed(
    count: int,
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Tensor:
    """The transposed convolution in `count` spatial dims."""
    name = f"conv_transpose{count}d"
    call = _grouped(name, count, input, weight, bias, groups, transposed=True)
    settings = zip(
        call.lengths,
        call.sizes,
        per_dim(name, "stride", stride, count),
        per_dim(name, "dilation", dilation, count),
        per_dim(name, "padding", padding, count, 0),
        per_dim(name, "output_padding", output_padding, count, 0),
    )
    sweeps = []
    for stops, size, step, spacing, trimmed, extra in settings:
        if extra >= max(step, spacing):
            raise ValueError(
                f"{name}: output_padding {output_padding} must be less than the stride {stride} "
                f"or the dilation {dilation}."
            )
        length = transposed_length(stops, size, step, spacing, trimmed) + extra
        if size < 1 or length < min(call.operands[0].size, 1):
            raise ValueError(
                f"{name}: rows {call.lengths} and a window of {call.sizes} leave no output once "
                f"padding {padding} is trimmed off; pad less."
            )
        sweeps.append((length, size, step, spacing, trimmed, stops))
    return call.result(transposed_convolution(*call.operands, sweeps=tuple(sweeps)))


def conv1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` with one spatial dim."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates (batch, in, height, width) with a weight of (out, in / groups, *window).

    `padding` is a number of zeros, a pair, "valid" or "same".

    >>> import autodist as ad
    >>> ad.nn.functional.conv2d(ad.ones((1, 2, 3)), ad.ones((1, 1, 2, 2))).tolist()
    [[[4.0, 4.0]]]
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d` with three spatial dims."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """`conv_transpose2d` with one spatial dim."""
    return convolve_transposed(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """Adds up copies of a weight of (in, out / groups, *window), one for each input pixel.

    This is the gradient of `conv2d` for its input. `padding` rows are trimmed off each side, and
    `output_padding` rows are given back at the end.

    >>> import autodist as ad
    >>> ad.nn.functional.conv_transpose2d([[[1.0, 2.0]]], ad.ones((1, 1, 1, 3)), stride=2).tolist()
    [[[1.0, 1.0, 3.0, 2.0, 2.0]]]
    """
    return convolve_transposed(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """`conv_transpose2d` with three spatial dims."""
    return convolve_transposed(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )

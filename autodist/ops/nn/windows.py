"""Windows that slide over the last dims. A cut dim stays cut: ranks trade the rows at its edges."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.layout.spec import Spec
from autodist.layout.split import Box, Index, Shape, box_shape, index_within, overlap
from autodist.ops.rules import floating
from autodist.plan.signature import Signature, Window


class Sweep(NamedTuple):
    """`stops` windows of `size` taps along a dim of `length`, starting `before` its first row."""

    length: int
    size: int
    stride: int
    dilation: int
    before: int
    stops: int

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def span(self, stops: range) -> range:
        """The rows under these windows, padding included."""
        start = stops.start * self.stride - self.before
        return range(start, start + (len(stops) - 1) * self.stride + self.reach if stops else start)

    def rows(self, stops: range) -> range:
        """The rows under these windows that exist."""
        span = self.span(stops)
        return range(self.length)[max(span.start, 0) : max(span.stop, 0)]

    def touching(self, rows: range) -> range:
        """The windows over these rows."""
        first = (rows.start + self.before - self.reach) // self.stride + 1
        last = (rows.stop - 1 + self.before) // self.stride
        return range(self.stops)[max(first, 0) : last + 1] if rows else range(0)


Sweeps = tuple[tuple[int, ...], ...]
"""The fields of a `Sweep` for each spatial dim."""


def per_dim(name: str, what: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """One integer, or one for each of `count` spatial dims."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    values *= count if len(values) == 1 else 1
    if len(values) != count or not all(hasattr(v, "__index__") and v >= least for v in values):
        raise ValueError(
            f"{name}: {what} is {value!r}; give an integer from {least} up, or {count} of them."
        )
    return tuple(map(int, values))


def sweeps_over(
    name: str,
    lengths: Shape,
    sizes: Shape,
    strides: Shape,
    dilations: Shape,
    pads: Sequence[tuple[int, int]],
    ceil: bool = False,
) -> Sweeps:
    """With `ceil`, a last window may hang over the end, if it starts on a row that exists."""
    found = []
    for length, size, stride, dilation, (before, after) in zip(
        lengths, sizes, strides, dilations, pads
    ):
        slack = length + before + after - dilation * (size - 1) - 1
        stops = (slack + ceil * (stride - 1)) // stride + 1
        stops -= ceil and (stops - 1) * stride >= length + before
        if stops < 1 or size < 1:
            raise ValueError(
                f"{name}: a window of {sizes} with dilation {dilations} does not fit into "
                f"{lengths} padded by {list(pads)}; pad more, or use a smaller window."
            )
        found.append((length, size, stride, dilation, before, stops))
    return tuple(found)


def halos(sweeps: Sweeps, ndim: int) -> dict[tuple[int, int], Window]:
    """The rows that a first operand of `ndim` dims must bring for a range of windows."""
    return {(0, dim): Sweep(*each).rows for dim, each in enumerate(sweeps, ndim - len(sweeps))}


def _taps(sweeps: Sweeps, stops: Box) -> tuple[Box, Iterator[Index]]:
    """The padded box under these windows, and where in it each tap reads."""
    each = [(Sweep(*fields), own) for fields, own in zip(sweeps, stops)]
    slices = [
        [
            slice(tap * s.dilation, tap * s.dilation + len(own) * s.stride, s.stride)
            for tap in range(s.size)
        ]
        for s, own in each
    ]
    return tuple(s.span(own) for s, own in each), ((..., *tap) for tap in product(*slices))


def _copy_overlap(target: Array, target_box: Box, source: Array, source_box: Box) -> None:
    if (shared := overlap(target_box, source_box)) is not None:
        into, out_of = (index_within(box, shared)[:-1] for box in (target_box, source_box))
        target[(..., *into)] = source[(..., *out_of)]


def unfold_kernel(xp: Any, x: Array, sweeps: Sweeps, lowest: bool, frame: Frame) -> Array:
    count = len(sweeps)
    lead, stops = x.shape[:-count], frame.output_boxes[0][-count:]
    span, taps = _taps(sweeps, stops)
    padded = xp.full(lead + box_shape(span), -math.inf if lowest else 0, x.dtype)
    _copy_overlap(padded, span, x, frame.input_boxes[0][-count:])
    return xp.stack([padded[tap] for tap in taps], len(lead))


def _fold_kernel(xp: Any, x: Array, sweeps: Sweeps, frame: Frame) -> Array:
    count = len(sweeps)
    span, taps = _taps(sweeps, frame.input_boxes[0][-count:])
    padded = xp.zeros(frame.shape[:-count] + box_shape(span), x.dtype)
    for number, tap in enumerate(taps):
        padded[tap] += x[(..., number, *[slice(None)] * count)]
    out = xp.zeros(frame.shape, x.dtype)
    _copy_overlap(out, frame.output_boxes[0][-count:], padded, span)
    return out


def _unfold_rule(x: Spec, sweeps: Sweeps) -> Signature:
    lead, each = x.ndim - len(sweeps), [Sweep(*fields) for fields in sweeps]
    shape = (*x.shape[:lead], math.prod(s.size for s in each), *(s.stops for s in each))
    out = [*range(lead), None, *range(lead, x.ndim)]
    return Signature([range(x.ndim)], [out], [shape], windows=halos(sweeps, x.ndim))


def _fold_rule(x: Spec, sweeps: Sweeps) -> Signature:
    lead, each = x.ndim - len(sweeps) - 1, [Sweep(*fields) for fields in sweeps]
    dims = [None if dim == lead else dim for dim in range(x.ndim)]
    shape = (*x.shape[:lead], *(s.length for s in each))
    windows = {(0, dim): s.touching for dim, s in enumerate(each, lead + 1)}
    return Signature([dims], [dims[:lead] + dims[lead + 1 :]], [shape], windows=windows)


SAMPLE_SWEEPS = ((7, 3, 2, 1, 1, 4), (4, 2, 1, 2, 0, 2))
unfold = Op(
    "unfold",
    "x",
    rule=_unfold_rule,
    kernel=unfold_kernel,
    vjp={"x": lambda g, sweeps: fold(g, sweeps=sweeps)},
    dtypes=floating,
    samples=(
        Sample(Draw((2, 7, 4)), sweeps=SAMPLE_SWEEPS, lowest=False),
        Sample(Draw((5,)), sweeps=((5, 1, 3, 1, 4, 5),), lowest=False),
    ),
)
"""From (..., *rows) to (..., taps, *windows). Padding is 0, or -inf with `lowest`."""
fold = Op(
    "fold",
    "x",
    rule=_fold_rule,
    kernel=_fold_kernel,
    vjp={"x": lambda g, sweeps: unfold(g, sweeps=sweeps, lowest=False)},
    dtypes=floating,
    samples=(Sample(Draw((2, 6, 4, 2)), sweeps=SAMPLE_SWEEPS),),
)
"""The transpose of `unfold`: each row gets the sum of the taps that read it."""

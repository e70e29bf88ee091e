"""Windows that slide over the last dims. A cut dim stays cut: ranks trade the rows at its edges."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from autodist.backend.base import Array, Frame
from autodist.backend.geometry import Sweeps
from autodist.core.dispatch import Op
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.layout.spec import Spec
from autodist.layout.split import Box, Index, Shape, box_shape, index_within, overlap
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

    def landing(self, tap: int, stops: range, rows: range) -> tuple[slice, slice] | None:
        """Which of these windows have this tap on one of these rows, and on which."""
        offset = stops.start * self.stride - self.before + tap * self.dilation - rows.start
        first = max(-(offset // self.stride), 0)
        end = min(-((offset - len(rows)) // self.stride), len(stops))
        if first >= end:
            return None
        last_row = offset + (end - 1) * self.stride
        return slice(first, end), slice(offset + first * self.stride, last_row + 1, self.stride)


Size: TypeAlias = int | Sequence[int]
"""One number for all spatial dims, or one for each."""
Landing: TypeAlias = tuple[int, Index, Index]
"""A tap's number, the windows in which it lands on a row, and those rows."""


def per_dim(name: str, what: str, value: Any, count: int, least: int = 1) -> tuple[int, ...]:
    """One integer, or one for each of `count` spatial dims."""
    several = isinstance(value, Sequence) or getattr(value, "ndim", 0) == 1
    values = tuple(value) if several else (value,)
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


def over_rows(sweeps: Sweeps, ndim: int, operand: int = 0) -> dict[tuple[int, int], Window]:
    """The windows that an operand of `ndim` dims must bring for a range of rows."""
    spatial = enumerate(sweeps, ndim - len(sweeps))
    return {(operand, dim): Sweep(*each).touching for dim, each in spatial}


@lru_cache(maxsize=256)
def landings(sweeps: Sweeps, stops: Box, rows: Box) -> Sequence[Landing]:
    """Where each tap of the windows in `stops` lands in `rows`, so that nothing need be padded.

    The boxes' last dims are the spatial ones.
    """
    count = len(sweeps)
    by_dim = []
    for fields, windows, own in zip(sweeps, stops[-count:], rows[-count:]):
        sweep = Sweep(*fields)
        by_dim.append([sweep.landing(tap, windows, own) for tap in range(sweep.size)])
    found = []
    for number, pairs in enumerate(product(*by_dim)):
        if None not in pairs:
            windows_at, rows_at = zip(*pairs)
            found.append((number, (..., *windows_at), (..., *rows_at)))
    return found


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


def fold_kernel(xp: Any, x: Array, sweeps: Sweeps, frame: Frame) -> Array:
    out = xp.zeros(frame.shape, x.dtype)
    for tap, windows, rows in landings(sweeps, frame.input_boxes[0], frame.output_boxes[0]):
        out[rows] += x[(..., tap, *windows[1:])]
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
    windows = over_rows(sweeps, x.ndim)
    return Signature([dims], [dims[:lead] + dims[lead + 1 :]], [shape], windows=windows)


SAMPLE_SWEEPS = ((7, 3, 2, 1, 1, 4), (4, 2, 1, 2, 0, 2))
unfold = Op(
    "unfold",
    "x",
    rule=_unfold_rule,
    kernel=unfold_kernel,
    vjp={"x": lambda g, sweeps: fold(g, sweeps=sweeps)},
    exact=True,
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
    kernel=fold_kernel,
    vjp={"x": lambda g, sweeps: unfold(g, sweeps=sweeps, lowest=False)},
    linear=ADDITIVE,
    samples=(Sample(Draw((2, 6, 4, 2)), sweeps=SAMPLE_SWEEPS),),
)
"""The transpose of `unfold`: each row gets the sum of the taps that read it."""

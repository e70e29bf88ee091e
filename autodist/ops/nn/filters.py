"""The weights with which a dim is resized. Pure, and on the host."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Filter(NamedTuple):
    """A way to make `new` rows from `old` ones. Saved programs store its fields.

    Attributes:
        kind: A key of `_KINDS`.
        step: How many old rows lie between two new ones.
        corners: Whether the centres of the first rows coincide, and not their outer edges.
        dtype: In which positions are computed. Its rounding decides which row is nearest.
    """

    kind: str
    old: int
    new: int
    step: float = 1.0
    corners: bool = False
    dtype: str = "float64"


class Terms(NamedTuple):
    """New row `rows[i]` adds `weights[i]` times old row `sources[i]`. `rows` never falls."""

    rows: np.ndarray
    sources: np.ndarray
    weights: np.ndarray


def _table(sources: np.ndarray, weights: np.ndarray, used: np.ndarray | bool = True) -> Terms:
    """Terms from arrays of (new rows, taps)."""
    rows = np.arange(len(sources))[:, None]
    rows, sources, weights, used = np.broadcast_arrays(rows, sources, weights, used)
    return Terms(rows[used], sources[used].astype(np.int64), weights[used])


def _picking(sources: np.ndarray) -> Terms:
    return _table(sources.reshape(-1, 1), np.ones(1))


def _scaled(f: Filter, shift: float) -> np.ndarray:
    """Where a point `shift` into each new row lies among the old ones."""
    return (np.arange(f.new, dtype=f.dtype) + shift) * f.step


def _nearest(f: Filter, shift: float) -> Terms:
    return _picking(np.minimum(np.floor(_scaled(f, shift).astype(np.float32)), f.old - 1))


def _centres(f: Filter) -> np.ndarray:
    return _scaled(f, 0) if f.corners else _scaled(f, 0.5) - 0.5


def _linear(f: Filter) -> Terms:
    if f.old == f.new:
        return _picking(np.arange(f.new))
    centres = np.maximum(_centres(f), 0)[:, None]
    before = np.minimum(np.floor(centres), f.old - 1)
    share = np.minimum(centres - before, 1)
    return _table(np.minimum(before + np.arange(2), f.old - 1), np.hstack([1 - share, share]))


def _keys(distance: np.ndarray, slope: float) -> np.ndarray:
    """Keys's cubic kernel, with this slope at distance 1."""
    d = abs(distance)
    near = ((slope + 2) * d - (slope + 3)) * d * d + 1
    far = slope * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _cubic(f: Filter) -> Terms:
    centres = _centres(f)[:, None]
    sources = np.floor(centres) + np.arange(-1, 3)
    return _table(np.clip(sources, 0, f.old - 1), _keys(centres - sources, -0.75))


def _smoothing(f: Filter, radius: int, kernel: Callable[[np.ndarray], np.ndarray]) -> Terms:
    """A kernel that widens as the dim shrinks, so that no old row is skipped."""
    stretch = max(f.step, 1.0)
    centres, reach = _scaled(f, 0.5)[:, None], radius * stretch
    starts = np.maximum(np.trunc(centres - reach + 0.5), 0)
    ends = np.minimum(np.trunc(centres + reach + 0.5), f.old)
    sources = starts + np.arange(int((ends - starts).max(initial=0)))
    used = sources < ends
    weights = np.where(used, kernel((sources + 0.5 - centres) / stretch), 0)
    totals = weights.sum(1, keepdims=True)
    return _table(sources, weights / np.where(totals == 0, 1, totals), used)


def bins(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows of `new` bins that cover `old` rows, as (bins, taps), and which taps are real.

    A bin that is shorter than the others repeats its last row.
    """
    edges = np.arange(new + 1)[:, None] * old
    starts, ends = edges[:-1] // max(new, 1), -(-edges[1:] // max(new, 1))
    rows = starts + np.arange((ends - starts).max(initial=1))
    return np.minimum(rows, ends - 1), rows < ends


def _area(f: Filter) -> Terms:
    rows, used = bins(f.old, f.new)
    return _table(rows, 1 / used.sum(1, keepdims=True), used)


_KINDS: dict[str, Callable[[Filter], Terms]] = {
    "nearest": lambda f: _nearest(f, 0),
    "nearest-exact": lambda f: _nearest(f, 0.5),
    "linear": _linear,
    "cubic": _cubic,
    "smooth linear": lambda f: _smoothing(f, 1, lambda d: np.maximum(1 - abs(d), 0)),
    "smooth cubic": lambda f: _smoothing(f, 2, lambda d: _keys(d, -0.5)),
    "smooth lanczos": lambda f: _smoothing(
        f, 3, lambda d: np.sinc(d) * np.sinc(d / 3) * (abs(d) < 3)
    ),
    "area": _area,
    # The rows of `step` bins, one bin after another.
    "bins": lambda f: _picking(bins(f.old, int(f.step))[0]),
}


def terms_of(filter: Filter) -> Terms:
    """What each new row is made of."""
    return _KINDS[filter.kind](filter)

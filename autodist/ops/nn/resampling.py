"""Resizes one dim: each new row is a weighted sum of a few old ones that lie side by side.

Every dim may be cut. Along the resized one, ranks trade the rows at their edges.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from autodist.backend.base import Array, Frame
from autodist.core.dispatch import Op
from autodist.core.op import ADDITIVE, Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.ops.nn.filters import Filter, Terms, terms_of
from autodist.plan.signature import Signature


class _Pass(NamedTuple):
    """One term for each of `rows`, or with None for every row. No weights means ones."""

    rows: np.ndarray | None
    sources: np.ndarray
    weights: np.ndarray | None


@lru_cache(maxsize=256)
def _terms(filter: tuple[Any, ...], transposed: bool) -> Terms:
    terms = terms_of(Filter(*filter))
    if not transposed:
        return terms
    order = np.argsort(terms.sources, kind="stable")
    return Terms(terms.sources[order], terms.rows[order], terms.weights[order])


def _terms_for(filter: tuple[Any, ...], transposed: bool, rows: range) -> Terms:
    terms = _terms(filter, transposed)
    own = slice(*np.searchsorted(terms.rows, [rows.start, rows.stop]))
    return Terms(terms.rows[own], terms.sources[own], terms.weights[own])


def _needed(filter: tuple[Any, ...], transposed: bool, rows: range) -> range:
    sources = _terms_for(filter, transposed, rows).sources
    return range(int(sources.min()), int(sources.max()) + 1) if sources.size else range(0)


@lru_cache(maxsize=256)
def _passes(filter: tuple[Any, ...], transposed: bool, rows: range, first: int) -> Sequence[_Pass]:
    """Each row's first term, then its second, and so on, for a part that starts at `first`."""
    terms = _terms_for(filter, transposed, rows)
    places = np.arange(len(terms.rows)) - np.searchsorted(terms.rows, terms.rows)
    passes = []
    for place in range(places.max(initial=-1) + 1):
        own, sources, weights = (each[places == place] for each in terms)
        some = None if len(own) == len(rows) else own - rows.start
        passes.append(_Pass(some, sources - first, None if (weights == 1).all() else weights))
    return passes


def _rule(x: Spec, axis: int, filter: tuple[Any, ...], transposed: bool) -> Signature:
    lengths = Filter(*filter)
    shape = list(x.shape)
    shape[axis] = lengths.old if transposed else lengths.new
    windows = {(0, axis): partial(_needed, filter, transposed)}
    return Signature([range(x.ndim)], [range(x.ndim)], [tuple(shape)], windows=windows)


def _kernel(
    xp: Any, x: Array, axis: int, filter: tuple[Any, ...], transposed: bool, frame: Frame
) -> Array:
    own, first = frame.output_boxes[0][axis], frame.input_boxes[0][axis].start
    out = None
    for rows, sources, weights in _passes(filter, transposed, own, first):
        term = xp.take(x, xp.asarray(sources), axis=axis)
        if weights is not None:
            term *= xp.asarray(weights.reshape(-1, *[1] * (x.ndim - 1 - axis)), x.dtype)
        if out is None and rows is None:
            out = term
            continue
        if out is None:
            out = xp.zeros(frame.shape, x.dtype)
        if rows is None:
            out += term
        else:
            out[(*[slice(None)] * axis, xp.asarray(rows))] += term
    return xp.zeros(frame.shape, x.dtype) if out is None else out


_resample = Op(
    "resample",
    "x",
    rule=_rule,
    kernel=_kernel,
    vjp={
        "x": lambda g, axis, filter, transposed: _resample(
            g, axis=axis, filter=filter, transposed=not transposed
        )
    },
    linear=ADDITIVE,
    samples=(
        Sample(Draw((2, 5)), axis=1, filter=tuple(Filter("cubic", 5, 8, 0.625)), transposed=False),
        Sample(Draw((7, 3)), axis=0, filter=tuple(Filter("nearest", 7, 2, 3.5)), transposed=False),
    ),
)


def resample(x: Tensor, axis: int, filter: Filter) -> Tensor:
    """`x` with dim `axis` resized by `filter`. Integers may only be picked, not weighted."""
    return _resample(x, axis=axis % x.ndim, filter=tuple(filter), transposed=False)

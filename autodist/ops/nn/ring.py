"""Carries out `plan.ring`: attention as blocks, whose results merge by their sums of exponentials.

A rank holds its own keys, the block that it works on, and the next one, which is on its way. In
backward each block's gradient goes home in the same manner. A team of one has a single block.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from autodist.backend import blocks
from autodist.backend.base import Array, Frame
from autodist.backend.blocks import Block
from autodist.backend.meta import MetaArray
from autodist.core.team import Blank, Team
from autodist.layout.dtypes import DType, accumulator, float16
from autodist.layout.split import part_range
from autodist.plan.ring import Reach, Ring, Turn, ring_of, turns_of


class _Side(NamedTuple):
    """Arrays that run along the positions `span`, in dim `dim`. Any may be None.

    For queries they are q, the mask and the ids, and then backward's or the results. For keys
    they are k, v and the ids, or two gradients.
    """

    span: range
    arrays: Sequence[Array]
    dim: int

    def within(self, span: range) -> "_Side":
        """Views of some of the positions."""
        if span == self.span:
            return self
        own = range(span.start - self.span.start, span.stop - self.span.start)
        return _Side(span, [_view(x, self.dim, own) for x in self.arrays], self.dim)

    def present(self) -> list[Array]:
        return [x for x in self.arrays if x is not None]

    def blanks(self, span: range) -> list[Blank]:
        """What the same arrays would be over another span."""
        return [(_resized(x, self.dim, len(span)), x.dtype) for x in self.present()]

    def filled(self, span: range, arrays: Iterator[Array]) -> "_Side":
        return _Side(span, [None if x is None else next(arrays) for x in self.arrays], self.dim)


def _resized(x: Array, dim: int, length: int) -> tuple[int, ...]:
    return (*x.shape[:dim], length, *x.shape[dim + 1 :])


def _view(x: Array, dim: int, span: range) -> Array:
    if x is None:
        return None
    if isinstance(x, MetaArray):
        return x.view(_resized(x, dim, len(span)))
    return x[(slice(None),) * dim + (slice(span.start, span.stop),)]


class Attention:
    """One call's work on this rank."""

    def __init__(self, team: Team, frame: Frame, reach: Reach, operands: Sequence[Any]) -> None:
        self._team, self._backend = team, team.backend
        self._q, self._k, self._v, self._mask, scale, p, key, skip, self._ids = operands
        (*lead, queries, _), keys = frame.input_boxes[0], frame.input_boxes[1][-2]
        shape = (*frame.input_shapes[0][:-1], frame.input_shapes[1][-2])
        self._whole = Block(shape, (*lead, queries, keys), reach, scale, None, None, p, key, skip)
        self._dtype, self._wide = self._q.dtype, accumulator(self._q.dtype)
        self._mask_has_rows = frame.input_shapes[3][-2:-1] == shape[-2:-1]
        self._is_meta = team.backend.device == "meta"

    def forward(self) -> Sequence[Array]:
        """The result, and each query's top and total."""
        queries, keys = self._sides()
        if self._team.size == 1 and self._has_scores(queries, keys):
            return self._attend(queries, keys)
        ring = self._ring()
        own = self._swapped(ring, queries, ring.queries)
        held = self._swapped(ring, keys, ring.keys)
        results = [self._nothing_seen(each) for each in own]
        for _, visitors in self._visits(ring, held):
            for at, block, visitor in self._meetings(own, visitors):
                self._merge(results[at].within(block.span), self._attend(block, visitor))
        narrowed = [each._replace(arrays=self._narrowed(*each.arrays)) for each in results]
        return self._swapped_back(ring, narrowed, ring.queries)

    def backward(self, *saved: Array) -> Sequence[Array]:
        """The gradients of q, k and v, from the upstream gradient and what `forward` gave."""
        queries, keys = self._sides(*saved)
        if self._team.size == 1 and self._has_scores(queries, keys):
            return self._attend_grad(queries, keys)
        ring, team = self._ring(), self._team
        own = self._swapped(ring, queries, ring.queries)
        held = self._swapped(ring, keys, ring.keys)
        q_grads = [self._zeros(each, 1) for each in own]
        kv_grads = [self._zeros(each, 2) for each in held]
        collect: Callable[[], None] | None = None
        for turn, visitors in self._visits(ring, held):
            at_home = turn.source == team.own
            found = [
                kv_grads[number].within(span) if at_home else self._zeros(visitor, 2)
                for (number, span), visitor in zip(turn.borrowed, visitors)
            ]
            for total, whole in zip(found, visitors):
                for at, block, visitor in self._meetings(own, [whole]):
                    q_grad, *kv_grad = self._attend_grad(block, visitor)
                    self._add(q_grads[at].within(block.span), [q_grad])
                    self._add(total.within(visitor.span), kv_grad)
            if collect is not None:
                collect()
            collect = None if at_home else self._send_home(turn, found, kv_grads)
        if collect is not None:
            collect()
        return [
            *self._swapped_back(ring, list(map(self._for_travel, q_grads)), ring.queries),
            *self._swapped_back(ring, list(map(self._for_travel, kv_grads)), ring.keys),
        ]

    def _sides(self, *saved: Array) -> tuple[_Side, _Side]:
        *_, queries, keys = self._whole.box
        dim, ids, mask = len(self._whole.box) - 2, self._ids, self._mask
        own_ids = ids if self._team.size > 1 else _view(ids, dim, queries)
        rows = [self._q, mask if self._mask_has_rows else None, own_ids, *saved]
        return _Side(queries, rows, dim), _Side(keys, [self._k, self._v, ids], dim)

    def _ring(self) -> Ring:
        return ring_of(self._team.size, *self._whole.shape[-2:], self._whole.reach)

    def _has_scores(self, queries: _Side, keys: _Side) -> bool:
        return all(self._whole.box[:-2]) and bool(queries.span) and bool(keys.span)

    def _swapped(self, ring: Ring, side: _Side, length: int) -> list[_Side]:
        """This rank's arrays over each of the spans that the ring gives it."""
        if not ring.swaps:
            return [side]
        first, second = ring.spans(length, self._team.own)
        given = side.within(range(first.stop, side.span.stop))
        return [side.within(first), self._traded(ring, given, second)]

    def _swapped_back(self, ring: Ring, sides: Sequence[_Side], length: int) -> Sequence[Array]:
        if not ring.swaps:
            return sides[0].arrays
        first, home = sides[0], part_range(length, ring.size, self._team.own)
        second = self._traded(ring, sides[1], range(first.span.stop, home.stop))
        if self._is_meta:
            return [self._backend.empty(*blank) for blank in first.blanks(home)]
        concatenate = self._backend.xp.concatenate
        return [concatenate(pair, first.dim) for pair in zip(first.arrays, second.arrays)]

    def _traded(self, ring: Ring, side: _Side, span: range) -> _Side:
        """The mirror's arrays over `span`, for these."""
        if (mirror := ring.mirror(self._team.own)) == self._team.own:
            return side
        finish = self._team.start("exchange", {mirror: side.present()}, {mirror: side.blanks(span)})
        return side.filled(span, iter(finish()[mirror]))

    def _visits(self, ring: Ring, held: Sequence[_Side]) -> Iterator[tuple[Turn, list[_Side]]]:
        """Each turn's keys. The next turn's travel while the caller works on these."""
        if ring.size == 1:
            yield Turn(0, [], 0, [(0, held[0].span)]), list(held)
            return
        turn, *later = turns_of(ring, self._team.own)
        visitors = [held[number].within(span) for number, span in turn.borrowed]
        for coming in later:
            lent = [x for at, span in coming.lent for x in held[at].within(span).present()]
            blanks = [blank for _, span in coming.borrowed for blank in held[0].blanks(span)]
            finish = self._team.start("ring", {coming.target: lent}, {coming.source: blanks}, True)
            yield turn, visitors
            visitors.clear()
            turn, arrays = coming, iter(finish().pop(coming.source))
            visitors = [held[0].filled(span, arrays) for _, span in turn.borrowed]
        yield turn, visitors

    def _meetings(
        self, own: Sequence[_Side], visitors: Sequence[_Side]
    ) -> Iterator[tuple[int, _Side, _Side]]:
        """The blocks that hold any score: which of `own`, its queries there, and the keys."""
        reach = self._whole.reach
        for visitor in visitors:
            for at, queries in enumerate(own):
                queries = queries.within(reach.queries(queries.span, visitor.span))
                if self._has_scores(queries, visitor):
                    self._team.poll()
                    yield at, queries, visitor.within(reach.keys(queries.span, visitor.span))

    def _send_home(
        self, turn: Turn, found: Sequence[_Side], totals: Sequence[_Side]
    ) -> Callable[[], None]:
        """Starts the borrowed keys' gradients back. What it returns adds up those of the lent."""
        sent = [x for each in found for x in self._for_travel(each).arrays]
        homes = [totals[number].within(span) for number, span in turn.lent]
        blanks = [(x.shape, self._travel_dtype()) for home in homes for x in home.arrays]
        finish = self._team.start("ring", {turn.source: sent}, {turn.target: blanks}, True)

        def collect() -> None:
            arrived = finish().pop(turn.target)
            for number, home in enumerate(homes):
                self._add(home, arrived[2 * number : 2 * number + 2])

        return collect

    def _travel_dtype(self) -> DType:
        """A part of a float16 sum may be too large for float16."""
        return self._wide if self._dtype == float16 else self._dtype

    def _for_travel(self, side: _Side) -> _Side:
        dtype = self._travel_dtype()
        return side._replace(arrays=[self._backend.in_dtype(x, dtype) for x in side.arrays])

    def _narrowed(self, out: Array, top: Array, total: Array) -> list[Array]:
        return [self._backend.in_dtype(out, self._dtype), top, total]

    def _zeros(self, side: _Side, count: int) -> _Side:
        zeros = [self._backend.full(x.shape, 0, self._wide) for x in side.arrays[:count]]
        return side._replace(arrays=zeros)

    def _nothing_seen(self, queries: _Side) -> _Side:
        rows, full = queries.arrays[0].shape[:-1], self._backend.full
        out = full((*rows, self._v.shape[-1]), 0, self._wide)
        statistics = full(rows, -math.inf, self._wide), full(rows, 1, self._wide)
        return queries._replace(arrays=[out, *statistics])

    def _add(self, totals: _Side, terms: Sequence[Array]) -> None:
        if not self._is_meta:
            for total, term in zip(totals.arrays, terms, strict=True):
                total += self._backend.in_dtype(term, self._wide)

    def _merge(self, results: _Side, block: Sequence[Array]) -> None:
        if self._is_meta:
            return
        (out, top, total), (new_out, new_top, new_total) = results.arrays, block
        xp = self._backend.xp
        highest = xp.maximum(top, new_top)
        origin = blocks.finite(xp, highest)
        old, new = total * xp.exp(top - origin), new_total * xp.exp(new_top - origin)
        top[...], total[...] = highest, xp.where(old + new == 0, 1, old + new)
        out *= (old / total)[..., None]
        out += self._backend.in_dtype(new_out, self._wide) * (new / total)[..., None]

    def _attend(self, queries: _Side, keys: _Side) -> Sequence[Array]:
        if self._is_meta:
            rows, empty = queries.arrays[0].shape[:-1], self._backend.empty
            out = empty((*rows, self._v.shape[-1]), self._dtype)
            return out, empty(rows, self._wide), empty(rows, self._wide)
        return self._run("attend", queries, keys)

    def _attend_grad(self, queries: _Side, keys: _Side) -> Sequence[Array]:
        given = queries.arrays[0], *keys.arrays[:2]
        if self._is_meta:
            return [self._backend.empty(x.shape, x.dtype) for x in given]
        return list(map(_summed_to, self._run("attend_grad", queries, keys), given))

    def _run(self, name: str, queries: _Side, keys: _Side) -> Sequence[Array]:
        (q, mask, q_ids, *saved), (k, v, k_ids) = queries.arrays, keys.arrays
        backend, whole = self._backend, self._whole
        mask = self._mask if mask is None else mask
        if mask is not None and mask.shape[-1] > len(keys.span):
            mask = _view(mask, queries.dim + 1, keys.span)
        if (kernel := backend.fused(name, self._dtype)) is None:
            kernel = backend.fused(name, self._wide) or partial(getattr(blocks, name), backend.xp)
            q, k, v, mask, *saved = (
                backend.in_dtype(x, self._wide) for x in (q, k, v, mask, *saved)
            )
        if k.shape[:-3] != q.shape[:-3]:
            k, v = (backend.xp.broadcast_to(x, q.shape[:-3] + x.shape[-3:]) for x in (k, v))
        box = (*whole.box[:-2], queries.span, keys.span)
        segments = None if q_ids is None else (q_ids, k_ids)
        return kernel(q, k, v, whole._replace(box=box, mask=mask, segments=segments), *saved)


def _summed_to(grad: Array, x: Array) -> Array:
    """Undoes the broadcasting of keys that samples share."""
    if grad.shape == x.shape:
        return grad
    dims = tuple(dim for dim, length in enumerate(x.shape) if length != grad.shape[dim])
    return grad.astype(accumulator(grad.dtype)).sum(dims, keepdims=True)

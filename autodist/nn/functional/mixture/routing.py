"""Brings tokens to their experts and back, among the ranks of a team.

A slot is one of a token's k choices. How many slots an expert gets depends on values, so all that
is ragged stays in here, and the host works it out. On the meta device the load is even.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from autodist.backend.base import Array
from autodist.core.team import Team
from autodist.layout.dtypes import is_integer
from autodist.layout.spec import Spec
from autodist.layout.split import box_shape
from autodist.nn.functional.mixture.local import take


def specs_of(team: Team) -> tuple[Spec, Spec, list[Spec]]:
    """Those of x, the ids and the weights, with which the operands of both ops end."""
    specs = [spec for spec in team.inputs if spec is not None]
    at = next(at for at, spec in enumerate(specs) if is_integer(spec.dtype))
    return specs[at - 1], specs[at], specs[at + 2 :]


@lru_cache(maxsize=256)
def _experts_of(weight: Spec, group: tuple[int, ...]) -> tuple[range, ...]:
    return tuple(weight.box(rank)[0] for rank in group)


def even_loads(team: Team) -> np.ndarray:
    """By member, how many of its slots each expert would get if all were equally liked."""
    _, ids, (weight, *_) = specs_of(team)
    slots = np.array([math.prod(box_shape(ids.box(rank))) for rank in team.group])
    experts = weight.shape[0]
    # Each member's remainder starts where the last one's ended.
    ends = np.cumsum([0, *slots])[:, None] - np.arange(experts) + experts - 1
    return np.diff(ends // max(experts, 1), axis=0)


def even_rows(team: Team) -> int:
    """How many slots this rank's experts would get."""
    _, _, (weight, *_) = specs_of(team)
    own = weight.box(team.rank)[0]
    return int(even_loads(team)[:, own.start : own.stop].sum())


class Routing:
    """Where this rank's slots go, and whose come to it.

    Attributes:
        slots: Those that the team's experts take, in the order in which they are sent.
        tokens: The token of each of those.
        counts: How many rows each of this rank's experts gets.
    """

    def __init__(self, team: Team, ids: Array) -> None:
        x, all_ids, (weight, *_) = specs_of(team)
        backend, spans = team.backend, _experts_of(weight, team.group)
        own, experts, assumed = spans[team.own], weight.shape[0], None
        if backend.device == "meta":
            assumed = even_loads(team)
            chosen = np.repeat(np.arange(experts), assumed[team.own])
        else:
            chosen = _checked(backend.to_host(ids).reshape(-1), experts)
        order, loads = _stable_order(chosen, experts), np.bincount(chosen, minlength=experts)
        starts = np.cumsum([0, *loads])
        slots = np.concatenate([order[starts[span.start] : starts[span.stop]] for span in spans])
        self.slots, self.tokens = map(backend.from_host, (slots, slots // max(ids.shape[-1], 1)))
        self._sent = [int(starts[span.stop] - starts[span.start]) for span in spans]
        self._bound = math.prod(all_ids.shape) * x.shape[-1] * 8

        table = _announced(team, loads, spans)
        if assumed is not None:
            table = assumed[:, own.start : own.stop]
        self._received, self.counts = table.sum(1).tolist(), table.sum(0).tolist()
        self._by_expert = self._by_member = None
        if team.size > 1 and len(own) > 1:
            arriving = np.repeat(np.tile(np.arange(len(own)), team.size), table.reshape(-1))
            by_expert = _stable_order(arriving, experts)
            by_member = np.empty_like(by_expert)
            by_member[by_expert] = np.arange(len(by_expert))
            self._by_expert, self._by_member = map(backend.from_host, (by_expert, by_member))

    def outward(self, team: Team, rows: Array) -> Array:
        """From a row for each of `slots` to the rows of this rank's experts, expert by expert."""
        rows = team.all_to_all(rows, self._sent, self._received, self._bound)
        return rows if self._by_expert is None else take(team, rows, self._by_expert)

    def homeward(self, team: Team, rows: Array) -> Array:
        """The inverse of `outward`."""
        rows = rows if self._by_member is None else take(team, rows, self._by_member)
        return team.all_to_all(rows, self._received, self._sent, self._bound)


def _announced(team: Team, loads: np.ndarray, spans: Sequence[range]) -> np.ndarray:
    """By member, how many slots it has for each of this rank's experts."""
    backend, own = team.backend, len(spans[team.own])
    told = np.concatenate([loads[span.start : span.stop] for span in spans]).astype(np.int32)
    if team.size > 1:
        counts = list(map(len, spans)), [own] * team.size, 4 * len(loads) * team.size
        heard = team.all_to_all(backend.from_host(told), *counts)
        told = np.zeros(heard.shape, int) if backend.device == "meta" else backend.to_host(heard)
    return told.reshape(team.size, own)


def _stable_order(ids: np.ndarray, experts: int) -> np.ndarray:
    """NumPy sorts narrow integers by radix."""
    return np.argsort(ids.astype(np.min_scalar_type(experts)), kind="stable")


def _checked(ids: np.ndarray, experts: int) -> np.ndarray:
    if ids.size and not 0 <= ids.min() <= ids.max() < experts:
        found = ids.min() if ids.min() < 0 else ids.max()
        raise IndexError(
            f"experts: id {found} is out of range for {experts} experts; ids run from 0 to "
            f"{experts - 1}. To leave a choice unused, give it a score of 0."
        )
    return ids.astype(np.intp, copy=False)

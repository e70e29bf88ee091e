"""A rank's work in a layer of experts: rows travel out, meet their weights, and travel home."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from autodist import ops
from autodist.autograd.gradients import grad
from autodist.backend.base import Array
from autodist.core.dispatch import OPS
from autodist.core.team import Team
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import accumulator, bool_
from autodist.nn.functional import activations
from autodist.nn.functional.mixture.local import locally, take
from autodist.nn.functional.mixture.routing import Routing
from autodist.ops.nn.gelu import gelu

_NAMES = """celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6
selu sigmoid silu softplus softshrink softsign tanh tanhshrink"""
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": gelu,
    **{name: getattr(activations, name) for name in _NAMES.split()},
}


@dataclass
class Work:
    """What backward needs of forward. It is ragged, so it stands where an empty buffer would.

    Attributes:
        rows: The tokens of this rank's experts.
        raised: Those times `up`, and times `gate` if there is one.
        answers: The experts' results for this rank's slots.
    """

    routing: Routing
    rows: Array
    raised: list[Array]
    answers: Array
    dtype = bool_


def hidden_of(activation: str, up: Tensor, gate: Tensor | None = None) -> Tensor:
    act = ACTIVATIONS[activation]
    return act(up) if gate is None else act(gate) * up


def forward(team: Team, x: Array, ids: Array, *rest: Array, activation: str) -> list[Any]:
    x, scores, *weights = _widened(team, x, *rest)
    work = _work(team, x, ids, weights, activation)
    routing = work.routing

    def combined(answers: Tensor, scores: Tensor, slots: Tensor, tokens: Tensor) -> Tensor:
        return _added_up(answers * _of_slots(scores, slots), tokens, x.shape)

    return [locally(team, combined, work.answers, scores, routing.slots, routing.tokens), work]


def backward(
    team: Team,
    upstream: Array,
    work: Any,
    x: Array,
    ids: Array,
    *rest: Array,
    activation: str,
    learns: bool,
) -> list[Array]:
    """The gradients of `x` and the scores, and if it `learns`, of the weights. Where no `Work`
    has come, as under vmap, it is done again."""
    upstream, x, scores, up, down, *gate = _widened(team, upstream, x, *rest)
    if not isinstance(work, Work):
        work = _work(team, x, ids, [up, down, *gate], activation)
    routing, backend = work.routing, team.backend
    rows, answers, *raised = _cast(team, x.dtype, work.rows, work.answers, *work.raised)
    product = partial(backend.grouped_product, counts=routing.counts)
    outer = partial(backend.grouped_outer, counts=routing.counts)

    def split(g: Tensor, answers: Tensor, scores: Tensor, slots: Tensor) -> Sequence[Tensor]:
        slopes = ops.expand_dims(ops.vecdot(g, answers), 1)
        slopes = _added_up(slopes, slots, (*scores.shape, 1))
        return g * _of_slots(scores, slots), ops.reshape(slopes, scores.shape)

    def through_activation(g: Tensor, *raised: Tensor) -> Sequence[Tensor]:
        hidden = hidden_of(activation, *(each.requires_grad_() for each in raised))
        return hidden, *grad(hidden, raised, g)

    def gathered(tokens: Tensor, g: Tensor) -> Tensor:
        return _added_up(g, tokens, x.shape)

    g = _of_tokens(team, upstream, routing)
    g, scores_grad = locally(team, split, g, answers, scores, routing.slots)
    g = routing.outward(team, g)
    hidden, *slopes = locally(team, through_activation, product(g, down), *raised)
    weight_grads = [outer(each, rows) for each in slopes] if learns else []
    weight_grads[1:1] = [outer(g, hidden)] if learns else []
    del hidden, g
    terms = list(map(product, slopes, (up, *gate)))
    g = routing.homeward(team, locally(team, ops.add, *terms) if gate else terms[0])
    return [locally(team, gathered, routing.tokens, g), scores_grad, *weight_grads]


def _work(team: Team, x: Array, ids: Array, weights: Sequence[Array], activation: str) -> Work:
    (up, down, *gate), routing = weights, Routing(team, ids)
    product = partial(team.backend.grouped_product, counts=routing.counts, transposed=True)
    rows = routing.outward(team, _of_tokens(team, x, routing))
    raised = [product(rows, weight) for weight in (up, *gate)]
    hidden = locally(team, partial(hidden_of, activation), *raised)
    return Work(routing, rows, raised, routing.homeward(team, product(hidden, down)))


def _of_tokens(team: Team, x: Array, routing: Routing) -> Array:
    rows = (math.prod(x.shape[:-1]), x.shape[-1])
    return take(team, locally(team, lambda x: ops.reshape(x, rows), x), routing.tokens)


def _of_slots(scores: Tensor, slots: Tensor) -> Tensor:
    return OPS["embedding"](slots, ops.reshape(scores, (scores.size, 1)))


def _added_up(rows: Tensor, places: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Zeros of `shape`, with each of `rows` added to the row at its place."""
    count = math.prod(shape[:-1])
    return ops.reshape(OPS["embedding_grad"](places, rows, count=count, cuts=()), shape)


def _widened(team: Team, *arrays: Array) -> list[Array]:
    """The parts of a float16 sum are float32, and so is the work that makes them."""
    is_wide = any(spec.storage != spec.dtype for spec in team.outputs)
    return _cast(team, accumulator(arrays[0].dtype), *arrays) if is_wide else list(arrays)


def _cast(team: Team, dtype: Any, *arrays: Array) -> list[Array]:
    return [team.backend.in_dtype(x, dtype) for x in arrays]

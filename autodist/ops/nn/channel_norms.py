"""What batch, instance and group norms are made of. Every dim may be cut, and only `x` is saved.

`x` is (batch, channels, *rest), and runs of `members` channels make a group. So that groups may be
cut, `members` may instead be None, and `x` (batch, groups, members, *rest). A weight or a bias has
the dims between the batch and the rest. A statistic is (groups,) if the batch is `pooled`, and
otherwise (batch, groups). With `own` the statistics are those of `x`, and its gradient goes
through them.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from autodist.backend.base import Array, Frame
from autodist.core.context import setting
from autodist.core.dispatch import Op
from autodist.core.op import Draw, Sample
from autodist.core.tensor import Tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.layout.spec import Spec
from autodist.layout.split import Shape
from autodist.ops.array.elementwise import astype
from autodist.ops.array.rearranging import repeat
from autodist.ops.array.shape import stack
from autodist.ops.distributed.placing import reduced
from autodist.ops.rules import floating, fused_on_gpu
from autodist.plan.signature import Dims, Signature


def _statistic_axes(ndim: int, pooled: bool) -> tuple[int, ...]:
    return (0, *range(2, ndim)) if pooled else tuple(range(2, ndim))


def _factors(ndim: int, pooled: bool, members: int | None) -> tuple[Dims, Dims, Dims]:
    """Those of `x`, of a parameter and of a statistic."""
    dims = [0, 1 if members in (1, None) else None, *range(2, ndim)]
    return dims, dims[1 : 2 if members else 3], dims[pooled:2]


def _statistic_shape(shape: Shape, pooled: bool, members: int | None) -> Shape:
    return (shape[0], shape[1] // (members or 1))[pooled:]


def _count(shape: Shape, pooled: bool, members: int | None) -> int:
    """How many elements have one statistic. Of none, the statistics are 0."""
    lengths = [shape[axis] for axis in _statistic_axes(len(shape), pooled)]
    return max(math.prod(lengths) * (members or 1), 1)


# The formulas below take arrays and tensors alike.


def _beside(x: Any, vector: Any, first: int) -> Any:
    """`vector`, shaped to broadcast along the dims of `x` from `first` on."""
    return vector.reshape((*vector.shape, *[1] * (x.ndim - first - vector.ndim)))


def _by_group(x: Any, values: Any, pooled: bool, members: int | None) -> Any:
    """Values in the shape of a statistic, shaped to broadcast along `x`."""
    if members not in (1, None):
        is_tensor = isinstance(values, Tensor)
        values = repeat(values, members, 1) if is_tensor else values.repeat(members, 1)
    return _beside(x, values, pooled)


def _group_sums(x: Any, pooled: bool, members: int | None) -> Any:
    sums = x.sum(_statistic_axes(x.ndim, pooled))
    if members in (1, None):
        return sums
    return sums.reshape((*_statistic_shape(x.shape, pooled, members), members)).sum(2)


def _standardised(x: Any, mean: Any, variance: Any, eps: float, *grouping: Any) -> tuple[Any, Any]:
    """The normalised values, and what they were scaled by."""
    scale = _by_group(x, (variance + eps) ** -0.5, *grouping)
    return (x - _by_group(x, mean, *grouping)) * scale, scale


def normalised(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    """`channel_norm` as a formula, through which the statistics have gradients of their own.

    The rest are the mean, the variance, `eps`, `pooled` and `members`.
    """
    out, _ = _standardised(x, *rest)
    out = out if weight is None else out * _beside(x, weight, 1)
    return out if bias is None else out + _beside(x, bias, 1)


def _sums(
    join: Any, g: Any, unit: Any, weight: Any, count: int, pooled: bool, members: int | None
) -> tuple[Any, Any, Any]:
    terms, over = (g, g * unit), (0, *range(2 if members else 3, g.ndim))
    weighted = terms if weight is None else [each * _beside(g, weight, 1) for each in terms]
    pulls = join([_group_sums(each, pooled, members) for each in weighted]) / count
    return terms[1].sum(over), g.sum(over), pulls


def _slopes(g: Any, unit: Any, scale: Any, weight: Any, pulls: Any, *grouping: Any) -> Any:
    g = g if weight is None else g * _beside(g, weight, 1)
    if pulls is not None:
        g = g - _by_group(g, pulls[0], *grouping) - unit * _by_group(g, pulls[1], *grouping)
    return g * scale


def _moments_rule(x: Spec, centre: Spec | None, pooled: bool, members: int | None) -> Signature:
    dims, _, statistic = _factors(x.ndim, pooled, members)
    shapes = [_statistic_shape(x.shape, pooled, members)] * 2
    whole = _statistic_axes(x.ndim, pooled) if centre is None else ()
    return Signature([dims, statistic], [statistic] * 2, shapes, whole=whole, leader=0)


def _moments_kernel(
    xp: Any, x: Array, centre: Array | None, pooled: bool, members: int | None, frame: Frame
) -> tuple[Array, Array]:
    count = _count(frame.input_shapes[0], pooled, members)
    mean = _group_sums(x, pooled, members) / count
    deviations = x - _by_group(x, mean if centre is None else centre, pooled, members)
    return mean, _group_sums(deviations * deviations, pooled, members) / count


def _wide(outputs: int, dtype: DType) -> Sequence[DType]:
    """Numbers per channel are kept in float32 even where `x` is half precision."""
    dtype = floating(dtype)[0]
    return dtype, *[dtypes.accumulator(dtype)] * outputs


_IMAGES, _CHANNELS, _VARIANCES = Draw((5, 3, 2, 2)), Draw((3,)), Draw((3,), 0.5, 2)
_moments = Op(
    "channel_moments",
    "x centre",
    rule=_moments_rule,
    kernel=_moments_kernel,
    dtypes=lambda dtype: _wide(2, dtype),
    aside="centre",
    outputs="mean square",
    samples=(
        Sample(_IMAGES, None, pooled=False, members=3),
        Sample(_IMAGES, _CHANNELS, pooled=True, members=1),
    ),
)
"""The mean of `x`, and its mean square about `centre`, which is by default that mean."""


def channel_moments(x: Tensor, pooled: bool, members: int | None) -> tuple[Tensor, Tensor]:
    """The global mean and variance of `x`, which is not Partial. Neither is taped."""
    cuts = x._spec.layout.dims
    if not (any(cuts[2:]) or (pooled and cuts[0])):
        return _moments(x, None, pooled=pooled, members=members)
    with setting(grad_enabled=False):
        total = _group_sums(astype(x, _wide(1, x.dtype)[1], copy=False), pooled, members)
        mean = reduced(total / _count(x.shape, pooled, members))
        return mean, reduced(_moments(x, mean, pooled=pooled, members=members)[1])


weighted_sum = fused_on_gpu("weighted_sum", "x a y b", lambda x, a, y, b: x * a + y * b)
"""What moves a running statistic."""


def _norm_rule(x: Spec, *_: Spec | None, pooled: bool, members: int | None) -> Signature:
    dims, parameter, statistic = _factors(x.ndim, pooled, members)
    return Signature(
        [dims, parameter, parameter, statistic, statistic, []], [dims], [x.shape], leader=0
    )


def _norm_kernel(xp: Any, x: Array, *operands: Any, pooled: bool, members: int | None) -> Array:
    weight, bias, mean, variance, eps = (_like(x, each) for each in operands)
    return normalised(x, weight, bias, mean, variance, eps, pooled, members)


def _like(x: Array, operand: Any) -> Any:
    """Operands that are set aside arrive in their own dtypes."""
    return operand.astype(x.dtype, copy=False) if hasattr(operand, "astype") else operand


def _norm_vjp(
    g: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    pooled: bool,
    members: int | None,
    own: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    operands = g, x, weight, mean, variance
    attrs = {"pooled": pooled, "members": members, "own": own}
    weight_grad, bias_grad, pulls = _norm_sums(*operands, eps, **attrs)
    return _norm_grad(*operands, pulls if own else None, eps, **attrs), weight_grad, bias_grad


def _of_own(x: Tensor, weight: Tensor | None, bias: Tensor | None, **attrs: Any) -> Tensor:
    x = reduced(x)
    moments = channel_moments(x, **attrs)
    return channel_norm(x, weight, bias, *moments, 1e-3, own=True, **attrs)


def _of_given(x: Tensor, weight: Tensor) -> Tensor:
    moments = [0.5, -1, 0], [1, 0.25, 3]
    return channel_norm(x, weight, None, *moments, 1e-3, pooled=True, members=1, own=False)


channel_norm = Op(
    "channel_norm",
    "x weight bias mean variance eps",
    rule=_norm_rule,
    kernel=_norm_kernel,
    vjp={"x weight bias": _norm_vjp},
    dtypes=floating,
    aside="weight bias mean variance eps",
    attrs="own",
    samples=(
        Sample(_IMAGES, _CHANNELS, _CHANNELS, through=_of_own, pooled=True, members=1),
        Sample(_IMAGES, None, None, through=_of_own, pooled=False, members=1),
        Sample(_IMAGES, Draw((3, 2)), Draw((3, 2)), through=_of_own, pooled=False, members=None),
        Sample(Draw((2, 6, 3)), Draw((6,)), Draw((6,)), through=_of_own, pooled=False, members=3),
        Sample(Draw((5, 3)), _CHANNELS, through=_of_given),
    ),
)
"""`x` less `mean` and over the root of `variance + eps`, times `weight` and plus `bias`."""


def _on_the_tape(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    eps: float,
    pooled: bool,
    members: int | None,
    own: bool,
) -> tuple[Tensor, Tensor]:
    """`_standardised`. A tensor's own statistics are functions of it, so they are found again."""
    x = astype(x, _wide(1, x.dtype)[1], copy=False)
    if own:
        count = _count(x.shape, pooled, members)
        mean = reduced(_group_sums(x, pooled, members) / count)
        deviations = x - _by_group(x, mean, pooled, members)
        variance = reduced(_group_sums(deviations * deviations, pooled, members) / count)
    mean, variance = (astype(each, x.dtype, copy=False) for each in (mean, variance))
    return _standardised(x, mean, variance, eps, pooled, members)


def _sums_rule(g: Spec, x: Spec, *_: Spec | None, pooled: bool, members: int | None) -> Signature:
    dims, parameter, statistic = _factors(x.ndim, pooled, members)
    lengths = x.shape[1 : 1 + len(parameter)]
    return Signature(
        [dims, dims, parameter, statistic, statistic, []],
        [parameter, parameter, [None, *statistic]],
        [lengths, lengths, (2, *_statistic_shape(x.shape, pooled, members))],
        leader=1,
    )


def _sums_kernel(
    xp: Any, g: Array, x: Array, *operands: Any, pooled: bool, members: int | None, frame: Frame
) -> tuple[Array, Array, Array]:
    weight, mean, variance, eps = map(partial(_like, x), operands)
    unit, _ = _standardised(x, mean, variance, eps, pooled, members)
    return _sums(
        xp.stack, g, unit, weight, _count(frame.input_shapes[0], pooled, members), pooled, members
    )


def _sums_expansion(
    g: Tensor, x: Tensor, *operands: Any, pooled: bool, members: int | None, own: bool
) -> tuple[Tensor, Tensor, Tensor]:
    weight, mean, variance, eps = operands
    unit, _ = _on_the_tape(x, mean, variance, eps, pooled, members, own)
    g = astype(g, unit.dtype, copy=False)
    return _sums(stack, g, unit, weight, _count(x.shape, pooled, members), pooled, members)


_norm_sums = Op(
    "channel_norm_sums",
    "upstream x weight mean variance eps",
    rule=_sums_rule,
    kernel=_sums_kernel,
    expansion=_sums_expansion,
    dtypes=lambda dtype: _wide(3, dtype),
    aside="weight mean variance eps",
    outputs="weight_grad bias_grad pulls",
    attrs="own",
    samples=(
        Sample(
            *(_IMAGES, _IMAGES, _CHANNELS, _CHANNELS, _VARIANCES, 1e-3),
            pooled=True,
            members=1,
            own=False,
        ),
    ),
)
"""The parameters' gradients, and the `pulls` on each statistic: the means of `upstream * weight`,
and of that times the normalised `x`. They are stacked, so that one collective reduces both."""


def _grad_rule(g: Spec, x: Spec, *_: Spec | None, pooled: bool, members: int | None) -> Signature:
    dims, parameter, statistic = _factors(x.ndim, pooled, members)
    vectors = [parameter, statistic, statistic, [None, *statistic], []]
    return Signature([dims, dims, *vectors], [dims], [x.shape], leader=1)


def _grad_kernel(
    xp: Any, g: Array, x: Array, *operands: Any, pooled: bool, members: int | None
) -> Array:
    weight, mean, variance, pulls, eps = map(partial(_like, x), operands)
    return _slopes(
        g, *_standardised(x, mean, variance, eps, pooled, members), weight, pulls, pooled, members
    )


def _grad_expansion(
    g: Tensor, x: Tensor, *operands: Any, pooled: bool, members: int | None, own: bool
) -> Tensor:
    weight, mean, variance, pulls, eps = operands
    unit, scale = _on_the_tape(x, mean, variance, eps, pooled, members, own)
    pulls = pulls if pulls is None else reduced(pulls)
    slopes = _slopes(astype(g, unit.dtype, copy=False), unit, scale, weight, pulls, pooled, members)
    return astype(slopes, g.dtype, copy=False)


_norm_grad = Op(
    "channel_norm_grad",
    "upstream x weight mean variance pulls eps",
    rule=_grad_rule,
    kernel=_grad_kernel,
    expansion=_grad_expansion,
    dtypes=floating,
    aside="weight mean variance pulls eps",
    attrs="own",
    samples=(
        Sample(
            *(_IMAGES, _IMAGES, _CHANNELS, _CHANNELS, _VARIANCES, Draw((2, 3)), 1e-3),
            pooled=True,
            members=1,
            own=False,
        ),
    ),
)
"""The gradient of `x`. With no `pulls` the statistics are constants."""

"""Attention with several heads, on projected inputs. The batch, heads and queries stay cut."""

import math

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.layout import dtypes
from autodist.layout.dtypes import DType
from autodist.ops.array.random import dropout
from autodist.ops.hints import TensorLike
from autodist.ops.linalg.contraction import linear
from autodist.ops.nn.attention import scaled_dot_product_attention

_NAME = "MultiheadAttention"


def projected(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    weights: Tensor | list[Tensor],
    bias: Tensor | None,
) -> list[Tensor]:
    """The queries, keys and values, from three weights or from one that stacks them."""
    inputs = [as_tensor(x) for x in (query, key, value)]
    shapes = [x.shape for x in inputs]
    if {len(shape) for shape in shapes} not in ({2}, {3}) or shapes[1][:-1] != shapes[2][:-1]:
        raise ValueError(
            f"{_NAME}: query, key and value have shapes {shapes}; all need 3 dims, or 2 without a "
            "batch, and there must be a value for each key."
        )
    if isinstance(weights, Tensor):
        if query is key is value and not weights._spec.layout.dims[0]:
            return ops.split(linear(inputs[0], weights, bias), 3, axis=-1)
        weights = ops.split(weights, 3)
    biases = [None] * 3 if bias is None else ops.split(bias, 3)
    return [linear(*each) for each in zip(inputs, weights, biases)]


def as_heads(x: Tensor, heads: int, batch_first: bool) -> Tensor:
    """A sequence, or a batch of them, as (batch, heads, length, width)."""
    if x.ndim == 2:
        x, batch_first = ops.expand_dims(x, 0), True
    x = ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return ops.permute_dims(x, (0, 2, 1, 3) if batch_first else (1, 2, 0, 3))


def joined(x: Tensor, batched: bool, batch_first: bool) -> Tensor:
    """The inverse of `as_heads`."""
    x = ops.permute_dims(x, (0, 2, 1, 3) if batch_first or not batched else (2, 0, 1, 3))
    return ops.reshape(x, (*x.shape[0 if batched else 1 : 2], x.shape[2] * x.shape[3]))


def _additive(what: str, mask: TensorLike, shapes: list[tuple[int, ...]], dtype: DType) -> Tensor:
    mask = as_tensor(mask)
    if mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{_NAME}: {what} has shape {mask.shape}; expected {wanted}.")
    if mask.dtype == dtypes.bool_:
        mask = ops.where(mask, -math.inf, 0.0)
    elif not dtypes.is_float(mask.dtype):
        raise TypeError(
            f"{_NAME}: {what} is {mask.dtype}; give bools that are True where attention is not "
            "allowed, or floats to add."
        )
    return ops.astype(mask, dtype, copy=False)


def _merged_mask(
    q: Tensor, keys: int, attn_mask: TensorLike | None, padding: TensorLike | None, batched: bool
) -> Tensor | None:
    """What to add to scores of (batch, heads, queries, keys)."""
    batch, heads, queries, _ = q.shape
    mask = None
    if attn_mask is not None:
        shapes = [(queries, keys), (batch * heads, queries, keys)]
        mask = _additive("attn_mask", attn_mask, shapes, q.dtype)
        mask = mask if mask.ndim == 2 else ops.reshape(mask, (batch, heads, queries, keys))
    if padding is not None:
        shape = (batch, keys) if batched else (keys,)
        padding = _additive("key_padding_mask", padding, [shape], q.dtype)
        padding = ops.reshape(padding, (batch, 1, 1, keys))
        mask = padding if mask is None else mask + padding
    return mask


def _appended(x: Tensor, row: Tensor) -> Tensor:
    batch, heads, _, width = x.shape
    row = ops.reshape(ops.astype(row, x.dtype, copy=False), (1, heads, 1, width))
    return ops.concat([x, ops.broadcast_to(row, (batch, heads, 1, width))], axis=2)


def _padded_by_one(x: Tensor, axis: int) -> Tensor:
    return ops.pad(x, [(0, int(dim == x.ndim + axis)) for dim in range(x.ndim)])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    batched: bool,
    attn_mask: TensorLike | None,
    key_padding_mask: TensorLike | None,
    is_causal: bool,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    need_weights: bool,
    average: bool,
) -> tuple[Tensor, Tensor | None]:
    """Attention on (batch, heads, length, width), and its weights if they are needed."""
    if len(q) != len(k):
        raise ValueError(
            f"{_NAME}: the queries are a batch of {len(q)} and the keys of {len(k)}; make them "
            "equal, or check batch_first."
        )
    extended = bias_k is not None or add_zero_attn
    fused_causal = is_causal and key_padding_mask is None and not (need_weights or extended)
    if fused_causal:
        attn_mask = None
    elif is_causal and attn_mask is None:
        attn_mask = ops.triu(ops.ones((q.shape[2], k.shape[2]), bool, device=q.device), 1)
    mask = _merged_mask(q, k.shape[2], attn_mask, key_padding_mask, batched)
    if bias_k is not None and bias_v is not None:
        k, v = _appended(k, bias_k), _appended(v, bias_v)
        mask = None if mask is None else _padded_by_one(mask, -1)
    if add_zero_attn:
        k, v = _padded_by_one(k, -2), _padded_by_one(v, -2)
        mask = None if mask is None else _padded_by_one(mask, -1)
    if not need_weights:
        return scaled_dot_product_attention(q, k, v, mask, dropout_p, fused_causal), None
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = dropout(ops.softmax(scores if mask is None else scores + mask, -1), dropout_p)
    shown = ops.mean(weights, 1) if average else weights
    return weights @ v, shown if batched else ops.squeeze(shown, 0)


def multi_head_attention_forward(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: TensorLike | None = None,
    need_weights: bool = True,
    attn_mask: TensorLike | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` as a function of its weights, on (length, batch, width).

    `static_k` and `static_v`, of (batch * heads, length, width), replace the projected ones.
    """
    separate = [x for x in (q_proj_weight, k_proj_weight, v_proj_weight) if x is not None]
    weights = separate if use_separate_proj_weight else in_proj_weight
    if weights is None or (use_separate_proj_weight and len(separate) < 3):
        raise ValueError(
            f"{_NAME}: give in_proj_weight, or use_separate_proj_weight with all three weights."
        )
    shape = as_tensor(query).shape
    if shape[-1:] != (embed_dim_to_check,) or embed_dim_to_check % num_heads:
        raise ValueError(
            f"{_NAME}: the query has shape {shape}; its width must be {embed_dim_to_check}, and "
            f"divide into {num_heads} heads."
        )
    parts = projected(query, key, value, weights, in_proj_bias)
    q, k, v = (as_heads(x, num_heads, batch_first=False) for x in parts)
    k, v = (
        own if static is None else ops.reshape(static, (len(q), num_heads, *static.shape[1:]))
        for own, static in ((k, static_k), (v, static_v))
    )
    batched = len(shape) == 3
    mixed, shown = attend(
        q,
        k,
        v,
        batched=batched,
        attn_mask=attn_mask,
        key_padding_mask=key_padding_mask,
        is_causal=is_causal,
        bias_k=bias_k,
        bias_v=bias_v,
        add_zero_attn=add_zero_attn,
        dropout_p=dropout_p if training else 0.0,
        need_weights=need_weights,
        average=average_attn_weights,
    )
    return linear(joined(mixed, batched, batch_first=False), out_proj_weight, out_proj_bias), shown

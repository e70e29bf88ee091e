"""Attention with several heads, as a layer."""

from functools import partial

from autodist.core.tensor import Tensor
from autodist.nn import init
from autodist.nn.functional.attention import as_heads, attend, joined, projected
from autodist.nn.layers import Linear, blank_parameter
from autodist.nn.module import Module
from autodist.ops.array.random import checked_probability
from autodist.ops.hints import DTypeLike, TensorLike


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends with `num_heads` heads, and projects the result.

    Inputs are (length, batch, width), with `batch_first` (batch, length, width), or unbatched.

    >>> import autodist as ad
    >>> x = ad.randn((3, 5, 8))
    >>> y, weights = ad.nn.MultiheadAttention(8, 2, batch_first=True)(x, x, x)
    >>> y.shape, weights.shape
    ((3, 5, 8), (3, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: embed_dim is {embed_dim} and num_heads {num_heads}; the "
                "first must be a positive multiple of the second."
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout = checked_probability("MultiheadAttention", dropout)
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        blank = partial(blank_parameter, dtype=dtype, device=device)
        stacked = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = blank(3 * embed_dim, embed_dim) if stacked else None
        self.q_proj_weight = None if stacked else blank(embed_dim, embed_dim)
        self.k_proj_weight = None if stacked else blank(embed_dim, self.kdim)
        self.v_proj_weight = None if stacked else blank(embed_dim, self.vdim)
        self.in_proj_bias = blank(3 * embed_dim) if bias else None
        self.bias_k = blank(1, 1, embed_dim) if add_bias_kv else None
        self.bias_v = blank(1, 1, embed_dim) if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _separate_weights(self) -> list[Tensor]:
        weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        return [each for each in weights if each is not None]

    def _reset_parameters(self) -> None:
        for weight in (self.in_proj_weight, *self._separate_weights()):
            if weight is not None:
                init.xavier_uniform_(weight)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)
        for row in (self.bias_k, self.bias_v):
            if row is not None:
                init.xavier_normal_(row)

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output, and the attention weights. Without `need_weights` those are never made.

        A bool mask is True where attention is not allowed, and a float mask is added.
        `key_padding_mask` is (batch, keys), and `attn_mask` is (queries, keys) or
        (batch * heads, queries, keys). `is_causal` says that `attn_mask` is the causal one, and
        then it may be left out.
        """
        stacked = self.in_proj_weight
        weights = self._separate_weights() if stacked is None else stacked
        parts = projected(query, key, value, weights, self.in_proj_bias)
        batched = parts[0].ndim == 3
        q, k, v = (as_heads(x, self.num_heads, self.batch_first) for x in parts)
        mixed, shown = attend(
            q,
            k,
            v,
            batched=batched,
            attn_mask=attn_mask,
            key_padding_mask=key_padding_mask,
            is_causal=bool(is_causal),
            bias_k=self.bias_k,
            bias_v=self.bias_v,
            add_zero_attn=self.add_zero_attn,
            dropout_p=self.dropout if self.training else 0.0,
            need_weights=need_weights,
            average=average_attn_weights,
        )
        return self.out_proj(joined(mixed, batched, self.batch_first)), shown

    def extra_repr(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, batch_first={self.batch_first}"

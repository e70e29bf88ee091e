"""The functions outside PyTorch's main namespaces that modules call, written in ours."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from autodist import nn, ops
from autodist.bridge.proxy import lacking
from autodist.core.rng import fork_rng
from autodist.core.tensor import Tensor
from autodist.nn import functional
from autodist.nn.recurrent.steps import step
from autodist.nn.utils import rnn
from autodist.nn.utils.norms import lengths, with_lengths
from autodist.spellings import gradients
from autodist.transforms.lazy import lazy_init


def _grouped_mm(
    x: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """Rows up to `offs[0]` meet the first matrix, and so on. A dry run assumes an even load."""
    if (x.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None:
        raise NotImplementedError("grouped_mm: only rows times a stack of matrices is supported.")
    count = len(weights)
    even = [len(x) * (group + 1) // count for group in range(count)]
    ends = [0, *(even if offs.device == "meta" else offs.tolist()), len(x)]
    *groups, rest = (x[start:end] for start, end in pairwise(ends))
    products = [rows @ weight for rows, weight in zip(groups, ops.unstack(weights))]
    unused = ops.zeros((len(rest), weights.shape[2]), products[0].dtype, device=x.device)
    return ops.astype(ops.concat([*products, unused]), out_dtype or x.dtype, copy=False)


def _recurrence(mode: str, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """Our layer of that mode, on the given weights."""
    is_packed = isinstance(rest[2], list | tuple)
    state, weights, bias, depth, dropout, training, both_ways, *batch_first = rest[is_packed:]
    hidden = state[1].shape[-1] if mode == "LSTM" else state.shape[-1]
    projected = weights[1].shape[1] % hidden
    with lazy_init(), fork_rng():
        options = bias, any(batch_first), dropout, both_ways, projected
        layer = nn.RNNBase(mode, x.shape[-1], hidden, depth, *options).train(training)
    vars(layer).update(zip(dict(layer.named_parameters()), weights, strict=True))
    y, last = layer.forward(rnn.PackedSequence(x, rest[0]) if is_packed else x, state)
    return y.data if is_packed else y, *(last if mode == "LSTM" else [last])


def _cell(
    mode: str,
    x: Tensor,
    state: Any,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Any:
    fed = functional.linear(x, weight_ih, bias_ih)
    new = step(mode, fed, tuple(state) if mode == "LSTM" else (state,), weight_hh, bias_hh)
    return tuple(ops.astype(each, fed.dtype, copy=False) for each in new) if new[1:] else new[0]


def _pad_packed(data: Tensor, sizes: Tensor, *options: Any) -> Sequence[Tensor]:
    return rnn.pad_packed_sequence(rnn.PackedSequence(data, sizes), *options)


def _norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    if pow != 2:
        raise lacking(f"torch.norm_except_dim with pow={pow}")
    return lengths(v, dim)


_MODES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN_TANH", "rnn_relu": "RNN_RELU"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: partial(_recurrence, mode) for name, mode in _MODES.items()},
    **{f"{name}_cell": partial(_cell, mode) for name, mode in _MODES.items()},
    "_C._nn.pad_sequence": rnn.pad_sequence,
    "_grouped_mm": _grouped_mm,
    # With this answer TransformerEncoder keeps to dense tensors.
    "_nested_tensor_from_mask_left_aligned": lambda x, mask: False,
    "_pack_padded_sequence": lambda *given: rnn.pack_padded_sequence(*given)[:2],
    "_pad_packed_sequence": _pad_packed,
    "_softmax_backward_data": lambda g, y, dim, _: ops.softmax_grad(y, g, dim),
    "_shape_as_tensor": lambda x: ops.to_tensor(x.shape),
    "_weight_norm": lambda v, g, dim=0: with_lengths(g, v, dim),
    "autograd.backward": gradients.backward,
    "autograd.grad": gradients.grad,
    "norm_except_dim": _norm_except_dim,
}

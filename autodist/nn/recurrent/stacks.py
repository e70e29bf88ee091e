"""Layers of recurrences over whole sequences."""

from functools import partial
from typing import Any

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional
from autodist.nn.functional.batching import cut_by_batch
from autodist.nn.layers import blank_parameter, redraw
from autodist.nn.module import Module
from autodist.nn.recurrent.steps import State, beside, first_state, simple_mode, step
from autodist.nn.utils.rnn import PackedSequence, packed_like, padded_with_mask
from autodist.ops.array.random import checked_probability
from autodist.ops.hints import DTypeLike, TensorLike
from autodist.ops.nn.gates import GATES
from autodist.ops.nn.recurrence import recurrence


class RNNBase(Module):
    """`num_layers` recurrences, each on the outputs of the one before.

    The input is (time, batch, input_size), with `batch_first` (batch, time, input_size), unbatched,
    or a `PackedSequence`. A state is (layers * directions, batch, size), and starts as zeros
    unless `hx` gives it. The result is the last layer's outputs, and the final state. `dropout`
    applies between layers. Where time is cut, the batch is cut instead.
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = type(self).__name__
        if mode not in GATES:
            raise ValueError(f"{name}: mode is {mode!r}; use one of {list(GATES)}.")
        if min(hidden_size, num_layers) < 1 or not 0 <= proj_size < hidden_size:
            raise ValueError(
                f"{name}: got hidden_size={hidden_size}, num_layers={num_layers} and "
                f"proj_size={proj_size}; give positive ones, and proj_size below hidden_size."
            )
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout = checked_probability(name, dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        blank = partial(blank_parameter, dtype=dtype, device=device)
        gates, output_size = GATES[mode] * hidden_size, proj_size or hidden_size
        for layer in range(num_layers):
            width = output_size * len(self._suffixes(layer)) if layer else input_size
            shapes = {"weight_ih": [gates, width], "weight_hh": [gates, output_size]}
            if bias:
                shapes |= {"bias_ih": [gates], "bias_hh": [gates]}
            if proj_size:
                shapes["weight_hr"] = [proj_size, hidden_size]
            for suffix in self._suffixes(layer):
                for kind, shape in shapes.items():
                    setattr(self, kind + suffix, blank(*shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters again."""
        redraw(self.hidden_size, *self.parameters())

    def flatten_parameters(self) -> None:
        """Does nothing: no kernel here needs the weights in one buffer."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """The parameters of each layer and direction."""
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias]
        kinds += ["weight_hr"] * bool(self.proj_size)
        suffixes = [each for layer in range(self.num_layers) for each in self._suffixes(layer)]
        return [[getattr(self, kind + suffix) for kind in kinds] for suffix in suffixes]

    def forward(self, input: TensorLike | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            x, present = padded_with_mask(input)
            y, state = self._layers(x, self._first_state(hx, x, 0), 0, present)
            return packed_like(y, input), state if self.mode == "LSTM" else state[0]
        x = as_tensor(input)
        time = int(self.batch_first and x.ndim == 3)
        state = self._first_state(hx, x, time)
        if x.ndim == 3:
            y, state = self._layers(x, state, time)
        else:
            state = tuple(ops.expand_dims(each, 1) for each in state)
            y, state = self._layers(ops.expand_dims(x, 1), state, 0)
            y, state = ops.squeeze(y, 1), tuple(ops.squeeze(each, 1) for each in state)
        return y, state if self.mode == "LSTM" else state[0]

    def extra_repr(self) -> str:
        usual = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0}
        usual |= {"bidirectional": False, "proj_size": 0}
        others = [f"{k}={getattr(self, k)}" for k, v in usual.items() if getattr(self, k) != v]
        return ", ".join([str(self.input_size), str(self.hidden_size), *others])

    def _suffixes(self, layer: int) -> list[str]:
        """What ends the parameters' names, for each direction."""
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    def _first_state(self, hx: Any, x: Tensor, time: int) -> State:
        name = type(self).__name__
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size or not x.shape[time]:
            order = "batch, time" if self.batch_first else "time, batch"
            raise ValueError(
                f"{name}: the input has shape {x.shape}; expected ({order}, {self.input_size}) or "
                f"(time, {self.input_size}), with at least one step."
            )
        batch = [x.shape[1 - time]] if x.ndim == 3 else []
        leading = (self.num_layers * len(self._suffixes(0)), *batch)
        shapes = [(*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)]
        return first_state(name, hx, shapes if self.mode == "LSTM" else shapes[:1], x)

    def _layers(
        self, x: Tensor, first: State, time: int, present: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """`present` says which sequences have each step, if they differ in length."""
        x = cut_by_batch(x, 1 - time, time)
        starts = zip(*(ops.unstack(each) for each in beside(first, x, 1 - time)))
        ends = []
        for layer in range(self.num_layers):
            if layer:
                x = functional.dropout(x, self.dropout, self.training)
            outputs = []
            for suffix in self._suffixes(layer):
                y, end = self._sweep(suffix, x, next(starts), time, present)
                outputs.append(y)
                ends.append(end)
            x = ops.concat(outputs, axis=2) if self.bidirectional else outputs[0]
        return x, tuple(ops.astype(ops.stack(each), x.dtype, copy=False) for each in zip(*ends))

    def _sweep(
        self, suffix: str, x: Tensor, state: State, time: int, present: Tensor | None
    ) -> tuple[Tensor, State]:
        """One layer in one direction. The input's share of every step is one product."""
        weight_ih, weight_hh = (getattr(self, kind + suffix) for kind in ("weight_ih", "weight_hh"))
        optional = ("bias_ih", "bias_hh", "weight_hr")
        bias_ih, bias_hh, weight_hr = (getattr(self, kind + suffix, None) for kind in optional)
        fed = cut_by_batch(functional.linear(x, weight_ih, bias_ih), 1 - time, time)
        reverse = suffix.endswith("reverse")
        # The op packs the weight, which a step or two do not repay. It has no projection, and it
        # would widen the products of half precision.
        if fed.shape[time] > 2 and weight_hr is None and fed.dtype.itemsize >= 4:
            operands = fed, state[0], state[1] if len(state) > 1 else None, weight_hh, bias_hh
            every = recurrence(*operands, present, mode=self.mode, time=time, reverse=reverse)
            last = (*[slice(None)] * time, 0 if reverse else -1)
            ends = tuple(each[last] for each in every[: len(state)])
            return ops.astype(every[0], fed.dtype, copy=False), ends
        masks = None if present is None else ops.unstack(ops.expand_dims(present, 2))
        shares, order = ops.unstack(fed, time), -1 if reverse else 1
        outputs = []
        for index in range(len(shares))[::order]:
            new = step(self.mode, shares[index], state, weight_hh, bias_hh)
            if weight_hr is not None:
                new = functional.linear(new[0], weight_hr), new[1]
            outputs.append(new[0])
            if masks is not None:
                new = tuple(ops.where(masks[index], *pair) for pair in zip(new, state))
            state = new
        return ops.stack(outputs[::order], axis=time), state


class RNN(RNNBase):
    """`h = nonlinearity(W_ih x + b_ih + W_hh h + b_hh)` at each step. See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        mode, self.nonlinearity = simple_mode("RNN", nonlinearity), nonlinearity
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(mode, input_size, hidden_size, *settings, 0, device, dtype)


class GRU(RNNBase):
    """Gated recurrent units. The weights stack the reset, update and new gates. See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *settings, 0, device, dtype)


class LSTM(RNNBase):
    """Long short-term memory. The weights stack the input, forget, cell and output gates.

    Its state is a pair, `(h, c)`, and `proj_size` projects `h` to that size. See `RNNBase`.

    >>> import autodist as ad
    >>> y, (h, c) = ad.nn.LSTM(3, 4, bidirectional=True)(ad.randn((7, 2, 3)))
    >>> y.shape, h.shape
    ((7, 2, 8), (2, 2, 4))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("LSTM", input_size, hidden_size, *settings, proj_size, device, dtype)

"""Modules that take one step of a recurrence."""

from functools import partial
from typing import Any

from autodist import ops
from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional
from autodist.nn.layers import blank_parameter, redraw
from autodist.nn.module import Module
from autodist.nn.recurrent.steps import State, beside, first_state, simple_mode, step
from autodist.ops.hints import DTypeLike, TensorLike


class RNNCellBase(Module):
    """The weights of a cell with `num_chunks` gates."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        blank = partial(blank_parameter, num_chunks * hidden_size, dtype=dtype, device=device)
        self.weight_ih, self.weight_hh = blank(input_size), blank(hidden_size)
        self.bias_ih = blank() if bias else None
        self.bias_hh = blank() if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the parameters again."""
        redraw(self.hidden_size, *self.parameters())

    def _step(self, mode: str, input: TensorLike, hx: Any) -> State:
        name, x = type(self).__name__, as_tensor(input)
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{name}: the input has shape {x.shape}; expected (batch, {self.input_size}) or "
                f"({self.input_size},)."
            )
        shapes = [(*x.shape[:-1], self.hidden_size)] * (2 if mode == "LSTM" else 1)
        state = first_state(name, hx, shapes, x)
        fed = functional.linear(x, self.weight_ih, self.bias_ih)
        if x.ndim == 2 and all(each.process_mesh is None for each in state):
            state = beside(state, fed, 0)
        state = step(mode, fed, state, self.weight_hh, self.bias_hh)
        return tuple(ops.astype(each, fed.dtype, copy=False) for each in state)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, bias={self.bias}"


class RNNCell(RNNCellBase):
    """One step of an `RNN`, from (batch, input_size) and (batch, hidden_size)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        simple_mode("RNNCell", nonlinearity)
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: TensorLike, hx: TensorLike | None = None) -> Tensor:
        return self._step(simple_mode("RNNCell", self.nonlinearity), input, hx)[0]


class GRUCell(RNNCellBase):
    """One step of a `GRU`, from (batch, input_size) and (batch, hidden_size)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: TensorLike, hx: TensorLike | None = None) -> Tensor:
        return self._step("GRU", input, hx)[0]


class LSTMCell(RNNCellBase):
    """One step of an `LSTM`, from (batch, input_size) and a pair of (batch, hidden_size)."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(
        self, input: TensorLike, hx: tuple[TensorLike, TensorLike] | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden, cell = self._step("LSTM", input, hx)
        return hidden, cell

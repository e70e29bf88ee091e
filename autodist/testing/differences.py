"""Checks gradients against finite differences, on tensors as they lie."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from autodist.core.context import setting
from autodist.core.journal import leaving_no_trace
from autodist.core.modes import no_grad
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor, as_tensor
from autodist.core.trees import tensors_in
from autodist.layout import dtypes
from autodist.ops.array.elementwise import astype
from autodist.testing.blame import low_precision
from autodist.testing.calls import Recorder
from autodist.testing.search import Search
from autodist.testing.subjects import buffers_of, parameters_of, runnable
from autodist.testing.trials import Trials, largest, moved


def gradcheck(
    fn: Callable[..., Any], inputs: Any, *, order: int = 1, forward: bool | None = None
) -> bool:
    """Compares the gradients of `fn(*inputs)`, up to `order`, with finite differences.

    The inputs that need gradients are checked, or all float ones if none does, and so are the
    trained parameters if `fn` is a `Module`. They are made float64, nudged in place and put back,
    so `fn` may also close over them. With distributed tensors, all the world's ranks must call it.

    Forward mode is checked too, wherever `func.jvp` can follow the function. With `forward=True` it
    must be able to, and `forward=False` leaves that out.

    Returns True, or raises AssertionError on every rank. That names the input or parameter, and
    the op or `Function` that made its gradient wrong, with its line.

    >>> import autodist as ad
    >>> x = ad.randn((3, 2), stop_gradient=False)
    >>> ad.testing.gradcheck(lambda x: ad.tanh(x @ x.T), [x], order=2)
    True
    >>> ad.testing.gradcheck(ad.nn.Linear(2, 4), [x])
    True
    """
    if not isinstance(order, int) or order < 1:
        raise ValueError(f"gradcheck: order is {order!r}; give 1 or more.")
    fn = runnable("gradcheck", fn)
    given = [inputs] if isinstance(inputs, Tensor | np.ndarray) else inputs
    args = [as_tensor(x) if isinstance(x, np.ndarray) else x for x in given]
    checked = _checked(args, parameters_of(fn))

    def outputs() -> list[Tensor]:
        return [y for y in tensors_in(fn(*args)) if dtypes.is_inexact(y.dtype)]

    with leaving_no_trace(), setting(grad_enabled=True):
        for x in (*tensors_in(args), *parameters_of(fn).values(), *buffers_of(fn).values()):
            if dtypes.is_inexact(x.dtype):
                with no_grad():
                    x._become(astype(x, dtypes.promote([x.dtype, dtypes.float64])))
                x._join(Leaf(x._spec, x._fingerprint) if x in checked else None)
        trials = Trials(outputs, checked, 1)
        _require_slopes(trials)
        Search(trials, forward).run()
        for level in range(1, order):
            ups = {
                up: f"the order-{level} upstream gradient {i}" for i, up in enumerate(trials.ups)
            }
            trials = Trials(trials.gradients, trials.inputs | ups, level + 1)
            Search(trials, forward=False).run()
    return True


def _checked(args: Sequence[Any], parameters: dict[str, Tensor]) -> dict[Tensor, str]:
    """The tensors whose gradients are to be checked, with their names."""
    inexact = {
        x: f"input {position}"
        for position, x in enumerate(args)
        if isinstance(x, Tensor) and dtypes.is_inexact(x.dtype)
    }
    checked = {x: name for x, name in inexact.items() if x.requires_grad} or inexact
    for position, arg in enumerate(args):
        for number, x in enumerate(tensors_in(arg)):  # those in a list or a dict too
            if x.requires_grad:
                checked.setdefault(x, f"tensor {number} of input {position}")
    for name, x in parameters.items():
        if x.requires_grad:
            checked[x] = name
    if not checked:
        raise ValueError(
            "gradcheck: no input is a float tensor, and no parameter is trained, so there is "
            "nothing to check."
        )
    return checked


def _require_slopes(trials: Trials) -> None:
    """Raises unless the outputs are such that finite differences can measure them."""
    if not trials.base:
        raise ValueError("gradcheck: the function returned no float tensor; return one.")
    for position, y in enumerate(trials.base):
        if y.dtype not in (dtypes.float64, dtypes.complex128):
            with moved({}), (recorder := Recorder()).recording():
                trials.outputs()
            advice = low_precision(recorder.calls) or "Rounding drowns its slopes; use float64."
            raise AssertionError(f"gradcheck: output {position} is {y.dtype}. {advice}")
        if any(trials.everyone(np.isnan(y).any())):
            raise AssertionError(
                f"gradcheck: output {position} has a NaN, which has no slope; give inputs inside "
                "the function's domain. debug.detect_anomaly() finds the op."
            )
    pairs = zip(trials.values({}), trials.base)
    repeats = all(np.allclose(*pair, rtol=1e-9, atol=1e-12 * largest(pair[1])) for pair in pairs)
    if not all(trials.everyone(repeats)):
        raise AssertionError(
            "gradcheck: two calls with the same inputs gave different outputs, so there is no "
            "slope to measure. Draw random numbers with autodist, whose draws are repeated, and "
            "keep other state in a Module."
        )

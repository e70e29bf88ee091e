"""A tensor that a module trains."""

from typing import Any

from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.ops.array.creation import to_tensor
from autodist.ops.distributed.placing import laid_as
from autodist.transforms.lazy import Deferred


class Parameter(Tensor):
    """A leaf with the value and layout of `data`, which a module lists in `parameters()`."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        x = data if isinstance(data, Tensor) else to_tensor(data)
        super().__init__(None, x._spec, x._fingerprint)
        x._lend(self)
        self.requires_grad = requires_grad


@no_grad()
def place(x: Tensor, spec: Spec) -> None:
    """Lays out a parameter or buffer as `spec`, in place, so that ties and optimizers hold."""
    if isinstance(x, Deferred):
        x._respecify(spec)
    else:
        x._become(laid_as(x, spec))
    if x._grad is not None:
        x._grad = laid_as(x._grad, spec.reduced)

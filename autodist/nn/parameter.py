"""A tensor that a module trains."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout.spec import Spec
from autodist.ops.array.creation import to_tensor
from autodist.ops.distributed.placing import laid_as


class Parameter(Tensor):
    """A leaf with the value and layout of `data`, which a module lists in `parameters()`."""

    def __init__(self, data: Any = (), requires_grad: bool = True) -> None:
        x = data if isinstance(data, Tensor) else to_tensor(data)
        super().__init__(None, x._spec, x._fingerprint)
        x._lend(self)
        self._as_leaf()  # frozen or not, its age puts it in order
        self.requires_grad = requires_grad

    def __setattr__(self, name: str, value: Any) -> None:
        if name[0] != "_" and name not in _SWITCHES and (near := _misspelt(name)):
            raise AttributeError(f"a Parameter has no attribute {name!r}; did you mean {near!r}?")
        object.__setattr__(self, name, value)


_SWITCHES = ("requires_grad", "stop_gradient")


@lru_cache(maxsize=256)
def _misspelt(name: str) -> str | None:
    """The switch that a tag of the user's own is too like, since setting it would do nothing."""
    near = get_close_matches(name, _SWITCHES, 1, 0.8)
    is_longer_name = re.fullmatch(r"(requires_grad|stop_gradient)_\w+", name)
    return near[0] if near and not is_longer_name else None


@no_grad()
def place(x: Tensor, spec: Spec) -> None:
    """Lays out a parameter or buffer as `spec`, in place, so that ties and optimizers hold."""
    if not x._is_made:
        x._respecify(spec)
    else:
        x._become(laid_as(x, spec))
    if x._grad is not None:
        x.grad = laid_as(x._grad, x._as_leaf().grad_spec)

"""Modules that only call a function of `functional`, with the settings that they were given."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from autodist.core.tensor import Tensor, as_tensor
from autodist.nn import functional as F
from autodist.nn.module import Module


class _Wrapper(Module):
    """The constructor takes the function's arguments after its `inputs`, and keeps each as an
    attribute. Class weights become buffers, so that they are placed and saved with the module."""

    _function: ClassVar[Any]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, of: Callable[..., Tensor] | None = None, inputs: int = 1) -> None:
        if of is not None:
            settings = list(inspect.signature(of).parameters.values())[inputs:]
            cls._function, cls.__signature__ = staticmethod(of), inspect.Signature(settings)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.__signature__.parameters) or "nothing"
            raise TypeError(f"{type(self).__name__}: {error}; it takes {names}.") from None
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            if name.endswith("weight"):
                self.register_buffer(name, value if value is None else as_tensor(value))
            else:
                setattr(self, name, value)

    def forward(self, *inputs: Any) -> Tensor:
        settings = {name: getattr(self, name) for name in self.__signature__.parameters}
        return self._function(*inputs, **settings)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={value!r}"
            for name, parameter in self.__signature__.parameters.items()
            if name not in self._buffers and (value := getattr(self, name)) != parameter.default
        )


class CrossEntropyLoss(_Wrapper, of=F.cross_entropy, inputs=2):
    """See `functional.cross_entropy`."""


class NLLLoss(_Wrapper, of=F.nll_loss, inputs=2):
    """See `functional.nll_loss`."""


class MSELoss(_Wrapper, of=F.mse_loss, inputs=2):
    """See `functional.mse_loss`."""


class L1Loss(_Wrapper, of=F.l1_loss, inputs=2):
    """See `functional.l1_loss`."""


class SmoothL1Loss(_Wrapper, of=F.smooth_l1_loss, inputs=2):
    """See `functional.smooth_l1_loss`."""


class HuberLoss(_Wrapper, of=F.huber_loss, inputs=2):
    """See `functional.huber_loss`."""


class BCELoss(_Wrapper, of=F.binary_cross_entropy, inputs=2):
    """See `functional.binary_cross_entropy`."""


class BCEWithLogitsLoss(_Wrapper, of=F.binary_cross_entropy_with_logits, inputs=2):
    """See `functional.binary_cross_entropy_with_logits`."""


class KLDivLoss(_Wrapper, of=F.kl_div, inputs=2):
    """See `functional.kl_div`."""

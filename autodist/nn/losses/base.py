"""What the loss modules share."""

import inspect

from autodist.core.tensor import as_tensor
from autodist.nn.functional.reducing import checked_reduction
from autodist.nn.module import Module
from autodist.ops.hints import TensorLike


class _Loss(Module):
    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        also: tuple[str, ...] = (),
    ) -> None:
        name = type(self).__name__
        self.reduction = checked_reduction(name, reduction, size_average, reduce, also=also)

    def _keep(self, name: str, weight: TensorLike | None) -> None:
        self.register_buffer(name, None if weight is None else as_tensor(weight))

    def extra_repr(self) -> str:
        """The numbers and strings among the settings, where they are not the default."""
        settings = inspect.signature(type(self).__init__).parameters
        return ", ".join(
            f"{name}={value!r}"
            for name, setting in settings.items()
            if isinstance(value := vars(self).get(name), int | float | str)
            and value != setting.default
        )

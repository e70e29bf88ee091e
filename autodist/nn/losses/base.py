"""What the loss modules share."""

from autodist.core.tensor import as_tensor
from autodist.nn.configured import Configured
from autodist.nn.functional.reducing import checked_reduction
from autodist.ops.hints import TensorLike


class _Loss(Configured):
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

"""What the losses share: reading `reduction`, and applying it."""

from autodist import ops
from autodist.core.tensor import Tensor
from autodist.ops.array.counting import loss_sum


def checked_reduction(
    name: str,
    reduction: str,
    size_average: bool | None = None,
    reduce: bool | None = None,
    *,
    also: tuple[str, ...] = (),
) -> str:
    """The reduction to use. PyTorch's two older flags override `reduction`, if either is given."""
    if isinstance(size_average, str):
        raise TypeError(f"{name}: size_average is {size_average!r}; write reduction= before it.")
    if size_average is not None or reduce is not None:
        if reduce is not None and not reduce:
            return "none"
        return "mean" if size_average is None or size_average else "sum"
    if reduction not in (known := ("mean", "sum", "none", *also)):
        raise ValueError(f"{name}: reduction is {reduction!r}; use one of {known}.")
    return reduction


def apply_reduction(losses: Tensor, reduction: str) -> Tensor:
    """The losses themselves, their sum, or their mean over the global count."""
    if reduction == "none":
        return losses
    return ops.mean(losses) if reduction == "mean" else loss_sum(losses)

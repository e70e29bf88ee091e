"""PyTorch's `utils.data` and `utils.checkpoint`."""

from autodist.torch.utils import checkpoint, data

__all__ = ["checkpoint", "data"]

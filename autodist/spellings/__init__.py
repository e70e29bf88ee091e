"""Functions with PyTorch's names, arguments and meanings, written in ops.

Each file holds one family. `autodist.torch` exports them, and `Tensor`'s methods are derived from
them as `deriving.py` describes.
"""

from autodist.spellings import shapes

__all__ = ["shapes"]

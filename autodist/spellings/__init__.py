"""Functions with PyTorch's names, arguments and meanings, written in ops.

Each file holds one family. `autodist.torch` exports them, and `Tensor`'s methods are derived from
them as `deriving.py` describes.
"""

# ruff: noqa: F401
from autodist.spellings import (
    arithmetic,
    comparison,
    conversions,
    copies,
    elementwise,
    factories,
    facts,
    gradients,
    joining,
    modes,
    promotion,
    rearranging,
    reductions,
    scans,
    shapes,
    special,
    statistics,
    two_meanings,
    windows,
)

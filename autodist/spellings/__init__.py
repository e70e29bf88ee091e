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
    indexing,
    indexing_writes,
    joining,
    linalg_diagonals,
    linalg_norms,
    linalg_older,
    linalg_products,
    modes,
    promotion,
    rearranging,
    reductions,
    sampling,
    sampling_fills,
    sampling_streams,
    scans,
    shapes,
    sorting,
    sorting_sets,
    special,
    statistics,
    two_meanings,
    windows,
)

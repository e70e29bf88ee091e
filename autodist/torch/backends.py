"""PyTorch's switches that trade repeatability or precision for speed.

Each only gives a permission, which is never used: kernels here are always repeatable, and float32
products keep all their bits.
"""

import sys
from dataclasses import dataclass, field

__all__ = ["cuda", "cudnn"]


@dataclass(slots=True)
class _Cudnn:
    enabled: bool = True
    benchmark: bool = False
    deterministic: bool = True
    allow_tf32: bool = False


@dataclass(slots=True)
class _Matmul:
    allow_tf32: bool = False


@dataclass(slots=True)
class _Cuda:
    matmul: _Matmul = field(default_factory=_Matmul)


cudnn, cuda = _Cudnn(), _Cuda()
sys.modules[f"{__name__}.cudnn"] = cudnn  # type: ignore[assignment]  # so that it can be imported


def set_float32_matmul_precision(precision: str) -> None:
    """Allows "high" or "medium" precision. Products are computed at "highest" all the same."""
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            f'set_float32_matmul_precision: got {precision!r}; use "highest", "high" or "medium".'
        )


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Demands what always holds."""

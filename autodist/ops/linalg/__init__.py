"""The array API's linear algebra extension. Matrices are the last two dims; the rest is a batch."""

from autodist.ops.array.shape import matrix_transpose
from autodist.ops.array.triangles import diagonal
from autodist.ops.linalg.contraction import matmul
from autodist.ops.linalg.einstein import tensordot, vecdot
from autodist.ops.linalg.functions import (
    EighResult,  # noqa: F401  the path in older pickles
    QRResult,  # noqa: F401  the path in older pickles
    SlogdetResult,  # noqa: F401  the path in older pickles
    SVDResult,  # noqa: F401  the path in older pickles
    cholesky,
    cross,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inv,
    matrix_norm,
    matrix_power,
    matrix_rank,
    outer,
    pinv,
    qr,
    slogdet,
    solve,
    svd,
    svdvals,
    trace,
    vector_norm,
)

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

"""How an OpInfo entry is called. `torch` is either PyTorch or `autodist.torch`."""

from functools import reduce

_METHODS = """
    __getitem__ __radd__ __rand__ __rmatmul__ __rmod__ __rmul__ __ror__ __rpow__ __rsub__ __rxor__
    bfloat16 bool byte cdouble cfloat chalf char contiguous double expand expand_as float half int
    item long new_empty new_empty_strided new_full new_ones new_zeros repeat reshape_as resize_
    resize_as_ short sum_to_size to unfold view view_as zero_
"""
_FILLS = "cauchy exponential geometric log_normal uniform"
PATHS = {
    **{name: f"Tensor.{name}" for name in _METHODS.split()},
    **{name: f"Tensor.{name}_" for name in _FILLS.split()},
    **{name: f"Tensor.{name}" for name in ("T", "H", "mT", "mH")},
    "__rdiv__": "Tensor.__rtruediv__",
    "normal.in_place": "Tensor.normal_",
}
"""Where an entry lies under `torch`, if not at its own name."""


def _swapped(function, first, second, *args, **kwargs):
    return function(second, first, *args, **kwargs)


def _on_a_copy(function, x, *args, **kwargs):
    return function(x.clone(), *args, **kwargs)


def _of_a_product(function, a, b, **kwargs):
    return function(a @ b.mT, **kwargs)


ARRANGED = {
    **dict.fromkeys(["einsum", "polygamma", "special.polygamma", "where"], _swapped),
    **dict.fromkeys(["nn.functional.embedding", "nn.functional.embedding_bag"], _swapped),
    **dict.fromkeys(["resize_", "resize_as_", "zero_", "normal.in_place"], _on_a_copy),
    **dict.fromkeys(_FILLS.split(), _on_a_copy),
    **dict.fromkeys(["linalg.pinv.singular", "pca_lowrank", "svd_lowrank"], _of_a_product),
    "linalg.pinv.hermitian": lambda function, a, **kwargs: function(a + a.mT, **kwargs),
    "normal.number_mean": _swapped,
    "linalg.lstsq.grad_oriented": lambda function, a, b, driver: function(a, b, driver=driver)[:2],
}
"""Entries whose samples are not their function's arguments as they stand."""


def _svd(result, transposed):
    u, s, v = result
    u, vh = u[..., : s.shape[-1]], (v.mT if transposed else v)[..., : s.shape[-1], :]
    # `result` is there for its shapes and dtypes.
    return [each.detach() * 0 for each in result], u * u, s, vh * vh, u @ vh


def _among_ties(result):
    """Integer samples hold equal values, and PyTorch does not say which it picks."""
    if not isinstance(result, tuple) or "float" in str(result[0].dtype):
        return result
    return result.values, result.indices * 0


GAUGES = {
    **dict.fromkeys(["kthvalue", "mode", "topk"], _among_ties),
    "svd": lambda result: _svd(result, True),
    "linalg.svd": lambda result: _svd(result, False),
    "linalg.eigh": lambda result: (result.eigenvalues, result.eigenvectors**2),
    "linalg.eig": lambda result: (result.eigenvalues, abs(result.eigenvectors)),
}
"""What is compared of results that are defined only up to signs or ties."""


def find(torch, path):
    """The object at a dotted path, or None."""
    return reduce(lambda owner, name: getattr(owner, name, None), path.split("."), torch)


def call(torch, name, base, path, args, kwargs):
    """Runs entry `name`, a variant of `base`, through the function or method at `path`."""
    function = find(torch, path)
    if path.startswith("Tensor."):
        member = path.removeprefix("Tensor.")

        def function(x, *args, **kwargs):
            found = getattr(x, member)
            return found if member in ("T", "H", "mT", "mH") else found(*args, **kwargs)

    arranged = ARRANGED.get(name, ARRANGED.get(base))
    if path.startswith("Tensor.") and path != path_of(name, base):
        arranged = _on_a_copy if path.endswith("_") else None
    result = arranged(function, *args, **kwargs) if arranged else function(*args, **kwargs)
    return GAUGES[name](result) if name in GAUGES else result


def path_of(name, base):
    return PATHS.get(name, PATHS.get(base, base))

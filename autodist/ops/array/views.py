"""Writing in place, and the views through which a write goes on to another tensor.

A view shares no memory that could change. It remembers the tensor that it was taken from and a
lens, so that a write can be put back there.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from autodist.core.context import current, setting
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor, as_tensor, from_host
from autodist.layout import dtypes
from autodist.ops.array.elementwise import astype
from autodist.ops.distributed.placing import laid_as, mover, shard_tensor, untaped

_assign = mover("assign")


class Lens(NamedTuple):
    """`take(base, key)` gives the view, and `put(base, value, key)` the base with it replaced."""

    take: Callable[[Tensor, Any], Tensor]
    put: Callable[[Tensor, Tensor, Any], Tensor]


_DETACHED = Lens(lambda base, _: untaped(base), lambda base, value, _: value)
_READ_ONLY = (None, None, None, None)


def as_view(
    x: Tensor, base: Tensor | None = None, lens: Lens | None = None, key: Any = 0
) -> Tensor:
    """Marks `x` as `lens.take(base, key)`. With no base, writes into it are refused."""
    return x._views(_READ_ONLY if base is None else (base, lens, key, base._fingerprint))


def is_view(x: Tensor) -> bool:
    return x._view is not None


def base_of(x: Tensor) -> Tensor | None:
    """The tensor that a write into `x` goes on to, if there is one."""
    base = None if x._view is None else x._view[0]
    return base() if isinstance(base, weakref.ref) else base


def root_of(x: Tensor) -> Tensor:
    """The last tensor that a write into `x` reaches."""
    while (base := base_of(x)) is not None:
        x = base
    return x


def undetached(x: Tensor) -> Tensor:
    """The tensor of which `x` is the `detach()`, or else `x`."""
    base = base_of(x)
    return x if base is None or x._view[1] is not _DETACHED else base


def detach(x: Tensor) -> Tensor:
    """The same value, cut off from the tape. A write into it still reaches this tensor."""
    return (untaped(x) if x._is_made else x._snapshot()._join(None))._views(_way_back(x))


def _way_back(x: Tensor) -> Any:
    """The view of a detached `x`. It holds no tensor that is on the tape, which would keep that."""
    if x._view is None:
        return weakref.ref(x), _DETACHED, 0, x._fingerprint
    base, lens, key, mark = x._view
    if lens in (_DETACHED, None):
        return x._view
    return base._snapshot()._join(None)._views(_way_back(base)), lens, key, mark


def assign(x: Tensor, value: Tensor) -> Tensor:
    """Gives `x` alone a new value in place. It keeps its identity, dtype and layout."""
    return rebind(x, _conformed(x, value))


def rebind(x: Tensor, value: Tensor) -> Tensor:
    """Gives `x` alone the value, shape and layout of another tensor."""
    _require_writable(x)
    x._become(value)
    return x._join(value._node) if current().modes.grad_enabled else x


def write(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives `x` the value `change(x)` in place, and the tensor that it views too. Returns `x`."""
    if root_of(x)._view is _READ_ONLY:
        raise RuntimeError(
            "this tensor came from broadcasting, to_local() or a captured function, and a write "
            "into it could not reach the original; write into the original, or into a clone()."
        )
    _refresh(x)
    _store(x, change(x))
    return x


def overwrite(x: Tensor, value: Any) -> None:
    """Gives `x` a global value of its shape, from a tensor or host data, without taping.

    It keeps its identity, dtype and layout. Of host data, a rank copies only its own part.
    """
    with setting(grad_enabled=False):
        _refresh(x)
        spec = x._spec.but(hollow=False)
        if isinstance(value, Tensor):
            value = astype(untaped(value), spec.dtype, copy=False)
        elif spec.mesh is None:
            value = from_host(value, spec.dtype, spec.device)
        else:
            value = shard_tensor(value, x.process_mesh, x.placements, spec.dtype)  # type: ignore[arg-type]
        _pass_on(x, laid_as(value, spec), x._become)


def replace_data(x: Tensor, data: Any) -> None:
    """`x.data = data`: any shape and dtype. A distributed tensor keeps its layout if that fits."""
    with setting(grad_enabled=False):
        value, old = untaped(as_tensor(data)), x._spec
        if x.requires_grad and not dtypes.is_float(value.dtype):
            raise TypeError(f"data: a tensor that needs a gradient cannot become {value.dtype}.")
        spec = value._spec.reduced
        if old.mesh is not None:
            layout = old.layout if value.ndim == x.ndim else None
            spec = old.but(shape=value.shape, dtype=value.dtype, layout=layout)
        elif spec.mesh is None:
            spec = spec.but(device=max(old.device, spec.device))  # cpu < cuda < meta
        x._become(laid_as(value, spec, _assign))
        if (grad := x._grad) is not None:
            x.grad = astype(grad, x.dtype, copy=False) if grad.shape == x.shape else None


def _require_writable(x: Tensor) -> None:
    if isinstance(x._node, Leaf) and current().modes.grad_enabled:
        raise RuntimeError(
            "a leaf that needs a gradient cannot be changed in place while ops are taped; "
            "change it inside `with no_grad():`, or change a clone()."
        )


def _conformed(x: Tensor, value: Tensor) -> Tensor:
    _require_writable(x)
    if value.shape != x.shape or dtypes.kind(value.dtype) > dtypes.kind(x.dtype):
        raise ValueError(
            f"the result, {value.dtype}{list(value.shape)}, does not fit in place into "
            f"{x.dtype}{list(x.shape)}; write `x = x + y` in place of `x += y`."
        )
    value = astype(value, x.dtype, copy=False)
    # A plain running total joins the mesh of what is added to it; a parameter stays as it lies.
    if x._spec.mesh is not None or isinstance(x._node, Leaf):
        return laid_as(value, x._spec, _assign)
    return value


def _refresh(x: Tensor) -> None:
    """Takes a view anew if its base has changed, so that a write does not undo that change."""
    if (base := base_of(x)) is not None:
        _refresh(base)
        link, lens, key, mark = x._view
        if mark != base._fingerprint:
            rebind(x, lens.take(base, key))._views((link, lens, key, base._fingerprint))


def _store(x: Tensor, value: Tensor) -> None:
    _pass_on(x, _conformed(x, value), lambda value: rebind(x, value))


def _pass_on(x: Tensor, value: Tensor, take_on: Callable[[Tensor], Any]) -> None:
    """The base goes first: if it refuses the write, nothing has changed."""
    base, view = base_of(x), x._view
    if base is not None:
        link, lens, key, _ = view
        with setting(grad_enabled=current().modes.grad_enabled and lens is not _DETACHED):
            _store(base, lens.put(base, value, key))
        view = link, lens, key, base._fingerprint
    take_on(value)
    x._views(view)

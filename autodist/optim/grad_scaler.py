"""Loss scaling, which keeps float16 gradients from flushing to zero."""

from collections.abc import Mapping
from typing import Any, TypeVar, cast

import numpy as np

from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import float16, float32
from autodist.ops import to_tensor
from autodist.ops.array.views import overwrite
from autodist.optim.deciding import all_finite, deciders
from autodist.optim.layouts import reduced_gradients
from autodist.optim.optimizer import Optimizer, params_of
from autodist.optim.stepper import Stepper, has_master

T = TypeVar("T")
_LARGEST = float(np.finfo(float32).max)
_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class GradScaler:
    """Scales the loss up and the gradients down again, and skips the steps that overflow.

    The scale shrinks by `backoff_factor` after a skipped step, and grows by `growth_factor` after
    `growth_interval` good ones in a row. An overflow on any rank skips the step on all, so every
    rank must call `unscale_` and `step`. It works on every device, whatever `device` says.

    >>> import autodist as ad
    >>> w = ad.nn.Parameter([1.0])
    >>> optimizer, scaler = ad.optim.SGD([w], lr=0.25), ad.optim.GradScaler()
    >>> scaler.scale((w * w).sum()).backward()
    >>> scaler.step(optimizer)
    >>> scaler.update()
    >>> w.tolist(), scaler.get_scale()
    ([0.5], 65536.0)
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if isinstance(device, int | float):
            raise TypeError(f"GradScaler: device is {device}; for a scale, write init_scale=.")
        self._enabled, self._growth_tracker = enabled, 0
        self._configure(growth_factor, backoff_factor, growth_interval)
        # A tensor, so that a captured function reads the present scale.
        self._factor = to_tensor(1.0, float32, device="cpu")
        self._set_scale(_positive("init_scale", init_scale))
        self._finite: dict[Optimizer, bool] = {}
        """Whether the gradients were finite, for each optimizer checked since `update`."""
        self._stepped: set[Optimizer] = set()

    def scale(self, outputs: T) -> T:
        """A tensor, or each in a list or tuple, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return cast(T, outputs * self._factor.to_device(outputs.device))
        if isinstance(outputs, list | tuple):
            return cast(T, type(outputs)(map(self.scale, outputs)))
        raise TypeError(f"GradScaler.scale: got a {type(outputs).__name__}; pass the loss tensor.")

    @no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divides the gradients by the scale, so that they can be clipped or read before `step`."""
        if not self._enabled:
            return
        if optimizer in self._finite:
            raise RuntimeError(
                "GradScaler.unscale_: these gradients are unscaled already; call it at most once, "
                "before step(), and then update()."
            )
        if _in_float16(optimizer):
            raise ValueError(
                "GradScaler: a parameter is float16, so its gradient would underflow if unscaled. "
                "Keep it float32 and use autocast; or give the optimizer master_weights=True, "
                "leave unscale_ out, and clip to max_norm * scaler.get_scale()."
            )
        for each, grad in self._checked(optimizer).items():
            each.grad = grad * self._inverse

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients, and calls `optimizer.step` unless one of them is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if any(map(callable, [*args, kwargs.get("closure")])):
            raise NotImplementedError(
                "GradScaler.step: a closure is not supported, since its gradients would stay "
                "scaled; call backward first, and then step(optimizer)."
            )
        if optimizer in self._stepped:
            raise RuntimeError("GradScaler.step: this optimizer has stepped; call update() first.")
        is_scaled = optimizer not in self._finite
        is_deferred = is_scaled and _unscales_in_float32(optimizer)
        if is_deferred:
            self._checked(optimizer)
        elif is_scaled:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        if not self._finite[optimizer]:
            return None
        if is_deferred:
            vars(optimizer)["_grad_factor"] = self._inverse
        try:
            return optimizer.step(*args, **kwargs)
        finally:
            vars(optimizer).pop("_grad_factor", None)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends an iteration, after every optimizer's `step`, and adapts or sets the scale."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._set_scale(_positive("new_scale", float(new_scale)))
        elif not self._finite:
            raise RuntimeError("GradScaler.update: no gradients were checked; call step() first.")
        elif not all(self._finite.values()):
            self._set_scale(self._scale * self._backoff_factor)
            self._growth_tracker = 0
        else:
            self._growth_tracker += 1
            if self._growth_tracker >= self._growth_interval:
                self._growth_tracker = 0
                if self._scale * self._growth_factor <= _LARGEST:
                    self._set_scale(self._scale * self._growth_factor)
        self._finite, self._stepped = {}, set()

    def get_scale(self) -> float:
        """The present scale, or 1.0 if scaling is off."""
        return self._scale if self._enabled else 1.0

    def is_enabled(self) -> bool:
        """Whether it scales at all."""
        return self._enabled

    def get_growth_factor(self) -> float:
        """What the scale is multiplied by after a run of good steps."""
        return self._growth_factor

    def get_backoff_factor(self) -> float:
        """What the scale is multiplied by after a skipped step."""
        return self._backoff_factor

    def get_growth_interval(self) -> int:
        """How many good steps in a row make the scale grow."""
        return self._growth_interval

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the run of good steps; nothing if scaling is off."""
        if not self._enabled:
            return {}
        settings = {name: getattr(self, f"_{name}") for name in _SETTINGS}
        return {"scale": self._scale, **settings, "_growth_tracker": self._growth_tracker}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a `state_dict()`, be it PyTorch's. With scaling off it does nothing."""
        if not self._enabled:
            return
        if set(state_dict) != set(self.state_dict()):
            raise ValueError(
                f"GradScaler.load_state_dict: got the keys {sorted(state_dict)}; pass the "
                "state_dict() of a GradScaler that was enabled."
            )
        self._configure(*(state_dict[name] for name in _SETTINGS))
        self._set_scale(state_dict["scale"])
        self._growth_tracker = state_dict["_growth_tracker"]

    @property
    def _inverse(self) -> float:
        return 1 / self._scale if self._scale else float("inf")

    @no_grad()
    def _checked(self, optimizer: Optimizer) -> dict[Tensor, Tensor]:
        """The reduced gradients, once it is noted whether they can be unscaled to finite ones."""
        params = params_of(optimizer)
        grads = reduced_gradients(params)
        is_finite = all_finite("GradScaler", deciders(params), grads.values())
        self._finite[optimizer] = is_finite and self._inverse <= _LARGEST
        return grads

    @no_grad()
    def _set_scale(self, scale: float) -> None:
        self._scale = float(np.float32(scale))
        overwrite(self._factor, self._scale)

    def _configure(self, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
        if not (growth_factor > 1 and 0 < backoff_factor < 1 and growth_interval >= 1):
            raise ValueError(
                f"GradScaler: growth_factor is {growth_factor}, backoff_factor is {backoff_factor} "
                f"and growth_interval is {growth_interval}; the first must be above 1, the second "
                "between 0 and 1, and the third positive."
            )
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval


def _positive(name: str, scale: float) -> float:
    if not 0 < scale <= _LARGEST:
        raise ValueError(f"GradScaler: {name} is {scale}; it must be positive, and fit float32.")
    return scale


def _in_float16(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any]]]:
    """The parameters that have float16 gradients, each with its group."""
    return [
        (each, group)
        for group in optimizer.param_groups
        for each in group["params"]
        if each.dtype == float16 and each.grad is not None
    ]


def _unscales_in_float32(optimizer: Optimizer) -> bool:
    """Whether the step itself can unscale float16 gradients, as it widens them for the masters."""
    halves = _in_float16(optimizer)
    return isinstance(optimizer, Stepper) and bool(halves) and all(has_master(*x) for x in halves)

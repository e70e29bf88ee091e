"""What all optimizers share: parameter groups, state, and the layout in which a step runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from autodist.core.modes import no_grad
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor, about_to_use_gradients, in_agreed_order, meta_only
from autodist.layout.dtypes import accumulator
from autodist.layout.spec import Spec
from autodist.ops.array.creation import zeros, zeros_like
from autodist.ops.array.shape import broadcast_like
from autodist.ops.array.views import overwrite
from autodist.ops.distributed.buckets import laid_together
from autodist.ops.distributed.placing import laid_as

Update: TypeAlias = tuple[Tensor, Tensor, dict[str, Any]]
"""One parameter's weight, gradient and state, whose tensors share one layout."""


class Optimizer:
    """The base of the optimizers. `params` are tensors, or groups: dicts with "params" and options.

    A step runs in the layout of each parameter's gradient, and the state lies there too.
    """

    _shard: Callable[[Sequence[Tensor]], None] | None = None
    """What `shard_optimizer` does to parameters, also to those that are added later."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        given = [] if isinstance(params, Tensor) else list(params)
        if not given:
            raise ValueError(f"{type(self).__name__}: give a list of one or more parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, under "params", with options that differ from the defaults."""
        name, params = type(self).__name__, param_group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        for each in params:
            if not isinstance(each, Tensor) or not isinstance(each._node, Leaf | None):
                raise TypeError(
                    f"{name}: only leaf tensors can be optimized; make one with nn.Parameter or "
                    "shard_tensor, since the result of an op or of reshard is not a leaf."
                )
        if not {p for group in self.param_groups for p in group["params"]}.isdisjoint(params):
            raise ValueError(f"{name}: a parameter is in two groups; list a tied one only once.")
        group = {**self.defaults, **param_group, "params": list(dict.fromkeys(params))}
        self._check(group)
        if self._shard is not None:
            self._shard(group["params"])
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears every parameter's `grad`."""
        about_to_use_gradients()
        for group in self.param_groups:
            for each in group["params"]:
                each._as_leaf().grad = (
                    None if set_to_none or each._grad is None else zeros_like(each._grad)
                )

    @no_grad()
    def step(self) -> None:
        """Updates every parameter that has a gradient. Every rank must call it."""
        about_to_use_gradients()
        for group in self.param_groups:
            params = in_agreed_order(each for each in group["params"] if each._grad is not None)
            grads: list[Any] = [each._grad for each in params]
            if any(g._spec.hollow and not each._spec.hollow for each, g in zip(params, grads)):
                raise RuntimeError(
                    "step: a plain parameter was used on a mesh that this rank is outside, so its "
                    "gradient is not here; place it on that mesh, with shard_tensor or parallelize."
                )
            specs, moments = list(map(step_spec, params)), self._moments(group)
            grads = laid_together("step", grads, specs)
            weights, updates = list(map(laid_as, params, specs)), []
            for each, weight, grad, spec in zip(params, weights, grads, specs):
                each._as_leaf().grad = grad
                updates.append((weight, grad, self._state_of(each, spec, moments)))
            self._update(group, updates)
            weights = laid_together("step", weights, [each._spec for each in params])
            for each, weight in zip(params, weights):
                if weight is not each:
                    each._become(weight)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of "state" and "param_groups", with the parameters numbered as in PyTorch.

        Nothing is copied or sent. A trainable parameter that has not been stepped yet is listed
        with step 0 and zeros, so that a fresh optimizer's snapshot has the keys of a used one's.
        """
        state, groups, number = {}, [], 0
        for group in self.param_groups:
            first = number
            for each in group["params"]:
                own = self.state.get(each)
                if own is None and each.requires_grad:
                    own = {"step": 0} | {name: _blank(each) for name in self._moments(group)}
                if own is not None:
                    state[number] = {name: _snapshot(value) for name, value in own.items()}
                number += 1
            groups.append({**group, "params": list(range(first, number))})
        return {"state": state, "param_groups": groups}

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the options and state in a `state_dict()`, whose tensors may lie anywhere or be
        arrays. If it does not fit this optimizer, nothing is changed."""
        caller = f"{type(self).__name__}.load_state_dict"
        if not {"state", "param_groups"} <= set(state_dict):
            raise ValueError(
                f"{caller}: got the keys {list(state_dict)}; pass an optimizer's state_dict()."
            )
        saved_groups = state_dict["param_groups"]
        theirs, ours = ([len(g["params"]) for g in gs] for gs in (saved_groups, self.param_groups))
        if theirs != ours:
            raise ValueError(
                f"{caller}: the saved groups have {theirs} parameters and this optimizer's have "
                f"{ours}; build it with the same groups, in the same order."
            )
        groups, entries = [], {}
        for group, saved in zip(self.param_groups, saved_groups):
            if lacking := [option for option in self.defaults if option not in saved]:
                raise ValueError(
                    f"{caller}: the saved options lack {lacking}; load them into the kind of "
                    "optimizer that saved them."
                )
            groups.append({**group, **saved, "params": group["params"]})
            self._check(groups[-1])
            for each, number in zip(group["params"], saved["params"]):
                entry = state_dict["state"].get(number)
                # PyTorch's SGD and Muon count no steps, but have state only once they have run.
                if entry and int(entry.get("step", 1)):
                    entries[each] = entry
                    _check_shapes(f"{caller}: parameter {number}", each, entry)
        self.state = {each: self._adopted(each, entry) for each, entry in entries.items()}
        for group, loaded in zip(self.param_groups, groups):
            group.update(loaded)

    def _adopted(self, param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        own, state = self.state.get(param, {}), {"step": int(entry.get("step", 1))}
        for name, value in entry.items():
            if name != "step" and getattr(value, "shape", None) == param.shape:
                x = own[name] if value is own.get(name) else meta_only(_moment_spec(param))
                overwrite(x, value)
                value = x
            state.setdefault(name, value)
        return state

    def _state_to_fill(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """What a checkpoint loads `saved` into: this optimizer's own tensors, and meta-only ones
        where it has made none yet."""
        params = [each for group in self.param_groups for each in group["params"]]

        def place(param: Tensor, name: str, value: Any) -> Any:
            if not hasattr(value, "shape"):
                return value
            own = self.state.get(param, {}).get(name)
            return meta_only(_moment_spec(param)) if own is None else own

        entries = saved.get("state", {})
        state = {
            number: {name: place(each, name, value) for name, value in entries[number].items()}
            for number, each in enumerate(params)
            if number in entries
        }
        return {"state": state, "param_groups": []}

    def _check(self, group: dict[str, Any]) -> None:
        """Refuses a group whose options or parameters this optimizer cannot step with."""
        for option, value in group.items():
            if option in self.defaults and isinstance(value, int | float) and not value >= 0:
                raise ValueError(
                    f"{type(self).__name__}: {option} is {value}; it must be 0 or more."
                )

    def _state_of(self, param: Tensor, spec: Spec, moments: Sequence[str]) -> dict[str, Any]:
        """The parameter's state, made on first use, and moved if the parameter has moved."""
        state = self.state.get(param)
        if state is None:
            state = self.state[param] = {"step": 0}
        for name in moments:
            if name not in state:
                dtype = accumulator(spec.dtype)
                state[name] = zeros_like(Tensor(None, spec, 0), dtype)
            elif (own := state[name]._spec) is not spec and own.but(dtype=spec.dtype) is not spec:
                state[name] = laid_as(state[name], spec.but(dtype=state[name].dtype))
        return state

    def _moments(self, group: dict[str, Any]) -> Sequence[str]:
        """The names of the tensors in each parameter's state. They start as zeros."""
        return ()

    def _update(self, group: dict[str, Any], updates: Sequence[Update]) -> None:
        """Changes each weight and its state in place."""
        raise NotImplementedError


def step_spec(param: Tensor) -> Spec:
    """How a parameter's reduced gradient lies."""
    return param._as_leaf().grad_spec


def _moment_spec(param: Tensor) -> Spec:
    return step_spec(param).but(dtype=accumulator(param.dtype), hollow=False)


def _blank(param: Tensor) -> Tensor:
    """Zeros that lie as the parameter's state would. They are a view of one element."""
    spec = _moment_spec(param)
    zero = zeros((), spec.dtype, mesh=spec.mesh, device=spec.device)
    return broadcast_like(zero, Tensor(None, spec, 0))


def _snapshot(value: Any) -> Any:
    """Shares the buffer, which a step copies before it writes."""
    if isinstance(value, Tensor):
        return Tensor(value._data, value._spec, value._fingerprint)
    return value


def _check_shapes(what: str, param: Tensor, entry: Mapping[str, Any]) -> None:
    for name, value in entry.items():
        if name != "step" and tuple(getattr(value, "shape", param.shape)) != param.shape:
            raise ValueError(
                f"{what} has shape {param.shape}, but its saved {name} has {tuple(value.shape)}; "
                "give the optimizer the same parameters, in the same order."
            )

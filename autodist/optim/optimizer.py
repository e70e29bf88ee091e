"""What all optimizers share, a user's own too: parameter groups, and state that can be saved."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from autodist.core.modes import no_grad
from autodist.core.node import Leaf
from autodist.core.tensor import Tensor, about_to_use_gradients, meta_only
from autodist.layout.dtypes import DType, accumulator, as_dtype
from autodist.layout.spec import Spec
from autodist.ops.array.creation import to_tensor, zeros, zeros_like
from autodist.ops.array.shape import broadcast_like
from autodist.ops.array.views import overwrite
from autodist.optim.layouts import step_spec
from autodist.optim.snapshots import Snapshot, renumbered

Group: TypeAlias = dict[str, Any]
"""Parameters, under "params", and their options."""
Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
"""What an optimizer takes: parameters, perhaps with their names, or groups of them."""
required: Any = ...
"""The default of an option that every group must give, for optimizers of one's own."""


class Optimizer:
    """The base of the optimizers. `params` are tensors, or groups: dicts with "params" and options.

    A subclass writes `step`, as in PyTorch, and keeps what it needs in `self.state[parameter]`.
    """

    _shard: Callable[[Sequence[Tensor]], None] | None = None
    """What `shard_optimizer` does to parameters, also to those that are added later."""

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        given = [] if isinstance(params, Tensor) else _listed(params)
        if not given:
            raise ValueError(f"{type(self).__name__}: give a list of one or more parameters.")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.state = defaultdict(dict, self.state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__}("]
        for group in self.param_groups:
            options = [f"{k}={v!r}" for k, v in group.items() if k not in ("params", "param_names")]
            lines.append(f"  {len(group['params'])} parameters: {', '.join(options)}")
        return "\n".join([*lines, ")"])

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, under "params", with options that differ from the defaults."""
        name, params = type(self).__name__, param_group["params"]
        params, names = [params] if isinstance(params, Tensor) else _listed(params), {}
        if params and all(isinstance(each, tuple) and len(each) == 2 for each in params):
            names = {each: key for key, each in params}
            params = list(names)
        for each in params:
            if not isinstance(each, Tensor) or not isinstance(each._node, Leaf | None):
                raise TypeError(
                    f"{name}: only leaf tensors can be optimized; make one with nn.Parameter or "
                    "shard_tensor, since the result of an op or of reshard is not a leaf."
                )
        if not set(params_of(self)).isdisjoint(params):
            raise ValueError(f"{name}: a parameter is in two groups; list a tied one only once.")
        group = {**self.defaults, **param_group, "params": list(dict.fromkeys(params))}
        if names:
            group["param_names"] = list(names.values())
        if lacking := [option for option, value in group.items() if value is required]:
            raise ValueError(f"{name}: a group has no value for {lacking}; give it one.")
        self._check(group)
        if self._shard is not None:
            self._shard(group["params"])
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears every parameter's `grad`."""
        about_to_use_gradients()
        for each in params_of(self):
            leaf = each._as_leaf()
            leaf.grad = None if set_to_none or leaf.grad is None else zeros_like(leaf.grad)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Every rank must call it."""
        raise NotImplementedError(f"{type(self).__name__} has no step method; write one.")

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
                if not own and each.requires_grad:
                    own = {"step": 0} | {name: _blank(each) for name in self._kept(each, group)}
                if own:
                    state[number] = _map_entry(lambda _, value: _detached(value), own)
                number += 1
            groups.append({**group, "params": list(range(first, number))})
        return self._own({"state": state, "param_groups": groups})

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the options and state in a `state_dict()`, be it PyTorch's, whose tensors may lie
        anywhere or be arrays. If it does not fit this optimizer, nothing is changed."""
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
        state_dict = self._in_own_order(state_dict)
        groups, entries = [], {}
        for group, saved in zip(self.param_groups, state_dict["param_groups"]):
            groups.append(self._loaded_group(group, saved))
            self._check(groups[-1])
            for each, number in zip(group["params"], saved["params"]):
                entry = state_dict["state"].get(number, {})
                what = f"{caller}: parameter {number}"
                if entry := self._loaded_entry(what, each, groups[-1], entry):
                    entries[each] = entry
        adopted = {each: self._adopted(each, entry) for each, entry in entries.items()}
        self.state = defaultdict(dict, adopted)
        for group, loaded in zip(self.param_groups, groups):
            group.update(loaded)

    def _own(self, state_dict: Mapping[str, Any]) -> Snapshot:
        snapshot = Snapshot(state_dict)
        snapshot.optimizer = self
        return snapshot

    def _in_own_order(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """Follows the parameters themselves, or else their names, where both sides have them."""
        source, picks = getattr(state_dict, "optimizer", self), []
        for at, (group, saved) in enumerate(zip(self.param_groups, state_dict["param_groups"])):
            ours, theirs = group.get("param_names", ()), saved.get("param_names", ())
            if source is not self and not (ours and theirs):
                ours, theirs = group["params"], source.param_groups[at]["params"]
            numbers = dict(zip(theirs, saved["params"]))
            is_known = len(numbers) == len(group["params"]) and set(ours) == set(numbers)
            picks.append([numbers[each] for each in ours] if is_known else saved["params"])
        return renumbered(state_dict, picks)

    def _loaded_group(self, group: Group, saved: Mapping[str, Any]) -> Group:
        """The group as it is after loading."""
        lacking = [key for key in self.defaults if key not in saved and key not in _OPTIONAL]
        if lacking:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: the saved options lack {lacking}; load "
                "them into the kind of optimizer that saved them."
            )
        own: Group = {key: group[key] for key in ("params", "param_names") if key in group}
        return {**group, **saved, **own}

    def _loaded_entry(
        self, what: str, param: Tensor, group: Group, entry: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """What to keep of a parameter's saved state: nothing if it was never stepped."""
        return {} if list(entry) == ["step"] and not entry["step"] else entry

    def _adopted(self, param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
        own = self.state.get(param, {})

        def adopt(name: str, value: Any) -> Any:
            if not hasattr(value, "shape") or value is own.get(name):
                return value
            x = value if isinstance(value, Tensor) else to_tensor(value, device="cpu")
            if x.shape != param.shape:
                return _detached(x if x is value else x.to_device(param.device))
            placed = meta_only(self._state_spec(param, x.shape, x.dtype))
            overwrite(placed, x)
            return placed

        return _map_entry(adopt, entry)

    def _state_to_fill(self, saved: Mapping[str, Any]) -> dict[int, Any]:
        """What a checkpoint loads the "state" of `saved` into: this optimizer's own tensors, and
        meta-only ones where it has made none yet."""

        def to_fill(param: Tensor, entry: Mapping[str, Any]) -> dict[str, Any]:
            def place(name: str, value: Any) -> Any:
                if not hasattr(value, "shape"):
                    return value
                own = self.state.get(param, {}).get(name)
                if isinstance(own, Tensor):
                    return own
                return meta_only(self._state_spec(param, value.shape, value.dtype))

            return _map_entry(place, entry)

        entries = saved["state"]
        return {n: to_fill(p, entries[n]) for n, p in enumerate(params_of(self)) if n in entries}

    def _state_spec(self, param: Tensor, shape: Sequence[int], dtype: DType) -> Spec:
        """How a loaded tensor in a parameter's state lies."""
        if tuple(shape) != param.shape:
            return Spec(tuple(shape), as_dtype(dtype), param.device)
        return step_spec(param).but(dtype=as_dtype(dtype), hollow=False)

    def _check(self, group: Group) -> None:
        """Refuses a group whose options or parameters this optimizer cannot step with."""

    def _kept(self, param: Tensor, group: Group) -> Sequence[str]:
        """The names of the tensors that a first step puts in a parameter's state, if known."""
        return ()


_OPTIONAL = ("maximize", "amsgrad", "decoupled_weight_decay", "master_weights")
"""The options that a saved group may lack, since earlier releases or PyTorch do."""


def _listed(params: Iterable[Any]) -> list[Any]:
    """A set's order differs between processes, so it takes one that does not."""
    if isinstance(params, set | frozenset) and all(isinstance(each, Tensor) for each in params):
        return sorted(params, key=lambda each: each._as_leaf().serial)
    return list(params)


def _map_entry(fn: Callable[[str, Any], Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's state with `fn(name, value)` of each value, those in lists too."""
    return {
        name: [fn(name, each) for each in value] if isinstance(value, list) else fn(name, value)
        for name, value in entry.items()
    }


def _blank(param: Tensor) -> Tensor:
    """Zeros that lie as the parameter's state would. They are a view of one element."""
    spec = step_spec(param).but(dtype=accumulator(param.dtype), hollow=False)
    zero = zeros((), spec.dtype, mesh=spec.mesh, device=spec.device)
    return broadcast_like(zero, Tensor(None, spec, 0))


def _detached(value: Any) -> Any:
    """Shares the buffer, which a step copies before it writes."""
    if isinstance(value, Tensor):
        return value._snapshot()._join(None)
    return value


def params_of(optimizer: Optimizer) -> list[Tensor]:
    """Those of all its groups. No method, since subclasses from PyTorch assign to `_params`."""
    return [each for group in optimizer.param_groups for each in group["params"]]

"""Pairs the state that a user gave with what was saved, changing nothing yet."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from autodist.checkpoint.index import Saved
from autodist.checkpoint.optimizers import optimizer_of, paired
from autodist.checkpoint.stored import Stored
from autodist.checkpoint.tree import Keys, has_state, leaves, show, state_of
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import as_dtype, is_float, kind
from autodist.nn import Module
from autodist.ops.array.views import undetached
from autodist.optim import Optimizer

_SHOWN = 8


class Owner(NamedTuple):
    """An object with a state_dict: what it will be given, and what it had."""

    target: Any
    loaded: Any
    before: Any


class Matching:
    """Raises if the two do not fit. Otherwise it lists what loading has to do.

    Attributes:
        tensors: The tensors to fill, each with its source, or a tied one's several.
        arrays: New arrays to fill, which stand for those in the state.
        owners: The objects whose `load_state_dict` is to be called, inner ones first.
        writes: Changes to the user's own dicts, lists and arrays. They cannot fail.
        left_alone: Unless `strict`, the keys that the checkpoint lacks, as they are shown.
    """

    def __init__(self, state: Any, saved: Saved, strict: bool) -> None:
        self.tensors: dict[Tensor, list[Stored]] = {}
        self.arrays: list[tuple[np.ndarray, Stored]] = []
        self.owners: list[Owner] = []
        self.writes: list[Callable[[], Any]] = []
        self._strict, self._flat = strict, saved.random is None
        self._faults: list[str] = []
        self._missing: list[tuple[Keys, Any]] = []
        self._parameters = saved.parameters
        self._last: list[Callable[[], None]] = []
        self._detached: dict[Tensor, tuple[Tensor, bool]] = {}
        """For a tensor of which the state has the `data`: that, and whether it is an object's."""
        if not (isinstance(state, MutableMapping) or has_state(state)):
            raise TypeError(f"state is a {type(state).__name__}; give a dict, such as {{'x': x}}.")
        self._merged(state, saved.state, (), False)
        # Loading into `model.state_dict(keep_vars=False)` reaches the model. Objects see to that.
        for base, (view, owned) in self._detached.items():
            if not owned and base.shape == view.shape:
                self.tensors.setdefault(base, self.tensors[view])
        for match in self._last:
            match()
        # A tied tensor needs to have been saved under only one of its names.
        missing = [
            show(keys)
            for keys, own in self._missing
            if not all(isinstance(x, Tensor) and x in self.tensors for _, x in leaves(own))
        ]
        self.left_alone = [] if strict else missing
        faults = self._faults
        if strict:
            faults += [f"{key} is missing from the checkpoint" for key in missing]
        if faults:
            more = f"; and {len(faults) - _SHOWN} more" if len(faults) > _SHOWN else ""
            raise ValueError(
                f"the state does not match the checkpoint: {'; '.join(faults[:_SHOWN])}{more}. "
                "Build the state as it was saved; strict=False passes over the keys that only "
                "one side has."
            )

    def _merged(self, own: Any, saved: Any, keys: Keys, owned: bool) -> Any:
        """What stands for `own` after loading. `owned` says that it came from a state_dict."""
        if isinstance(own, Tensor | np.ndarray):
            return self._tensor(own, saved, keys, owned)
        if has_state(own):
            return self._object(own, saved, keys)
        if (optimizer := optimizer_of(own)) and isinstance(saved, dict) and "state" in saved:
            # Its parameters are known by where they are loaded from, so it comes after all tensors.
            loaded = dict(own)
            self._last.append(partial(self._optimizer, optimizer, loaded, saved, keys))
            if not owned:
                self.writes.append(partial(own.update, loaded))
                # As with a model's state dict, loading into it reaches its owner.
                self.owners.append(Owner(optimizer, loaded, _copied(state_of(optimizer))))
            return loaded if owned else own
        # An object judges its own values. In the user's dicts, only an empty one takes any keys.
        keyed = isinstance(own, Mapping) and not owned and (own or not keys)
        if not keyed and _is_json(own) and _is_json(saved):
            value = _named_like(own, saved)
        elif isinstance(own, Mapping) and isinstance(saved, dict):
            value = self._fields(own, saved, keys, owned)
        elif self._lines_up(own, saved, owned):
            items = [
                self._merged(x, saved[at], (*keys, at), owned)
                for at, x in zip(range(len(saved)), own)
            ]
            self._missing += [((*keys, at), own[at]) for at in range(len(saved), len(own))]
            items += own[len(saved) :]
            value = getattr(own, "_make", list if isinstance(own, list) else tuple)(items)
        else:
            return self._refuse(own, saved, keys)
        if not owned and isinstance(own, MutableMapping) and isinstance(value, dict):
            self.writes.append(partial(own.update, value))
        elif not owned and isinstance(own, list) and isinstance(value, list):
            self.writes.append(partial(own.__setitem__, slice(None), value))
        else:
            return value
        return own

    def _lines_up(self, own: Any, saved: Any, owned: bool) -> bool:
        """Unless `strict`, a list of the user's may have grown or shrunk at its end."""
        if not (isinstance(own, list | tuple) and isinstance(saved, list | tuple)):
            return False
        return len(own) == len(saved) or not (self._strict or owned)

    def _fields(self, own: Mapping[Any, Any], saved: Any, keys: Keys, owned: bool) -> Any:
        if self._flat:
            saved = _nested(saved, own, not keys)
        if self._strict:
            extra = [key for key in saved if key not in own]
            self._faults += [f"the checkpoint has an extra key, {show((*keys, k))}" for k in extra]
        self._missing += [((*keys, key), own[key]) for key in own if key not in saved]
        return {
            key: self._merged(x, saved[key], (*keys, key), owned) if key in saved else x
            for key, x in own.items()
        }

    def _object(self, own: Any, saved: Any, keys: Keys) -> Any:
        load = getattr(type(own), "load_state_dict", None)
        if load is None:
            raise TypeError(f"{show(keys)} has state_dict but no load_state_dict; give it one.")
        before = state_of(own)
        loaded = self._merged(before, saved, keys, True)
        if not self._strict and isinstance(before, Mapping) and isinstance(loaded, dict):
            added = {key: value for key, value in before.items() if key not in loaded}
            self._missing += [((*keys, key), value) for key, value in added.items()]
            loaded.update(_copied(added))
        # A module lists its tensors themselves, so filling them is all that it needs.
        if load is not Module.load_state_dict:
            self.owners.append(Owner(own, loaded, _copied(before)))
        return own

    def _optimizer(self, own: Optimizer, loaded: dict[str, Any], saved: Any, keys: Keys) -> None:
        """Turns `loaded` from the optimizer's present state dict into the one that it will get."""

        def sources(param: Tensor) -> list[str]:
            x = param if param in self.tensors else self._detached.get(param, [param])[0]
            return [each.name for each in self.tensors.get(x, ())]

        missing = (x for _, value in self._missing for x in _tensors_in(value))
        added = set() if self._strict else {x for x in missing if not sources(x)}
        saved = paired(own, saved, self._parameters.get(keys, ()), sources, added, self._strict)
        loaded["state"] = own._state_to_fill(saved)
        loaded.update(self._merged(dict(loaded), saved, keys, True))

    def _tensor(self, own: Tensor | np.ndarray, saved: Any, keys: Keys, owned: bool) -> Any:
        if not isinstance(saved, Stored) or saved.shape != own.shape:
            return self._refuse(own, saved, keys)
        dtype = as_dtype(own.dtype)
        rounds = is_float(dtype) and is_float(saved.dtype)
        if not (rounds or (kind(dtype) == kind(saved.dtype) and np.can_cast(saved.dtype, dtype))):
            return self._refuse(own, saved, keys)
        if isinstance(own, Tensor):
            sources = self.tensors.setdefault(own, [])
            sources += [saved] * (saved not in sources)
            if (base := undetached(own)) is not own:
                self._detached.setdefault(base, (own, owned))
            return own
        array = np.empty(own.shape, own.dtype)
        self.arrays.append((array, saved))
        if owned or not own.flags.writeable:
            return array
        self.writes.append(partial(np.copyto, own, array))
        return own

    def _refuse(self, own: Any, saved: Any, keys: Keys) -> Any:
        self._faults.append(f"{show(keys)} is {_kind(own)}, but {_kind(saved)} was saved")
        return own


def _tensors_in(value: Any) -> Iterator[Tensor]:
    for _, x in leaves(value):
        if isinstance(x, Module):
            yield from x.parameters()
        elif isinstance(x, Tensor):
            yield undetached(x)


def _is_json(value: Any) -> bool:
    heavy = Tensor | np.ndarray | Stored
    return not any(isinstance(x, heavy) or has_state(x) for _, x in leaves(value))


def _named_like(own: Any, saved: Any) -> Any:
    """A saved JSON value, whose tuples are named ones again where those in `own` are."""
    if isinstance(own, Mapping) and isinstance(saved, dict):
        return {key: _named_like(own.get(key), x) for key, x in saved.items()}
    if isinstance(own, list | tuple) and isinstance(saved, list | tuple):
        items = [*map(_named_like, own, saved), *saved[len(own) :]]
        if hasattr(own, "_make") and len(own) == len(saved):
            return own._make(items)
        return type(saved)(items)
    return saved


def _kind(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray | Stored):
        return f"a {value.dtype} tensor of shape {value.shape}"
    if isinstance(value, Mapping | list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    return repr(value)


def _copied(value: Any) -> Any:
    """New containers and arrays, in case the object changes its own in place."""
    if isinstance(value, dict):
        return {key: _copied(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _nested(flat: dict[str, Any], own: Mapping[Any, Any], top: bool) -> dict[Any, Any]:
    """A plain file's dotted names, grouped under the keys of `own` that begin them."""
    groups = {f"{k}.": k for k, x in own.items() if isinstance(x, Mapping) or has_state(x)}
    nested: dict[Any, Any] = {}
    for name, stored in flat.items():
        prefix = None if name in own else next((p for p in groups if name.startswith(p)), None)
        if prefix is None:
            nested[name] = stored
        else:
            nested.setdefault(groups[prefix], {})[name.removeprefix(prefix)] = stored
    if top and len(own) == len(groups) == 1 and nested.keys().isdisjoint(own):
        return dict.fromkeys(own, flat)  # {"model": model} takes a file of the model's own names
    return nested

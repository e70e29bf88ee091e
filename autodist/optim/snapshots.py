"""An optimizer's state dict, and how to renumber one for parameters in another order."""

from collections.abc import Mapping, Sequence
from typing import Any


class Snapshot(dict[str, Any]):
    """A state dict that knows its optimizer, so that a checkpoint can tell whose state it holds.

    Copies and pickles of it are plain dicts.
    """

    optimizer: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def renumbered(state_dict: Mapping[str, Any], picks: Sequence[Sequence[int | None]]) -> Any:
    """The state dict for other lists of parameters. For each group, `picks` has the number that
    each of them has in `state_dict`, or None if it has no state there."""
    state, groups, first = {}, [], 0
    for group, picked in zip(state_dict["param_groups"], picks):
        numbers = list(range(first, first + len(picked)))
        for number, old in zip(numbers, picked):
            if old in state_dict["state"]:
                state[number] = state_dict["state"][old]
        groups.append({**group, "params": numbers})
        names = dict(zip(group["params"], groups[-1].pop("param_names", ())))
        if names and None not in picked:
            groups[-1]["param_names"] = [names[old] for old in picked]
        first += len(picked)
    return {**state_dict, "state": state, "param_groups": groups}

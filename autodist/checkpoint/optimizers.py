"""Keeps each parameter's optimizer state with that parameter, in whatever order it is listed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

from autodist.core.tensor import Tensor, in_agreed_order
from autodist.optim.optimizer import Optimizer, params_of
from autodist.optim.snapshots import renumbered

Order: TypeAlias = list[list[int]]
"""For each group, the place of each of its parameters in the order that all ranks agree on."""


def optimizer_of(state_dict: Any) -> Optimizer | None:
    """The optimizer that made a state dict, if it still has that optimizer's groups."""
    optimizer = getattr(state_dict, "optimizer", None)
    if isinstance(optimizer, Optimizer) and _sizes(state_dict) == _sizes(vars(optimizer)):
        return optimizer
    return None


def order_of(optimizer: Optimizer) -> Order:
    places = {each: place for place, each in enumerate(in_agreed_order(params_of(optimizer)))}
    return [[places[each] for each in group["params"]] for group in optimizer.param_groups]


def as_ordered(
    optimizer: Optimizer, state_dict: Any, order: Order | None
) -> tuple[Mapping[str, Any], list[Tensor]]:
    """The state dict and the parameters as a rank with `order` lists them, if its groups are
    these."""
    own, params = order_of(optimizer), params_of(optimizer)
    if order is None or list(map(sorted, order)) != list(map(sorted, own)):
        return state_dict, params
    numbers = {place: number for number, place in enumerate(p for group in own for p in group)}
    picks = [[numbers[place] for place in group] for group in order]
    return renumbered(state_dict, picks), [params[number] for group in picks for number in group]


def paired(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    names: Sequence[str | None],
    sources: Callable[[Tensor], Collection[str]],
    added: Collection[Tensor],
    strict: bool,
) -> Mapping[str, Any]:
    """The saved state dict, renumbered for this optimizer's parameters.

    `names` says under which name each saved parameter was stored, and `sources` from which names
    a parameter is being loaded. Where either is unknown, the two lists are paired by position.
    The `added` parameters were not saved at all. Groups that cannot be paired are left for the
    optimizer to refuse.
    """
    if len(_sizes(saved) or ()) != len(optimizer.param_groups):
        return saved
    name_of, picks = dict(enumerate(names)), []
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"]):
        numbers = {name_of.get(number): number for number in saved_group["params"]}
        found = {
            p: numbers[name] for p in group["params"] for name in sources(p) if name in numbers
        }
        taken = set(found.values())
        ours = [each for each in group["params"] if each not in found and each not in added]
        theirs = [number for number in saved_group["params"] if number not in taken]
        if len(ours) != len(theirs) and (strict or ours):
            return saved
        for each, number in zip(ours, theirs):
            if sources(each) and name_of.get(number) is not None:
                raise ValueError(
                    f"an optimizer has {min(sources(each))} where the saved one had "
                    f"{name_of[number]}; give it the parameters, groups and order that it had."
                )
            found[each] = number
        picks.append([found.get(each) for each in group["params"]])
    return renumbered(saved, picks)


def _sizes(state_dict: Any) -> list[int] | None:
    """How many parameters each group has, or None if this is no optimizer's state."""
    try:
        sizes = [len(group["params"]) for group in state_dict["param_groups"]]
        return sizes if isinstance(state_dict["state"], Mapping) else None
    except (KeyError, TypeError):
        return None

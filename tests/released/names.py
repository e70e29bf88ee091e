"""The public names with their signatures, and what it takes for a call to keep its meaning."""

import inspect
from functools import reduce
from inspect import Parameter

import numpy as np

import autodist as ad

NAMESPACES = [
    "autograd",
    "capture",
    "checkpoint",
    "data",
    "debug",
    "linalg",
    "nn",
    "nn.functional",
    "nn.init",
    "nn.utils",
    "ops",
    "optim",
    "optim.lr_scheduler",
    "parallel",
    "testing",
]
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
WHERE = {"mesh", "placements", "device", "stop_gradient"}
"""What `**where` took."""
STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def look_up(name):
    """The object at a dotted name under `ad`."""
    return reduce(getattr, name.split("."), ad)


def literal(value):
    """A default as Python source. One that has no literal is known by its name."""
    if value is None or isinstance(value, int | float | str | tuple):
        return value
    if isinstance(value, np.dtype):
        return value.name
    return getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)


def signature_of(value):
    """The signature without annotations, and with defaults as literals."""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else literal(each.default),
        )
        for each in inspect.signature(value).parameters.values()
    ]
    return inspect.Signature(parameters)


def parsed(text):
    """The signature that prints as `text`."""
    return inspect.signature(eval(f"lambda {text[1:-1]}: None", {"inf": np.inf}))


def broken_calls(old, new, respelt=()):
    """How calls that fit `old` would fail, or mean something else, under `new`.

    `respelt` names the parameters whose default is written differently and means the same.
    """
    by_position = [each for each in new.parameters.values() if each.kind in POSITIONAL]
    by_name = {name: each for name, each in new.parameters.items() if each.kind in NAMED}
    kinds, faults, served = {each.kind for each in new.parameters.values()}, [], set()
    for position, was in enumerate(old.parameters.values()):
        if was.kind in STARRED:
            # The stateless layers' `forward(*inputs)` took only their function's own inputs.
            spelt_out = str(was) == "**where" and by_name.keys() >= WHERE
            if was.kind not in kinds and str(was) != "*inputs" and not spelt_out:
                faults.append(f"{was} is gone")
            continue
        matches = []
        if was.kind in POSITIONAL:
            if position < len(by_position):
                matches.append(by_position[position])
            elif Parameter.VAR_POSITIONAL not in kinds:
                faults.append(f"{was.name} can no longer be given by position")
        if was.kind in NAMED:
            if was.name in by_name:
                matches.append(by_name[was.name])
            elif Parameter.VAR_KEYWORD not in kinds:
                faults.append(f"{was.name} can no longer be given by name")
        if len({each.name for each in matches}) > 1:
            faults.append(f"{matches[0].name} has taken the position of {was.name}")
        for now in matches[:1]:
            served.add(now.name)
            if was.default is not was.empty and was.name not in respelt:
                if now.default is now.empty:
                    faults.append(f"{was.name} has lost its default")
                elif now.default != was.default:
                    faults.append(f"{was.name} defaults to {now.default!r}, not {was.default!r}")
    if not any(each.kind in STARRED for each in old.parameters.values()):
        faults += [
            f"{name} is new and has no default"
            for name, each in new.parameters.items()
            if name not in served and each.kind not in STARRED and each.default is each.empty
        ]
    return faults

"""Contexts that turn a quiet surprise into an error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from autodist.backend import backend_for
from autodist.comm.site import short_site, user_site
from autodist.core.context import current, observing
from autodist.core.dispatch import OPS
from autodist.core.move import CommEvent
from autodist.core.node import Node, Outlet
from autodist.core.resolve import Step
from autodist.core.tensor import Tensor
from autodist.layout.dtypes import is_inexact


@contextmanager
def no_implicit_comm() -> Iterator[None]:
    """Inside, an op that would reshard an operand raises before it sends anything.

    Still allowed: `reshard`, reading a value, the reduction of a 0-d result, the plans of
    `parallel`, and backward, whose moves follow from the forward layouts.
    """

    def refuse(event: CommEvent) -> None:
        hidden = event.op in OPS and event.op not in ("reshard", "from_local")
        if hidden and event.source.shape and not current().modes.in_backward:
            raise RuntimeError(
                f"no_implicit_comm: {event.op} at {short_site(user_site())} needs a hidden "
                f"{event.name}, to bring {event.source} to {list(event.target.placements or ())}; "
                "reshard that operand yourself, or lay the operands out alike."
            )

    with observing(comm_observers=[refuse, *current().comm_observers]):
        yield


@contextmanager
def detect_anomaly() -> Iterator[None]:
    """Inside, the first op or gradient that gives a NaN raises, on the rank that holds it.

    The error names the op, the rank and the forward line. Every result is scanned, so it is slow.
    """
    context = current()

    def after_op(step: Step, operands: Sequence[Any], outputs: Sequence[Tensor]) -> None:
        site = user_site()
        for node in filter(None, (x._node for x in outputs)):
            (node.parents[0] if isinstance(node, Outlet) else node).site = site  # type: ignore[union-attr]
        # A VJP may mask a NaN of its own making, so in backward only its results are judged.
        if not context.modes.in_backward and (place := _first_nan(outputs)):
            cause = "; an operand had one already" if _first_nan(operands) else ""
            raise FloatingPointError(
                f"detect_anomaly: {step.op.name} gave a NaN on rank {context.rank}, {place}, at "
                f"{short_site(site)}{cause}."
            )

    def after_node(node: Node, gradients: Sequence[Any]) -> None:
        if place := _first_nan(gradients):
            site = getattr(node, "site", None)
            line = f"at {short_site(site)}" if site else "outside detect_anomaly()"
            raise FloatingPointError(
                f"detect_anomaly: the gradient of {node.name} has a NaN on rank {context.rank}, "
                f"{place}; the forward op ran {line}."
            )

    with observing(
        op_observers=[*context.op_observers, after_op],
        gradient_observers=[*context.gradient_observers, after_node],
    ):
        yield


def _first_nan(values: Sequence[Any]) -> str | None:
    for x in values:
        if not isinstance(x, Tensor) or x._data is None or x.device == "meta":
            continue
        if is_inexact(x.dtype) and (nans := np.isnan(backend_for(x.device).to_host(x._data))).any():
            local = np.argwhere(nans)[0]
            index = [int(i) + span.start for i, span in zip(local, x.local_slices)]
            return f"at index {index} of {x._spec}"
    return None

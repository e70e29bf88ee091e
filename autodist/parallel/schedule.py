"""Orders a pipeline's work. Pure: every rank reaches the same order."""

from collections import deque
from functools import lru_cache
from typing import Literal, NamedTuple


class Action(NamedTuple):
    """A pass through a stage, or a transfer between `stage` and the one after it."""

    kind: Literal["forward", "backward", "activations", "gradients"]
    stage: int
    microbatch: int


@lru_cache(maxsize=64)
def global_order(stages: int, microbatches: int, schedule: str) -> tuple[Action, ...]:
    """One order of all actions that agrees with each stage's own.

    Every rank walks all of it. Other stages' passes have no buffers there and never wait, so the
    stages run at the same time and meet only at their transfers.
    """
    queues = [deque(_own_order(stage, stages, microbatches, schedule)) for stage in range(stages)]
    order = []
    while any(queues):
        for stage, queue in enumerate(queues):
            if queue and queue[0].kind in ("forward", "backward"):
                order.append(queue.popleft())
            elif queue and queue[0].stage == stage and queue[0] == queues[stage + 1][0]:
                queues[stage + 1].popleft()
                order.append(queue.popleft())
    return tuple(order)


def _own_order(stage: int, stages: int, microbatches: int, schedule: str) -> list[Action]:
    ahead = microbatches if schedule == "gpipe" else min(stages - stage, microbatches)
    first, last = stage == 0, stage == stages - 1

    def arrive(microbatch: int) -> list[Action]:
        return [] if first else [Action("activations", stage - 1, microbatch)]

    def forward(microbatch: int) -> list[Action]:
        leave = [] if last else [Action("activations", stage, microbatch)]
        return [Action("forward", stage, microbatch), *leave]

    order = [action for index in range(ahead) for action in arrive(index) + forward(index)]
    for index in range(microbatches):
        more = index + ahead < microbatches
        order += [] if last else [Action("gradients", stage, index)]
        order.append(Action("backward", stage, index))
        # The stage before sends its next activations and only then asks for these gradients.
        order += arrive(index + ahead) if more else []
        order += [] if first else [Action("gradients", stage - 1, index)]
        order += forward(index + ahead) if more else []
    return order

"""A line search for the strong Wolfe conditions, which brackets a step and then narrows in on it.

It follows algorithms 3.5 and 3.6 of Nocedal and Wright's Numerical Optimization, with PyTorch's
constants and safeguards, so that both try the same steps.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_RESOLUTION = 1e-9
"""The search ends once no weight differs by this much between the ends of the bracket."""


class Trial(NamedTuple):
    """What is found `step` along the line. `slope` is the loss's derivative along it."""

    step: float
    loss: float
    slope: float
    grad: Any


def strong_wolfe(
    attempt: Callable[[float], Trial], start: Trial, step: float, reach: float, retries: int
) -> Trial:
    """The best trial found, from a first one at `step` and at most `retries` more.

    `start` is the trial at 0, and `reach` is the most that a step of 1 changes a weight.
    """

    def falls_enough(trial: Trial) -> bool:
        return trial.loss <= start.loss + _DECREASE * trial.step * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    used, before, trial = 0, start, attempt(step)
    while True:
        if used >= retries:
            return trial if trial.loss < start.loss else start
        if not falls_enough(trial) or (used > 1 and trial.loss >= before.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        nearest = trial.step + 0.01 * (trial.step - before.step)
        before, trial = trial, attempt(_cubic_minimum(before, trial, nearest, 10 * trial.step))
        used += 1

    best, other = (trial, before) if trial.loss < before.loss else (before, trial)
    was_near_an_end = False
    while used < retries and abs(best.step - other.step) * reach >= _RESOLUTION:
        left, right = sorted((best.step, other.step))
        step, margin = _cubic_minimum(best, other, left, right), 0.1 * (right - left)
        is_near_an_end = min(step - left, right - step) < margin
        # A step near an end hardly shrinks the bracket, so two in a row are not allowed.
        if is_near_an_end and (was_near_an_end or step in (left, right)):
            step = right - margin if right - step < step - left else left + margin
            is_near_an_end = False
        was_near_an_end, trial, used = is_near_an_end, attempt(step), used + 1
        if not falls_enough(trial) or trial.loss >= best.loss:
            best, other = (trial, best) if trial.loss < best.loss else (best, trial)
        elif is_flat(trial):
            return trial
        elif trial.slope * (other.step - best.step) >= 0:
            best, other = trial, best
        else:
            best = trial
    return best


def _cubic_minimum(a: Trial, b: Trial, left: float, right: float) -> float:
    """Where, in [left, right], the cubic through two trials is least; the middle if nowhere."""
    a, b = (a, b) if a.step <= b.step else (b, a)
    width, middle = b.step - a.step, (left + right) / 2
    if not width:
        return middle
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
    discriminant = bend * bend - a.slope * b.slope
    if not 0 <= discriminant < math.inf:
        return middle
    root = math.sqrt(discriminant)
    if not (divisor := b.slope - a.slope + 2 * root):
        return middle
    return min(max(b.step - width * (b.slope + root - bend) / divisor, left), right)

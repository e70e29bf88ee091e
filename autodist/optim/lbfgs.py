"""Limited-memory BFGS. Its vectors stay cut as the gradients are, and only numbers are shared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np

from autodist.core.host_data import host_array
from autodist.core.modes import no_grad
from autodist.core.tensor import Tensor, in_agreed_order
from autodist.ops import zeros_like
from autodist.ops.distributed.placing import clone, laid_as
from autodist.optim.deciding import Space, Vector, deciders
from autodist.optim.layouts import reduced_gradients, set_weights, step_spec
from autodist.optim.line_search import Trial, strong_wolfe
from autodist.optim.optimizer import Group, Params, params_of
from autodist.optim.stepper import MASTER, Stepper, has_master, master_of, moved, widened
from autodist.spellings.modes import enable_grad

T = TypeVar("T")
_VECTORS, _HISTORIES = ("d", "prev_flat_grad"), ("old_dirs", "old_stps")
_NUMBERS = ("func_evals", "n_iter", "t", "H_diag", "ro")


class LBFGS(Stepper):
    """Limited-memory BFGS, as in PyTorch. It takes one group of parameters, on any mix of meshes.

    A step runs up to `max_iter` iterations, and ends early after `max_eval` calls of the closure,
    or once the gradient or the progress is within its tolerance. All ranks decide that alike.

    >>> import autodist as ad
    >>> w = ad.nn.Parameter([0.0, 0.0])
    >>> optimizer = ad.optim.LBFGS([w], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = (1 - w[0]) ** 2 + (2 * w[0] - w[1]) ** 2
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), w.numpy().round(2).tolist()
    (1.0, [1.0, 2.0])
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
        *,
        master_weights: bool = False,
    ) -> None:
        options = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, options, master_weights=master_weights)

    def add_param_group(self, param_group: Group) -> None:
        """Takes the one group. A second is refused, since all parameters form one vector."""
        if self.param_groups:
            raise ValueError("LBFGS: got a second group of parameters; give all of them in one.")
        super().add_param_group(param_group)

    @no_grad()
    def step(self, closure: Callable[[], T]) -> T:  # type: ignore[override]
        """Iterates, and returns the first loss. Every rank must call it.

        `closure` clears the gradients, computes the loss, calls backward and returns the loss.
        """
        if not callable(closure):
            raise TypeError(f"LBFGS.step: got {closure!r}; pass a function that gives the loss.")
        run = _Run(self, closure)
        run.iterate()
        return run.first_loss

    def _moments(self, group: Group) -> Sequence[str]:
        return _VECTORS

    def _check(self, group: Group) -> None:
        # A negative tolerance is the usual way to turn it off.
        super()._check({key: x for key, x in group.items() if not key.startswith("tolerance")})
        self._refuse_complex(group)
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise ValueError(
                f'LBFGS: line_search_fn is {group["line_search_fn"]!r}; use "strong_wolfe" or None.'
            )
        if group["history_size"] < 1:
            raise ValueError("LBFGS: history_size is 0; it must be positive.")
        if group.get("maximize"):
            raise NotImplementedError("LBFGS: maximize is not supported; negate the loss.")

    def _in_own_order(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """Also splits PyTorch's state, which has flat vectors under the first parameter."""
        numbers = state_dict["param_groups"][0]["params"]
        flat = state_dict["state"].get(numbers[0], {})
        if "step" not in flat and "n_iter" in flat:
            entries = _split(flat, params_of(self)) if flat["n_iter"] else []
            return {**state_dict, "state": dict(zip(numbers, entries))}
        return super()._in_own_order(state_dict)


@dataclass
class _Memory:
    """What lasts from one iteration to the next, under the names of PyTorch's state."""

    d: Vector
    """The last direction, along which a step of `t` was taken."""
    prev_flat_grad: Vector
    old_dirs: list[Vector] = field(default_factory=list)
    """How the gradient changed in each of the remembered moves, `old_stps`."""
    old_stps: list[Vector] = field(default_factory=list)
    ro: list[float] = field(default_factory=list)
    """One over the product of each change and its move."""
    H_diag: float = 1.0
    t: float = 0.0
    n_iter: int = 0
    func_evals: int = 0


class _Run:
    """One step: the closure, the place that has been reached, and the loss and gradient there."""

    def __init__(self, optimizer: LBFGS, closure: Callable[[], Any]) -> None:
        self._closure = enable_grad()(closure)
        (self._group,) = optimizer.param_groups
        self._params = in_agreed_order(self._group["params"])
        if any(each.device == "meta" for each in self._params):
            raise RuntimeError(
                'LBFGS.step: its course depends on values, which the "meta" device lacks; use '
                "another optimizer in a dry run."
            )
        self.first_loss, self._evaluations = self._closure(), 1
        self._states = [optimizer._state_of(p, step_spec(p), _VECTORS) for p in self._params]
        ranks = deciders([*self._params, self.first_loss])
        self._space = Space("LBFGS.step", ranks, list(map(step_spec, self._params)))
        self._loss, self._grad = self._space.number(self.first_loss), self._gradient()
        self._memory = _recalled(self._states)

    def iterate(self) -> None:
        group, space, memory = self._group, self._space, self._memory
        tolerance = group["tolerance_change"]
        for iteration in range(1, group["max_iter"] + 1):
            if space.largest_size(self._grad) <= group["tolerance_grad"]:
                break
            self._choose_direction()
            slope, loss_before = space.dot(self._grad, memory.d), self._loss
            if slope > -tolerance:
                break
            reach, is_last = space.largest_size(memory.d), iteration == group["max_iter"]
            self._advance(slope, reach, is_last)
            if is_last or self._evaluations >= group["max_eval"]:
                break
            if reach * abs(memory.t) <= tolerance or abs(self._loss - loss_before) < tolerance:
                break
        memory.func_evals += self._evaluations
        _store(memory, self._states)

    def _choose_direction(self) -> None:
        """Sets the direction, by the two-loop recursion, and the first step to try along it."""
        memory, space = self._memory, self._space
        if memory.n_iter:
            self._remember(_added(self._grad, -1, memory.prev_flat_grad))
        history = list(zip(memory.old_dirs, memory.old_stps, memory.ro))
        direction, shares = _scaled(-1, self._grad), []
        for change, move, inverse in reversed(history):
            shares.append(inverse * space.dot(move, direction))
            direction = _added(direction, -shares[-1], change)
        direction = _scaled(memory.H_diag, direction)
        for (change, move, inverse), share in zip(history, reversed(shares)):
            direction = _added(direction, share - inverse * space.dot(change, direction), move)
        memory.d, memory.prev_flat_grad, memory.t = direction, self._grad, float(self._group["lr"])
        if not memory.n_iter:
            memory.t /= max(1, space.sum_of_sizes(self._grad))
        memory.n_iter += 1

    def _remember(self, change: Vector) -> None:
        """Adds the last move to the history, if the loss curved upwards along it."""
        memory, size = self._memory, self._group["history_size"]
        move = _scaled(memory.t, memory.d)
        if (curvature := self._space.dot(change, move)) > 1e-10:
            memory.old_dirs = [*memory.old_dirs, change][-size:]
            memory.old_stps = [*memory.old_stps, move][-size:]
            memory.ro = [*memory.ro, 1 / curvature][-size:]
            memory.H_diag = curvature / self._space.dot(change, change)

    def _advance(self, slope: float, reach: float, is_last: bool) -> None:
        """Moves the parameters along the direction."""
        memory, group = self._memory, self._group
        origin = []
        for each, state in zip(self._params, self._states):
            weight = clone(laid_as(each, step_spec(each)))
            origin.append(master_of(weight, state) if has_master(each, group) else widened(weight))

        def attempt(step: float) -> Trial:
            self._move_to(_added(origin, step, memory.d))
            loss, grad = self._evaluated()
            return Trial(step, loss, self._space.dot(grad, memory.d), grad)

        if group["line_search_fn"] is not None:
            start = Trial(0.0, self._loss, slope, self._grad)
            retries = group["max_eval"] - self._evaluations
            found = strong_wolfe(attempt, start, memory.t, reach, retries)
            memory.t, self._loss, self._grad = found.step, found.loss, found.grad
        self._move_to(_added(origin, memory.t, memory.d))
        if group["line_search_fn"] is None and not is_last:
            self._loss, self._grad = self._evaluated()

    def _move_to(self, weights: Vector) -> None:
        for state, weight in zip(self._states, weights):
            if MASTER in state:
                state[MASTER] = weight
        set_weights(self._params, weights)

    def _evaluated(self) -> tuple[float, Vector]:
        self._evaluations += 1
        return self._space.number(self._closure()), self._gradient()

    def _gradient(self) -> Vector:
        grads = reduced_gradients(self._params)
        # Copies, since the closure may write into the gradients.
        return [
            clone(widened(grads[each])) if each in grads else zeros_like(state["d"])
            for each, state in zip(self._params, self._states)
        ]


def _scaled(factor: float, a: Vector) -> Vector:
    return [factor * x for x in a]


def _added(a: Vector, factor: float, b: Vector) -> Vector:
    return [x + factor * y for x, y in zip(a, b)]


def _recalled(states: Sequence[Mapping[str, Any]]) -> _Memory:
    """The memory in the parameters' states. It starts afresh if one of them has none."""
    memory = _Memory([s["d"] for s in states], [s["prev_flat_grad"] for s in states])
    if len({state["step"] for state in states}) == 1 and "n_iter" in states[0]:
        vars(memory).update({name: states[0][name] for name in _NUMBERS})
        for name in _HISTORIES:
            by_param = [[moved(x, state["d"]._spec) for x in state[name]] for state in states]
            setattr(memory, name, list(map(list, zip(*by_param))))
    return memory


def _store(memory: _Memory, states: Sequence[dict[str, Any]]) -> None:
    """Each parameter's state has its own part of every vector, and all of the numbers."""
    fields = vars(memory)
    for index, state in enumerate(states):
        state.update({name: fields[name] for name in _NUMBERS}, step=memory.n_iter)
        state.update({name: fields[name][index] for name in _VECTORS})
        state.update({name: [each[index] for each in fields[name]] for name in _HISTORIES})


def _split(flat: Mapping[str, Any], params: Sequence[Tensor]) -> list[dict[str, Any]]:
    ends = np.cumsum([each.size for each in params])

    def parts(vector: Any) -> Any:
        if len(vector) != ends[-1]:
            raise ValueError(
                f"LBFGS.load_state_dict: the saved vectors have {len(vector)} elements and the "
                f"parameters have {ends[-1]}; give the optimizer the same parameters."
            )
        pieces = np.split(host_array(vector), ends[:-1])
        return [piece.reshape(each.shape) for piece, each in zip(pieces, params)]

    memory = _Memory(*(parts(flat[name]) for name in _VECTORS))
    memory.old_dirs, memory.old_stps = (list(map(parts, flat[name])) for name in _HISTORIES)
    memory.ro, memory.H_diag = list(map(float, flat["ro"])), float(flat["H_diag"])
    memory.t, memory.n_iter, memory.func_evals = (
        float(flat["t"]),
        flat["n_iter"],
        flat["func_evals"],
    )
    entries: list[dict[str, Any]] = [{} for _ in params]
    _store(memory, entries)
    return entries

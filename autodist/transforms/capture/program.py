"""A captured function, with the tensors that it reads."""

import copy
import os
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

from autodist.core.context import Context, current, setting
from autodist.core.tensor import Tensor
from autodist.core.trees import TENSOR, flatten, sketch, unflatten
from autodist.ops.array.views import as_view
from autodist.ops.distributed.placing import clone
from autodist.transforms.capture import files
from autodist.transforms.capture.graph import Graph, Value
from autodist.transforms.capture.redispatch import redispatch
from autodist.transforms.capture.replay import Replay
from autodist.transforms.capture.text import Listing
from autodist.transforms.capture.tracing import trace


class Program:
    """A function traced for one signature. Get one from `to_static(fn).program(*args)`.

    Call it as the function was called. Printed, it shows each value's layout and each collective.

    >>> import autodist as ad
    >>> def main():
    ...     x = ad.ones((4, 3), mesh=ad.init_mesh(dp=2), placements=[ad.Shard(0)])
    ...     return str(ad.to_static(lambda x: ad.tanh(x).sum()).program(x))
    >>> print(ad.testing.simulate(main, 2)[0])  # doctest: +ELLIPSIS
    program <lambda>:
      mesh0 = ProcessMesh(dp=2, ranks=[0, 1]...)
      %0: float32[4, 3] [Shard(0)] = input
      %1: float32[4, 3] [Shard(0)] = tanh(%0)
      %2: float32[] [Replicate()] = sum(%1, axes=(0, 1), keepdims=False)  # all_reduce over dp
      return %2
    """

    def __init__(self, graph: Graph, tensors: Sequence[Tensor]) -> None:
        self._graph, self._tensors = graph, list(tensors)
        first = len(graph.body.arguments) - len(tensors)
        self._captured = list(zip(graph.body.arguments[first:], tensors))
        self._replays: WeakKeyDictionary[Context, dict[bool, Replay]] = WeakKeyDictionary()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        graph, context = self._graph, current()
        given: list[Tensor] = []
        keywords = graph.inputs.children[1].label
        if kwargs.keys() == set(keywords):
            kwargs = {name: kwargs[name] for name in keywords}
        tree = flatten((args, kwargs), given)
        if tree != graph.inputs:
            raise TypeError(
                f"program {graph.name}: got the arguments {sketch(tree)!r}, but it was traced for "
                f"{sketch(graph.inputs)!r}; only the values of tensors may differ."
            )
        for position, (value, x) in enumerate(zip(graph.body.arguments, given + self._tensors)):
            _check(graph.name, position, value, x, context.modes.grad_enabled)
        return self._run(self._replay(context), given)

    def parameters(self) -> Iterator[Tensor]:
        """The captured tensors that need gradients."""
        return (x for x in self._tensors if x.requires_grad)

    def state_dict(self) -> dict[str, Tensor]:
        """The captured tensors themselves, by name. The program sees changes to them."""
        return {value.name: x for value, x in self._captured}

    def clone(self) -> "Program":
        """The same program with its own copy of each captured tensor."""
        return Program(self._graph, copy.deepcopy(self._tensors))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program and its tensors into the directory `path`. Every rank must call it."""
        files.save(path, self._graph, self.state_dict())

    def __repr__(self) -> str:
        return str(Listing(self._graph))

    def _fits(self) -> bool:
        """Whether the captured tensors still have the types that they were traced with."""
        for value, x in self._captured:
            if x._spec is not value.spec or (x._node is None) is value.needs_grad:
                return False
        return True

    def _replay(self, context: Context) -> Replay:
        replays, taping = self._replays.setdefault(context, {}), context.modes.grad_enabled
        return replays.get(taping) or replays.setdefault(taping, Replay(self._graph.body, taping))

    def _run(self, replay: Replay, given: list[Tensor]) -> Any:
        graph, arguments = self._graph, given + self._tensors
        for position in graph.written:
            if sum(x is arguments[position] for x in arguments) > 1:
                raise ValueError(
                    f"program {graph.name}: it changes a tensor in place that it also gets under "
                    "another name, where the change would not show; pass a clone()."
                )
        if current().modes.interpreters:  # a replay would go around them
            results = redispatch(graph.body, {}, *arguments)
            results = [clone(y) if id(y) in map(id, arguments) else y for y in results]
        else:
            results = replay.run(arguments)
        if True in graph.views:
            for x in compress(results, graph.views):
                as_view(x)
        if graph.written:
            for position, new in zip(graph.written, results[len(graph.views) :]):
                arguments[position]._become(new)
                arguments[position]._join(new._node)
        return results[0] if graph.outputs is TENSOR else unflatten(graph.outputs, iter(results))


def _check(name: str, position: int, value: Value, x: Tensor, taping: bool) -> None:
    what = f"tensor {value.name!r}" if value.name else f"input {position}"
    if x._spec is not value.spec:
        actual, traced = (f"{s} on {s.mesh or s.device}" for s in (x._spec, value.spec) if s)
        raise ValueError(
            f"program {name}: {what} is {actual}, but it was traced as {traced}; cast or reshard "
            "it, or call the to_static function, which traces again."
        )
    if taping and x.requires_grad and not value.needs_grad:
        raise ValueError(
            f"program {name}: {what} needs a gradient, but it was traced with stop_gradient=True; "
            "detach it, or trace the function with a tensor that needs one."
        )


def load_program(path: str | os.PathLike[str]) -> Program:
    """The program that `Program.save` wrote into the directory `path`. It needs no source code.

    Its meshes must fit this world. Each rank reads the files, and nothing is sent.
    """
    graph, tensors = files.load(path)
    inputs = graph.body.arguments[: len(graph.body.arguments) - len(tensors)]
    names = {id(x): name for name, x in tensors.items()}
    # Tracing it once more checks every op against its rule, and plans it for this rank.
    with files.reading(path), setting(grad_enabled=True):
        stored = Program(graph, list(tensors.values()))
        return Program(*trace(stored, graph.name, graph.inputs, inputs, names))

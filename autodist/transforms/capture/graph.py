"""What a trace records: instructions on typed values, in nested regions. Never changed later."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from autodist.core.dispatch import Op
from autodist.core.trees import Tree
from autodist.layout.spec import Spec

MAX_DEPTH = 16
"""How deep `while_loop` and `cond` may nest in a program."""


@dataclass(eq=False)
class Value:
    """The result of an instruction, or the argument of a region.

    Attributes:
        spec: None for a number of the random stream, and for a variable that nothing assigns.
        needs_grad: Whether it may need a gradient; after a loop or a `cond`, data can decide.
        optional: Whether it may be a loop variable that has not been assigned yet.
        name: A loop variable's, or a captured tensor's.
    """

    spec: Spec | None
    needs_grad: bool = False
    optional: bool = False
    name: str = ""


@dataclass(eq=False)
class Instruction:
    """An op, a "while_loop", a "cond", a call of "python", or one of the `BUILTINS`.

    Attributes:
        operands: Values, scalars and None.
        taped: False if it ran inside `no_grad`.
        regions: A loop's test and body, or the two branches. They may read enclosing values.
        collectives: What this rank's plan sends, for printing.
    """

    kind: Op | str
    operands: list[Any]
    results: list[Value]
    attrs: dict[str, Any] = field(default_factory=dict)
    taped: bool = True
    regions: list["Region"] = field(default_factory=list)
    collectives: list[str] = field(default_factory=list)

    def reads(self) -> Iterator[Value]:
        """The values that it or its regions use."""
        yield from (each for each in self.operands if isinstance(each, Value))
        for region in self.regions:
            for instruction in region.instructions:
                yield from instruction.reads()
            yield from region.results


@dataclass(eq=False)
class Region:
    arguments: list[Value] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)

    def values(self) -> Iterator[Value]:
        """All that it and its regions define, in the order in which they are numbered."""
        yield from self.arguments
        for instruction in self.instructions:
            yield from instruction.results
            for region in instruction.regions:
                yield from region.values()

    def numbers(self) -> dict[Value, int]:
        return {value: number for number, value in enumerate(self.values())}


@dataclass(eq=False)
class Graph:
    """A whole function.

    Attributes:
        body: Its arguments are the tensors of `inputs`, then the captured ones. Its results are
            the tensors of `outputs`, then the new value of each argument in `written`.
        inputs: The structure of `(args, kwargs)`.
        views: For each output, whether assigning into it is refused.
        written: The positions of the arguments that the function changes in place.
    """

    name: str
    body: Region
    inputs: Tree
    outputs: Tree
    views: list[bool]
    written: list[int]

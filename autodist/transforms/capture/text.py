"""Prints a graph."""

from collections.abc import Iterator, Sequence
from typing import Any

from autodist.core.dispatch import Op
from autodist.transforms.capture.graph import Graph, Instruction, Region, Value

_TITLES = {"while_loop": ("test", "body"), "cond": ("then", "else")}


class Listing:
    """One line for each value, with its layout, and each collective as a comment."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._numbers = graph, graph.body.numbers()
        meshes = (value.spec.mesh for value in self._numbers if value.spec and value.spec.mesh)
        self._meshes = {mesh: f"mesh{i}" for i, mesh in enumerate(dict.fromkeys(meshes))}

    def __str__(self) -> str:
        graph, body = self._graph, self._graph.body
        outputs, changes = body.results[: len(graph.views)], body.results[len(graph.views) :]
        lines = [
            *(f"{name} = {mesh}" for mesh, name in self._meshes.items()),
            *self._arguments(body),
            *self._instructions(body),
            *(
                f"{self._operand(body.arguments[position])} <- {self._operand(value)}"
                for position, value in zip(graph.written, changes)
            ),
            f"return {self._operands(outputs)}",
        ]
        return "\n".join([f"program {graph.name}:", *(f"  {line}".rstrip() for line in lines)])

    def _arguments(self, region: Region) -> Iterator[str]:
        for value in region.arguments:
            yield f"{self._typed(value)} = " + (f"argument {value.name}" if value.name else "input")

    def _instructions(self, region: Region) -> Iterator[str]:
        for instruction in region.instructions:
            yield self._line(instruction)
            for title, inner in zip(_TITLES.get(str(instruction.kind), ()), instruction.regions):
                yield f"  {title}:"
                for line in (*self._arguments(inner), *self._instructions(inner)):
                    yield f"    {line}"
                yield f"    yield {self._operands(inner.results)}"

    def _line(self, instruction: Instruction) -> str:
        kind = instruction.kind
        attrs = [f"{k}={v!r}" for k, v in instruction.attrs.items() if k not in ("spec", "specs")]
        arguments = ", ".join([*map(self._operand, instruction.operands), *attrs])
        line = f"{kind.name if isinstance(kind, Op) else kind}({arguments})"
        if instruction.results:
            line = f"{', '.join(map(self._typed, instruction.results))} = {line}"
        return (
            f"{line}  # {'; '.join(instruction.collectives)}" if instruction.collectives else line
        )

    def _typed(self, value: Value) -> str:
        spec = value.spec
        if spec is None:
            return self._operand(value)
        mesh = f" on {self._meshes[spec.mesh]}" if spec.mesh and len(self._meshes) > 1 else ""
        gradient = " stop_gradient=False" if value.needs_grad else ""
        return f"{self._operand(value)}: {spec}{mesh}{gradient}"

    def _operand(self, operand: Any) -> str:
        return f"%{self._numbers[operand]}" if isinstance(operand, Value) else repr(operand)

    def _operands(self, operands: Sequence[Any]) -> str:
        return ", ".join(map(self._operand, operands))

"""How an op's dims relate: the data from which its shapes, errors and sharding follow."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from autodist.layout.mesh import Axes
from autodist.layout.placement import ReduceType
from autodist.layout.spec import Spec
from autodist.layout.split import Shape

Factor: TypeAlias = Hashable
Dims: TypeAlias = Sequence[Factor]
Window: TypeAlias = Callable[[range], range]


@dataclass(frozen=True)
class Signature:
    """Labels each dim with a factor, as einsum does. The label None means "needed whole".

    Dims with one factor have one length and are cut alike. A factor that an output lacks is
    reduced: cutting it leaves that output Partial. A scalar operand has no dims.

    Attributes:
        inputs: The factors of each operand.
        outputs: The factors of each output.
        shapes: The output shapes, where the factors' lengths do not give them.
        whole: Factors that may not be cut.
        reduce: How the parts of a reduced factor combine.
        addends: Operands, such as a bias, that are added to a sum and so must count once.
        windows: For (operand, dim), the range of that dim that is needed to compute a given
            range of the same factor in the first output. Slices, pads and halos stay cut this way.
        prefer: Mesh axes for factors, ahead of the operands' own.
        leader: An operand whose layout wins any disagreement.
        unequal: Factors whose dims are cut alike, but may differ in length.
        among: The factor whose ranks are the kernel's `team`.
    """

    inputs: Sequence[Dims]
    outputs: Sequence[Dims]
    shapes: Sequence[Shape] | None = None
    whole: Collection[Factor] = ()
    reduce: ReduceType = ReduceType.kRedSum
    addends: Collection[int] = ()
    windows: Mapping[tuple[int, int], Window] = field(default_factory=dict)
    prefer: Mapping[Factor, Axes] = field(default_factory=dict)
    leader: int | None = None
    unequal: Collection[Factor] = ()
    among: Factor = None

    def output_shapes(self, name: str, operands: Sequence[Spec | None]) -> Sequence[Shape]:
        """Checks that each factor has one length, and returns the shape of each output."""
        seen: dict[Factor, tuple[int, int, Shape]] = {}
        for position, (spec, factors) in enumerate(zip(operands, self.inputs)):
            if spec is None:
                continue
            for dim, (factor, length) in enumerate(zip(factors, spec.shape, strict=True)):
                if factor is None or factor in self.unequal or (position, dim) in self.windows:
                    continue
                known, known_dim, shape = seen.setdefault(factor, (length, dim, spec.shape))
                if known != length:
                    raise ValueError(
                        f"{name}: dim {known_dim} of shape {shape} has length {known}, but dim "
                        f"{dim} of shape {spec.shape} has length {length}; they must be equal."
                    )
        if self.shapes is not None:
            return self.shapes
        return [tuple(1 if f is None else seen[f][0] for f in dims) for dims in self.outputs]


class Start(NamedTuple):
    """Moves of all of an op's operands to `targets`, which reports say are for `what`."""

    what: str
    targets: Sequence[Spec]


class Placed(NamedTuple):
    """A rule's answer when it fixes the specs itself, as reshard and the creation ops do.

    With `starts` the op has no kernel: it starts those moves, and its result holds their `Flight`.
    The ranks along the axes `among` are the kernel's `team`. `factors` tells a search for plans how
    the dims relate.
    """

    inputs: Sequence[Spec | None]
    outputs: Sequence[Spec]
    starts: Start | None = None
    among: Axes = ()
    factors: Signature | None = None


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    """The shape that NumPy's broadcasting gives."""
    ndim = max(map(len, shapes), default=0)
    result = []
    for dim in range(-ndim, 0):
        lengths = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(lengths) > 1:
            raise ValueError(
                f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast; "
                f"at dim {dim} the lengths must be equal or 1."
            )
        result.append(lengths.pop() if lengths else 1)
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether `shape` can be stretched to `target`."""
    lengths = zip(shape[::-1], target[::-1])
    return len(shape) <= len(target) and all(own in (1, wanted) for own, wanted in lengths)


def broadcast_dims(shape: Shape, target: Shape) -> list[Factor]:
    """Labels the dims of `shape` by their position in `target`; a stretched dim gets None."""
    offset = len(target) - len(shape)
    return [dim if length == target[dim] else None for dim, length in enumerate(shape, offset)]

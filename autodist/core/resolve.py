"""Works out, once for each kind of call, what this rank does to run an op."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from autodist.backend import backend_for
from autodist.backend.base import Backend, Call, Frame, Kernel
from autodist.core.complex_vjps import complex_vjps
from autodist.core.context import Context
from autodist.core.decide import Decision, Token, decide, dtype_or_type, reference_kernel
from autodist.core.flight import Convoy
from autodist.core.move import Move, move_between
from autodist.core.op import Declaration, named_by
from autodist.core.tape import Recipe
from autodist.core.team import Team, Teamwork
from autodist.core.twins import shared
from autodist.layout import dtypes
from autodist.layout.spec import Spec
from autodist.layout.split import Box, box_shape
from autodist.plan.staging import Windows, stages_of


@shared
class Step:
    """An op resolved for one rank.

    Attributes:
        decision: What all ranks have in common.
        frame: This rank's boxes, or None if it computes nothing.
        moves: (operand, move) pairs that run before the kernel.
        kernel: From the operands' parts to the output's, or to a tuple of them.
        starts: In place of a kernel, the moves that it starts, or a kernel that trades.
        team: That of a kernel which takes one.
        closing: (output, move) pairs that reduce 0-d outputs.
        moved: The specs of those operands that the tape saves as moved, by position.
        recipe: How to tape the op, if any operand needs a gradient.
        expands: Whether the op's expansion must run in its place.
        plain: Whether it is a kernel and nothing else, taped on one node at most.
    """

    __slots__ = (
        *("attrs", "closing", "decision", "digest", "expands", "frame", "kernel", "moved", "moves"),
        *("needed", "op", "plain", "recipe", "single", "spec", "specs", "starts"),
        *("taped_specs", "team", "tokens"),
    )

    def __init__(
        self,
        context: Context,
        op: Declaration,
        tokens: tuple[Token, ...],
        attrs: Mapping[str, Any],
        needed: Sequence[bool],
    ) -> None:
        self.op, self.tokens, self.attrs = op, tokens, attrs
        decision = self.decision = decide(op, tokens, tuple(attrs.items()))
        self.digest = decision.digest
        placed = decision.signature is None
        self.specs = [s if s.shape or placed else s.reduced for s in decision.outputs]
        self.spec = self.specs[0]
        self.single = op.outputs == "out"
        self.moves: list[tuple[int, Move]] = []
        self.closing: list[tuple[int, Move]] = []
        self.starts: Convoy | Teamwork | None = None
        self.team: Team | None = None
        self.moved: dict[int, Spec] = {}
        self.kernel: Kernel | None = None
        self.frame: Frame | None = None
        if not self.spec.hollow:
            self._prepare(context, tokens, decision)

        names = op.operand_names(len(tokens))
        specs = [*decision.inputs, *self.specs]
        is_complex = any(needed) and any(spec and spec.dtype.kind == "c" for spec in specs)
        vjps = complex_vjps(op) if is_complex else op.vjp
        owners = {name for key in vjps for name in key.split()}
        self.expands = any(needed) and op.expansion is not None
        self.needed = [need and name in owners for need, name in zip(needed, names)]
        self.taped_specs = self.specs[: op.differentiable]
        self.recipe: Recipe | None = None
        if any(self.needed) and all(dtypes.is_inexact(spec.dtype) for spec in self.taped_specs):
            self.recipe = Recipe(op, vjps, attrs, specs, self.needed, decision.linear)
        joint = self.recipe is not None and len(self.taped_specs) != 1
        more = self.moves or self.moved or self.closing or joint or op.shared
        self.plain = self.kernel is not None and not more

    def _prepare(self, context: Context, tokens: Sequence[Token], decision: Decision) -> None:
        rank, name = context.rank, self.op.name
        if decision.starts is not None:
            what, targets = decision.starts
            pairs: Any = zip(decision.inputs, targets, strict=True)
            self.starts = Convoy([move_between(context, what, *pair) for pair in pairs])
            return
        boxes: list[Box] = []
        for position, (source, target) in enumerate(zip(tokens, decision.inputs)):
            if not isinstance(source, Spec) or target is None:
                boxes.append(())
                continue
            windows = _windows(decision, position, target)
            boxes.append((windows or target).box(rank))
            stays = source is target and windows is None
            stages = [] if stays else stages_of(source, target, rank, windows)
            if stages or (source.device, source.storage) != (target.device, target.storage):
                self.moves.append((position, Move(context, name, source, target, stages)))
            if windows is None and (source.layout, source.device) != (target.layout, target.device):
                self.moved[position] = target
        for position, (source, target) in enumerate(zip(decision.outputs, self.specs)):
            if source is not target:
                stages = stages_of(source, target, rank)
                self.closing.append((position, Move(context, name, source, target, stages)))
        if self.spec.holds(rank):
            frame = self.frame = Frame(
                tuple(spec.shape if spec else () for spec in decision.inputs),
                tuple(boxes),
                tuple(spec.shape for spec in decision.outputs),
                tuple(spec.box(rank) for spec in decision.outputs),
                decision.outputs[0].storage,
                box_shape(self.spec.box(rank)),
            )
            if not self.op.has_team:
                backend = backend_for(self.spec.device)
                self.kernel = _kernel(backend, self.op, self.attrs, tokens, decision, frame)
                return
            team = self.team = Team(name, decision, rank)
            kernel = _team_kernel(self.op, self.attrs, decision, frame)
            if team.size > 1:
                self.starts = Teamwork(team, kernel)
            else:
                self.kernel = partial(kernel, team)


def _windows(decision: Decision, position: int, target: Spec) -> Windows | None:
    """An operand's windows along the dims that are cut. Along the others it arrives whole."""
    signature, output = decision.signature, decision.outputs[0]
    if signature is None:
        return None
    by_dim = {
        dim: (signature.windows[position, dim], signature.outputs[0].index(factor))
        for dim, factor in enumerate(signature.inputs[position])
        if (position, dim) in signature.windows and target.layout.dims[dim]
    }

    def box(rank: int) -> Box:
        own, wanted = target.box(rank), output.box(rank)
        return tuple(
            by_dim[dim][0](wanted[by_dim[dim][1]]) if dim in by_dim else span
            for dim, span in enumerate(own)
        )

    return Windows(by_dim, box) if by_dim else None


def _kernel(
    backend: Backend,
    op: Declaration,
    attrs: Mapping[str, Any],
    tokens: Sequence[Token],
    decision: Decision,
    frame: Frame,
) -> Kernel:
    """The op's kernel on this device."""
    if backend.device == "meta":
        results, single = [spec.storage for spec in decision.outputs], op.outputs == "out"
        if (sharing := backend.fused(op.name, decision.compute)) is not None:
            return partial(sharing, frame=frame)
        blanks = list(zip(map(box_shape, frame.output_boxes), results))
        return lambda *_: (
            backend.empty(*blanks[0]) if single else [backend.empty(*b) for b in blanks]
        )

    stored = [
        spec.storage if spec else None if token is None else dtype_or_type(token)
        for spec, token in zip(decision.inputs, tokens)
    ]
    call = Call(stored, decision.compute, frame, attrs)
    own = backend.direct(op.name, call) or _with_casts(backend, op, call, tokens, decision)
    return own if isinstance(op.kernel, str) else backend.on_library(op.name, call, own, op.kernel)


def _with_casts(
    backend: Backend, op: Declaration, call: Call, tokens: Sequence[Token], decision: Decision
) -> Kernel:
    _, compute, frame, attrs = call
    results, single = [spec.storage for spec in decision.outputs], op.outputs == "out"
    given = decision.inputs if op.exact else [*decision.inputs, *decision.outputs]
    widened = any(spec and spec.storage != spec.dtype for spec in given)
    if widened or (backend.fused(op.name, compute) is None and not op.exact):
        compute = dtypes.accumulator(compute)
    available = {**attrs, "frame": frame}
    named, aside = zip(op.operand_names(len(tokens)), tokens), op.aside.split()
    scalars = any(not isinstance(token, Spec | None) for name, token in named if name not in aside)
    prepared = None if scalars else backend.prepared(op.name, compute, frame, attrs)
    if prepared is not None:
        kernel = prepared
    elif (fused := backend.fused(op.name, compute)) is not None:
        kernel = partial(fused, **named_by(fused, available))
    else:
        kernel = reference_kernel(backend.xp, op, available)
    casts = [i for i in decision.casts if (s := decision.inputs[i]) and s.storage != compute]
    asarray, result = backend.xp.asarray, results[0]
    if prepared is not None and not casts and set(results) == {compute}:
        return kernel
    narrows = any(dtypes.accumulator(each) != each for each in results)
    if single and not casts and not narrows:
        if _needs_no_wrapper(kernel, decision):
            return kernel
        return lambda *arrays: asarray(kernel(*arrays), result)

    def stored_as(array: Any, dtype: dtypes.DType) -> Any:
        return backend.in_dtype(asarray(array), dtype)

    finish = stored_as if narrows else asarray

    def run(*operands: Any) -> Any:
        arrays = list(operands)
        for position in casts:
            arrays[position] = backend.cast(arrays[position], compute)
        outputs = kernel(*arrays)
        return finish(outputs, result) if single else list(map(finish, outputs, results))

    return run


def _team_kernel(
    op: Declaration, attrs: Mapping[str, Any], decision: Decision, frame: Frame
) -> Kernel:
    assert callable(op.kernel)
    kernel = partial(op.kernel, **named_by(op.kernel, {**attrs, "frame": frame}))
    compute, results = decision.compute, [spec.storage for spec in decision.outputs]
    casts = [i for i in decision.casts if (s := decision.inputs[i]) and s.storage != compute]

    def run(team: Team, *operands: Any) -> list[Any]:
        arrays, cast = list(operands), team.backend.cast
        for position in casts:
            arrays[position] = cast(arrays[position], compute)
        pairs = zip(kernel(team, *arrays), results, strict=True)
        return list(starmap(team.backend.in_dtype, pairs))

    return run


def _needs_no_wrapper(kernel: Kernel, decision: Decision) -> bool:
    """Whether this is a ufunc that is sure to give an array, and one of the right dtype."""
    output, inputs = decision.outputs[0], decision.inputs
    if not (isinstance(kernel, np.ufunc) and output.shape and output.dtype.kind == "f"):
        return False
    # A Python scalar takes the array's dtype.
    alike = all(spec is None or spec.storage == output.storage for spec in inputs)
    return alike and f"{output.storage.char * len(inputs)}->{output.storage.char}" in kernel.types

"""The sweep's jobs: one op, forward and backward with a random upstream gradient."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import work
from ported import ported

OPS = Path(__file__).with_name("sweep_ops.py")


def both_ways(side: str, name: str, size: str) -> tuple[Callable[[], list[Any]], list[Any], Any]:
    """A function that gives the result and the gradients; its operands; its upstream gradient."""
    source = ported(OPS, side)
    op, data = source.OPS[name], source.Data(source.SIZES[size])
    operands = op.operands(data)
    leaves = [x for x in operands if x.requires_grad]
    upstream = data.fixed(*op.call(*operands).shape)

    def run() -> list[Any]:
        out = op.call(*operands)
        return [out, *source.torch.autograd.grad(out, leaves, upstream)]

    return run, operands, upstream


def op(side: str, name: str, size: str) -> work.Job:
    run, operands, upstream = both_ways(side, name, size)
    out, *grads = run()
    facts: dict[str, Any] = {"values": [work.magnitude(x) for x in (out, *grads)]}
    if side == "torch":
        import counting

        facts["flops"] = counting.flops(run)
        facts["traffic"] = counting.op_traffic(operands, out, upstream, grads)
    del out, grads
    return work.repeated(run, **facts)

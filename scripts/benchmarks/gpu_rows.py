"""What the benchmarks on one GPU share: a row each for autodist, eager PyTorch and torch.compile.

All rows start from the same weights and see the same batch, with bfloat16 autocast and a fused
AdamW. Each is printed as it ends. The run fails if the losses drift apart, or if cuDNN is refused.
"""

import argparse
import copy
import gc
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

ROWS = ("autodist", "eager", "torch.compile")
RATE, WARM_UP, DRIFT = 1e-4, 3, 0.02
Step = Callable[[], Any]


class Row(NamedTuple):
    seconds: float
    host_seconds: float
    losses: list[float]


def options(description: str | None, batch: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--batch", type=int, default=batch)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--profile", action="store_true", help="list each row's costliest kernels")
    parser.add_argument("--tiny", action="store_true", help="try the script out on a small model")
    parser.add_argument("--torch-device", default="cuda")
    args = parser.parse_args()
    if min(args.batch, args.steps) < 1:
        parser.error("--batch and --steps are 1 or more.")
    return args


def measure(step: Step, steps: int) -> Row:
    losses = [step().item() for _ in range(WARM_UP)]
    step_began = time.perf_counter()
    pending = [step()]
    host = time.perf_counter() - step_began  # the queue was empty, so no launch had to wait
    pending[0].item()
    began = time.perf_counter()
    pending += [step() for _ in range(steps)]
    pending[-1].item()  # a copy to the host waits for the optimizer's kernels too
    seconds = (time.perf_counter() - began) / steps
    return Row(seconds, host, losses + [x.item() for x in pending])


def kernels_of(step: Step) -> str:
    """PyTorch's profiler sees all kernels of the process, CuPy's too."""
    activities = torch.profiler.supported_activities()
    with torch.profiler.profile(activities=activities) as profile:
        step().item()
    return profile.key_averages().table(sort_by="self_device_time_total", row_limit=30)


def stepper(optimizer: Any, autocast: Callable[[], Any], loss: Step) -> Step:
    def step() -> Any:
        with autocast():
            value = loss()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step


def autodist_step(make: Callable[[], tuple[Any, Step]], weights: Mapping[str, Any]) -> Step:
    import autodist as ad  # the other rows can compile while it is still being built

    model, loss = make()
    if next(model.parameters()).device != "cuda":
        sys.exit("autodist is not on a GPU; `python -m autodist` says why.")
    model.load_state_dict({name: ad.to_tensor(x.numpy()) for name, x in weights.items()})
    optimizer = ad.optim.AdamW(model.parameters(), lr=RATE)
    return stepper(optimizer, lambda: ad.autocast("bfloat16"), loss)


def torch_step(model: Any, loss: Callable[..., Any], batch: Any, device: str) -> Step:
    model, batch = copy.deepcopy(model).to(device), [x.to(device) for x in batch]
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
    autocast = lambda: torch.autocast(device, torch.bfloat16)  # noqa: E731
    return stepper(optimizer, autocast, lambda: loss(model, *batch))


def give_memory_back() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        if "cupy" in sys.modules:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def compare(
    args: argparse.Namespace,
    ours: Callable[[], tuple[Any, Step]],
    model: torch.nn.Module,
    loss: Callable[..., Any],
    batch: Any,
    items: tuple[int, str],
) -> None:
    """`ours` makes autodist's model and what gives its loss. `items` is what one step takes in."""
    device, rows = args.torch_device, {}
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{name}, batch {args.batch}, bfloat16, PyTorch {torch.__version__}")
    makers = {
        "autodist": lambda: autodist_step(ours, model.state_dict()),
        "eager": lambda: torch_step(model, loss, batch, device),
        "torch.compile": lambda: torch_step(model, torch.compile(loss), batch, device),
    }
    for name in args.rows:
        row = rows[name] = measure(makers[name](), args.steps)
        print(
            f"{name:14} {items[0] / row.seconds:10,.0f} {items[1]}/s, {row.seconds * 1e3:.1f} ms a "
            f"step ({row.host_seconds * 1e3:.1f} ms of host time), "
            f"loss {row.losses[0]:.4f} to {row.losses[-1]:.4f}"
        )
        if name != "autodist" and "autodist" in rows:
            print(f"{'':14} autodist runs at {row.seconds / rows['autodist'].seconds:.2f} of that")
        give_memory_back()
    for name in args.rows if args.profile else ():  # last, since the profiler slows later launches
        step = makers[name]()
        step()
        print(f"\n{name}:\n{kernels_of(step)}")
        del step
        give_memory_back()
    check(rows)


def check(rows: Mapping[str, Row]) -> None:
    (first, wanted), *others = ((name, row.losses[: WARM_UP + 2]) for name, row in rows.items())
    for name, losses in others:
        if not np.allclose(losses, wanted, DRIFT, 0):
            sys.exit(f"the losses differ: {wanted} for {first}, against {losses} for {name}")
    if "autodist" in rows:
        from autodist.backend.cuda.vetoes import job

        if job.vetoed:
            sys.exit(f"cuDNN was not used for {' or '.join(sorted(job.vetoed))}.")

"""The command line of train.py, and the flags and messages that finetune.py shares with it."""

import argparse
import contextlib
import io
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import autodist as ad


def refuse(message: str) -> NoReturn:
    """Ends the job. Every rank sees the same mistake, and one says so."""
    sys.exit(f"{Path(sys.argv[0]).name}: {message}" if ad.get_rank() == 0 else 1)


def remark(text: str) -> None:
    """Says once, on standard error, what every rank has found."""
    if ad.get_rank() == 0:
        print(text, file=sys.stderr, flush=True)


def say(text: str) -> None:
    """Prints once a result that every rank has."""
    if ad.get_rank() == 0:
        print(text, flush=True)


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turns a failed import into the command that installs it."""
    try:
        yield
    except ImportError as missing:
        refuse(f"{missing}; run `pip install '.[{extra}]'` in the repository.")


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turns a fault in the user's files, which every rank is told of, into a message."""
    try:
        yield
    except (OSError, ValueError) as error:
        refuse(f"{what}: {error}")


def fixed(args: argparse.Namespace) -> str:
    """The flags that a resumed run must repeat. The saved state would overrule or misread them."""
    sizes = () if args.init else ("width", "heads", "layers")
    sizes += ("experts",) * bool(args.experts)
    flags = [f"--{name} {getattr(args, name)}" for name in ("context", "lr", *sizes)]
    return " ".join(flags + ["--init"] * bool(args.init))


def _can_hold_files(folder: Path) -> bool:
    """Whether the folder can be written, or made."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if os.path.lexists(each))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _are_one_file(first: Path | None, second: Path | None) -> bool:
    exist = all(path and os.path.isfile(path) for path in (first, second))
    return exist and os.path.samefile(first, second)


def within(kind: type, low: float, high: float = float("inf")) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) < high:
            below = f" and below {high}" if high < float("inf") else ""
            raise argparse.ArgumentTypeError(f"{text} is out of range; give {low} or more{below}")
        return kind(text)

    return number


def _warn_of_idle_ranks(args: argparse.Namespace, data_parallel: int) -> None:
    needed = data_parallel * (args.microbatches if args.pp > 1 else 1)
    if data_parallel > 1 and args.batch < needed:
        when = f" under --microbatches {args.microbatches}" if args.pp > 1 else ""
        remark(
            f"train.py: warning: --batch {args.batch} leaves some of the {data_parallel} "
            f"data-parallel ranks without a sequence{when}; give --batch {needed} or more."
        )


def machine(args: argparse.Namespace) -> ad.parallel.Machine | None:
    """The one that --machine names, with this job's ranks or those of --dry-run."""
    if not args.machine:
        return None
    with refusing(f"cannot use --machine {args.machine}"):
        return ad.parallel.Machine.preset(
            args.machine, vars(args).get("dry_run") or ad.get_world_size()
        )


def searched(args: argparse.Namespace, *problem: Any) -> ad.parallel.Strategy:
    """The strategy for --auto, which it also prints."""
    remark("Searching for a plan...")
    try:
        strategy = ad.parallel.search(*problem, machine=machine(args))
    except MemoryError as error:
        refuse(str(error))
    say(f"{strategy}\n\n{strategy.code()}")
    return strategy


def parsed(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the flags that `loop.Run` reads, and checks that the results can be written."""
    count = within(int, 1)
    add = parser.add_argument_group("in place of the plan's flags").add_argument
    add("--auto", action="store_true", help="search for the fastest plan that fits")
    add("--machine", metavar="NAME", help="a100-80gb or h100-80gb; None measures this one")
    add = parser.add_argument_group("logging and resuming").add_argument
    add("--log", type=Path, metavar="FILE", help="write a JSON line for each step of this run")
    add("--checkpoint", type=Path, metavar="DIR", help="save here, and resume from here")
    add("--save-every", type=count, default=100, metavar="N", help="steps between saves")
    lag = "steps that may run while a save is being written"
    add("--save-lag", type=within(int, 0), default=1, metavar="N", help=lag)
    add("--keep", type=count, metavar="N", help="keep this many saves, each in a folder of its own")
    add("--stop-after", type=count, metavar="N", help="save and exit after N steps of this run")

    with contextlib.ExitStack() as silence:
        if ad.get_rank() > 0:
            silence.enter_context(contextlib.redirect_stdout(io.StringIO()))
            silence.enter_context(contextlib.redirect_stderr(io.StringIO()))
        args = parser.parse_args()

    plan = ("tp", "sp", "pp", "ep", "cp", "microbatches", "schedule", "zero", "recompute")
    given = [name for name in plan if vars(args).get(name) != parser.get_default(name)]
    if args.auto and given:
        refuse(f"--auto chooses the plan; leave out --{given[0]}, or --auto.")
    if args.machine and not (args.auto or vars(args).get("dry_run")):
        refuse("--machine is what a plan is searched or timed for; add --auto or --dry-run.")
    if args.stop_after and not args.checkpoint:
        refuse("--stop-after would lose the work; add --checkpoint DIR.")
    if args.keep and not args.checkpoint:
        refuse("--keep would have no saves to keep; add --checkpoint DIR.")
    if args.log and (args.log.is_dir() or not args.log.parent.is_dir()):
        refuse(f"cannot write --log {args.log}; give a file in a folder that exists.")
    for name in ("text", "tokens", "data"):
        if _are_one_file(args.log, vars(args).get(name)):
            refuse(f"--log would overwrite --{name}; give it another file.")
    for flag, folder in (("--checkpoint", args.checkpoint), ("--export", args.export)):
        if folder and not _can_hold_files(folder):  # found now, and not when the work is done
            refuse(f"cannot write {flag} {folder}; give a folder that you may write to.")
    if args.checkpoint:
        ad.should_stop()  # from here on, a scheduler's signal waits for a save
    return args


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Trains a GPT on a text. The loss curve is the same under every plan.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    count = within(int, 1)

    add = parser.add_argument_group("training").add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text; None is Python's own help prose")
    add("--tokens", type=Path, metavar="FILE", help="ids in place of a text: raw uint16, or .npy")
    add("--steps", type=within(int, 0), default=400, help="in all, over any resumed runs")
    add("--batch", type=count, default=16, help="sequences in the global batch")
    add("--context", type=count, default=64, help="tokens in a sequence")
    add("--lr", type=within(float, 0), help="peak rate; None is 3e-3, or 5e-5 with --init")
    add("--dropout", type=within(float, 0, 1), default=0.0, help="probability")
    add("--seed", type=within(int, 0), default=0, help="for weights, data order and dropout")
    add("--bf16", action="store_true", help="matrix products in bfloat16")

    add = parser.add_argument_group("model").add_argument
    add("--width", type=count, default=128, help="features")
    add("--heads", type=count, default=4, help="attention heads")
    add("--layers", type=count, default=2, help="blocks")
    add("--experts", type=within(int, 0), default=0, metavar="N", help="in place of each MLP")
    add("--vocabulary", type=count, metavar="N", help="with --tokens; None follows from the ids")
    add("--init", metavar="NAME_OR_FOLDER", help="a Hugging Face GPT-2, its sizes and tokenizer")
    add("--export", type=Path, metavar="DIR", help="with --init, write a Hugging Face folder")

    add = parser.add_argument_group("plan (the other ranks are data parallel)").add_argument
    add("--tp", type=count, default=1, help="tensor-parallel ranks")
    add("--sp", action="store_true", help="cut the norms along the sequence over the --tp ranks")
    add("--ep", type=count, default=1, help="data-parallel ranks that share out the --experts")
    add("--cp", type=count, default=1, help="ranks that share out each sequence")
    add("--pp", type=count, default=1, help="pipeline stages")
    add("--microbatches", type=count, default=4, help="for each step, with --pp")
    schedules = "1f1b", "gpipe", "interleaved", "zero-bubble"
    add("--schedule", choices=schedules, default="1f1b", help="with --pp")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    add("--zero", type=int, choices=[1, 3], help="shard the optimizer (1), or the weights too (3)")
    add(
        "--dry-run",
        type=within(int, 1, 2**20 + 1),
        metavar="RANKS",
        help="report a rank's needs; train nothing",
    )

    args = parsed(parser)
    sizes = {f"--{name}": getattr(args, name) for name in ("tp", "pp", "ep", "cp")}
    ranks, group = args.dry_run or ad.get_world_size(), math.prod(sizes.values())
    if ranks % group:
        given = [f"{flag} {n}" for flag, n in sizes.items() if n > 1 or flag in ("--tp", "--pp")]
        refuse(
            f"{' and '.join(given)} need a multiple of {group} ranks, not {ranks}; "
            f"change them, or start it with mpiexec -n {group}."
        )
    if args.auto and args.dry_run and not args.machine:
        refuse("--auto cannot measure the ranks of a --dry-run; add --machine h100-80gb.")
    if args.ep > 1 and not args.experts:
        refuse(f"--ep {args.ep} would have no experts to share out; add --experts N.")
    if args.experts and args.init:
        refuse("--init loads a GPT-2, which has no experts; leave out --experts.")
    if args.width % args.heads:
        refuse(f"--width {args.width} must be a multiple of --heads {args.heads}.")
    if args.text and args.tokens:
        refuse("--text and --tokens each name what to train on; give one of them.")
    if args.vocabulary and (args.init or not args.tokens):
        refuse("--vocabulary is for --tokens without --init; leave it out.")
    if args.export and not args.init:
        refuse("--export needs the tokenizer of a Hugging Face model; add --init.")
    _warn_of_idle_ranks(args, 1 if args.auto else ranks // group * args.ep)
    if args.lr is None:
        args.lr = 5e-5 if args.init else 3e-3
    return args

"""The loop of train.py and finetune.py: progress, the log, saving and resuming."""

import contextlib
import itertools
import json
import math
import os
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np
import options
from tqdm import tqdm

import autodist as ad


class Figures(NamedTuple):
    """What a step reports."""

    loss: float
    tokens: int


def endless(loader: Iterable) -> Iterator:
    """One epoch after another, so that it is no matter if a run resumes at the end of one."""
    warnings.filterwarnings("ignore", "DataLoader: this iteration is empty")
    return itertools.chain.from_iterable(itertools.repeat(loader))


class _Flags(str):
    """The flags that a resumed run must repeat. It is saved as the string that it is."""

    def state_dict(self) -> str:
        return str(self)

    def load_state_dict(self, saved: str) -> None:
        if saved != self:
            raise ValueError(f"it has {saved}, not {self}; pass the flags that saved it.")


class Run:
    """Training that saves `state`, and resumes if it is started again with the same `flags`."""

    def __init__(self, args: Namespace, state: dict, flags: str) -> None:
        self.args, self.state = args, {**state, "flags": _Flags(flags)}
        self.steps = 0
        """How many steps are done."""
        self._saving = None
        if args.checkpoint:
            self._series = ad.checkpoint.Series(args.checkpoint, keep=args.keep or 1)

    def resume(self) -> bool:
        """Loads the newest checkpoint, whether or not it was saved with --keep, if there is one."""
        if not (folder := self.args.checkpoint):
            return False
        state, single = {**self.state, "step": 0}, {"flags": self.state["flags"], "step": -1}
        with options.refusing(f"cannot resume from {folder}"):
            with contextlib.suppress(FileNotFoundError):
                ad.checkpoint.load(folder / "index.json", single, strict=False)
            is_single = single["step"] >= 0 and not self._series.steps()
            newest = None if is_single else self._series.load(state)
            if single["step"] > (-1 if newest is None else newest):
                newest = ad.checkpoint.load(folder, state)["step"]
        self.steps = newest or 0
        if newest is not None:
            options.remark(f"Resuming from {folder}, after {newest} steps.")
        return newest is not None

    def train(self, step: Callable[[], Figures]) -> bool:
        """Takes this run's steps. Gives whether the training is complete."""
        args, first, speaks = self.args, self.steps, ad.get_rank() == 0
        last, stops = min(args.steps, first + (args.stop_after or args.steps)), False
        bar = tqdm(
            range(first, last), initial=first, total=args.steps, ncols=100, disable=not speaks
        )
        with bar, open(args.log if args.log and speaks else os.devnull, "w", buffering=1) as log:
            began, tokens = time.perf_counter(), 0
            for number in bar:
                loss, count = step()
                self._finish_saving(begun_by=number + 1 - args.save_lag)
                if not math.isfinite(loss):
                    self._give_up(f"the loss is {loss} at step {number}")
                print(json.dumps({"step": number, "loss": loss}), file=log)
                self.steps, tokens = number + 1, tokens + count
                rate = tokens / (time.perf_counter() - began)
                bar.set_postfix_str(f"loss {loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
                stops = bool(args.checkpoint) and ad.should_stop() and self.steps < args.steps
                ends = stops or self.steps == last
                if ends or (args.checkpoint and self.steps % args.save_every == 0):
                    self._save(wait=ends or not args.save_lag)
                if stops:
                    break
        if stops and speaks:
            print(f"A signal stopped the run; {self.steps} steps are saved in {args.checkpoint}.")
        return self.steps >= args.steps

    def _save(self, wait: bool) -> None:
        """Weights can break while the loss is finite, and must not replace good ones."""
        if not _are_finite(self.state["model"]):
            self._give_up(f"the weights are not finite after step {self.steps - 1}")
        if folder := self.args.checkpoint:
            save = partial(ad.checkpoint.save, folder)
            save = partial(self._series.save, self.steps) if self.args.keep else save
            with options.refusing(f"cannot save to {folder}"):
                handle = save({**self.state, "step": self.steps}, wait=wait)
            self._saving = handle and (handle, self.steps)

    def _finish_saving(self, begun_by: float = math.inf) -> None:
        if self._saving and self._saving[1] <= begun_by:
            with options.refusing(f"cannot save to {self.args.checkpoint}"):
                self._saving[0].wait()
            self._saving = None

    def _give_up(self, fault: str) -> NoReturn:
        self._finish_saving()
        advice = "lower --lr."
        if folder := self.args.checkpoint:  # from which a run resumes only with the same --lr
            advice = f"lower --lr, and give a new --checkpoint. What was saved in {folder} stays."
        options.refuse(f"{fault}, so training has diverged; {advice}")


def _are_finite(model: ad.nn.Module) -> bool:
    """Each rank looks at its own parts, and one sum tells all."""
    own = [
        p for p in model.parameters() if p.process_mesh is None or ad.get_rank() in p.process_mesh
    ]
    with ad.no_grad():
        broken = sum(not ad.isfinite(p.to_local()).all().item() for p in own)
    world = ad.init_mesh(world=-1, device="cpu")
    return not ad.from_local(np.array([broken]), world, [ad.Shard(0)], shape=world.shape).any()


def show_sample(text: str) -> None:
    """Prints a model's text, of which the terminal must not take any as a command."""
    if ad.get_rank() == 0:
        sys.stdout.reconfigure(errors="replace")
        print("Sample:\n" + "".join(c if c.isprintable() or c == "\n" else "?" for c in text))


def join_stages(model: ad.nn.Module, strategy: ad.parallel.Strategy) -> None:
    """Brings a pipeline's weights onto one mesh, so that the model can be called as it is."""
    if "pp" in strategy.mesh_shape:
        ad.parallel.parallelize(model, ad.init_mesh(**strategy.mesh_shape))

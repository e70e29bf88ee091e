"""Trains a GPT on a text: mpiexec -n 8 python scripts/train.py

The model, in gpt.py, is single-device code. `Trainer.spread` alone says how it lies on the
ranks, and no plan changes the loss curve. `--help` lists the flags.
"""

import math
from argparse import Namespace
from dataclasses import replace
from functools import partial

import gpt
import gpt2
import loop
import moe
import numpy as np
import options
from corpus import Bytes, Windows
from token_file import TokenFile

import autodist as ad
from autodist import nn, parallel


def pretrained(args: Namespace) -> gpt2.Source:
    try:
        source = gpt2.load(args.init)
    except (ImportError, ValueError) as error:
        options.refuse(str(error))
    if args.context > source.config.context:
        options.refuse(f"{args.init} takes a --context of at most {source.config.context}.")
    return source


class Trainer:
    def __init__(self, args: Namespace, strategy: parallel.Strategy | None = None) -> None:
        self.args, self.source = args, pretrained(args) if args.init else None
        vocabulary = self.source.config.vocabulary if self.source else args.vocabulary
        ids = TokenFile(args.tokens, vocabulary) if args.tokens else None
        vocabulary = 256 if ids is None else ids.vocabulary
        config = gpt.Config(vocabulary, args.context, args.width, args.heads, args.layers)
        config = self.source.config if self.source else config
        config = replace(config, dropout=args.dropout, experts=args.experts)
        self.tokenizer = self.source or (Bytes() if ids is None else ids)
        source = args.text if ids is None else ids
        self.text = Windows(source, self.tokenizer, args.context, args.batch, bool(args.dry_run))

        ad.seed(args.seed)
        self.kind, self.precision = moe if args.experts else gpt, "bfloat16" if args.bf16 else None
        with nn.lazy_init():  # each rank will make only its own part of each weight
            self.model = moe.MoE(config) if args.experts else gpt.GPT(config)
        self.optimizer = ad.optim.AdamW(self.model.parameters(), args.lr, betas=(0.9, 0.95))
        self.pipeline, self.strategy, where = None, strategy, {}
        if args.auto:
            self.strategy = strategy or self.search()
            self.backward = self.strategy.apply(self.model, self.optimizer)
        else:
            where = self.spread()
        self.schedule = ad.optim.lr_scheduler.LambdaLR(self.optimizer, self.rate)
        self.loader = ad.data.DataLoader(
            self.text, args.batch, **where, shuffle=True, drop_last=True
        )
        self.batches = loop.endless(self.loader)

    def search(self) -> parallel.Strategy:
        ids, targets = (
            ad.zeros((self.args.batch, self.args.context), "int64", device="meta") for _ in "xy"
        )
        return options.searched(self.args, self.model, self.loss, ids, targets)

    def spread(self) -> dict:
        """Lays the model out as the flags say, and gives the mesh and placements of a batch."""
        args, model = self.args, self.model
        more = {axis: size for axis, size in (("ep", args.ep), ("cp", args.cp)) if size > 1}
        mesh = ad.init_mesh(pp=args.pp, dp=-1, **more, tp=args.tp)
        meshes, replicas = [mesh[stage] for stage in range(args.pp)], ("dp", *more)
        plan = self.kind.tensor_parallel_plan(sequence=args.sp) if args.tp > 1 else None
        parallel.parallelize(model, meshes[0], plan, axis="tp")
        if args.ep > 1:
            parallel.parallelize(model, meshes[0], {"*.experts.*": ad.Shard(0)}, axis="ep")
        positions = ["embed.positions.weight"] * (args.cp > 1)  # which lie as the sequence does
        parallel.parallelize(model, meshes[0], dict.fromkeys(positions, ad.Shard(0)), axis="cp")
        if args.zero == 3:
            parallel.fully_shard(model, replicas, ignore=positions)
        for block in model.blocks if args.recompute else ():
            block.forward = partial(ad.recompute, block.forward)
        if args.pp > 1:
            meshes *= 2 if args.schedule == "interleaved" else 1
            how = {"microbatches": args.microbatches, "schedule": args.schedule}
            self.pipeline = parallel.Pipeline(
                model.stages(len(meshes)), meshes, self.kind.loss, **how
            )
        if args.zero == 1:
            parallel.shard_optimizer(self.optimizer, replicas)
        cuts = {"dp": ad.Shard(0), "ep": ad.Shard(0), "cp": ad.Shard(1), "tp": ad.Replicate()}
        return {"mesh": meshes[0], "placements": [cuts[axis] for axis in meshes[0].dim_names]}

    def rate(self, step: int) -> float:
        """A linear warm-up, then a cosine down to a tenth."""
        cosine = 0.55 + 0.45 * math.cos(math.pi * step / max(self.args.steps, 1))
        return min((step + 1) / 20, 1) * cosine

    def loss(self, model: nn.Module, ids: ad.Tensor, targets: ad.Tensor) -> ad.Tensor:
        with ad.autocast(self.precision):
            return self.kind.loss(model(ids), targets)

    def backward(self, ids: ad.Tensor, targets: ad.Tensor) -> ad.Tensor:
        """Forward and backward, under the plan that the flags give."""
        if self.pipeline:
            with ad.autocast(self.precision):
                return self.pipeline.step(ids, targets)
        (loss := self.loss(self.model, ids, targets)).backward()
        return loss

    def step(self) -> loop.Figures:
        ids, targets = next(self.batches)
        loss = self.backward(ids, targets)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        return loop.Figures(loss.item(), ids.size)

    def state(self) -> dict:
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        return {**parts, "data": self.loader}

    @ad.no_grad()
    def sample(self, length: int) -> str:
        """Continues the opening of the text. Every rank takes part, since the weights are cut."""
        self.model.eval()
        ids, rng = self.text[0][0].tolist(), np.random.default_rng(self.args.seed)
        for _ in range(length):
            output = (self.pipeline or self.model)(ad.to_tensor([ids[-self.args.context :]]))
            scores = (output["x"] if self.args.experts else output)[0, -1].numpy()
            ids.append(int(np.argmax(scores / 0.7 + rng.gumbel(size=scores.shape))))
        return self.tokenizer.decode(ids[self.args.context :])


def train(args: Namespace) -> None:
    trainer = Trainer(args)
    run = loop.Run(args, trainer.state(), options.fixed(args))
    if not run.resume() and trainer.source:
        with options.refusing(f"cannot load --init {args.init}"):
            gpt2.fill(trainer.model, trainer.source)
    if not run.train(trainer.step):
        return
    if trainer.strategy:
        loop.join_stages(trainer.model, trainer.strategy)
    if args.export:
        with options.refusing(f"cannot export to {args.export}"):
            gpt2.export(trainer.model, args.export, trainer.source)
    loop.show_sample(trainer.sample(min(30 if args.init else 200, 2 * args.steps + 10)))


def dry_run(args: Namespace) -> None:
    """Prints what a rank would need for two steps: only the second has optimizer state."""
    ranks, machine, trainers = args.dry_run, options.machine(args), []

    def run(steps: int) -> None:
        trainers[:] = [Trainer(args, trainers[0].strategy if trainers else None)]
        for _ in range(steps):
            trainers[0].step()

    ad.debug.dry_run(partial(run, 0), ranks)
    size, strategy = sum(x.size for x in trainers[0].model.parameters()), trainers[0].strategy
    stages = strategy.mesh_shape.get("pp", 1) if strategy else args.pp
    for rank in sorted({0, ranks - ranks // stages}):  # a pipeline's ends differ the most
        report = ad.debug.dry_run(partial(run, 2), ranks, rank, machine=machine)
        options.say(f"{size:,} parameters; compute and traffic are for two steps.\n{report}\n")
        if machine and not rank:
            first = ad.debug.dry_run(partial(run, 1), ranks, machine=machine)
            seconds = report.seconds - first.seconds
    if machine:
        options.say(f"step time {seconds:.6g} s")


if __name__ == "__main__":
    args = options.parse()
    (dry_run if args.dry_run else train)(args)

"""Fine-tunes a Hugging Face causal language model. The loss curve is the same under every plan.

mpiexec -n 2 python scripts/finetune.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
    --data chats.jsonl --zero 3 --export tuned
"""

import argparse
import contextlib
from functools import partial
from pathlib import Path

import chats
import loop
import lora
import options
import pretrained

import autodist as ad
from autodist import nn, parallel


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    count, natural = options.within(int, 1), options.within(int, 0)
    add = parser.add_argument_group("training").add_argument
    add("--model", required=True, metavar="NAME_OR_FOLDER", help="a causal language model")
    add("--data", required=True, type=Path, metavar="FILE", help="JSON lines of text or messages")
    add("--steps", type=natural, default=100, help="in all, over any resumed runs")
    add("--batch", type=count, default=8, help="rows in the global batch")
    add("--context", type=options.within(int, 2), help="cut longer rows to this many tokens")
    add("--lr", type=options.within(float, 0), default=1e-4, help="AdamW's constant rate")
    add("--lora", type=count, metavar="RANK", help="train only adapters of this rank")
    add("--dropout", action="store_true", help="use the model's own dropout")
    add("--seed", type=natural, default=0, help="for adapters, data order and dropout")
    add("--bf16", action="store_true", help="matrix products in bfloat16")
    add("--export", type=Path, metavar="DIR", help="write a folder that transformers loads")
    add = parser.add_argument_group("plan (the other ranks are data parallel)").add_argument
    add("--tp", type=count, default=1, help="tensor-parallel ranks")
    add("--zero", type=int, choices=[1, 3], help="shard the optimizer (1), or the weights too (3)")
    add("--microbatches", type=count, default=1, help="accumulate the batch's gradient in parts")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    args = options.parsed(parser)
    if ad.get_world_size() % args.tp:
        options.refuse(f"--tp {args.tp} needs a multiple of that many ranks; see mpiexec -n.")
    return args


def tensor_parallel_plan(model: nn.Module) -> dict:
    """Among a module's linear layers the last one sums what the others have cut."""
    rows, columns, plan = parallel.RowwiseParallel(), parallel.ColwiseParallel(), {}
    for path, module in model.named_modules():
        names = [name for name, x in module.named_children() if pretrained.is_linear(x)]
        if path and len(names) > 1:
            plan |= {f"{path}.{name}": rows if name == names[-1] else columns for name in names}
    ends = {model.get_input_embeddings(): rows, model.get_output_embeddings(): columns}
    fits = nn.Linear | nn.Embedding
    return plan | {
        n: ends[x] for n, x in model.named_modules() if x in ends and isinstance(x, fits)
    }


class Tuner:
    def __init__(self, args: argparse.Namespace, source: pretrained.Source, rows: list) -> None:
        ad.seed(args.seed)
        self.args, self.model = args, ad.from_torch(source.skeleton).train(args.dropout)
        self.adapters = lora.Adapters(self.model, args.lora) if args.lora else None
        self.trained = self.adapters or self.model
        self.optimizer = ad.optim.AdamW(self.trained.parameters(), args.lr)
        self.precision, self.strategy, mesh = "bfloat16" if args.bf16 else None, None, None
        if args.auto:
            self.whole = nn.ModuleList([self.model, self.adapters]) if args.lora else self.model
            shape = args.batch, max(len(row.ids) for row in rows)
            longest = [ad.zeros(shape, "int64", device="meta") for _ in ("ids", "mask", "targets")]
            self.strategy = options.searched(args, self.whole, self.mean_loss, *longest)
            self.backward = self.strategy.apply(self.whole, self.optimizer)
        else:
            mesh = self.spread()
        collate = partial(chats.padded, parts=args.microbatches)
        self.loader = ad.data.DataLoader(
            rows, args.batch, mesh=mesh, shuffle=True, collate_fn=collate
        )
        self.batches = loop.endless(self.loader)

    def spread(self) -> ad.ProcessMesh:
        """Lays the model out as the flags say."""
        args, mesh = self.args, ad.init_mesh(dp=-1, tp=self.args.tp)
        plan = tensor_parallel_plan(self.model) if args.tp > 1 else None
        parallel.parallelize(self.model, mesh, plan)
        if args.zero == 3:
            parallel.fully_shard(self.model, "dp")
        for block in pretrained.blocks_of(self.model) if args.recompute else ():
            block.forward = partial(ad.recompute, block.forward)
        if args.lora:
            parallel.parallelize(self.adapters, mesh)
        if args.zero == 1:
            parallel.shard_optimizer(self.optimizer, "dp")
        return mesh

    def loss(
        self, ids: ad.Tensor, mask: ad.Tensor, targets: ad.Tensor, reduction: str
    ) -> ad.Tensor:
        with ad.autocast(self.precision):
            logits = self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits
        return nn.functional.cross_entropy(logits, targets, axis=-1, reduction=reduction)

    def mean_loss(self, _: nn.Module, *batch: ad.Tensor) -> ad.Tensor:
        return self.loss(*batch, "mean")

    def accumulated(self, parts: list, targets: int) -> float:
        """Forward and backward over the parts of a batch, which has so many targets."""
        total = 0.0
        for number, part in enumerate(parts, 1):
            loss = self.loss(*part, "sum")
            # Under ZeRO a rank has no room for whole gradients, so each part's are reduced.
            waits = number < len(parts) and not self.args.zero
            with ad.no_sync() if waits else contextlib.nullcontext():
                (loss / targets).backward()
            total += loss.item()
        return total / targets

    def step(self) -> loop.Figures:
        batch = next(self.batches)
        if self.strategy:
            loss = self.backward(*batch["parts"][0]).item()
        else:
            loss = self.accumulated(batch["parts"], batch["targets"])
        nn.utils.clip_grad_norm_(self.trained.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loop.Figures(loss, batch["tokens"])


def main(args: argparse.Namespace) -> None:
    with options.refusing(f"cannot use --model {args.model}"):
        source = pretrained.find(args.model)
    with options.refusing(f"cannot use --data {args.data}"):
        rows = chats.read(
            args.data, source.tokenizer, source.positions, args.context, source.vocabulary
        )
    tuner = Tuner(args, source, rows)
    state = {"model": tuner.trained, "optimizer": tuner.optimizer, "data": tuner.loader}
    flags = f"--lr {args.lr}" + f" --lora {args.lora}" * bool(args.lora)
    run = loop.Run(args, state, flags)
    if not run.resume() or args.lora:
        with options.refusing(f"cannot load --model {args.model}"):
            pretrained.fill(tuner.model, source)
    if not run.train(tuner.step):
        return
    if tuner.strategy:
        loop.join_stages(tuner.whole, tuner.strategy)
    if tuner.adapters:
        tuner.adapters.merge()
    if args.export:
        with options.refusing(f"cannot export to {args.export}"):
            pretrained.export(tuner.model, source, args.export)
    loop.show_sample(pretrained.continued(tuner.model, source, rows[0].prompt))


if __name__ == "__main__":
    main(parse())

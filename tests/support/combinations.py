"""A small model, trained for a few steps under any subset of the features.

To add a feature, give `Features` a field, draw it in `drawn`, and use it in `Run`.
"""

import contextlib
import functools
import zlib
from dataclasses import dataclass, replace

import numpy as np

import autodist as ad
from autodist import Replicate, Shard, nn, parallel

F = nn.functional
VOCABULARY, LENGTH, WIDTH, ROWS, STEPS = 11, 5, 6, 7, 3


@dataclass(frozen=True)
class Features:
    # These say what is computed, so the plain run has them too.
    tied: bool = False
    frozen: bool = False
    thawed: bool = False
    hooks: bool = False
    clipping: bool = False
    autocast: str | None = None
    dropout: bool = False
    masked: bool = False
    accumulating: bool = False
    spectral: bool = False
    experts: bool = False
    attention: bool = False
    spatial: bool = False
    recurrent: bool = False
    optimizer: str = "AdamW"
    # These say only how.
    dp: int = 1
    tp: int = 1
    pp: int = 1
    ep: str | None = None  # the axis that cuts the experts
    cp: str | None = None  # the one that cuts the sequence, of the batch and in attention
    sequence: bool = False
    zero: int = 0
    microbatches: int = 2
    schedule: str = "1f1b"
    laps: int = 1
    recompute: str | None = None
    to_static: str | None = None
    lazy_init: bool = False
    no_sync: bool = False
    function: bool = False
    local_map: bool = False
    resumed: bool = False
    looking: bool = False
    custom_op: bool = False
    vmapped: bool = False
    in_background: bool = False
    stream_prefetch: int | None = None
    from_torch: bool = False
    bare_placements: bool = False
    zero_axes: bool = False
    zero_ignores: bool = False
    # Or "pipelined", which with one stage makes only microbatches. "search" chooses the whole plan.
    planned_by: str = "Pipeline"

    def plain(self):
        names = list(vars(self))
        return replace(
            self, **{name: getattr(Features, name) for name in names[names.index("dp") :]}
        )

    def __repr__(self):
        chosen = {
            name: each for name, each in vars(self).items() if each != getattr(Features, name)
        }
        return f"Features({', '.join(f'{name}={each!r}' for name, each in chosen.items())})"


def drawn(seed):
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    switches = {name: pick(False, True) for name, each in vars(Features()).items() if each is False}
    dp, tp, pp = pick(
        (2, 1, 1), (3, 1, 1), (1, 2, 1), (2, 2, 1), (1, 1, 2), (2, 1, 2), (1, 2, 2), (2, 2, 2)
    )
    return Features(
        **switches,
        autocast=pick(None, None, None, "bfloat16", "float16"),
        optimizer=pick("AdamW", "SGD"),
        dp=dp,
        tp=tp,
        pp=pp,
        zero=pick(0, 1, 3),
        microbatches=pick(1, 2, 3),
        schedule=pick("1f1b", "gpipe", "interleaved", "zero-bubble"),
        recompute=pick(None, "block", "branch", "nested"),
        to_static=pick(None, "block", "branch", "loss", "all"),
        stream_prefetch=pick(None, 0, 2),
        laps=pick(1, 2),
        ep=pick(None, "dp", "dp", "tp"),
        cp=pick(None, "dp", "tp"),
        planned_by=pick(*["Pipeline"] * 6, *["pipelined"] * 3, "search"),
    )


class Swish(ad.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * F.sigmoid(x)

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        gate = F.sigmoid(x)
        return g * gate * (1 + x * (1 - gate))


def squashed(x):
    return ad.tanh(x) / 2


gained = ad.custom_op(
    "... k, k -> ... k",
    lambda xp, y, gain: y * gain,
    vjp={"y": lambda g, gain: g * gain, "gain": lambda g, y: g * y},
    name="gained",
)


def running_sums(x):
    """Each row's, as the derivative along `x` of a function that is linear."""
    return ad.func.jvp(lambda row: ad.cumulative_sum(row, axis=0), (x,), (x,))[1]


def cut_along_the_sequence(x, axis):
    if axis is None or x.process_mesh is None or x.process_mesh.dim_names != ("dp", "tp"):
        return x
    rows = [Shard(0), Shard(1)] if axis == "tp" else [Shard(1), Replicate()]
    return ad.reshard(x, x.process_mesh, rows)


class Attention(nn.Module):
    """Six query heads in two groups, over two documents, with a window."""

    def __init__(self, features):
        self.features, self.qkv = features, nn.Linear(WIDTH, 18)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        qkv = cut_along_the_sequence(self.qkv(x), self.features.cp)
        q, k, v = (
            ad.moveaxis(part.reshape(len(x), LENGTH, heads, -1), 2, 1)
            for part, heads in ((qkv[..., :12], 6), (qkv[..., 12:16], 2), (qkv[..., 16:], 2))
        )
        options = {"enable_gqa": True, "segment_ids": [[0, 1, 1, 1, 1]], "window": 3}
        dropout = 0.2 * self.features.dropout
        y = F.scaled_dot_product_attention(q, k, v, None, dropout, True, **options)
        return self.out(ad.moveaxis(y, 1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, features):
        self.features, self.norm = features, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 9), nn.Linear(9, WIDTH)
        self.gain = nn.Parameter(ad.rand(WIDTH))
        if features.spectral:
            self.filter = nn.Parameter(ad.randn((LENGTH, WIDTH // 2 + 1), ad.complex64) / 4)
        if features.experts:
            # Half precision would round near ties either way, so there a token takes all three.
            k = 3 if features.autocast else 2
            self.mixture = nn.MixtureOfExperts(WIDTH, 4, 3, k, balance="sequence")
        if features.attention:
            self.attention = Attention(features)
        if features.spatial:
            # A maximum too would take either of two that half precision rounds alike.
            pool = nn.AvgPool1d if features.autocast else nn.MaxPool1d
            layers = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.GroupNorm(2, WIDTH), pool(3, 1, 1)
            self.spatial = nn.Sequential(*layers)
        if features.recurrent:
            self.recurrent = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.drop = nn.Dropout(0.2 * features.dropout)

    def branch(self, x):
        h = self.up(x).astype("float32")
        h = Swish.apply(h) if self.features.function else h * F.sigmoid(h)
        squash = ad.local_map(squashed, [h.placements]) if self.features.local_map else squashed
        y = self.down(squash(h))
        y = y + self.mixture(x)[0] if self.features.experts else y
        y = y + 0.2 * self.spatial(x.mT).mT if self.features.spatial else y
        y = y + self.recurrent(x)[0] if self.features.recurrent else y
        return y + self.attention(x) if self.features.attention else y

    captured_branch = ad.to_static(branch)

    def forward(self, x):
        branch = self.captured_branch if self.features.to_static == "branch" else self.branch
        again = self.features.recompute in ("branch", "nested")
        y = ad.recompute(branch, self.norm(x)) if again else branch(self.norm(x))
        y = gained(y, self.gain) if self.features.custom_op else y * self.gain
        if self.features.spectral:
            y = ad.fft.irfftn(ad.fft.rfftn(y, axes=(1, 2)) * self.filter, axes=(1, 2))
        sums = (
            ad.func.vmap(running_sums)(x) if self.features.vmapped else ad.cumulative_sum(x, axis=1)
        )
        return x + self.drop(y) + 0.1 * sums


def through_pytorch(layer):
    """PyTorch's layer of that kind, converted, with this one's parameters."""
    import torch

    sizes = layer.weight.shape[::-1]
    converted = ad.from_torch(getattr(torch.nn, type(layer).__name__)(*sizes, device="meta"))
    converted.weight, converted.bias = layer.weight, layer.bias
    return converted


class Stack(nn.Module):
    def __init__(self, features):
        self.features, self.blocks = features, nn.ModuleList(Block(features) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            again = self.features.recompute in ("block", "nested")
            x = ad.recompute(block, x) if again else block(x)
        return x


def counted(logits, targets):
    return F.cross_entropy(logits, targets, axis=-1)


def masked(logits, targets):
    mask = (targets >= 0).astype("float32")
    return (ad.logsumexp(logits.astype("float32"), axis=-1) * mask).sum(), mask.sum()


def batch_from(rng):
    ids, targets = rng.integers(VOCABULARY, size=(2, ROWS, LENGTH))
    targets[rng.random(targets.shape) < 0.3] = -100
    return ids, targets


def stream_of_rows(features):
    for rng in map(np.random.default_rng, range(STEPS)):
        for _ in range(1 + features.accumulating):
            yield from zip(*batch_from(rng))


@functools.lru_cache(maxsize=1)
def searched(features):
    """One of the plans that a search tried, for a machine on which many come close."""
    ranks = features.dp * features.tp * features.pp
    links = {"node_bandwidth": 1e8 * 10**features.zero, "network_bandwidth": 1e7}
    machine = parallel.Machine.preset("a100-80gb", ranks).replace(
        flops=1e9, memory_bandwidth=1e10, ranks_per_node=2 * features.laps, **links
    )
    model, batch = Model(features).model, batch_from(np.random.default_rng(0))
    best = parallel.search(model, whole_loss(features), *batch, machine=machine)
    plans = [best, *best.alternatives]
    return plans[zlib.crc32(repr(features).encode()) % len(plans)]


def loss_of_logits(features):
    loss_fn = masked if features.masked else counted
    return ad.to_static(loss_fn) if features.to_static in ("loss", "all") else loss_fn


def whole_loss(features):
    loss_fn = loss_of_logits(features)

    def loss(model, ids, targets):
        with ad.autocast(features.autocast):
            return quotient(loss_fn(model(ids), targets))

    return loss


def quotient(loss):
    return loss[0] / loss[1] if isinstance(loss, tuple) else loss


class Model:
    def __init__(self, features):
        self.features, self.seen = features, []
        with nn.lazy_init() if features.lazy_init else contextlib.nullcontext():
            layers = nn.Embedding(VOCABULARY, WIDTH), Stack(features), Stack(features)
            self.model = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY, bias=False))
        for block in [*self.model[1].blocks, *self.model[2].blocks] if features.from_torch else ():
            block.norm, block.up, block.down = map(
                through_pytorch, (block.norm, block.up, block.down)
            )
        if features.tied:
            self.model[3].weight = self.model[0].weight
        if features.hooks:
            self.model[0].weight.register_hook(lambda g: ad.tanh(8 * g) / 8)
            self.model[2].blocks[0].up.register_forward_hook(lambda module, args, y: 2 * y)
        if features.looking and ad.get_rank() == ad.get_world_size() - 1:
            self.model[2].blocks[1].gain.register_hook(self.seen.append)
        self.model[1].blocks[1].up.requires_grad_(not features.frozen)


class Run(Model):
    def __init__(self, features, seed):
        ad.seed(seed)
        super().__init__(features)
        if features.planned_by == "search":
            self._apply_search()
        else:
            self._spread()
        self.loader = None
        if features.stream_prefetch is not None:
            where = {"mesh": self.mesh[0], "prefetch": features.stream_prefetch}
            self.loader = ad.data.DataLoader(stream_of_rows(features), ROWS, **where)

    def _optimize(self):
        name = self.features.optimizer
        options = {"eps": 1e-2} if name == "AdamW" else {"momentum": 0.5}
        self.optimizer = getattr(ad.optim, name)(self.model.parameters(), 0.05, **options)

    def _apply_search(self):
        self.mesh = ad.init_mesh(pp=1, rows=-1, columns=1)
        self._optimize()
        step = searched(self.features).apply(self.model, self.optimizer)
        self.pipeline = lambda ids, targets: step(ids.numpy(), targets.numpy())

    def _spread(self):
        features, model, plan = self.features, self.model, {}
        self.mesh = ad.init_mesh(pp=features.pp, dp=features.dp, tp=features.tp)
        if features.tp > 1:
            rows, columns = parallel.RowwiseParallel(), parallel.ColwiseParallel()
            plan = {"0": rows, "*.up": columns, "*.down": rows, "3": columns}
            plan |= {"*.norm": parallel.SequenceParallel()} if features.sequence else {}
            plan |= {"*.gain": Shard(0)} if features.bare_placements else {}
        parallel.parallelize(model, self.mesh[0], plan)
        if features.experts and features.ep:
            parallel.parallelize(model, self.mesh[0], {"*.experts.*": Shard(0)}, axis=features.ep)
        if features.zero == 3:
            axes = ("dp", "tp") if features.zero_axes else "dp"
            parallel.fully_shard(model, axes, ignore=["*.down.*"] * features.zero_ignores)
        for stack in model[1:3] if features.to_static == "block" else ():
            stack.blocks[0] = ad.to_static(stack.blocks[0])
        self.loss_fn = loss_of_logits(features)
        captured = ad.to_static if features.to_static == "all" else lambda module: module
        self.whole, self.pipeline = captured(model), None
        size = len(model) // (2 * features.laps)
        batches = {"microbatches": features.microbatches, "schedule": features.schedule}
        if features.planned_by == "pipelined":
            cuts = [str(start) for start in range(size, len(model), size) if features.pp > 1]
            self.pipeline = parallel.pipelined(
                model,
                lambda model, ids, targets: self.loss_fn(model(ids), targets),
                [self.mesh[at % features.pp] for at in range(len(cuts) + 1)],
                cuts=cuts,
                **batches,
            )
        elif features.pp > 1:
            self.pipeline = parallel.Pipeline(
                [captured(model[start : start + size]) for start in range(0, len(model), size)],
                [self.mesh[0], self.mesh[1]] * features.laps,
                self.loss_fn,
                **batches,
            ).step
        self._optimize()
        if features.zero == 1:
            parallel.shard_optimizer(self.optimizer, "dp")

    def batch(self, rng):
        if self.loader is not None:
            return next(iter(self.loader))
        return (ad.shard_tensor(x, self.mesh[0], [Shard(0), Replicate()]) for x in batch_from(rng))

    def backward(self, rng):
        ids, targets = (cut_along_the_sequence(x, self.features.cp) for x in self.batch(rng))
        with ad.autocast(self.features.autocast):
            if self.pipeline:
                return self.pipeline(ids, targets).item()
            loss = self.loss_fn(self.whole(ids), targets)
        (loss := quotient(loss)).backward()
        return loss.item()

    def step(self, number):
        features, rng, figures = self.features, np.random.default_rng(number), []
        if features.thawed and number:
            self.model.requires_grad_(False).requires_grad_(True)
        if features.accumulating:
            with ad.no_sync() if features.no_sync else contextlib.nullcontext():
                figures.append(self.backward(rng))
        figures.append(self.backward(rng))
        if features.clipping:
            figures.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.5).item())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return figures

    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "loader": self.loader}


def curve(features, folder):
    """Each step's losses and norm, and then every weight."""
    run, figures = Run(features, seed=1), []
    for number in range(STEPS):
        if features.resumed and number == 1:
            series = ad.checkpoint.Series(folder)
            series.save(number, run.state(), wait=not features.in_background)
            if features.in_background:
                run.step(number)  # which the save must not see
            run = Run(features, seed=2)
            series.load(run.state())
        figures += run.step(number)
    world = ad.init_mesh(world=-1)
    weights = [ad.reshard(p, world, [Replicate()]).numpy().ravel() for p in run.model.parameters()]
    return np.concatenate([figures, *weights])


def assert_same_curve(features, found, expected):
    # Half precision rounds sums that are split in other places, and so other weights.
    tolerance = {None: 2e-5, "float16": 5e-3, "bfloat16": 4e-2}[features.autocast]
    assert np.isfinite(expected).all(), features
    np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=repr(features))


def check(seed, folder):
    features = drawn(seed)
    (expected,) = ad.testing.simulate(lambda: curve(features.plain(), folder), 1)
    ranks = features.dp * features.tp * features.pp
    try:
        if features.planned_by == "search":
            searched(features)  # once, for all the ranks
        curves = ad.testing.simulate(lambda: curve(features, folder), ranks)
    except Exception as error:
        error.add_note(repr(features))
        raise
    for found in curves:
        assert_same_curve(features, found, expected)


def on_real_ranks(seeds, folder):
    for seed in seeds:
        features = replace(drawn(seed), dp=2, tp=2, pp=2, from_torch=False)  # slow to import
        features = replace(features, experts=True, ep="dp", attention=True, planned_by="Pipeline")
        with ad.debug.fake_world(1):
            expected = curve(features.plain(), folder)
        assert_same_curve(features, curve(features, f"{folder}/{seed}"), expected)

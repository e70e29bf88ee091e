"""Objects that users pickle, each with what they then do with it. All lie in a world of 4 ranks.

The release ran `build` and pickled the result, then loaded it and ran `use`. The tests run only
`use`, so all that is here is written against the released API, and stays as it is.
"""

import copy
from functools import partial

import numpy as np

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard, nn, parallel
from autodist.nn import functional as F
from autodist.optim import lr_scheduler

RANKS = 4
CASES = {}


def case(use):
    def register(build):
        CASES[build.__name__] = build, use
        return build

    return register


def grid():
    return ad.init_mesh(dp=2, tp=2)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def described(x):
    return [x.dtype.name, str(x.placements), str(x.process_mesh), x.requires_grad, x.shape]


def read(tensors):
    values = []
    for x in tensors:
        values += [*described(x), isinstance(x, nn.Parameter)]
        if x.process_mesh is None or ad.get_rank() in x.process_mesh:
            values.append(x.numpy().astype(complex))
            if x.requires_grad:
                (x * x).sum().backward()
                values.append(x.grad.numpy())
    return values


@case(read)
def tensors():
    mesh, data = grid(), normal(3, 5)
    dtypes = ["bool", "int8", "uint64", "float16", "bfloat16", "float64", "complex64"]
    return [
        *(ad.to_tensor(abs(data) * 3).astype(dtype) for dtype in dtypes),
        ad.to_tensor(2.5, stop_gradient=False),
        ad.to_tensor(data).T[1:],
        ad.to_tensor(data, stop_gradient=False) * 2,
        ad.shard_tensor(data[:1], mesh, [Shard(0), Shard(1)], stop_gradient=False),
        ad.shard_tensor(data, mesh, [Shard(1, shard_order=1), Shard(1)]),
        ad.shard_tensor(data, mesh, [Partial(), Partial(ReduceType.kRedMax)]),
        ad.shard_tensor(data, ad.ProcessMesh([3, 1]), [Shard(0)]),
        nn.Parameter(data),
        nn.Parameter(data, requires_grad=False),
        nn.Parameter(ad.shard_tensor(data, mesh, [Replicate(), Shard(0)])),
    ]


def lay_out(layouts):
    made = [ad.shard_tensor(normal(3, 5), *layout) for layout in layouts]
    return [layouts[0][0] == grid(), *(x.local_shape for x in made), *read(made)]


@case(lay_out)
def meshes_and_placements():
    return [
        (grid(), [Shard(-1, shard_order=1), Shard(1)]),
        (grid()["tp"], [Replicate()]),
        (ad.ProcessMesh([[2], [0]], ["a", "b"]), [Shard(0), Partial()]),
        (grid(), ad.ones(2, mesh=grid(), placements=[Shard(0), Replicate()]).placements),
        *((grid()[0], [Partial(kind)]) for kind in (ReduceType.kRedAvg, ReduceType.kRedMin)),
    ]


def fields(results):
    return [(name, np.array(getattr(r, name))) for r in results for name in r._fields]


@case(fields)
def named_results():
    x, linalg = ad.to_tensor([[2.0, 1.0], [1.0, 3.0]]), ad.linalg
    makers = [ad.unique_all, ad.unique_counts, ad.unique_inverse]
    makers += [linalg.eigh, linalg.qr, linalg.slogdet, linalg.svd]
    keys = nn.Linear(1, 1).load_state_dict({"other": x}, strict=False)
    return [ad.topk(x, 1), keys, *(make(x) for make in makers)]


def scaled_input(module, args):
    return args[0] * 0.5


def shifted_output(module, args, output, by):
    return output + by


class Net(nn.Module):
    """A user's model: tied and frozen weights, buffers, containers, and functions as attributes."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 6), nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6))
            for _ in range(2)
        )
        self.extra = nn.ModuleDict({"drop": nn.Dropout(0.25)})
        self.gain = nn.Parameter(ad.full(6, 0.5), requires_grad=False)
        self.register_buffer("shift", ad.rand(6))
        self.register_buffer("scratch", ad.arange(6) / 6, persistent=False)
        self.functions = [F.gelu, partial(F.leaky_relu, negative_slope=0.3), ad.softmax]

    def forward(self, ids):
        x = self.embed(ids) * self.gain + self.shift - self.scratch
        for block in self.blocks:
            x = x + block(x)
        for function in self.functions:
            x = x + function(x)
        return self.head(self.extra["drop"](x))


def loss_of(model, ids):
    return F.cross_entropy(model(ids[:, :-1]), ids[:, 1:], axis=-1)


def train(model, optimizer=None, schedule=None, loader=None):
    """The losses of three steps, and then all that the model holds."""
    optimizer = optimizer or ad.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    ids, mesh = np.random.default_rng(1).integers(7, size=(5, 4)), model.embed.weight.process_mesh
    batch = ad.shard_tensor(ids, mesh, [Shard(0), Replicate()]) if mesh else ad.to_tensor(ids)
    batches = [each for _ in range(3) for each in loader][:3] if loader else [batch] * 3
    values = []
    for batch in batches:
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if schedule:
            schedule.step()
        values.append(loss.numpy())
    for name, x in model.state_dict().items():
        values += [name, *described(x), x.numpy()]
    return values


def train_with(parts):
    return train(*parts)


def planned(model, sequence=False):
    plan = {"embed": parallel.RowwiseParallel(), "head": parallel.ColwiseParallel()}
    plan |= {"blocks.*.1": parallel.ColwiseParallel(), "blocks.*.3": parallel.RowwiseParallel()}
    if sequence:
        plan["blocks.*.0"] = parallel.SequenceParallel()
    return parallel.parallelize(model, grid(), plan)


@case(train)
def a_plain_module():
    return Net()


@case(train)
def a_copied_module_in_eval_mode():
    return copy.deepcopy(Net()).eval()


@case(train)
def a_lazy_module():
    with nn.lazy_init():
        return planned(Net())


@case(train)
def a_data_parallel_module():
    return parallel.parallelize(Net(), grid())


@case(train)
def a_tensor_parallel_module():
    return planned(Net())


@case(train)
def a_sequence_parallel_module():
    return planned(Net(), sequence=True)


@case(train)
def a_fully_sharded_module():
    model = parallel.fully_shard(planned(Net()), "dp")
    train(model)
    return model


@case(train)
def a_captured_module():
    model = ad.to_static(parallel.parallelize(Net(), grid()))
    train(model)
    return model


@case(train)
def a_module_with_captured_parts():
    model = Net()
    model.extra["drop"] = ad.to_static(model.extra["drop"])
    model.functions.append(ad.to_static(F.softplus))
    return model


def train_and_unhook(parts):
    model, handle = parts
    hooked = train(model)
    handle.remove()
    return hooked + train(model)


@case(train_and_unhook)
def a_module_with_hooks():
    model = Net()
    model.blocks[1].register_forward_hook(partial(shifted_output, by=0.25))
    return model, model.blocks[0][1].register_forward_pre_hook(scaled_input)


def plan_and_train(plan):
    return train(parallel.parallelize(Net(), grid(), plan))


@case(plan_and_train)
def a_plan():
    styles = parallel.SequenceParallel(), parallel.ColwiseParallel(), parallel.RowwiseParallel()
    return dict(zip(["blocks.*.0", "blocks.*.1", "blocks.*.3"], styles))


def stepped(model, optimizer):
    train(model, optimizer)
    return model, optimizer


@case(train_with)
def sgd():
    model = Net()
    options = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}
    return stepped(model, ad.optim.SGD(model.parameters(), **options))


@case(train_with)
def adam():
    model = Net()
    groups = [{"params": model.embed.parameters(), "lr": 0.03, "name": "table"}]
    groups.append({"params": model.blocks.parameters()})
    return stepped(model, ad.optim.Adam(groups, 0.01, (0.8, 0.9), 1e-3, 0.1))


@case(train_with)
def muon():
    model = Net()
    return stepped(model, ad.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02))


@case(train_with)
def a_sharded_adamw():
    model = planned(Net())
    optimizer = ad.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    return stepped(model, parallel.shard_optimizer(optimizer, "dp"))


def halving(step):
    return 0.5**step


def rates(schedules):
    values = []
    for schedule in schedules:
        for _ in range(5):
            schedule.optimizer.step()
            schedule.step()
            values.append(np.array(schedule.get_last_lr()))
    return values


@case(rates)
def schedules():
    def fresh():
        return ad.optim.SGD([nn.Parameter([1.0])], lr=0.5)

    shared = fresh()
    phases = [lr_scheduler.LinearLR(shared, 0.1, 1, 3), lr_scheduler.StepLR(shared, 2)]
    made = [
        lr_scheduler.SequentialLR(shared, phases, [3]),
        lr_scheduler.LambdaLR(fresh(), halving),
        lr_scheduler.ConstantLR(fresh(), 0.25, 3),
        lr_scheduler.CosineAnnealingLR(fresh(), 7, 0.01),
        lr_scheduler.ExponentialLR(fresh(), 0.9),
        lr_scheduler.MultiStepLR(fresh(), [2, 4], 0.3),
    ]
    for schedule in made:
        schedule.optimizer.step()
        schedule.step()
    return made


def epochs(loaders):
    values = []
    for loader in loaders:
        for batch in [*loader, *loader]:
            parts = batch.values() if isinstance(batch, dict) else batch
            values += read([batch] if isinstance(batch, ad.Tensor) else parts)
    return values


@case(epochs)
def loaders():
    rows, load = normal(5, 3), ad.data.DataLoader
    made = [
        load((rows, np.arange(5)), 2, mesh=grid(), shuffle=True),
        load({"x": rows}, 2, mesh=grid(), placements=[Shard(0), Shard(1)], drop_last=True),
        load([{"x": row, "n": 1} for row in rows], 4, shuffle=True),
        load(range(5), 3, mesh=grid()),
    ]
    for loader in made:
        next(iter(loader))
    made[0].load_state_dict(made[0].state_dict())
    return made


def apply_layers(layers):
    values = []
    for layer, *arrays in layers:
        x, *rest = map(ad.to_tensor, arrays)
        x.requires_grad = x.dtype.kind == "f"
        y = layer(x, *rest)
        (y * normal(*y.shape)).sum().backward()
        values += [type(layer).__name__, type(layer).__name__ in repr(layer), y.numpy()]
        values += [each.grad.numpy() for each in (x, *layer.parameters()) if each.requires_grad]
        values += [each.numpy() for each in layer.state_dict().values()]
    return values


@case(apply_layers)
def every_layer():
    images, x, other = normal(2, 4, 5, 5), normal(3, 4) * 3, normal(3, 4, seed=1)
    ids, weight, chances = np.array([1, 3, 0]), abs(normal(4)), 1 / (1 + np.exp(other))
    on_images = [
        nn.Conv2d(4, 2, (2, 3), 2, 1, 2, 2),
        nn.Conv2d(4, 2, 3, padding="same", bias=False),
        nn.BatchNorm2d(4, 1e-2, None),
        nn.GroupNorm(2, 4, 1e-2),
        nn.MaxPool2d(2, 2, 1, 1, True),
        nn.AvgPool2d(2, 2, 1, True, False),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.AdaptiveMaxPool2d(2),
        nn.Flatten(0, 2),
    ]
    on_rows = [
        *(nn.ELU(0.5), nn.GELU("tanh"), nn.GLU(1), nn.SELU(), nn.Hardsigmoid(), nn.Hardswish()),
        *(nn.Hardtanh(-2, 0.5), nn.LeakyReLU(0.2), nn.LogSigmoid(), nn.Mish(), nn.ReLU(True)),
        *(nn.ReLU6(), nn.SiLU(), nn.Sigmoid(), nn.Softplus(2, 3), nn.Tanh(), nn.Identity()),
        *(nn.Softmax(0), nn.Softmax(), nn.LogSoftmax(0), nn.Dropout(0.4), nn.Linear(4, 2)),
        *(nn.LayerNorm(4, 1e-2, bias=False), nn.RMSNorm(4, 1e-2), nn.BatchNorm1d(4).eval()),
    ]
    against_values = [
        *(
            nn.MSELoss(reduction="sum"),
            nn.L1Loss(reduction="none"),
            nn.SmoothL1Loss(beta=2),
            nn.HuberLoss(delta=2),
        ),
        *(
            nn.BCEWithLogitsLoss(weight, pos_weight=weight),
            nn.KLDivLoss(reduction="batchmean", log_target=True),
        ),
    ]
    return [
        *((layer, images) for layer in on_images),
        *((layer, x) for layer in on_rows),
        *((layer, x, chances) for layer in against_values),
        (nn.Conv1d(4, 2, 2, 2, 1), images[..., 0]),
        (nn.Embedding(4, 2, 1), ids),
        (nn.BCELoss(weight), chances, chances[::-1].copy()),
        (nn.CrossEntropyLoss(weight, ignore_index=3, reduction="sum", label_smoothing=0.1), x, ids),
        (nn.CrossEntropyLoss(axis=0), x.T.copy(), ids),
        (nn.NLLLoss(weight, ignore_index=3), x, ids),
    ]


def run_pipeline(pipeline_and_stages):
    pipeline, stages = pipeline_and_stages
    mesh, values = ad.init_mesh(pp=2, dp=2)[0], []
    optimizer = ad.optim.SGD([p for stage in stages for p in stage.parameters()], lr=0.1)
    x, y = (ad.shard_tensor(normal(5, 3, seed=seed), mesh, [Shard(0)]) for seed in (1, 2))
    for _ in range(3):
        values.append(pipeline.step(x, y).numpy())
        optimizer.step()
        optimizer.zero_grad()
    return values


@case(run_pipeline)
def a_pipeline():
    mesh, stages = ad.init_mesh(pp=2, dp=2), [nn.Linear(3, 4), nn.Linear(4, 3)]
    return parallel.Pipeline(stages, [mesh[0], mesh[1]], F.mse_loss, microbatches=2), stages


def training_state(sharded):
    """What a checkpoint holds. The release saved it from a sharded run."""
    model = planned(Net()) if sharded else Net()
    optimizer = ad.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
    if sharded:
        parallel.shard_optimizer(optimizer, "dp")
    phases = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 4), lr_scheduler.StepLR(optimizer, 1, 0.5)]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [4])
    ids = np.random.default_rng(2).integers(7, size=(11, 4))
    loader = ad.data.DataLoader(ids, 3, mesh=grid() if sharded else None, shuffle=True)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader}


def resume(folder, sharded):
    """The losses and weights after three more steps."""
    state = ad.checkpoint.load(folder, training_state(sharded))
    return [each for each in train(**state) if isinstance(each, np.ndarray)]


def run_program(folder):
    """The results of a saved program that takes no arguments, and its tensors' gradients."""
    program = ad.load_program(folder)
    values, total = [], 0
    for name, y in program().items():
        values += [name, y.dtype.name, y.numpy().astype(complex if y.dtype.kind == "c" else float)]
        if y.requires_grad and y.dtype.kind != "c":
            total = total + (y * normal(*y.shape)).sum()
    total.backward()
    for name, x in program.state_dict().items():
        values += [name, x.numpy().astype(complex), None if x.grad is None else x.grad.numpy()]
    return values

"""Writes names.txt and files.zip. It runs under the release, and not under this checkout:

git worktree add ../release 42976fa
cd ../release && PYTHONPATH=.:$OLDPWD python -m tests.released.record
"""

import inspect
import json
import pickle
import re
import subprocess
import sys
import tempfile
import zipfile
from inspect import Parameter
from pathlib import Path

import autodist as ad
from autodist import Partial, ReduceType, Replicate, Shard, nn
from autodist.core.dispatch import OPS, Op
from autodist.core.op import parameters_of
from autodist.nn import functional as F
from tests.released import names, objects
from tests.support import layouts, samples

HERE, RELEASE = Path(__file__).parent, Path(ad.__file__).parents[1]
NEVER_SAVED = {"adam", "attention_grad", "backward", "cross_entropy_grad", "from_local", "to_local"}
"""Ops that only backward, an optimizer or `local_map` runs, all of which `to_static` refused."""
SCRIPTS = ["corpus.py", "gpt.py", "gpt2.py", "options.py", "train.py", "examples/hessian.py"]
TRAINING = "--text text --steps 6 --context 8 --batch 5 --width 12 --heads 2 --layers 2 "
TRAINING += "--dropout 0.1 --lr 0.05 --checkpoint run --log log"


def public_names():
    for space in ["", *names.NAMESPACES]:
        for name in (names.look_up(space) if space else ad).__all__:
            if space == "ops" and name in ad.__all__ and name != "softmax_grad":
                continue
            path = f"{space}.{name}".lstrip(".")
            yield path
            if isinstance(kind := names.look_up(path), type):
                yield from (f"{path}.{member}" for member in members(kind))
    yield "ops.softmax_grad"
    yield "Tensor._local_value"


def members(kind):
    """What a class adds to its public bases, and to Python's own."""
    seen = set()
    for base in kind.__mro__:
        if base is not kind and base in (nn.Module, ad.Tensor, ad.optim.Optimizer):
            break
        if base.__module__.startswith("autodist"):
            seen |= vars(base).keys()
    machinery = [
        "init",
        "init_subclass",
        "new",
        "reduce",
        "deepcopy",
        "setattr",
        "getattr",
        "delattr",
    ]
    for name in sorted(seen):
        operator = name.startswith("__") and inspect.isfunction(getattr(kind, name, None))
        if not name.startswith("_") or (operator and name.strip("_") not in machinery):
            yield name


def signature(name):
    """Ops took their operands, and methods their object, by position alone."""
    value = names.look_up(name)
    if isinstance(value, Op):
        operands = [Parameter(each, Parameter.POSITIONAL_ONLY) for each in value.operands.split()]
        return inspect.Signature(operands)
    owner = names.look_up(name.rpartition(".")[0]) if "." in name else None
    if not callable(value) or value is ReduceType:
        return ""
    parameters = list(names.signature_of(value).parameters.values())
    if isinstance(owner, type) and inspect.isfunction(
        inspect.getattr_static(owner, name.split(".")[-1])
    ):
        count = len(parameters) if name.endswith("__") and "call" not in name else 1
        parameters[:count] = [
            each.replace(kind=each.POSITIONAL_ONLY) if each.kind in names.POSITIONAL else each
            for each in parameters[:count]
        ]
    return inspect.Signature(parameters)


def references(public):
    """Each public function and class that the release could pickle, leaving out methods."""
    pickles = {}
    for name in public:
        try:
            value = names.look_up(name)
            if callable(value) and "." not in getattr(value, "__qualname__", ""):
                pickles[name] = pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError):
            continue
    return pickles


def every_op(mesh):
    """A function that runs each op's samples, on random layouts, and what they leave out."""
    calls = {}
    for name in samples.SAMPLED:
        rng = samples.generator(name)
        for number, (call, arrays) in enumerate(samples.calls(name)):
            inputs = []
            for a in arrays:
                kinds = layouts.reduce_types(a.dtype)
                placements = layouts.random_placements(rng, 1, a.ndim, kinds)
                stop = a.dtype.kind != "f"
                inputs.append(layouts.place(rng, a, mesh, placements, stop_gradient=stop))
            calls[f"{name} {number}"] = call, inputs
            if OPS[name].expansion:  # which stands in for the op where gradients are needed
                calls[f"{name} {number} detached"] = call, [x.detach() for x in inputs]

    def program():
        return {
            f"{label}.{position}": y
            for label, (call, inputs) in calls.items()
            for position, y in enumerate(call(*inputs))
        }

    return program


def the_rest(mesh):
    """Creation, moves, writes, control flow, the random stream, and the layers' options."""
    cut = {"mesh": mesh, "placements": [Shard(0)]}
    x = ad.shard_tensor(objects.normal(5, 4), **cut, stop_gradient=False)
    q = ad.shard_tensor(objects.normal(2, 2, 3, 4), **cut, stop_gradient=False)
    count, layers = (
        ad.zeros(()),
        [(layer, *map(ad.to_tensor, arrays)) for layer, *arrays in objects.every_layer()],
    )
    layers = [each for each in layers if getattr(each[0], "momentum", 0) is not None]

    def program():
        nonlocal count
        count += 1
        ad.seed(3)
        written, thawed = x * 1, x.detach()
        written[1:3, ::2] = 0.5
        written[[0, 4], [1, 1]] = x[0, :2]
        written += x
        written += ad.reshard(x, mesh, [Partial()])
        whole = ad.reshard(x, mesh, [Replicate()])
        whole *= x
        thawed.stop_gradient = False
        with ad.fork_rng():
            forked = ad.rand(3)
        with ad.no_grad():
            untaped = x * float("inf")
        with ad.autocast("bfloat16"):
            lowered = x.detach() @ x.detach().T
        loop = ad.while_loop(lambda y, _: abs(y).sum() < 99, lambda y, _: (y * 2, y), [x, None])
        results = [
            *(
                written,
                thawed * 2,
                forked,
                untaped,
                lowered,
                count * 1,
                whole,
                loop[0],
                loop[1] + 1,
                x.detach() * 1j,
            ),
            ad.cond(x.sum() > 0, lambda: x + 1, lambda: -x),
            *(ad.reshard(x, mesh, [p]) for p in (Shard(1), Replicate(), Partial())),
            ad.reshard(x.detach(), mesh, [Partial(ReduceType.kRedMax)]),
            *(ad.full((3, 2), 1.5, **cut), ad.arange(1, 9, 2, **cut), ad.eye(3, 4, k=1, **cut)),
            *(ad.linspace(0, 1, 5, **cut), ad.rand(5, **cut), ad.randn(5, **cut)),
            *(ad.randint(0, 9, (5,), **cut), ad.einsum("ij,kj->ik", x, x)),
            F.scaled_dot_product_attention(q, q, q, is_causal=True, dropout_p=0.3),
            *(layer(*inputs) for layer, *inputs in layers),
        ]
        return {str(position): y for position, y in enumerate(results)}

    return program


def save_programs(folder):
    def main():
        mesh = ad.ProcessMesh([1, 0])
        for make in (every_op, the_rest):
            ad.to_static(make(mesh)).program().save(folder / make.__name__)

    ad.testing.simulate(main, 2)
    stored = {}

    def survey(region):
        for each in region["instructions"]:
            stored.setdefault(each.get("op") or each["builtin"], set()).update(each["attrs"])
            for inner in each["regions"]:
                survey(inner)

    for path in folder.glob("*/program.json"):
        survey(json.loads(path.read_text())["body"])
    unused = {*OPS, *ad.capture.builtins.BUILTINS} - stored.keys()
    assert unused == NEVER_SAVED, unused ^ NEVER_SAVED
    for name in OPS.keys() - NEVER_SAVED:
        op = OPS[name]
        named = {p for f in (op.rule, op.kernel) if callable(f) for p in parameters_of(f)}
        lacking = named - {"xp", "frame", *op.operands.replace("*", "").split()} - stored[name]
        # `g` is an operand under another name, and only qr and svd pass their rule a `full`.
        assert lacking <= ({"g"} if name in ("qr", "svd") else {"g", "full"}), (name, lacking)
    return {
        path.name: ad.testing.simulate(lambda path=path: objects.run_program(path), 2)[0]
        for path in sorted(folder.iterdir())
    }


def save_checkpoint(folder):
    def main():
        state = objects.training_state(sharded=True)
        objects.train(**state)
        next(iter(state["loader"]))
        ad.checkpoint.save(folder, state)
        return objects.resume(folder, sharded=True)

    return ad.testing.simulate(main, objects.RANKS)[0]


def save_sources(folder):
    """The docs' examples, the scripts, and a run of train.py that has stopped halfway."""
    (folder / "docs").mkdir(parents=True)
    for page in [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]:
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
        if blocks and page.stem != "architecture":  # which shows internals
            (folder / "docs" / f"{page.stem}.py").write_text("\n".join(blocks))
    for name in SCRIPTS:
        (folder / Path(name).name).write_bytes((RELEASE / "scripts" / name).read_bytes())
    (folder / "text").write_text(
        "A mesh is a grid of ranks, and a plan says how a model lies. " * 3
    )
    command = [sys.executable, "-B", "train.py", *TRAINING.split()]
    run = {"cwd": folder, "check": True, "env": {"PYTHONPATH": str(RELEASE)}}
    subprocess.run([each for each in command if each not in ("--checkpoint", "run")], **run)
    losses = [json.loads(line)["loss"] for line in (folder / "log").read_text().splitlines()]
    subprocess.run([*command, "--stop-after", "3"], **run)
    hessian = subprocess.check_output([sys.executable, "hessian.py"], cwd=folder, env=run["env"])
    return {"flags": TRAINING.split(), "losses": losses, "eigenvalue": float(hessian.split()[-1])}


def main():
    assert (RELEASE / "autodist" / "capture").is_dir(), f"{RELEASE} is not the release"
    public = list(dict.fromkeys(public_names()))
    (HERE / "names.txt").write_text("".join(f"{name}{signature(name)}\n" for name in public))

    pickles, values = {}, {}
    for name, (build, use) in objects.CASES.items():
        parts = ad.testing.simulate(lambda build=build: pickle.dumps(build()), objects.RANKS)
        pickles[name] = parts
        values[name] = ad.testing.simulate(
            lambda use=use, parts=parts: use(pickle.loads(parts[ad.get_rank()])), objects.RANKS
        )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        record = {
            "references": references(public),
            "pickles": pickles,
            "objects": values,
            "programs": save_programs(folder / "programs"),
            "checkpoint": save_checkpoint(folder / "checkpoint"),
            "sources": save_sources(folder / "sources"),
        }
        (folder / "record.pickle").write_bytes(pickle.dumps(record))
        with zipfile.ZipFile(HERE / "files.zip", "w", zipfile.ZIP_LZMA) as archive:
            for path in sorted(folder.rglob("*")):
                if path.is_file():
                    archive.write(path, path.relative_to(folder))


if __name__ == "__main__":
    main()

"""The zoo's jobs: a training step of each model, from weights and a batch that PyTorch drew."""

import gc
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import work
from ported import ported
from training import trainer
from zoo_sizes import SIZES

MODELS = Path(__file__).parents[2] / "tests" / "zoo" / "models"


def _source(side: str, name: str) -> ModuleType:
    return ported(MODELS / f"{name}.py", side)


def _sized(function: Callable[..., Any], sizes: Mapping[str, Any]) -> Any:
    known = inspect.signature(function).parameters
    return function(**{name: size for name, size in sizes.items() if name in known})


def made(side: str, name: str) -> tuple[ModuleType, Any, Any]:
    """The model's file, and a new model and batch from it at the benchmark's sizes."""
    source = _source(side, name)
    return source, _sized(source.Model, SIZES[name]), _sized(source.batch, SIZES[name])


def draw(folder: Path, name: str) -> work.Job:
    """Leaves the weights and the batch in `folder` for both sides, and counts a step's cost."""
    import counting

    _source("torch", name).torch.manual_seed(0)
    source, model, batch = made("torch", name)
    np.savez(folder / f"{name}.state.npz", **{k: x.numpy() for k, x in model.state_dict().items()})
    np.savez(folder / f"{name}.batch.npz", *(x.numpy() for x in batch))
    cost = counting.step_cost(model, lambda: source.loss(model, *batch))
    return work.Job(lambda: None, facts=cost)


def step(side: str, folder: Path, name: str) -> work.Job:
    source = _source(side, name)
    model, tensor = _sized(source.Model, SIZES[name]), source.torch.from_numpy
    with np.load(folder / f"{name}.state.npz") as state:
        model.load_state_dict({key: tensor(x) for key, x in state.items()})
    with np.load(folder / f"{name}.batch.npz") as arrays:
        batch = [tensor(x) for x in arrays.values()]
    return work.noting_losses(trainer(side, model, lambda: source.loss(model, *batch)))


def memory(side: str, folder: Path, name: str) -> work.Job:
    """The step, in a fresh process. One at the tiny size first loads all that is imported late."""
    source = _source(side, name)
    tiny = source.Model()
    trainer(side, tiny, lambda: source.loss(tiny, *source.batch(7)))()
    gc.collect()
    idle = work.resident_mib("VmRSS")
    return step(side, folder, name)._replace(facts={"idle_mib": idle})

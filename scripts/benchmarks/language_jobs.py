"""Jobs that language models need beyond the sweep's ops: decoding, and bfloat16."""

from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any

import work
from ported import PACKAGES, ported
from training import trainer

CACHE = (4, 8, 1024, 64)
"""Batch, key heads, positions and head width."""
GROUP = 4
"""Query heads for each key head."""
GPT, GPT_BATCH = "medium", 2


def _tensor(side: str, *shape: int) -> Any:
    values = work.matrix(shape[0] * shape[1] * shape[2], shape[3]).reshape(shape)
    return import_module(PACKAGES[side]).tensor(values)


def cache_write(side: str) -> work.Job:
    torch = import_module(PACKAGES[side])
    batch, heads, length, width = CACHE
    cache, positions = torch.zeros(CACHE), cycle(range(length))
    key = torch.tensor(work.matrix(batch * heads, width).reshape(batch, heads, width))

    def run() -> None:
        with torch.no_grad():
            cache[:, :, next(positions)] = key

    run()
    return work.repeated(run, values=[work.magnitude(cache)], flops=0, traffic=2 * 4 * key.numel())


def grouped_query(side: str) -> work.Job:
    torch = import_module(PACKAGES[side])
    batch, heads, length, width = CACHE
    query = _tensor(side, batch, heads * GROUP, 1, width)
    keys, values = _tensor(side, *CACHE), _tensor(side, *CACHE) + 1

    def run() -> Any:
        with torch.no_grad():
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(query, keys, values, enable_gqa=True)

    cost = {"flops": 4 * query.numel() * length, "traffic": 2 * 4 * keys.numel()}
    return work.repeated(run, values=[work.magnitude(run())], **cost)


def product(side: str, dtype: str = "float32") -> work.Job:
    torch = import_module(PACKAGES[side])
    m, k, n = work.PRODUCT
    x, w = (torch.tensor(work.matrix(rows, k)).to(getattr(torch, dtype)) for rows in (m, n))
    cost = {"flops": 2 * m * k * n, "traffic": x.element_size() * (m * k + k * n + m * n)}
    return work.repeated(lambda: x @ w.T, values=[work.magnitude(x @ w.T)], **cost)


def gpt(side: str, dtype: str) -> work.Job:
    """A training step, under autocast unless `dtype` is float32."""
    source = ported(Path(__file__).with_name("torch_gpt.py"), side)
    torch, model = source.torch, source.GPT(**work.SIZES[GPT], gelu="none")
    state = {name: torch.tensor(work.weight(name, p.shape)) for name, p in model.named_parameters()}
    model.load_state_dict(state | {"head.weight": state["embed.tokens.weight"]})
    ids, targets = (torch.tensor(each[:GPT_BATCH]) for each in work.batch(GPT))

    def loss() -> Any:
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=dtype == "bfloat16"):
            return source.loss(model(ids), targets)

    flops = work.step_flops(GPT, GPT_BATCH)
    return work.noting_losses(trainer(side, model, loss), flops=flops, traffic=0)

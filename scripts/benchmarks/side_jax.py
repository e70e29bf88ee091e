"""JAX's side of the benchmark: one jitted, data-parallel step on 2 host devices."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import work
from jax.sharding import Mesh, NamedSharding, PartitionSpec

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
mesh = Mesh(np.array(jax.devices()), ("x",))
ROWS, WHOLE = NamedSharding(mesh, PartitionSpec("x")), NamedSharding(mesh, PartitionSpec())
Parameters = dict[str, jax.Array]


def initial(vocabulary: int, context: int, width: int, heads: int, layers: int) -> Parameters:
    shapes = {"norm": (width,)}
    for block in (f"blocks.{index}" for index in range(layers)):
        shapes |= {f"{block}.{name}_norm": (width,) for name in ("attention", "mlp")}
        shapes |= {
            f"{block}.attention.{n}": (width, width) for n in ("query", "key", "value", "out")
        }
        shapes |= {f"{block}.up": (4 * width, width), f"{block}.down": (width, 4 * width)}
    named = {f"{name}.weight": shape for name, shape in shapes.items()}
    named |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    named |= {
        "embed.tokens.weight": (vocabulary, width),
        "embed.positions.weight": (context, width),
    }
    return jax.device_put({name: work.weight(name, shape) for name, shape in named.items()}, WHOLE)


def loss(p: Parameters, ids: jax.Array, targets: jax.Array, heads: int, layers: int) -> jax.Array:
    def linear(name: str, x: jax.Array) -> jax.Array:
        return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x) * p[f"{name}.weight"] + p[f"{name}.bias"]

    # Tokens are rows of one matrix throughout, which XLA runs faster than 3-d operands.
    x = (p["embed.tokens.weight"][ids] + p["embed.positions.weight"]).reshape(ids.size, -1)
    for block in (f"blocks.{index}" for index in range(layers)):
        h = norm(f"{block}.attention_norm", x)
        q, k, v = (
            linear(f"{block}.attention.{name}", h).reshape(*ids.shape, heads, -1)
            for name in ("query", "key", "value")
        )
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += linear(f"{block}.attention.out", mixed.reshape(x.shape))
        x += linear(
            f"{block}.down", jax.nn.gelu(linear(f"{block}.up", norm(f"{block}.mlp_norm", x)))
        )
    logits = norm("norm", x) @ p["embed.tokens.weight"].T
    picked = jnp.take_along_axis(logits, targets.reshape(-1, 1), 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - picked).mean()


def step(plan: str, size: str) -> work.Job:
    config = work.SIZES[size]

    @partial(jax.jit, donate_argnums=0, out_shardings=WHOLE)
    def update(state: Any, ids: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
        count, p, mean, square = state
        value, g = jax.value_and_grad(loss)(p, ids, targets, config["heads"], config["layers"])
        count += 1
        mean = {n: 0.9 * mean[n] + 0.1 * g[n] for n in p}
        square = {n: 0.999 * square[n] + 0.001 * g[n] ** 2 for n in p}
        spread = {n: jnp.sqrt(square[n] / (1 - 0.999**count)) + 1e-8 for n in p}
        stride = work.RATE / (1 - 0.9**count)
        p = {n: p[n] * (1 - work.RATE * 0.01) - stride * mean[n] / spread[n] for n in p}
        return (count, p, mean, square), value

    p = initial(**config)
    zeros = [jax.tree.map(jnp.zeros_like, p) for _ in range(2)]
    state = [(jax.device_put(np.float32(0), WHOLE), p, *zeros)]
    batch = jax.device_put(work.batch(size), ROWS)

    def run() -> float:
        state[0], value = jax.block_until_ready(update(state[0], *batch))
        return float(value)

    return work.noting_losses(run)


def product() -> work.Job:
    """Both devices work, each on one product, as both ranks do on the other sides."""
    m, k, n = work.PRODUCT
    x, w = jax.device_put(work.matrix(2 * m, k), ROWS), jax.device_put(work.matrix(n, k), WHOLE)
    multiply = jax.jit(lambda x, w: x @ w.T)
    return work.Job(lambda: multiply(x, w).block_until_ready(), 2)


if __name__ == "__main__":
    work.serve({"step": step, "product": product}, lambda: None)

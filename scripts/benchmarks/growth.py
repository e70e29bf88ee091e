"""Whether time and memory grow faster than the work: python scripts/benchmarks/growth.py"""

import os
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", AUTODIST_DEVICE="cpu")

import autodist as ad
from autodist import nn
from autodist.core.context import current

Work = Callable[[], object]


def tape(length: int) -> Work:
    def run() -> None:
        x = ad.ones(4, stop_gradient=False)
        for _ in range(length):
            x = ad.tanh(x)
        x.sum().backward()

    return run


def parameters(count: int) -> Work:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(count // 2)))
    optimizer = ad.optim.AdamW(model.parameters())

    def run() -> None:
        model(ad.ones((4, 16))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def tensor(rows: int) -> Work:
    x = ad.randn((rows, 1000), stop_gradient=False)
    return lambda: ad.grad(ad.softmax(nn.functional.gelu(nn.functional.layer_norm(x, 1000))), x, x)


def context(length: int) -> Work:
    x = ad.randn((1, 4, length, 64), stop_gradient=False)
    return lambda: ad.grad(
        nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True), x, x
    )


def window(length: int) -> Work:
    x, attend = (
        ad.randn((1, 4, length, 64), stop_gradient=False),
        nn.functional.scaled_dot_product_attention,
    )
    return lambda: ad.grad(attend(x, x, x, is_causal=True, window=256), x, x)


def segments(length: int) -> Work:
    x, attend = (
        ad.randn((1, 4, length, 64), stop_gradient=False),
        nn.functional.scaled_dot_product_attention,
    )
    ids = ad.arange(length) // 256
    return lambda: ad.grad(attend(x, x, x, is_causal=True, segment_ids=ids), x, x)


def routed(tokens: int, experts: int = 8) -> Work:
    layer, x = nn.MixtureOfExperts(128, 128, experts), ad.randn((tokens, 128), stop_gradient=False)
    return lambda: ad.grad(layer(x)[0], [x, *layer.parameters()], x)


def samples(count: int) -> Work:
    w, x = ad.randn((128, 128)), ad.randn((count, 16, 128))
    slopes = ad.func.grad(lambda w, x: ad.tanh(x @ w).sum())
    return lambda: ad.func.vmap(slopes, (None, 0))(w, x)


def microbatches(count: int) -> Work:
    mesh, x = ad.init_mesh(x=1), ad.ones((4 * count, 16))
    stages = [nn.Linear(16, 16) for _ in range(4)]
    pipeline = ad.parallel.Pipeline(stages, [mesh] * 4, nn.functional.mse_loss, microbatches=count)
    return lambda: pipeline.step(x, x)


def searched(blocks: int) -> Work:
    with nn.lazy_init():
        model = nn.Sequential(
            *(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(blocks))
        )
    x, machine = ad.zeros((64, 128, 512), device="meta"), ad.parallel.Machine.preset("a100-80gb", 8)
    return lambda: ad.parallel.search(model, lambda m, x: m(x).square().mean(), x, machine=machine)


def measure(run: Work) -> tuple[float, int]:
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - began)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds[1:]), peak


def headers(ranks: int) -> int:
    """The messages that precede a large group's collective, which the library then runs."""

    def main() -> int:
        ad.barrier()
        return sum(current().channel.guard.begun.values())

    return max(ad.testing.simulate(main, ranks))


def main() -> None:
    print("| Ten times the | From | Work | Time | Peak memory |\n|---|--:|--:|--:|--:|")
    for name, build, size, more in (
        ("tape length", tape, 1_000, 10),
        ("tape length", tape, 10_000, 10),
        ("tape length", tape, 100_000, 10),
        ("parameter count", parameters, 400, 10),
        ("tensor rows", tensor, 4_000, 10),
        ("context", context, 512, 100),
        ("context under a window", window, 4_096, 10),
        ("context in segments", segments, 4_096, 10),
        ("tokens through experts", routed, 8_192, 10),
        ("experts, for 32,768 tokens", partial(routed, 32_768), 8, 1),
        ("samples under vmap", samples, 400, 10),
        ("microbatches", microbatches, 20, 10),
        ("blocks in a search", searched, 4, 10),
    ):
        (seconds, peak), (later, higher) = measure(build(size)), measure(build(10 * size))
        print(f"| {name} | {size:,} | {more}× | {later / seconds:.1f}× | {higher / peak:.1f}× |")
    counts = ", ".join(f"{headers(ranks)} at {ranks}" for ranks in (16, 64, 256))
    print(f"\nHeaders that a rank sends before MPI's own collective, by group size: {counts}.")


if __name__ == "__main__":
    main()

"""What keeps a training step's launches few, and the counts that it comes to."""

import gc
import importlib
import weakref

import numpy as np
import pytest
import torch

import autodist as ad
from autodist.backend import backend_for
from autodist.backend.cuda import casts, vetoes
from autodist.nn import functional as F
from tests.cuda import cublas_stand_in
from tests.support.jobs import ROOT


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def rounded(array, dtype="bfloat16"):
    return array.astype(dtype).astype(float)


def names(found):
    return [each.name for each in found]


@pytest.fixture
def fresh_vetoes(monkeypatch):
    monkeypatch.setattr(vetoes, "job", vetoes.Job())


def test_a_step_of_a_small_gpt_keeps_to_its_budget(launches, fresh_vetoes, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "benchmarks")
    script = importlib.import_module("gpu_budget")
    one, two = (script.budget(script.gpt.Config(64, 128, 32, 2, n), 2, repeats=1) for n in (1, 2))
    for facts in (one, two):
        assert (facts["waits"], facts["layout_copies"], facts["casts_per_weight"]) == (0, 0, 1)
    per_layer = two["launches"] - one["launches"]
    assert per_layer <= 49
    assert one["launches"] + 11 * per_layer <= 700
    # Six linear layers and the head, with one product forward and two backward.
    products = ("autocast_linear", "matmul", "wide_matmul", "wide_outer_sum")
    assert sum(one["ops"][op]["launches"] for op in products) == 3 * 7
    assert one["flops"] >= 6 * 256 * (12 * 32 * 32 + 32 * 64)


def test_the_stand_in_counts_cupys_own_launches_and_no_views(launches):
    x = backend_for("cuda").xp.ones((4, 6), "float32")
    with launches() as found:
        x.T[1:].reshape(5, 4), x.astype("float32", copy=False)
        x.T.reshape(24), x + x[0], x.sum(), x.astype("float16")
    facts = [(each.name, each.count, each.nbytes, each.only_layout) for each in found]
    assert facts == [
        ("reshape", 1, 192, True),
        ("add", 1, 216, False),
        ("sum", 2, 100, False),
        ("astype", 1, 144, False),
    ]


@pytest.mark.parametrize("shape", [(1, 8), (300, 9), (4099, 131), (70, 1030), (0, 8)])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_columns_are_summed_alike_again_and_again(cuda, shape, dtype):
    values = (normal(*shape) * 3).round().astype(dtype)
    x = ad.to_tensor(values)
    for _ in range(2):  # the tickets must have returned to 0
        np.testing.assert_array_equal(x.sum(0).numpy(), values.astype(float).sum(0).astype(dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("text", ["plain", "rows", "columns"])
def test_a_linear_layer_under_autocast_gives_the_gradients_of_its_casts(cuda, dtype, text):
    arrays, g = [normal(2, 5, 16), normal(24, 16), normal(24)], normal(2, 5, 24).astype(dtype)
    x, weight, bias = leaves = [torch.tensor(rounded(a, dtype), requires_grad=True) for a in arrays]
    expected = x @ weight.T + bias
    slopes = torch.autograd.grad(expected, leaves, torch.tensor(g.astype(float)))
    ulp = 2.0**-8 if dtype == "bfloat16" else 2.0**-11

    def main():
        given = [ad.to_tensor(a, stop_gradient=False) for a in arrays]
        if text != "plain":
            mesh, whole = ad.init_mesh(x=3), ad.Replicate()
            cuts = [ad.Shard(0), whole, whole] if text == "rows" else [whole, *[ad.Shard(0)] * 2]
            given = [ad.shard_tensor(a, mesh, [p]) for a, p in zip(given, cuts)]
        with ad.autocast(dtype):
            y = F.linear(*given)
        assert y.dtype == dtype
        np.testing.assert_allclose(y.numpy().astype(float), expected.detach(), ulp, 1e-5)
        # Where the weight is whole, no gradient passes through bfloat16.
        tolerance = 2 * ulp if text == "columns" or dtype == "float16" else 1e-6
        for found, slope in zip(ad.grad(y, given, ad.to_tensor(g)), slopes):
            assert found.dtype == "float32"
            np.testing.assert_allclose(
                found.numpy(), slope, 0, tolerance * slope.abs().max().item()
            )

    ad.testing.simulate(main, 1 if text == "plain" else 3)


def test_a_linear_layer_under_autocast_composes_as_on_the_cpu(cuda):
    def results(device):
        x, weight, bias = (
            ad.to_tensor(normal(*shape), device=device) for shape in [(3, 5, 8), (8, 8), (8,)]
        )

        def loss(weight, x):
            with ad.autocast("bfloat16"):
                return (ad.tanh(F.linear(F.linear(x, weight, bias) / 4, weight)).float() ** 2).sum()

        grad = ad.func.grad(loss)
        return [
            ad.func.vmap(grad, (None, 0))(weight / 4, x),
            ad.func.jvp(loss, (weight / 4, x), (weight, x))[1],
            ad.func.grad(lambda x: (grad(weight / 4, x) ** 2).sum())(x),
            ad.to_static(loss)(weight / 4, x),
        ]

    for found, expected in zip(results("cuda"), results("cpu")):
        expected = expected.numpy()
        np.testing.assert_allclose(found.numpy(), expected, 0, 3e-2 * np.abs(expected).max())


def test_the_product_adds_the_bias_unless_an_operand_is_out_of_line(launches):
    x, weight, bias = (
        ad.to_tensor(normal(*s).round(), "bfloat16") for s in [(5, 17), (8, 16), (9,)]
    )
    aligned, slow = ad.to_tensor(x[:, :16].numpy()), ["repeat_row", "gemmEx"]
    F.linear(aligned, weight, bias[:8])  # the trial
    for case, wanted in [
        ((aligned, weight, bias[:8]), ["cublasLtMatmul"]),
        ((aligned, weight, bias[1:]), slow),
        ((x[:, :16], weight, bias[:8]), slow),
        ((aligned, weight[:7], bias[:7]), slow),
    ]:
        with launches() as found:
            y = F.linear(*case)
        a, b, c = (each.numpy().astype(float) for each in case)
        assert (names(found), y.tolist()) == (wanted, (a @ b.T + c).tolist())


@pytest.mark.parametrize("fault", ["wrong", "refused"])
@pytest.mark.parametrize("function", ["cublasLtMatmul", "cublasGemmGroupedBatchedEx"])
def test_a_function_that_fails_its_trial_is_left_alone_after_one_warning(
    function, fault, launches, fresh_vetoes, monkeypatch
):
    def broken(*arguments):
        assert fault == "wrong"

    def run():
        if function == "cublasLtMatmul":
            return (
                F.linear(*(ad.ones(shape, "bfloat16") for shape in [(3, 8), (8, 8), 8])).numpy() - 1
            )
        gpu = backend_for("cuda")
        return gpu.grouped_product(gpu.xp.ones((3, 8)), gpu.xp.ones((3, 8, 8)), [1, 1, 1]).get()

    monkeypatch.setitem(cublas_stand_in.FUNCTIONS, function, broken)
    with pytest.warns(RuntimeWarning, match="is wrong" if fault == "wrong" else "status 7"):
        assert (run() == 8).all()
    assert (run() == 8).all()
    assert len(vetoes.job.unsent) == 1  # for the other ranks


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(
    ("width", "counts"), [(8, [3, 0, 1, 7, 2]), (5, [3, 0, 1, 7]), (8, [0, 4])]
)
def test_grouped_products_are_those_of_each_group(cuda, width, counts, dtype):
    shapes = (sum(counts), 16), (sum(counts), width), (len(counts), 16, width)
    x, y, weights = arrays = [normal(*shape).round() for shape in shapes]
    groups = np.repeat(np.arange(len(counts)), counts)
    a, b, c = (cuda.from_host(each.astype(dtype)) for each in arrays)
    outer = [x[groups == group].T @ y[groups == group] for group in range(len(counts))]
    for found, expected in [
        (cuda.grouped_product(a, c, counts), np.einsum("ri,rio->ro", x, weights[groups])),
        (cuda.grouped_product(b, c, counts, True), np.einsum("ro,rio->ri", y, weights[groups])),
        (cuda.grouped_outer(a, b, counts), outer),
    ]:
        np.testing.assert_array_equal(found.get().astype(float), expected)


def test_the_launches_of_experts_do_not_grow_with_their_number(launches):
    def count(experts):
        x, scores = ad.ones((32, 8), stop_gradient=False), ad.ones((32, 2))
        ids = ad.to_tensor(np.arange(64).reshape(32, 2) % experts)
        up, down = (ad.ones((experts, 8, 8), stop_gradient=False) for _ in range(2))
        with launches() as found:
            F.experts(x, ids, scores, up, down).sum().backward()
        return sum(each.count for each in found)

    count(4)  # the trial
    assert count(4) == count(32)


def test_fourier_transforms_go_to_cufft(launches):
    x = ad.to_tensor(normal(3, 8), stop_gradient=False)
    with launches() as found:
        ad.fft.irfft(ad.fft.ifft(ad.fft.fft(ad.fft.rfft(x)))).sum().backward()
    transforms = [each.name for each in found if "fft" in each.name]
    assert transforms == ["rfft", "fft", "ifft", "irfft"] * 2
    assert {each.by for each in found if "fft" in each.name} == {"CuPy"}


class Trained:
    """A weight that Adam has updated after a product under autocast."""

    def __init__(self, dtype="bfloat16"):
        self.dtype, self.weight = dtype, ad.nn.Parameter(ad.to_tensor(normal(8, 8)))
        self.optimizer = ad.optim.AdamW([self.weight], lr=0.1)
        self.step()

    def cast(self):
        with ad.autocast(self.dtype):
            return ad.eye(8, dtype=self.dtype) @ self.weight

    def step(self):
        self.cast().sum().backward()
        self.optimizer.step()

    def is_cast_right(self):
        return self.cast().tolist() == rounded(self.weight.numpy(), self.dtype).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_adam_makes_the_next_cast_of_a_small_weight(dtype, launches, monkeypatch):
    def casts_in_a_product(run):
        with launches() as found:
            assert run.is_cast_right()
        return sum(x is run.weight._data for each in found for x in each.arguments)

    run = Trained(dtype)
    address = run.weight._data.data.ptr
    assert [casts_in_a_product(run), casts_in_a_product(run)] == [0, 1]
    run.step()
    assert run.weight._data.data.ptr == address
    monkeypatch.setattr(casts, "LARGEST", 63)
    ad.core.context.current().cache.clear()
    assert casts_in_a_product(Trained(dtype)) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run.weight.__setitem__(slice(2), 5.0),
        lambda run: run.weight.__setitem__([1, 3], 5.0),
        lambda run: run.weight.mul_(2),
        lambda run: run.optimizer.step(),
        lambda run: ad.optim.Adam([run.weight], lr=0.5).step(),
        lambda run: setattr(run, "dtype", "float16"),
    ],
)
def test_a_cast_that_adam_made_is_never_stale(cuda, change):
    run = Trained()
    with ad.no_grad():
        change(run)
    assert run.is_cast_right()


def test_a_cast_that_nobody_takes_goes_with_the_next_update_or_the_optimizer(cuda):
    run = Trained()
    replaced = weakref.ref(run.weight._data)
    with ad.no_grad():
        run.weight.mul_(2)
    run.step()
    last = weakref.ref(run.weight._data)
    assert replaced() is None
    del run
    gc.collect()
    assert last() is None

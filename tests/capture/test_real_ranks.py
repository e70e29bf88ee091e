"""The GPT and a fixed-point iteration, captured on 8 ranks by tests/test_shared_jobs.py."""

from pathlib import Path

import numpy as np

import autodist as ad
from autodist import Replicate, Shard
from tests.capture.comparing import check
from tests.capture.test_control_flow import solve
from tests.support.models import Run


def fixed_point_inputs():
    mesh, rng = ad.init_mesh(dp=4, tp=2), np.random.default_rng(0)
    x, w = rng.normal(size=(7, 5)), rng.normal(size=(5, 5)) / 5
    return (
        ad.shard_tensor(x, mesh, [Shard(0), Replicate()], stop_gradient=False),
        ad.shard_tensor(w, mesh, [Replicate(), Shard(0)], stop_gradient=False),
    )


def check_gpt(model, program, ids):
    parameters, own = dict(model.named_parameters()), program.state_dict()
    check(model, program, ids, extra=parameters.values(), own=[own[name] for name in parameters])


def capture_and_save(directory):
    run = Run(tp=2, sp=True, layers=2)
    ids, _ = run.batch()
    static = ad.to_static(run.model)
    static.program(ids)
    run.step()
    check(run.model, static, ids, extra=list(run.model.parameters()))
    program = static.program(ids)
    check_gpt(run.model, program.clone(), ids)
    program.save(Path(directory, "gpt"))

    x, w = fixed_point_inputs()
    program = ad.to_static(solve).program(x, w, ad.to_tensor(0.5))
    for each, tolerance in [(program, 0.1), (program.clone(), 0.001)]:
        check(solve, each, x, w, ad.to_tensor(tolerance))
    program.save(Path(directory, "solve"))


def load_and_run(directory):
    run = Run(tp=2, sp=True, layers=2)
    ids, _ = run.batch()
    run.step()
    check_gpt(run.model, ad.load_program(Path(directory, "gpt")), ids)
    program, inputs = ad.load_program(Path(directory, "solve")), fixed_point_inputs()
    few, many = (check(solve, program, *inputs, ad.to_tensor(t))[0].item() for t in (0.1, 0.001))
    assert 1 < few < many


def test_a_fully_sharded_model_is_captured():
    def main():
        run = Run(zero=3, layers=1)
        ids, targets = run.batch()
        grads = []
        for model in (run.model, ad.to_static(run.model)):
            with ad.fork_rng():
                loss = ad.nn.functional.cross_entropy(model(ids), targets, axis=-1)
            grads.append([g.numpy() for g in ad.grad(loss, list(model.parameters()))])
        for pair in zip(*grads, strict=True):
            np.testing.assert_allclose(*pair, 1e-5, 1e-7)

    ad.testing.simulate(main, 3)

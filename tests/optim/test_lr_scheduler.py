"""The schedules against PyTorch's."""

import json

import numpy as np
import pytest
import torch

import autodist as ad

SCHEDULES = {
    "lambda": lambda s, o: [s.LambdaLR(o, [lambda t: 1 / (1 + t), lambda t: 0.9**t])],
    "constant": lambda s, o: [s.ConstantLR(o, 0.25, 3)],
    "linear": lambda s, o: [s.LinearLR(o, 0.1, 0.8, 4)],
    "linear to zero": lambda s, o: [s.LinearLR(o, 1, 0, 6)],
    "cosine": lambda s, o: [s.CosineAnnealingLR(o, 5, 0.01)],
    "step": lambda s, o: [s.StepLR(o, 3, 0.5)],
    "exponential": lambda s, o: [s.ExponentialLR(o, 0.9)],
    "multistep": lambda s, o: [s.MultiStepLR(o, [9, 2, 2])],
    "combined": lambda s, o: [s.LinearLR(o, 0.1), s.StepLR(o, 3)],
    "sequence": lambda s, o: [
        s.SequentialLR(o, [s.LinearLR(o, 0.1), s.CosineAnnealingLR(o, 9), s.StepLR(o, 2)], [3, 11])
    ],
    "multiplicative": lambda s, o: [s.MultiplicativeLR(o, lambda t: 0.9 + t / 100)],
    "polynomial": lambda s, o: [s.PolynomialLR(o, 7, 2.0)],
    "restarts": lambda s, o: [s.CosineAnnealingWarmRestarts(o, 3, eta_min=0.1)],
    "longer restarts": lambda s, o: [s.CosineAnnealingWarmRestarts(o, 2, 2)],
    "cyclic": lambda s, o: [s.CyclicLR(o, 0.1, [1, 3], 2, 3, "triangular2")],
    "cyclic by step": lambda s, o: [s.CyclicLR(o, 0.1, 1, 3, mode="exp_range", gamma=0.9)],
    "cyclic by function": lambda s, o: [
        s.CyclicLR(o, 0.1, 1, 2, scale_fn=lambda n: 1 / n, cycle_momentum=False)
    ],
    "one cycle": lambda s, o: [s.OneCycleLR(o, [1, 2], epochs=5, steps_per_epoch=4)],
    "three phases": lambda s, o: [
        s.OneCycleLR(o, 1, 21, pct_start=0.25, anneal_strategy="linear", three_phase=True)
    ],
    "chained": lambda s, o: [s.ChainedScheduler([s.ConstantLR(o, 0.5, 3), s.StepLR(o, 4)])],
    "warm-up and restarts": lambda s, o: [
        s.SequentialLR(o, [s.LinearLR(o, 0.1), s.CosineAnnealingWarmRestarts(o, 4)], [3])
    ],
    "plateau": lambda s, o: [s.ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[0.01, 0])],
    "plateau of a score": lambda s, o: [s.ReduceLROnPlateau(o, "max", 0.5, 0, 0.3, "abs")],
}
METRICS = [5, 4, 4.1, 4, 3.9999, 4.2, 4.4, 5.2, 3, 5.6, 3, 3, 7, 3, 3, 3, 2, 2, 2, 2]


def build(library, name):
    params = [library.nn.Parameter(library.ones(1)) for _ in range(2)]
    optimizer = library.optim.SGD([{"params": params[0]}, {"params": params[1], "lr": 2}], lr=0.5)
    return optimizer, SCHEDULES[name](library.optim.lr_scheduler, optimizer)


def rates(optimizer, schedules, steps, momenta=True):
    seen = []
    for _ in range(steps):
        seen.append([group["lr"] for group in optimizer.param_groups])
        assert schedules[-1].get_last_lr() == seen[-1]
        if momenta:
            seen.append([group["momentum"] for group in optimizer.param_groups])
        optimizer.step()
        for each in schedules:
            each.step(*[METRICS[each.last_epoch]] if hasattr(each, "patience") else [])
    return seen


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_match_pytorch(name):
    ours, theirs = (rates(*build(library, name), 20) for library in (ad, torch))
    np.testing.assert_allclose(ours, theirs, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_resumes_exactly_from_json(name):
    (optimizer, schedules), (fresh, resumed) = build(ad, name), build(ad, name)
    rates(optimizer, schedules, 4)
    fresh.load_state_dict(optimizer.state_dict())
    for old, new in zip(schedules, resumed):
        new.load_state_dict(json.loads(json.dumps(old.state_dict())))
    assert rates(fresh, resumed, 12) == rates(optimizer, schedules, 12)


def test_a_warm_up_may_start_from_zero_or_be_empty():
    s = ad.optim.lr_scheduler
    for steps, expected in [(2, [0, 0.5, 1, 0.5]), (0, [1, 0.5, 0, 0.5])]:
        o = ad.optim.SGD([ad.nn.Parameter([1.0])], lr=1)
        both = s.SequentialLR(o, [s.LinearLR(o, 0, 1, steps), s.CosineAnnealingLR(o, 2)], [steps])
        np.testing.assert_allclose(np.ravel(rates(o, [both], 4, False)), expected)


def test_bad_settings_and_foreign_state_are_refused():
    optimizer, (schedule,) = build(ad, "sequence")
    with pytest.raises(ValueError, match="T_max is 0"):
        ad.optim.lr_scheduler.CosineAnnealingLR(optimizer, 0)
    with pytest.raises(ValueError, match="milestones"):
        ad.optim.lr_scheduler.SequentialLR(optimizer, [schedule], [3])
    other = build(ad, "step")[1][0]
    for target, source in [(schedule, other), (other, schedule)]:
        with pytest.raises(ValueError, match="saved"):
            target.load_state_dict(source.state_dict())


@pytest.mark.parametrize("name", SCHEDULES)
def test_pytorchs_state_loads(name):
    (optimizer, schedules), (fresh, resumed) = build(torch, name), build(ad, name)
    rates(optimizer, schedules, 4)
    fresh.load_state_dict(optimizer.state_dict())
    for old, new in zip(schedules, resumed):
        new.load_state_dict(old.state_dict())
    np.testing.assert_allclose(
        rates(fresh, resumed, 12), rates(optimizer, schedules, 12), rtol=1e-12, atol=1e-15
    )


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", ["cosine", "multistep", "polynomial", "longer restarts"])
def test_a_jump_to_an_epoch_matches_pytorch(name):
    def jumps(library):
        optimizer, (schedule,) = build(library, name)
        optimizer.step()
        for epoch in (4, 1, 6.5, 9):
            schedule.step(epoch)
            yield schedule.get_last_lr()

    np.testing.assert_allclose(list(jumps(ad)), list(jumps(torch)), rtol=1e-12)


def test_one_cycle_moves_adams_first_beta_and_ends():
    def betas(library):
        optimizer = library.optim.Adam([library.nn.Parameter(library.ones(1))])
        schedule = library.optim.lr_scheduler.OneCycleLR(optimizer, 1, 8)
        for _ in range(8):
            yield optimizer.param_groups[0]["betas"]
            optimizer.step()
            schedule.step()
        with pytest.raises(ValueError, match="8"):
            schedule.step()

    np.testing.assert_allclose(list(betas(ad)), list(betas(torch)), rtol=1e-12)


def test_a_chain_starts_afresh_inside_a_sequence():
    s, o = ad.optim.lr_scheduler, ad.optim.SGD([ad.nn.Parameter([1.0])], lr=1)
    chain = s.ChainedScheduler([s.ConstantLR(o, 0.5, 2), s.ExponentialLR(o, 0.1)])
    both = s.SequentialLR(o, [s.ConstantLR(o, 0.25), chain], [1])
    np.testing.assert_allclose(np.ravel(rates(o, [both], 4, False)), [0.25, 0.5, 0.05, 0.01])


def test_a_schedule_written_for_pytorch_runs_and_resumes():
    class Harmonic(ad.optim.lr_scheduler.LRScheduler):
        def __init__(self, optimizer, verbose=False):
            self.verbose = verbose
            super().__init__(optimizer)

        def get_lr(self):
            return [base / self._step_count for base in self.base_lrs]

    old, new = (Harmonic(ad.optim.SGD([ad.nn.Parameter([1.0])], lr=6)) for _ in range(2))
    old.step()
    new.load_state_dict(old.state_dict())
    new.step()
    assert (old.get_last_lr(), new.get_last_lr()) == ([3], [2])

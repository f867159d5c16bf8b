import pytest
import torch

import sparsefn as sf

S = sf.schedules


@pytest.mark.parametrize(
    ("schedule", "values"),
    [
        (S.constant(3.0), [3, 3, 3]),
        (S.linear(1.0, 0.0, 4), [1, 0.75, 0.5, 0.25, 0, 0]),
        (S.cosine(1.0, 3, end=0.2), [1, 0.8, 0.4, 0.2, 0.2]),
        (S.warmup(S.linear(1.0, 0.0, 2), 2), [0, 0.5, 1, 0.5, 0]),
        (S.join([5.0, S.linear(1.0, 3.0, 2)], [2]), [5, 5, 1, 2, 3, 3]),
    ],
)
def test_values(schedule, values):
    assert [float(schedule(torch.tensor(n))) for n in range(len(values))] == pytest.approx(values)


@pytest.mark.parametrize(
    ("schedule", "kind", "options"),
    [
        (S.step(1.0, 7, 0.5), "StepLR", {"step_size": 7, "gamma": 0.5}),
        (S.multi_step(1.0, [3, 3, 20]), "MultiStepLR", {"milestones": [3, 3, 20]}),
        (S.exponential(1.0, 0.9), "ExponentialLR", {"gamma": 0.9}),
        (
            S.warm_restarts(1.0, 6, end=0.1),
            "CosineAnnealingWarmRestarts",
            {"T_0": 6, "eta_min": 0.1},
        ),
        (S.warm_restarts(1.0, 1, growth=3), "CosineAnnealingWarmRestarts", {"T_0": 1, "T_mult": 3}),
        (S.warm_restarts(1.0, 5, growth=2), "CosineAnnealingWarmRestarts", {"T_0": 5, "T_mult": 2}),
        (
            S.cyclic(0.1, 1.0, 3, 5),
            "CyclicLR",
            {"base_lr": 0.1, "max_lr": 1.0, "step_size_up": 3, "step_size_down": 5},
        ),
    ],
)
def test_equal_to_torchs_schedulers(schedule, kind, options):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, **options)
    for step in range(130):
        assert float(schedule(torch.tensor(step))) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()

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

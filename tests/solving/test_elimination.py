"""Ranking whole inputs, against least squares on every candidate."""

import pytest
import torch

from sparsefn.solving.elimination import Reader, eliminate


def layer(inputs, outputs, seed):
    generator = torch.Generator().manual_seed(seed)
    x, mixing, weight = (
        torch.randn(*shape, generator=generator, dtype=torch.float64)
        for shape in ((200, inputs), (inputs, inputs), (outputs, inputs))
    )
    return x @ (mixing * 0.3 + torch.eye(inputs)), weight


def reader(x, weight, units, number):
    return Reader.of(weight[None], torch.linalg.inv(x.T @ x)[None], units, number)


def refitted_error(x, weight, units, gone):
    kept, wanted = x[:, ~torch.isin(units, torch.tensor(gone))], x @ weight.T
    return float((kept @ torch.linalg.lstsq(kept, wanted).solution - wanted).square().sum())


@pytest.mark.parametrize(
    "layers",
    [
        [[0, 1, 2, 3, 4, 5]],
        [[0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]],
        [[5, 4, 3, 2, 1, 0], [0, 1, 2, -1, -1, 0, 1, 2, 2]],
    ],
    ids=["channels", "heads", "two readers, one with a part of the units and other inputs"],
)
def test_each_step_removes_the_unit_that_least_squares_misses_least(layers):
    layers = [(*layer(len(units), 4, at), torch.tensor(units)) for at, units in enumerate(layers)]
    gone, errors = [], [0.0]
    for _ in range(4):
        error, unit = min(
            (sum(refitted_error(*one, [*gone, unit]) for one in layers), unit)
            for unit in set(range(6)) - set(gone)
        )
        gone.append(unit)
        errors.append(error)
    found = eliminate([reader(*one, 6) for one in layers], 4)
    assert found.order[:4].tolist() == gone
    assert sorted(found.order.tolist()) == list(range(6))
    steps = torch.tensor(errors, dtype=torch.float64).diff()
    torch.testing.assert_close(found.costs[:4], steps.cummax(0).values)
    assert found.costs[4:].isinf().all()


def test_of_two_inputs_that_say_the_same_only_one_goes_even_in_one_round():
    x, weight = layer(96, 8, 0)
    x[:, 4:8] = x[:, :4] + 1e-3 * x[:, 4:8]
    weight[:, :8] *= 10
    gone = eliminate([reader(x, weight, torch.arange(96), 96)], 8).order[:8]
    assert sorted((gone[gone < 8] % 4).tolist()) == [0, 1, 2, 3]

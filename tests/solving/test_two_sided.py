"""Rounding and pruning under a Hessian of the outputs too, against the formulas written out."""

import pytest
import torch

import sparsefn as sf
from sparsefn.solving import admm, codes
from sparsefn.solving.problem import Goal
from sparsefn.solving.sweeps import feedback_of, sweep
from sparsefn.solving.wavefront import Wavefront


def hessians(count, size, seed, rank=None):
    generator = torch.Generator().manual_seed(seed)
    mixing = torch.randn(count, rank or size // 2, size, generator=generator, dtype=torch.float64)
    return mixing.mT @ mixing / mixing.shape[1] + 0.1 * torch.eye(size)


def weight_of(outputs, inputs):
    generator = torch.Generator().manual_seed(2)
    return torch.randn(1, outputs, inputs, generator=generator, dtype=torch.float64)


def loss(error, hessian, blocks):
    return float((torch.block_diag(*blocks) @ error[0] @ hessian[0] * error[0]).sum())


def rounded_one_by_one(target, hessian, order):
    """Rounds each entry in turn, and then moves all that are left to their best values."""
    values = target.clone()
    for done, at in enumerate(order, 1):
        values[at], fixed, free = values[at].round(), order[:done], order[done:]
        pull = hessian[free][:, fixed] @ (target - values)[fixed]
        values[free] = target[free] + torch.linalg.solve(hessian[free][:, free], pull)
    return values


@pytest.mark.parametrize(("blocks", "width"), [(1, 4), (2, 4), (2, 12)])
def test_the_wavefront_rounds_as_one_entry_after_another_does(blocks, width):
    hessian, of_outputs, weight = (
        hessians(1, 12, 0),
        hessians(blocks, 6, 1),
        weight_of(6 * blocks, 12),
    )
    front = Wavefront(hessian, of_outputs, width)

    def round_tiles(tiles, values, upper):
        return sweep(values, feedback_of(upper), lambda at, rest: rest[:, :1].round())

    found = front.restored(front.sweep(front.arranged(3 * weight.mT), round_tiles)).mT
    whole = torch.block_diag(*of_outputs)
    rows = whole.diagonal().argsort(descending=True)
    order = (rows[:, None] * 12 + torch.arange(12)).flatten()
    wanted = rounded_one_by_one(3 * weight.flatten(), torch.kron(whole, hessian[0]), order)
    assert torch.equal(found.flatten(), wanted)


@pytest.mark.parametrize(
    "format",
    [sf.formats.integer(3, group=64), sf.formats.gguf("Q4_K"), sf.formats.nvfp4()],
    ids=lambda format: format.name,
)
@pytest.mark.parametrize("transposed", [False, True])
def test_rounding_moves_its_error_to_the_outputs_that_cost_least(format, transposed):
    hessian, blocks = hessians(1, 256, 0).float(), hessians(2, 32, 1, rank=2).float()
    weight = weight_of(64, 256).float()
    goal = Goal("w", (256, 64) if transposed else (64, 256), sf.Layout(transposed), format=format)
    plain, _ = codes.quantize(weight, hessian, None, None, goal, 2)
    found, grid = codes.quantize(weight, hessian, blocks, None, goal, 2)
    assert torch.equal(format.round(found, goal.spread(grid)), found)
    assert loss(found - weight, hessian, blocks) < 0.5 * loss(plain - weight, hessian, blocks)


def test_the_kept_weights_reach_the_least_squares_solution():
    hessian, blocks, target = hessians(1, 8, 0), hessians(2, 3, 1), weight_of(6, 8)
    kept = target.abs() > 0.6
    found = admm.fit_kept(target, hessian, blocks, kept.double(), target, 60)
    whole, free = torch.kron(torch.block_diag(*blocks), hessian[0]), kept.flatten()
    wanted = torch.linalg.solve(whole[free][:, free], whole[free] @ target.flatten())
    assert torch.allclose(found[kept], wanted, atol=1e-8)
    assert not found[~kept].any()


def test_pruning_moves_its_error_to_the_outputs_that_cost_least():
    hessian, blocks = hessians(1, 64, 0).float(), hessians(1, 32, 1, rank=4).float()
    weight, goal = (
        weight_of(32, 64).float(),
        Goal("w", (32, 64), sf.Layout(), sf.patterns.n_of_m(2, 4), 0.5),
    )
    statistics = sf.solvers.Statistics(hessian, torch.tensor([1e6]))
    plain, found = (
        sf.solvers.refit().solve(weight, statistics._replace(output_hessian=given), goal).weight
        for given in (None, blocks)
    )
    assert loss(found - weight, hessian, blocks) < 0.5 * loss(plain - weight, hessian, blocks)

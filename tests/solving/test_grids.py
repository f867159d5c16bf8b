"""Refitting scales for given codes, and searching them within the sweep."""

import pytest
import torch

import sparsefn as sf
from sparsefn.solving.checking import checked_solution
from sparsefn.solving.grids import refit_scales, search_grid
from sparsefn.solving.group_search import has_small_groups, sweep_groups
from sparsefn.solving.problem import Goal, Solution
from sparsefn.solving.sweeps import (
    act_order,
    column_rounder,
    columns,
    error_feedback,
    from_columns,
    reordered,
    sweep,
)

F = sf.formats
SHIFTED = F.codebook([0, 2, 3.5, 4.6, 5.6, 6.7, 8.2, 10.2], 16, symmetric=False)
SMALL_GROUPS = [
    *(
        F.gguf(name)
        for name in ("Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q4_K", "Q6_K")
    ),
    *(F.integer(4, group=16), F.integer(4, symmetric=False, group=16), F.nvfp4(), SHIFTED),
]
LAYOUTS = {
    "transposed": (sf.Layout(transposed=True), (256, 6), 1),
    "packed": (sf.Layout(), (6, 256), 3),
    "experts": (sf.Layout(stack=2, stack_axis=True), (2, 3, 256), 2),
    "transposed experts": (sf.Layout(True, 2, True), (2, 256, 3), 2),
}


def by_name(format):
    return format.name


def layer(format, layout=None, shape=(48, 256), pieces=1):
    generator = torch.Generator().manual_seed(0)
    goal = Goal("w", shape, layout or sf.Layout(), format=format, pieces=pieces)
    weight = goal.matrices(torch.randn(shape, generator=generator))
    width = weight.shape[2]
    mixing = torch.randn(pieces, width // 2, width, generator=generator)
    sizes = torch.rand(pieces, 1, width, generator=generator) / 10 + 1
    hessian = (mixing.mT @ mixing / width + 0.05 * torch.eye(width)) * sizes * sizes.mT
    return weight, hessian, goal


def loss(found, weight, hessian):
    return float(((found - weight) @ hessian * (found - weight)).sum())


def assert_meets(goal, weight, grid):
    checked_solution("test", Solution(weight, None, grid), weight, goal)
    assert torch.equal(goal.format.round(weight, goal.spread(grid)), weight)


@pytest.mark.parametrize("symmetric", [True, False])
def test_repeated_refits_reach_the_least_squares_solution(symmetric):
    format = F.codebook([-2, -1, 0.5, 1], 8, symmetric=symmetric)
    target, hessian, goal = layer(format, shape=(1, 36))  # the last group is short
    weight, _, grid = goal.nearest(target)
    levels = format.encode(weight, goal.spread(grid))[0, 0]
    member = torch.nn.functional.one_hot(torch.arange(36) // 8).float()
    basis = torch.cat([member * levels[:, None], *[member] * (not symmetric)], 1)
    best = basis @ torch.linalg.solve(
        basis.T @ hessian[0] @ basis, basis.T @ hessian[0] @ target[0, 0]
    )
    for _ in range(40):
        weight, grid = refit_scales(weight, grid, target, hessian, goal)
    assert torch.allclose(weight[0, 0], best, atol=2e-3)


@pytest.mark.parametrize(
    "format", [*SMALL_GROUPS, F.integer(3), F.integer(1, group=8)], ids=by_name
)
def test_a_refit_keeps_the_codes_and_lowers_the_loss(format):
    target, hessian, goal = layer(format)
    before, _, grid = goal.nearest(target)
    after, refitted = refit_scales(before, grid, target, hessian, goal)
    assert_meets(goal, after, refitted)
    codes = [format.encode(w, goal.spread(g)) for w, g in ((before, grid), (after, refitted))]
    assert torch.equal(*codes)
    assert loss(after, target, hessian) < 0.995 * loss(before, target, hessian)


@pytest.mark.parametrize("format", SMALL_GROUPS, ids=by_name)
def test_searching_within_the_sweep_beats_searching_before_it(format):
    target, hessian, goal = layer(format)
    assert has_small_groups(goal)
    found, grid = sweep_groups(target, hessian, None, None, goal)
    assert_meets(goal, found, grid)
    order = act_order(hessian.diagonal(dim1=1, dim2=2), goal)
    feedback, costs = error_feedback(reordered(hessian, order))
    fixed = search_grid(target, from_columns(costs[..., None], order), goal)
    plain = sweep(columns(target, order), feedback, column_rounder(goal, fixed, order, None))
    assert loss(found, target, hessian) < 0.97 * loss(from_columns(plain, order), target, hessian)


@pytest.mark.parametrize("format", [F.gguf("Q3_K"), F.nvfp4(), SHIFTED], ids=by_name)
@pytest.mark.parametrize("kind", LAYOUTS)
def test_every_layout_keeps_its_zeros_and_stays_on_its_grid(format, kind):
    target, hessian, goal = layer(format, *LAYOUTS[kind])
    kept = (target.abs() > 0.3).float()
    kept[:, :, :32] = 0
    weight, grid = sweep_groups(target * kept, hessian, None, kept, goal)
    refitted = refit_scales(weight, grid, target * kept, hessian, goal)
    for found, own in (weight, grid), refitted:
        assert_meets(goal, found, own)
        assert not found[kept == 0].any()
        assert loss(found, target * kept, hessian) < loss(
            goal.nearest(target * kept).weight, target * kept, hessian
        )

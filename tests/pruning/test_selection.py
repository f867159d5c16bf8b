import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparsefn as sf
from sparsefn.pruning import selection
from tests.support import assert_same, zeros

GLOBAL = sf.budgets.global_threshold


def masks(params, sparsity, where="*", **options):
    return sf.oneshot(sf.prune(where, sparsity, **options), params)[1]["prune"]["mask"]


def by_sorting(scores, sparsity):
    mask = torch.ones(scores.numel(), dtype=torch.bool)
    mask[scores.flatten().argsort(stable=True)[: round(sparsity * scores.numel())]] = False
    return mask.view(scores.shape)


@pytest.mark.parametrize(
    ("weights", "sparsity", "expected"),
    [
        ([1.0, 1, 1, 1], 0.5, [0, 0, 1, 1]),
        ([-9.0, 1], 0.5, [-9, 0]),
        ([3.0, 0, 1e-40, 0], 0.5, [3, 0, 1e-40, 0]),
        ([math.inf, 1, -math.inf], 2 / 3, [0, 0, -math.inf]),
        ([1.0] * 100, 0.29, [0] * 29 + [1] * 71),
        ([1.0, 2], 0.0, [1, 2]),
        ([1.0, 2], 1.0, [0, 0]),
    ],
)
def test_known_answers(weights, sparsity, expected):
    params, _ = sf.oneshot(sf.prune("*", sparsity), {"w": torch.tensor([weights])})
    assert_same(params["w"], torch.tensor([expected]).float())


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=40), st.floats(0, 1))
def test_ties_go_to_the_lower_index(values, sparsity):
    w = torch.tensor([values]).float()
    assert_same(masks({"w": w}, sparsity)["w"], by_sorting(w.abs(), sparsity))


@pytest.mark.parametrize("sparsity", [1e-5, 0.29, 0.5, 0.99999])
@pytest.mark.parametrize(
    "make",
    [
        torch.randn,
        torch.ones,
        lambda n: torch.arange(n).float(),
        lambda n: -torch.arange(n).flip(0).double(),
        lambda n: (torch.arange(n) % 64).float(),
        lambda n: torch.randn(n).bfloat16(),
        lambda n: torch.randn(n).relu(),
        lambda n: torch.randn(n).exp().pow(20).half(),
    ],
)
def test_large_leaves_equal_a_stable_sort(make, sparsity):
    w = make(700 * 501).view(700, 501)
    assert_same(masks({"w": w}, sparsity)["w"], by_sorting(w.abs(), sparsity))


def test_a_misleading_sample_costs_only_time(monkeypatch):
    monkeypatch.setattr(selection, "_sample", lambda flat, size: [flat[0][:size]])
    w = torch.arange(600 * 600).float().view(600, 600)
    assert_same(masks({"w": w}, 0.5)["w"], by_sorting(w, 0.5))


def test_a_huge_leaf_is_zeroed_where_its_mask_says():
    w = torch.randn(1030, 1024)
    params, state = sf.oneshot(sf.prune("*", 0.5), {"w": w})
    assert_same(params["w"], torch.where(state["prune"]["mask"]["w"], w, 0))


@pytest.mark.parametrize("columns", [7, 50_000])
def test_a_global_threshold_is_one_ranking(columns):
    dtypes = {"z": torch.float32, "a": torch.bfloat16, "m": torch.float64}
    params = {name: torch.randn(3, columns).round(decimals=1).to(d) for name, d in dtypes.items()}
    expected = by_sorting(torch.cat([w.double() for w in params.values()]).abs(), 0.6)
    assert_same(torch.cat(list(masks(params, 0.6, budget=GLOBAL()).values())), expected)


@pytest.mark.parametrize(
    ("cap", "lost"), [(None, [99, 81, 0]), (0.7, [70, 70, 40]), (1.0, [100, 80, 0])]
)
def test_a_cap_holds_and_the_total_stays_exact(cap, lost):
    params = {f"w{k}": 10**k * (1 + torch.rand(10, 10)) for k in range(3)}
    assert [zeros(mask) for mask in masks(params, 0.6, budget=GLOBAL(cap)).values()] == lost


def test_a_target_beyond_the_cap_is_refused():
    with pytest.raises(ValueError, match=r"out of reach.*0\.5.*cap="):
        masks({"w": torch.ones(4, 4)}, 0.9, budget=GLOBAL(0.5))


@given(st.floats(0, 0.85))
def test_units_of_different_sizes_share_a_budget_to_the_nearest_unit(sparsity):
    params = {"a": torch.randn(20, 3), "b": torch.randn(12, 10)}
    rows = sorted((row.square().mean(), len(row)) for w in params.values() for row in w)
    totals = [sum(size for _, size in rows[:count]) for count in range(len(rows) + 1)]
    chosen = masks(params, sparsity, pattern=sf.patterns.filters(), budget=GLOBAL(1.0))
    lost = sum(map(zeros, chosen.values()))
    assert lost in totals
    assert abs(lost - 180 * sparsity) == pytest.approx(min(abs(t - 180 * sparsity) for t in totals))


@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 4), (3, 8), (1, 2)])
@pytest.mark.parametrize(
    ("shape", "layout", "axis"),
    [
        ((300, 512), sf.Layout(), 1),
        ((3, 8, 2, 3), sf.Layout(), 1),
        ((16, 5), sf.Layout(transposed=True), 0),
        ((16, 3, 2), sf.Layout(transposed=True, stack=2), 0),
        ((2, 3, 8), sf.Layout(stack=2, stack_axis=True), 2),
    ],
)
def test_n_of_m_keeps_the_best_along_the_inputs(n, m, shape, layout, axis):
    w = torch.randint(-4, 5, shape).float()
    mask = masks({"w": w}, 1 - n / m, sf.Weights({"w": layout}), pattern=sf.patterns.n_of_m(n, m))
    runs = w.abs().movedim(axis, -1).reshape(-1, m)
    expected = runs.argsort(stable=True).argsort() >= m - n
    assert_same(mask["w"].movedim(axis, -1).reshape(-1, m), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_blocks_are_outputs_by_inputs(transposed):
    w = torch.randn(8, 6)
    expected = by_sorting(w.abs().view(2, 4, 3, 2).mean((1, 3)), 0.5)
    expected = expected.repeat_interleave(4, 0).repeat_interleave(2, 1)
    where = sf.Weights({"w": sf.Layout(transposed)})
    mask = masks({"w": w.T if transposed else w}, 0.5, where, pattern=sf.patterns.block(4, 2))["w"]
    assert_same(mask.T if transposed else mask, expected)


def test_filters_equal_torchs_structured_pruning():
    from torch.nn.utils.prune import ln_structured

    layer = torch.nn.Conv2d(3, 16, 3)
    mask = masks(sf.params(layer), 0.25, pattern=sf.patterns.filters())["weight"]
    assert_same(mask, ln_structured(layer, "weight", 0.25, n=2, dim=0).weight_mask.bool())


@pytest.mark.parametrize("pattern", [sf.patterns.n_of_m(2, 4), sf.patterns.block(1, 4)])
def test_an_axis_that_the_pattern_does_not_divide_is_refused(pattern):
    with pytest.raises(ValueError, match=r"'stem' has 3 inputs.*exclude='stem'"):
        masks({"stem": torch.ones(8, 3, 2, 2)}, 0.5, pattern=pattern)


def test_n_of_m_refuses_another_sparsity():
    with pytest.raises(ValueError, match=r"0\.5 sparse, not 0\.9"):
        masks({"w": torch.ones(4, 4)}, 0.9, pattern=sf.patterns.n_of_m(2, 4))


@pytest.mark.parametrize(
    "pattern", [sf.patterns.unstructured(), sf.patterns.n_of_m(2, 4), sf.patterns.filters()]
)
def test_nan_is_refused_by_name(pattern):
    params = {"good": torch.ones(4, 4), "bad": torch.ones(4, 4).fill_diagonal_(math.nan)}
    with pytest.raises(ValueError, match="'bad' has NaN"):
        masks(params, 0.5, pattern=pattern, budget=GLOBAL())

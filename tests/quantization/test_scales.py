import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad

import sparsefn as sf
from tests.support import INT4, INT8, MODEL, assert_near, assert_same, hand_written, idle, train

S, UINT4 = sf.scales, sf.formats.integer(4, symmetric=False)


def weight_scale(tx, w, state):
    return sf.finalize(tx, w, state).grid["scale"].flatten()


def calibrated(x, format, **options):
    """The rounding of a layer's input, after calibrating on the rows of `x` a few at a time."""
    model = nn.Linear(x.shape[1], 1)
    tx = sf.quantize_activations("weight", format, **options)
    result = sf.oneshot(tx, sf.params(model), model=model, batches=x.chunk(5))
    return sf.finalize(tx, *result)["weight"].activations["input"]


def test_a_percentile_equals_numpys_and_ignores_the_padding_of_a_short_group():
    w, tx = (
        torch.randn(3, 140),
        sf.quantize("*", sf.formats.integer(4, group=100), scales=S.percentile(80.5)),
    )
    expected = [
        np.percentile(g.abs(), 80.5, method="inverted_cdf") for row in w for g in row.split(100)
    ]
    assert_near(weight_scale(tx, w, tx.init(w)) * 7, torch.tensor(expected))


def test_a_calibrated_percentile_is_that_of_all_batches():
    x = torch.randn(500, 100) * torch.linspace(0.1, 2, 500)[:, None]
    scale = calibrated(x, INT8, scales=S.percentile(99)).grid["scale"]
    assert float(scale) * 127 == pytest.approx(np.percentile(x.abs(), 99), rel=0.01)


def test_a_percentile_of_mostly_zeros_keeps_the_rest():
    w, tx = torch.eye(50) * 1e-3, sf.quantize("*", INT4, scales=S.percentile(90))
    assert_near(tx.view(w, tx.init(w)), w)


@pytest.mark.parametrize("format", [INT4, UINT4], ids=str)
def test_least_squares_is_near_an_exhaustive_search(format):
    w = torch.randn(1, 4000) * torch.randn(1, 4000).exp().sqrt() + 0.5
    zeros = [0] if format.symmetric else range(16)
    least = min(
        (torch.fake_quantize_per_tensor_affine(w, scale, zero, *format.limits) - w).square().sum()
        for scale in np.geomspace(0.05, 3, 200)
        for zero in zeros
    )
    tx = sf.quantize("*", format, scales=S.least_squares())
    assert (tx.view(w, tx.init(w)) - w).square().sum() < 1.03 * least
    assert (calibrated(w.view(100, 40), format)(w) - w).square().sum() < 1.03 * least


def test_default_calibration_is_not_ruined_by_one_stray_value():
    x = torch.randn(2000, 100)
    x[7, 7] = 60
    errors = [(calibrated(x, INT4, scales=s)(x) - x).square().mean() for s in (None, S.min_max())]
    assert errors[0] < 0.05 < 0.9 < errors[1]


def test_calibration_ignores_infinities():
    x = torch.linspace(-1, 1, 400).view(20, 20)
    x[0, :2] = torch.tensor([torch.inf, torch.nan])
    assert float(calibrated(x, INT8).grid["scale"]) == pytest.approx(1 / 127, rel=0.05)


def test_a_moving_average_follows_its_formula():
    tx, w = sf.quantize("*", INT4, scales=S.moving_average(0.25)), torch.tensor([[7.0, 1.0]])
    _, state = idle(tx, 5 * w, tx.init(w))
    assert weight_scale(tx, w, state).tolist() == [2]

    tx = sf.quantize_activations("*", INT4, scales=S.moving_average(0.25))
    state = tx.init({"w": w})
    for top in (7.0, 35.0):
        _, (_, seen) = tx.wrap(lambda p, x: F.linear(x, p["w"]).sum(), state)(
            {"w": w}, torch.full((2,), top)
        )
        _, state = tx.update({"w": w}, state, {"w": w}, seen=seen)
    assert sf.finalize(tx, {"w": w}, state)["w"].activations["input"].grid["scale"] == 2


@pytest.mark.parametrize("scales", [None, S.moving_average(0.5), S.least_squares(), S.learned()])
def test_scales_move_until_the_freeze_and_never_after(scales):
    tx = sf.chain(
        sf.adamw(0.05), sf.quantize("*weight", INT4, activations=INT8, scales=scales, freeze=3)
    )
    leaves = [sf.finalize(tx, *train(tx, steps))["fc2.weight"] for steps in (2, 3, 6)]
    before, at, after = (
        (leaf.grid["scale"], leaf.activations["input"].grid["scale"]) for leaf in leaves
    )
    assert not any(map(torch.equal, before, at))
    assert_same(at, after)


def test_learned_scales_get_the_gradient_of_torchs_learnable_quantizer():
    model, x, pull = nn.Linear(6, 1, bias=False), torch.randn(200, 6), torch.randn(200, 1)
    tx = sf.chain(sf.sgd(1e-3), sf.quantize("weight", INT4, activations=UINT4, scales=S.learned()))
    params, state = sf.oneshot(
        tx, sf.params(model), model=model, batches=[x / 2], solver=sf.solvers.nearest()
    )
    first = sf.finalize(tx, params, state)["weight"]
    grid = first.activations["input"].grid

    scales = [s.flatten().clone().requires_grad_() for s in (first.grid["scale"], grid["scale"])]
    rounded = torch._fake_quantize_learnable_per_tensor_affine
    w = rounded(params["weight"], scales[0], torch.zeros(1), -8, 7)
    (
        F.linear(rounded(x, scales[1], grid["zero_point"].flatten(), 0, 15), w) * pull
    ).sum().backward()
    expected = [(s * (-1e-3 * s * s.grad).exp()).detach() for s in scales]

    def loss_fn(params, x):
        return (F.linear(x, params["weight"]) * pull).sum()

    for step in (hand_written(tx, loss_fn), sf.make_step(loss_fn, tx, compile=False)):
        leaf = sf.finalize(tx, *step(params, state, x)[:2])["weight"]
        assert_near(
            [g["scale"].flatten() for g in (leaf.grid, leaf.activations["input"].grid)], expected
        )
        assert not torch.equal(leaf.grid["scale"], first.grid["scale"])


def test_learned_gradients_are_averaged_over_merged_micro_batches():
    tx = sf.chain(sf.sgd(0.1), sf.quantize("w", INT4, scales=S.learned()))
    params, x = {"w": torch.randn(3, 8)}, torch.randn(6, 8)
    state = tx.init(params)
    wrapped = grad(tx.wrap(lambda p, x: F.linear(x, p["w"]).square().mean(), state), has_aux=True)
    whole, first, second = (wrapped(params, part)[1][1] for part in (x, *x.chunk(2)))
    assert_near(
        *(tx.update(params, state, params, seen=s)[1] for s in (whole, tx.merge(first, second)))
    )


@pytest.mark.parametrize("scales", [S.moving_average(), S.learned()])
def test_a_layer_that_starts_at_zero_can_grow(scales):
    tx = sf.chain(sf.adamw(0.02), sf.quantize("*weight", INT4, scales=scales))
    params = {**sf.params(MODEL), "fc2.weight": torch.zeros(4, 16)}
    assert tx.view(*train(tx, 5, params))["fc2.weight"].count_nonzero() > 32


def test_scales_that_freeze_ahead_of_the_optimizer_are_not_fitted_to_gradients():
    tx, w = sf.chain(sf.quantize("*", INT4, freeze=1), sf.sgd(0.0)), torch.tensor([[7.0, 1.0]])
    assert weight_scale(tx, w, tx.update(1e3 * w, tx.init(w), w, seen={})[1]).tolist() == [1]


def test_by_leaf_can_hold_a_learned_scale_and_aux_may_be_anything():
    tx = sf.chain(
        sf.by_leaf({"fc1.*": None, "*": sf.adamw(0.1)}),
        sf.quantize("*weight", INT4, scales=S.learned()),
    )
    params, state = train(tx, 2)
    assert [bool(leaf.any()) for leaf in state["quantize"]["learned"].values()] == [False, True]
    assert tx.wrap(lambda p: (p["fc1.weight"].sum(), {"rows": 3}), state, True)(params)[1][0][
        1
    ] == {"rows": 3}

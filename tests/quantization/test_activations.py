import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad

import sparsefn as sf
from sparsefn.quantization import ranges
from tests.support import INT4, INT8, assert_same, train

TX = sf.quantize("*", INT8, activations=INT4, scales=sf.scales.min_max())
PARAMS = {"w": torch.ones(1, 1)}


def layer(params, *values):
    return F.linear(torch.as_tensor(values)[:, None], params["w"]).flatten()


def seen_in(state, *values):
    return TX.wrap(lambda params: layer(params, *values).sum(), state)(PARAMS)[1][1]


def after_seeing(*values, state=None):
    state = state or TX.init(PARAMS)
    return TX.update(PARAMS, state, PARAMS, seen=seen_in(state, *values))[1]


def test_the_scale_is_static_and_clips():
    out = TX.apply(layer, after_seeing(7.0, -1.0))(PARAMS, 0.4, 2.5, -3.6, 100.0)
    assert out.tolist() == [0, 2, -4, 7]


def test_an_infinite_activation_takes_the_top_code_and_spares_the_range():
    state = after_seeing(7.0, math.inf, math.nan, -math.inf)
    assert TX.apply(layer, state)(PARAMS, math.inf, -math.inf, 3.0).tolist() == [7, -8, 3]


def test_the_gradient_passes_only_where_nothing_was_clipped():
    run = TX.apply(lambda params, x: F.linear(x, params["w"]).sum(), after_seeing(7.0))
    assert grad(run, 1)(PARAMS, torch.tensor([[0.3], [7.0], [9.0]])).tolist() == [[1], [1], [0]]


def test_a_range_covers_every_call_and_every_micro_batch():
    state = TX.init(PARAMS)
    twice = TX.wrap(lambda p: (layer(p, 5.0) + layer(p, -2.0) + layer(p, 1.0)).sum(), state)
    seen = twice(PARAMS)[1][1]
    assert seen["quantize_activations"]["w"].tolist() == [-2, 5]
    assert TX.merge(seen, seen_in(state, -3.0, 1.0))["quantize_activations"]["w"].tolist() == [
        -3,
        5,
    ]


def test_a_range_widens_at_once_and_forgets_slowly():
    def high(state):
        return float(state["quantize_activations"]["sites"]["w"]["range"][1])

    state = after_seeing(101.0, state=after_seeing(1.0))
    assert high(state) == 101
    assert high(after_seeing(1.0, state=state)) == pytest.approx(100)


def test_a_layer_that_never_ran_is_named_and_nothing_is_lost():
    params = {**PARAMS, "spare": torch.ones(1, 1)}
    state = TX.init(params)
    _, (_, seen) = TX.wrap(lambda p: layer(p, 7.0).sum(), state)(params)
    _, state = TX.update(params, state, params, seen=seen)
    with pytest.raises(ValueError, match="activations of 'spare' were never seen"):
        sf.finalize(TX, params, state)
    small = sf.finalize(TX, params, state, partial=True)
    assert_same(sf.apply(layer, small)(2.4), torch.tensor([2.0]))


def rounded_input(layer, x, format, **options):
    tx, params = sf.quantize_activations("weight", format, **options), sf.params(layer)
    return sf.finalize(tx, *sf.oneshot(tx, params))["weight"].activations["input"](x)


@pytest.mark.parametrize(
    ("layer", "dynamic", "axes"),
    [
        (nn.Linear(6, 2), "tensor", (0, 1, 2)),
        (nn.Linear(6, 2), "token", (2,)),
        (nn.Conv1d(4, 2, 1), "token", (1, 2)),
    ],
)
def test_a_dynamic_scale_needs_no_data_and_covers_each_call(layer, dynamic, axes):
    x = torch.randn(3, 4, 6) * torch.rand(3, 4, 1)
    scale = x.abs().amax(axes, True) / 7
    assert_same(rounded_input(layer, x, INT4, dynamic=dynamic), (x / scale).round() * scale)


@pytest.mark.parametrize("format", [sf.formats.nvfp4(), sf.formats.integer(4, group=16)], ids=str)
def test_groups_of_features_are_rounded_as_a_weights_would_be(format):
    x, tx = torch.randn(5, 40), sf.quantize("*", format)
    assert_same(rounded_input(nn.Linear(40, 2), x, format), tx.view(x, tx.init(x)))


def test_an_infinite_activation_takes_the_top_dynamic_code():
    x = torch.tensor([[7.0, math.inf, 1.2]])
    assert rounded_input(nn.Linear(3, 1), x, INT4, dynamic="token").tolist() == [[7, 7, 1]]


def test_a_layer_left_in_float_keeps_its_float_input():
    tx = sf.chain(
        sf.sgd(0.1),
        sf.quantize(lambda name, leaf: leaf.ndim > 1, {"fc1.*": None, "*": INT8}, activations=INT8),
    )
    small = sf.finalize(tx, *train(tx, 2))
    assert isinstance(small["fc1.weight"], torch.Tensor)
    assert list(small["fc2.weight"].activations) == ["input"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        y = self.fc(x)
        y.add_(x)
        return y


def test_both_sides_and_the_result_of_an_add_in_place_are_rounded():
    model, x = Block(), torch.randn(50, 4)
    tx = sf.quantize_activations("fc.weight", INT4, at="adds")
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    done = small["fc.weight"].activations
    expected = done["add0"](done["add0.left"](model.fc(x)) + done["add0.right"](x))
    assert_same(sf.apply(lambda p: sf.call(model, p, {}, x)[0], small)(), expected)
    with pytest.raises(ValueError, match="have no attention"):
        sf.quantize_activations("fc.weight", INT4, at="attention").init(
            sf.params(model), model=model, example=x
        )


UINT8 = sf.formats.integer(8, symmetric=False)
SCALES = [None, sf.scales.min_max(), sf.scales.moving_average(), sf.scales.learned()]


class TwoInputs(nn.Module):
    """`b` may get no rows, as an expert may."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, y):
        return torch.cat([self.a(x), self.b(y)])


def forward_of(model):
    return lambda params, *batch: sf.call(model, params, {}, *batch)[0]


def calibrated(tx, model, batches):
    return sf.oneshot(
        tx, sf.params(model), model=model, batches=batches, solver=sf.solvers.nearest()
    )


def trained(tx, model, batches, state=None):
    """Steps that move the ranges and no weight."""
    params, forward = sf.params(model), forward_of(model)
    state = state or tx.init(params)
    for batch in batches:
        _, (_, seen) = grad(tx.wrap(lambda p, *b: forward(p, *b).sum(), state), has_aux=True)(
            params, *batch
        )
        state = tx.update(
            {n: torch.zeros_like(p) for n, p in params.items()}, state, params, seen=seen
        )[1]
    return params, state


def chain(format=UINT8, **options):
    return sf.chain(sf.sgd(0.0), sf.quantize_activations("*.weight", format, **options))


def shipped_error(tx, model, result, *batch):
    out, wanted = sf.apply(forward_of(model), sf.finalize(tx, *result))(*batch), model(*batch)
    return float((out - wanted.detach()).norm() / wanted.detach().norm())


def range_of(result, site):
    return result[1]["quantize_activations"]["sites"][site]["range"]


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize(
    "y", [torch.zeros(0, 8), torch.full((4, 8), math.nan)], ids=["no rows", "NaN"]
)
def test_a_layer_that_saw_no_finite_value_is_named(y, scales):
    model, tx, batches = TwoInputs(), chain(scales=scales), [(torch.randn(4, 8), y)] * 2
    with pytest.raises(ValueError, match=r"of 'b\.weight' were never seen"):
        calibrated(tx, model, batches)
    with pytest.raises(ValueError, match=r"of 'b\.weight' were never seen"):
        sf.finalize(tx, *trained(tx, model, batches[:1]))


def test_a_convolution_may_get_no_rows_in_some_batches():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1)), torch.randn(4, 2, 5)
    tx = sf.quantize_activations(sf.weights(model), UINT8)
    assert shipped_error(tx, model, calibrated(tx, model, [x[:0], x]), x) < 0.02


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("run", [calibrated, trained])
def test_an_input_that_is_always_zero_stays_in_float(run, scales):
    model, tx, x = TwoInputs(), chain(scales=scales), torch.randn(16, 8)
    params, state = run(tx, model, [(x, torch.zeros(4, 8))] * 2)
    small = sf.finalize(tx, params, state)
    out = sf.apply(forward_of(model), small)(x, x)
    assert_same(out, tx.apply(forward_of(model), state)(params, x, x))
    assert_same(out[16:], model.b(x))
    assert list(small["a.weight"].activations) == ["input"]


@pytest.mark.parametrize("before", [torch.zeros(0, 8), torch.zeros(4, 8)], ids=["no rows", "zeros"])
@pytest.mark.parametrize("freeze", [None, 2])
def test_a_late_input_gets_a_range_unless_ranges_are_frozen(freeze, before):
    model, tx, x = TwoInputs(), chain(freeze=freeze), torch.randn(16, 8)
    result = trained(tx, model, [(x, before)] * 2 + [(x, x)])
    assert_same(range_of(result, "b.weight"), torch.stack(x.aminmax()) * (freeze is None))
    assert shipped_error(tx, model, result, x, x) < 0.02


def test_fixed_ranges_are_not_measured_again(monkeypatch):
    model, tx, x = TwoInputs(), chain(), torch.randn(16, 8)
    result = calibrated(tx, model, [(x, x)])
    monkeypatch.setattr(ranges, "of_values", None)
    after = trained(tx, model, [(9 * x, x)], result[1])
    assert_same(range_of(after, "a.weight"), range_of(result, "a.weight"))


def two_layers():
    return nn.Sequential(nn.Linear(8, 24), nn.ReLU(), nn.Linear(24, 8))


@pytest.mark.parametrize("size", [300, -1e4, 1e30])
@pytest.mark.parametrize(
    ("shape", "holders"),
    [((5, 1024, 8), [0]), ((5, 1024, 8), [3]), ((5, 1024, 8), range(5)), ((1, 2048, 8), [0])],
)
@pytest.mark.parametrize("format", [UINT8, INT4], ids=str)
def test_rare_outliers_do_not_set_a_calibrated_range(format, shape, holders, size):
    model, tx, batches, x = two_layers(), chain(format), torch.randn(shape), torch.randn(512, 8)
    clean = shipped_error(tx, model, calibrated(tx, model, list(batches)), x)
    batches[list(holders), 7, 1] = size
    assert shipped_error(tx, model, calibrated(tx, model, list(batches)), x) < 1.3 * clean


def test_an_outlier_that_spreads_over_its_image_sets_no_range():
    model = pooling()
    tx, batches = sf.quantize_activations(sf.weights(model), UINT8), torch.randn(3, 8, 2, 8, 8)
    batches[1, 2, 0, 4, 4] = 1e5
    result = calibrated(tx, model, list(batches))
    assert shipped_error(tx, model, result, batches[0]) < 0.02
    assert sf.finalize(tx, *result)["0.weight"].output_range is None


def pooling():
    return nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 4, 1))


@pytest.mark.parametrize(("images", "holders"), [(1, 1), (2, 1), (3, 1), (8, 2), (12, 6)])
def test_stray_pixels_in_a_few_images_widen_no_layers_range(images, holders):
    model, batches = pooling(), torch.randn(images, 1, 2, 40, 40)
    tx = sf.quantize_activations(sf.weights(model), UINT8)
    clean = calibrated(tx, model, list(batches))
    batches[:holders, 0, 1, 20, 20] = -1e5
    result = calibrated(tx, model, list(batches))
    for site in ("0.weight", "3.weight"):
        assert torch.allclose(range_of(result, site), range_of(clean, site), rtol=0.2)


def test_weights_fitted_to_the_stray_pixel_of_a_single_image_do_not_ship():
    model, (image, x) = pooling(), torch.randn(2, 1, 2, 40, 40)
    tx = sf.quantize(sf.weights(model), INT8, activations=UINT8)
    image[0, 1, 20, 20] = -1e5
    result = sf.oneshot(tx, sf.params(model), model=model, batches=[image])
    assert shipped_error(tx, model, result, x) < 0.05


def test_a_large_pixel_that_every_image_holds_and_needs_is_kept():
    model, batches = pooling(), torch.randn(3, 1, 2, 40, 40)
    tx = sf.quantize_activations(sf.weights(model), UINT8)
    batches[:, 0, 1, 20, 20] = 1e5
    assert range_of(calibrated(tx, model, list(batches)), "0.weight")[1] > 9e4


@pytest.mark.parametrize(("samples", "holders"), [(2, 1), (3, 1), (8, 3)])
def test_the_outliers_own_samples_do_not_decide_a_small_calibration(samples, holders):
    model = nn.Sequential(nn.Linear(8, 4), nn.Flatten(), nn.Linear(4 * 256, 4))
    tx, batches = sf.quantize_activations("0.weight", UINT8), torch.randn(samples, 1, 256, 8)
    batches[:holders, 0, 9, 1] = 999
    assert range_of(calibrated(tx, model, list(batches)), "0.weight")[1] < 6


def test_the_order_of_batches_does_not_matter():
    model, tx = two_layers(), chain(INT4)
    batches = list(torch.randn(8, 256, 8) * torch.randn(8, 256, 1).exp())
    first = calibrated(tx, model, batches)[1]
    for shift in range(1, 4):
        assert_same(calibrated(tx, model, batches[shift:] + batches[:shift])[1], first)


class Sink(nn.Module):
    """Every token's output depends on one massive activation of its sequence's first token."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, y):
        return self.a(x)[:, :1] / 100 + self.b(y)


def test_outliers_that_carry_signal_are_kept_beside_a_stray_one_that_is_not():
    model, tx, (x, y) = Sink(), chain(), torch.randn(2, 4, 2, 2048, 8)
    x[:, :, 0, 3], y[2, 1, 9, 0] = 500, 500
    result = calibrated(tx, model, list(zip(x, y, strict=True)))
    assert range_of(result, "a.weight")[1] > 450
    assert range_of(result, "b.weight")[1] < 6


@pytest.mark.parametrize("size", [-1e4, 1e30])
@pytest.mark.parametrize("step", [0, 3, 5])
@pytest.mark.parametrize(
    ("format", "scales"),
    [(UINT8, None), (INT4, None), (INT4, sf.scales.learned())],
    ids=["8", "4", "learned"],
)
def test_one_spike_in_training_does_not_ruin_a_range(format, scales, step, size):
    model, tx, batches = two_layers(), chain(format, scales=scales), torch.randn(6, 1, 256, 8)
    x = torch.randn(512, 8)
    clean = shipped_error(tx, model, trained(tx, model, batches), x)
    batches[step, 0, 7, 1] = size
    assert shipped_error(tx, model, trained(tx, model, batches), x) < 1.3 * clean


@pytest.mark.parametrize("steps", [[0, 1], [0, 1, 2]], ids=str)
@pytest.mark.parametrize("format", [UINT8, INT4], ids=str)
def test_outliers_in_each_of_the_first_steps_do_not_last(format, steps):
    model, tx, batches = two_layers(), chain(format), torch.randn(6, 1, 256, 8)
    x = torch.randn(512, 8)
    clean = shipped_error(tx, model, trained(tx, model, batches), x)
    batches[steps, 0, 7, 1] = 700
    assert shipped_error(tx, model, trained(tx, model, batches), x) < 1.3 * clean


@pytest.mark.parametrize("spike", [False, True])
def test_a_tiny_batch_does_not_replace_an_established_range(spike):
    model, tx, batches = two_layers(), chain(), torch.randn(7, 1, 256, 8)
    before = range_of(trained(tx, model, batches[:5]), "0.weight")
    batches[5, 0, 7, 1] = 700 if spike else 0
    batches[6] /= 100
    assert (range_of(trained(tx, model, batches), "0.weight") / before > 0.97).all()


def test_a_range_follows_a_lasting_change_within_a_few_steps():
    model, tx, x = two_layers(), chain(), torch.randn(256, 8)
    result = trained(tx, model, [(x,)] * 2 + [(30 * x,)] * 6)
    assert_same(range_of(result, "0.weight"), torch.stack((30 * x).aminmax()))

"""What default W8A8 calibration does for depthwise networks and for transformers with outliers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from sparsefn.oneshot.calibration import Calibration

INT8, UINT8 = sf.formats.integer(8), sf.formats.integer(8, symmetric=False)


def w8a8(model, activations=UINT8, **options):
    return sf.quantize(sf.weights(model), INT8, activations=activations, **options)


def solved(tx, model, batches, **options):
    return sf.oneshot(tx, sf.params(model), model=model, batches=batches, **options)


def shipped(tx, model, batches, **options):
    return sf.finalize(tx, *solved(tx, model, batches, **options))


def forward(model):
    return lambda params, x: sf.call(model, params, {}, x)[0]


@torch.no_grad()
def error(model, small, x):
    return float((sf.apply(forward(model), small)(x) - model(x)).norm() / model(x).norm())


@torch.no_grad()
def uneven_depthwise(activation=nn.ReLU):
    """The channels that the depthwise layer reads differ a hundredfold, and it evens them out."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 1, bias=False),
        activation(),
        nn.Conv2d(8, 8, 3, groups=8, bias=False),
        nn.Conv2d(8, 4, 1, bias=False),
    )
    sizes = torch.logspace(0, 2, 8).view(-1, 1, 1, 1)
    model[0].weight *= sizes
    model[2].weight /= sizes
    return model.eval(), [torch.randn(4, 3, 16, 16) for _ in range(3)]


@torch.no_grad()
def with_outlier_tokens():
    """Every third token is 40 times the others, and a norm makes all count alike."""
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.LayerNorm(32), nn.Linear(32, 8)).eval()
    batches = [torch.randn(4, 50, 32) for _ in range(4)]
    for x in batches:
        x[:, ::3] *= 40
    return model, batches


@pytest.mark.parametrize("format", [UINT8, INT8])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
def test_each_channel_of_a_depthwise_input_gets_its_own_scale(activation, format):
    model, (x, *batches) = uneven_depthwise(activation)
    small = shipped(w8a8(model, format), model, batches)
    grid = small["2.weight"].activations["input"].grid
    assert grid["scale"].shape == (8, 1, 1)
    assert format.symmetric or grid["zero_point"].shape == ()
    one_scale = shipped(w8a8(model, format, scales=sf.scales.min_max()), model, batches)
    assert error(model, small, x) < 0.03 < error(model, one_scale, x) / 3


@pytest.mark.parametrize("layer", [nn.Conv2d(1, 4, 3), nn.Conv2d(2, 4, 3, groups=2)])
def test_outputs_that_share_an_input_channel_share_its_scale(layer):
    x = torch.randn(8, layer.in_channels, 16, 16)
    small = shipped(w8a8(layer), layer, [x])
    assert small["weight"].activations["input"].grid["scale"].shape == ()
    assert error(layer, small, x) < 0.02


def test_a_channel_that_calibration_hardly_saw_keeps_some_range():
    layer, x = nn.Conv2d(4, 4, 1, groups=4), torch.rand(8, 4, 16, 16)
    x[:, 0] = 0
    scale = shipped(w8a8(layer), layer, [x])["weight"].activations["input"].grid["scale"]
    assert scale[0] > 0.2 * scale[1]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_does_not_cost_its_channel_its_range(bad):
    layer, clean = nn.Conv2d(4, 4, 1, groups=4, bias=False), torch.rand(8, 4, 16, 16)
    x = clean.clone()
    x[0, 0, 0, 0] = bad
    small = shipped(w8a8(layer), layer, [x])
    scale = small["weight"].activations["input"].grid["scale"]
    torch.testing.assert_close(scale[0], scale[1], rtol=0.01, atol=0)
    reach = small["weight"].output_range.abs().amax(0)
    torch.testing.assert_close(
        reach, layer(clean).detach().abs().amax((0, 2, 3)), rtol=0.01, atol=0
    )


def test_an_input_that_outliers_drown_gets_a_scale_for_each_token():
    model, (x, *batches) = with_outlier_tokens()
    small = shipped(w8a8(model), model, batches)
    assert small["0.weight"].activations["input"].dynamic == (-1,)
    assert small["2.weight"].activations["input"].dynamic is None
    static = shipped(w8a8(model, scales=sf.scales.min_max()), model, batches)
    assert static["0.weight"].activations["input"].dynamic is None
    assert error(model, small, x) < error(model, static, x) / 2


def test_tokens_that_every_sample_needs_are_not_clipped_where_gradients_miss_the_harm():
    model, batches = with_outlier_tokens()[0], torch.randn(4, 8, 10, 32)
    batches[:, :, 0] *= 300  # to first order, the norm makes nothing of shortening such a token
    small = shipped(w8a8(model), model, list(batches[1:]))
    assert small["0.weight"].activations["input"].dynamic == (-1,)
    assert error(model, small, batches[0]) < 0.03


def test_a_weight_that_is_depthwise_in_only_some_calls_has_one_scale():
    class Filters(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight, groups=4) + super().forward(x[:, :1])

    layer, batches = Filters(1, 4, 3), list(torch.randn(2, 8, 4, 16, 16))
    small = shipped(w8a8(layer), layer, batches)
    assert small["weight"].activations["input"].grid["scale"].shape == ()
    assert error(layer, small, batches[0]) < 0.02


@pytest.mark.parametrize("format", [sf.formats.fp8(), sf.formats.bfloat16()])
def test_weights_with_uneven_levels_are_left_on_them_or_as_they_were(format):
    layer, x = nn.Linear(64, 32), torch.rand(64, 64) + 2
    tx = sf.quantize(sf.weights(layer), format, activations=UINT8)
    params, state = solved(tx, layer, [x])
    small = sf.finalize(tx, params, state)
    assert any(params["weight"].equal(w) for w in (small["weight"].dense(), layer.weight))
    assert error(layer, small, x) < 0.05


def test_a_feature_that_drowns_every_token_leaves_the_input_in_float():
    model, batches = with_outlier_tokens()[0], torch.randn(4, 4, 50, 32)
    batches[..., 0] = 300 * batches[..., 0].sign()
    with torch.no_grad():
        model[0].weight[:, 0] = model[0].weight.abs().amax(1) / 127
    batches = list(batches)
    small = shipped(w8a8(model), model, batches[1:])
    assert not small["0.weight"].activations
    assert error(model, small, batches[0]) < 0.03


@torch.no_grad()
def with_one_fragile_input():
    """The second layer subtracts two channels that are nearly equal."""
    model = nn.Sequential(*(nn.Conv2d(2, 2, 1, bias=False) for _ in range(6))).eval()
    for layer in model:
        layer.weight.copy_(torch.eye(2)[..., None, None])
    model[0].weight[:, :, 0, 0] = torch.tensor([[127.0, 1], [127, -1]])
    model[1].weight[:, :, 0, 0] = torch.tensor([[1 / 127, 1 / 127], [1, -1]])
    return model, torch.randn(16, 2, 8, 8)


def test_a_convolution_that_cannot_take_eight_bits_keeps_a_float_input():
    model, x = with_one_fragile_input()
    small = shipped(w8a8(model), model, [x])
    assert [name for name, leaf in small.items() if not leaf.activations] == ["1.weight"]
    assert small["1.weight"].format == INT8
    assert small["1.weight"].output_range is not None
    assert error(model, small, torch.randn(16, 2, 8, 8)) < 0.04


def test_a_chain_that_rounds_more_than_inputs_gets_no_exceptions():
    model, x = with_one_fragile_input()
    tx = sf.quantize_activations(sf.weights(model), UINT8, at=("inputs", "outputs"))
    assert all(leaf.activations["input"].grid for leaf in shipped(tx, model, [x]).values())


def test_an_ordinary_model_gets_one_static_scale_for_every_input():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 32), nn.GELU(), nn.Linear(32, 4)
    )
    small = shipped(w8a8(model), model, [torch.randn(32, 3, 8, 8)])
    assert all(small[n].activations["input"].grid["scale"].shape == () for n in sf.weights(model))


def test_values_that_the_output_ignores_are_clipped():
    class Saturating(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model = Saturating(1, 1)
    nn.init.ones_(model.weight), nn.init.zeros_(model.bias)
    x = 8 * torch.randn(4096, 1)
    inputs = {"format": sf.formats.integer(4), "where": sf.weights(model)}
    small = shipped(sf.quantize_activations(**inputs), model, [x])
    plain = shipped(sf.quantize_activations(**inputs, scales=sf.scales.least_squares()), model, [x])
    assert error(model, small, x) < 0.7 * error(model, plain, x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(64, 32, bias=False), (256, 64)),
        (nn.Conv2d(16, 32, 3, groups=2), (16, 16, 8, 8)),
        (nn.Conv1d(32, 32, 9, groups=32), (16, 32, 64)),
    ],
)
def test_rounding_the_weights_keeps_the_mean_of_each_output(layer, shape):
    x = torch.rand(shape) + 2

    def shift(solver):
        weights = sf.dense(shipped(w8a8(layer), layer, [x], solver=solver))
        change = forward(layer)(weights, x) - layer(x)
        return change.transpose(0, 1).flatten(1).mean(1).norm()

    assert shift(None) < shift(sf.solvers.nearest()) / 4


def test_calibration_changes_no_other_leaf_and_refills_no_zero():
    model, batches = uneven_depthwise()
    model.append(nn.BatchNorm2d(4)).append(nn.Conv2d(4, 4, 3)).eval()
    with torch.no_grad():
        model[5].weight[:, :2] = 0
    small = shipped(w8a8(model), model, batches)
    assert not small["5.weight"].dense()[:, :2].any()
    for name in sf.params(model).keys() - sf.weights(model).keys():
        assert torch.equal(small[name], model.get_parameter(name))


@pytest.mark.parametrize("make", [uneven_depthwise, with_outlier_tokens])
def test_what_calibration_chose_is_trained_stored_and_shipped(make, tmp_path):
    model, batches = make()
    tx, x = sf.chain(sf.sgd(1e-4), w8a8(model)), batches[0]
    params, state = solved(tx, model, batches)
    assert state["quantize_activations"].keys() & {"channels", "by_token"}
    step = sf.make_step(lambda p, x: forward(model)(p, x).square().mean(), tx, compile=False)

    sf.save(tmp_path / "run.safetensors", (params, state))
    sf.distributed.save(tmp_path / "run", (params, state))
    like = params, tx.init(params)
    wanted, after, _ = step(params, state, x)
    for loaded in (
        sf.load(tmp_path / "run.safetensors", like=like),
        sf.distributed.load(tmp_path / "run", like=like),
    ):
        torch.testing.assert_close(step(*loaded, x)[:2], (wanted, after), rtol=0, atol=0)

    sf.save(tmp_path / "small.safetensors", sf.finalize(tx, wanted, after))
    out = sf.apply(forward(model), sf.load(tmp_path / "small.safetensors"))(x)
    assert torch.equal(out, tx.apply(forward(model), after)(wanted, x))


def test_a_state_with_one_scale_for_each_site_loads_into_a_calibrated_template(tmp_path):
    model, batches = uneven_depthwise()
    tx = w8a8(model)
    params, calibrated = solved(tx, model, batches)
    sf.save(tmp_path / "state.safetensors", plain := tx.init(params))
    torch.testing.assert_close(sf.load(tmp_path / "state.safetensors", like=calibrated), plain)


def test_training_follows_the_range_of_each_output_channel():
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(8, 3, 8, 8)
    tx, params = sf.chain(sf.sgd(0.0), w8a8(layer)), sf.params(layer)
    step = sf.make_step(lambda p, x: forward(layer)(p, x).mean(), tx, compile=False)
    state = tx.init(params)
    for _ in range(3):
        params, state, _ = step(params, state, x)
    out = layer(x).detach()
    wanted = torch.stack([out.amin((0, 2, 3)), out.amax((0, 2, 3))])
    torch.testing.assert_close(
        sf.finalize(tx, params, state)["weight"].output_range, wanted, rtol=0.03, atol=0
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_a_head_that_runs_only_in_training_is_no_error(bits):
    class WithAuxiliaryHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.auxiliary = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, x):
            return (self.main(x), self.auxiliary(x)) if self.training else self.main(x)

    model, x = WithAuxiliaryHead().eval(), torch.randn(64, 8)
    tx = sf.quantize(sf.weights(model), sf.formats.integer(bits), activations=UINT8)
    scale = shipped(tx, model, [x])["auxiliary.weight"].activations["input"].grid["scale"]
    assert 4 < 255 * scale < 8


def test_inference_mode_changes_nothing():
    model, batches = with_outlier_tokens()
    wanted = solved(w8a8(model), model, batches)
    with torch.inference_mode():
        torch.testing.assert_close(solved(w8a8(model), model, batches), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("spoil", [torch.Tensor.detach, lambda y: y.sigmoid().mul_(2)])
def test_a_model_with_no_gradients_is_calibrated_all_the_same(spoil):
    class Spoiled(nn.Linear):
        def forward(self, x):
            return spoil(F.linear(x, self.weight))

    model, x = Spoiled(8, 4), torch.randn(64, 8)
    assert error(model, shipped(w8a8(model), model, [x]), x) < 0.02


def test_a_large_batch_is_cut_only_if_its_first_axis_is_the_batch():
    class Widening(nn.Linear):
        def forward(self, x):
            return super().forward(x).expand(-1, 2**20)

    class OverTime(Widening):
        def forward(self, x):
            return super().forward(x.view(48, 1))

    def rows(model):
        data = Calibration.of(model, [torch.randn(48, 1)], sf.params(model))
        return [len(args[0]) for args, _ in data.sample(1 / 4)]

    assert (rows(Widening(1, 1)), rows(OverTime(1, 1))) == ([12], [48])

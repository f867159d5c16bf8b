import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import grad

import sparsefn as sf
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


@pytest.mark.parametrize(
    "format", [sf.formats.mxfp4(), sf.formats.nvfp4(), sf.formats.integer(4, group=16)], ids=str
)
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

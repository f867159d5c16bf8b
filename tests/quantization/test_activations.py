import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

import sparsefn as sf
from tests.support import INT4, INT8, assert_same

TX = sf.quantize("*", INT8, activations=INT4)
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
    assert TX.apply(layer, state)(PARAMS, math.inf, -math.inf, 3.0).tolist() == [7, -7, 3]


def test_the_gradient_passes_only_where_nothing_was_clipped():
    run = TX.apply(lambda params, x: F.linear(x, params["w"]).sum(), after_seeing(7.0))
    assert grad(run, 1)(PARAMS, torch.tensor([[0.3], [7.0], [9.0]])).tolist() == [[1], [1], [0]]


def test_a_range_covers_every_call_and_every_micro_batch():
    state = TX.init(PARAMS)
    twice = TX.wrap(lambda p: (layer(p, 5.0) + layer(p, -2.0) + layer(p, 1.0)).sum(), state)
    seen = twice(PARAMS)[1][1]
    assert seen["quantize"]["w"].tolist() == [-2, 5]
    assert TX.merge(seen, seen_in(state, -3.0, 1.0))["quantize"]["w"].tolist() == [-3, 5]


def test_a_range_widens_at_once_and_forgets_slowly():
    def high(state):
        return float(state["quantize"]["inputs"]["w"]["range"][1])

    state = after_seeing(101.0, state=after_seeing(1.0))
    assert high(state) == 101
    assert high(after_seeing(1.0, state=state)) == pytest.approx(100)


def test_a_layer_that_never_ran_is_named_and_nothing_is_lost():
    params = {**PARAMS, "spare": torch.ones(1, 1)}
    state = TX.init(params)
    _, (_, seen) = TX.wrap(lambda p: layer(p, 7.0).sum(), state)(params)
    _, state = TX.update(params, state, params, seen=seen)
    with pytest.raises(ValueError, match="inputs of 'spare' were never seen"):
        sf.finalize(TX, params, state)
    small = sf.finalize(TX, params, state, partial=True)
    assert_same(sf.apply(layer, small)(2.4), torch.tensor([2.0]))

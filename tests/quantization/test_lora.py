import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.support import INT4, MODEL, WEIGHTS, assert_near, assert_same, batch, loss_fn, train


def test_it_equals_masked_adapters_trained_by_torch():
    tx = sf.chain(sf.adamw(0.01), sf.keep_zeros(WEIGHTS, 0.1), sf.lora(WEIGHTS, 2, alpha=8))
    params = sf.params(MODEL)
    state = tx.init(params)
    factors = {n: f[0].clone().requires_grad_() for n, f in state["lora"]["learned"].items()}
    optimizer = torch.optim.AdamW(factors.values(), 0.01)

    def merged():
        change = {n: 4 * factors[f"{n}:lora_left"] @ factors[f"{n}:lora_right"] for n in WEIGHTS}
        return {**params, **{n: (params[n] + change[n]) * (params[n].abs() > 0.1) for n in WEIGHTS}}

    for index in range(5):
        optimizer.zero_grad()
        loss_fn(merged(), *batch(index)).backward()
        optimizer.step()
    assert_near(sf.dense(sf.finalize(tx, *train(tx, 5))), merged())


def test_merging_keeps_the_mask_and_the_grid_and_the_base_stays_as_it_was():
    tx = sf.chain(
        sf.adamw(0.02), sf.prune(WEIGHTS, 0.5), sf.lora(WEIGHTS, 2), sf.quantize(WEIGHTS, INT4)
    )
    base, first = sf.oneshot(tx, sf.params(MODEL))
    step = sf.make_step(loss_fn, tx, compile=False, accumulate=2)
    params, state = base, first
    for _ in range(30):
        params, state, _ = step(params, state, *batch())
    before, after = sf.finalize(tx, base, first), sf.finalize(tx, params, state)
    assert_same(params, base)
    assert sf.apply(loss_fn, after)(*batch()) < 0.8 * sf.apply(loss_fn, before)(*batch())
    for name in WEIGHTS:
        assert_same((after[name].mask, after[name].grid), (before[name].mask, before[name].grid))
        assert not after[name].values[~after[name].mask].any()


def test_only_adapters_and_what_is_also_trained_cost_moments():
    tx = sf.chain(sf.sgd(0.1, 0.9), sf.lora("fc1.*", 2, also_train="fc2.bias"))
    (moments,) = (
        slot for slot in tx.init(sf.params(MODEL))["sgd"].values() if isinstance(slot, dict)
    )
    assert set(moments) == {"fc2.bias", "fc1.weight:lora_left", "fc1.weight:lora_right"}


@pytest.mark.parametrize("layer", [nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(4, 6, 3)])
def test_a_convolution_starts_unchanged_and_moves_by_a_low_rank(layer):
    tx, params = sf.chain(sf.sgd(0.1), sf.lora(sf.weights(layer), 2)), sf.params(layer)
    state = tx.init(params)
    assert_same(tx.view(params, state), params)
    step = sf.make_step(lambda p, x: sf.call(layer, p, {}, x)[0].square().mean(), tx, compile=False)
    change = tx.view(*step(params, state, torch.randn(2, 4, 5, 5))[:2])["weight"] - params["weight"]
    assert torch.linalg.matrix_rank(change.flatten(1), atol=1e-6) == 2


def test_adapters_after_a_quantizer_or_before_an_average_are_refused():
    with pytest.raises(ValueError, match="lora after quantize"):
        sf.chain(sf.quantize(WEIGHTS, INT4), sf.lora(WEIGHTS, 2))
    with pytest.raises(ValueError, match="average after lora"):
        sf.chain(sf.lora(WEIGHTS, 2), sf.average(0.9))

import math

import pytest
import torch

import sparsefn as sf
from tests.support import assert_near, assert_same

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])


def transformed(tx, grads, params):
    return tx.update(grads, tx.init(params), params)[0]


@each_dtype
@pytest.mark.parametrize("scale", [0.0, 0.01, 100.0])
def test_clipping_equals_torchs(scale, dtype):
    grads = {"a": scale * torch.randn(3, 3, dtype=dtype), "b": scale * torch.randn(5)}
    reference = [torch.nn.Parameter(g.clone()) for g in grads.values()]
    for parameter in reference:
        parameter.grad = parameter.detach().clone()
    assert_near(sf.analysis.global_norm(grads), torch.nn.utils.clip_grad_norm_(reference, 1.0))
    tx = sf.clip_by_global_norm(1.0)
    clipped, _ = tx.update(grads, tx.init(grads), grads)
    assert_near(list(clipped.values()), [parameter.grad for parameter in reference])


def test_a_half_precision_norm_does_not_overflow():
    grads, tx = torch.full((4,), 6e4, dtype=torch.float16), sf.clip_by_global_norm(1.0)
    assert_same(tx.update(grads, tx.init(grads), grads)[0], torch.full_like(grads, 0.5))


@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_unitwise_clipping_bounds_each_output(dtype, transposed):
    w, grad = torch.randn(2, 6, 4, dtype=dtype)
    w[0], grad[1] = 0, grad[1] * 1e-4
    expected = torch.stack(
        [g * min(1, 0.1 * max(row.norm(), 1e-3) / g.norm()) for row, g in zip(w, grad, strict=True)]
    )
    tx = sf.clip_by_unit_norm(0.1, layouts=sf.Weights({"": sf.Layout(transposed)}))
    assert_near(
        transformed(tx, grad.T, w.T).T if transposed else transformed(tx, grad, w), expected
    )


@each_dtype
def test_normalising_divides_by_the_deviation(dtype):
    grads = {"w": 5 * torch.randn(4, 3, 2, dtype=dtype), "b": torch.randn(5), "one": torch.ones(1)}
    whole = {
        "w": grads["w"] / grads["w"].std(),
        "b": grads["b"] / grads["b"].std(),
        "one": grads["one"],
    }
    assert_near(transformed(sf.normalize_gradients(), grads, grads), whole)
    by_channel = {**whole, "w": grads["w"] / grads["w"].std((1, 2), keepdim=True)}
    assert_near(transformed(sf.normalize_gradients(by_channel=True), grads, grads), by_channel)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, complex(0, math.inf), 3e38, 1j])
def test_the_overflow_check_equals_isfinite(value):
    leaf = torch.tensor([value, value, 1.0])
    assert sf.analysis.all_finite({"fine": torch.ones(2), "leaf": leaf}) == leaf.isfinite().all()

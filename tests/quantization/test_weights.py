import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad

import sparsefn as sf
from tests.support import INT4, INT8, assert_near, assert_same

integer = sf.formats.integer
formats = st.builds(
    integer, st.integers(2, 8), symmetric=st.booleans(), group=st.none() | st.integers(1, 12)
)


def viewed(w, format, **options):
    tx = sf.quantize("*", format, **options)
    return tx.view(w, tx.init(w))


def by_formula(values, format):
    low, high = min(0, *values), max(0, *values)
    if format.symmetric:
        scale = max(high, -low) / (2 ** (format.bits - 1) - 1)
        return [round(value / scale) * scale for value in values]
    top = 2**format.bits - 1
    scale = (high - low) / top
    zero = round(-low / scale)
    return [(min(top, max(0, round(value / scale) + zero)) - zero) * scale for value in values]


@given(formats)
def test_each_group_follows_the_formula_and_the_last_may_be_short(format):
    w = torch.randn(3, 10, dtype=torch.float64)
    groups = [group.tolist() for row in w for group in row.split(format.group or 10)]
    expected = [value for group in groups for value in by_formula(group, format)]
    assert viewed(w, format).flatten().tolist() == pytest.approx(expected)


def test_equal_to_torchs_fake_quantizer():
    w = torch.randn(8, 4, 3, 3)
    scales, points = w.abs().amax((1, 2, 3)) / 127, torch.zeros(8, dtype=torch.int32)
    assert_near(
        viewed(w, INT8), torch.fake_quantize_per_channel_affine(w, scales, points, 0, -127, 127)
    )


@given(formats)
def test_zeros_stay_zero(format):
    w = (torch.randn(4, 10) + 1) * (torch.rand(4, 10) > 0.5)
    w[2] = 0
    assert not viewed(w, format)[w == 0].any()
    assert viewed(w, format).isfinite().all()


@pytest.mark.parametrize("sign", [1, -1])
def test_one_sided_weights_are_exact(sign):
    w = sign * torch.arange(16.0)[None]
    assert_same(viewed(w, integer(4, symmetric=False)), w)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(
    ("dtype", "size"),
    [
        (torch.float16, 65504),
        (torch.float16, 1e-5),
        (torch.bfloat16, 3e38),
        (torch.bfloat16, 1e-30),
    ],
)
def test_extreme_half_precision_weights_keep_their_values(dtype, size, symmetric):
    w = (size * torch.linspace(-1, 1, 32, dtype=torch.float64)).to(dtype)[None]
    view = viewed(w, integer(8, symmetric=symmetric))
    assert view.dtype == dtype
    assert (view.double() - w.double()).abs().max() <= 0.012 * size


def test_halfway_values_go_to_even_codes_in_training_and_when_shipped():
    w, tx = torch.tensor([[7.0, 0.5, 1.5, 2.5, -2.5]]), sf.quantize("*", INT4)
    assert viewed(w, INT4).tolist() == [[7, 0, 2, 2, -2]]
    assert sf.finalize(tx, w, tx.init(w)).values.tolist() == [[7, 0, 2, 2, -2]]


def test_gradients_pass_straight_through():
    w, pull = torch.randn(2, 4, 4)
    assert_same(grad(lambda w: (viewed(w, INT4) * pull).sum())(w), pull)


def test_rounding_begins_once_start_updates_are_done():
    tx, w = sf.quantize("*", INT4, start=5), torch.randn(4, 4)
    assert_same(tx.view(w, tx.init(w, step=4)), w)
    assert_same(tx.view(w, tx.init(w, step=5)), viewed(w, INT4))


def test_fixed_scales_clip_and_are_shipped_unchanged():
    tx, w = sf.quantize("*", INT4), torch.tensor([[7.0, 1.0]])
    _, state = sf.oneshot(tx, w)
    assert sf.dense(sf.finalize(tx, 3 * w, state)).tolist() == [[7, 3]]


def test_a_format_for_each_leaf():
    params = {"a": torch.randn(4, 4), "b": torch.randn(4, 4)}
    view = viewed(params, {"b": INT4, "*": INT8})
    assert_same(view, {"a": viewed(params["a"], INT8), "b": viewed(params["b"], INT4)})


def test_a_leaf_cannot_be_quantized_twice():
    with pytest.raises(ValueError, match="'w' would be quantized twice"):
        sf.chain(sf.quantize("*", INT8), sf.quantize("w", INT4)).init({"w": torch.ones(2, 2)})


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_is_never_shipped(bad):
    tx, params = sf.quantize("*", INT8), {"w": torch.tensor([[1.0, bad]])}
    for use in (lambda: sf.oneshot(tx, params), lambda: sf.finalize(tx, params, tx.init(params))):
        with pytest.raises(ValueError, match=r"'w' holds? NaN or infinity"):
            use()

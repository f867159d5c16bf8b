import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsefn as sf
from sparsefn.models import attention
from tests.support import assert_near

flags = st.booleans()


@given(
    flags,
    flags,
    flags,
    flags,
    flags,
    flags,
    st.sampled_from([None, 2, 3]),
    st.sampled_from([None, 6]),
)
def test_multi_head_attention_equals_torchs(
    bias, extra, batched, padded, shares, averaged, mask_axes, width
):
    model = nn.MultiheadAttention(8, 2, 0.0, bias, extra, extra, kdim=width, vdim=width)
    rows = (3,) if batched else ()
    query, memory = torch.randn(4, *rows, 8), torch.randn(5, *rows, width or 8)
    mask = (
        mask_axes and torch.rand(*[2 + 4 * batched] * (mask_axes - 2), 4, 5) * torch.arange(5) > 1.5
    )
    padding = torch.rand(*rows, 5) * torch.arange(5) > 2 if padded else None
    given = (query, memory, memory, padding, shares, mask, averaged)
    tapped = sf.losses.layer_outputs(
        lambda params: sf.call(model, params, {}, *given)[0], "*weight"
    )
    assert_near(tapped(sf.params(model))[0], model(*given))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.arange(4)[:, None] > torch.arange(5)},  # the first query sees nothing
        {"attn_mask": torch.linspace(-3, 3, 20).view(4, 5)},
    ],
)
def test_dot_product_attention_equals_torchs(options):
    given = torch.randn(2, 4, 4, 8), *torch.randn(2, 2, 2, 5, 8)
    expected = F.scaled_dot_product_attention(*given, **options, enable_gqa=True)
    assert_near(
        attention.scaled_dot_product_attention(*given, **options, enable_gqa=True), expected
    )

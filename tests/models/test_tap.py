import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from tests.support import INT8, assert_near, assert_same


def observed(fn, params, *args, where="*"):
    tx = sf.quantize(where, INT8, activations=INT8, start=1)
    _, ((_, out), seen) = tx.wrap(lambda *a: (torch.zeros(()), fn(*a)), tx.init(params), True)(
        params, *args
    )
    return out, seen["quantize_activations"]


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: F.linear(x, w),
        lambda w, x: F.linear(input=x, weight=w),
        lambda w, x: x @ w.T,
        lambda w, x: w @ x.T,
        lambda w, x: x.mm(w.t()),
        lambda w, x: torch.addmm(torch.zeros(4), x, w),
        lambda w, x: torch.einsum("bi,oi->bo", x, w),
        lambda w, x: F.linear(x.double(), w.double()[:2]),
        lambda w, x: F.linear(x, w.chunk(2)[1]),
        lambda w, x: F.conv1d(x[..., None], w[..., None]),
        lambda w, x: F.conv_transpose1d(x[..., None], w.unsqueeze(-1)),
        torch.autocast("cpu", torch.bfloat16)(lambda w, x: F.linear(x, w)),
    ],
)
def test_a_layer_is_known_by_its_weight(layer):
    w, x = torch.randn(4, 4), torch.randn(3, 4)
    out, seen = observed(lambda params, x: layer(params["w"], x), {"w": w}, x)
    assert_same(seen["w"], torch.stack(x.aminmax()))
    assert_same(out, layer(w, x))


@pytest.mark.parametrize("training", [True, False])
def test_attention_is_taken_apart(training):
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).train(training)
    x, weights = torch.randn(2, 5, 8), sf.weights(model)
    with torch.no_grad():
        out, seen = observed(lambda p: sf.call(model, p, {}, x)[0], sf.params(model), where=weights)
        attention = model.self_attn
        heads = F.linear(x, attention.in_proj_weight, attention.in_proj_bias).view(2, 5, 3, 2, 4)
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        assert_near(out, model(x))
    assert set(seen) == set(weights)
    assert len(seen) == 4
    assert_near(seen["self_attn.out_proj.weight"], torch.stack(mixed.aminmax()))


def test_attention_with_separate_projections():
    model = nn.MultiheadAttention(8, 2, kdim=4, vdim=6)
    inputs = {"q": torch.randn(5, 8), "k": torch.randn(3, 4), "v": torch.randn(3, 6)}
    _, seen = observed(lambda p: sf.call(model, p, {}, *inputs.values())[0], sf.params(model))
    for role, x in inputs.items():
        assert_same(seen[f"{role}_proj_weight"], torch.stack(x.aminmax()))


def test_a_function_that_never_uses_the_weights_is_refused():
    with pytest.raises(ValueError, match="activations of 'w' were asked for"):
        observed(lambda params: params["w"].sum(), {"w": torch.ones(2, 2)})


def test_a_weight_is_followed_through_standardization():
    def forward(params):
        centred = params["w"] - params["w"].mean(1, keepdim=True)
        return F.linear(x, params["plain"]) @ (centred / centred.std(1, keepdim=True)).T

    x, params = torch.randn(3, 2), {"plain": torch.randn(4, 2), "w": torch.randn(2, 4)}
    seen = observed(forward, params)[1]
    assert_same(seen["w"], torch.stack(F.linear(x, params["plain"]).aminmax()))


def test_a_weight_that_is_built_into_another_before_its_product_is_refused():
    params = {"plain": torch.ones(2, 2), "part": torch.ones(2, 2)}
    with pytest.raises(ValueError, match="'part' cannot be reached"):
        observed(
            lambda p: F.linear(
                F.linear(torch.ones(2), p["plain"]), torch.kron(p["part"], torch.ones(2, 1))
            ),
            params,
        )

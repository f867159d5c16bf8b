import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.export.cases import INT8, compressed, error, reference
from tests.shrinking.test_shrink import Wired, shrunk


def encoder(**options):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True, **options)
    body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not options)

    def wiring(m, x):
        padding = torch.arange(x.shape[1]).expand(len(x), -1) > 3
        return m.head(m.body(m.stem(x), src_key_padding_mask=padding)[:, 0])

    return Wired(wiring, stem=nn.Linear(6, 16), body=body, head=nn.Linear(16, 2)).eval()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("options", [{}, {"norm_first": True}])
@pytest.mark.parametrize("residual", [False, True])
def test_an_encoder_loses_heads_and_on_request_its_width(options, residual):
    x = torch.randn(3, 5, 6)
    narrow, _ = shrunk(encoder(**options), x[:1], x, residual=residual)
    attention = narrow.body.layers[1].self_attn
    assert (attention.num_heads, attention.embed_dim) == (2, 8 if residual else 16)
    with torch.no_grad():  # where torch would take its fused kernel
        served = narrow(x)
    assert error(served, narrow(x).detach()) < 1e-5
    assert shrunk(narrow, x[:1], x, residual=residual)[0].body.layers[0].self_attn.num_heads == 1


@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 6, "vdim": 6, "bias": False}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_cross_attention_in_each_of_its_forms(options):
    def wiring(m, x):
        memory = x if "kdim" in options else m.stem(x)
        return m.attention(m.stem(x[:2]), memory, value=memory)[0]

    attention = nn.MultiheadAttention(16, 4, **options)
    model, x = Wired(wiring, stem=nn.Linear(6, 16), attention=attention), torch.randn(5, 3, 6)
    narrow, _ = shrunk(model, x, x, 0.25)
    assert narrow.attention.out_proj.weight.shape == (16, 12)


def test_heads_stay_if_the_model_uses_their_weights():
    def wiring(m, x):
        out, weights = m.attention(x, x, x)
        return m.b(m.a(out)), weights

    attention = nn.MultiheadAttention(8, 4)
    model = Wired(wiring, attention=attention, a=nn.Linear(8, 8), b=nn.Linear(8, 2))
    skipped = sf.channels(model, torch.randn(5, 2, 8)).skipped
    assert "weights of their attention" in skipped["attention.in_proj_weight"]


def test_the_narrower_attention_is_quantized_and_exported():
    x = torch.randn(32, 5, 6)
    narrow, _ = shrunk(encoder(), x[:1], x)
    small = compressed(narrow, sf.quantize(sf.weights(narrow), INT8, activations=INT8), x)
    assert "input" in small["body.layers.0.self_attn.in_proj_weight"].activations
    with torch.no_grad():
        assert error(sf.export.module(narrow, small, x)(x), reference(narrow, small, x)) < 0.05

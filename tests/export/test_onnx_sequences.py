"""Recurrent layers, attention and cached decoders in ONNX, at lengths that the export never saw."""

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.export.cases import INT8, UINT8, compressed, error, quantizer, reference
from tests.export.test_onnx import operators, run, session
from tests.zoo.models import ZOO, build

pytestmark = pytest.mark.slow


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


class Tagger(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(16, 32, batch_first=True, **options)

    def forward(self, x):
        outputs, last = self.rnn(x)
        last = last[1] if isinstance(last, tuple) else last
        return torch.cat([outputs.flatten(1), last.transpose(0, 1).flatten(1)], 1)


@pytest.mark.parametrize(
    ("kind", "options", "inputs", "operator"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}, "tensor", "DynamicQuantizeLSTM"),
        (nn.LSTM, {"bias": False}, "token", "MatMulIntegerToFloat"),
        (nn.GRU, {"bidirectional": True}, "tensor", "MatMulIntegerToFloat"),
        (nn.GRU, {}, "static", "MatMulIntegerToFloat"),
        (nn.GRU, {"bidirectional": True}, None, None),
        (nn.RNN, {"nonlinearity": "relu"}, None, None),
    ],
)
def test_a_recurrent_layer_runs_at_any_length(kind, options, inputs, operator, path):
    model, x = Tagger(kind, **options).eval(), torch.randn(16, 6, 16)
    dynamic = {} if inputs in (None, "static") else {"dynamic": inputs}
    small = compressed(model, quantizer(INT8, inputs and UINT8, **dynamic)(sf.weights(model)), x)
    table = sf.export.onnx(model, small, x, path)
    assert table["rnn.weight_ih_l0"].get("operator") == operator
    assert len(table.column("operator")) == len(table) * bool(operator)
    other = torch.randn(3, 11, 16)
    assert error(run(path, other), reference(model, small, other)) < (0.03 if inputs else 1e-5)


def test_each_projection_of_cross_attention_runs_in_int8(path):
    class Cross(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 4, batch_first=True)

        def forward(self, x):
            return self.attention(x[:, :3], x, x.flip(1), need_weights=False)[0]

    model, x = Cross().eval(), torch.randn(16, 9, 32)
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    sf.export.onnx(model, small, x, path)
    assert error(run(path, x), reference(model, small, x)) < 0.03
    found = operators(f"{path}.optimized")
    assert found["MatMulIntegerToFloat"] + found["QGemm"] == 4


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_and_its_cached_decoder_give_the_models_logits(name, path, tmp_path):
    model, make_batch = build(ZOO[name])
    small = compressed(model, quantizer(INT8)(sf.weights(model)))
    table = sf.export.onnx(model, small, make_batch(2), path, cache=True, exact=True)
    assert set(table.column("operator").values()) == {"MatMulNBits"}
    assert all("operator" in row for row in table.values() if row["layer"] == "Linear")
    batch, decoder = make_batch(3), session(path)
    encoder = session(str(tmp_path / "model.encoder.onnx"))

    def step(opened, feed):
        found = opened.run(None, {x.name: feed[x.name] for x in opened.get_inputs()})
        names = [x.name.replace("present", "past_key_values") for x in opened.get_outputs()]
        return dict(zip(names, found, strict=True))

    feed = {key: x.numpy() for key, x in batch.items()}
    feed |= step(encoder, feed) | {"encoder_attention_mask": feed.get("attention_mask")}
    for given in decoder.get_inputs():
        if ".decoder." in given.name:
            feed[given.name] = torch.zeros(3, given.shape[1], 0, given.shape[3]).numpy()
    steps = []
    for tokens in batch["decoder_input_ids"].split([1, 3, 1, 1], 1):
        feed |= step(decoder, feed | {"input_ids": tokens.contiguous().numpy()})
        steps.append(torch.tensor(feed["logits"]))
    assert error(torch.cat(steps, 1), reference(model, small, batch)) < 1e-4

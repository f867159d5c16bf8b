import collections

import onnx
import onnxruntime
import pytest
import torch
import transformers as hf
from torch import nn

import sparsefn as sf
from sparsefn.export.onnx import writing
from tests import architectures
from tests.export.cases import (
    CHAINS,
    INT8,
    UINT8,
    cnn,
    compressed,
    error,
    mlp,
    quantizer,
    reference,
    whole_graph,
)
from tests.support import assert_same


def session(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 3, f"{path}.optimized"
    return onnxruntime.InferenceSession(path, options)


def run(path, batch):
    opened = session(path)
    named = batch if isinstance(batch, dict) else {opened.get_inputs()[0].name: batch}
    return torch.tensor(opened.run(None, {key: x.numpy() for key, x in named.items()})[0])


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path, "protobuf").graph.node)


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "model.onnx")


QUICK = ("w8a8 unsigned inputs", "w4", "nf4")


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CHAINS],
)
def test_each_chain_gets_its_operator_and_its_result(name, path):
    (model, x), (make, _, operator) = mlp(), CHAINS[name]
    small = compressed(model, make(sf.weights(model)), x)
    sf.export.onnx(model, small, x[:1], path, exact=True)
    assert set(sf.export.support("onnx", model, small).column("kernel").values()) == {operator}
    assert operators(path)["MatMulNBits"] == 2 * (operator == "MatMulNBits")
    x = torch.randn(4, 9, 96)
    assert error(run(path, x), reference(model, small, x)) < 1e-3
    if operator == "QDQ" and name != "w8a8 unsigned weights":
        assert not {"MatMul", "Gemm", "FusedMatMul"} & set(operators(f"{path}.optimized"))


def test_the_file_holds_our_codes_and_scales(path):
    model, x = mlp(rows=(4,))
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    sf.export.onnx(model, small, x, path)
    stored = {
        t.name: torch.tensor(onnx.numpy_helper.to_array(t))
        for t in onnx.load(path).graph.initializer
    }
    assert_same(stored["0/weight:codes"].T, small["0.weight"].values)
    assert_same(stored["0/weight:scale"], small["0.weight"].grid["scale"].flatten())
    assert session(path).get_inputs()[0].shape == ["batch", 96]
    assert not {"MatMul", "Gemm", "FusedGemm"} & set(operators(f"{path}.optimized"))


def test_ties_round_as_in_training(path):
    model = nn.Linear(1, 1, bias=False)
    small = compressed(
        model, quantizer(INT8, INT8, scales=sf.scales.min_max())("weight"), torch.tensor([[127.0]])
    )
    x = torch.arange(-6, 6)[:, None] + 0.5
    sf.export.onnx(model, small, x, path)
    assert error(run(path, x), reference(model, small, x)) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("chain", ["w8a8", "w8a8 unsigned inputs", "whole graph", "folded"])
def test_convolutions_stay_in_int8(chain, path):
    model, x = cnn()
    others = {
        "whole graph": whole_graph(UINT8),
        "folded": lambda w: sf.chain(sf.fold_batch_norm(model, x), quantizer(INT8, UINT8)(w)),
    }
    small = compressed(model, (others.get(chain) or CHAINS[chain][0])(sf.weights(model)), x)
    saved = f"{path}.safetensors"
    sf.save(saved, small)
    sf.export.onnx(model, sf.load(saved), x[:2], path)
    assert error(run(path, x), reference(model, small, x)) < 0.03
    assert not operators(path)["BatchNormalization"]
    assert operators(f"{path}.optimized")["QLinearConv"] == 5
    sf.export.onnx(model, small, x, path, exact=True)
    assert error(run(path, x), reference(model, small, x)) < 0.01


def test_the_factors_of_addmm_are_kept(path):
    class Scaled(hf.pytorch_utils.Conv1D):
        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight, alpha=3.0)

    Scaled.__name__ = "Conv1D"
    model, x = Scaled(8, 32), torch.randn(4, 32)
    small = compressed(model, quantizer(INT8, UINT8)(sf.weights(model)), x)
    sf.export.onnx(model, small, x, path)
    assert error(run(path, x), reference(model, small, x)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "chain"), [("bert", "w8a8 unsigned inputs"), ("gpt2", "w4"), ("transformer", "w8a8")]
)
def test_real_architectures(name, chain, path):
    model, make_batch, _ = architectures.tiny(name)
    small = compressed(model, CHAINS[chain][0](sf.weights(model)), make_batch(16))
    sf.export.onnx(model, small, make_batch(2), path)
    batch = {key: x[:, :4] for key, x in make_batch(3).items()}
    assert error(run(path, batch), reference(model, small, batch)) < 0.02


@pytest.mark.slow
def test_decoding_with_a_cache(path):
    model, make_batch, _ = architectures.tiny("llama")
    small, batch = compressed(model, CHAINS["w4"][0](sf.weights(model))), make_batch(1)
    sf.export.onnx(model, small, batch, path, cache=True, exact=True)
    opened, steps = session(path), []
    names = [given.name for given in opened.get_inputs()]
    past = [torch.zeros(1, 1, 0, 8).numpy()] * 4
    for start, end in ((0, 4), (4, 5), (5, 6)):
        fresh = (
            batch["input_ids"][:, start:end],
            torch.ones(1, end).long(),
            torch.arange(start, end)[None],
        )
        out, *past = opened.run(
            None, dict(zip(names, [*(x.numpy() for x in fresh), *past], strict=True))
        )
        steps.append(torch.tensor(out))
    assert error(torch.cat(steps, 1), reference(model, small, batch)) < 1e-4


@pytest.mark.slow
def test_a_large_model_keeps_its_weights_beside_it(path, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_LARGEST", 0)
    model, x = mlp()
    for _ in range(2):
        sf.export.onnx(model, sf.params(model), x, path)
    assert len(list(tmp_path.iterdir())) == 2
    assert error(run(path, x), model(x).detach()) < 1e-5


def test_a_refusal_or_a_failure_leaves_the_earlier_file(path, tmp_path):
    model, x = mlp()
    (tmp_path / "model.onnx").write_text("earlier")
    small = compressed(model, quantizer(INT8, sf.formats.fp8())(sf.weights(model)), x)
    with pytest.raises(ValueError, match=r"'0.weight', its input is e4m3.*integer\(8"):
        sf.export.onnx(model, small, x, path)
    with pytest.raises(RuntimeError):
        sf.export.onnx(model, sf.params(model), x[..., :5], path, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("layer", ["linear", "convolution", "weight-only"])
def test_the_largest_codes_do_not_saturate(layer, path):
    model, x = nn.Linear(64, 16), torch.rand(8, 64) / 4 + 0.75
    if layer == "convolution":
        model, x = nn.Conv2d(16, 16, 2), x.view(2, 16, 4, 4)
    model.weight.data.uniform_(0.8, 1)
    small = compressed(
        model, quantizer(INT8, None if layer == "weight-only" else UINT8)("weight"), x
    )
    sf.export.onnx(model, small, x, path)
    assert error(run(path, x), reference(model, small, x)) < 0.01

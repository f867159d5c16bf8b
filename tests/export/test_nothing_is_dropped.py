"""Each export ships all that a tree says, or refuses it."""

import onnxruntime
import peft
import pytest
import torch
import transformers as hf
from torch import nn

import sparsefn as sf
from tests import architectures
from tests.export.cases import INT8, compressed, error, logits, reference

TARGETS = ["module", pytest.param("onnx", marks=pytest.mark.slow), "huggingface"]


def exported_logits(target, model, small, batch, folder):
    if target == "module":
        return logits(sf.export.module(model, small), batch)
    if target == "huggingface":
        sf.export.huggingface(model, small, folder)
        return logits(type(model).from_pretrained(folder), batch).detach()
    sf.export.onnx(model, small, batch, folder / "model.onnx")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    named = batch if isinstance(batch, dict) else {session.get_inputs()[0].name: batch}
    return torch.tensor(session.run(None, {key: x.numpy() for key, x in named.items()})[0])


def model_for(target):
    if target == "huggingface":
        model, make_batch, _ = architectures.tiny("llama")
        return model, make_batch()
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), torch.randn(8, 32)


@pytest.mark.parametrize("target", ["module", "onnx", "huggingface"])
def test_trained_weights_without_their_statistics_are_refused(target, tmp_path):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    model, x = hf.ResNetForImageClassification(config), torch.randn(2, 3, 16, 16)
    trained = {name: leaf + 0.1 for name, leaf in sf.params(model).items()}
    tx = sf.prune(sf.weights(model), 0.5)
    small = sf.finalize(tx, *sf.oneshot(tx, trained))
    with pytest.raises(ValueError, match=r"running statistics.*buffers="):
        exported_logits(target, model, small, x, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("place", ["input", "output"])
@pytest.mark.parametrize("kind", ["mask", "threshold"])
def test_sparse_activations_are_run_or_refused(kind, place, target, tmp_path):
    model, batch = model_for(target)
    small = compressed(model, sf.quantize(sf.weights(model), INT8))
    name = next(iter(sf.weights(model)))
    width = small[name].shape[place == "input"]
    part = torch.arange(width) % 2 == 0 if kind == "mask" else torch.tensor(0.8)
    before = reference(model, small, batch)
    small[name].activations[place] = sf.Activation(**{kind: part})
    if target == "huggingface":
        with pytest.raises(ValueError, match=r"input is made sparse|output is changed"):
            exported_logits(target, model, small, batch, tmp_path)
        return
    expected = reference(model, small, batch)
    assert error(before, expected) > 0.2
    assert error(exported_logits(target, model, small, batch, tmp_path), expected) < 0.1


@pytest.mark.parametrize("target", TARGETS)
def test_skipped_layers_must_be_dropped_first(target, tmp_path):
    model, batch = model_for(target)
    tx = sf.skip_layers(model, "model.layers.1" if target == "huggingface" else "2")
    small = compressed(model, tx)
    with pytest.raises(ValueError, match=r"does not fit|drop_skipped"):
        exported_logits(target, model, small, batch, tmp_path)
    smaller, small = sf.drop_skipped(model, small)
    found = exported_logits(target, smaller, small, batch, tmp_path)
    assert error(found, logits(smaller, batch).detach()) < 1e-4


@pytest.mark.parametrize("target", TARGETS)
def test_trained_adapters_are_in_the_export(target, tmp_path):
    model, batch = model_for(target)
    where, params = sf.weights(model), sf.params(model)
    tx = sf.chain(sf.lora(where, 2), sf.quantize(where, INT8))
    state = tx.init(params)
    for factor in state["lora"]["learned"].values():
        factor.normal_(0, 0.1)
    small = sf.finalize(tx, params, state)
    expected = reference(model, tx.view(params, state), batch)
    assert error(logits(model, batch).detach(), expected) > 0.1
    assert error(exported_logits(target, model, small, batch, tmp_path), expected) < 0.03


@pytest.mark.parametrize("target", TARGETS)
def test_peft_adapters_are_run_or_refused(target, tmp_path):
    base, batch = model_for(target)
    layers = ["q_proj"] if target == "huggingface" else ["0", "2"]
    config = peft.LoraConfig(target_modules=layers, init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    small = compressed(model, sf.quantize("*base_layer.weight", INT8))
    if target == "huggingface":
        with pytest.raises(ValueError, match="merge_and_unload"):
            exported_logits(target, model, small, batch, tmp_path)
        return
    found = exported_logits(target, model, small, batch, tmp_path)
    assert error(found, reference(model, small, batch)) < 0.03


def test_dora_still_reads_the_weights_that_it_wraps():
    base = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 16))
    config = peft.LoraConfig(target_modules=["0"], use_dora=True, init_lora_weights=False)
    model, x = peft.get_peft_model(base, config).eval(), torch.randn(4, 64)
    tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    wanted = sf.call(model, sf.dense(small), {}, x)[0]
    fast = sf.export.module(model, small)
    assert (fast(x) - wanted).norm() < 0.02 * wanted.norm()
    assert sf.export.kernels(fast)["base_model.model.1.weight"]["kernel"] != "dense"

"""Reading folders that compressed-tensors itself wrote, and going on from them."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

import sparsefn as sf
from sparsefn.bridges.trainer import Compression
from tests.export.cases import error
from tests.families import IDS, applied, tiny

LAYER = "model.layers.0.mlp.down_proj"


def written_by_compressed_tensors(folder, preset, **saving):
    model, scheme = tiny("llama", num_hidden_layers=1), preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"a": scheme}, ignore=["lm_head"])
    )
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
            blocks = layer.weight.data.view(rows, len(layer.weight) // rows, columns, -1)
            low, high, whole = blocks.amin((1, 3)), blocks.amax((1, 3)), None
            if hasattr(layer, "weight_global_scale"):
                whole = layer.weight_global_scale.data = generate_gparam(*torch.tensor([-0.1, 0.1]))
            scale, zero = calculate_qparams(low, high, scheme.weights, whole)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
            layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_scale))
            for name in ("input_scale", "input_global_scale"):
                getattr(layer, name, torch.zeros(1)).data.fill_(0.25)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model


def edit(folder, tensors=None, config=None):
    stored = load_file(folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text())
    for change, target in ((tensors, stored), (config, settings)):
        change and change(target)
    save_file({key: x.clone() for key, x in stored.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W3A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4A16"]
)
def test_another_tools_shards_give_its_weights_and_are_exported_again(preset, tmp_path):
    theirs = written_by_compressed_tensors(tmp_path / "theirs", preset, max_shard_size="40KB")
    small = sf.load(tmp_path / "theirs")
    assert sum(isinstance(leaf, sf.Compressed) for leaf in small.values()) == 7
    for name, weight in sf.dense(small).items():
        assert error(weight, theirs.get_parameter(name).detach()) <= (
            0.005 if preset == "NVFP4" else 0
        )
    rounds_inputs = "input" in small[f"{LAYER}.weight"].activations
    assert rounds_inputs == ("A16" not in preset)
    sf.save(tmp_path / "small.safetensors", small)
    again = sf.load(tmp_path / "small.safetensors")
    sf.export.huggingface(sf.load_model(tmp_path / "theirs"), again, tmp_path / "ours")
    for name, weight in sf.dense(sf.load(tmp_path / "ours")).items():
        assert torch.equal(weight, sf.dense(small[name]))


def test_act_order_gives_each_input_the_scale_of_its_group(tmp_path):
    written_by_compressed_tensors(tmp_path, "W4A16_ASYM")
    before, groups = sf.load(tmp_path)[f"{LAYER}.weight"], torch.randperm(256).int() // 128
    edit(tmp_path, lambda stored: stored.update({f"{LAYER}.weight_g_idx": groups}))
    scale, zero = (before.grid[key].view(128, 2)[:, groups] for key in ("scale", "zero_point"))
    expected = ((before.values - zero) * scale).bfloat16()
    assert torch.equal(sf.load(tmp_path)[f"{LAYER}.weight"].dense(), expected)


def test_a_sparse_bitmask_of_earlier_releases_is_read(tmp_path):
    model = tiny("llama", torch.float32)
    weight = model.get_parameter(f"{LAYER}.weight").data
    weight *= (kept := torch.rand_like(weight) < 0.5)
    model.save_pretrained(tmp_path)

    def sparsify(stored):
        del stored[f"{LAYER}.weight"]
        stored[f"{LAYER}.compressed"], stored[f"{LAYER}.shape"] = (
            weight[kept],
            torch.tensor(weight.shape),
        )
        stored[f"{LAYER}.bitmask"] = torch.from_numpy(np.packbits(kept.numpy(), -1, "little"))

    edit(tmp_path, sparsify)
    leaf = sf.load(tmp_path)[f"{LAYER}.weight"]
    assert torch.equal(leaf.dense(), weight)
    assert torch.equal(leaf.mask, kept)


def test_experts_with_an_nvfp4_scale_each_keep_their_values(tmp_path):
    model, name = tiny("qwen3_moe", torch.float32), "model.layers.0.mlp.experts.gate_up_proj"
    tx = sf.export.scheme(model, "NVFP4A16").tx
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    sf.export.huggingface(model, small, tmp_path, check="tensors")
    edit(
        tmp_path,
        lambda stored: stored["model.layers.0.mlp.experts.2.up_proj.weight_global_scale"].mul_(4),
    )
    expected = small[name].dense()
    expected[2, 128:] /= 4
    sf.save(tmp_path / "own" / "small.safetensors", sf.load(tmp_path))
    assert torch.equal(sf.load(tmp_path / "own" / "small.safetensors")[name].dense(), expected)


@pytest.mark.parametrize("factor", [1, 2])
def test_experts_with_one_scale_for_each_matrix_can_be_exported_again(factor, tmp_path):
    model, name = tiny("qwen3_moe", num_hidden_layers=1), "model.layers.0.mlp.experts.gate_up_proj"
    tx = sf.quantize(sf.export.scheme(model).where, sf.formats.fp8(block="tensor"))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    sf.export.huggingface(model, small, tmp_path, check="tensors")
    edit(tmp_path, lambda x: x["model.layers.0.mlp.experts.2.up_proj.weight_scale"].mul_(factor))
    expected = small[name].dense()
    expected[2, 128:] *= factor
    sf.export.huggingface(sf.load_model(tmp_path), sf.load(tmp_path), tmp_path / "again")
    again = sf.load(tmp_path / "again")[name]
    assert torch.equal(again.dense(), expected)
    assert (again.format == small[name].format) == (factor == 1)


def scheme_of(config):
    return next(iter(config["quantization_config"]["config_groups"].values()))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (lambda x: x.pop(f"{LAYER}.weight_packed"), None, "lacks .*down_proj"),
        (lambda x: x.pop(f"{LAYER}.weight_scale"), None, "down_proj.* cannot be read"),
        (None, lambda x: scheme_of(x)["weights"].update(num_bits=2), "do not have the 2 bits"),
        (None, lambda x: scheme_of(x)["weights"].update(group_size=32), "cannot be read"),
        (None, lambda x: scheme_of(x)["weights"].update(symmetric=True), "has zero points"),
        (None, lambda x: x.pop("quantization_config"), "gives it no scheme"),
        (None, lambda x: x["quantization_config"].update(quant_method="gptq"), "with 'gptq'"),
        (None, lambda x: x["quantization_config"].update(transform_config={"a": 1}), "rotates"),
        (None, lambda x: x.update(model_type="mine"), "does not know"),
        (None, lambda x: x.update(num_hidden_layers=0), "has no place for"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(tensors, config, message, tmp_path):
    written_by_compressed_tensors(tmp_path, "W4A16_ASYM")
    edit(tmp_path, tensors, config)
    with pytest.raises(ValueError, match=message):
        sf.load(tmp_path)


def trainer_for(model, folder):
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=3e-2,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    return hf.Trainer(
        model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS]
    )


def with_our_lora(model, small, folder):
    tx = sf.chain(sf.lora(sf.weights(model), 4), sf.keep_compression(small))
    callback = Compression(tx).add_to(trainer := trainer_for(model, folder))
    trainer.train()
    return model, callback.finalize()


def with_peft(model, small, folder):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"]))
    trainer_for(adapted, folder).train()
    merged, tx = adapted.merge_and_unload(), sf.keep_compression(small)
    return merged, sf.finalize(tx, *sf.oneshot(tx, sf.params(merged), model=merged, batches=[IDS]))


@pytest.mark.slow
@pytest.mark.parametrize("train", [with_our_lora, with_peft])
@pytest.mark.parametrize(("family", "name"), [("qwen2", "W4A16"), ("qwen3_moe", "FP8_DYNAMIC")])
def test_a_folder_is_fine_tuned_and_exported_with_its_zeros_and_scales(
    family, name, train, tmp_path
):
    model = tiny(family, torch.float32, num_hidden_layers=1)
    chosen = sf.export.scheme(model, name)
    tx = sf.chain(sf.prune(chosen.where, 0.5, pattern=sf.patterns.n_of_m(2, 4)), chosen.tx)
    first = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[IDS]))
    sf.export.huggingface(model, first, tmp_path / "first")
    model, tuned = train(
        sf.load_model(tmp_path / "first"), sf.load(tmp_path / "first"), tmp_path / "run"
    )
    sf.export.huggingface(model, tuned, tmp_path / "second")
    second = sf.load(tmp_path / "second")
    for key in chosen.where:
        assert not second[key].dense()[~first[key].mask].any()
        assert torch.equal(second[key].grid["scale"], first[key].grid["scale"])
        assert second[key].activations.keys() == first[key].activations.keys()
    before, after = (applied(model, tree, IDS, labels=IDS).loss for tree in (first, second))
    assert after < before - 0.02


@pytest.mark.parametrize("name", ["W4A16", "FP8_DYNAMIC", "NVFP4A16"])
def test_a_small_change_that_rounding_would_undo_is_refused_until_a_solver_carries_it(name):
    model = tiny("llama", torch.float32, num_hidden_layers=1)
    tx = sf.export.scheme(model, name).tx
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    keep, key = sf.keep_compression(small), "model.layers.0.mlp.up_proj.weight"
    original = sf.finalize(keep, *sf.oneshot(keep, sf.params(model)))
    assert torch.equal(original[key].dense(), small[key].dense())

    tuned = sf.dense(small)
    tuned[key] = tuned[key] * (1 + 0.01 * torch.randn_like(tuned[key]))
    for result in (sf.oneshot(keep, tuned), (tuned, keep.init(tuned))):
        with pytest.raises(ValueError, match=r"rounding would undo .*batches=batches"):
            sf.finalize(keep, *result)
    sf.finalize(keep, *sf.oneshot(keep, tuned, model=model, batches=[IDS]))


def test_untouched_weights_keep_their_codes_even_under_a_solver():
    model = tiny("llama", num_hidden_layers=1)
    tx = sf.export.scheme(model).tx
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[IDS]))
    keep = sf.keep_compression(small, zeros=False)
    for data in ({}, {"model": model, "batches": [IDS]}):
        again = sf.finalize(keep, *sf.oneshot(keep, sf.dense(small), **data))
        assert all(
            torch.equal(again[name].values, small[name].values) for name in sf.weights(model)
        )


def test_a_model_with_the_layers_of_compressed_tensors_is_pointed_to_load_model(tmp_path):
    written_by_compressed_tensors(tmp_path, "W4A16")
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"sf\.load_model"):
        sf.export.huggingface(loaded, sf.load(tmp_path), tmp_path / "out")

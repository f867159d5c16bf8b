"""Folders of the language models that people deploy, as transformers loads them."""

import json

import pytest
import torch
import transformers as hf
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file

import sparsefn as sf
from sparsefn.export.huggingface import folder as folder_module
from sparsefn.export.huggingface import tensors
from tests.export.cases import error
from tests.families import FAMILIES, IDS, MULTIMODAL, OTHER_FAMILIES, applied, tiny

BOTH, ONLY = "transformers and vLLM", "transformers only"
INT4, INT8 = sf.formats.integer(4, group=32), sf.formats.integer(8)
EXPERTS = "model.layers.0.mlp.experts.gate_up_proj"


def compressed(model, tx, solves=False):
    data = {"model": model, "batches": [IDS]} if solves else {}
    return sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data))


def exported(model, folder, name="W4A16", kv_cache=None, **options):
    small = compressed(model, sf.export.scheme(model, name, **options).tx, name == "FP8")
    return small, sf.export.huggingface(model, small, folder, kv_cache=kv_cache)


def assert_loads_as_applied(model, small, folder):
    loaded = type(model).from_pretrained(folder)
    with torch.no_grad():
        exact, found = model(IDS).logits, loaded(IDS).logits
        shipped = applied(model, small, IDS).logits
    assert 0 < error(found, exact) < 1.3 * error(shipped, exact) + 0.02
    return loaded


def quantization(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("family", [*FAMILIES, *OTHER_FAMILIES])
def test_each_family_loads_from_its_folder_and_reads_back(family, tmp_path):
    model = tiny(family)
    small, table = exported(model, tmp_path)
    assert table.summary == {
        "loads_in": ONLY if family in ("gpt2", "jamba", "mamba") else BOTH,
        "checked": "loaded and run",
    }
    assert type(assert_loads_as_applied(model, small, tmp_path)) is type(model)
    back = sf.load(tmp_path)
    for name, leaf in small.items():
        assert type(back[name]) is type(leaf)
        assert torch.equal(sf.dense(back[name]), sf.dense(leaf))
        # transformers reads Granite's experts only in float.
        if name.endswith(("experts.up_proj", "experts.down_proj")) and family != "granite_moe":
            assert leaf.format.bits == 4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_solved_on_every_weight_that_sf_weights_selects(family, tmp_path):
    model = tiny(family)
    where = sf.weights(model, exclude="re:.*(vis|projector)" if family in MULTIMODAL else None)
    small = compressed(model, sf.quantize(where, INT4), solves=True)
    sf.export.huggingface(model, small, tmp_path)
    assert_loads_as_applied(model, small, tmp_path)


@pytest.mark.parametrize(
    "name", ["W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "w4a16_asym"]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_named_schemes_are_those_of_compressed_tensors(family, name, tmp_path):
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    model = tiny(family, num_key_value_heads=4, num_hidden_layers=1)
    small, table = exported(model, tmp_path, name)
    assert table.summary["loads_in"] == BOTH
    assert_loads_as_applied(model, small, tmp_path)
    groups = quantization(tmp_path)["config_groups"].values()
    (ours,) = (QuantizationScheme(**group) for group in groups if "Linear" in group["targets"])
    theirs = preset_name_to_scheme(name, ["Linear"])
    for part in ("weights", "input_activations"):
        for key in (
            "num_bits",
            "type",
            "symmetric",
            "strategy",
            "group_size",
            "block_structure",
            "dynamic",
        ):
            assert getattr(getattr(ours, part), key, None) == getattr(
                getattr(theirs, part), key, None
            )


def test_experts_are_written_as_their_checkpoints_are_published(tmp_path):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path / "float")
    exported(model, tmp_path / "small")
    published, ours = (
        load_file(tmp_path / name / "model.safetensors") for name in ("float", "small")
    )
    assert {key.rpartition(".")[0] for key in ours} == {key.rpartition(".")[0] for key in published}
    assert "model.layers.1.block_sparse_moe.experts.3.w3.weight_packed" in ours


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "llama4"])
@pytest.mark.parametrize("ignore", ["*.experts", "*.0.*.experts"])
def test_float_experts_load_and_are_ignored_under_their_published_names(family, ignore, tmp_path):
    model = tiny(family)
    small, _ = exported(model, tmp_path, ignore=ignore)
    assert_loads_as_applied(model, small, tmp_path)
    stored, ignored = load_file(tmp_path / "model.safetensors"), quantization(tmp_path)["ignore"]
    floats = [key for key, x in stored.items() if x.ndim > 1 and x.dtype == torch.bfloat16]
    for key in floats:
        if "embed" not in key and not key.endswith("_scale"):
            assert any(match_name(key.removesuffix(".weight"), entry) for entry in ignored), key


@pytest.mark.parametrize(
    ("format", "message"),
    [
        (sf.formats.integer(4, symmetric=False), "without their zero points"),
        (sf.formats.fp8(block=(64, 64)), "FP8 experts only by output"),
        ({"*.0.*": INT4, "*": INT8}, "all experts in one format"),
        ({"*down_proj": None, "*": INT8}, "a part of these experts is in float"),
    ],
)
def test_experts_that_transformers_would_misread_are_refused(format, message, tmp_path):
    model = tiny("qwen3_moe")
    with pytest.raises(ValueError, match=message):
        sf.export.huggingface(
            model, compressed(model, sf.quantize(sf.weights(model), format)), tmp_path
        )


def test_the_notes_say_why_each_other_weight_stays_in_float():
    model = tiny("qwen3_next")
    chosen = sf.export.scheme(model, ignore="*.k_proj")
    matrices = {name for name, leaf in model.named_parameters() if leaf.ndim > 1}
    assert chosen.notes.keys() == matrices - chosen.where.keys()
    notes = {name.split(".")[-2]: note for name, note in chosen.notes.items()}
    expected = {"gate": "router", "shared_expert_gate": "router", "in_proj_ba": "narrow"}
    expected |= {"conv1d": "not the weight of a linear", "k_proj": "is ignored", "q_proj": "fuses"}
    assert all(text in notes[layer] for layer, text in expected.items())
    with pytest.raises(ValueError, match=r"'down_prj' in .* 'down_proj' would be compressed"):
        sf.export.scheme(model, ignore="*.down_prj")
    with pytest.raises(ValueError, match="no scheme 'W4'"):
        sf.export.scheme(model, "W4")


@pytest.mark.parametrize(("width", "format"), [(192, "int4_group64"), (200, "int8")])
def test_an_odd_width_changes_only_its_own_layers(width, format, tmp_path):
    model = tiny("llama", intermediate_size=width)
    small, table = exported(model, tmp_path)
    assert table.summary["loads_in"] == BOTH
    for name, found in table.column("format").items():
        assert found == (format if "down_proj" in name else "int4_group128")
    assert_loads_as_applied(model, small, tmp_path)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_towers_and_processors_survive(family, tmp_path):
    tiny(family).save_pretrained(source := tmp_path / "source")
    files = {"processor_config.json": "{}", "chat_template.jinja": "hello", "vocab.json": "[]"}
    for name, text in files.items():
        (source / name).write_text(text)
    model = type(tiny(family)).from_pretrained(source)
    for _ in range(2):
        small, _ = exported(model, tmp_path / "small")
    assert {name: (tmp_path / "small" / name).read_text() for name in files} == files
    loaded = type(model).from_pretrained(tmp_path / "small")
    tower = [name for name in small if "vis" in name or "projector" in name]
    assert tower
    assert all(torch.equal(loaded.get_parameter(n), model.get_parameter(n)) for n in tower)
    if family in ("llava", "gemma3_vision"):  # vLLM knows no other name for it
        stored = load_file(tmp_path / "small" / "model.safetensors")
        assert any(key.startswith("vision_tower.vision_model.") for key in stored)


@pytest.mark.parametrize("name", ["W4A16", "FP8_DYNAMIC"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_vision"])
def test_embeddings_and_heads_are_quantized_on_request_whether_tied_or_not(family, name, tmp_path):
    model = tiny(family)
    small, table = exported(model, tmp_path, name, embeddings=True)
    assert_loads_as_applied(model, small, tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    ends = [x for key, x in stored.items() if "embed_tokens" in key or "lm_head" in key]
    assert sum(x.nbytes for x in ends) < 0.6 * 96 * 128 * 2 * (2 if family == "llama" else 1)
    groups = quantization(tmp_path)["config_groups"].values()
    assert any(match_name("lm_head", target) for group in groups for target in group["targets"])
    assert table.summary["loads_in"] != BOTH  # vLLM's families differ in this


def test_the_ranges_of_nvfp4_inputs_and_of_the_cache_are_measured_on_the_batches(tmp_path):
    model, seen = tiny("llama", torch.float32), []
    small = compressed(model, sf.export.scheme(model, "NVFP4").tx)
    sf.export.huggingface(model, small, tmp_path, kv_cache="fp8", batches=[IDS])
    stored, first = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn"
    with model.get_submodule(f"{first}.q_proj").register_forward_pre_hook(
        lambda _, x: seen.extend(x)
    ):
        cache = applied(model, small, IDS, use_cache=True).past_key_values.layers[0]
    for part in "qkv":
        scale = stored[f"{first}.{part}_proj.input_global_scale"]
        assert float(scale * seen[0].detach().abs().max()) == pytest.approx(6 * 448 / 2, rel=0.2)
    assert float(cache.keys.detach().abs().max() / stored[f"{first}.k_scale"]) == pytest.approx(224)
    assert float(cache.values.detach().abs().max() / stored[f"{first}.v_scale"]) == pytest.approx(
        224
    )
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.get_submodule(first).k_scale == stored[f"{first}.k_scale"].bfloat16()


def test_fused_layers_with_tensor_scales_of_their_own_are_for_transformers_alone(tmp_path):
    model, nvfp4 = tiny("llama"), sf.formats.nvfp4()
    tx = sf.chain(sf.quantize("*q_proj*", nvfp4), sf.quantize("*[kv]_proj*", nvfp4))
    table = sf.export.huggingface(model, small := compressed(model, tx), tmp_path)
    assert table.summary["loads_in"] == ONLY
    assert "garbage" in table[name := "model.layers.0.self_attn.k_proj.weight"]["note"]
    assert_loads_as_applied(model, small, tmp_path)
    assert torch.equal(sf.load(tmp_path)[name].dense(), small[name].dense())
    # vLLM's parser raises at such a group.
    assert None in [one["weights"] for one in quantization(tmp_path)["config_groups"].values()]


def test_weights_that_lose_their_tie_along_with_a_packed_one_are_stored_for_each_layer(tmp_path):
    blocks = {"layers_block_type": ["hybrid", "hybrid"], "num_hidden_layers": 2, "chunk_size": 8}
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_attention_heads": 4, "mamba_d_state": 16}
    model = hf.Zamba2ForCausalLM(hf.Zamba2Config(**blocks, **sizes, use_mamba_kernels=False)).eval()
    small, _ = exported(model, tmp_path)
    loaded = assert_loads_as_applied(model, small, tmp_path)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize(
    ("format", "options", "note"),
    [
        (sf.formats.integer(3), {}, "4 or 8 bits"),
        (sf.formats.integer(4, group=16), {}, "groups of 32, 64 or 128"),
        (sf.formats.fp8(group=64), {}, "blocks of 128"),
        (INT8, {"activations": INT8, "dynamic": "tensor"}, "by token"),
        (INT4, {"activations": INT8, "dynamic": "token"}, "symmetric 8-bit weights"),
        ({"*q_proj*": INT4, "*": INT8}, {}, "fuses it"),
        ({"*q_proj*": None, "*": INT8}, {}, "fuses it"),
        (sf.formats.integer(4, block="tensor"), {}, None),
        (sf.formats.integer(4, block=(16, 32)), {}, None),
    ],
)
def test_the_table_says_when_only_transformers_loads_a_folder(format, options, note, tmp_path):
    model = tiny("llama", num_hidden_layers=1)
    small = compressed(model, sf.quantize(sf.weights(model), format, **options))
    table = sf.export.huggingface(model, small, tmp_path)
    assert table.summary["loads_in"] == (ONLY if note else BOTH)
    assert note is None or note in table["model.layers.0.self_attn.k_proj.weight"]["note"]


@pytest.mark.parametrize("check", ["run", "tensors"])
def test_a_folder_with_wrong_scales_never_takes_its_name(check, tmp_path, monkeypatch):
    model, stored = tiny("qwen3_moe"), tensors.stored_tensors

    def spoiled(leaf, kind):
        found = stored(leaf, kind)
        return {**found, "weight_scale": found["weight_scale"].flip(0)}

    monkeypatch.setattr(tensors, "stored_tensors", spoiled)
    small = compressed(model, sf.export.scheme(model).tx)
    with pytest.raises(ValueError, match="does not come back"):
        sf.export.huggingface(model, small, tmp_path / "out", check=check)
    assert not list(tmp_path.rglob("*.*"))


def test_a_folder_that_computes_something_else_never_takes_its_name(tmp_path):
    model = tiny("granite")
    model.model.layers[0].residual_multiplier = 9.0  # which its config does not say
    with pytest.raises(ValueError, match=r"does not compute what sf\.apply does"):
        exported(model, tmp_path / "out")
    assert not list(tmp_path.rglob("*.*"))


def test_a_model_without_weights_is_checked_tensor_by_tensor(tmp_path):
    model = tiny("qwen3_moe")
    small = compressed(model, sf.export.scheme(model).tx)
    with sf.without_weights():
        blank = tiny("qwen3_moe")
    table = folder_module.write_folder(blank, small, tmp_path, max_shard_size="100KB")
    assert table.summary["checked"] == "tensor by tensor"
    assert_loads_as_applied(model, small, tmp_path)


def test_a_recipe_names_a_scheme_and_a_linear_target_reaches_experts():
    model = tiny("qwen3_moe")
    ours = {
        "chain": [
            {"prune": {"where": "language_weights", "sparsity": 0.5}},
            {"scheme": {"name": "W8A16"}},
        ]
    }
    modifier = {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": "W8A16"}
    theirs = {"a_stage": {"the_modifiers": {"QuantizationModifier": modifier}}}
    for recipe in (ours, theirs):
        small = compressed(model, sf.recipes.load(recipe).build(model, optimizer=False))
        assert small[EXPERTS].format == sf.formats.integer(8, group=128)
        assert isinstance(small["model.layers.0.mlp.gate.weight"], torch.Tensor)


@pytest.mark.parametrize(
    "entry", ["model.layers.0.block_sparse_moe.experts.1", r"re:.*rs\.0\..*w2$"]
)
def test_an_expert_that_is_ignored_by_its_published_name_keeps_its_stack_in_float(entry):
    where = sf.export.scheme(tiny("mixtral"), ignore=entry).where
    assert {name.split(".")[2] for name in where if ".experts." in name} == {"1"}


@pytest.mark.parametrize("bits", [2, 3, 5, 6])
def test_scales_by_output_keep_the_bits_that_were_asked_for(bits, tmp_path):
    model = tiny("llama", num_hidden_layers=1, hidden_size=72)
    small, _ = exported(model, tmp_path, f"W{bits}A16", group=0)
    assert {small[name].format.bits for name in sf.weights(model)} == {bits}
    assert_loads_as_applied(model, small, tmp_path)


@pytest.mark.parametrize(("name", "loads_in"), [("W4A16", ONLY), ("FP8_DYNAMIC", BOTH)])
def test_vllm_is_promised_for_bloom_only_where_each_tensor_has_rows(name, loads_in, tmp_path):
    model = hf.BloomForCausalLM(hf.BloomConfig(vocab_size=96, n_layer=1)).eval()
    assert exported(model, tmp_path, name)[1].summary["loads_in"] == loads_in

"""Any architecture is written into an existing file of the same model."""

import pytest
import torch

import sparsefn as sf
from tests.families import tiny
from tests.llama_cpp import (
    CHAT,
    byte_level,
    converted,
    decoded_tensors,
    distance,
    lively,
    metadata_of,
    needs_llama_cpp,
    quantized,
    run,
    with_rotary_pairs,
)

Q8_0 = sf.formats.gguf("Q8_0")


def _same(name, weight):
    return {name: weight}


def _experts(name, weight):
    if name.endswith("gate_up_proj"):
        names = (name.replace("gate_up_proj", f"{part}_proj.weight") for part in ("gate", "up"))
        return dict(zip(names, weight.chunk(2, 1), strict=True))
    return {f"{name}.weight" if name.endswith("down_proj") else name: weight}


def _mamba(name, weight):
    return {name: -weight.exp() if name.endswith("A_log") else weight.squeeze()}


def _gpt_oss(name, weight):
    if "experts" not in name:
        return {f"{name}.weight" if name.endswith("sinks") else name: weight}
    kind, weight = ("bias", weight) if name.endswith("_bias") else ("weight", weight.mT)
    path = name.rpartition(".")[0]
    parts = {"down": weight} if "down" in name else {"gate": weight[:, ::2], "up": weight[:, 1::2]}
    return {f"{path}.{part}_proj.{kind}": rows for part, rows in parts.items()}


_EXPERTS = {"expert_count": 4, "expert_used_count": 2}
_STATE = {"conv_kernel": 4, "inner_size": 256, "state_size": 16, "time_step_rank": 8}
_GRANITE = {"logit_scale": 1.0, "attention.scale": 1.0}
OTHERS = {
    "granite": ("granite", _GRANITE, with_rotary_pairs),
    "olmo2": ("olmo2", {}, _same),
    "olmoe": ("olmoe", _EXPERTS, _experts),
    "gpt_oss": ("gpt-oss", _EXPERTS, _gpt_oss),
    "starcoder2": ("starcoder2", {"attention.layer_norm_epsilon": 1e-5}, _same),
    "mamba": ("mamba", {f"ssm.{key}": size for key, size in _STATE.items()}, _mamba),
}


def made(family, folder):
    model = lively(family, **({"num_key_value_heads": 4} if family == "olmoe" else {}))
    return model, converted(model, folder / "template.gguf", *OTHERS[family])


def compressed(model):
    unfit = ["*conv1d*", "*dt_proj*"] if model.config.model_type == "mamba" else None
    small = quantized(model, Q8_0, sf.weights(model, exclude=unfit))
    # As after training: the leaves in float are new too.
    return {name: x * 1.1 if isinstance(x, torch.Tensor) else x for name, x in small.items()}


@pytest.mark.parametrize("family", OTHERS)
def test_the_tensors_are_those_that_the_converter_makes_of_our_leaves(family, tmp_path):
    model, template = made(family, tmp_path)
    small = compressed(model)
    sf.export.gguf(model, small, file := tmp_path / "m.gguf", template=template)
    torch.testing.assert_close(sf.dense(sf.load(file)), sf.dense(small))
    sf.load_into(model, small)
    wanted = converted(model, tmp_path / "wanted.gguf", *OTHERS[family])
    torch.testing.assert_close(decoded_tensors(file), decoded_tensors(wanted), rtol=0, atol=0)
    kept = {key: x for key, x in metadata_of(template).items() if not key.startswith("GGUF.")}
    assert metadata_of(file).items() >= kept.items()


@needs_llama_cpp
@pytest.mark.parametrize("family", [name for name in OTHERS if name != "gpt_oss"])
def test_a_quantized_template_serves_and_the_file_runs(family, tmp_path):
    model, floats = made(family, tmp_path)
    run("quantize", floats, template := tmp_path / "theirs.gguf", "Q2_K", 1)
    small = compressed(model)
    sf.export.gguf(model, small, file := tmp_path / "m.gguf", template=template)
    before = distance(file, model).median()
    sf.load_into(model, small)
    assert distance(file, model).median() < before / 2


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma3_vision", "mixtral", "phi3"])
def test_values_alone_find_what_the_table_knows(family, tmp_path):
    model = lively(family, tie_word_embeddings=True)
    template, direct, file = (tmp_path / f"{name}.gguf" for name in ("template", "direct", "m"))
    sf.export.gguf(
        model, sf.params(model), template, tokenizer=byte_level(), floats="F16", check="tensors"
    )
    small = quantized(model, Q8_0)
    sf.export.gguf(model, small, direct, tokenizer=byte_level(), check="tensors")
    sf.export.gguf(model, small, file, template=template, check="tensors")
    torch.testing.assert_close(decoded_tensors(file), decoded_tensors(direct), rtol=0, atol=0)


def test_a_fresh_model_whose_norms_are_all_alike_is_placed_by_name(tmp_path):
    model = tiny("granite", torch.float32, attention_bias=True)
    template = converted(model, tmp_path / "template.gguf", *OTHERS["granite"])
    small = {name: x + 0.01 * torch.randn_like(x) for name, x in sf.params(model).items()}
    sf.export.gguf(model, small, file := tmp_path / "m.gguf", template=template)
    sf.load_into(model, small)
    wanted = converted(model, tmp_path / "wanted.gguf", *OTHERS["granite"])
    torch.testing.assert_close(decoded_tensors(file), decoded_tensors(wanted), rtol=0, atol=0)


def test_a_tokenizer_replaces_the_templates(tmp_path):
    model, template = made("olmo2", tmp_path)
    file = tmp_path / "m.gguf"
    sf.export.gguf(model, sf.params(model), file, template=template, tokenizer=byte_level())
    assert metadata_of(file)["tokenizer.chat_template"] == CHAT


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda n, x: {n: torch.randn_like(x) if "1.mlp.up" in n else x}, "values of .*1.mlp.up"),
        (lambda n, x: {n: x.flip(0) if "q_proj" in n else x}, "values of .*q_proj"),
        (lambda n, x: {n: x * 1.5 if "norm" in n else x}, "values of .*norm"),
        (lambda n, x: {} if "lm_head" in n else {n: x}, "values of 'lm_head"),
        (lambda n, x: {n: x, n.replace(".weight", ".bias"): x}, "which the model lacks"),
    ],
    ids=["other weights", "unknown order", "unknown change", "a tensor less", "tensors more"],
)
def test_a_template_that_is_not_this_model_as_we_know_it_is_refused(change, cause, tmp_path):
    model = lively("olmo2")
    template = converted(model, tmp_path / "template.gguf", "olmo2", change=change)
    with pytest.raises(ValueError, match=cause):
        sf.export.gguf(model, sf.params(model), tmp_path / "m.gguf", template=template)
    assert list(tmp_path.iterdir()) == [template]


def test_a_convolution_stays_in_float(tmp_path):
    model, template = made("mamba", tmp_path)
    small = quantized(model, sf.formats.integer(8), sf.weights(model, "*conv1d.weight"))
    with pytest.raises(ValueError, match="only in float"):
        sf.export.gguf(model, small, tmp_path / "m.gguf", template=template)

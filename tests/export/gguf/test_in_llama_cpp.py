"""llama.cpp computes from our files what the model does, on the same token ids."""

import pytest
import torch

import sparsefn as sf
from sparsefn.formats.gguf import TYPES
from tests.llama_cpp import (
    FAMILIES,
    SPLITS,
    TEXT,
    byte_level,
    distance,
    lively,
    needs_llama_cpp,
    quantized,
    sentencepiece,
    token_ids,
)

pytestmark = needs_llama_cpp

_THETA = {"rope_theta": 500.0}
_ORIGINAL = {**_THETA, "original_max_position_embeddings": 32}
_YARN = {**_ORIGINAL, "rope_type": "yarn", "factor": 4.0}
_LINEAR = {**_THETA, "rope_type": "linear", "factor": 4.0}
_LLAMA3 = {**_YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def _longrope(width, original, **rope):
    factors = {"short_factor": [1 + at / 8 for at in range(width)]}
    factors["long_factor"] = [2 + at / 2 for at in range(width)]
    first = {"original_max_position_embeddings": original}
    rope = {**_THETA, "rope_type": "longrope", **factors, **first, **rope}
    return {**first, "max_position_embeddings": 1024, "rope_parameters": rope}


def _sliding(*full, depth):
    kinds = ["full_attention" if at in full else "sliding_attention" for at in range(depth)]
    return {"num_hidden_layers": depth, "layer_types": kinds}


VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "llama, tied": ("llama", {"tie_word_embeddings": True}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, wide heads": ("llama", {"head_dim": 64}),
    "llama, llama3 rope": ("llama", {"rope_parameters": _LLAMA3}),
    "llama, linear rope": ("llama", {"rope_parameters": _LINEAR}),
    "llama, yarn": ("llama", {"rope_parameters": _YARN}),
    "llama, unusual yarn": ("llama", {"rope_parameters": {**_YARN, "beta_fast": 2.0}}),
    "llama, longrope": ("llama", _longrope(16, 32)),
    "qwen2, untied": ("qwen2", {"tie_word_embeddings": False}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {**_YARN, "attention_factor": 1.3}}),
    "qwen3, tied and wide": ("qwen3", {"tie_word_embeddings": True, "head_dim": 64}),
    "qwen3_moe, tied": ("qwen3_moe", {"tie_word_embeddings": True, "moe_intermediate_size": 64}),
    "gemma2, low caps": ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma2, no caps": (
        "gemma2",
        {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gemma2, as deep as 27B": ("gemma2", {**_sliding(*range(1, 46, 2), depth=46), "head_dim": 16}),
    "gemma3, every third full": ("gemma3", {**_sliding(2, depth=4), "query_pre_attn_scalar": 32}),
    "gemma3, none full": ("gemma3", {**_sliding(depth=2), "sliding_window": 200}),
    "gemma3, as deep as 27B": ("gemma3", {**_sliding(*range(5, 62, 6), depth=62), "head_dim": 16}),
    "gemma3, untied and capped": (
        "gemma3",
        {"tie_word_embeddings": False, "final_logit_softcapping": 2.0},
    ),
    "gemma3, linear rope": (
        "gemma3",
        {"rope_parameters": {"full_attention": _LINEAR, "sliding_attention": {"rope_theta": 90.0}}},
    ),
    "phi3, long factors": ("phi3", _longrope(16, 32)),
    "phi3, short factors": ("phi3", _longrope(16, 512)),
    "phi3, as Phi-4-mini": (
        "phi3",
        {**_longrope(12, 32, partial_rotary_factor=0.75), "tie_word_embeddings": True},
    ),
    "gpt2, untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 96}),
    "gpt_neox, tied and serial": (
        "gpt_neox",
        {"tie_word_embeddings": True, "use_parallel_residual": False},
    ),
}
AWKWARD = (
    f"{TEXT} zebra  two  spaces,   three\tand a tab \n\n\n 007 1234567 3.14  42\r\nI'LL we've "
    "é ß नमस्ते 한글 👩‍👩‍👧 (x+=1);\n/a <|turn|>user\n two words<think><|stop|>  the end  "
)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_float_file_gives_the_logits_of_the_model(variant, tmp_path):
    family, changes = VARIANTS[variant]
    model, file = lively(family, **changes), tmp_path / "m.gguf"
    sf.export.gguf(model, sf.params(model), file, tokenizer=byte_level(), check="tensors")
    # llama.cpp looks GELU up in a table of float16.
    assert distance(file, model).max() < 0.004


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_file_gives_the_logits_of_its_leaves(family, dtype, tmp_path):
    model, file = lively(family, dtype), tmp_path / "m.gguf"
    small = quantized(model, sf.formats.gguf("Q4_0"))
    sf.export.gguf(model, small, file, tokenizer=byte_level())
    before = distance(file, model.float()).median()
    sf.load_into(model, small)
    # What remains is llama.cpp's own rounding of activations.
    assert distance(file, model).median() < before / 4


@pytest.mark.parametrize("name", TYPES)
def test_every_type_runs_in_every_matrix(name, tmp_path):
    model, file = lively("gpt2", n_embd=256, n_layer=1, n_positions=256), tmp_path / "m.gguf"
    every = sf.weights(model, include="*")
    small = quantized(model, sf.formats.gguf(name), every)
    table = sf.export.gguf(model, small, file, tokenizer=byte_level())
    assert list(table.column("kernel").values()) == [name] * 6
    sf.load_into(model, small)
    # On so few tokens it runs its integer kernels, where BLAS would decode the weights.
    assert distance(file, model, text=TEXT[:24]).median() < 0.04


def test_the_lowest_code_of_eight_bits_runs_as_it_is(tmp_path):
    model, file = lively("llama"), tmp_path / "m.gguf"
    small = quantized(model, sf.formats.integer(8, group=32))
    for leaf in small.values():
        if isinstance(leaf, sf.Compressed):
            leaf.values[leaf.values < -100] = -128  # which llama.cpp's own files never have
    sf.export.gguf(model, small, file, tokenizer=byte_level())
    sf.load_into(model, small)
    assert distance(file, model, text=TEXT[:24]).median() < 0.04


@pytest.mark.parametrize("bos", [False, True], ids=["no bos", "bos"])
@pytest.mark.parametrize("split", SPLITS)
def test_a_byte_level_tokenizer_gives_the_same_ids(split, bos, tmp_path):
    model, tokenizer = lively("llama", num_hidden_layers=1), byte_level(split, bos)
    sf.export.gguf(
        model, sf.params(model), tmp_path / "m.gguf", tokenizer=tokenizer, check="tensors"
    )
    assert token_ids(tmp_path / "m.gguf", AWKWARD) == tokenizer.encode(AWKWARD)


@pytest.mark.parametrize("name", ["", "models/phi3-tuned"])
@pytest.mark.parametrize("kind", ["llama", "gemma", "phi3"])
def test_a_sentencepiece_tokenizer_gives_the_same_ids(kind, name, tmp_path):
    model, tokenizer = lively("llama", num_hidden_layers=1), sentencepiece(kind)
    model.config.name_or_path = name
    sf.export.gguf(
        model, sf.params(model), tmp_path / "m.gguf", tokenizer=tokenizer, check="tensors"
    )
    # llama.cpp puts a space before text that has one already, and transformers does not.
    text = AWKWARD.replace("<|stop|>  ", "<|stop|>") if kind == "llama" else AWKWARD
    assert token_ids(tmp_path / "m.gguf", text) == tokenizer.encode(text)

"""What a GGUF file holds, as the gguf package reads it, and what is refused. No llama.cpp is needed."""

import copy
import functools
import weakref
from dataclasses import replace

import gguf
import pytest
import tokenizers
import torch
import transformers

import sparsefn as sf
from sparsefn.export.gguf import file as writing
from sparsefn.export.gguf.plan import plan_file
from sparsefn.formats.gguf import TYPES
from sparsefn.models.pretrained import blank_model
from sparsefn.storage.compressed_tensors import LazyLeaves
from tests.llama_cpp import (
    CHAT,
    VOCABULARY,
    byte_level,
    decoded_tensors,
    lively,
    metadata_of,
    needs_llama_cpp,
    quantized,
    run,
    sentencepiece,
)

Q4_0 = sf.formats.gguf("Q4_0")
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def model():
    return lively("llama")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.gguf"


def export(model, small, file, **options):
    return sf.export.gguf(model, small, file, **{"tokenizer": byte_level(), **options})


def types_in(file):
    return {one.name: one.tensor_type.name for one in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("name", TYPES)
def test_the_file_holds_our_codes_bit_for_bit(name, model, file):
    small = quantized(model, sf.formats.gguf(name), sf.weights(model, DOWN))
    table = export(model, small, file, check="tensors")
    assert torch.equal(decoded_tensors(file)["blk.0.ffn_down.weight"], small[DOWN].dense())
    assert table[DOWN]["kernel"] == types_in(file)["blk.0.ffn_down.weight"] == name
    assert table[DOWN]["bytes"] * 8 == 128 * 256 * sf.formats.gguf(name).bits_per_weight


def test_the_table_describes_the_file(model, file):
    small = quantized(model, Q4_0)
    table = export(model, small, file)
    assert dict(table) == dict(sf.export.support("gguf", model, small))
    assert table.summary["bytes"] == file.stat().st_size
    assert table.summary["checked"] == "decoded and run"
    assert metadata_of(file)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_0


@pytest.mark.parametrize("family", ["gpt_neox", "mixtral"])
def test_the_size_is_known_with_no_weights(family, file):
    model = lively(family, torch.bfloat16, tie_word_embeddings=True)
    table = export(model, quantized(model, Q4_0), file)
    plan = plan_file(blank_model(model.config, type(model)), byte_level())
    assert plan.size(table.column("kernel")) == file.stat().st_size


def test_a_model_without_weights_gives_the_same_file_and_holds_one_leaf_at_a_time(model, file):
    small, alive, most = quantized(model, Q4_0), weakref.WeakSet(), []

    def read(name):
        most.append(len(alive))
        alive.add(leaf := copy.copy(small[name]))
        return leaf

    leaves = LazyLeaves({name: functools.partial(read, name) for name in small})
    blank, other = blank_model(model.config, type(model)), file.with_name("other.gguf")
    table = writing.write_gguf(blank, leaves, other, tokenizer=byte_level())
    export(model, small, file)
    assert other.read_bytes() == file.read_bytes()
    assert table.summary["checked"] == "tensor by tensor"
    assert max(most) <= 1


@pytest.mark.parametrize(
    ("dtype", "floats", "wanted"),
    [
        (torch.float32, None, "F32"),
        (torch.bfloat16, None, "BF16"),
        (torch.float16, None, "F16"),
        (torch.float32, "F16", "F16"),
        (torch.float32, "BF16", "BF16"),
    ],
    ids=str,
)
def test_float_matrices_keep_their_type_and_norms_and_routers_are_f32(dtype, floats, wanted, file):
    model = lively("mixtral", dtype)
    export(model, sf.params(model), file, floats=floats)
    for name, kind in types_in(file).items():
        assert kind == ("F32" if "norm" in name or "gate_inp" in name else wanted)


@pytest.mark.parametrize("format", [None, Q4_0], ids=str)
def test_pruned_weights_are_zeros(format, model, file):
    weights = sf.weights(model)
    tx = sf.chain(sf.prune(weights, 0.5), *([sf.quantize(weights, format)] if format else []))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    export(model, small, file)
    found = decoded_tensors(file)["blk.0.ffn_down.weight"]
    assert torch.equal(found, small[DOWN].dense())
    assert not found[~small[DOWN].mask].any()


@pytest.mark.parametrize(
    ("bits", "options", "wanted"),
    [
        (4, {"group": 32}, "Q4_0"),
        (5, {"group": 32}, "Q5_0"),
        (8, {"group": 32}, "Q8_0"),
        (4, {"group": 64}, "Q4_0"),
        (4, {"group": 32, "symmetric": False}, "Q4_1"),
    ],
    ids=str,
)
def test_integers_keep_their_codes_and_only_their_scales_are_rounded(
    bits, options, wanted, model, file
):
    small = quantized(model, sf.formats.integer(bits, **options))
    row = export(model, small, file)[DOWN]
    assert (row["kernel"], row["note"]) == (wanted, "its scales are rounded to float16")
    assert torch.equal(sf.load(file)[DOWN].values, small[DOWN].values)
    found = decoded_tensors(file)["blk.0.ffn_down.weight"]
    torch.testing.assert_close(found, small[DOWN].dense(), rtol=0, atol=5e-4)


@pytest.mark.parametrize(
    ("format", "select", "cause"),
    [
        (sf.formats.integer(4, group=16), None, "no type of GGUF holds int4_group16"),
        (sf.formats.nvfp4(), None, "no type of GGUF holds"),
        (Q4_0, "*.c_fc.weight", "its scales run along its outputs"),
    ],
    ids=["small groups", "floats", "no layout"],
)
def test_a_leaf_that_no_type_holds_is_refused(format, select, cause, file):
    model = lively("gpt2")
    small = quantized(model, format, select)
    with pytest.raises(ValueError, match=cause):
        export(model, small, file)
    assert sf.export.support("gguf", model, small).column("refused")
    assert not list(file.parent.iterdir())


def test_pruned_activations_are_refused(model, file):
    small = quantized(model, Q4_0)
    pruned = {"input": sf.Activation(threshold=torch.tensor(0.1))}
    with pytest.raises(ValueError, match="cannot prune its input"):
        export(model, small | {DOWN: replace(small[DOWN], activations=pruned)}, file)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("olmo2", {}, "not for olmo2.*template="),
        ("llama", {"hidden_act": "relu"}, "hidden_act='relu'"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "no place for 'model.layers.0.mlp.down_proj"),
        ("gemma2", {"tie_word_embeddings": False}, "head of its own"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "even intervals"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"vocab_size": 96}, "the model has only 96"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_model_that_llama_cpp_would_run_otherwise_is_refused(family, changes, cause, file):
    model = lively(family, **changes)
    with pytest.raises(ValueError, match=cause):
        export(model, sf.params(model), file)


def test_a_model_that_its_config_does_not_describe_is_refused(model, file):
    model.config.intermediate_size = 64
    with pytest.raises(ValueError, match="not as its config says"):
        export(model, sf.params(model), file)


def test_a_model_with_no_head_is_refused(model, file):
    with pytest.raises(ValueError, match="AutoModelForCausalLM"):
        export(model.model, sf.params(model.model), file)


@pytest.mark.parametrize(
    ("family", "note"), [("mistral", "after 16 tokens"), ("gemma3_vision", "only the text part")]
)
def test_what_the_file_lacks_of_the_model_is_noted(family, note, file):
    model = lively(family, sliding_window=16)
    assert note in export(model, sf.params(model), file).summary["note"]


def test_the_tokenizer_brings_its_template_its_stops_and_the_padding(model, file):
    tokenizer = byte_level(bos=True)
    tokenizer.chat_template = {"default": CHAT, "tool_use": "tools"}
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, 7]
    export(model, sf.params(model), file, tokenizer=tokenizer, metadata={"general.license": "mit"})
    found = {key.removeprefix("tokenizer."): value for key, value in metadata_of(file).items()}
    assert (found["chat_template"], found["chat_template.tool_use"]) == (CHAT, "tools")
    stops = [found[f"ggml.{key}_token_id"] for key in ("eos", "eot", "eom")]
    assert stops == [*tokenizer.convert_tokens_to_ids(["<|done|>", "<|stop|>"]), 7]
    kinds = dict(
        zip(found["ggml.tokens"], map(gguf.TokenType, found["ggml.token_type"]), strict=True)
    )
    assert len(kinds) == VOCABULARY
    names = [kinds[token].name for token in ("a", "<|turn|>", "<think>", f"[PAD{VOCABULARY - 1}]")]
    assert names == ["NORMAL", "CONTROL", "USER_DEFINED", "UNUSED"]
    assert found["general.license"] == "mit"


def test_an_added_token_that_the_model_has_no_row_for_is_left_out(file):
    tokenizer = sentencepiece("gemma")
    model = lively("gemma3", vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    export(model, sf.params(model), file, tokenizer=tokenizer)
    assert len(metadata_of(file)["tokenizer.ggml.tokens"]) == len(tokenizer) - 1


def test_a_tokenizer_that_llama_cpp_cannot_follow_is_refused(model, file):
    lowering = byte_level()
    lowering.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    cases = [(None, "Pass tokenizer="), (lowering, "splits text"), ("gpt2", "AutoTokenizer")]
    for tokenizer, cause in [*cases, (transformers.BertTokenizer(), "WordPiece")]:
        with pytest.raises(ValueError, match=cause):
            export(model, sf.params(model), file, tokenizer=tokenizer)


def test_a_file_that_does_not_decode_to_the_leaves_never_takes_its_name(model, file, monkeypatch):
    small, write = quantized(model, Q4_0), gguf.GGUFWriter.write_tensor_data
    export(model, small, file)
    before = file.read_bytes()
    monkeypatch.setattr(
        gguf.GGUFWriter, "write_tensor_data", lambda self, data: write(self, data[::-1].copy())
    )
    with pytest.raises(ValueError, match="does not come back"):
        export(model, small, file)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_a_file_whose_small_errors_change_the_output_is_refused(model, file, monkeypatch):
    def write_more(self, data, write=gguf.GGUFWriter.write_tensor_data):
        write(self, data.view("float32") * 1.005)

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", write_more)
    export(model, sf.params(model), file, check="tensors")
    with pytest.raises(ValueError, match="the file does not compute what"):
        export(model, sf.params(model), file)


def test_weights_beyond_float16_are_refused(model, file):
    small = sf.params(model)
    small[DOWN][0, 0] = 1e6
    with pytest.raises(ValueError, match="may not fit float16"):
        export(model, small, file, floats="F16")


def test_only_our_own_file_is_replaced(model, file):
    small = sf.params(model)
    export(model, small, file)
    whole = file.read_bytes()
    file.write_bytes(whole[:-1000])
    export(model, small, file)
    for foreign in (b"notes", whole.replace(b"assistant", b"Assistant")):
        file.write_bytes(foreign)
        with pytest.raises(ValueError, match="overwrite=True"):
            export(model, small, file)
        assert file.read_bytes() == foreign
    export(model, small, file, overwrite=True)
    with pytest.raises(ValueError, match="is one of the inputs"):
        export(model, small, file, template=file)
    with pytest.raises(ValueError, match=r"End its name with \.gguf"):
        export(model, small, file.with_suffix(".onnx"))


@needs_llama_cpp
def test_what_llama_cpp_made_of_our_file_is_the_users(model, file):
    export(model, sf.params(model), file)
    run("quantize", file, theirs := file.with_name("theirs.gguf"), "Q8_0", 1)
    with pytest.raises(ValueError, match="overwrite=True"):
        export(model, sf.params(model), theirs)

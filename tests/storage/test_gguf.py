"""sf.load reads GGUF files, whoever wrote them."""

import random
import struct

import gguf
import pytest
import torch

import sparsefn as sf
from sparsefn.storage.gguf.container import read_header
from sparsefn.storage.gguf.reading import stored_leaves
from tests.llama_cpp import (
    FAMILIES,
    byte_level,
    converted,
    decoded_tensors,
    distance,
    lively,
    needs_llama_cpp,
    quantized,
    run,
    with_rotary_pairs,
)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The bytes of a small quantized file."""
    model = lively("llama", num_hidden_layers=1, hidden_size=32, intermediate_size=32)
    small, file = quantized(model, sf.formats.gguf("Q4_0")), tmp_path_factory.mktemp("x") / "m.gguf"
    sf.export.gguf(model, small, file, tokenizer=byte_level())
    return file.read_bytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_our_leaves_come_back_as_they_were(family, dtype, tmp_path):
    model, file = lively(family, dtype), tmp_path / "m.gguf"
    small = quantized(model, sf.formats.gguf("Q5_1"))
    sf.export.gguf(model, small, file, tokenizer=byte_level(), check="tensors")
    found, stored = sf.load(file), stored_leaves(file)
    assert all("vision" in name or "projector" in name for name in small.keys() - found.keys())
    for name, leaf in found.items():
        assert stored[name].shape == leaf.shape
        torch.testing.assert_close(sf.dense(leaf), sf.dense(small[name]), rtol=0, atol=2e-7)
        if isinstance(small[name], sf.Compressed):
            assert (leaf.format, leaf.layout) == (small[name].format, small[name].layout)
            assert torch.equal(leaf.values, small[name].values)
    sf.export.gguf(
        model,
        small | found,
        again := tmp_path / "again.gguf",
        tokenizer=byte_level(),
        check="tensors",
    )
    assert again.read_bytes() == file.read_bytes()


def test_the_converters_file_comes_back_as_the_model(tmp_path):
    model = lively("llama", attention_bias=True)
    file = converted(model, tmp_path / "m.gguf", "llama", change=with_rotary_pairs)
    torch.testing.assert_close(sf.load(file), sf.params(model), rtol=0, atol=0)
    halves = sf.params(model.bfloat16())
    torch.testing.assert_close(sf.load(file, like=halves), halves, rtol=0, atol=0)


def test_a_tied_head_that_is_stored_twice_loads_into_its_model(tmp_path):
    model, file = lively("gpt_neox", tie_word_embeddings=True), tmp_path / "m.gguf"
    sf.export.gguf(model, sf.params(model), file, tokenizer=byte_level(), check="tensors")
    sf.load_into(model, sf.load(file))
    torch.testing.assert_close(sf.load(file, like=sf.params(model)), sf.params(model))


def test_a_file_that_is_no_model_gives_its_tensors(tmp_path):
    tensors = {"blk.0.x": torch.randn(2, 3, 4, 5), "counts": torch.tensor([[2**40, 1]])}
    writer = gguf.GGUFWriter(file := tmp_path / "tensors", "llama")
    writer.add_custom_alignment(64)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    torch.testing.assert_close(sf.load(file), tensors, rtol=0, atol=0)


def test_another_architecture_keeps_its_names_unless_like_has_the_weights(tmp_path):
    model = lively("granite")
    file = converted(model, tmp_path / "m.gguf", "granite", change=with_rotary_pairs)
    torch.testing.assert_close(sf.load(file), decoded_tensors(file), rtol=0, atol=0)
    torch.testing.assert_close(sf.load(file, like=sf.params(model)), sf.params(model))


@needs_llama_cpp
@pytest.mark.parametrize(("scheme", "ours"), [("Q4_K_M", True), ("IQ3_S", False)])
def test_llama_cpps_own_file_loads_into_the_model(scheme, ours, tmp_path):
    model, file = lively("llama", hidden_size=256, num_attention_heads=8), tmp_path / "m.gguf"
    run(
        "quantize",
        converted(model, tmp_path / "f.gguf", "llama", change=with_rotary_pairs),
        file,
        scheme,
        1,
    )
    found, before = sf.load(file), distance(file, model).median()
    assert isinstance(found["model.layers.0.self_attn.q_proj.weight"], sf.Compressed) == ours
    row = sf.analysis.checkpoint(file)["model.layers.0.self_attn.q_proj.weight"]
    assert (row["format"], row["bits"]) == (("Q4_K", 4.5) if ours else ("IQ3_S", 3.4375))
    sf.load_into(model, found)
    assert distance(file, model).median() < before / 3


@needs_llama_cpp
def test_a_split_model_is_read_from_any_of_its_parts(whole, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(whole)
    run("gguf-split", "--split-max-tensors", 5, file, tmp_path / "part")
    first, second, *_ = sorted(tmp_path.glob("part-*"))
    torch.testing.assert_close(sf.dense(sf.load(second)), sf.dense(sf.load(file)))
    with pytest.raises(ValueError, match="part of a split model"):
        sf.load(first.rename(tmp_path / "alone.gguf"))


def test_a_file_that_is_cut_anywhere_is_refused(whole, tmp_path):
    for size in [0, 3, 4, 7, 20, *range(24, len(whole), len(whole) // 50), len(whole) - 1]:
        (file := tmp_path / "m.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cut short|no GGUF file|damaged"):
            sf.load(file)


def test_a_damaged_header_raises_only_value_errors(whole, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(whole)
    end, chance, refused = read_header(file).nbytes, random.Random(0), 0
    for at in [*range(4, 400, 3), *range(end - 800, end, 5)]:
        file.write_bytes(whole[:at] + bytes([chance.choice([0, 1, 127, 255])]) + whole[at + 1 :])
        try:
            sf.load(file)
        except ValueError as error:
            refused += str(file) in str(error)
    assert refused > 150


def _replaced(whole, marker, offset, new):
    at = whole.index(marker) + len(marker) + offset
    return whole[:at] + new + whole[at + len(new) :]


@pytest.mark.parametrize(
    ("marker", "offset", "new", "cause"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**40), "wrong length"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 2**60), "wrong length"),
        (b"llama.block_count", 4, struct.pack("<I", 2**31), "blocks"),
        (b"llama.attention.head_count", 4, struct.pack("<I", 0), "head_count is 0"),
        (b"blk.0.attn_v.weight", 20, struct.pack("<I", 999), "type 999"),
        (b"blk.0.attn_v.weight", 24, struct.pack("<Q", 0), "out of place"),
        (b"blk.0.attn_v.weight", -1, b"x", "no place for"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_error_names_the_damage(marker, offset, new, cause, whole, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(_replaced(whole, marker, offset, new))
    with pytest.raises(ValueError, match=cause):
        sf.load(file)


def test_a_scale_that_is_no_number_is_damage(whole, tmp_path):
    (file := tmp_path / "m.gguf").write_bytes(whole)
    tensors = {one.name: one.data for one in gguf.GGUFReader(file, "r+").tensors}
    tensors["blk.0.attn_v.weight"][0, :2] = 255
    with pytest.raises(ValueError, match=r"attn_v\.weight' holds NaN"):
        sf.load(file)

import itertools
import json
import os
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers as hf

import sparsefn as sf
from tests import architectures
from tests.export.cases import (
    INT8,
    UINT8,
    compressed,
    error,
    integer,
    logits,
    pruned,
    quantizer,
    reference,
)

FP8 = sf.formats.fp8()
FORMATS = {
    "w4": quantizer(integer(4, group=16)),
    "w4 unsigned": quantizer(integer(4, group=32, symmetric=False)),
    "w3": quantizer(integer(3, symmetric=False)),
    "w8": quantizer(INT8),
    "one scale": quantizer(integer(8, block="tensor", symmetric=False)),
    "ternary": quantizer(sf.formats.ternary()),
    "w1 unsigned": quantizer(integer(1, symmetric=False)),
    "w1, pruned": pruned(0.5, quantizer(integer(1, group=16))),
    "w8a8": quantizer(INT8, INT8),
    "w8a8 unsigned": quantizer(UINT8, UINT8),
    "w4a8 by token": quantizer(integer(4, group=32), UINT8, dynamic="token"),
    "fp8": quantizer(FP8),
    "fp8 blocks": quantizer(sf.formats.fp8(block=(24, 16))),
    "fp8 inputs": quantizer(FP8, FP8),
    "nvfp4": quantizer(sf.formats.nvfp4()),
    "mxfp4": quantizer(sf.formats.mxfp4()),
    "mixed": quantizer({"*mlp*": integer(4, group=16), "*q_proj*": None, "*": FP8}),
    "2:4": pruned(0.5, pattern=sf.patterns.n_of_m(2, 4)),
    "2:4, w4": pruned(
        0.5, quantizer(integer(4, symmetric=False)), pattern=sf.patterns.n_of_m(2, 4)
    ),
}


def llama(**options):
    config = hf.LlamaConfig(
        **{**architectures.DECODER, "hidden_size": 32, "intermediate_size": 64, **options}
    )
    return hf.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", FORMATS)
def test_transformers_loads_what_was_shipped(name, dtype, tmp_path):
    model, batch = llama(tie_word_embeddings=True).to(dtype), architectures.text()
    small = compressed(model, FORMATS[name](sf.weights(model)), batch)
    sf.export.huggingface(model, small, tmp_path)
    loaded, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    exact = dtype == torch.float32 and "fp4" not in name
    assert error(logits(loaded, batch).detach(), reference(model, small, batch)) < (
        2e-3 if exact else 0.03
    )
    for key, weight in sf.dense(small).items():
        found = loaded.get_parameter(key).detach()
        assert error(found, weight) < (1e-6 if exact else 0.01)
        assert torch.equal(found == 0, weight == 0)
    assert "sparsity_config" not in (tmp_path / "config.json").read_text()
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize(
    ("format", "inputs", "message"),
    [
        (integer(16), None, r"no int16. Use sf.formats.integer\(8\)"),
        (sf.formats.codebook([-1, 0, 2]), None, "no codebook3"),
        (INT8, integer(16), r"activations=sf.formats.integer\(8\)"),
        (INT8, integer(1), r"activations=sf.formats.integer\(8\)"),
    ],
)
def test_a_format_that_transformers_cannot_load_is_refused(format, inputs, message, tmp_path):
    model = llama()
    small = compressed(model, quantizer(format, inputs)(sf.weights(model)), architectures.text())
    with pytest.raises(ValueError, match=message):
        sf.export.huggingface(model, small, tmp_path)


@pytest.mark.parametrize("name", ["bert", "t5", "vit"])
def test_other_architectures(name, tmp_path):
    model, make_batch, _ = architectures.tiny(name)
    where = sf.weights(model, exclude="*patch_embeddings*" if name == "vit" else None)
    small, batch = compressed(model, sf.quantize(where, integer(4, group=8))), make_batch()
    sf.export.huggingface(model, small, tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert error(logits(loaded, batch).detach(), reference(model, small, batch)) < 1e-5


def test_shards_replace_earlier_weights_and_nothing_else(tmp_path):
    model, folder = llama(), tmp_path / "out"
    sf.export.huggingface(model, sf.params(model), folder)
    (folder / "notes").mkdir()
    (folder / "notes" / "model.safetensors").write_text("mine")
    small = compressed(model, sf.quantize(sf.weights(model), integer(4)))
    sf.export.huggingface(model, small, folder, max_shard_size="8KB")
    assert not (folder / "model.safetensors").exists()
    assert (folder / "notes" / "model.safetensors").read_text() == "mine"
    assert (
        len(
            set(
                json.loads((folder / "model.safetensors.index.json").read_text())[
                    "weight_map"
                ].values()
            )
        )
        > 1
    )
    batch, loaded = architectures.text(), hf.AutoModelForCausalLM.from_pretrained(folder)
    assert error(logits(loaded, batch).detach(), reference(model, small, batch)) < 1e-5
    assert list(tmp_path.iterdir()) == [folder]


def test_a_failure_leaves_the_earlier_folder(tmp_path):
    class FullDisk:
        def save_pretrained(self, folder):
            raise OSError("no space")

    model, folder = llama(), tmp_path / "out"
    model.save_pretrained(folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(OSError, match="no space"):
        sf.export.huggingface(
            model, sf.params(llama()), folder, tokenizer=FullDisk(), overwrite=True
        )
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("llama", quantizer(sf.formats.nf4()), r"no nf4.*integer\(4, group=64\)"),
        ("llama", quantizer(integer(4, group=12)), "do not divide its 16 inputs.*group=8"),
        ("llama", quantizer(INT8, FP8), r"activations=sf.formats.integer\(8\)"),
        ("gpt2", quantizer(UINT8), "a Conv1D is read only as symmetric integers"),
    ],
)
def test_what_it_cannot_express_is_refused_first(name, make, message, tmp_path):
    model, make_batch, _ = architectures.tiny(name)
    small = compressed(model, make(sf.weights(model)), make_batch())
    assert sf.export.support("huggingface", model, small).column("refused")
    with pytest.raises(ValueError, match=message):
        sf.export.huggingface(model, small, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_quantized_embedding_loads(tmp_path):
    model, batch = llama(), architectures.text()
    small = compressed(model, sf.quantize(sf.weights(model, include="*"), integer(4)))
    sf.export.huggingface(model, small, tmp_path)
    loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error(logits(loaded, batch).detach(), reference(model, small, batch)) < 1e-5
    with pytest.raises(TypeError, match=r"sf\.export\.huggingface"):
        sf.export.module(model, small).save_pretrained(tmp_path)


def quantized(model, bits=4):
    return compressed(model, sf.quantize(sf.weights(model), integer(bits)))


def tokenizer(**options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **options)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def test_the_users_files_are_not_copied_or_moved(tmp_path, monkeypatch):
    model = llama()
    monkeypatch.chdir(tmp_path)
    with Path("train.log").open("w") as log:
        for bits in (4, 8):
            sf.export.huggingface(model, quantized(model, bits), ".")
            log.write(f"{bits} ")
    assert Path("train.log").read_text() == "4 8 "


def test_a_second_export_leaves_nothing_of_the_first(tmp_path):
    model, templates = llama(), {"default": "old", "tools": "older"}
    first = {"tokenizer": tokenizer(chat_template=templates), "max_shard_size": "8KB"}
    sf.export.huggingface(model, quantized(model, 8), tmp_path / "used", **first)
    assert "chat_template.jinja" in contents(tmp_path / "used")
    for name in ("used", "fresh"):
        sf.export.huggingface(model, quantized(model), tmp_path / name, tokenizer=tokenizer())
    assert contents(tmp_path / "used") == contents(tmp_path / "fresh")


def test_another_model_is_replaced_only_on_request_and_then_wholly(tmp_path):
    model, folder = llama(), tmp_path / "other"
    sf.export.huggingface(model, sf.params(model), folder)
    llama().save_pretrained(folder)  # the same names and sizes as ours
    tokenizer(chat_template="theirs").save_pretrained(folder)
    before = contents(folder)
    with pytest.raises(ValueError, match=r"model\.safetensors exists.*overwrite=True"):
        sf.export.huggingface(model, quantized(model), folder)
    assert contents(folder) == before
    for place in (folder, tmp_path / "fresh"):
        sf.export.huggingface(model, quantized(model), place, tokenizer=tokenizer(), overwrite=True)
    assert contents(folder) == contents(tmp_path / "fresh")


def test_the_folder_that_the_model_came_from_is_refused_even_if_we_wrote_it(tmp_path):
    model, folder = llama(), tmp_path / "pruned"
    sf.export.huggingface(model, sf.params(model), folder)
    (tmp_path / "link").symlink_to(folder)
    loaded, before = hf.AutoModelForCausalLM.from_pretrained(folder), contents(folder)
    with pytest.raises(ValueError, match="link exists and is one of the inputs"):
        sf.export.huggingface(loaded, quantized(loaded), tmp_path / "link")
    assert contents(folder) == before


def test_a_tokenizer_that_the_user_saved_there_stays(tmp_path):
    model = llama()
    tokenizer(chat_template="mine").save_pretrained(tmp_path)
    for bits in (4, 8):
        sf.export.huggingface(model, quantized(model, bits), tmp_path)
    with pytest.raises(ValueError, match=r"chat_template\.jinja exists"):
        sf.export.huggingface(model, quantized(model), tmp_path, tokenizer=tokenizer())
    assert hf.AutoTokenizer.from_pretrained(tmp_path).chat_template == "mine"


def test_an_export_without_a_manifest_is_told_from_another_tools(tmp_path):
    model, manifest = llama(), tmp_path / "sparsefn-files.json"
    sf.export.huggingface(model, quantized(model, 8), tmp_path, max_shard_size="8KB")
    manifest.unlink()
    sf.export.huggingface(model, quantized(model), tmp_path)
    assert [file.name for file in tmp_path.glob("model*")] == ["model.safetensors"]
    manifest.unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["version"] = "0.12"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="overwrite=True"):
        sf.export.huggingface(model, quantized(model, 8), tmp_path)


def test_the_users_tokenizer_stays_theirs_after_an_export_of_the_same(tmp_path):
    model, words = llama(), tokenizer(chat_template="mine")
    words.save_pretrained(tmp_path)
    mine = contents(tmp_path)
    for given in (words, None):
        sf.export.huggingface(model, quantized(model), tmp_path, tokenizer=given)
        assert mine.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_a_script_that_saves_its_own_settings_after_the_export_runs_again(with_tokenizer, tmp_path):
    model, given = llama(), tokenizer() if with_tokenizer else None
    sf.export.huggingface(model, quantized(model, 8), tmp_path, tokenizer=given)
    hf.GenerationConfig(max_new_tokens=9).save_pretrained(tmp_path)
    tokenizer(chat_template="mine", model_max_length=7).save_pretrained(tmp_path)
    for again in (given, given, None):
        sf.export.huggingface(model, quantized(model), tmp_path, tokenizer=again)
        words = hf.AutoTokenizer.from_pretrained(tmp_path)
        assert (words.chat_template, words.model_max_length) == ("mine", 7)
        assert hf.GenerationConfig.from_pretrained(tmp_path).max_new_tokens == 9
    assert '"num_bits": 4' in (tmp_path / "config.json").read_text()


def test_a_new_tokenizer_is_not_mixed_with_edits_to_the_earlier_one(tmp_path):
    model = llama()
    sf.export.huggingface(model, small := quantized(model), tmp_path, tokenizer=tokenizer())
    tokenizer(model_max_length=7).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"tokenizer_config\.json exists"):
        sf.export.huggingface(model, small, tmp_path, tokenizer=tokenizer(model_max_length=8))


def test_a_recipe_that_did_not_make_the_model_is_neither_lost_nor_left_in_force(tmp_path):
    model, recipe = llama(), sf.recipes.load("chain: [prune: {sparsity: 0.9}]")
    recipe.save(tmp_path)
    with pytest.raises(ValueError, match=r"sparsefn\.yaml exists"):
        sf.export.huggingface(model, quantized(model), tmp_path)
    assert sf.recipes.load(tmp_path) == recipe
    sf.export.huggingface(model, quantized(model), tmp_path, overwrite=True)
    assert not (tmp_path / "sparsefn.yaml").exists()


@pytest.fixture
def first_release(tmp_path):
    """A folder as 0.1.0 left it, long ago: no manifest, and an unsigned recipe."""
    model, folder = llama(eos_token_id=5), tmp_path / "old"
    words = tokenizer(chat_template="old")
    sf.export.huggingface(model, quantized(model, 8), folder, tokenizer=words)
    (folder / "sparsefn-files.json").unlink()
    (folder / "sparsefn.yaml").write_text("sparsefn: 1\nchain: [keep_zeros]\n")
    for file in folder.iterdir():
        os.utime(file, (0, 1000 if file.name.startswith(("config", "gen", "model")) else 1001))
    return folder


def test_an_unedited_folder_of_the_first_release_is_replaced_wholly(first_release, tmp_path):
    model = llama()
    for folder in (first_release, tmp_path / "fresh"):
        sf.export.huggingface(model, quantized(model), folder, tokenizer=tokenizer())
    assert contents(first_release) == contents(tmp_path / "fresh")


def test_edits_to_a_folder_of_the_first_release_are_not_lost(first_release):
    model = llama()
    for name in ("sparsefn.yaml", "config.json", "chat_template.jinja"):
        (file := first_release / name).write_text(file.read_text() + "\n")
        with pytest.raises(ValueError, match=f"{name} exists"):
            sf.export.huggingface(model, quantized(model), first_release, tokenizer=tokenizer())
        os.utime(file, (0, 1000))
    (recipe := first_release / "sparsefn.yaml").write_text("# mine\nchain: [keep_zeros]\n")
    os.utime(recipe, (0, 1000))  # as after a copy
    with pytest.raises(ValueError, match=r"sparsefn\.yaml exists"):
        sf.export.huggingface(model, quantized(model), first_release)
    recipe.unlink()
    hf.GenerationConfig(max_new_tokens=77).save_pretrained(first_release)
    sf.export.huggingface(model, quantized(model), first_release)
    assert hf.GenerationConfig.from_pretrained(first_release).max_new_tokens == 77


def test_a_kill_at_any_point_leaves_one_whole_export_or_none_and_can_be_redone(
    tmp_path, monkeypatch
):
    model, folder = llama(), tmp_path / "out"
    old, new = quantized(model, 8), quantized(model)

    def visible(place):
        found = contents(place).items()
        return {name: data for name, data in found if not name.startswith((".", "sparsefn-"))}

    sf.export.huggingface(model, old, folder, tokenizer=tokenizer(chat_template="old"))
    (folder / "notes.txt").write_text("mine")
    snapshots = [contents(folder)]

    def then_snapshot(operation):
        def run(*args, **kwargs):
            operation(*args, **kwargs)
            snapshots.append(contents(folder))

        return run

    before = visible(folder)
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, then_snapshot(getattr(os, name)))
        sf.export.huggingface(model, new, folder, tokenizer=tokenizer())
    after = visible(folder)
    states = [{n: data for n, data in files.items() if n[0] != "."} for files in snapshots]
    distinct = [state for state, _ in itertools.groupby(states)]
    assert len(distinct) > 8
    for number, state in enumerate(distinct):
        (killed := tmp_path / str(number)).mkdir()
        for name, data in state.items():
            (killed / name).write_bytes(data)
        assert state["notes.txt"] == b"mine"
        assert "model.safetensors" not in state or visible(killed) in (before, after)
        sf.export.huggingface(model, new, killed, tokenizer=tokenizer())
        assert visible(killed) == after


def test_another_rank_leaves_the_export_of_rank_0(tmp_path, monkeypatch):
    model = llama()
    sf.export.huggingface(model, small := quantized(model), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda *_: 1)
    sf.export.huggingface(model, small, tmp_path)
    assert contents(tmp_path) == before


def test_a_recipe_may_be_saved_into_the_folder_before_or_after_the_export(tmp_path):
    model = llama()
    for sparsity in (0.25, 0.5):
        recipe = sf.recipes.load("chain: [prune: {sparsity: 0.1}]", sparsity=sparsity)
        recipe.save(tmp_path)
        small = compressed(model, recipe.build(model, optimizer=False))
        sf.export.huggingface(model, small, tmp_path)
        recipe.save(tmp_path)
        assert sf.recipes.load(tmp_path).data["chain"] == [{"prune": {"sparsity": sparsity}}]

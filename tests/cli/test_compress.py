import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import sparsefn as sf
from sparsefn.cli import compression, machine, other_texts
from sparsefn.cli.main import main
from sparsefn.cli.windows import split_windows, windows_of
from tests.cli.folders import BOS, interrupted, logits, saved, tokenizer, words
from tests.families import IDS

pytestmark = pytest.mark.slow
OWN = "compress model --length 24 --samples 2"
GIVEN = f"{OWN} --data text.txt"


def quantization(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]


def stored(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("how", ["--no-stream", "--stream"])
@pytest.mark.parametrize(
    ("scheme", "format", "part"),
    [
        ("W8A8", "int-quantized", "weight_scale"),
        ("fp8", "float-quantized", "input_scale"),
        ("FP8_DYNAMIC --solver nearest", "float-quantized", "weight_scale"),
        ("FP8_BLOCK --solver gptq", "float-quantized", "weight_scale"),
        ("NVFP4 --solver fast", "nvfp4-pack-quantized", "input_global_scale"),
        ("NVFP4A16 --solver nearest", "nvfp4-pack-quantized", "weight_global_scale"),
        ("MXFP4", "mxfp4-pack-quantized", "weight_packed"),
        ("W4A16 --kv-cache fp8 --sparsity 2:4", "pack-quantized", "weight_packed"),
    ],
)
def test_a_named_scheme_gives_its_format(scheme, format, part, how, command):
    saved("llama", num_hidden_layers=1, num_key_value_heads=4)
    table = command(f"{OWN} --out small --scheme {scheme} {how}")
    assert table["summary"]["loads_in"] == "transformers and vLLM"
    assert 0 < table["rows"]["after"]["kl"] < 0.05
    assert quantization("small")["format"] == format
    assert f"model.layers.0.mlp.up_proj.{part}" in stored("small")
    assert ("model.layers.0.self_attn.k_scale" in stored("small")) == ("kv-cache" in scheme)


@pytest.mark.parametrize("how", ["--no-stream", "--stream"])
def test_a_tied_embedding_and_head_are_quantized_on_request(how, command):
    model = saved("qwen2", num_hidden_layers=1)
    table = command(f"{GIVEN} --out small --embeddings {how}")
    assert not table["summary"]["float"]
    assert {"lm_head.weight_packed", "model.embed_tokens.weight_packed"} <= stored("small").keys()
    found, wanted = logits(type(model).from_pretrained("small"), IDS), logits(model, IDS)
    assert (found - wanted).norm() < 0.4 * wanted.norm()


def test_the_summary_says_what_stayed_in_float_and_the_log_shows_progress(command, capsys):
    saved("mixtral")
    assert main(f"{GIVEN} --out small --ignore o_proj,lm_head --bits 3 --group 16".split()) == 0
    out, log = capsys.readouterr()
    assert "'model.layers.*.mlp.gate' (2 weights): it is a router" in out
    assert "'model.layers.*.self_attn.o_proj' (2 weights): it is ignored" in out
    assert "Solving layers: 10/10" in log
    assert ("\r" in log, "\x1b" in log) == (False, False)


@pytest.mark.parametrize("line", [GIVEN, OWN], ids=["data", "no data"])
def test_the_summary_gives_texts_of_other_kinds(line, command, capsys, monkeypatch):
    model, ids = saved("llama", dtype=torch.float32), torch.tensor([[BOS, 20, 50, 30, 90]])
    texts = {"code": [words(ids[0, 1:])]}
    assert main(f"{line} --out first".split()) == 0
    assert "On Python source, which it was not calibrated on: KL" in capsys.readouterr().out
    monkeypatch.setattr(other_texts, "_texts", lambda: texts)
    summary = command(f"{line} --out small")["summary"]
    p, q = (
        logits(one, ids)[0, :-1].log_softmax(1) for one in (model, model.from_pretrained("small"))
    )
    assert summary["code_kl"] == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), 1e-2)
    assert summary["own_tokens"] > 0
    assert "manual_kl" not in summary


def test_the_printed_perplexity_is_the_folders_own_on_other_text(command, monkeypatch):
    model, seen = saved("llama", dtype=torch.float32), []

    def solve(*args, batches, **options):
        seen.extend(args[0].tolist() for args, _ in batches.given)
        return sf.oneshot(*args, batches=batches, **options)

    def export(*args, **options):  # and then the files change, behind the command's back
        table = write(*args, **options)
        tensors = stored("small")
        tensors["lm_head.weight"] *= 9
        save_file(tensors, "small/model.safetensors")
        return table

    write = sf.export.huggingface
    monkeypatch.setattr(compression, "oneshot", solve)
    monkeypatch.setattr(sf.export, "huggingface", export)
    printed = command(f"{GIVEN} --out small")["rows"]["after"]["perplexity"]
    found = windows_of(tokenizer(), [Path("text.txt").read_text()], 24, 4)
    ids = torch.cat(split_windows(found, 2, 24, "")[1])
    predicted = logits(type(model).from_pretrained("small"), ids)[:, :-1]
    assert printed == pytest.approx(float(F.cross_entropy(predicted.mT, ids[:, 1:]).exp()), 1e-4)
    assert len(seen) == 2
    assert not any([row] in seen for row in ids.tolist())


def test_a_model_that_does_not_fit_is_streamed_and_goes_on_when_interrupted(command, monkeypatch):
    saved("mixtral")
    solved = interrupted(f"{OWN} --out small", 8, monkeypatch)
    assert [file.name for file in Path("small").iterdir()] == [compression.PROGRESS]
    assert command(f"{OWN} --out small")["summary"]["streamed"]
    assert "Resuming: 6 of 12 layers" in command.log
    assert "Writing text" not in command.log
    assert len(solved) == 6
    assert not Path("small", compression.PROGRESS).exists()
    assert not command(f"{OWN} --out whole")["summary"]["streamed"]
    torch.testing.assert_close(stored("small"), stored("whole"), rtol=0, atol=0)


def test_what_cannot_be_streamed_runs_in_memory_unless_streaming_is_asked_for(command, monkeypatch):
    saved("llama", num_hidden_layers=1)
    monkeypatch.setattr(machine, "free_bytes", lambda device: 10**5)
    assert not command(f"{GIVEN} --out small --solver awq")["summary"]["streamed"]
    assert "may not fit in memory" in command.log


def test_a_head_that_is_stored_apart_is_kept_though_the_config_ties_it(command):
    model = saved("llama", num_hidden_layers=1)
    model.config.tie_word_embeddings = True
    model.config.save_pretrained("model")
    for how in ("--stream", "--no-stream"):
        command(f"{GIVEN} --out small {how}")
        loaded = type(model).from_pretrained("small")
        assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)


def test_the_default_device_is_the_gpu_with_most_free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ([5, 9, 7][gpu.index], 10))
    assert machine.chosen_device("auto") == torch.device("cuda", 1)
    assert not machine.fits(9, torch.device("cuda", 1))


def test_layers_that_only_pictures_reach_stay_in_float(command):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    text = {**sizes, "vocab_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"cross_attention_layers": [1], "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    vision = {**sizes, "num_global_layers": 1, "attention_heads": 2, "image_size": 28}
    vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 128}
    config = transformers.MllamaConfig(text_config=text, vision_config=vision, image_token_index=9)
    transformers.MllamaForConditionalGeneration(config).save_pretrained("model")
    tokenizer().save_pretrained("model")
    names = command(f"{GIVEN} --out small")["summary"]["float"]["text alone does not reach it"]
    assert len(names) == 7
    assert all(".layers.1." in name for name in names)

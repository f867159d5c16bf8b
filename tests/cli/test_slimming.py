"""Removing layers, experts, heads and channels with `sparsefn compress`."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers as hf

import sparsefn as sf
from sparsefn.cli import slimming
from sparsefn.cli.main import main
from tests.cli.folders import BOS, logits, saved

pytestmark = pytest.mark.slow
SHORT = "--data text.txt --samples 4 --length 32"


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def test_the_flags_alone_write_a_smaller_float_model_and_its_recipe(command):
    saved("qwen3_moe", num_hidden_layers=3)
    found = command(f"compress model --width 0.25 --layers 1 --experts 50% {SHORT} --out narrow")
    config, facts = hf.AutoConfig.from_pretrained("narrow"), found["summary"]
    sizes = config.num_hidden_layers, config.num_experts, config.moe_intermediate_size
    assert sizes == (2, 2, 96)
    assert "quantization_config" not in config_of("narrow")
    loaded = hf.AutoModelForCausalLM.from_pretrained("narrow")
    assert facts["parameters"] == sum(leaf.numel() for leaf in loaded.parameters())
    assert found["rows"]["after"]["bytes"] < found["rows"]["before"]["bytes"] / 2
    assert "2 of 4 experts in 2 places" in slimming.described(facts)[0]
    removal = sf.recipes.load("narrow").removal
    assert (removal.width, removal.layers, removal.experts) == (0.25, 1, 0.5)


def test_the_quality_is_against_the_original_and_the_recipe_does_the_same_again(command):
    dense = saved("llama", num_hidden_layers=3)
    found = command(f"compress model --width 0.3 --layers 1 --scheme W4A16 {SHORT} --out small")
    assert config_of("small")["intermediate_size"] == 192  # whole groups, where 179 is asked for
    assert not [note for note in found["summary"]["float"] if "divide" in note]
    command(f"compress model --recipe small {SHORT} --out again")
    assert (
        Path("again/model.safetensors").read_bytes() == Path("small/model.safetensors").read_bytes()
    )
    ids = torch.randint(13, 96, (8, 32)).index_fill(1, torch.tensor(0), BOS)
    small = hf.AutoModelForCausalLM.from_pretrained("small")
    p, q = (logits(model, ids).log_softmax(2) for model in (dense, small))
    assert found["rows"]["after"]["kl"] == pytest.approx(
        float((p.exp() * (p - q)).sum(2).mean()), 0.3
    )


def test_a_recovery_is_reported(command):
    saved("llama")
    facts = command(f"compress model --layers 1 --recover 1s {SHORT} --out narrow")["summary"]
    assert facts["divergence"] <= facts["divergence_before_recovery"]
    assert "A recovery of" in slimming.described(facts)[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 2", "at most 1 .* how many to remove"),
        ("--width 25", "share to remove"),
        ("--layers 1.5", "like 0.25 or 25%, or how many"),
        ("--layers 0", "nothing to remove"),
        ("--experts 0.5", "has no experts"),
        ("--heads 0.1", "is none"),
        ("--recover 10", "goes with --width"),
        ("--layers 1 --recover soon", "a time like"),
        ("--layers 1 --stream", "whole model in memory"),
        ("--layers 1 --solver gptq", "Name a scheme too"),
        ("--layers 1 --ignore down_proj", "Pass --scheme too"),
        ("--width 0.5 --bits 4 --group 96", "groups of 96 do not divide"),
    ],
)
def test_a_mistake_is_refused_before_the_long_work(command, capsys, flags, message):
    saved("llama")
    assert main(f"compress model {flags} {SHORT} --out narrow".split()) == 1
    log = capsys.readouterr().err
    assert re.search(message, log)
    assert "Compressing" not in log
    assert not Path("narrow").exists()

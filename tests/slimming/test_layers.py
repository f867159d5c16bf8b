"""Choosing whole layers, and refitting the rest."""

import re

import pytest
import torch
import torchvision
import transformers as hf
from torch import nn

import sparsefn as sf
from sparsefn.models.runner import Runner
from sparsefn.slimming.stacks import Skipper
from tests.families import IDS, tiny
from tests.slimming.models import error, reloaded_difference, residual_network, text, vectors

NEAREST = sf.solvers.nearest()
SLIDING, FULL = "sliding_attention", "full_attention"


def test_the_layers_that_go_are_those_of_a_greedy_search_by_brute_force():
    model, batches = residual_network([2, 0.5, 3, 0.2, 1.5, 1]), vectors()
    x, gone = torch.cat(batches), []
    for _ in range(3):
        left = [f"1.{at}" for at in range(6) if f"1.{at}" not in gone]
        gone.append(min(left, key=lambda one: error(sf.drop_layers(model, [*gone, one]), model, x)))
    assert list(sf.slim(model, batches, layers=3, solver=NEAREST).table) == sorted(gone)


def test_a_large_change_that_the_output_ignores_is_cheap():
    model = residual_network([0.3, 0.3, 0.3])
    model[2].weight.data[:, :8] = 0
    model[1][2].down.weight.data[8:], model[1][2].down.weight.data[:8] = 0, 1
    assert list(sf.slim(model, vectors(), layers=1).table) == ["1.2"]


@pytest.mark.parametrize("gains", [(2, 1, 2), (2, 2, 1), (1, 2, 2)])
def test_the_layers_that_stay_make_up_for_one_that_goes(gains):
    model, x = residual_network(gains), vectors(1, seed=1)[0]
    refitted, plain = (sf.slim(model, vectors(), layers=1, solver=one) for one in (None, NEAREST))
    assert error(refitted.model, model, x) < 0.5 * error(plain.model, model, x)


def test_convolutions_are_refitted_too():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(6, 6, 3, padding=1)

        def forward(self, x):
            return x + self.conv(x).relu()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 1), Block(), Block(), nn.Conv2d(6, 5, 3, stride=2))
    x, *batches = torch.randn(5, 8, 3, 10, 12)
    refitted, plain = (sf.slim(model, batches, layers=1, solver=one) for one in (None, NEAREST))
    assert error(refitted.model, model, x) < 0.5 * error(plain.model, model, x)


@pytest.mark.parametrize(
    ("family", "changes", "setting", "left"),
    [
        ("gemma3", {"layer_types": [SLIDING, FULL, SLIDING]}, "layer_types", [SLIDING, SLIDING]),
        ("qwen3_moe", {"mlp_only_layers": [2]}, "mlp_only_layers", [1]),
        ("deepseek_v3", {"first_k_dense_replace": 2}, "first_k_dense_replace", 1),
        ("llava", {}, "num_hidden_layers", 2),
    ],
)
def test_a_config_follows_the_layers_that_stay(family, changes, setting, left, tmp_path):
    model = tiny(family, torch.float32, num_hidden_layers=3, **changes)
    smaller = sf.drop_layers(model, r"re:model\.(language_model\.)?layers\.1$")
    assert getattr(smaller.config.get_text_config(), setting) == left
    assert reloaded_difference(smaller, tmp_path, input_ids=IDS) == 0
    options = {"max_new_tokens": 3, "do_sample": False}
    cached, plain = (smaller.generate(IDS, use_cache=flag, **options) for flag in (True, False))
    assert torch.equal(cached, plain)


def test_a_config_with_a_period_loses_a_whole_one_where_that_is_cheapest(tmp_path):
    model = tiny("jamba", torch.float32, num_hidden_layers=6)
    for name, leaf in model.model.layers[2:4].named_parameters():
        leaf.data *= 0.0 if any(key in name for key in ("o_proj", "out_proj", "down")) else 1.0
    result = sf.slim(model, text(1), layers=2, solver=NEAREST)
    assert list(result.table) == ["model.layers.2", "model.layers.3"]
    assert reloaded_difference(result.model, tmp_path, input_ids=IDS) == 0


@pytest.mark.parametrize("kind", ["t5", "bart", "resnet", "distilbert"])
def test_other_kinds_of_model_load_without_their_layers(kind, tmp_path):
    torch.manual_seed(0)
    both = {"input_ids": IDS, "decoder_input_ids": IDS[:, :8]}
    sizes = {"layers": 3, "ffn_dim": 16, "attention_heads": 2}
    sides = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()}
    config, inputs = {
        "t5": (
            hf.T5Config(vocab_size=96, d_model=16, d_kv=8, d_ff=16, num_layers=3, num_heads=2),
            both,
        ),
        "bart": (hf.BartConfig(vocab_size=96, d_model=16, **sides), both),
        "resnet": (
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[3, 3]),
            {"pixel_values": torch.randn(4, 3, 32, 32)},
        ),
        "distilbert": (
            hf.DistilBertConfig(vocab_size=96, dim=16, n_heads=2, hidden_dim=16),
            {"input_ids": IDS},
        ),
    }[kind]
    result = sf.slim(hf.AutoModel.from_config(config).eval(), [inputs], layers=3)
    assert len(result.table) == 3
    assert reloaded_difference(result.model, tmp_path, **inputs) == 0


@pytest.mark.parametrize(
    ("name", "layer"),
    [("mobilenet_v2", r"features\.\d+"), ("convnext_tiny", r"features\.\d\.\d")],
)
def test_the_layers_are_residual_blocks_and_neither_their_parts_nor_stages(name, layer):
    model, call = torchvision.models.get_model(name), ((torch.randn(1, 3, 32, 32),), {})
    found = Skipper(Runner.of(model), call).layers
    assert len(found) == {"mobilenet_v2": 10, "convnext_tiny": 18}[name]
    assert all(re.fullmatch(layer, path) for path in found)


def test_too_many_layers_and_a_model_with_none_are_refused():
    with pytest.raises(ValueError, match=r"at most 1 .* how many to remove"):
        sf.slim(residual_network([1, 1]), vectors(1), layers=2)
    with pytest.raises(ValueError, match="no layers that could go"):
        sf.slim(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), vectors(1), layers=1)

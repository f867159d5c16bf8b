"""Narrower models of transformers, as `from_pretrained` loads them."""

import pytest
import torch
import transformers as hf

import sparsefn as sf
from sparsefn.shrinking.stock import is_described
from tests import architectures, families
from tests.export.cases import compressed, error

TEXT = {"input_ids": families.IDS[:, :8]}
PICTURE = {
    "input_ids": torch.cat([torch.full((2, 4), 10), families.IDS[:, :8]], 1),
    "pixel_values": torch.linspace(-1, 1, 2 * 3 * 28 * 28).view(2, 3, 28, 28),
}
LAYER_NORMS = ("gpt2", "gpt_neox", "opt", "cohere", "starcoder2", "phimoe")
ONE_EPSILON = ("qwen3_next", "qwen3_5", "nemotron_h")
"""Their gated norms see values near their epsilon while the weights are random."""
NO_FIELD = ("falcon", "jamba", "lfm2")
"""Their configs derive from the width the size of something that cannot be cut."""
WITH_TOWERS = (*families.MULTIMODAL, "smolvlm")
ALL = (*families.FAMILIES, *families.OTHER_FAMILIES)


def tiny(family, **changes):
    """With gains that are not all alike."""
    model = families.tiny(family, torch.float32, **changes)
    with torch.no_grad():
        for name, leaf in model.named_parameters():
            if leaf.ndim == 1 and "norm" in name:
                leaf += 0.1 * torch.randn_like(leaf)
    return model


def shrunk(model, batch, share=0.5, **options):
    """The smaller model, and how far its logits are from the masked model's."""
    groups = sf.channels(model, batch, **options)
    small = compressed(model, sf.prune(groups, share))
    narrow = sf.shrink(model, small, groups)
    with torch.no_grad():
        return narrow, error(narrow(**batch).logits, families.applied(model, small, **batch).logits)


def reloaded(narrow, batch, folder):
    narrow.save_pretrained(folder)
    loaded = type(narrow).from_pretrained(folder)
    with torch.no_grad():
        assert error(loaded(**batch).logits, narrow(**batch).logits) < 1e-6
    return loaded.config.get_text_config()


@pytest.mark.parametrize("family", [f for f in ALL if f not in (*NO_FIELD, *WITH_TOWERS)])
def test_a_narrower_stream_loads_and_computes_the_same(family, tmp_path):
    narrow, moved = shrunk(model := tiny(family), TEXT, residual=True)
    assert moved < (0.15 if family in LAYER_NORMS else 0.03 if family in ONE_EPSILON else 5e-4)
    assert reloaded(narrow, TEXT, tmp_path).hidden_size == 64
    assert model.config.hidden_size == 128
    tied = [
        m.get_input_embeddings().weight is m.get_output_embeddings().weight for m in (model, narrow)
    ]
    assert tied[0] == tied[1]


@pytest.mark.parametrize("family", [*NO_FIELD, *WITH_TOWERS, *LAYER_NORMS, "deepseek_v3"])
def test_narrower_mlps_load_and_leave_the_stream_alone(family, tmp_path):
    mlps = ["re:.*(mlp|feed_forward|fc1)"]
    narrow, moved = shrunk(model := tiny(family), TEXT, 0.25, include=mlps)
    assert moved < 1e-5
    assert reloaded(narrow, TEXT, tmp_path).hidden_size == 128
    assert narrow.num_parameters() < model.num_parameters()


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "phi3", "qwen3_5"])
def test_fewer_heads_load(family, tmp_path):
    narrow, moved = shrunk(tiny(family), TEXT, include="*self_attn*")
    config = reloaded(narrow, TEXT, tmp_path)
    assert moved < 1e-5
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (2, 1, 32)


def test_the_stream_is_offered_only_on_request():
    model, name = tiny("qwen2"), "model.embed_tokens.weight"
    assert "residual=True" in sf.channels(model, TEXT).skipped[name]
    groups = sf.channels(model, TEXT, residual=True)
    assert [n for n, group in groups.groups.items() if group.residual] == [name]
    assert name not in groups.skipped


def test_fields_with_one_value_are_told_apart(tmp_path):
    shares = {"*.experts.*": 0.5, "*shared_expert*": 0.25, "*embed_tokens*": 0.125, "*": 0.0}
    narrow, _ = shrunk(tiny("qwen3_next"), TEXT, shares, residual=True)
    config = reloaded(narrow, TEXT, tmp_path)
    sizes = config.moe_intermediate_size, config.shared_expert_intermediate_size, config.hidden_size
    assert sizes == (64, 96, 112)


def test_experts_keep_a_width_that_their_kernel_takes():
    narrow, moved = shrunk(tiny("mixtral"), TEXT, 0.3, include="*experts*")
    assert (narrow.config.intermediate_size, moved < 1e-5) == (184, True)


def test_a_second_cut_loads_even_if_the_first_did_not(tmp_path):
    model = tiny("gpt2")
    first, moved = shrunk(model, TEXT, residual=True, include="*wte*")
    assert moved < 1e-5  # no config describes it, so its norms count the zeros
    second, _ = shrunk(first, TEXT, include="*c_attn*")
    third, _ = shrunk(second, TEXT, residual=True)
    assert reloaded(third, TEXT, tmp_path).n_embd == 32


def test_logits_that_are_scaled_by_the_width_stay_as_they_were(tmp_path):
    model, make_batch, _ = architectures.tiny("t5")
    narrow, moved = shrunk(model, batch := make_batch(), residual=True)
    assert moved < 1e-5
    assert reloaded(narrow, batch, tmp_path).d_model == 8


def test_a_layer_norm_keeps_a_constant_mean():
    model = tiny("gpt2")
    model.transformer.wpe.weight.data += 0.05
    assert shrunk(model, TEXT, residual=True)[1] < 0.15


def test_a_multimodal_stream_needs_a_picture(tmp_path):
    model, name = tiny("llava"), "model.language_model.embed_tokens.weight"
    assert "does not run it" in sf.channels(model, TEXT, residual=True).skipped[name]
    narrow, moved = shrunk(model, PICTURE, residual=True, exclude="*vision_tower*")
    assert moved < 1e-5
    assert reloaded(narrow, PICTURE, tmp_path).hidden_size == 64


def test_positions_that_loading_computes_keep_the_stream_whole():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    tokens = {"vocab_size": 96, "pad_token_id": 0, "decoder_start_token_id": 0}
    model = hf.MarianMTModel(hf.MarianConfig(d_model=32, **sizes, **tokens))
    groups = sf.channels(model, TEXT | {"decoder_input_ids": TEXT["input_ids"]}, residual=True)
    assert "is not saved" in groups.skipped["model.shared.weight"]


@pytest.mark.parametrize(
    ("part", "described"), [("mlp", True), ("0.mlp", False), ("attn", False), ("", True)]
)
def test_shapes_alone_say_whether_a_config_describes_them(part, described):
    groups = sf.channels(model := tiny("gpt2"), TEXT, residual=True).groups
    kept = {g: torch.arange(g.number) % 2 == 0 for name, g in groups.items() if part in name}
    assert is_described(model, kept) == described

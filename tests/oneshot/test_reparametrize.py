"""Rotations and rescalings keep what a model computes, and make its activations easier to round."""

import pytest
import torch
import transformers
from torch import nn

import sparsefn as sf
from sparsefn.solving.rotations import random_rotation
from tests.families import IDS, applied, tiny

S, F = sf.solvers, sf.formats
INT8 = F.integer(8)
ROTATE, EQUALIZE = S.rotate(then=S.nearest()), S.equalize(then=S.nearest())


def trained(family, dtype=torch.float32, tied=False, **changes):
    """A model whose gains and biases are not the ones and zeros that hide mistakes."""
    model, generator = tiny(family, dtype, tie_word_embeddings=tied, **changes), torch.Generator()
    for leaf in model.parameters():
        if leaf.ndim == 1:
            leaf.data += torch.rand(leaf.shape, generator=generator) / 2
    return model


def with_outliers(family="llama"):
    model = trained(family)
    model.get_input_embeddings().weight.data[:, :2] *= 30
    return model


def chain(model, weights=INT8, inputs=INT8):
    where = sf.export.scheme(model, "W8A16").where
    rounded = [sf.quantize_activations(where, inputs, dynamic="token")] if inputs else []
    return sf.chain(sf.quantize(where, weights), *rounded)


def compressed(model, tx, solver):
    return sf.oneshot(tx, sf.params(model), model=model, batches=[IDS], solver=solver)


def changed(model, params):
    return {name for name, leaf in model.named_parameters() if not leaf.equal(params[name])}


def distance(model, tree):
    """On other tokens than those of the calibration."""
    with torch.no_grad():
        dense, found = model(IDS.flip(1)).logits, applied(model, tree, IDS.flip(1)).logits
    return float((found - dense).float().norm() / dense.float().norm())


@pytest.mark.parametrize("width", [1, 2, 7, 64, 96, 576])
def test_a_rotation_of_any_width_keeps_norms_and_means(width):
    matrix = random_rotation(width, "key")
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(width))
    torch.testing.assert_close(matrix.sum(0), torch.ones(width))


def test_a_rotation_spreads_each_channel_nearly_evenly():
    assert random_rotation(1024, "key").abs().max() < 2.5 / 1024**0.5


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen2", "gpt2", "gpt_neox", "falcon", "phi3", "cohere", "mixtral", "qwen3_5"],
)
def test_the_whole_stream_turns_and_the_model_computes_the_same(family):
    model = trained(family)
    params, _ = compressed(model, chain(model), ROTATE)
    assert distance(model, params) < 1e-5
    assert {*sf.export.scheme(model, "W8A16").where} < changed(model, params)


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("gemma2", False), ("llava", False)], ids=str
)
def test_only_values_turn_under_a_tied_head_post_norms_or_a_tower(family, tied):
    model = trained(family, tied=tied)
    params, _ = compressed(model, chain(model), ROTATE)
    assert distance(model, params) < 1e-5
    assert {name.split(".")[-2] for name in changed(model, params)} == {"v_proj", "o_proj"}


def test_casts_between_half_and_single_floats_do_not_stop_a_rotation():
    model = trained("qwen3_5", torch.bfloat16)
    params, _ = compressed(model, chain(model), ROTATE)
    assert "model.embed_tokens.weight" in changed(model, params)
    assert distance(model, params) < 0.03


def test_values_are_found_in_a_fused_layer_of_half_floats():
    model = trained("gpt_neox", torch.bfloat16, tied=True)
    params, _ = compressed(model, chain(model), ROTATE)
    name = "gpt_neox.layers.0.attention.query_key_value.weight"
    moved = (params[name] != model.get_parameter(name)).any(1).view(4, 3, 32)
    assert moved[:, 2].all()
    assert not moved[:, :2].any()


@pytest.mark.parametrize(
    ("family", "readers"),
    [
        ("qwen2", {"q_proj", "o_proj", "gate_proj", "down_proj"}),
        ("gemma3", {"q_proj", "o_proj", "gate_proj", "down_proj"}),
        ("phi3", {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}),
        ("mixtral", {"q_proj", "o_proj", "experts", "gate"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("falcon", {"query_key_value", "dense_h_to_4h"}),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_equalizing_reaches_these_layers_and_the_model_computes_the_same(family, readers):
    model = trained(family, tied=True)
    params, _ = compressed(model, chain(model), EQUALIZE)
    assert distance(model, params) < 1e-5
    assert readers <= {name.split(".")[-2] for name in changed(model, params)}


def test_equalized_inputs_and_weights_are_in_proportion():
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64))
    model[0].weight.data, x = torch.logspace(-0.3, 1.5, 16).roll(3), torch.randn(500, 16)
    tx = sf.quantize("1.*", INT8, activations=INT8)
    params, _ = sf.oneshot(
        tx, sf.params(model), model=model, batches=[x], solver=S.equalize(then=S.nearest())
    )
    sf.load_into(model, params)
    ratios = model[0](x).norm(dim=0) / model[1].weight.norm(dim=0)
    assert ratios.max() < 1.4 * ratios.min()


@pytest.mark.parametrize(
    "solver", [ROTATE, EQUALIZE, S.rotate(then=EQUALIZE)], ids=lambda solver: solver.name
)
def test_outliers_cost_much_less_afterwards(solver):
    model = with_outliers()
    tx = chain(model)
    ours, plain = (
        distance(model, sf.finalize(tx, *compressed(model, tx, one)))
        for one in (solver, S.nearest())
    )
    assert ours < 0.7 * plain


@pytest.mark.parametrize(
    ("weights", "inputs", "expected"),
    [
        (INT8, INT8, True),
        (F.nvfp4(), F.nvfp4(), True),
        (F.fp8(), F.fp8(), False),
        (INT8, None, False),
    ],
    ids=["W8A8", "NVFP4", "FP8", "W8A16"],
)
def test_the_default_equalizes_where_outliers_harm_the_activations(weights, inputs, expected):
    model = trained("llama", num_hidden_layers=1)
    params, _ = compressed(model, chain(model, weights, inputs), None)
    assert ("model.layers.0.input_layernorm.weight" in changed(model, params)) == expected


def test_the_default_does_not_move_activations_against_their_threshold():
    model = trained("llama", num_hidden_layers=1)
    tx = sf.chain(sf.threshold_activations(sf.weights(model), 0.1), chain(model))
    assert changed(model, compressed(model, tx, None)[0]) <= {*sf.weights(model)}


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_each_layer_is_compared_in_its_new_basis(family):
    model = with_outliers(family)
    tx = chain(model)
    small = sf.finalize(tx, *compressed(model, tx, S.rotate(then=EQUALIZE)))
    assert max(sf.analysis.compare(model, small, [IDS]).column("weight_error").values()) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("tied", [False, True])
def test_a_rotated_model_loads_and_exports(tied, tmp_path):
    model = trained("llama", tied=tied)
    tx = sf.export.scheme(model, "W8A8").tx
    small = sf.finalize(tx, *compressed(model, tx, S.rotate()))
    sf.export.huggingface(model, small, tmp_path / "small")
    dense, served = (
        model(IDS).logits,
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small"),
    )
    sf.load_into(model, small)
    for one in (model, served):
        assert (one(IDS).logits - dense).norm() < 0.05 * dense.norm()


def test_a_model_with_nothing_to_rotate_is_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="nothing to rotate"):
        sf.oneshot(
            sf.quantize("*", INT8),
            sf.params(model),
            model=model,
            batches=[torch.ones(2, 4)],
            solver=ROTATE,
        )


def test_a_rotation_never_refills_a_pruned_checkpoint():
    model = trained("llama")
    model.model.layers[1].mlp.up_proj.weight.data[:, ::2] = 0
    with pytest.raises(ValueError, match=r"up_proj\.weight' has zeros"):
        compressed(model, chain(model), ROTATE)


def test_a_use_that_the_trace_cannot_see_is_caught_by_running_the_model():
    model = trained("llama")
    model.model.layers[1].register_forward_hook(lambda _, __, out: out + out.tolist()[0][0][0] * 30)
    with pytest.raises(ValueError, match="rotating changes this model's output"):
        compressed(model, chain(model), ROTATE)

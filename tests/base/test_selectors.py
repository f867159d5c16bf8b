import pytest
import torch
import transformers
from torch import nn

import sparsefn as sf
from tests.support import MODEL, zeros


def chosen(where, params=None):
    return list(sf.prune(where, 0.5).init(params or sf.params(MODEL))["prune"]["mask"])


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=32, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("*", ["fc1.weight", "fc2.weight"]),
        ("fc2.*", ["fc2.weight"]),
        (r"re:fc\d", ["fc1.weight", "fc2.weight"]),
        (["fc2.weight", "re:fc1"], ["fc1.weight", "fc2.weight"]),
        (lambda name, leaf: len(leaf) == 4, ["fc2.weight", "fc2.bias"]),
        (sf.weights(MODEL, exclude="fc1.*"), ["fc2.weight"]),
    ],
)
def test_each_kind_of_selector(where, names):
    assert chosen(where) == names


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("fc1.wieght", r"nearest names are 'fc1\.weight'"),
        (["fc1.weight", "head.*"], r"'head\.\*' matches no leaf"),
        ("*.bias", "two or more dimensions"),
        ("re:(", "not a valid regular expression"),
        (lambda name, leaf: False, "matches no leaf"),
        (sf.weights(nn.Linear(2, 2)), "names 'weight', which the parameters lack"),
    ],
)
def test_a_selector_that_finds_nothing_says_why(where, message):
    with pytest.raises(ValueError, match=message):
        chosen(where)


def test_in_a_mapping_the_first_match_wins():
    params, _ = sf.oneshot(
        sf.prune("*", {"fc2.*": 0.25, sf.weights(MODEL): 0.75}), sf.params(MODEL)
    )
    assert (zeros(params["fc1.weight"]), zeros(params["fc2.weight"])) == (96, 16)


@pytest.mark.parametrize(
    ("sparsity", "message"),
    [({"fc1.*": 0.5}, "no value for 'fc2.weight'"), ({"*": 0.5, "fc1.*": 0.9}, "has no effect")],
)
def test_a_mapping_with_a_gap_or_a_dead_entry_is_refused(sparsity, message):
    with pytest.raises(ValueError, match=message):
        sf.prune("*", sparsity).init(sf.params(MODEL))


def test_a_language_model_gives_its_transposed_layers_and_no_embeddings():
    weights = sf.weights(gpt2())
    assert [name.split(".", 3)[3] for name in weights] == [
        "attn.c_attn.weight",
        "attn.c_proj.weight",
        "mlp.c_fc.weight",
        "mlp.c_proj.weight",
    ]
    assert all(layout.transposed for layout in weights.values())


def test_a_tied_weight_comes_once_on_request_by_either_name():
    for name in ("lm_head.weight", "*.wte.*"):
        assert list(sf.weights(gpt2(), include=name)) == ["transformer.wte.weight"]


def test_experts_are_a_stack_and_an_untied_head_is_left():
    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=3,
    )
    model = transformers.MixtralForCausalLM(config)
    weights = sf.weights(model)
    assert "lm_head.weight" not in weights
    params, _ = sf.oneshot(
        sf.prune(weights, 0.5, pattern=sf.patterns.n_of_m(2, 4)), sf.params(model)
    )
    down = params["model.layers.0.mlp.experts.down_proj"]
    assert ((down.view(3, 8, 3, 4) != 0).sum(-1) == 2).all()


def test_a_model_of_unknown_layers_is_refused_until_they_are_named():
    model = nn.ModuleDict({"pair": nn.Bilinear(8, 8, 8), "head": nn.Linear(8, 2)})
    with pytest.raises(ValueError, match=r"Bilinear.*pair\.weight.*include="):
        sf.weights(model)
    assert list(sf.weights(model, exclude="pair.*")) == ["head.weight"]
    assert len(sf.weights(model, include="*")) == 2


def test_a_misspelt_exclusion_is_refused():
    with pytest.raises(ValueError, match="nearest names"):
        sf.weights(MODEL, exclude="fc3.weight")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(8, 16, 3, groups=2, bias=False), (2, 8, 5, 5)),
        (nn.ConvTranspose2d(4, 8, 3, bias=False), (2, 4, 5, 5)),
        (nn.ConvTranspose1d(8, 12, 3, groups=2, bias=False), (2, 8, 5)),
        (transformers.Conv1D(6, 4), (2, 4)),
    ],
)
def test_filters_and_scales_follow_the_true_outputs(layer, shape):
    weights, x = sf.weights(layer), torch.randn(shape)
    tx = sf.chain(
        sf.prune(weights, 0.5, pattern=sf.patterns.filters()),
        sf.quantize(weights, sf.formats.integer(8)),
    )
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(layer)))
    out = torch.func.functional_call(layer, sf.dense(small), (x,)).transpose(0, 1).flatten(1)
    assert int((out == 0).all(1).sum()) == len(out) // 2
    assert small["weight"].grid["scale"].numel() == len(out)


def test_any_selector_resolves_to_weights_and_a_function_is_not_asked_twice():
    model = gpt2()
    params, weights = sf.params(model), sf.weights(model)
    small = sf.finalize(tx := sf.prune(weights, 0.5), *sf.oneshot(tx, params))
    for tree in (params, small):
        assert sf.selected(weights, tree) == weights
        assert list(sf.selected("*c_fc*", tree)) == ["transformer.h.0.mlp.c_fc.weight"]
    assert list(sf.selected(lambda name, leaf: False, params, weights)) == list(weights)

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrizations, parametrize, prune

import sparsefn as sf
from sparsefn.models.state import without_parametrizations
from sparsefn.recipes.layer_selector import layers
from tests.architectures import tiny


class Gain(nn.Module):
    def forward(self, weight):
        return 0.3 * weight


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nn.utils.weight_norm(layer)


KINDS = {
    "weight_norm": parametrizations.weight_norm,
    "weight_norm_by_position": lambda layer: parametrizations.weight_norm(layer, dim=2),
    "old_weight_norm": old_weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "old_spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.random_unstructured(layer, "weight", 0.25),
    "gain": lambda layer: parametrize.register_parametrization(layer, "weight", Gain()),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
X = torch.randn(16, 8, 12, generator=torch.Generator().manual_seed(0))


def pair(kind):
    """A model whose first layer is parametrized, and a plain one that computes the same."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 3))
    plain = copy.deepcopy(model)
    KINDS[kind](model[0])
    with torch.no_grad():
        for name, leaf in model.named_parameters():
            if name.endswith(("original0", "_g")):  # as training leaves it
                leaf.mul_(0.3 + 2 * torch.rand_like(leaf))
        for _ in range(10):
            model(X)
        plain[0].weight.copy_(used_weight(model.eval()))
    return model, plain


def used_weight(model):
    model(X)
    return model[0].weight.detach()


def shipped(model, tx, /, **data):
    params, state = sf.oneshot(tx, sf.params(model), **data)
    return sf.finalize(tx, params, state, buffers=sf.buffers(model))


def applied(model, small):
    return sf.apply(lambda params, x: functional_call(model, params, x), small)(X)


@each_kind
def test_params_keep_their_names_and_what_they_compute(kind):
    model, plain = pair(kind)
    params = sf.params(model)
    assert list(params) == [name for name, _ in model.named_parameters()]
    torch.testing.assert_close(functional_call(model, params, X), plain(X))


@each_kind
def test_a_computed_weight_answers_to_its_plain_name(kind):
    model = pair(kind)[0]
    source, last = sf.weights(model)
    assert model.get_parameter(source).shape == (16, 8, 3)
    assert list(sf.weights(model, exclude="0.weight")) == [last]
    assert list(sf.weights(model, include="0.*")) == [source]
    assert list(layers(model, kinds="Conv")) == [source, last]


@each_kind
def test_the_smallest_real_weights_are_pruned(kind):
    model, plain = pair(kind)
    sf.load_into(model, shipped(model, sf.prune(sf.weights(model), 0.5)))
    sizes = plain[0].weight.abs()
    assert torch.equal(model[0].weight != 0, sizes > sizes.median())


@pytest.mark.parametrize("kind", ["weight_norm", "old_weight_norm"])
def test_an_output_that_is_pruned_whole_is_zero_under_weight_norm(kind):
    model = pair(kind)[0]
    small = shipped(model, sf.prune(sf.weights(model), 0.9))
    out = applied(model, small)
    sf.load_into(model, small)
    assert (used_weight(model) == 0).flatten(1).all(1).any()
    torch.testing.assert_close(model(X), out)


@each_kind
def test_the_input_of_a_parametrized_layer_is_quantized(kind):
    outputs = []
    for model in pair(kind):
        tx = sf.quantize_activations(sf.weights(model, include="0.*"), sf.formats.integer(4))
        outputs.append(applied(model, shipped(model, tx, model=model, batches=[X])))
    torch.testing.assert_close(*outputs)
    assert not outputs[0].allclose(model(X), atol=1e-3)


@each_kind
def test_a_copy_without_parametrizations_computes_the_same(kind):
    model = pair(kind)[0]
    before, weights = model(X), sf.weights(model)
    small = shipped(
        model, sf.chain(sf.prune(weights, 0.5), sf.quantize(weights, sf.formats.integer(4)))
    )
    if kind == "weight_norm_by_position":
        small = shipped(model, sf.prune(weights, 0.5))
    plain, tree = without_parametrizations(model, small)
    assert type(plain[0]) is nn.Conv1d
    assert isinstance(tree["0.weight"], sf.Compressed)
    torch.testing.assert_close(applied(plain, tree), applied(model, small), atol=1e-3, rtol=1e-3)
    assert torch.equal(model(X), before)


def test_a_parametrization_that_mixes_weights_is_refused_by_name():
    model = nn.Sequential(parametrizations.orthogonal(nn.Linear(4, 4)), nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"Orthogonal.*remove_param.*exclude='0\.weight'"):
        sf.weights(model)
    assert list(sf.weights(model, exclude="0.weight")) == ["1.weight"]


def test_a_lazy_layer_is_refused_by_name():
    with pytest.raises(ValueError, match=r"'1\.weight' is lazy"):
        sf.weights(nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2)))


def test_adapters_and_wrapped_heads_come_only_on_request():
    peft = pytest.importorskip("peft")
    base = tiny("llama")[0]
    plain = list(sf.weights(base))
    configs = [
        peft.LoraConfig(target_modules=["q_proj", "lm_head"], use_dora=True),
        peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "up_proj"]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ]
    for config in configs:
        with warnings.catch_warnings(action="ignore"):
            model = peft.get_peft_model(copy.deepcopy(base), config)
        chosen = list(sf.weights(model))
        for part in ("base_model.model.", "base_layer.", "modules_to_save.default."):
            chosen = [name.replace(part, "") for name in chosen]
        assert chosen == plain
        for include in (None, "Linear"):
            found = layers(model, include, exclude="*lm_head", kinds="Linear")
            assert list(found) == list(sf.weights(model))
        if isinstance(config, peft.LoraConfig):
            assert list(layers(model, "*lora_B")) == list(sf.weights(model, include="*lora_B*"))

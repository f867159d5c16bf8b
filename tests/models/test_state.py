import copy

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.support import assert_same, memory, mlp, zeros


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


def test_params_and_buffers_are_copies():
    model = normed()
    assert not memory([sf.params(model), sf.buffers(model)]) & memory(model.state_dict())


def test_a_tied_weight_has_one_mask_and_stays_tied(tmp_path):
    model = tied()
    tx = sf.prune(sf.weights(model), 0.5)
    params, state = sf.oneshot(tx, sf.params(model))
    assert list(state["prune"]["mask"]) == ["0.weight"]
    sf.save(tmp_path / "m", sf.finalize(tx, params, state))
    sf.load_into(model, sf.load(tmp_path / "m"))
    assert model[1].weight is model[0].weight
    assert zeros(model[1].weight) == 8


def test_tied_names_may_both_be_given_only_if_they_agree():
    model, stored = tied(), tied().state_dict()
    sf.load_into(model, stored)
    assert_same(model.state_dict(), stored)
    with pytest.raises(ValueError, match="tied in the model but differ"):
        sf.load_into(model, {**stored, "1.weight": torch.zeros(4, 4)})


def test_missing_buffers_are_refused_with_what_to_pass():
    model, tx = normed(), sf.prune("*", 0.5)
    params, state = sf.oneshot(tx, sf.params(model))
    with pytest.raises(ValueError, match=r"running_mean.*buffers="):
        sf.load_into(model, sf.finalize(tx, params, state))
    sf.load_into(model, sf.finalize(tx, params, state, buffers=sf.buffers(model)))
    assert zeros(model[0].weight) == 8


def test_a_tree_that_does_not_fit_changes_nothing():
    model = mlp()
    before = sf.params(model)
    tree = {**{name: leaf + 1 for name, leaf in before.items()}, "fc2.bias": torch.ones(1)}
    with pytest.raises(ValueError, match=r"'fc2\.bias' with shape \(1,\)"):
        sf.load_into(model, tree)
    assert_same(sf.params(model), before)


def test_call_gives_the_buffers_that_the_module_would_have():
    model, x = normed(), torch.randn(8, 4)
    twin, given = copy.deepcopy(model), sf.buffers(model)
    out, buffers = sf.call(model, sf.params(model), given, x)
    assert_same(out, twin(x))
    assert_same(buffers, sf.buffers(twin))
    assert_same(given, sf.buffers(model))


def test_call_leaves_a_module_registered_under_two_names_whole():
    layer = nn.Linear(2, 2)
    model, weight = nn.Sequential(layer, layer), layer.weight
    params = {"0.weight": 2 * torch.eye(2), "0.bias": torch.zeros(2)}
    assert_same(sf.call(model, params, {}, torch.ones(2))[0], torch.full((2,), 4.0))
    assert layer.weight is weight


@pytest.mark.parametrize(
    "link",
    [
        lambda: sf.threshold_activations("1.weight", 0.5),
        lambda: sf.quantize_activations("1.weight", sf.formats.integer(4)),
    ],
)
def test_load_into_refuses_to_drop_what_is_done_to_activations(link):
    model, tx = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), link()
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[torch.eye(4)]))
    before = sf.params(model)
    with pytest.raises(ValueError, match=r"'1\.weight'.*sf\.apply.*sf\.dense"):
        sf.load_into(model, {**small, "0.bias": torch.ones(4)})
    assert_same(sf.params(model), before)
    sf.load_into(model, sf.dense(small))


def test_load_into_runs_8_bit_activations_in_float():
    model, x = nn.Linear(4, 4), torch.randn(64, 4)
    tx = sf.quantize("weight", sf.formats.integer(8), activations=sf.formats.integer(8))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    sf.load_into(model, small)
    assert_same(sf.params(model), sf.dense(small))


def test_weights_on_one_storage_load_only_if_they_agree():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight.data = model[0].weight.data.T
    before, weight = sf.params(model), torch.randn(4, 4)
    with pytest.raises(ValueError, match=r"'0\.weight' shares memory with '1\.weight'"):
        sf.load_into(model, {**before, "0.weight": weight, "1.weight": weight})
    assert_same(sf.params(model), before)
    sf.load_into(model, agreeing := {**before, "0.weight": weight, "1.weight": weight.T})
    assert_same(sf.params(model), agreeing)


def test_weights_side_by_side_in_one_storage_load():
    model, tree = mlp(), sf.params(mlp())
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    )
    sf.load_into(model, tree)
    assert_same(sf.params(model), tree)

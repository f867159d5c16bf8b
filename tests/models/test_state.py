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

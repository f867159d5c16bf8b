"""Averages, snapshots and teachers that are copied from an attached model."""

import copy
import io
import threading

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import sparsefn as sf
from tests.bridges.test_attach import attached, loop
from tests.support import MODEL, assert_near, assert_same, batch, mlp

X = batch(9)[0]
NAMES = ["prune", "quantize", "learned", "lora"]


def shipped(model, handle):
    small = sf.finalize(handle.tx, sf.params(model), handle.state)
    return sf.apply(lambda params: sf.call(MODEL, params, {}, X)[0], small)()


def by_torch(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return average.module, lambda: average.update_parameters(model)


def through_data(model):
    twin = copy.deepcopy(model)

    def update():
        for mean, leaf in zip(twin.parameters(), model.parameters(), strict=True):
            mean.data = mean.data.lerp(leaf.data, 0.1)

    return twin, update


def by_loading(model):
    twin = copy.deepcopy(model)
    own, other = twin.state_dict(), model.state_dict()
    return twin, lambda: twin.load_state_dict({n: x.lerp(other[n], 0.1) for n, x in own.items()})


@pytest.mark.parametrize("averaging", [by_torch, through_data, by_loading])
@pytest.mark.parametrize("name", NAMES)
def test_an_average_computes_what_it_will_ship(name, averaging):
    model, optimizer, handle = attached(name)
    twin, update = averaging(model)
    for index in range(7):
        loop(model, optimizer, handle, [index])
        update()
    before = sf.params(twin)
    assert_near(twin(X), shipped(twin, handle))
    assert_same(sf.params(twin), before)


@pytest.mark.parametrize("name", NAMES)
def test_a_snapshot_that_is_loaded_keeps_the_state_of_that_moment(name):
    model, optimizer, handle = attached(name)
    best = copy.deepcopy(model)
    loop(model, optimizer, handle, range(2))
    best.load_state_dict(model.state_dict())
    then = model(X)
    loop(model, optimizer, handle, range(2, 7))
    assert_same(best(X), then)


def _load(model):
    model.load_state_dict(MODEL.state_dict())


def _write_data(model):
    for own, other in zip(model.parameters(), MODEL.parameters(), strict=True):
        own.data.copy_(other.data)


def _replace_parameter(model):
    model.fc2.weight = torch.nn.Parameter(torch.ones(4, 16))


def _replace_layer(model):
    model.fc2 = torch.nn.Linear(16, 4)


@pytest.mark.parametrize("name", ["prune", "quantize"])
@pytest.mark.parametrize("edit", [_load, _write_data, _replace_parameter, _replace_layer])
def test_what_is_put_into_an_attached_model_runs_as_it_will_ship(name, edit):
    model, optimizer, handle = attached(name)
    loop(model, optimizer, handle, range(6))
    model.eval()(X)
    edit(model)
    wanted = shipped(model, handle)
    assert_same(model(X), wanted)
    assert_same(sf.apply(lambda p: sf.call(MODEL, p, {}, X)[0], handle.finalize())(), wanted)


@pytest.mark.parametrize("edit", [_load, _replace_parameter, _replace_layer])
def test_a_training_pass_is_masked_after_an_edit(edit):
    model, optimizer, handle = attached("prune")
    loop(model, optimizer, handle, range(6))
    edit(model)
    wanted = shipped(model, handle)
    assert_same(model(X), wanted)


def test_a_pruned_layer_that_is_replaced_by_another_shape_is_named_until_detaching():
    model, optimizer, handle = attached("quantize")
    loop(model, optimizer, handle, range(2))
    model.fc2 = torch.nn.Linear(16, 7)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"fc2\.weight"):
            model(X)
    handle.detach()
    assert model(X).shape[1] == 7


def test_a_model_that_is_cast_after_attaching_stays_pruned():
    model, optimizer, handle = attached("prune", lambda p: torch.optim.SGD(p, 0.1))
    loop(model, optimizer, handle, range(6))
    model.double()(X.double()).sum().backward()
    optimizer.step()
    assert sf.sparsity(sf.params(model)) == 0.75


@pytest.mark.parametrize("name", ["prune", "quantize"])
def test_an_average_resumes_is_copied_and_follows_a_new_chain(name):
    model, optimizer, handle = attached(name)
    twin, update = by_torch(model)
    for index in range(7):
        loop(model, optimizer, handle, [index])
        update()
    assert_same(copy.deepcopy(twin)(X), wanted := shipped(twin, handle))

    resumed, _, its_handle = attached(name)
    its_twin, _ = by_torch(resumed)
    its_twin.load_state_dict(twin.state_dict())
    resumed.load_state_dict(model.state_dict())
    its_handle.load_state_dict(handle.state_dict())
    assert_same(its_twin(X), wanted)

    handle.detach()
    handle = sf.attach(sf.prune("*weight", 0.9), model, optimizer)
    loop(model, optimizer, handle, [0])
    assert_same(twin(X), shipped(twin, handle))


def test_a_copy_that_is_first_written_after_the_last_step_is_masked():
    model, optimizer, handle = attached("prune")
    twin, update = through_data(model)
    loop(model, optimizer, handle, range(6))
    update()
    assert_same(twin(X), shipped(twin, handle))


def test_an_average_of_a_pruned_model_can_be_pickled():
    model, optimizer, handle = attached("prune")
    twin, update = by_torch(model)
    update()
    loop(model, optimizer, handle, range(2))
    torch.save(twin, io.BytesIO())
    assert "forward" in vars(twin)


def test_a_copy_that_is_attached_runs_only_its_own_chain():
    twin = copy.deepcopy(attached("quantize")[0])
    with sf.attach(sf.chain(), twin, torch.optim.SGD(twin.parameters())):
        twin.load_state_dict(MODEL.state_dict())
        assert_same(twin(X), mlp()(X))


def test_threads_can_share_an_attached_model():
    model, optimizer, handle = attached("quantize")
    loop(model, optimizer, handle, range(6))
    own, wanted, right = list(model.parameters()), model.eval()(X), []

    @torch.no_grad()
    def serve():
        right.extend(torch.equal(model(X), wanted) for _ in range(100))

    threads = [threading.Thread(target=serve) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sum(right) == 300
    assert all(now is was for now, was in zip(model.parameters(), own, strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_a_finalized_tree_runs_the_same_on_a_model_that_is_still_attached(name):
    model, optimizer, handle = attached(name)
    loop(model, optimizer, handle, range(7))
    small, wanted = handle.finalize(), shipped(model, handle)

    def predict(params):
        return sf.call(model, params, {}, X)[0]

    assert_same(sf.apply(predict, small)(), wanted)
    assert_same(handle.tx.apply(predict, handle.state)(sf.params(model)), wanted)
    exported = sf.export.module(model, small, exact=True)
    assert_near(exported(X), wanted)
    assert "forward" not in vars(exported.fc1)


def test_adapters_are_not_added_to_weights_that_have_them():
    model, optimizer, handle = attached("lora")
    loop(model, optimizer, handle, range(7))
    small, wanted = handle.finalize(), model(X)
    with pytest.raises(ValueError, match=r"handle\.detach"):
        sf.load_into(model, small)
    handle.detach()
    sf.load_into(model, small)
    assert_same(model(X), wanted)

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


def test_weights_that_are_loaded_during_a_run_are_masked_and_not_changed():
    model, optimizer, handle = attached("prune")
    loop(model, optimizer, handle, range(6))
    model.load_state_dict(MODEL.state_dict())
    assert_same(model(X), shipped(model, handle))
    assert_same(sf.params(model), sf.params(MODEL))
    loop(model, optimizer, handle, [0])
    assert "forward" not in vars(model)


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

"""Frozen leaves, links that join a run, and what must never reach a state or be shipped."""

import copy
import functools

import optree
import pytest
import torch
from torch.func import grad, vmap

import sparsefn as sf
from tests.support import (
    INT4,
    INT8,
    MODEL,
    WEIGHTS,
    assert_near,
    assert_same,
    batch,
    hand_written,
    loss_fn,
    mlp,
    start,
    train,
    zeros,
)

DRIVERS = {
    "by hand": hand_written,
    "make_step": lambda tx: sf.make_step(loss_fn, tx, compile=False),
    "donating": lambda tx: sf.make_step(loss_fn, tx, compile=False, donate=True),
}


def partly_frozen():
    model = mlp()
    model.fc1.requires_grad_(False)
    return model


def moved(params):
    return [name for name, leaf in MODEL.named_parameters() if not torch.equal(leaf, params[name])]


@pytest.mark.parametrize("driver", DRIVERS.values(), ids=DRIVERS)
@pytest.mark.parametrize("optimizer", [sf.sgd(0.1), sf.adamw(0.1)], ids=["sgd", "adamw"])
def test_the_frozen_part_of_a_module_stays_frozen_through_files_and_chains(
    driver, optimizer, tmp_path
):
    params, state = train(optimizer, 2, sf.params(partly_frozen()), step=driver(optimizer))
    sf.save(tmp_path / "run", (params, state))
    resumed, _ = train(optimizer, 1, *sf.load(tmp_path / "run"), step=driver(optimizer))
    next_stage, _ = train(optimizer, 1, copy.deepcopy(params), step=driver(optimizer))
    assert moved(resumed) == moved(next_stage) == ["fc2.weight", "fc2.bias"]


def test_a_modules_own_parameters_say_what_is_frozen():
    params = dict(partly_frozen().named_parameters())
    step = DRIVERS["make_step"](tx := sf.sgd(0.1))
    assert moved(step(params, tx.init(params), *batch())[0]) == ["fc2.weight", "fc2.bias"]


def test_frozen_leaves_stay_frozen_after_one_shot():
    tx = sf.chain(sf.adamw(0.1), sf.prune(WEIGHTS, 0.5))
    params, state = sf.oneshot(tx, sf.params(partly_frozen()))
    for first in (state, None):
        assert_same(train(tx, 2, params, first)[0]["fc1.weight"], params["fc1.weight"])


@pytest.mark.parametrize("driver", DRIVERS.values(), ids=DRIVERS)
def test_trainable_holds_for_one_state_and_overrules_the_module(driver):
    tx, params = sf.sgd(0.1), sf.params(partly_frozen())
    params, _ = train(tx, 1, params, tx.init(params, trainable="fc1.bias"), step=driver(tx))
    assert moved(params) == ["fc1.bias"]
    params = sf.params(MODEL)
    params, _ = train(tx, 1, params, tx.init(params, trainable="fc1.bias"), step=driver(tx))
    assert len(moved(train(tx, 1, params, step=driver(tx))[0])) == 4


def test_a_sweep_leaves_the_frozen_part_alone():
    model = partly_frozen()

    def run(rate):
        return train(sf.sgd(rate), 2, sf.params(model))[0]

    swept = vmap(run)(torch.tensor([0.1, 0.2]))
    assert moved({name: leaf[1] for name, leaf in swept.items()}) == ["fc2.weight", "fc2.bias"]


@pytest.mark.parametrize("trainable", ["*", "fc1.bias"])
def test_a_chain_that_takes_over_trains_what_the_previous_one_did(trainable):
    tx, params = sf.adamw(0.1), sf.params(partly_frozen())
    first = tx.init(params, trainable=trainable)
    assert_same(tx.init(params, previous=first), first)


def test_a_module_that_is_frozen_whole_trains_whole():
    assert len(moved(train(sf.sgd(0.1), 1, sf.params(mlp().requires_grad_(False)))[0])) == 4


def test_attach_follows_a_layer_that_is_unfrozen_later():
    model = partly_frozen()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sf.attach(sf.average(0.5), model, optimizer)
    model.requires_grad_(True)(batch()[0]).sum().backward()
    optimizer.step()
    assert len(moved(sf.params(model))) == 4


def test_a_pruner_that_joins_a_run_equals_one_that_waited():
    adamw, prune = sf.adamw(sf.schedules.cosine(0.1, 9)), sf.prune(WEIGHTS, 0.5, start=4, end=7)
    params, state = train(adamw, 3)
    tx = sf.chain(adamw, prune)
    assert_same(train(tx, 5, params, tx.init(params, previous=state), first=3), train(tx, 8))


def test_adapters_that_join_a_run_get_moments_and_keep_the_mask():
    first = sf.chain(sf.adamw(0.1), sf.prune(WEIGHTS, 0.5))
    params, before = train(first, 3)
    tx = sf.chain(first, sf.lora(WEIGHTS, 2, also_train="*bias"), sf.quantize(WEIGHTS, INT8))
    state = tx.init(params, previous=before)
    assert_same(state["adamw"]["mean"]["fc1.bias"], before["adamw"]["mean"]["fc1.bias"])
    params, state = train(tx, 2, params, state)
    assert state["lora"]["learned"]["fc1.weight:lora_left"].any()
    assert_same(sf.finalize(tx, params, state)["fc1.weight"].mask, params["fc1.weight"] != 0)
    assert zeros(params["fc1.weight"]) == 64


def test_a_previous_state_for_other_leaves_is_refused():
    params, state = train(sf.chain(sf.sgd(0.1), sf.prune("fc1.weight", 0.5)), 1)
    with pytest.raises(ValueError, match=r"fc2\.weight"):
        sf.chain(sf.sgd(0.1), sf.prune(WEIGHTS, 0.5)).init(params, previous=state)


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize(
    "link",
    [
        sf.quantize_activations(WEIGHTS, INT8),
        sf.prune_activations(WEIGHTS, 0.5),
        sf.lora(WEIGHTS, 2),
    ],
    ids=repr,
)
def test_observations_for_each_sample_are_refused_until_they_are_joined(link, rows):
    tx, params, (x, y) = sf.chain(sf.sgd(0.1), link), sf.params(MODEL), batch(rows=rows)
    state = start(tx, params)
    per_sample = vmap(grad(tx.wrap(loss_fn, state), has_aux=True), (None, 0, 0))
    grads, (_, seen) = per_sample(params, x[:, None], y[:, None])
    grads = {name: each.mean(0) for name, each in grads.items()}
    with pytest.raises(ValueError, match=r"row for each sample.*tx\.merge"):
        tx.update(grads, state, params, seen=seen)
    each = (optree.tree_map(lambda leaf, row=row: leaf[row], seen) for row in range(rows))
    _, after = tx.update(grads, state, params, seen=functools.reduce(tx.merge, each))
    assert_near(after, hand_written(tx)(params, state, x, y)[1])


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["fc1.weight", "fc2.weight", "fc2.bias", "norm.running_var"])
def test_a_leaf_that_is_not_finite_is_not_shipped(name, value):
    tx = sf.chain(sf.prune("fc1.weight", 0.5), sf.quantize("fc2.weight", INT4))
    params, state = sf.oneshot(tx, sf.params(MODEL))
    buffers = {"norm.running_var": torch.ones(3)}
    (params | buffers)[name].view(-1)[0] = value
    with pytest.raises(ValueError, match=f"'{name}' holds NaN or infinity"):
        sf.finalize(tx, params, state, buffers=buffers)


def test_adapters_that_have_diverged_are_not_shipped():
    tx, params = sf.lora("fc1.weight", 2), sf.params(MODEL)
    state = tx.init(params)
    state["lora"]["learned"]["fc1.weight:lora_left"][0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"fc1\.weight"):
        sf.finalize(tx, params, state)


def test_infinities_that_are_meant_are_shipped():
    tx, params = sf.prune(WEIGHTS, 0.5), sf.params(MODEL)
    params["fc2.bias"][0] = -torch.inf
    buffers = {"causal_mask": torch.full((2, 2), -torch.inf).triu(1)}
    small = sf.finalize(tx, *sf.oneshot(tx, params), buffers=buffers, infinite="fc2.bias")
    assert_same((small["fc2.bias"], small["causal_mask"]), (params["fc2.bias"], *buffers.values()))

"""The laws that can be checked on any chain, each as a function of that chain."""

import contextlib
import copy
import tempfile
from pathlib import Path

import optree
import pytest
import torch
from torch.func import functional_call, grad, vmap

import sparsefn as sf
from sparsefn.core.transform import from_links
from tests.contract.catalogue import PRUNERS, SCORED, STEPS
from tests.support import (
    MODEL,
    assert_near,
    assert_same,
    batch,
    hand_written,
    loss_fn,
    memory,
    start,
    train,
)


def through_a_file(tree, **options):
    with tempfile.TemporaryDirectory() as folder:
        sf.save(Path(folder, "tree"), tree)
        return sf.load(Path(folder, "tree"), **options)


def calibrated(tx, params=None):
    """The chain at its end: by `oneshot`, or by training where a score needs gradients."""
    if any(
        link in tx.links.values() for scored in SCORED.values() for link in scored.links.values()
    ):
        with pytest.raises(ValueError, match="needs gradients"):
            sf.oneshot(tx, sf.params(MODEL))
        return train(tx, STEPS)
    return sf.oneshot(tx, params or sf.params(MODEL), model=MODEL, batches=[batch(9)[0]])


def is_pure(tx):
    params, state = train(tx, STEPS)
    inputs = (params, state, MODEL.state_dict())
    before, generator = copy.deepcopy(inputs), torch.get_rng_state()
    calls = [
        lambda: start(tx, params),
        lambda: hand_written(tx)(params, state, *batch()),
        lambda: sf.make_step(loss_fn, tx, compile=False)(params, state, *batch()),
        lambda: tx.view(params, state),
        lambda: calibrated(tx, params),
    ]
    for call in calls:
        result = call()
        assert_same(call(), result)
        assert not memory(result) & memory(inputs)
    small = sf.finalize(tx, params, state)
    assert not memory(small) & memory(inputs)
    assert not memory(sf.dense(small)) & memory(small)
    assert_same(inputs, before)
    assert_same(torch.get_rng_state(), generator)


def keeps_its_state_as_plain_data(tx):
    def outline(state):
        if isinstance(state, torch.Tensor):
            return state.shape, state.dtype
        assert type(state) is dict
        assert all(type(key) is str for key in state)
        return [(key, outline(child)) for key, child in state.items()]

    params = sf.params(MODEL)
    state = start(tx, params)
    first = outline(state)
    assert list(state) == list(tx.links)
    assert outline(calibrated(tx)[1]) == first
    for index in range(STEPS):
        params, state = train(tx, 1, params, state, index)
        assert outline(state) == first


def resumes(tx):
    params, state = through_a_file(train(tx, 2))
    assert_same(train(tx, STEPS - 2, params, state, first=2), train(tx, STEPS))


def runs_under_vmap(tx):
    starts = [optree.tree_map(lambda p, k=k: p.flip(0) * k, sf.params(MODEL)) for k in (1.0, -0.7)]
    starts = [optree.tree_map(torch.Tensor.double, one) for one in starts]
    params = optree.tree_map(lambda *p: torch.stack(p), *starts)
    step = hand_written(tx, lambda params, x, y: loss_fn(params, x.double(), y))
    swept = train(
        tx,
        STEPS,
        params,
        vmap(lambda one: start(tx, one))(params),
        step=vmap(step, (0, 0, None, None)),
    )
    for index, one in enumerate(starts):
        member = optree.tree_map(lambda leaf, index=index: leaf[index], swept)
        assert_near(member, train(tx, STEPS, one, step=step))


def runs_under_grad(tx):
    def loss_after_steps(scale):
        params = {name: leaf * scale for name, leaf in sf.params(MODEL).items()}
        params, state = train(tx, 3, params)
        return tx.apply(loss_fn, state)(params, *batch())

    slope = grad(loss_after_steps)(torch.tensor(1.0))
    assert slope.isfinite()
    assert slope != 0


def holds_pruned_weights_at_zero(tx):
    params = sf.params(MODEL)
    state = start(tx, params)
    for index in range(STEPS + 2):
        params, state = train(tx, 1, params, state, index)
        view = tx.view(params, state)
        for masks in (link["mask"] for link in state.values() if "mask" in link):
            for name, mask in masks.items():
                assert (mask.dtype, mask.shape) == (torch.bool, params[name].shape)
                assert not params[name][~mask].any()
                assert not view[name][~mask].any()


def ships_what_it_trained(tx):
    def predict(params, x):
        return functional_call(MODEL, params, (x,))

    x = 3 * batch(7)[0]
    for steps in (2, STEPS):
        params, state = train(tx, steps)
        small = sf.finalize(tx, params, state, partial=steps < STEPS)
        for tree in (small, through_a_file(small)):
            assert_same(sf.dense(tree), tx.view(params, state))
            assert_same(sf.apply(predict, tree)(x), tx.apply(predict, state)(params, x))


def keeps_oneshot_work(tx):
    def settled(params, state):
        small = sf.finalize(tx, params, state)
        leaves = [leaf for leaf in small.values() if isinstance(leaf, sf.Compressed)]
        return [
            (leaf.mask, leaf.grid, [a.grid for a in leaf.activations.values()]) for leaf in leaves
        ]

    params, state = calibrated(tx)
    first = settled(params, state)
    # Learned scales train on by design, from those that were calibrated.
    learned = {k: own for k, own in state.items() if k.startswith("quantize") and "learned" in own}
    releases = PRUNERS["prune and release"].links["prune"] in tx.links.values()
    for index in range(3 if releases else STEPS):
        params, state = train(tx, 1, params, state, index)
        undone = {k: {**state[k], "learned": own["learned"]} for k, own in learned.items()}
        assert_same(settled(params, {**state, **undone}), first)


def steps_alike_through_make_step(tx):
    by_hand = train(tx, STEPS)
    for donate in (False, True):
        step = sf.make_step(loss_fn, tx, donate=donate, compile=False)
        params, state = train(tx, STEPS, step=step)
        assert_near((params, state, tx.view(params, state)), (*by_hand, tx.view(*by_hand)))


@contextlib.contextmanager
def put_back(model):
    """Links such as `distill` know this very module, so it is trained itself and not a copy."""
    before = sf.params(model)
    try:
        yield
    finally:
        sf.load_into(model, before)
        model.zero_grad()


def steps_alike_when_attached(tx):
    """The loop has its own optimizer and no gates, so both sides take the same SGD in their place."""
    links = {key: link for key, link in tx.links.items() if not link.gate}
    hosted = {key: link for key, link in links.items() if not link.traits.is_optimizer}
    sgd = sf.sgd(0.1, 0.9, nesterov=True).links["sgd"]
    params, state = train(from_links({key: hosted.get(key, sgd) for key in links}), STEPS)
    # This kind overwrites the gradients, as zero_grad does too.
    optimizer = torch.optim.SGD(MODEL.parameters(), 0.1, 0.9, nesterov=True, foreach=True)
    with (
        put_back(MODEL),
        sf.attach(from_links(hosted), MODEL, optimizer, example=batch()[0]) as handle,
    ):
        for x, y in map(batch, range(STEPS)):
            handle.loss((MODEL(x) - y).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        assert_near((sf.params(MODEL), handle.state), (params, {key: state[key] for key in hosted}))


LAWS = [
    is_pure,
    keeps_its_state_as_plain_data,
    resumes,
    runs_under_vmap,
    runs_under_grad,
    holds_pruned_weights_at_zero,
    ships_what_it_trained,
    keeps_oneshot_work,
    steps_alike_through_make_step,
    steps_alike_when_attached,
]

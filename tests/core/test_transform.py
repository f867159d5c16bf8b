import copy
import dataclasses

import pytest
import torch
from torch.func import grad

import sparsefn as sf
from tests.support import (
    INT8,
    MODEL,
    WEIGHTS,
    assert_same,
    batch,
    idle,
    loss_fn,
    memory,
    train,
    zeros,
)

PRUNE, QUANTIZE = sf.prune(WEIGHTS, 0.5), sf.quantize(WEIGHTS, INT8)


def link(update, **fields):
    return sf.Transform(lambda params: {}, update, **fields)


def test_links_are_named_by_kind_and_nested_chains_are_flat():
    tx = sf.chain(sf.chain(sf.sgd(0.1), PRUNE), sf.chain(PRUNE, PRUNE))
    assert list(tx.init(sf.params(MODEL))) == ["sgd", "prune", "prune_1", "prune_2"]


def test_a_transform_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        PRUNE.update = None


@pytest.mark.parametrize(
    "links",
    [
        (PRUNE, sf.adamw(0.1)),
        (sf.sgd(0.1), PRUNE, sf.clip_by_global_norm(1.0)),
        (sf.chain(sf.sgd(0.1), QUANTIZE), PRUNE),
        (sf.sgd(0.1), sf.adamw(0.1)),
    ],
)
def test_a_wrong_order_is_refused_with_the_right_one(links):
    with pytest.raises(ValueError, match="one optimizer, prune, then quantize"):
        sf.chain(*links)


def test_a_users_link_after_a_pruner_cannot_revive_weights():
    nudge = link(lambda updates, state, params: ({n: u + 0.1 for n, u in updates.items()}, state))
    params, _ = train(sf.chain(sf.sgd(0.1), PRUNE, nudge), 3)
    assert zeros(params["fc1.weight"]) == 64


def test_every_link_can_read_the_raw_dense_gradients():
    def update(updates, state, params, grads):
        return updates, {"last": grads["fc1.weight"]}

    spy = sf.Transform(lambda params: {"last": params["fc1.weight"]}, update, name="spy")
    tx = sf.chain(sf.clip_by_global_norm(1e-3), sf.adamw(0.1), PRUNE, spy)
    params, state = train(tx, 2)
    expected = grad(loss_fn)(params, *batch(2))["fc1.weight"]
    assert expected[~state["prune"]["mask"]["fc1.weight"]].any()
    assert_same(train(tx, 1, params, state, 2)[1]["spy"]["last"], expected)


def test_a_users_view_is_trained_through_and_shipped():
    def view(params, state):
        return {"fc2.weight": params["fc2.weight"].tanh()}

    tx = sf.chain(sf.sgd(0.1), PRUNE, link(lambda u, state, params: (u, state), view=view))
    params, state = train(tx, 2)
    shipped = sf.dense(sf.finalize(tx, params, state))
    assert_same(shipped["fc2.weight"], params["fc2.weight"].tanh())


def test_pruning_needs_no_wrap():
    tx = sf.chain(sf.adamw(0.1), PRUNE)

    def plain(params, state, *batch):
        updates, state = tx.update(grad(loss_fn)(params, *batch), state, params)
        return sf.apply_updates(params, updates), state, None

    assert_same(train(tx, 4, step=plain), train(tx, 4))


def test_quantizing_without_wrap_shows_the_line_to_write():
    params = sf.params(MODEL)
    with pytest.raises(ValueError, match=r"grad\(tx\.wrap\(loss_fn, state\), has_aux=True\)"):
        QUANTIZE.update(params, QUANTIZE.init(params), params)


def test_the_view_is_masked_whatever_the_parameters_hold():
    params = sf.params(MODEL)
    pruned, state = sf.oneshot(PRUNE, params)
    assert_same(PRUNE.view(params, state), pruned)
    assert_same(sf.dense(sf.finalize(PRUNE, params, state)), pruned)


def test_wrap_returns_what_the_function_returned():
    params = sf.params(MODEL)
    wrapped = PRUNE.wrap(lambda p, k: (p["fc1.bias"].sum() * k, "aux"), PRUNE.init(params), True)
    objective, ((loss, aux), seen) = wrapped(params, k=2)
    assert (objective, aux, seen) == (loss, "aux", {})
    assert loss == 2 * params["fc1.bias"].sum()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.pop("fc1.bias"), "lacks 'fc1.bias'"),
        (lambda g: g.update(extra=torch.ones(1)), "unexpected 'extra'"),
        (lambda g: g.update({"fc1.bias": torch.ones(1)}), r"'fc1.bias' with shape \(1,\)"),
    ],
)
def test_gradients_that_do_not_fit_are_refused(change, message):
    params, grads, tx = sf.params(MODEL), sf.params(MODEL), sf.sgd(0.1)
    change(grads)
    with pytest.raises(ValueError, match=message):
        tx.update(grads, tx.init(params), params)
    with pytest.raises(ValueError, match=message):
        sf.apply_updates(params, grads)


def test_a_gradient_of_none_freezes_its_leaf_but_pruning_still_acts():
    params, tx = sf.params(MODEL), sf.chain(sf.adamw(0.1), PRUNE)
    updates, _ = tx.update(dict.fromkeys(params), tx.init(params), params)
    assert_same(sf.apply_updates(params, updates), sf.oneshot(tx, params)[0])


def test_a_deep_copy_is_independent():
    run = train(sf.chain(sf.adamw(0.1), PRUNE, QUANTIZE), 2)
    assert not memory(copy.deepcopy(run)) & memory(run)


def test_finalize_refuses_an_unfinished_schedule():
    params = sf.params(MODEL)
    for tx in (sf.prune(WEIGHTS, 0.5, end=10), sf.quantize(WEIGHTS, INT8, start=10)):
        with pytest.raises(ValueError, match=r"fc1\.weight.*1 of 10 updates.*partial=True"):
            sf.finalize(tx, *idle(tx, params, tx.init(params)))


def test_a_finalized_tree_is_not_mistaken_for_parameters():
    small = sf.finalize(PRUNE, *sf.oneshot(PRUNE, sf.params(MODEL)))
    for use in (lambda: sf.call(MODEL, small, {}, batch()[0]), lambda: sf.sgd(0.1).init(small)):
        with pytest.raises(ValueError, match=r"'fc1\.weight' is a Compressed.*sf\.dense"):
            use()


def test_a_users_link_that_cannot_be_right_is_refused():
    params = sf.params(MODEL)
    with pytest.raises(ValueError, match="stage must be one of"):
        link(lambda u, state, params: (u, state), stage="optimiser")
    with pytest.raises(ValueError, match="update returned 'fc1'"):
        train(link(lambda u, state, params: ({"fc1": {"bias": u["fc1.bias"]}}, state)), 1)
    tx = link(lambda u, state, params: (u, state), probes=lambda params, state: {})
    with pytest.raises(ValueError, match="does not say what to ship"):
        sf.finalize(tx, params, tx.init(params))


def test_oneshot_shows_later_links_the_work_of_earlier_ones():
    scaled = link(
        lambda u, state, params: (u, state), view=lambda p, _: {n: 4 * p[n] for n in WEIGHTS}
    )
    copying = sf.Transform(
        lambda params: dict(params), lambda u, state, params: (u, state), name="copy"
    )
    tx = sf.chain(PRUNE, scaled, QUANTIZE, copying)
    params, state = sf.oneshot(tx, sf.params(MODEL))
    assert_same(state["copy"], params)
    assert (tx.view(params, state)["fc1.weight"] - 4 * params["fc1.weight"]).abs().max() < 0.01


def _link(update=lambda updates, state, params: (updates, state), mask=None):
    return sf.Transform(lambda params: {}, update, name="mine", masks=mask and (lambda state: mask))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: _link(mask={"w": torch.ones(2, 3)}), "mine's mask for 'w' is torch.float32"),
        (lambda: _link(mask={"w": torch.ones(6).bool()}), r"shape \(6,\).*\(2, 3\)"),
        (lambda: _link(mask={"v": torch.ones(2, 3).bool()}), "'v', which is no leaf"),
        (lambda: _link(lambda updates, state, params: state), "must return a pair"),
        (
            lambda: _link(lambda updates, state, params, grad: None),
            "'grad'.*any of 'seen', 'grads'",
        ),
    ],
)
def test_a_mistake_in_a_custom_link_is_put_in_words(make, words):
    def step():
        tx, params = make(), {"w": torch.ones(2, 3)}
        tx.update(params, tx.init(params), params)

    with pytest.raises(ValueError, match=words):
        step()

import math

import pytest
import torch

import sparsefn as sf
from tests.pruning.test_prune import course
from tests.pruning.test_selection import by_sorting
from tests.support import MODEL, WEIGHTS, assert_near, assert_same, idle, train, zeros


def history(link, w, grads, *before):
    """The weight and the link's state after each plain gradient step."""
    tx, params, steps = sf.chain(sf.sgd(1.0), *before, link), {"w": w}, []
    state = tx.init(params)
    for grad in grads:
        updates, state = tx.update({"w": grad}, state, params)
        params = sf.apply_updates(params, updates)
        steps.append((params["w"], state[next(iter(link.links))]))
    return steps


@pytest.mark.parametrize(
    ("ramp", "formula"),
    [
        (sf.ramps.linear(), lambda t: 0.2 + 0.7 * t),
        (sf.ramps.cubic(), lambda t: 0.9 - 0.7 * (1 - t) ** 3),
        (sf.ramps.inverse_cubic(), lambda t: 0.9 - 0.7 * (1 - t) ** (1 / 3)),
        (sf.ramps.cosine(), lambda t: 0.9 - 0.7 * math.cos(math.pi * t / 2)),
        (sf.ramps.exponential(), lambda t: 1 - 0.8 * (0.1 / 0.8) ** t),
    ],
)
def test_each_ramp_runs_from_the_initial_sparsity(ramp, formula):
    tx = sf.prune("w", 0.9, start=2, end=9, every=1, initial=0.2, ramp=ramp)
    assert list(map(zeros, course(tx, 9))) == [0] + [round(800 * formula(k / 7)) for k in range(8)]


@pytest.mark.parametrize(
    ("link", "counts"),
    [
        (sf.acdc("w", 0.5, every=2, end=7), [0, 8, 8, 0, 0, 8, 8, 8]),
        (sf.acdc("w", 0.5, every=2, end=5), [0, 8, 8, 0, 8, 8, 8, 8]),
        (
            sf.prune("w", 1.0, end=8, every=2, phased=True, ramp=sf.ramps.linear()),
            [0, 0, 0, 8, 8, 0, 0, 16],
        ),
        (sf.prune("w", 0.5, start=2, release=5), [0, 8, 8, 8, 0, 0, 0, 0]),
    ],
)
def test_phases_and_release(link, counts):
    assert [zeros(w) for w, _ in history(link, torch.randn(4, 4), torch.randn(8, 4, 4))] == counts


@pytest.mark.parametrize(
    ("behind", "back"), [("zero", 0), ("initial", 1), ("last", 1.5), ("trained", 2.5)]
)
def test_what_a_pruned_weight_comes_back_as(behind, back):
    link = sf.prune("w", 0.5, start=2, release=4, behind=behind)
    steps = history(link, torch.tensor([[1.0, 9.0]]), torch.full((5, 1, 2), -0.5))
    assert [w[0, 0] for w, _ in steps] == [1.5, 0, 0, back + 0.5, back + 1]
    assert steps[-1][0][0, 1] == 11.5


@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_straight_through_equals_training_dense_weights_behind_a_mask(decay):
    dense, grads = torch.randn(6, 6), 0.5 * torch.randn(8, 6, 6)
    steps = history(sf.straight_through("w", 0.75, end=8, decay=decay), dense, grads)
    mask = torch.ones(6, 6, dtype=torch.bool)
    for (w, _), grad in zip(steps, grads, strict=True):
        dense = dense - grad - decay * ~mask * dense
        mask = by_sorting(dense.abs(), 0.75)
        assert_near(w, dense * mask)


def test_rigl_drops_small_weights_and_grows_large_gradients():
    grads = 0.01 * torch.randn(12, 10, 10)
    steps = history(sf.rigl("w", 0.8, every=4, end=12, turnover=0.4), torch.randn(10, 10), grads)
    assert [zeros(w) for w, _ in steps] == [80] * 12
    for done in (4, 8):
        (w, before), (after, state) = steps[done - 2 : done]
        swapped = round(20 * 0.4 * (1 + math.cos(math.pi * done / 12)) / 2)
        safe = by_sorting(w.abs(), (80 + swapped) / 100)
        expected = by_sorting(grads[done - 1].abs().masked_fill(safe, math.inf), 0.8)
        assert_same(state["mask"]["w"], expected)
        grown = expected & ~before["mask"]["w"]
        assert_same(after[grown], -grads[done - 1][grown])
        assert float(state["churn"]) == pytest.approx(2 * int(grown.sum()) / 100)
    assert_same(steps[-1][1]["mask"], steps[-2][1]["mask"])


@pytest.mark.parametrize("method", [sf.rigl, sf.sparse_evolution])
@pytest.mark.parametrize(
    ("pattern", "valid"),
    [
        (sf.patterns.n_of_m(2, 4), lambda mask: mask.view(-1, 4).sum(1) == 2),
        (sf.patterns.block(1, 4), lambda mask: mask.view(-1, 4).sum(1) % 4 == 0),
    ],
)
def test_regrowth_keeps_the_pattern_and_moves_the_mask(method, pattern, valid):
    link = method("w", 0.5, every=2, end=20, pattern=pattern)
    masks = [
        state["mask"]["w"]
        for _, state in history(link, torch.randn(16, 16), torch.randn(5, 16, 16))
    ]
    assert all(valid(mask).all() and zeros(mask) == 128 for mask in masks)
    assert not torch.equal(masks[0], masks[-1])


def test_rewinding_finds_a_ticket():
    start, grads = torch.randn(5, 4), torch.randn(6, 5, 4)
    link = sf.prune("w", 0.75, end=6, every=3, ramp=sf.ramps.exponential())
    steps = history(link, start, grads, sf.rewind("w", every=3, end=6, to=1))
    for done, sparsity in [(3, 0.5), (6, 0.75)]:
        assert_same(
            steps[done - 1][0], steps[0][0] * by_sorting(steps[done - 2][0].abs(), sparsity)
        )


def test_keep_zeros_holds_what_a_checkpoint_has():
    start, _ = sf.oneshot(sf.prune(WEIGHTS, {"fc1.*": 0.7, "*": 0.2}), sf.params(MODEL))
    params, _ = train(sf.chain(sf.adamw(0.1), sf.keep_zeros(WEIGHTS)), 4, start)
    for name in WEIGHTS:
        assert_same(params[name] == 0, start[name] == 0)
        assert not torch.equal(params[name], start[name])


@pytest.mark.parametrize("start", [0, 1])
def test_keep_zeros_lets_a_leaf_that_starts_at_zero_train(start):
    params = {"head": torch.zeros(2, 2), "body": torch.eye(2)}
    tx = sf.chain(sf.sgd(1.0), sf.keep_zeros("*", start=start))
    state = tx.init(params)
    for size in (0.0, 0.5):
        grads = {name: torch.full_like(leaf, size) for name, leaf in params.items()}
        updates, state = tx.update(grads, state, params)
        params = sf.apply_updates(params, updates)
    assert_same(params, {"head": torch.full((2, 2), -0.5), "body": torch.eye(2) / 2})


def test_a_mask_from_a_threshold_or_as_given():
    params = {"w": torch.tensor([[0.1, -0.5], [2.0, -0.7]])}
    assert (sf.oneshot(sf.keep_zeros("w", 0.5), params)[0]["w"] != 0).tolist() == [[0, 0], [1, 1]]
    assert (
        sf.oneshot(sf.keep_mask({"w": torch.tensor([1, 0])}), params)[0]["w"] != 0
    ).tolist() == [[1, 0]] * 2
    with pytest.raises(ValueError, match=r"mask of 'w' has shape \(3,\)"):
        sf.keep_mask({"w": torch.ones(3)}).init(params)


@pytest.mark.parametrize(
    "other", [sf.prune("w", 0.75), sf.prune("w", 0.5, pattern=sf.patterns.n_of_m(2, 4))]
)
def test_a_state_made_for_another_target_is_never_shipped_as_it_is(other):
    params, state = sf.oneshot(sf.prune("w", 0.5), {"w": torch.arange(1.0, 17).view(4, 4).flip(0)})
    with pytest.raises(ValueError, match="another sparsity, pattern"):
        sf.finalize(other, params, state)
    small = sf.finalize(other, *idle(other, params, state))
    assert zeros(sf.dense(small)["w"]) == 12


def test_rewinding_cannot_share_a_leaf_with_a_pruner_that_brings_weights_back():
    tx = sf.chain(sf.rewind("w", every=2, end=2), sf.prune("w", 0.5, release=4, behind="initial"))
    with pytest.raises(ValueError, match="'w' would be given new values twice"):
        tx.init({"w": torch.ones(2, 2)})

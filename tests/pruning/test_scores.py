import pytest
import torch
from torch.func import vmap

import sparsefn as sf
from tests.pruning.test_selection import by_sorting
from tests.support import assert_near, assert_same, zeros

S = sf.scores


def pruned_after(score, w, grads, sparsity=0.5, seed=0, **options):
    """The weight and its mask once `grads` have been seen, with a learning rate of zero."""
    tx = sf.chain(sf.sgd(0.0), sf.prune("w", sparsity, start=len(grads), score=score, **options))
    params = {"w": w}
    state = tx.init(params, seed)
    for grad in grads:
        updates, state = tx.update({"w": grad}, state, params)
        params = sf.apply_updates(params, updates)
    return params["w"], state["prune"]["mask"]["w"]


def decayed(values, decay):
    return sum(value * decay**age for age, value in enumerate(values.flip(0)))


@pytest.mark.parametrize(
    ("score", "formula"),
    [
        (S.magnitude(), lambda w, g: w.abs()),
        (S.gradient(), lambda w, g: g[-1].abs()),
        (S.snip(), lambda w, g: (w * g[-1]).abs()),
        (S.snip_momentum(0.7), lambda w, g: decayed((w * g).abs(), 0.7)),
        (S.movement(), lambda w, g: -(w * g).sum(0)),
        (S.gradient_sensitivity(), lambda w, g: (w * g).abs().sum(0)),
        (S.fisher(0.8), lambda w, g: w**2 * decayed(g**2, 0.8)),
        (
            S.Score(lambda weight, state: state / weight, lambda state, w, g: state.maximum(g)),
            lambda w, g: g.amax(0).relu() / w,
        ),
    ],
)
def test_each_score_follows_its_formula(score, formula):
    w, grads = torch.randn(8, 12), torch.randn(5, 8, 12)
    assert_same(pruned_after(score, w, grads)[1], by_sorting(formula(w, grads), 0.5))


def test_sensitivity_of_a_head_is_the_slope_in_its_gate():
    w, inputs = torch.randn(16, 5), torch.randn(3, 5)

    def loss(w, gates, x):
        return ((w @ x).view(8, 2) * gates[:, None]).sin().sum()

    grads, slopes = vmap(torch.func.grad(loss, (0, 1)), (None, None, 0))(w, torch.ones(8), inputs)
    _, mask = pruned_after(S.gradient_sensitivity(), w, grads, pattern=sf.patterns.heads(2))
    assert_same(mask[::2, 0], by_sorting(slopes.abs().sum(0), 0.5))


def test_random_masks_follow_the_seed_and_are_unbiased():
    w, grads = torch.randn(64, 64), torch.zeros(1, 64, 64)
    masks = vmap(lambda seed: pruned_after(S.random(), w, grads, seed=seed)[1])(torch.arange(40))
    assert_same(masks[7], pruned_after(S.random(), w, grads, seed=7)[1])
    assert (masks[0] == masks[1]).float().mean() == pytest.approx(0.5, abs=0.03)
    assert (masks[:, 1:] == masks[:, :-1]).float().mean() == pytest.approx(0.5, abs=0.01)
    assert masks.float().mean(0).var() == pytest.approx(0.25 / 40, rel=0.1)


def surgeon(w, fisher, sparsity):
    """Hassibi and Stork's formulas on the full inverse, among the weights that are not yet zero."""
    alive = w != 0
    inverse, values = fisher[alive][:, alive].inverse(), w[alive]
    scores = torch.full_like(w, -1).masked_scatter(alive, values**2 / inverse.diagonal())
    gone = ~by_sorting(scores, sparsity)[alive]
    change = -inverse[:, gone] @ inverse[gone][:, gone].inverse() @ values[gone]
    return w.masked_scatter(alive, values + change)


@pytest.mark.parametrize("kind", ["obs", "mfac"])
def test_second_order_pruning_equals_the_brain_surgeon(kind):
    w, grads = torch.randn(3, 7, dtype=torch.float64), torch.randn(9, 3, 7, dtype=torch.float64)
    w[1, 2] = 0
    outers = grads.flatten(1)[:, :, None] * grads.flatten(1)[:, None, :]
    if kind == "obs":
        blocks = torch.arange(21) // 4
        score, fisher = S.obs(4, decay=0.9), decayed(outers, 0.9) * (blocks[:, None] == blocks)
    else:
        score, fisher = S.mfac(6), outers[-6:].mean(0)
    fisher = fisher + 0.1 * fisher.diagonal().mean() * torch.eye(21, dtype=torch.float64)
    result, _ = pruned_after(score, w, grads, 0.6)
    assert_near(result.flatten(), surgeon(w.flatten(), fisher, 0.6), 1e-9)
    assert zeros(result) == 13


@pytest.mark.parametrize("score", [S.obs(), S.mfac()])
def test_second_order_with_no_gradient_is_magnitude(score):
    w = torch.randn(8, 8)
    assert_same(pruned_after(score, w, torch.zeros(1, 8, 8))[0], w * by_sorting(w.abs(), 0.5))


def test_nan_in_a_gradient_score_is_refused():
    with pytest.raises(ValueError, match="'w' has NaN"):
        pruned_after(S.movement(), torch.ones(2, 2), torch.full((1, 2, 2), torch.nan))


def test_a_frozen_leaf_cannot_be_scored_by_gradients():
    with pytest.raises(ValueError, match="'w' are frozen"):
        pruned_after(S.snip(), torch.ones(2, 2), [None])


@pytest.mark.parametrize("name", sf.available("scores"))
def test_zeros_go_first_even_where_live_weights_score_nothing(name):
    w, grads = torch.tensor([[5.0, 6, 0, 0]]), torch.tensor([[[0.0, 0, 1, 1]]])
    assert_same(pruned_after(getattr(S, name)(), w, grads)[0], w)


def test_tiny_scores_still_rank_whole_filters():
    w, grads = torch.randn(8, 4), torch.randn(2, 8, 4)
    tiny, usual = (
        pruned_after(S.fisher(), w, k * grads, pattern=sf.patterns.filters()) for k in (1e-12, 1)
    )
    assert_same(tiny, usual)


@pytest.mark.parametrize(("mine", "other"), [(S.fisher(), S.movement()), (S.mfac(8), S.mfac(4))])
def test_one_score_never_reads_anothers_state(mine, other):
    params = {"w": torch.ones(2, 2)}
    with pytest.raises(ValueError, match="another model or chain"):
        sf.prune("w", 0.5, score=mine).update(
            params, sf.prune("w", 0.5, score=other).init(params), params
        )

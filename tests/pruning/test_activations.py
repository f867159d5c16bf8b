import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad

import sparsefn as sf
from tests.support import INT4, MODEL, WEIGHTS, assert_near, assert_same, batch, loss_fn, train

MEASURES = {
    "l1": lambda x: torch.linalg.vector_norm(x, 1),
    "l2": lambda x: torch.linalg.vector_norm(x) ** 2,
    "relu": lambda x: x[x > 0].sum(),
    "hoyer": lambda x: (torch.linalg.vector_norm(x, 1) / torch.linalg.vector_norm(x)) ** 2,
}


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("at", ["inputs", "outputs"])
@pytest.mark.parametrize("kind", MEASURES)
def test_a_penalty_and_its_gradient_follow_the_formula(kind, at, normalize):
    tx = sf.activation_penalty(WEIGHTS, {"fc1.*": 0.5, "*": 2.0}, kind, at=at, normalize=normalize)

    def by_hand(p, x, y):
        hidden = F.linear(x, p["fc1.weight"], p["fc1.bias"])
        first, second = (
            (x, hidden.tanh()) if at == "inputs" else (hidden, functional_call(MODEL, p, x))
        )
        penalty = (0.5 * MEASURES[kind](first) + 2 * MEASURES[kind](second)) / len(x)
        return loss_fn(p, x, y) + penalty / (1 + normalize)

    params = sf.params(MODEL)
    wrapped = tx.wrap(loss_fn, tx.init(params))
    assert_near(wrapped(params, *batch())[0], by_hand(params, *batch()))
    assert_near(grad(wrapped, has_aux=True)(params, *batch())[0], grad(by_hand)(params, *batch()))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_thresholded_relu_equals_torchs_and_works_under_a_penalty(inplace):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace), nn.Linear(16, 2))
    reference, x = nn.Sequential(model[0], nn.Threshold(0.3, 0.0), model[2]), batch()[0]
    tx = sf.chain(
        sf.activation_penalty("0.weight", 0.0, at=("outputs", "relus")),
        sf.threshold_activations("0.weight", 0.3, at="relus"),
    )
    params = sf.params(model)
    state = tx.init(params, model=model, example=x)
    grads, _ = grad(tx.wrap(lambda p: functional_call(model, p, x).sum(), state), has_aux=True)(
        params
    )
    assert_near(grads, grad(lambda p: functional_call(reference, p, x).sum())(params))
    small = sf.finalize(tx, params, state)
    assert_same(sf.apply(lambda p: functional_call(model, p, x), small)(), reference(x))


def test_found_thresholds_keep_to_the_budget_and_use_most_of_it():
    params, _ = train(sf.adamw(0.05), 1)
    batches = [(x, functional_call(MODEL, params, x)) for x in (batch(i, 64)[0] for i in range(3))]
    found = sf.analysis.find_thresholds(loss_fn, params, WEIGHTS, iter(batches), max_increase=0.004)
    tx = sf.threshold_activations(WEIGHTS, found)
    run = tx.apply(loss_fn, tx.init(params))
    assert 0.003 < sum(run(params, *one) for one in batches) / 3 <= 0.004
    assert all(threshold > 0 for threshold in found.values())


@pytest.mark.parametrize(("unit", "axes"), [("feature", (0, 2, 3)), ("position", (0,))])
def test_the_least_active_units_are_pruned_and_the_rest_rounded(unit, axes):
    model, x = nn.Conv2d(8, 1, 1), torch.randn(16, 8, 3, 3) * torch.rand(8, 1, 1)
    tx = sf.chain(
        sf.prune_activations("weight", 0.25, unit=unit), sf.quantize_activations("weight", INT4)
    )
    result = sf.oneshot(tx, sf.params(model), model=model, batches=x.chunk(4))
    done = sf.finalize(tx, *result)["weight"].activations["input"]
    means = x.abs().mean(axes, True)[0]
    assert_same(done.mask, means > means.flatten().kthvalue(means.numel() // 4).values)
    assert not done(x)[~done.mask.expand_as(x)].any()
    assert len(done(x).unique()) <= 16


def test_activations_are_pruned_gradually_to_each_layers_target():
    tx = sf.chain(
        sf.sgd(0.1), sf.prune_activations(WEIGHTS, {"fc1.*": 0.25, "*": 0.5}, end=4, every=1)
    )
    pruned = [
        [
            int((~mask).sum())
            for mask in train(tx, steps)[1]["prune_activations"]["pruner"]["mask"].values()
        ]
        for steps in (1, 4)
    ]
    assert pruned == [[1, 5], [2, 8]]
    with pytest.raises(ValueError, match="has not finished"):
        sf.finalize(tx, *train(tx, 2))


def test_a_mask_by_position_refuses_another_shape():
    model, tx = nn.Conv1d(2, 2, 1), sf.prune_activations("weight", 0.5, unit="position")
    params = sf.params(model)
    state = tx.init(params, model=model, example=torch.ones(1, 2, 5))
    with pytest.raises(ValueError, match="prune by 'feature'"):
        tx.apply(lambda p: functional_call(model, p, torch.ones(1, 2, 6)), state)(params)


def test_around_attention_samples_are_treated_alike_and_a_penalty_changes_no_output():
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x, weights, params = torch.randn(1, 5, 8).repeat(3, 1, 1), sf.weights(model), sf.params(model)
    for tx in (
        sf.prune_activations(weights, 0.5, unit="position"),
        sf.activation_penalty(weights, 1.0),
    ):
        _, state = sf.oneshot(tx, params, model=model, batches=[torch.randn(3, 5, 8)])
        out = tx.apply(lambda p: functional_call(model, p, x), state)(params)
        assert_same(
            sf.apply(lambda p: functional_call(model, p, x), sf.finalize(tx, params, state))(), out
        )
        assert_near(out[0], out[2])


def test_a_flattened_activation_keeps_its_samples_apart():
    model, x = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Flatten(), nn.ReLU()), torch.randn(2, 1, 3, 3)
    tx = sf.chain(
        sf.prune_activations("0.weight", 0.5, at="relus"),
        sf.quantize_activations("0.weight", INT4, at="relus", dynamic="token"),
    )
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    run = sf.apply(lambda p, x: functional_call(model, p, x), small)
    assert_same(run(torch.stack([x[0], 100 * x[1]]))[0], run(x)[0])


def after_two_steps(tx, model, x):
    params = sf.params(model)
    state = tx.init(params, model=model, example=torch.ones(1, 4))
    for _ in range(2):
        seen = tx.wrap(lambda p: functional_call(model, p, x).sum(), state)(params)[1][1]
        state = tx.update(params, state, params, seen=seen)[1]
    return params, state


def after_oneshot(tx, model, x):
    return sf.oneshot(tx, sf.params(model), model=model, batches=[x])


@pytest.mark.parametrize("run", [after_two_steps, after_oneshot])
def test_an_activation_that_is_always_zero_stays_whole(run):
    model, tx, x = nn.Linear(4, 2), sf.prune_activations("weight", 0.5), torch.randn(3, 4)
    params, state = run(tx, model, torch.zeros(3, 4))
    forward = lambda p: functional_call(model, p, x)  # noqa: E731
    assert_same(sf.apply(forward, sf.finalize(tx, params, state))(), model(x))
    assert_same(tx.apply(forward, state)(params), model(x))


@pytest.mark.parametrize("x", [torch.zeros(0, 4), torch.full((3, 4), torch.nan)])
@pytest.mark.parametrize("run", [after_two_steps, after_oneshot])
def test_an_activation_with_no_finite_value_is_named(run, x):
    tx = sf.prune_activations("weight", 0.5)
    with pytest.raises(ValueError, match="'weight' were never seen"):
        sf.finalize(tx, *run(tx, nn.Linear(4, 2), x))


def test_another_sparsity_chooses_new_masks():
    first, second = (sf.chain(sf.sgd(0.1), sf.prune_activations(WEIGHTS, s)) for s in (0.25, 0.5))
    params, state = train(first, 2)
    with pytest.raises(ValueError, match="another sparsity"):
        sf.finalize(second, params, state)
    small = sf.finalize(second, *train(second, 1, params, state))
    assert small["fc2.weight"].activations["input"].mask.sum() == 8


@pytest.mark.parametrize("outlier", [-1e5, 1e30])
def test_one_outlier_in_calibration_does_not_decide_which_features_stay(outlier):
    model, x = nn.Linear(8, 2), torch.randn(128, 8) * torch.tensor([0.1, 1.0]).repeat(4)
    x[5, 0] = outlier
    tx = sf.prune_activations("weight", 0.5)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    assert small["weight"].activations["input"].mask.tolist() == [False, True] * 4

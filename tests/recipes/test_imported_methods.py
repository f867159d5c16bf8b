"""Imported methods, each against its definition written out as an ordinary loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf
from tests import architectures
from tests.recipes.test_importers import EPOCH, run, tagged
from tests.support import batch, mlp


def first_weight(model, _):
    return model.fc1.weight.detach().clone()


def step_others(model, weight, index, rate=0.1):
    """Takes an SGD step in all but `fc1.weight`, for which `weight` stands. Returns its gradient."""
    (x, y), weight = batch(index), weight.detach().requires_grad_()
    others = [leaf for name, leaf in model.named_parameters() if name != "fc1.weight"]
    out = torch.func.functional_call(model, {"fc1.weight": weight}, x)
    own, *grads = torch.autograd.grad((out - y).square().mean(), [weight, *others])
    for leaf, grad in zip(others, grads, strict=True):
        leaf.data -= rate * grad
    return own


def largest(scores, sparsity):
    return scores > scores.flatten().kthvalue(round(sparsity * scores.numel())).values


def test_top_kast_updates_and_decays_only_its_two_sets():
    settings = "forward_sparsity: 0.75, backward_sparsity: 0.5, active_weight_decay: 0.02"
    timing = "start_epoch: 0, end_epoch: 10, update_frequency: -1"
    seen, _ = run(
        tagged(f"TopKASTPruning params: [fc1.weight], {settings}, {timing}"), 10, first_weight
    )
    model = mlp()
    dense = first_weight(model, None)
    active = trained = torch.ones_like(dense, dtype=torch.bool)
    for index, found in enumerate(seen):
        torch.testing.assert_close(found, dense * active)
        decay = 0.02 * dense * torch.where(active, 1, 1 / (1 - 0.75))
        dense = dense - 0.1 * trained * (step_others(model, dense * active, index) + decay)
        active, trained = largest(dense.abs(), 0.75), largest(dense.abs(), 0.5)
    assert ((seen[1] == 0) != (seen[-1] == 0)).any()


def test_powerpropagation_trains_a_root_of_the_weights_for_a_while():
    text = tagged("Powerpropagation params: [fc1.weight], alpha: 3, start_epoch: 1, end_epoch: 2")
    seen, _ = run(text, 3, first_weight)
    weight = first_weight(model := mlp(), None)
    for index, found in enumerate(seen):
        torch.testing.assert_close(found, weight)
        power = 3 if EPOCH <= index < 2 * EPOCH else 1
        root = (weight.sign() * weight.abs() ** (1 / power)).requires_grad_()
        (root * root.abs() ** (power - 1)).backward(step_others(model, weight, index))
        root = (root - 0.1 * root.grad).detach()
        weight = root * root.abs() ** (power - 1)


FILTERS = "StructuredPruning params: [{}], init_sparsity: 0.5, final_sparsity: 0.5, start_epoch: 0, end_epoch: 1"


@pytest.mark.parametrize(("timing", "step"), [("", 4), (", update_epochs: [1.5]", 6)])
def test_thinning_masks_what_meets_the_pruned_filters_and_shrink_cuts_it(timing, step):
    thinning = (
        f"LayerThinning param_group_dependency_map: {{fc1.weight: [fc1.bias, fc2.weight]}}{timing}"
    )
    model = mlp()
    text = tagged(thinning, FILTERS.format("fc1.weight"))
    seen, handle = run(text, 2, lambda m, _: int((m.fc2.weight == 0).all(0).sum()), model)
    assert seen == [0] * step + [8] * (9 - step)
    kept, x = model.fc1.weight.any(1), batch()[0]
    hidden = model.act(F.linear(x, model.fc1.weight[kept], model.fc1.bias[kept]))
    expected = F.linear(hidden, model.fc2.weight[:, kept], model.fc2.bias)
    narrow = sf.shrink(model, handle.finalize(), sf.channels(model, x))
    assert narrow.fc1.out_features == 8
    torch.testing.assert_close(narrow(x), expected)


def test_thinning_passes_norms_depthwise_layers_and_flattening_in_one_shot():
    layers = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1, groups=8), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(32, 2)).eval()
    dependents = "{0.weight: [1.weight, 1.bias, 1.running_mean, 2.weight, 4.weight]}"
    text = tagged(
        FILTERS.format("0.weight"), f"LayerThinning param_group_dependency_map: {dependents}"
    )
    params, _ = sf.oneshot(sf.recipes.load(text).build(model, EPOCH), sf.params(model))
    kept = params["0.weight"].flatten(1).any(1)
    assert int(kept.sum()) == 4
    assert torch.equal(params["1.weight"] != 0, kept)
    assert torch.equal(params["4.weight"].any(0), kept.repeat_interleave(4))
    with pytest.raises(ValueError, match=r"'5\.weight', which the model lacks"):
        sf.recipes.load(text.replace("4.weight", "5.weight")).build(model, EPOCH).init(params)


@pytest.mark.parametrize(("name", "solver"), [("llama", "SparseGPT"), ("gpt2", "WandaPruning")])
def test_the_owl_profile_follows_the_outliers_of_the_calibration_data(name, solver):
    model, make_batch, _ = architectures.tiny(name)
    batches, where = [make_batch() for _ in range(4)], sf.weights(model, include="re:.*\\.\\d\\.")
    settings = {"sparsity": 0.5, "sparsity_profile": "OWL", "owl_m": 2, "owl_lmbda": 0.1}
    recipe = sf.recipes.load({"stage": {"pruning_modifiers": {f"{solver}Modifier": settings}}})
    params, _ = sf.oneshot(
        recipe.build(model), sf.params(model), model=model, batches=batches, solver=recipe.solver
    )
    outliers = sf.analysis.outliers(model, where, batches, multiple=2)
    for leaf in where:  # of two blocks, the one with more outliers is the denser
        expected = 0.4 if outliers[leaf] == max(outliers.values()) else 0.6
        assert sf.sparsity(params, leaf) == pytest.approx(expected, abs=0.03)


def test_sparse_gpt_prunes_each_layer_at_once_with_the_solver():
    model, batches = mlp(), [batch(at)[0] for at in range(8)]
    data = {"model": model, "batches": batches}
    for pattern, ours in (("1x1", {}), ("2:4", {"pattern": sf.patterns.n_of_m(2, 4)})):
        config = {"pruning_type": "sparse_gpt", "target_sparsity": 0.5, "pattern": pattern}
        recipe = sf.recipes.load(config | {"end_step": 9, "pruning_scope": "global"})
        found, _ = sf.oneshot(recipe.build(model), sf.params(model), **data, solver=recipe.solver)
        tx = sf.prune(sf.weights(model), 0.5, **ours)
        expected, _ = sf.oneshot(tx, sf.params(model), **data, solver=sf.solvers.sparsegpt())
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kind", ["block_mask", "retrain_free"])
def test_units_are_ranked_by_the_gradient_in_their_mask(kind):
    pattern, unit = ("4x1", (4, 1)) if kind == "block_mask" else ("1xchannel", (1, 8))
    config = {"pruning_type": kind, "target_sparsity": 0.5, "pattern": pattern, "op_names": ["fc1"]}
    seen, _ = run(config | {"start_step": 6, "end_step": 6}, 2, first_weight)
    model, rate, scores = mlp(), 0.1 if kind == "block_mask" else 0.0, 0
    weight = first_weight(model, None)
    for index in range(6):
        grad = step_others(model, weight, index, rate)
        slope = F.avg_pool2d((weight * grad)[None], unit, divisor_override=1)[0]
        scores = 0.9 * scores + slope.abs() if kind == "block_mask" else scores + slope**2
        weight = weight - rate * grad
    assert torch.equal(seen[6], seen[-1]) == (kind == "retrain_free")
    torch.testing.assert_close(
        seen[6], weight * largest(scores, 0.5).float().kron(torch.ones(unit))
    )


@pytest.mark.parametrize(
    ("kind", "pattern"), [("sparse_gpt", "4x1"), ("block_mask", "2:4"), ("retrain_free", "4x1")]
)
def test_a_pattern_that_the_type_cannot_take_is_refused(kind, pattern):
    config = {"pruning_type": kind, "target_sparsity": 0.5, "pattern": pattern, "end_step": 4}
    with pytest.raises(ValueError, match=f"pattern of a pruner .*{kind}"):
        sf.recipes.load(config)

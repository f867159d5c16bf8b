import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import grad

import sparsefn as sf
from tests.pruning.test_selection import GLOBAL, by_sorting, masks
from tests.support import assert_near, assert_same, zeros

P = sf.patterns


@pytest.mark.parametrize(
    ("rank", "reduce"),
    [
        ("l2", torch.linalg.vector_norm),
        ("mean", torch.mean),
        ("max", torch.amax),
        ("min", torch.amin),
    ],
)
def test_input_channels_by_each_rank(rank, reduce):
    w = torch.randn(4, 20, 2, 2)
    expected = by_sorting(reduce(w.abs(), dim=(0, 2, 3), keepdim=True), 0.35).expand_as(w)
    assert_same(masks({"w": w}, 0.35, pattern=P.channels(rank=rank))["w"], expected)


def test_importance_is_averaged_down_to_a_broadcast_shape():
    w = torch.randn(4, 5, 3, 3)
    expected = by_sorting(w.abs().mean((0, 3), keepdim=True), 0.4).expand_as(w)
    assert_same(masks({"w": w}, 0.4, pattern=P.broadcast(-1, 3, 1))["w"], expected)
    with pytest.raises(ValueError, match=r"'w' has shape .* does not broadcast"):
        masks({"w": w}, 0.4, pattern=P.broadcast(2, 1))


@pytest.mark.parametrize("budget", [sf.budgets.uniform(), GLOBAL(), sf.budgets.erk()])
def test_what_stays_is_the_best_and_a_multiple_of_eight(budget):
    params = {"a": torch.randn(64, 6), "b": 1.2 * torch.randn(32, 6)}
    chosen = masks(params, 0.6, pattern=P.filters(multiple=8), budget=budget)
    for name, mask in chosen.items():
        kept, norms = mask[:, 0], params[name].norm(dim=1)
        assert kept.sum() % 8 == 0
        assert_same(kept, by_sorting(norms, 1 - int(kept.sum()) / len(kept)))
    assert sum(map(zeros, chosen.values())) == 56 * 6


def test_leaves_that_go_together_share_the_mask_of_their_summed_scores():
    params = {"a": torch.randn(4, 6), "b": torch.randn(4, 6), "c": torch.randn(4, 6)}
    chosen = masks(params, 0.5, together=[["a", "c"]])
    shared = by_sorting(params["a"].abs() + params["c"].abs(), 0.5)
    assert_same(chosen, {"a": shared, "b": by_sorting(params["b"].abs(), 0.5), "c": shared})


def test_a_head_goes_from_packed_projections_their_bias_and_the_output():
    params = sf.params(nn.MultiheadAttention(16, 4))
    pattern = {"out_proj.*": P.heads(4, inputs=True), "*": P.heads(4)}
    chosen = masks(params, 0.5, lambda n, _: n != "out_proj.bias", pattern=pattern, together=["*"])
    features = chosen["out_proj.weight"][0]
    assert sorted(features.view(4, 4).sum(1).tolist()) == [0, 0, 4, 4]
    assert_same(chosen["in_proj_bias"], features.repeat(3))
    assert_same(chosen["in_proj_weight"][:, 0], features.repeat(3))


def test_leaves_that_do_not_line_up_cannot_share():
    params = {"a": torch.ones(4, 2), "b": torch.ones(6, 2)}
    for pattern in (P.filters(), P.unstructured()):
        with pytest.raises(ValueError, match="cannot share a mask: 'b'"):
            masks(params, 0.5, pattern=pattern, together=lambda name: 0)


def test_erk_keeps_a_tiny_leaf_dense_and_the_total_exact():
    chosen = masks({"a": torch.randn(2, 2), "b": torch.randn(16, 16)}, 0.5, budget=sf.budgets.erk())
    assert [zeros(mask) for mask in chosen.values()] == [0, 130]


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=2, max_size=4), min_size=1, max_size=5),
    st.floats(0, 1),
)
def test_erk_equals_a_search_for_its_factor(shapes, sparsity):
    def kept(factor):
        return [min(math.prod(shape), factor * sum(shape)) for shape in shapes]

    total, low, high = sum(map(math.prod, shapes)), 0, 1e4
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if sum(kept(middle)) < total - round(sparsity * total) else (low, middle)
        )
    chosen = masks([torch.randn(shape) for shape in shapes], sparsity, budget=sf.budgets.erk())
    assert sum(map(zeros, chosen.values())) == round(sparsity * total)
    assert [int(mask.sum()) for mask in chosen.values()] == pytest.approx(kept(high), abs=1.001)


def test_group_lasso_is_the_sum_of_norms_and_is_finite_at_zero():
    w = torch.randn(4, 6) * torch.tensor([[1], [0], [1], [1]])
    tx = sf.group_lasso("*", 0.1)
    wrapped = tx.wrap(lambda w: 0 * w.sum() + 2, tx.init(w))
    objective, (loss, _) = wrapped(w)
    assert_near((objective, loss), (2 + 0.1 * w.norm(dim=1).sum(), torch.tensor(2.0)))
    assert_near(grad(wrapped, has_aux=True)(w)[0], 0.1 * nn.functional.normalize(w))


def test_dropped_layers_are_gone_from_a_copy():
    config = transformers.DistilBertConfig(vocab_size=9, dim=8, n_layers=4, n_heads=2, hidden_dim=8)
    model, ids = transformers.DistilBertModel(config).eval(), torch.randint(9, (2, 5))
    smaller = sf.drop_layers(model, ["*.layer.0", "*.layer.2*"])
    layers = model.transformer.layer
    assert (len(layers), len(smaller.transformer.layer)) == (4, 2)
    assert_near(smaller(ids).last_hidden_state, layers[3](layers[1](model.embeddings(ids))))


def test_a_layer_that_its_parent_calls_by_name_cannot_be_dropped():
    layer = nn.TransformerEncoderLayer(4, 2, 4)
    with pytest.raises(ValueError, match="'self_attn' is called by name"):
        sf.drop_layers(layer, "self_attn")
    with pytest.raises(ValueError, match="Choose among 'linear"):
        sf.drop_layers(layer, "linear3")


def test_an_all_zero_unit_goes_before_one_that_merely_holds_a_zero():
    w = torch.tensor([[0.0, 1], [0, 2], [0, 0], [0, 0]])
    assert masks({"w": w}, 0.5, pattern=P.filters(rank="min"))["w"][:, 0].tolist() == [1, 1, 0, 0]


def test_rounding_to_a_multiple_never_empties_a_layer():
    assert masks({"w": torch.randn(16, 1)}, 0.9, pattern=P.filters(multiple=8))["w"].sum() == 8


def test_leaves_with_no_group_stay_apart_and_a_group_of_one_is_refused():
    params = {name: torch.randn(4, 6) for name in "abcd"}
    chosen = masks(params, 0.5, together={"a": 1, "b": 1}.get)
    assert_same([chosen["a"], chosen["d"]], [chosen["b"], by_sorting(params["d"].abs(), 0.5)])
    with pytest.raises(ValueError, match="has only 'a'"):
        masks(params, 0.5, together=["a", "b"])


def test_n_of_m_can_ramp_by_whole_runs():
    params = {"w": torch.tensor([[0.1, 3.0, 9.0, 9.0, 1.0, 1.0, 9.0, 9.0]])}
    for by_run, gone in ((False, [0, 4]), (True, [4, 5])):
        pattern = sf.patterns.n_of_m(2, 4, by_run=by_run)
        tx = sf.prune("w", 0.5, end=2, every=1, ramp=sf.ramps.linear(), pattern=pattern)
        updates, _ = tx.update({"w": torch.zeros(1, 8)}, tx.init(params), params)
        assert updates["w"][0].nonzero().flatten().tolist() == gone

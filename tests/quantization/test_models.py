"""Every kind of site on unedited models, under each of torch's transforms."""

import optree
import pytest
import torch
from torch import nn
from torch.func import grad, vmap

import sparsefn as sf
from tests.architectures import MODELS, tiny
from tests.contract.laws import through_a_file
from tests.support import INT8, assert_near, assert_same, hand_written

UINT8 = sf.formats.integer(8, symmetric=False)


def slow_except(quick, cases):
    return [
        pytest.param(*case, marks=[] if case[0] == quick else pytest.mark.slow) for case in cases
    ]


each_model = pytest.mark.parametrize("name", slow_except("gpt2", [(name,) for name in MODELS]))


def calibrated(name):
    model, make_batch, forward = tiny(name)
    weights = sf.weights(model)
    at = ("inputs", "outputs", "adds", *([] if name == "resnet" else ["attention"]))
    folding = [sf.fold_batch_norm(model, make_batch())] if name == "resnet" else []
    tx = sf.chain(
        sf.sgd(0.01),
        sf.prune(weights, 0.1),
        *folding,
        sf.quantize(weights, INT8),
        sf.quantize_activations(weights, UINT8, at=at),
    )
    batches = [make_batch(8) for _ in range(3)]
    params, state = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    return model, tx, params, state, forward, batches[0]


def mean_square(forward):
    return lambda params, batch: forward(params, batch).float().square().mean()


@each_model
def test_it_is_close_to_float_and_ships_bit_for_bit(name):
    model, tx, params, state, forward, batch = calibrated(name)
    out, floating = tx.apply(forward, state)(params, batch), forward(params, batch)
    assert 0 < (out - floating).norm() < 0.15 * floating.norm()
    small = through_a_file(sf.finalize(tx, params, state, buffers=sf.buffers(model)))
    assert_same(sf.apply(forward, small)(batch), out)


@pytest.mark.parametrize(
    ("name", "adds", "products"),
    slow_except(
        "gpt2",
        [
            ("gpt2", 4, 4),
            ("llama", 4, 4),
            ("mixtral", 4, 4),
            ("bert", 4, 4),
            ("t5", 5, 6),
            ("vit", 4, 4),
            ("resnet", 2, 0),
            ("transformer", 5, 6),
        ],
    ),
)
def test_just_the_residual_adds_and_attention_products_are_found(name, adds, products):
    sites = calibrated(name)[3]["quantize_activations"]["sites"]
    found = [
        sum(f":{kind}" in s and s.endswith(".left") for s in sites) for kind in ("add", "matmul")
    ]
    assert found == [adds, products]


@each_model
def test_every_site_is_seen_in_training_mode_and_under_autocast(name):
    model, tx, params, state, forward, batch = calibrated(name)
    model.train()
    with torch.autocast("cpu", torch.bfloat16):
        grads, (_, seen) = grad(tx.wrap(mean_square(forward), state), has_aux=True)(params, batch)
    assert set(seen["quantize_activations"]) == set(state["quantize_activations"]["sites"])
    assert all(grad.isfinite().all() for grad in grads.values())
    assert (
        sum(bool(grads[weight].any()) for weight in sf.weights(model)) > len(sf.weights(model)) / 2
    )


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_model
def test_a_sweep_equals_its_members(name):
    _, tx, params, state, forward, batch = calibrated(name)
    step = hand_written(tx, mean_square(forward))
    both = optree.tree_map(lambda leaf: torch.stack([leaf, leaf * 0.5]), params)
    swept = vmap(step, (0, None, None))(both, state, batch)[2]
    alone = [step({n: p[member] for n, p in both.items()}, state, batch)[2] for member in (0, 1)]
    assert_near(swept, torch.stack(alone), 1e-3)


@pytest.mark.slow
@each_model
def test_a_step_is_one_graph_and_sees_the_same_sites(name):
    _, tx, params, state, forward, batch = calibrated(name)
    torch.compiler.reset()
    wrapped = tx.wrap(mean_square(forward), state)
    params = {name: leaf.requires_grad_() for name, leaf in params.items()}
    results = []
    for run in (wrapped, torch.compile(wrapped, fullgraph=True, backend="eager")):
        loss, (_, seen) = run(params, batch)
        results.append((seen, torch.autograd.grad(loss, list(params.values()), allow_unused=True)))
    assert_near(*results, 1e-3)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_gradient_checkpointing_is_refused():
    model, tx, params, state, forward, batch = calibrated("llama")
    model.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="checkpointing"):
        sf.make_step(mean_square(forward), tx, compile=False)(params, state, batch)


@pytest.mark.parametrize("dynamic", [None, "token"])
def test_a_layer_that_is_no_product_is_refused_at_its_first_call(dynamic):
    model = nn.Bilinear(4, 4, 4)
    params, tx = sf.params(model), sf.quantize("weight*", INT8, activations=INT8, dynamic=dynamic)
    run = tx.apply(lambda params, x: sf.call(model, params, {}, x, x), tx.init(params))
    with pytest.raises(ValueError, match=r"weight.* cannot be reached.*only the weights"):
        run(params, torch.randn(3, 4))


def test_an_embedding_is_quantized_on_request_and_has_no_input():
    model, make_batch, _ = tiny("bert")
    tx = sf.quantize(
        sf.weights(model, include=["*word_embeddings*", "*dense*"]), INT8, activations=INT8
    )
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[make_batch()]))
    table = small["bert.embeddings.word_embeddings.weight"]
    assert (table.grid["scale"].numel(), table.activations) == (48, {})

"""`make_step` on the real compiler. Each test compiles, so each checks several things."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch.func import functional_call

import sparsefn as sf
from sparsefn.torch_compat.compiler import missing_compiler
from sparsefn.training import passes, workspace
from tests.contract.catalogue import LINKS
from tests.contract.laws import through_a_file
from tests.support import (
    INT8,
    MODEL,
    WEIGHTS,
    assert_near,
    assert_same,
    batch,
    hand_written,
    loss_fn,
    memory,
    train,
)
from tests.training.test_step import checkpointed, normed

needs_compiler = pytest.mark.skipif(
    bool(missing_compiler(torch.device("cpu"))), reason="needs a C++ compiler"
)
pytestmark = pytest.mark.slow
BEST = "compiled" if torch.__version__ >= "2.13" else "compiled update"
needs_one_graph = pytest.mark.skipif(
    BEST != "compiled", reason="earlier compilers cannot trace the backward pass of a step"
)
TX = sf.chain(
    sf.clip_by_global_norm(0.5),
    sf.adamw(sf.schedules.warmup(sf.schedules.cosine(0.01, 9), 2)),
    sf.prune(WEIGHTS, 0.75, start=1, end=6, every=2),
    sf.quantize(WEIGHTS, INT8, activations=INT8, start=3),
)


@needs_compiler
@needs_one_graph
def test_one_graph_serves_a_whole_run_and_any_batch_size():
    step, start = sf.make_step(loss_fn, TX, donate=True), sf.params(MODEL)
    given, graphs = memory(start), counters["stats"]["unique_graphs"]
    params, state = train(TX, 8, start, step=step)
    assert (step.path, step.reason, memory(params)) == ("compiled", None, given)
    assert_near((params, state), train(TX, 8), 1e-4)
    assert_same(train(TX, 5, *through_a_file(train(TX, 3, step=step)), 3, step), (params, state))
    for rows in (5, 31):
        params, state, _ = step(params, state, *batch(rows=rows))
    assert counters["stats"]["unique_graphs"] == graphs + 1

    params["fc2.weight"][0, 0] = math.nan
    with pytest.raises(ValueError, match=r"'fc2\.weight' has NaN"):
        step(params, TX.init(params, step=5), *batch())


@needs_compiler
@needs_one_graph
def test_batchnorm_compiles_and_inputs_are_spared_without_donation():
    (model, loss_fn), tx = normed(), sf.chain(sf.sgd(0.1), sf.prune("*", 0.5))
    inputs = (sf.params(model), tx.init(sf.params(model)), sf.buffers(model), *batch())
    step = sf.make_step(loss_fn, tx, has_aux=True)
    result = step(*inputs)
    assert step.path == "compiled"
    assert not memory(result) & memory(inputs)
    assert_near(result, sf.make_step(loss_fn, tx, has_aux=True, compile=False)(*inputs))
    assert_same({**inputs[0], **inputs[2]}, model.state_dict())


@needs_compiler
@needs_one_graph
def test_convolutions_and_dropout_compile():
    model = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 2, 1)
    )
    tx, params, x = sf.sgd(0.1), sf.params(model), torch.randn(3, 1, 7, 7)

    def loss_fn(params, x):
        return functional_call(model, params, (x,)).view(len(x), -1).square().mean()

    step = sf.make_step(lambda p, x: (loss_fn(p, x), F.dropout(x)), tx, has_aux=True)
    after, _, (_, dropped) = step(params, tx.init(params), x)
    assert_near(after, hand_written(tx, loss_fn)(params, tx.init(params), x)[0])
    assert step.path == "compiled"
    assert 0 < int((dropped == 0).sum()) < x.numel()


@needs_compiler
@pytest.mark.parametrize("reentrant", [False, True])
@needs_one_graph
def test_gradient_checkpointing_is_right_in_one_graph(reentrant):
    tx = sf.chain(sf.sgd(0.5), sf.quantize(WEIGHTS, sf.formats.integer(3)))
    assert_near(train(tx, 4, step=sf.make_step(checkpointed(reentrant, 2), tx)), train(tx, 4))


@needs_compiler
@needs_one_graph
def test_a_transformer_compiles_once_for_all_sequence_lengths():
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8, max_position_embeddings=32
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    tx = sf.chain(sf.sgd(0.1), sf.prune(sf.weights(model), 0.5))

    def loss_fn(params, inputs):
        out = functional_call(model, params, (), {**inputs, "output_hidden_states": True})
        return out.logits.square().mean() + out.hidden_states[1].mean()

    step, params = sf.make_step(loss_fn, tx), sf.params(model)
    state, graphs = tx.init(params), counters["stats"]["unique_graphs"]
    for shape in [(3, 9), (3, 14), (2, 5)]:
        inputs = {
            "input_ids": torch.randint(20, shape),
            "attention_mask": torch.ones(shape).tril(2),
        }
        result = step(params, state, inputs)  # first, while the model has yet to set itself up
        assert_near(result, hand_written(tx, loss_fn)(params, state, inputs))
        params, state, _ = result
    assert (step.path, counters["stats"]["unique_graphs"]) == ("compiled", graphs + 1)


@needs_compiler
def test_a_model_that_cannot_be_traced_still_trains(caplog):
    def branching(params, x, y):
        return loss_fn(params, x, y) if x.sum() < 1e9 else x.sum()

    step = sf.make_step(branching, TX, donate=True)
    with caplog.at_level(logging.WARNING, "sparsefn"):
        assert_near(train(TX, 8, step=step), train(TX, 8), 1e-4)
    assert step.path == "compiled update"
    assert step.reason in caplog.text


def test_a_chain_that_cannot_be_traced_still_trains():
    def update(updates, state, params):
        return (
            {n: -u for n, u in updates.items()} if updates["fc1.bias"].any() else updates
        ), state

    tx = sf.Transform(lambda params: {}, update)
    step = sf.make_step(loss_fn, tx, donate=True)
    assert_near(train(tx, 2, step=step), (train(sf.sgd(1.0), 2)[0], {"custom": {}}))
    assert step.path == "eager"


def test_a_machine_with_no_compiler_still_trains():
    step = sf.make_step(loss_fn, TX, donate=True)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert_near(train(TX, 8, step=step), train(TX, 8))
    assert step.path == "eager"
    assert "C++ compiler" in step.reason


@needs_compiler
@pytest.mark.parametrize("compile", [False, True])
def test_donation_is_safe_for_half_precision_and_a_link_that_keeps_old_weights(compile):
    def kept(params):
        return {"w": params["w"], "copy": params["w"].clone(), "view": params["w"].view(5, 8)}

    keeper = sf.Transform(kept, lambda updates, state, params: (updates, kept(params)))
    tx, params = sf.chain(sf.adamw(1e-3), keeper), {"w": torch.ones(40, dtype=torch.bfloat16)}
    step = sf.make_step(lambda p: (p["w"].sum(), p), tx, has_aux=True, donate=True, compile=compile)
    state = tx.init(params)
    for _ in range(20):
        before = params["w"].clone()
        params, state, (_, aux) = step(params, state)
        assert_same((state["custom"], aux), (kept({"w": before}), {"w": before}))
    assert step.path == (BEST if compile else "eager")
    assert_same(params["w"], torch.full_like(before, 0.98))


@needs_compiler
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@needs_one_graph
def test_large_products_through_onednn_give_the_same_step(monkeypatch):
    monkeypatch.setattr(passes, "onednn_is_faster", lambda: True)
    model, tx = nn.Sequential(nn.Linear(400, 360), nn.Linear(360, 400, bias=False)), sf.sgd(0.1)

    def loss_fn(params, x):
        return functional_call(model, params, (x,)).square().mean()

    step, params = sf.make_step(loss_fn, tx), sf.params(model)
    for rows in (16, 3):
        inputs = params, tx.init(params), torch.randn(rows, 400)
        assert_near(step(*inputs), hand_written(tx, loss_fn)(*inputs))
    with torch.profiler.profile(acc_events=True) as profile:
        step(*inputs)
    assert [event.name for event in profile.events()].count("sparsefn::product") == 5


@needs_compiler
@pytest.mark.parametrize(
    "names",
    [
        ("scale_loss", "accumulate", "clip_by_unit_norm", "adam", "rigl", "quantize", "average"),
        ("during", "by_leaf", "freeze", "score obs", "score movement"),
        ("group_lasso", "during otherwise", "rewind", "sparse_evolution", "prune together"),
        ("skip_nonfinite", "offload", "straight_through", "prune blocks"),
    ],
    ids=lambda names: names[0],
)
def test_long_chains_compile_and_agree_with_the_hand_written_step(names):
    tx = sf.chain(*(LINKS[name] for name in names))
    step = sf.make_step(loss_fn, tx, donate=True)
    assert_near(train(tx, 12, step=step), train(tx, 12), 1e-3)
    assert step.path == BEST


@needs_compiler
@needs_one_graph
def test_large_buffers_are_used_again_but_never_one_that_was_returned(monkeypatch):
    monkeypatch.setattr(workspace, "_LARGE", 1)

    def with_aux(params, x, y):
        return loss_fn(params, x, y), 2 * params["fc1.weight"]

    tx = sf.chain(sf.sgd(0.1), sf.quantize(WEIGHTS, INT8))
    step = sf.make_step(with_aux, tx, has_aux=True, donate=True)
    params, state, (_, first) = step(sf.params(MODEL), tx.init(sf.params(MODEL)), *batch(0))
    copy, counts = first.clone(), []
    for index in range(1, 5):
        params, state = step(params, state, *batch(index))[:2]
        counts.append(sum(map(len, step._workspace.kept.values())))
    assert counts[0] == counts[-1] > 0
    assert_same(first, copy)
    assert_near((params, state), train(tx, 5), 1e-4)

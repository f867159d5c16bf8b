import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import sparsefn as sf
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
    mlp,
    train,
    zeros,
)

TX = sf.chain(
    sf.sgd(0.1, 0.9), sf.prune(WEIGHTS, 0.5, end=3), sf.quantize(WEIGHTS, INT8, activations=INT8)
)


def eager(loss_fn, tx, **options):
    return sf.make_step(loss_fn, tx, compile=False, **options)


def normed():
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))

    def loss_fn(params, buffers, x, y):
        out, buffers = sf.call(model, params, buffers, x)
        return (out - y).square().mean(), buffers

    return model, loss_fn


def test_donation_reuses_memory_and_spares_what_was_returned():
    step = eager(lambda p, *b: (loss_fn(p, *b), p["fc1.bias"]), TX, has_aux=True, donate=True)
    params = sf.params(MODEL)
    given = memory(params)
    params, _, (_, bias) = step(params, TX.init(params), *batch())
    assert memory(params) == given
    assert_same(bias, MODEL.fc1.bias.detach())


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "tx", [TX, sf.sgd(0.1), sf.chain(sf.accumulate(2), sf.adamw(0.1))], ids=repr
)
def test_what_was_donated_is_refused_everywhere(tx, steps_before, tmp_path):
    step = eager(loss_fn, tx, donate=True)
    old_params, old_state = train(tx, steps_before, step=step)
    copied = copy.deepcopy((old_params, old_state))
    params, state, _ = step(old_params, old_state, *batch())
    for use in (
        lambda: step(old_params, state, *batch()),
        lambda: step(params, old_state, *batch()),
        lambda: tx.init(dict(old_params)),
        lambda: sf.oneshot(tx, old_params),
        lambda: tx.view(old_params, state),
        lambda: sf.save(tmp_path / "best", {"params": old_params}),
        lambda: sf.save(tmp_path / "best", [old_state]),
        lambda: sf.load_into(mlp(), old_params),
        lambda: sf.call(MODEL, old_params, {}, batch()[0]),
        lambda: sf.dense(old_params),
        lambda: sf.finalize(tx, old_params, state, partial=True),
    ):
        with pytest.raises(ValueError, match="donated"):
            use()
    assert_same(step(*copied, *batch())[:2], (params, state))


def _replace_leaf(params, state):
    return {**params, "fc2.weight": torch.ones(4, 16)}, state


def _write_leaf(params, state):
    params["fc2.weight"].add_(1)
    return params, state


def _replace_data(params, state):
    params["fc2.weight"].data = torch.ones(4, 16)
    return params, state


def _replace_mask(params, state):
    state["prune"]["mask"]["fc2.weight"] = torch.eye(4, 16).bool()
    return params, state


@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("edit", [_replace_leaf, _write_leaf, _replace_data, _replace_mask])
def test_what_the_caller_changes_between_steps_is_masked(edit, donate):
    step = eager(loss_fn, TX, donate=donate)
    params, state = edit(*train(TX, 4, step=step))
    wanted = hand_written(TX)(params, state, *batch())[2]
    assert_near(step(params, state, *batch())[2], wanted)


def test_donating_one_tensor_twice_is_refused():
    params = {**sf.params(MODEL), "twin": None}
    params["twin"] = params["fc1.bias"]
    with pytest.raises(ValueError, match="share memory"):
        eager(loss_fn, TX, donate=True)(params, TX.init(params), *batch())


@pytest.mark.parametrize("parts", [2, 5, 99])
def test_accumulation_equals_the_whole_batch(parts):
    assert_near(train(TX, 4, step=eager(loss_fn, TX, accumulate=parts)), train(TX, 4))


def test_accumulation_joins_the_outputs():
    def with_aux(params, x, y):
        return loss_fn(params, x, y), {"rows": 2 * x, "count": (y > 0).sum()}

    params = sf.params(MODEL)
    outs = [
        eager(with_aux, TX, has_aux=True, accumulate=parts)(params, TX.init(params), *batch())[2]
        for parts in (1, 5)
    ]
    assert_near(*outs)


@pytest.mark.parametrize("parts", [1, 3])
def test_batchnorm_follows_an_ordinary_loop(parts):
    (model, loss_fn), tx, (x, y) = normed(), sf.sgd(0.1), batch()
    twin, params = copy.deepcopy(model), sf.params(model)
    step = eager(loss_fn, tx, has_aux=True, accumulate=parts)
    params, _, (_, buffers) = step(params, tx.init(params), sf.buffers(model), x, y)
    for xs, ys in zip(x.chunk(parts), y.chunk(parts), strict=True):
        ((twin(xs) - ys).square().mean() / parts).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_near({**params, **buffers}, twin.state_dict())


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, 1e-5, 0.1, True, True)])
def test_a_step_that_would_change_the_modules_buffers_is_refused(norm, compile):
    tx, params, before = sf.sgd(0.1), sf.params(norm), sf.buffers(norm)
    step = sf.make_step(lambda p, x: functional_call(norm, p, (x,)).sum(), tx, compile=compile)
    with pytest.raises(ValueError, match=r"sf\.call\(model, params, buffers, x\)"):
        step(params, tx.init(params), torch.randn(4, 3, 5))
    assert_same(sf.buffers(norm), before)


def checkpointed(reentrant, layer):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for index, part in enumerate(self):
                x = checkpoint(part, x, use_reentrant=reentrant) if index == layer else part(x)
            return x

    model = Checkpointed(OrderedDict(mlp().named_children()))
    return lambda params, x, y: (functional_call(model, params, (x,)) - y).square().mean()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [0, 2])
def test_eager_gradient_checkpointing_is_refused(reentrant, layer):
    with pytest.raises(ValueError, match="gradient checkpointing"):
        train(TX, 1, step=eager(checkpointed(reentrant, layer), TX))


def test_frozen_leaves_get_no_moments_and_no_updates_but_are_pruned():
    tx, start = sf.chain(sf.adamw(0.1), sf.prune(WEIGHTS, 0.5)), sf.params(MODEL)
    state = tx.init(start, trainable="fc2.*")
    params, state = train(tx, 3, start, state, step=eager(loss_fn, tx, trainable="fc2.*"))
    assert list(state["adamw"]["mean"]) == ["fc2.weight", "fc2.bias"]
    assert_same(params["fc1.weight"], sf.oneshot(tx, start)[0]["fc1.weight"])
    assert_same(params["fc1.bias"], start["fc1.bias"])
    assert zeros(params["fc2.bias"] - start["fc2.bias"]) == 0
    assert_same(eager(loss_fn, tx)(params, state, *batch())[0]["fc1.bias"], start["fc1.bias"])
    with pytest.raises(ValueError, match=r"no state for 'fc1\.weight'"):
        eager(loss_fn, tx, trainable="*")(params, state, *batch())


def test_autocast_goes_around_the_whole_step():
    result = train(TX, 3, step=eager(loss_fn, TX, autocast=torch.bfloat16))
    assert_near(result, train(TX, 3, step=torch.autocast("cpu", torch.bfloat16)(hand_written(TX))))
    assert not torch.equal(result[0]["fc1.bias"], train(TX, 3)[0]["fc1.bias"])


def test_dropout_resumes_with_the_generators_state(tmp_path):
    step = eager(lambda p, x, y: loss_fn(p, nn.functional.dropout(x), y), TX)
    sf.save(tmp_path / "run", (train(TX, 2, step=step), torch.get_rng_state()))
    run, generator = sf.load(tmp_path / "run")
    straight = train(TX, 2, *run, step=step)
    torch.set_rng_state(generator)
    assert_same(train(TX, 2, *run, step=step), straight)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda p: p["fc1.bias"], r"scalar tensor, not shape \(16,\)"),
        (lambda p: (p["fc1.bias"].sum(), 1), "has_aux=True"),
        (lambda p: torch.ones(()), "does not depend on"),
        (lambda p: MODEL(torch.ones(8)).sum(), "does not depend on"),
    ],
)
def test_a_loss_that_cannot_train_is_refused(fn, message):
    tx, params = sf.sgd(0.1), sf.params(MODEL)
    with pytest.raises(ValueError, match=message):
        sf.make_step(fn, tx)(params, tx.init(params))


def test_a_step_that_writes_to_any_buffer_is_refused_but_its_own_scratch_is_not():
    model, tx = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4)), sf.sgd(0.1)
    params, before = sf.params(model), sf.buffers(model)
    for compile in (False, True):
        step = sf.make_step(lambda p, x: functional_call(model, p, (x,)).sum(), tx, compile=compile)
        with pytest.raises(ValueError, match="did not make"):
            step(params, tx.init(params), torch.ones(8))
    assert_same(sf.buffers(model), before)

    def with_scratch(params, x, y):
        index = x.max(1).indices
        index += 1
        return loss_fn(params, x, y) + 0 * index.sum()

    assert_same(train(tx, 1, step=eager(with_scratch, tx)), train(tx, 1, step=eager(loss_fn, tx)))


def test_accumulation_cuts_mappings_and_lists_and_spares_what_is_shared():
    def loss_fn(params, table, inputs, scales):
        rows = functional_call(MODEL, params, (inputs["x"] * inputs["t"],)).square().mean(1)
        return (rows * torch.tensor(scales)).mean() * table.sum()

    params = sf.params(MODEL)
    inputs = (
        params,
        TX.init(params),
        torch.rand(12),
        {"x": batch()[0], "t": torch.tensor(2.0)},
        [*range(12)],
    )
    assert_near(eager(loss_fn, TX, accumulate=3, shared=(0,))(*inputs), eager(loss_fn, TX)(*inputs))
    with pytest.raises(ValueError, match=r"'batch\[0\]': 5.*shared="):
        eager(loss_fn, TX, accumulate=3)(*inputs[:2], torch.ones(5), *inputs[3:])


def test_unpruned_parameters_meet_the_mask_before_the_forward_pass():
    params = sf.params(MODEL)
    state = train(TX, 3)[1]
    assert_near(
        eager(loss_fn, TX)(params, state, *batch()), hand_written(TX)(params, state, *batch())
    )


def test_a_chain_that_could_not_train_is_refused():
    with pytest.raises(ValueError, match="has no optimizer"):
        sf.make_step(loss_fn, sf.prune(WEIGHTS, 0.5))
    with pytest.raises(ValueError, match="scale_loss"):
        sf.make_step(loss_fn, TX, autocast=torch.float16)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layer", [0, 2])
def test_wrap_under_plain_autograd_refuses_checkpointing(reentrant, layer):
    params = {name: leaf.requires_grad_() for name, leaf in sf.params(MODEL).items()}
    with pytest.raises(ValueError, match="gradient checkpointing"):
        TX.wrap(checkpointed(reentrant, layer), TX.init(params))(params, *batch())

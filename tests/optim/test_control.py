import dataclasses
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.func import grad

import sparsefn as sf
from sparsefn.core.link import Link
from tests.support import (
    INT8,
    MODEL,
    WEIGHTS,
    assert_near,
    batch,
    hand_written,
    loss_fn,
    train,
    zeros,
)

REST = sf.chain(
    sf.adamw(sf.schedules.linear(0.05, 0.0, 6)),
    sf.prune(WEIGHTS, 0.5, end=3, every=1, score=sf.scores.movement()),
    sf.quantize(WEIGHTS, INT8, activations=INT8),
)


def run(tx, batches):
    params = sf.params(MODEL)
    state, step = tx.init(params), hand_written(tx)
    for each in batches:
        params, state, _ = step(params, state, *each)
    return params, state


def values(tx, steps, start=0.0):
    """A scalar weight after each update, under a gradient of one."""
    params, seen = {"w": torch.tensor(start)}, []
    state = tx.init(params)
    for _ in range(steps):
        updates, state = tx.update({"w": torch.tensor(1.0)}, state, params)
        params = sf.apply_updates(params, updates)
        seen.append(params["w"].item())
    return seen


def test_accumulated_micro_batches_equal_whole_batches():
    pieces = [
        piece for at in range(4) for piece in zip(*(t.chunk(3) for t in batch(at)), strict=True)
    ]
    params, state = run(sf.chain(sf.accumulate(3), REST), pieces)
    del state["accumulate"]
    assert_near((params, state), train(REST, 4))


@pytest.mark.parametrize("gate", [sf.skip_nonfinite(), sf.scale_loss(8.0)])
def test_a_skipped_step_leaves_no_trace_and_the_target_is_reached(gate):
    poisoned = batch(1)[0], batch(1)[1] * math.inf
    tx = sf.chain(gate, REST)
    params, state = run(tx, [batch(0), poisoned, batch(1), batch(2)])
    assert_near((params, {key: state[key] for key in REST.links}), train(REST, 3))
    assert (sf.metrics(tx, state)["skipped"], zeros(params["fc1.weight"])) == (1, 64)


def test_the_loss_scale_follows_torchs_grad_scaler():
    tx, w = sf.chain(sf.scale_loss(4.0, every=2), sf.sgd(0.1)), torch.ones(1)
    state, reference = tx.init(w), torch.nn.Parameter(w.clone())
    optimizer, scaler = (
        torch.optim.SGD([reference], 0.1),
        torch.amp.GradScaler("cpu", 4.0, growth_interval=2),
    )
    step = hand_written(tx, lambda w, x: (w * x).sum())
    for x in [1, 2, 3, math.inf, math.nan, 1, 2, 3, 4]:
        w, state, _ = step(w, state, x)
        optimizer.zero_grad()
        scaler.scale((reference * x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert sf.metrics(tx, state)["scale"] == scaler.get_scale()
        assert_near(w, reference.detach())


def test_loss_scaling_rescues_float16_gradients():
    tx = sf.chain(sf.scale_loss(), sf.sgd(1e5))
    step = sf.make_step(lambda *a: 1e-7 * loss_fn(*a), tx, autocast=torch.float16, compile=False)
    assert_near(train(tx, 1, step=step)[0], train(sf.sgd(1e-2), 1)[0], 1e-4)


@pytest.mark.parametrize(
    "links",
    [
        (sf.sgd(0.1), sf.accumulate(2)),
        (sf.clip_by_global_norm(1.0), sf.scale_loss()),
        (sf.freeze("*"), sf.adamw(0.1)),
        (sf.average(), sf.prune("*", 0.5)),
        (sf.prune("*", 0.5), sf.by_leaf({"*": sf.sgd(0.1)})),
    ],
)
def test_a_wrong_order_is_refused(links):
    with pytest.raises(ValueError, match="The right order"):
        sf.chain(*links)


def test_each_leaf_gets_its_own_chain():
    params = sf.params(MODEL)
    grads = grad(loss_fn)(params, *batch())
    tx = sf.by_leaf({"fc1.bias": None, "fc1.*": sf.sgd(2.0), "*": sf.adam(0.5, eps=0)})
    updates, state = tx.update(grads, tx.init(params), params)
    assert updates["fc1.bias"] is None
    assert_near(updates["fc1.weight"], -2 * grads["fc1.weight"])
    assert_near(updates["fc2.bias"], -0.5 * grads["fc2.bias"].sign())
    assert list(state["by_leaf"]["2"]["adam"]["mean"]) == ["fc2.weight", "fc2.bias"]


def test_routing_that_would_misbehave_is_refused():
    with pytest.raises(ValueError, match=r"no value for 'fc2\.weight'"):
        sf.by_leaf({"fc1.*": sf.sgd(0.1)}).init(sf.params(MODEL))
    with pytest.raises(ValueError, match="optimizer for some leaves only"):
        sf.by_leaf({"fc1.*": sf.sgd(0.1), "*": sf.clip_by_global_norm(1.0)})
    with pytest.raises(ValueError, match="cannot hold prune"):
        sf.during(sf.prune("*", 0.5), 3)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (sf.during(sf.sgd(1.0), 1, 3), [0, -1, -2, -2]),
        (sf.during(sf.sgd(1.0), 1, 3, otherwise=sf.sgd(10.0)), [-10, -11, -12, -22]),
        (sf.during(sf.sgd(sf.schedules.linear(4.0, 0.0, 4)), 2), [0, 0, -4, -7]),
        (sf.chain(sf.during(sf.clip_by_global_norm(0.5), 2, 3), sf.sgd(1.0)), [-1, -2, -2.5, -3.5]),
        (sf.chain(sf.sgd(1.0), sf.freeze("w", 1, 3)), [-1, -1, -1, -2]),
        (sf.chain(sf.sgd(1.0), sf.assign("w", 5.0, 1, 2)), [-1, 5, 4, 3]),
        (sf.chain(sf.sgd(1.0), sf.assign("w", sf.schedules.linear(0.0, 8.0, 2), 1)), [-1, 4, 8, 8]),
    ],
)
def test_timed_links(tx, expected):
    assert values(tx, 4) == expected


def test_an_assigned_value_is_exact():
    assert values(sf.assign("w", 0.001), 1, start=1234.5) == [torch.tensor(0.001).item()]


def test_the_average_equals_torchs_and_stays_sparse():
    tx = sf.chain(sf.adamw(0.05), sf.prune(WEIGHTS, 0.5, end=4, every=2), sf.average(0.8))
    params, follow = sf.params(MODEL), torch.optim.swa_utils.get_ema_avg_fn(0.8)
    state, expected = tx.init(params), None
    for index in range(6):
        params, state = train(tx, 1, params, state, index)
        expected = {n: follow(expected[n], p, index) if expected else p for n, p in params.items()}
    mean = sf.averaged(params, state)
    assert_near(mean, {name: leaf * (params[name] != 0) for name, leaf in expected.items()})
    assert sf.sparsity(sf.finalize(tx, mean, state)) == 0.5


def test_offloaded_state_stays_on_the_cpu_beside_parameters_elsewhere():
    tx = sf.offload(sf.adamw(0.1))
    with FakeTensorMode():
        params = {"w": torch.empty(4, 4, device="meta")}
        updates, state = tx.update(params, tx.init(params), params)
    assert (updates["w"].device.type, state["offload"]["adamw"]["mean"]["w"].device.type) == (
        "meta",
        "cpu",
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offloading_from_a_gpu_changes_no_result():
    tx, params = sf.offload(sf.adamw(0.1)), {n: p.cuda() for n, p in sf.params(MODEL).items()}
    step = hand_written(tx, lambda p, x, y: loss_fn(p, x.cuda(), y.cuda()))
    params, state = train(tx, 3, params, step=step)
    assert state["offload"]["adamw"]["mean"]["fc1.bias"].is_cpu
    assert_near({n: p.cpu() for n, p in params.items()}, train(sf.adamw(0.1), 3)[0], 1e-3)


def test_metrics_are_plain_numbers():
    tx = sf.chain(
        sf.sgd(sf.schedules.linear(0.4, 0.0, 4)),
        sf.prune(WEIGHTS, {"fc1.*": 1.0, "*": 0.25}, end=4, every=1, ramp=sf.ramps.linear()),
        sf.prune("fc2.*", 0.5, start=9),
    )
    found = sf.metrics(tx, train(tx, 2)[1])
    first = {
        "step": 2,
        "learning_rate": 0.2,
        "target_sparsity": 0.375,
        "sparsity": 0.375,
        "churn": 0.1875,
    }
    second = dict.fromkeys(["prune_1/target_sparsity", "prune_1/sparsity", "prune_1/churn"], 0)
    assert found == pytest.approx({**first, **second})
    assert {type(value) for value in found.values()} == {int, float}


def test_choices_are_listed_with_wildcards():
    assert sf.available("scores", "snip*", "*fac") == ["mfac", "snip", "snip_momentum"]
    assert sf.available("formats", "*fp4") == ["mxfp4", "nvfp4"]
    with pytest.raises(ValueError, match="'optimizers'"):
        sf.available("optimisers")


def test_assign_holds_an_infinity_and_refuses_what_does_not_fit():
    assert values(sf.assign("w", -math.inf), 2) == [-math.inf] * 2
    for leaf, value in [(torch.ones(3), torch.ones(2)), (torch.arange(3), 1.0)]:
        with pytest.raises(ValueError, match=r"'w', a torch.* cannot take"):
            sf.assign("w", value).init({"w": leaf})


def test_metrics_keep_their_keys_under_routing():
    tx = sf.during(sf.by_leaf({"fc1.*": sf.sgd(0.1), "*": sf.sgd(0.2)}), 2)
    assert [sf.metrics(tx, train(tx, steps)[1]) for steps in (1, 2)] == [
        {"step": 1, "learning_rate": 0, "1/learning_rate": 0},
        {"step": 2, "learning_rate": 0.1, "1/learning_rate": 0.2},
    ]


@pytest.mark.parametrize("wrap", [sf.during, sf.offload, lambda tx: sf.by_leaf({"*": tx})])
@pytest.mark.parametrize("hook", [f.name for f in dataclasses.fields(Link) if f.default is None])
def test_a_wrapper_has_every_hook_of_its_link_or_refuses_it(wrap, hook):
    link = sf.Transform(lambda params: {}, lambda u, s, p: (u, s), **{hook: lambda *args: None})
    try:
        (wrapper,) = wrap(link).links.values()
    except ValueError as refusal:
        assert f"through '{hook}'" in str(refusal)  # noqa: PT017
    else:
        assert hook in wrapper.hooks


def test_during_replaces_the_loss_only_in_its_range():
    double = sf.Transform(lambda p: {}, lambda u, s, p: (u, s), loss=lambda loss, *_: 2 * loss)
    tx, params = sf.during(double, 1, 2), {"w": torch.ones(())}
    losses = [tx.wrap(lambda p: p["w"], tx.init(params, step=n))(params)[0] for n in range(3)]
    assert losses == [1, 2, 1]

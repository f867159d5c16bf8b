import pytest
import torch
from torch.func import grad, vmap

import sparsefn as sf
from tests.support import MODEL, assert_near, assert_same, batch, loss_fn, train


def stepped(tx, params, grads, state=None):
    state = state or tx.init(params)
    for each in grads:
        updates, state = tx.update(each, state, params)
        params = sf.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (sf.sgd, torch.optim.SGD, {}),
        (sf.sgd, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (sf.sgd, torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (sf.adam, torch.optim.Adam, {}),
        (sf.adam, torch.optim.Adam, {"weight_decay": 0.3}),
        (sf.adamw, torch.optim.AdamW, {}),
        (sf.adamw, torch.optim.AdamW, {"betas": (0.3, 0.9), "eps": 1e-3, "weight_decay": 0.2}),
    ],
)
def test_equal_to_torch_optim_under_a_schedule(ours, theirs, options, dtype):
    start, *grads = torch.randn(13, 5, 3, dtype=dtype)
    reference = torch.nn.Parameter(start.clone())
    optimizer = theirs([reference], lr=0.1, **options)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    for each in grads:
        reference.grad = each.clone()
        optimizer.step()
        scheduler.step()
    result = stepped(ours(sf.schedules.cosine(0.1, 12), **options), start, grads)
    assert_near(result, reference.detach(), 1e-12 if dtype == torch.float64 else 1e-5)


def test_a_later_start_moves_the_schedule_and_not_the_bias_correction():
    tx, w = sf.adamw(sf.schedules.linear(1.0, 0.0, 100), weight_decay=0), torch.zeros(2)
    result = stepped(tx, w, [torch.tensor([3.0, -0.01])], tx.init(w, step=75))
    assert_near(result, torch.tensor([-0.25, 0.25]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tx", [sf.adamw(1e-4), sf.sgd(1e-4)])
def test_half_precision_weights_near_one_train(tx, dtype):
    result = stepped(tx, torch.ones(4, dtype=dtype), torch.ones(300, 4, dtype=dtype))
    assert_same(result, stepped(tx, torch.ones(4), torch.ones(300, 4)).to(dtype))
    assert (result < 0.98).all()


def test_an_edited_half_precision_weight_is_not_pulled_back():
    tx, w = sf.sgd(0.0), torch.ones(2, dtype=torch.bfloat16)
    assert_same(stepped(tx, 3 * w, [w], tx.init(w)), 3 * w)


def test_learning_rates_sweep_under_vmap():
    rates = torch.tensor([0.001, 0.03])
    swept = vmap(lambda rate: train(sf.adamw(sf.schedules.cosine(rate, 9)), 3)[0])(rates)
    for index, rate in enumerate(rates.tolist()):
        alone = train(sf.adamw(sf.schedules.cosine(rate, 9)), 3)[0]
        assert_near({name: leaf[index] for name, leaf in swept.items()}, alone)


def test_the_gradient_through_steps_matches_finite_differences():
    def final_loss(rate):
        params = {name: leaf.double() for name, leaf in sf.params(MODEL).items()}
        params["unused"] = torch.ones(2, dtype=torch.float64)
        tx = sf.chain(sf.clip_by_global_norm(0.1), sf.adamw(rate), sf.prune("*", 0.5))
        state, (x, y) = tx.init(params), batch()
        for _ in range(3):
            updates, state = tx.update(grad(loss_fn)(params, x.double(), y), state, params)
            params = sf.apply_updates(params, updates)
        return loss_fn(params, x.double(), y) + params["unused"].sum()

    rate = torch.tensor(0.01, dtype=torch.float64)
    assert_near(grad(final_loss)(rate), (final_loss(rate + 1e-7) - final_loss(rate - 1e-7)) / 2e-7)


def test_settings_by_selector_equal_parameter_groups():
    params = sf.params(MODEL)
    grads = [{name: torch.randn_like(leaf) for name, leaf in params.items()} for _ in range(4)]
    reference = {name: torch.nn.Parameter(leaf.clone()) for name, leaf in params.items()}
    optimizer = torch.optim.AdamW(
        {
            "params": [leaf],
            "lr": 0.1 if "fc2" in name else 0.01,
            "weight_decay": 0.5 * ("weight" in name),
        }
        for name, leaf in reference.items()
    )
    for each in grads:
        for name, leaf in reference.items():
            leaf.grad = each[name]
        optimizer.step()
    tx = sf.adamw({"fc2.*": 0.1, "*": 0.01}, weight_decay={sf.weights(MODEL): 0.5, "*": 0.0})
    assert_near(stepped(tx, params, grads), reference)


def test_any_setting_may_be_a_schedule_and_be_swept():
    def run(beta):
        tx = sf.adamw(
            0.1, (sf.schedules.linear(beta, 0.5, 3), 0.99), eps=sf.schedules.constant(beta)
        )
        return train(tx, 3)[0]["fc1.bias"]

    assert_near(vmap(run)(torch.tensor([0.9, 0.1])), torch.stack([run(0.9), run(0.1)]))
    assert not torch.allclose(run(0.9), run(0.1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -3.0, 0.0])
def test_stochastic_rounding_is_unbiased_and_keeps_no_copy(dtype, start):
    tx, w = sf.sgd(1e-4, stochastic_rounding=True), torch.full((20_000,), start, dtype=dtype)
    result = stepped(tx, w, torch.ones(20, 20_000, dtype=dtype))
    assert float(result.double().mean()) == pytest.approx(start - 2e-3, abs=1.5e-4)
    assert "master" not in tx.init(w)["sgd"]


@pytest.mark.parametrize(
    "make",
    [lambda: sf.adamw(-1), lambda: sf.adamw(1, (0.9, 1)), lambda: sf.sgd(1, nesterov=True)],
)
def test_senseless_settings_are_refused(make):
    with pytest.raises(ValueError, match=r"must be|needs"):
        make()

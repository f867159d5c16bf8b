import math

import pytest
import torch

import sparsefn as sf

PARAMS = {"w": torch.ones(2, 2), "b": torch.ones(2)}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: sf.sgd(math.inf), "learning_rate"),
        (lambda: sf.sgd(torch.tensor(math.nan)), "learning_rate"),
        (lambda: sf.sgd({"b": torch.tensor(-0.1), "*": 0.1}), "learning_rate"),
        (lambda: sf.adamw(0.1, weight_decay=math.inf), "weight_decay"),
        (lambda: sf.adamw(0.1, 0.9), "betas"),
        (lambda: sf.average(torch.tensor(1.5)), "decay"),
        (lambda: sf.scale_loss(math.inf), "initial"),
        (lambda: sf.clip_by_unit_norm(0.1, eps=math.nan), "eps"),
        (lambda: sf.normalize_gradients(eps=-1.0), "eps"),
        (lambda: sf.schedules.cosine(math.nan, 10), "start"),
        (lambda: sf.schedules.linear(1.0, math.inf, 10), "end"),
        (lambda: sf.schedules.multi_step(1.0, [1], math.nan), "factor"),
        (lambda: sf.losses.sharpness_aware(torch.sum, -0.05), "radius"),
        (lambda: sf.Layout(stack=0), "stack"),
        (lambda: sf.Weights(PARAMS), "'w' has a Tensor"),
    ],
)
def test_a_senseless_setting_is_refused_by_name(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@pytest.mark.parametrize("schedule", [lambda step: math.nan, lambda step: step**-0.5])
def test_a_schedule_that_is_not_finite_is_refused_before_it_reaches_the_weights(schedule):
    tx = sf.adamw(schedule)
    with pytest.raises(ValueError, match="schedule of learning_rate"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


def test_the_average_of_other_parameters_is_refused():
    state = sf.chain(sf.sgd(0.1), sf.average()).init(PARAMS)
    with pytest.raises(ValueError, match=r"lacks 'model\.w'"):
        sf.averaged({"model": PARAMS}, state)


def test_before_any_update_the_average_is_the_parameters_as_they_are_now():
    state = sf.chain(sf.sgd(0.1), sf.average()).init(PARAMS)
    edited = {name: 3 * leaf for name, leaf in PARAMS.items()}
    mean = sf.averaged(edited, state)
    assert torch.equal(mean["w"], edited["w"])
    assert mean["w"].data_ptr() != edited["w"].data_ptr()


def test_the_average_after_a_solver_is_the_solved_weights():
    model = torch.nn.Linear(8, 4)
    tx = sf.chain(sf.prune(sf.weights(model), 0.5), sf.average())
    params, state = sf.oneshot(
        tx,
        sf.params(model),
        model=model,
        batches=[torch.randn(32, 8)],
        solver=sf.solvers.sparsegpt(),
    )
    assert torch.equal(sf.averaged(params, state)["weight"], params["weight"])


def test_a_torchopt_optimizer_leaves_frozen_leaves_alone():
    tx = sf.from_torchopt(pytest.importorskip("torchopt").adamw(0.1))
    step = sf.make_step(lambda params: params["w"].sum() + params["b"].sum(), tx, compile=False)
    params, _, _ = step(PARAMS, tx.init(PARAMS, trainable="w"))
    assert torch.equal(params["b"], PARAMS["b"])
    assert (params["w"] < 1).all()

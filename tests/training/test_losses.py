import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad

import sparsefn as sf
from tests.support import INT8, MODEL, assert_near, assert_same, batch, hand_written, loss_fn, train
from tests.training.test_step import normed

L = sf.losses


def test_distillation_equals_torchs_kl_over_the_masked_positions():
    student, teacher = torch.randn(2, 3, 4, 7)
    mask = torch.rand(3, 4) > 0.4
    ours, theirs = (student[mask] / 3).log_softmax(-1), (teacher[mask] / 3).softmax(-1)
    assert_near(
        L.distillation(student, teacher, 3.0, mask=mask),
        9 * F.kl_div(ours, theirs, reduction="batchmean"),
    )
    assert not grad(lambda t: L.distillation(student, t) + 0 * t.sum())(teacher).any()


def test_a_class_that_both_rule_out_adds_nothing():
    student, teacher = torch.randn(2, 3, 5).index_fill(2, torch.tensor([0]), -math.inf)
    assert_near(L.distillation(student, teacher), L.distillation(student[:, 1:], teacher[:, 1:]))
    assert grad(L.distillation)(student, teacher).isfinite().all()


def test_layer_outputs_are_captured_and_compared():
    forward = sf.losses.layer_outputs(lambda params, x: sf.call(MODEL, params, {}, x)[0], "*")
    x, params = batch()[0], sf.params(MODEL)
    out, teacher = forward(params, x)
    assert_near(teacher, {"fc1.weight": MODEL.fc1(x), "fc2.weight": out})
    _, student = forward({name: 2 * leaf for name, leaf in params.items()}, x)
    errors = torch.stack([F.mse_loss(student[name], teacher[name]) for name in teacher])
    sizes = torch.stack([leaf.square().mean() for leaf in teacher.values()])
    assert_near(L.layer_distillation(student, teacher, normalize=False), errors.mean())
    assert_near(L.layer_distillation(student, teacher), (errors / sizes).mean())
    with pytest.raises(ValueError, match=r"lacks 'fc2\.weight'"):
        L.layer_distillation({"fc1.weight": student["fc1.weight"]}, teacher)


def test_layer_outputs_work_inside_a_quantized_step():
    forward = sf.losses.layer_outputs(lambda params, x: sf.call(MODEL, params, {}, x)[0], "fc2.*")
    tx = sf.chain(sf.sgd(0.1), sf.quantize("*", INT8, activations=INT8))
    step = hand_written(tx, lambda p, x, y: F.mse_loss(forward(p, x)[1]["fc2.weight"], y))
    assert_near(train(tx, 3, step=step), train(tx, 3))


def test_entropy_mcmc_pulls_the_trees_together_under_fresh_unit_noise():
    first, second = torch.randn(2, 50_000, dtype=torch.float64)

    def noise(step):
        options = {"examples": 100, "learning_rate": 0.5, "eta": 0.01, "temperature": 4.0}
        slopes = grad(lambda a, b: L.entropy_mcmc(a, b, step=step, **options), (0, 1))(
            first, second
        )
        pull = (first - second) / (0.01 * 100)
        return [(slopes[0] - pull) / 0.4, (slopes[1] + pull) / 0.4]

    draws = torch.stack(noise(0) + noise(1))
    assert_near(draws.cov(), torch.eye(4, dtype=torch.float64), 0.02)
    assert draws.mean().abs() < 0.01
    assert draws.pow(4).mean() == pytest.approx(3, abs=0.1)
    assert_same(noise(1), noise(torch.tensor(1)))


@pytest.mark.parametrize("compile", [False, True])
def test_sharpness_aware_steps_uphill_and_updates_batchnorm_once(compile):
    (model, loss_fn), tx = normed(), sf.sgd(1.0)
    params, buffers = sf.params(model), sf.buffers(model)
    slopes, once = grad(loss_fn, has_aux=True)(params, buffers, *batch())
    uphill = {n: p + 0.5 * slopes[n] / sf.analysis.global_norm(slopes) for n, p in params.items()}
    expected, _ = grad(loss_fn, has_aux=True)(uphill, copy.deepcopy(buffers), *batch())
    step = sf.make_step(
        L.sharpness_aware(loss_fn, 0.5, has_aux=True), tx, has_aux=True, compile=compile
    )
    after, _, (_, returned) = step(params, tx.init(params), buffers, *batch())
    assert_near((after, returned), ({n: p - expected[n] for n, p in params.items()}, once))


def test_sharpness_aware_with_no_radius_is_the_plain_loss_under_activation_quantization():
    tx = sf.chain(sf.sgd(0.1), sf.quantize("*", INT8, activations=INT8))
    assert_near(train(tx, 3, step=hand_written(tx, L.sharpness_aware(loss_fn, 0.0))), train(tx, 3))


def test_what_is_masked_out_cannot_poison_the_gradient():
    student, teacher = torch.randn(2, 3, 5)
    teacher[2] = -math.inf
    slope = grad(lambda s: L.distillation(s, teacher, mask=torch.tensor([1, 1, 0])))(student)
    assert_near(slope, grad(lambda s: L.distillation(s[:2], teacher[:2]))(student))


def test_sharpness_aware_leaves_frozen_leaves_where_they_are():
    params, tx = {"a": torch.tensor(3.0), "b": torch.tensor(1.0)}, sf.sgd(1.0)
    sharp = L.sharpness_aware(lambda p: (p["a"] * p["b"]).square(), 0.5)
    after, _, _ = sf.make_step(sharp, tx, trainable="b", compile=False)(params, tx.init(params))
    assert after["b"] == 1 - 2 * 9 * 1.5


@pytest.mark.parametrize("term", [L.distillation, L.layer_distillation])
@pytest.mark.parametrize("side", [0, 1])
def test_nan_at_a_masked_position_reaches_no_gradient(term, side):
    pair, mask = torch.randn(2, 2, 3, 4), torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    expected = torch.zeros(2, 3, 4)
    expected[mask] = grad(term)(pair[0][mask], pair[1][mask])
    pair[side][~mask] = math.nan
    assert_near(grad(term)(*pair, mask=mask), expected)

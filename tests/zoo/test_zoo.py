"""Each model of the zoo through one-shot W8A8, training and shrinking."""

import pytest

import sparsefn as sf
from tests.zoo import vision
from tests.zoo.models import ZOO, applied, build, called, called_on, compressed, errors, trained

pytestmark = pytest.mark.slow
MOST_ERROR = 0.15  # random BatchNorm networks amplify rounding. Another input changes far more


def assert_w8a8(model, small):
    weights = sf.weights(model)
    assert all(small[name].format.name == "int8" for name in weights)
    assert sum("input" in small[name].activations for name in weights) >= 0.6 * len(weights)


@pytest.mark.parametrize("name", ZOO)
def test_w8a8_in_one_shot(name):
    model, batch = build(ZOO[name])
    small, given = compressed(model, batch), batch(5)
    assert_w8a8(model, small)
    assert 0 < max(errors(applied(model, small, given), called(model, given))) < MOST_ERROR
    assert max(errors(called(model, batch(5)), called(model, given))) > 2 * MOST_ERROR


@pytest.mark.parametrize("name", ZOO)
def test_w8a8_in_three_steps_of_training(name):
    model, batch = build(ZOO[name])
    (small, params, buffers), given = trained(model, batch), batch(5)
    assert_w8a8(model, small)
    moved = [not params[n].equal(model.get_parameter(n)) for n in sf.weights(model)]
    assert sum(moved) > len(moved) / 2  # DETR freezes its backbone
    exact = called_on(params, buffers, model, given)[0]
    assert 0 < max(errors(applied(model, small, given), exact)) < MOST_ERROR


@pytest.mark.parametrize(
    "make", [*ZOO.values(), vision.retinanet_detections], ids=lambda f: f.__name__
)
def test_every_group_of_channels_shrinks(make):
    model, batch = build(make)
    groups, given = sf.channels(model, batch(1)), batch(3)
    tx = sf.prune(groups, 0.5)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[batch(8)]))
    narrow = sf.shrink(model, small, groups)
    assert all(narrow.get_parameter(n).numel() < small[n].shape.numel() for n in groups.groups)
    assert max(errors(called(narrow, given), applied(model, small, given))) < 1e-4

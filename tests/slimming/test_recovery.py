"""`sf.recover`."""

import itertools

import pytest
import torch

import sparsefn as sf
from sparsefn.slimming import recovery
from tests.families import tiny
from tests.slimming.models import error, residual_network, vectors

TEACHER = residual_network([2, 1, 2])


def student():
    return sf.drop_layers(TEACHER, "1.1")


def test_a_recovery_comes_closer_on_other_data_and_changes_neither_model():
    model, x = student(), vectors(1, seed=1)[0]
    before = sf.params(model), sf.params(TEACHER)
    options = {"seconds": None, "steps": 60, "learning_rate": 0.02}
    result, again = (sf.recover(model, TEACHER, vectors(), **options) for _ in range(2))
    assert error(result.model, TEACHER, x) < 0.5 * error(model, TEACHER, x)
    assert (result.steps, result.after) == (60, again.after)
    torch.testing.assert_close((sf.params(model), sf.params(TEACHER)), before, rtol=0, atol=0)


def test_training_that_only_harms_returns_the_weights_that_were_given():
    model = student()
    result = sf.recover(model, TEACHER, vectors(), seconds=None, steps=12, learning_rate=1e4)
    assert result.after == result.before
    torch.testing.assert_close(sf.params(result.model), sf.params(model), rtol=0, atol=0)


def test_it_ends_within_its_time_on_a_clock_that_counts_calls(monkeypatch):
    model, calls = student(), itertools.count(1)
    now = [0]
    model.register_forward_hook(lambda *_: now.__setitem__(0, next(calls)))
    monkeypatch.setattr(recovery.time, "monotonic", lambda: now[0])
    result = sf.recover(model, TEACHER, vectors(), seconds=50)
    assert 35 < result.steps < now[0] <= 50


def test_pruned_weights_stay_zero_and_frozen_ones_stay():
    model = student()
    model[0].weight.data[:, ::2] = 0
    model[2].weight.requires_grad_(False)
    result = sf.recover(model, TEACHER, vectors(), seconds=None, steps=12).model
    assert torch.equal(result[0].weight == 0, model[0].weight == 0)
    assert not torch.equal(result[0].weight, model[0].weight)
    assert torch.equal(result[2].weight, model[2].weight)


def test_a_language_model_in_half_precision_recovers_on_its_own_text(monkeypatch):
    monkeypatch.setattr(recovery, "_OWN_TOKENS", 1024)
    teacher = tiny("llama")
    result = sf.recover(sf.drop_layers(teacher, "*.layers.1"), teacher, steps=6, learning_rate=0.01)
    assert result.after < result.before
    assert {leaf.dtype for leaf in result.model.parameters()} == {torch.bfloat16}


def test_what_cannot_be_checked_or_compared_is_refused():
    with pytest.raises(ValueError, match="two batches or more"):
        sf.recover(student(), TEACHER, vectors(1))
    with pytest.raises(ValueError, match="needs batches"):
        sf.recover(student(), TEACHER)
    with pytest.raises(ValueError, match="the model that it was made from"):
        sf.recover(student()[:2], TEACHER, vectors(2))

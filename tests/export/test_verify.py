"""The bound that every export is held to, and the search for the parts that break it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sparsefn as sf
from sparsefn.export.verify import Reference, blamed, with_margin


def reference(exact, applied):
    return Reference({"y": exact}, {"y": applied})


def test_an_export_may_add_a_quarter_to_the_error_and_no_more():
    exact, error = torch.randn(64), 0.1 * torch.randn(64)
    allowed = 1.25 + 0.002 * exact.norm() / error.norm()
    bound = reference(exact, exact + error)
    assert bound.excess({"y": exact - allowed * error}) == pytest.approx(1, abs=1e-4)
    bound.require({"y": exact + 1.2 * error}, "the file", "Try again")
    with pytest.raises(ValueError, match=r"the file does not compute.*'y'.*Try again"):
        bound.require({"y": exact + 1.3 * error}, "the file", "Try again")


@pytest.mark.parametrize("axis", [1, 3])
def test_a_small_channel_counts_as_much_as_a_large_one(axis):
    exact = torch.randn(2, 5, 5, 5)
    exact.narrow(axis, 0, 4).mul_(400)
    found = exact.clone()
    found.narrow(axis, 4, 1).zero_()
    assert (found - exact).norm() < 0.002 * exact.norm()
    assert reference(exact, exact * 1.01).excess({"y": found}) > 10


@pytest.mark.parametrize("found", [{}, {"y": torch.ones(3)}, {"y": torch.full((4,), math.nan)}])
def test_a_missing_misshapen_or_broken_output_fails(found):
    assert reference(torch.ones(4), torch.ones(4)).excess(found) == math.inf


def test_the_models_own_infinities_are_no_error():
    exact = torch.tensor([1.0, -math.inf])
    assert reference(exact, exact).excess({"y": exact}) == 0


def test_classes_are_compared_by_how_many_differ():
    exact = torch.arange(100)
    bound = reference(exact, exact.where(exact >= 8, -1))
    assert bound.excess({"y": exact.where(exact < 90, -1)}) <= 1
    assert bound.excess({"y": exact.where(exact < 80, -1)}) > 1


def test_a_module_that_only_gives_the_code_does_not_let_every_export_pass():
    model, blank, x = nn.Linear(64, 64), nn.Linear(64, 64), torch.randn(32, 64)
    tx = sf.quantize(sf.weights(model), sf.formats.integer(4))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    own, stand_in = (Reference.of(m, small, lambda run: {"y": run(x)}) for m in (model, blank))
    assert torch.equal(own.exact["y"], model(x))
    errors = [float((r.applied["y"] - r.exact["y"]).norm()) for r in (own, stand_in)]
    assert errors[1] == pytest.approx(errors[0] / 2, rel=0.2)


@given(st.sets(st.integers(0, 39), max_size=3))
def test_just_the_culprits_are_blamed(culprits):
    assert blamed(range(40), lambda exact: culprits <= exact) == culprits


def test_a_search_that_runs_out_of_trials_still_passes():
    culprits, trials = set(range(0, 64, 4)), []
    found = blamed(range(64), lambda exact: trials.append(exact) or culprits <= exact, trials=10)
    assert culprits <= found
    assert len(trials) == 12


def test_nothing_is_blamed_if_no_repair_helps():
    assert blamed(range(4), lambda exact: False) is None


def test_a_variant_must_leave_room_under_the_bound_where_the_most_exact_one_does():
    assert list(map(with_margin(float, 0.8, 0.88), (0.85, 0.95, 1.05))) == [True, False, False]
    assert list(map(with_margin(float, 0.94, 0.88), (0.95, 0.99))) == [True, False]
    assert list(map(with_margin(float, 1.2, 0.88), (0.99, 1.2))) == [True, False]


def test_fewer_examples_leave_more_room():
    outputs = torch.ones(32, 100), torch.ones(1, 3200), torch.ones(32, 2)
    many, one_row, few_values = (reference(x, x).aim({}) for x in outputs)
    assert one_row == few_values < many < 1

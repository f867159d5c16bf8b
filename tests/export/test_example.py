"""A small example is checked together with inputs like it."""

import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.export.example import outputs_on, varied
from sparsefn.export.verify import Reference


def pooled(inputs):
    return {"y": sum(x.float().mean() for x in inputs.values())[None]}


def test_copies_differ_but_keep_each_features_range_and_all_masks():
    features = torch.rand(2, 1, 8, 4) + torch.tensor([0, 10, 100, 1000])
    ids, kinds, mask = torch.arange(12).view(2, 6), torch.arange(12).view(2, 6), torch.ones(2, 6)
    copies = varied({"x": features, "input_ids": ids, "kinds": kinds, "mask": mask}, pooled)
    assert len({float(copy["x"].sum()) for copy in copies}) == 7
    assert not copies[0]["input_ids"].equal(ids)
    for copy in copies:
        assert (copy["x"].amax((0, 1, 2)) <= features.amax((0, 1, 2))).all()
        assert copy["input_ids"].sort().values.equal(ids)
        assert copy["kinds"].equal(kinds)
        assert copy["mask"].equal(mask)


def test_an_example_with_many_outputs_needs_no_copies_unless_it_is_blank():
    assert varied({"x": torch.randn(128, 128)}, dict) == []
    (copy,) = varied({"x": torch.zeros(128, 128)}, dict)
    assert copy["x"].std() == pytest.approx(1, abs=0.1)


def test_copies_that_the_model_refuses_are_left_out():
    def only_whole_numbers(inputs):
        assert inputs["x"].equal(inputs["x"].round())
        return inputs

    assert varied({"x": torch.eye(3)}, only_whole_numbers) == []


def test_an_example_of_zeros_shows_a_wrong_weight():
    model = nn.Linear(16, 4)
    tx = sf.quantize(sf.weights(model), sf.formats.integer(8))
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    run = outputs_on(((torch.zeros(1, 16),), {}), model, small)
    reference = Reference.of(model, small, run)
    assert reference.excess(run(model)) == 0
    assert reference.excess(run(lambda x: model(1.1 * x))) > 1

import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.models import saved_tensors
from sparsefn.models.pretrained import blank_model
from sparsefn.models.weights import all_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.tuning.options import Option
from sparsefn.tuning.prediction import predicted_errors
from tests.families import applied, tiny

INT4 = sf.formats.integer(4, group=32)
SEARCHED = sf.scales.least_squares()


def predicted(data, layouts, solves):
    options = {name: [Option(0.0, INT4)] for name in layouts}
    return predicted_errors(data, layouts, options, solves, {})[:, 0]


@pytest.mark.parametrize("solves", [True, False])
@pytest.mark.parametrize("rank", [4, 128])
def test_the_prediction_is_the_error_that_remains_after_the_solver(rank, solves):
    """A solver removes most of the error where inputs are correlated, and little where they are not."""
    model = nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 64))
    model[1].weight.data *= torch.logspace(
        -1, 1, 64
    )  # so the first layer's outputs differ in weight
    mixture = torch.linalg.qr(torch.randn(128, rank)).Q.T
    batches = list(torch.randn(16, 256, rank) @ mixture + 0.05 * torch.randn(16, 256, 128))
    where, x = sf.weights(model, "0.weight"), torch.cat(batches)
    tx = sf.quantize(where, INT4, scales=None if solves else SEARCHED)
    options = {"model": model, "batches": batches} if solves else {}
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **options))
    measured = (applied(model, small, x) - model(x)).square().sum()
    assert 0.6 < predicted(Calibration.of(model, batches, {}), where, solves) / measured < 1.6


def test_for_a_language_model_it_is_twice_the_kl_divergence():
    model, batches = tiny("gpt2", torch.float32), list(torch.randint(96, (8, 1, 48)))
    where, ids = all_weights(model), torch.cat(batches)
    tx = sf.quantize(where, INT4, scales=SEARCHED)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    p, q = (out.logits.log_softmax(2) for out in (model(ids), applied(model, small, ids)))
    errors = predicted(Calibration.of(model, batches, {}), where, False)
    assert 0.7 < errors.sum() / 2 / (p.exp() * (p - q)).sum() < 1.4


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_a_model_with_no_weights_in_memory_gets_the_same(family, monkeypatch):
    model, batches = tiny(family, num_hidden_layers=1), [torch.randint(96, (8, 32))]
    data, moved = Calibration.of(model, batches, {}), []
    wanted = predicted(data, all_weights(model), True)

    def watched(storage, move=saved_tensors.move_to_file):
        moved.append(storage.nbytes())
        move(storage)

    monkeypatch.setattr(saved_tensors, "SMALLEST_MOVED", 2**12)
    monkeypatch.setattr(saved_tensors, "move_to_file", watched)
    empty = blank_model(model.config).eval()
    streamed = Calibration(empty, data.calls, lambda name: data.dense(name).clone(), data.device)
    assert torch.equal(predicted(streamed, all_weights(model), True), wanted)
    assert moved

import pytest
import torch
from torch import nn

import sparsefn as sf
from tests.support import INT8


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("2.bias", torch.nan),
        ("0.weight", torch.inf),
        ("1.running_var", torch.nan),
        ("1.running_mean", -torch.inf),
    ],
)
def test_a_broken_leaf_is_refused_whether_given_or_borrowed(name, value, tmp_path):
    model = normed()
    model.state_dict()[name].view(-1)[0] = value
    with pytest.raises(ValueError, match=f"'{name}' holds NaN or infinity"):
        sf.export.module(model, sf.params(model))
    with pytest.raises(ValueError, match=f"'{name}' holds NaN or infinity"):
        sf.export.onnx(model, sf.params(model), torch.ones(2, 4), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_infinities_that_are_meant_are_exported():
    model = normed()
    model.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
    model[2].bias.data[0] = -torch.inf
    tx = sf.quantize(sf.weights(model), INT8)
    small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)), infinite="2.bias")
    out = sf.export.module(model, small)(torch.ones(2, 4))
    assert out[:, 0].isneginf().all()
    assert out[:, 1:].isfinite().all()

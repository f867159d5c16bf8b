import tempfile

import pytest
import torch
from torch import nn

import sparsefn as sf
from sparsefn.models import idle_activations
from sparsefn.oneshot import solutions
from sparsefn.torch_compat.memory import CAN_SWAP_STORAGES
from tests.support import INT4, assert_same


class Block(nn.Module):
    """It comes back to an early activation, through a view and in place."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))

    def forward(self, x):
        early = self.layers[0](x).tanh()
        alias = early[:, :16]
        x = early + self.layers[2](self.layers[1](early).tanh())
        x = self.layers[3](x).tanh()
        alias.mul_(2)
        return self.layers[4](x * early)


@pytest.mark.skipif(not CAN_SWAP_STORAGES, reason="this torch cannot move a storage")
@pytest.mark.parametrize("has_disk", [True, False])
def test_saving_memory_changes_no_result(has_disk, monkeypatch, tmp_path):
    model, batches, moved = Block(), list(torch.randn(3, 64, 32)), []
    tx = sf.quantize(sf.weights(model), INT4)
    wanted = sf.oneshot(tx, sf.params(model), model=model, batches=batches)
    move = idle_activations.move_to_file

    def watched(storage):
        before = storage.data_ptr()
        move(storage)
        moved.append(storage.data_ptr() != before)

    monkeypatch.setattr(idle_activations, "move_to_file", watched)
    monkeypatch.setattr(idle_activations, "SMALLEST_MOVED", 0)
    monkeypatch.setattr(idle_activations, "_LEAST_IN_ALL", 0)
    monkeypatch.setattr(solutions, "_WORTH_ENCODING", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_disk else tmp_path / "none"))
    assert_same(sf.oneshot(tx, sf.params(model), model=model, batches=batches), wanted)
    assert set(moved) == {has_disk}
    assert not list(tmp_path.iterdir())

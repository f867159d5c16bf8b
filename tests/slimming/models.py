"""Small models whose parts matter unequally, and data for them."""

import torch
from torch import nn

from sparsefn.oneshot.calibration import Blend


class Block(nn.Module):
    def __init__(self, gain, width=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width, bias=False)
        self.down.weight.data *= gain

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def residual_network(gains):
    torch.manual_seed(0)
    blocks = nn.Sequential(*map(Block, gains))
    return nn.Sequential(nn.Linear(8, 16), blocks, nn.Linear(16, 4)).eval()


def vectors(count=8, seed=0, features=8):
    return torch.randn(count, 128, features, generator=torch.Generator().manual_seed(seed)).unbind()


def text(count=4, seed=0):
    """Random tokens that count as the model's own, so that it writes none."""
    ids = torch.randint(13, 96, (count, 4, 24), generator=torch.Generator().manual_seed(seed))
    return Blend([], list(ids))


@torch.no_grad()
def error(run, model, x):
    return float((run(x) - model(x)).square().mean() / model(x).var())


@torch.no_grad()
def reloaded_difference(model, folder, **inputs):
    """How far the model that stock transformers loads is from `model`."""
    model.save_pretrained(folder)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not [*report["missing_keys"], *report["unexpected_keys"]]
    return float((loaded(**inputs)[0] - model(**inputs)[0]).abs().max())

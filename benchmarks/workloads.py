"""The models that are timed. Each is a module whose forward pass returns the loss."""

import torch
import torch.nn.functional as F
from torch import nn

from examples.fashion_mnist import network

SPARSITY = 0.8


class Classifier(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, *batch):
        out = self.body(*batch[:-1])
        return F.cross_entropy(getattr(out, "logits", out), batch[-1])


def mlp(layers, width, batch):
    stack = [part for _ in range(layers) for part in (nn.Linear(width, width), nn.GELU())]
    data = torch.randn(batch, width), torch.randint(width, (batch,))
    return Classifier(nn.Sequential(*stack[:-1])), data


def cnn():
    return Classifier(network()), (torch.randn(128, 1, 28, 28), torch.randint(10, (128,)))


def distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    model = DistilBertForSequenceClassification(DistilBertConfig())
    mask = (torch.arange(40) < torch.randint(8, 41, (32, 1))).long()
    return Classifier(model), (torch.randint(30000, (32, 40)), mask, torch.randint(2, (32,)))


WORKLOADS = {
    "small-mlp": lambda: mlp(12, 192, 32),
    "wide-mlp": lambda: mlp(5, 1792, 48),
    "cnn": cnn,
    "distilbert": distilbert,
}
# Ten times the usual number of leaves, and of weights: to see that time grows in proportion.
LARGER = {"deep-mlp": lambda: mlp(120, 192, 32), "huge-mlp": lambda: mlp(5, 5664, 48)}


def build(name):
    torch.manual_seed(0)
    return {**WORKLOADS, **LARGER}[name]()

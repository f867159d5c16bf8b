"""Small models, chains to compress them with, and the result that an export must give."""

import torch
import torch.nn.functional as F
from torch import nn

import sparsefn as sf

integer = sf.formats.integer
INT8, UINT8 = integer(8), integer(8, symmetric=False)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (
            nn.Conv2d(8, 8, 3, padding=1),
            nn.Conv2d(8, 8, 3, padding=1, groups=2),
        )
        self.norm, self.other, self.relu = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.ReLU(True)

    def forward(self, x):
        out = self.other(self.second(self.relu(self.norm(self.first(x)))))
        out += x
        return self.relu(out)


class Network(nn.Module):
    """Residual blocks, and the `view` that people write."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 8, 3, stride=2), nn.Sequential(Block(), Block())
        self.head = nn.Linear(8 * 25, 10)

    def forward(self, x):
        x = self.blocks(F.relu(self.stem(x)))
        return self.head(x.view(x.size(0), -1))


def with_statistics(model):
    """BatchNorms as training leaves them, with some gains negative and one zero."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for leaf in (norm.weight, norm.bias, norm.running_mean):
                leaf.data.normal_(0.3, 0.5)
            norm.running_var.uniform_(0.5, 2)
            norm.weight.data[0] = 0
    return model.eval()


def cnn():
    return with_statistics(Network()), torch.randn(6, 3, 12, 12)


def mlp(rows=(3, 5)):
    model = nn.Sequential(nn.Linear(96, 64), nn.ReLU(), nn.Linear(64, 21, bias=False))
    return model.eval(), torch.randn(*rows, 96)


def compressed(model, tx, batch=None):
    data = (
        {}
        if batch is None
        else {"model": model, "batches": [batch], "solver": sf.solvers.nearest()}
    )
    return sf.finalize(tx, *sf.oneshot(tx, sf.params(model), **data), buffers=sf.buffers(model))


def logits(model, batch):
    out = model(**batch) if isinstance(batch, dict) else model(batch)
    return getattr(out, "logits", out)


@torch.no_grad()
def reference(model, small, batch):
    def forward(params):
        return logits(lambda *args, **kwargs: sf.call(model, params, {}, *args, **kwargs)[0], batch)

    return sf.apply(forward, small)()


def error(found, expected):
    assert found.shape == expected.shape
    return float(
        (torch.as_tensor(found).float() - expected.float()).norm() / expected.float().norm()
    )


def quantizer(format, activations=None, **options):
    return lambda w: sf.quantize(w, format, activations=activations, **options)


def pruned(sparsity, *then, **options):
    return lambda w: sf.chain(sf.prune(w, sparsity, **options), *(make(w) for make in then))


def whole_graph(format):
    at = ("inputs", "outputs", "adds")
    return lambda w: sf.chain(sf.quantize(w, INT8), sf.quantize_activations(w, format, at=at))


# By name: the chain, its torch kernel and its ONNX operator for a linear layer.
CHAINS = {
    "w8a8": (quantizer(INT8, INT8), "int8", "QDQ"),
    "w8a8 unsigned inputs": (quantizer(INT8, UINT8), "int8", "QDQ"),
    "w8a8 unsigned weights": (quantizer(UINT8, UINT8), "int8", "QDQ"),
    "w4a4": (quantizer(integer(4, symmetric=False), integer(4)), "int8", "QDQ"),
    "one scale": (quantizer(integer(8, block="tensor"), UINT8), "int8", "QDQ"),
    "by token": (quantizer(INT8, UINT8, dynamic="token"), "int8", "dynamic int8"),
    "by tensor": (quantizer(INT8, INT8, dynamic="tensor"), "int8", "dynamic int8"),
    "w8": (quantizer(INT8), "int8 weights", "MatMulNBits"),
    "w8 unsigned": (quantizer(UINT8), "int8 weights", "MatMulNBits"),
    "w4": (quantizer(integer(4, group=32)), "int4 weights", "MatMulNBits"),
    "w4 short group": (
        quantizer(integer(4, group=64, symmetric=False)),
        "int4 weights",
        "MatMulNBits",
    ),
    "w3 blocks": (quantizer(integer(3, block=(5, 32))), "int4 weights", "MatMulNBits"),
    "w4a8": (quantizer(integer(4, group=32), UINT8), "int4 weights", "MatMulNBits"),
    "ternary": (quantizer(sf.formats.ternary()), "int4 weights", "MatMulNBits"),
    "odd groups": (quantizer(integer(4, group=10)), "dense", "float"),
    "nf4": (quantizer(sf.formats.nf4(), UINT8), "dense", "float"),
    "nvfp4": (quantizer(sf.formats.nvfp4()), "dense", "float"),
    "90%": (pruned(0.9), "csr", "float"),
    "90%, w4": (pruned(0.9, quantizer(integer(4, group=32))), "csr", "MatMulNBits"),
    "2:4, w8a8": (
        pruned(0.5, quantizer(INT8, UINT8), pattern=sf.patterns.n_of_m(2, 4)),
        "int8",
        "QDQ",
    ),
    "50%": (pruned(0.5), "dense", "float"),
    "thresholded": (
        lambda w: sf.chain(sf.threshold_activations(w, 0.3), quantizer(INT8, UINT8)(w)),
        "int8",
        "QDQ",
    ),
}

"""One model from dense to ONNX Runtime: half its channels, then int8 weights and activations."""

import tempfile
import timeit
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sparsefn as sf

torch.manual_seed(0)
pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
order = torch.randperm(len(labels))
images, labels = pixels[order].float().view(-1, 1, 8, 8) / 16, labels[order]
(x, x_test), (y, y_test) = images.split(1400), labels.split(1400)


def layer(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def train(model, links, steps=150):
    def loss_fn(params, buffers, rows):
        logits, buffers = sf.call(model, params, buffers, x[rows])
        return F.cross_entropy(logits, y[rows]), buffers

    tx = sf.chain(sf.adamw(sf.schedules.cosine(3e-3, steps)), *links)
    params, buffers = sf.params(model.train()), sf.buffers(model)
    state, step = tx.init(params), sf.make_step(loss_fn, tx, has_aux=True, compile=False)
    for rows in torch.randint(len(x), (steps, 32)):
        params, state, (_, buffers) = step(params, state, buffers, rows)
    model.eval()
    return sf.finalize(tx, params, state, buffers=buffers)


def measure(model, small, path):
    sf.export.onnx(model, small, x[:2], path)
    session, inputs = onnxruntime.InferenceSession(path), {"input": x_test.numpy()}
    guesses = torch.tensor(session.run(None, inputs)[0]).argmax(1)
    return {
        "kilobytes": path.stat().st_size // 1000,
        "milliseconds": 1000 * min(timeit.repeat(lambda: session.run(None, inputs), number=1)),
        "accuracy": float((guesses == y_test).float().mean()),
    }


model = nn.Sequential(
    layer(1, 64),
    layer(64, 128),
    nn.MaxPool2d(2),
    layer(128, 128),
    nn.Flatten(),
    nn.Linear(2048, 10),
)
sf.load_into(model, train(model, []))

groups = sf.channels(model, x[:1])
narrow = sf.shrink(model, train(model, [sf.prune(groups, 0.5, end=60)]), groups)

int8, uint8 = sf.formats.integer(8), sf.formats.integer(8, symmetric=False)
tx = sf.quantize(sf.weights(narrow), int8, activations=uint8)
small = sf.finalize(tx, *sf.oneshot(tx, sf.params(narrow), model=narrow, batches=x[:512].split(64)))

with tempfile.TemporaryDirectory() as folder:
    rows = {
        "dense": measure(model, sf.params(model), Path(folder, "dense.onnx")),
        "half the channels, int8": measure(narrow, small, Path(folder, "small.onnx")),
    }
print(sf.Table(rows, f"ONNX Runtime, {len(x_test)} digits"))

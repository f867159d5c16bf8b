"""Train a network on scikit-learn's digits to 90% sparsity and 4 bits, beside a dense one."""

from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.func import functional_call

import sparsefn as sf

STEPS = 1500

images, labels = load_digits(return_X_y=True)
split = train_test_split(images.astype("float32") / 16, labels, random_state=0, stratify=labels)
x_train, x_test, y_train, y_test = map(torch.from_numpy, split)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
)
weights = sf.weights(model)
start = sf.params(model)


def loss_fn(params, x, y):
    return nn.functional.cross_entropy(functional_call(model, params, (x,)), y, label_smoothing=0.1)


def train(name, tx):
    params, state = start, tx.init(start)
    step = sf.make_step(loss_fn, tx, compile=False)  # compiling would take longer than this run
    for _ in track(range(STEPS), f"{name:>10}"):
        rows = torch.randint(len(x_train), (64,))
        params, state, _ = step(params, state, x_train[rows], y_train[rows])
    return sf.finalize(tx, params, state)


optimizer = sf.adamw(sf.schedules.cosine(5e-3, STEPS))
chains = {
    "dense": optimizer,
    "compressed": sf.chain(
        optimizer,
        sf.prune(weights, 0.9, start=100, end=1000, budget=sf.budgets.global_threshold()),
        sf.quantize(weights, sf.formats.integer(4)),
    ),
}

table = Table("model", "test accuracy", "sparsity", "file", "size")
for name, tx in chains.items():
    path = Path(f"digits-{name}.safetensors")
    sf.save(path, train(name, tx))
    sf.load_into(model, sf.load(path))
    accuracy = (model(x_test).argmax(1) == y_test).float().mean()
    sparsity = sf.sparsity(sf.params(model), weights)
    size = f"{path.stat().st_size / 1000:.1f} kB"
    table.add_row(name, f"{accuracy:.1%}", f"{sparsity:.1%}", str(path), size)
Console().print(table)

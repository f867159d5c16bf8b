"""The data and the network that the short examples share."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.func import functional_call

import sparsefn as sf

images, labels = load_digits(return_X_y=True)
split = train_test_split(images.astype("float32") / 16, labels, random_state=0, stratify=labels)
x_train, x_test, y_train, y_test = map(torch.from_numpy, split)

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
)
weights = sf.weights(model)


def loss_fn(params, x, y):
    return nn.functional.cross_entropy(functional_call(model, params, (x,)), y)


def accuracy(params):
    return (functional_call(model, params, (x_test,)).argmax(1) == y_test).float().mean()


def batches(steps):
    for rows in torch.randint(
        len(x_train), (steps, 64), generator=torch.Generator().manual_seed(0)
    ):
        yield x_train[rows], y_train[rows]


def train(tx, steps, params=None):
    params = params or sf.params(model)
    state, step = tx.init(params), sf.make_step(loss_fn, tx, compile=False)
    for batch in batches(steps):
        params, state, _ = step(params, state, *batch)
    return params, state

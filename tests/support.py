"""A small problem to train on, and ways to compare trees."""

import numpy as np
import optree
import torch
from torch import nn
from torch.func import functional_call, grad

import sparsefn as sf

INT8, INT4 = sf.formats.integer(8), sf.formats.integer(4)


def mlp():
    torch.manual_seed(0)
    layers = {"fc1": nn.Linear(8, 16), "act": nn.Tanh(), "fc2": nn.Linear(16, 4)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


MODEL = mlp()
WEIGHTS = sf.weights(MODEL)


def loss_fn(params, x, y):
    return (functional_call(MODEL, params, (x,)) - y).square().mean()


def batch(index=0, rows=12):
    data = torch.from_numpy(np.random.default_rng(index).standard_normal((rows, 12), "float32"))
    return data[:, :8].contiguous(), data[:, 8:].contiguous()


def hand_written(tx, loss_fn=loss_fn):
    def step(params, state, *batch):
        grads, (loss, seen) = grad(tx.wrap(loss_fn, state), has_aux=True)(params, *batch)
        updates, state = tx.update(grads, state, params, seen=seen)
        return sf.apply_updates(params, updates), state, loss

    return step


def start(tx, params):
    return tx.init(params, model=MODEL, example=batch()[0])


def train(tx, steps, params=None, state=None, first=0, step=None):
    params = sf.params(MODEL) if params is None else params
    state = start(tx, params) if state is None else state
    step = step or hand_written(tx)
    for index in range(first, first + steps):
        params, state, _ = step(params, state, *batch(index))
    return params, state


def idle(tx, params, state):
    """One update with zero gradients."""
    updates, state = tx.update(optree.tree_map(torch.zeros_like, params), state, params, seen={})
    return sf.apply_updates(params, updates), state


def zeros(leaf):
    return int((leaf == 0).sum())


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def memory(tree):
    leaves = [leaf for leaf in optree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    for leaf in optree.tree_leaves(tree):
        if isinstance(leaf, sf.Compressed):
            leaves += optree.tree_leaves([leaf.values, leaf.mask, leaf.grid])
            for done in leaf.activations.values():
                leaves += optree.tree_leaves([done.mask, done.threshold, done.grid])
    return {leaf.untyped_storage().data_ptr() for leaf in leaves if leaf.numel()}

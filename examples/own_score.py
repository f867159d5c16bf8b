"""Write two scores: one with state, and one that looks its leaf up by name."""

import torch
from tiny_digits import accuracy, train, weights, x_train

import sparsefn as sf

# The size of a weight, times the largest gradient that it has had lately.
peak = sf.scores.Score(
    value=lambda weight, state: weight.abs() * state,
    update=lambda state, weight, grad: torch.maximum(0.99 * state, grad.abs()),
)

# Pixels at the border are almost always blank, so the first layer can do without them.
input_sizes = {"0.weight": x_train.std(0)}
by_input = sf.scores.Score(lambda weight, name: weight.abs() * input_sizes.get(name, 1.0))

for name, score in {"magnitude": sf.scores.magnitude(), "peak": peak, "by input": by_input}.items():
    tx = sf.chain(sf.adamw(5e-3), sf.prune(weights, 0.98, start=100, end=600, score=score))
    print(f"{name:>9}: {accuracy(train(tx, 900)[0]):.1%} accurate at 98% sparsity")

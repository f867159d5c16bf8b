"""Write a score with state: the size of a weight, times the largest gradient that it has had lately."""

import torch
from tiny_digits import accuracy, train, weights

import sparsefn as sf

peak = sf.scores.Score(
    value=lambda weight, state: weight.abs() * state,
    update=lambda state, weight, grad: torch.maximum(0.99 * state, grad.abs()),
)

for name, score in {"magnitude": sf.scores.magnitude(), "peak": peak}.items():
    tx = sf.chain(sf.adamw(5e-3), sf.prune(weights, 0.98, start=100, end=600, score=score))
    print(f"{name:>9}: {accuracy(train(tx, 900)[0]):.1%} accurate at 98% sparsity")

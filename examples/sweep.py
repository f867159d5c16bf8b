"""Train one network for each sparsity in a single `vmap`, and plot accuracy against sparsity."""

import matplotlib.pyplot as plt
import torch
from rich.progress import track
from tiny_digits import accuracy, batches, loss_fn, model, weights
from torch.func import grad, vmap

import sparsefn as sf

STEPS = 600
data = list(batches(STEPS))


def run(sparsity):
    tx = sf.chain(
        sf.adamw(sf.schedules.cosine(1e-2, STEPS)),
        sf.prune(weights, sparsity, start=50, end=400, budget=sf.budgets.global_threshold()),
    )
    params = sf.params(model)
    state = tx.init(params)
    for batch in track(data, "sweeping"):
        updates, state = tx.update(grad(loss_fn)(params, *batch), state, params)
        params = sf.apply_updates(params, updates)
    return accuracy(params)


sparsities = torch.tensor([0, 0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995], dtype=torch.float64)
accuracies = vmap(run)(sparsities)

labels = [f"{sparsity:.1%}" for sparsity in sparsities]
for label, value in zip(labels, accuracies, strict=True):
    print(f"{label:>6} sparse: {value:.1%} accurate")
plt.plot(labels, 100 * accuracies, "o-")
plt.xlabel("sparsity")
plt.ylabel("test accuracy, %")
plt.savefig("sweep.png")
print("wrote sweep.png")

"""Train sparse from the first step: a fixed mask, random regrowth (SET), and RigL."""

from tiny_digits import accuracy, train, weights

import sparsefn as sf

STEPS, SPARSITY = 1500, 0.98
erk = sf.budgets.erk()
methods = {
    "fixed": sf.prune(weights, SPARSITY, budget=erk),
    "SET": sf.sparse_evolution(weights, SPARSITY, every=50, end=1100, budget=erk),
    "RigL": sf.rigl(weights, SPARSITY, every=50, end=1100, budget=erk),
}
for name, method in methods.items():
    tx = sf.chain(sf.adamw(sf.schedules.cosine(1e-2, STEPS)), method)
    params, state = train(tx, STEPS)
    print(
        f"{name:>5}: {accuracy(params):.1%} accurate, {sf.metrics(tx, state)['sparsity']:.1%} sparse"
    )

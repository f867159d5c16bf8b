"""Write a pattern as a mask function, and let the sparsity follow a schedule."""

from tiny_digits import accuracy, train, weights

import sparsefn as sf


def per_output(scores, sparsity):
    """Every output loses the same share of its inputs."""
    ranks = scores.argsort(dim=1, stable=True).argsort(dim=1)
    return ranks >= (sparsity * scores.shape[1]).round()


in_stages = sf.schedules.join([0.0, 0.5, 0.75, 0.875], [100, 200, 300])
tx = sf.chain(sf.adamw(5e-3), sf.prune(weights, in_stages, end=300, every=100, pattern=per_output))
params, _ = train(tx, 500)
kept = (params["0.weight"] != 0).sum(1).unique().tolist()
print(f"{accuracy(params):.1%} accurate, with {kept} inputs for each unit of the first layer")

"""Write a quantizer, and use it with solvers, in a recipe and in an ordinary loop."""

import torch
from tiny_digits import accuracy, batches, model, train, weights, x_train

import sparsefn as sf


def quantize_clipped(where: sf.Weights, bits: int = 4, clip: float = 2.0) -> sf.Transform:
    format = sf.formats.integer(bits)

    def fit(name, weight):
        tiles = where[name].tile(weight, format.block)
        limit = clip * tiles.square().mean((2, 4, 6), keepdim=True).sqrt()
        return format.cover(-limit, limit)

    def rounded(name, weight, grid):
        tiles = format.round(where[name].tile(weight.detach(), format.block), grid)
        # The last term is zero, and gives the straight-through gradient.
        return where[name].untile(tiles, weight.shape) + (weight - weight.detach())

    def oneshot(params, state, solved):
        return {name: solved[name] if name in solved else fit(name, params[name]) for name in where}

    def finalize(leaves, state, partial):
        return {name: leaves[name].encoded(format, where[name], state[name]) for name in where}

    return sf.Transform(
        lambda params: {name: fit(name, params[name]) for name in where},
        lambda updates, state, params: (updates, state),
        name="quantize_clipped",
        stage="quantize",
        view=lambda params, state: {n: rounded(n, params[n], state[n]) for n in where},
        problem=lambda params, state: {n: sf.GridTarget(format, where[n]) for n in where},
        oneshot=oneshot,
        finalize=finalize,
    )


dense, _ = train(sf.adamw(5e-3), 300)
sf.load_into(model, dense)
tx = quantize_clipped(weights, bits=2)

for solver in (sf.solvers.nearest(), sf.solvers.refit()):
    result = sf.oneshot(tx, dense, model=model, batches=[x_train], solver=solver)
    print(f"{solver.name:>13}: {accuracy(sf.dense(sf.finalize(tx, *result))):.1%}")

recipe = sf.recipes.load(
    {"sparsefn": 1, "chain": [{"quantize_clipped": {"bits": 2}}]},
    functions={"quantize_clipped": quantize_clipped},
)
optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
with sf.attach(recipe.build(model), model, optimizer) as handle:
    for x, y in batches(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    print(f"{'fine-tuned':>13}: {accuracy(sf.dense(handle.finalize())):.1%}")

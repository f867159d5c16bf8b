"""Write a quantizer, and use it with solvers, in a recipe and in an ordinary loop."""

import torch
from tiny_digits import accuracy, batches, model, train, weights, x_train

import sparsefn as sf


def quantize_clipped(where, bits: int = 4, clip: float = 2.0) -> sf.Transform:
    format = sf.formats.integer(bits)

    def span(tiles):
        kept = (tiles != 0).sum((2, 4, 6), keepdim=True).clamp(min=1)  # zeros do not count
        limit = clip * (tiles.float().square().sum((2, 4, 6), keepdim=True) / kept).sqrt()
        return -limit, limit

    def fit(params, earlier=None):
        return {
            name: format.cover(*span(layout.tile(params[name].detach(), format.block)))
            for name, layout in sf.selected(where, params, earlier).items()
        }

    def view(params, state):
        rounded = {}
        for name, layout in sf.selected(where, params, state).items():
            weight = params[name]
            tiles = format.round(layout.tile(weight.detach(), format.block), state[name])
            # The last term is zero, and gives the straight-through gradient.
            rounded[name] = layout.untile(tiles, weight.shape) + (weight - weight.detach())
        return rounded

    def problem(params, state):
        scales = sf.scales.Scales(lambda sample, format: span(sample.values))
        layouts = sf.selected(where, params, state)
        return {name: sf.GridTarget(format, layouts[name], scales) for name in layouts}

    def finalize(leaves, state, partial):
        layouts = sf.selected(where, leaves, state)
        return {name: leaves[name].encoded(format, layouts[name], state[name]) for name in layouts}

    return sf.Transform(
        fit,
        lambda updates, state, params: (updates, state),
        name="quantize_clipped",
        stage="quantize",
        view=view,
        problem=problem,
        oneshot=lambda params, state, solved: {**fit(params, state), **solved},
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

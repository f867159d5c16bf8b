"""Write a pruner, and use it with solvers, in a recipe and in an ordinary loop."""

import torch
from tiny_digits import accuracy, batches, model, train, weights, x_train

import sparsefn as sf


def per_output(scores, sparsity):
    ranks = scores.argsort(dim=1, stable=True).argsort(dim=1)
    return ranks >= (sparsity * scores.shape[1]).round()


def prune_outputs(where, sparsity: float, start: int = 1) -> sf.Transform:
    def choose(params, state):
        masks = {}
        for name, layout in sf.selected(where, params, state["mask"]).items():
            axis = int(layout.transposed)  # the outputs, which some layers store second
            scores = params[name].abs().movedim(axis, 0)
            kept = per_output(scores.flatten(1), torch.tensor(sparsity))
            masks[name] = kept.view_as(scores).movedim(0, axis).contiguous()
        return masks

    def init(params, step):
        names = sf.selected(where, params)
        masks = {name: torch.ones_like(params[name], dtype=torch.bool) for name in names}
        return {"step": torch.as_tensor(step), "done": torch.tensor(False), "mask": masks}

    def update(updates, state, params):
        step = state["step"] + 1
        due = (step >= start) & ~state["done"]
        new = choose(params, state)
        masks = {name: torch.where(due, new[name], old) for name, old in state["mask"].items()}
        return updates, {"step": step, "done": state["done"] | due, "mask": masks}

    def problem(params, state):
        layouts = sf.selected(where, params, state["mask"] if state else None)
        return {name: sf.MaskTarget(sparsity, per_output, layouts[name]) for name in layouts}

    def oneshot(params, state, solved):
        return {**state, "done": torch.tensor(True), "mask": {**choose(params, state), **solved}}

    def finalize(leaves, state, partial):
        if not (state["done"] or partial):
            raise ValueError(f"nothing is pruned before update {start}. Train on.")
        return {}

    return sf.Transform(
        init,
        update,
        name="prune_outputs",
        stage="prune",
        masks=lambda state: state["mask"],
        problem=problem,
        oneshot=oneshot,
        finalize=finalize,
    )


dense, _ = train(sf.adamw(5e-3), 300)
sf.load_into(model, dense)
tx = prune_outputs(weights, 0.875)

for solver in (sf.solvers.nearest(), sf.solvers.refit()):
    result = sf.oneshot(tx, dense, model=model, batches=[x_train], solver=solver)
    print(f"{solver.name:>13}: {accuracy(sf.dense(sf.finalize(tx, *result))):.1%}")

recipe = sf.recipes.load(
    {"sparsefn": 1, "chain": [{"prune_outputs": {"sparsity": 0.875}}]},
    functions={"prune_outputs": prune_outputs},
)
optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
with sf.attach(recipe.build(model), model, optimizer) as handle:
    for x, y in batches(200):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    print(f"{'fine-tuned':>13}: {accuracy(sf.dense(handle.finalize())):.1%}")

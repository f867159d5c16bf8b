"""Name your own pruner, score and format in a recipe."""

import torch
from tiny_digits import accuracy, model, train

import sparsefn as sf


def cutoff(where, below: float, start: int = 0) -> sf.Transform:
    """From step `start` on, prunes every weight whose magnitude is under `below`."""

    def init(params, step):
        names = sf.selected(where, params)
        masks = {name: torch.ones_like(params[name], dtype=torch.bool) for name in names}
        return {"step": torch.as_tensor(step), "masks": masks}

    def update(updates, state, params):
        waiting = state["step"] < start
        masks = {name: waiting | (params[name].abs() >= below) for name in state["masks"]}
        return updates, {"step": state["step"] + 1, "masks": masks}

    def finalize(leaves, state, partial):
        if state["step"] <= start and not partial:
            raise ValueError(f"nothing is pruned before step {start}. Train on.")
        return {}

    return sf.Transform(
        init, update, name="cutoff", stage="prune", masks=lambda s: s["masks"], finalize=finalize
    )


def relative(power: float = 1.0) -> sf.scores.Score:
    """Ranks a weight by its share of its row."""
    return sf.scores.Score(lambda w: w.abs() / w.norm(dim=1, keepdim=True) ** power)


def powers_of_two(bits: int) -> sf.formats.Format:
    """Zero, and plus or minus 1, 1/2, 1/4 and so on."""
    sizes = [2.0**-exponent for exponent in range(2 ** (bits - 1) - 1)]
    return sf.formats.codebook(sorted([0.0, *sizes, *(-size for size in sizes)]))


TEXT = """
unit: epochs
length: 20
learning_rate: 5e-3
chain:
  - cutoff: {where: "0.weight", below: 0.1, start: 5}
  - prune: {where: "2.weight", sparsity: 0.9, end: 10, score: {relative: {power: 0.5}}}
  - quantize: {format: {powers_of_two: {bits: 3}}, start: 15}
"""
own = {"cutoff": cutoff, "relative": relative, "powers_of_two": powers_of_two}
recipe = sf.recipes.load(TEXT, functions=own)
tx = recipe.build(model, steps_per_epoch=20)
small = sf.dense(sf.finalize(tx, *train(tx, recipe.steps(20))))
print(f"{accuracy(small):.1%} accurate at {sf.sparsity(small):.0%} sparsity")

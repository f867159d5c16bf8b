"""What a search chooses among, and what each choice costs."""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Tree
from sparsefn.core.finalize import finalize
from sparsefn.formats.packing import stored_bytes
from sparsefn.models import state as model_state
from sparsefn.models.weights import all_weights, embedding_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.run import oneshot
from sparsefn.recipes.recipe import Recipe
from sparsefn.tuning import latency, options
from sparsefn.tuning.fisher import predicted_errors
from sparsefn.tuning.trials import Trial, file_bytes


class SearchSpace:
    """The layers and their options. A `choice` is a list with the index of one option per layer."""

    def __init__(
        self,
        model: nn.Module,
        batches: list[Any],
        where: Selector,
        choices: list[options.Option],
        solver: Any,
    ) -> None:
        self.model, self.batches, self.options, self.solver = model, batches, choices, solver
        self.data = Calibration.of(model, batches, {})
        known = all_weights(model)
        self.layouts = {
            n: known.layout_of(n) for n in select_weights(where, dict(model.named_parameters()))
        }
        self.embeddings = embedding_names(model)
        self.sizes = torch.tensor(
            [self.data.dense(name).numel() for name in self.layouts], dtype=torch.float64
        )
        self.count = int(self.sizes.sum())
        self.solves = Recipe({"solver": solver}).solver.solve is not None  # type: ignore[union-attr]

    def fingerprint(self, *settings: Any) -> int:
        """A checksum of the model, the data and the settings. Stored searches hold it."""
        tensors = [*self.float_leaves(), *trees.tensors(list(self.data.calls)).values()]
        sums = [f"{float(x.detach().double().abs().sum()):.6g}" for x in tensors]
        facts = [sums, list(self.layouts), self.options, self.solver, settings]
        return zlib.crc32(repr(facts).encode())

    def float_leaves(self) -> list[Tensor]:
        return [*self.model.parameters(), *model_state.buffers(self.model).values()]

    def predicted_errors(self) -> Tensor:
        solved = set(self.layouts) - self.embeddings if self.solves else set()
        return predicted_errors(self.data, self.layouts, self.options, solved)

    def costs(self, kind: str | None) -> Tensor:
        """Returns `[layer, option]` in the unit of the budget: seconds, unpruned weights or bytes."""
        if kind == "seconds":
            return latency.layer_seconds(self.model, self.layouts, self.options, self.data.calls[0])
        if kind == "sparsity":
            sparsities = self.sizes.new_tensor([option.sparsity for option in self.options])
            return self.sizes[:, None] - self.sizes.outer(sparsities).round()
        in_file = kind == "bytes"
        rows = [
            [o.bytes(self.data.dense(n), layout) + in_file * o.header(n) for o in self.options]
            for n, layout in self.layouts.items()
        ]
        return torch.tensor(rows, dtype=torch.float64)

    def next_cost_limit(
        self, kind: str, limit: float, costs: Tensor, done: list[Trial]
    ) -> float | None:
        """Returns the total cost to allow next, corrected by the last trial, or None to stop."""
        if kind in ("bits", "sparsity"):
            return None if done else self.count * (limit / 8 if kind == "bits" else 1 - limit)
        if done and (over := done[-1][kind] - limit) > 0:
            return float(done[-1]["cost"] - 1.5 * over - 0.002 * limit * len(done))
        if done:
            spends = kind == "bytes" and len(done) < 4 and -over > 0.01 * limit
            return float(done[-1]["cost"] - 0.9 * over) if spends else None
        if kind == "seconds":
            whole = latency.seconds_of(
                self.model, model_state.params(self.model), self.data.calls[0]
            )
            plain = options.Option(0.0, None)
            floats = costs[:, self.options.index(plain)] if plain in self.options else costs.amax(1)
            return limit - max(0.0, whole - float(floats.sum()))
        others = sum(map(stored_bytes, self.float_leaves())) - sum(
            self.data.dense(n).nbytes for n in self.layouts
        )
        names = [name for name, _ in (*self.model.named_parameters(), *self.model.named_buffers())]
        return limit - others - sum(100 + 3 * len(name) for name in names)

    def recipe(self, choice: list[int]) -> Recipe:
        chosen = {name: self.options[at] for name, at in zip(self.layouts, choice, strict=True)}
        return options.recipe_for(chosen, self.embeddings, self.solver)

    def compressed(self, choice: list[int]) -> Tree:
        recipe = self.recipe(choice)
        tx, params = recipe.build(self.model), model_state.params(self.model)
        result = oneshot(tx, params, model=self.model, batches=self.batches, solver=recipe.solver)
        return finalize(tx, *result, buffers=model_state.buffers(self.model))

    def measured(self, small: Tree, choice: list[int], kind: str | None) -> dict[str, Any]:
        masks = [getattr(small[name], "mask", None) for name in self.layouts]
        found = {
            "bytes": file_bytes(small),
            "bits": 8 * sum(stored_bytes(small[name]) for name in self.layouts) / self.count,
            "sparsity": sum(int((~mask).count_nonzero()) for mask in masks if mask is not None)
            / self.count,
        }
        if kind == "seconds":
            found[kind] = latency.seconds_of(self.model, small, self.data.calls[0])
        return found


def excess(kind: str, value: float, limit: float) -> float:
    """How far a measurement is on the wrong side of its limit."""
    return limit - value if kind == "sparsity" else value - limit

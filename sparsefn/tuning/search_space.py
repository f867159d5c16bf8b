"""What a search chooses among, and what each choice costs."""

from __future__ import annotations

import collections
import functools
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.fused import fused_groups
from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Selector, Weights, select_weights
from sparsefn.base.trees import Tree
from sparsefn.core.finalize import finalize
from sparsefn.export import support
from sparsefn.formats.activation import Activation
from sparsefn.formats.packing import stored_bytes
from sparsefn.models import state as model_state
from sparsefn.models.batches import Call, call_of
from sparsefn.models.sites import activation_hooks
from sparsefn.models.weights import all_weights, embedding_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.run import oneshot
from sparsefn.oneshot.self_generation import blended
from sparsefn.oneshot.structure import running_times
from sparsefn.quantization import scales
from sparsefn.quantization.quantize import quantize_activations
from sparsefn.recipes.recipe import Recipe
from sparsefn.solving.solvers import refit
from sparsefn.tuning import latency, options
from sparsefn.tuning.allocating import allocate
from sparsefn.tuning.prediction import Roundings, predicted_errors
from sparsefn.tuning.targets import Forward, Target
from sparsefn.tuning.trials import Trial, file_bytes
from sparsefn.tuning.work import relative_time, work_shares


class SearchSpace:
    """The layers and their options. A `choice` is a list with the index of one option per layer.

    Attributes:
        given: the user's batches alone.
        options: what each layer is offered.
        taken: for each layer, what each of those comes to, as not every layer or target takes them all.
        rows: for each layer, its row in the integer program. Layers with one row get one option.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: list[Any] | None,
        where: Selector,
        choices: list[options.Option],
        solver: Any,
        target: Target | None = None,
        tokenizer: Any = None,
    ) -> None:
        self.model, self.batches, self.options, self.solver = model, batches, choices, solver
        self.given, self.tokenizer = Calibration.of(model, batches, {}), tokenizer
        known = all_weights(model)
        self.layouts = {
            n: known.layout_of(n) for n in select_weights(where, dict(model.named_parameters()))
        }
        self.embeddings = embedding_names(model)
        self.sizes = torch.tensor(
            [self.given.dense(name).numel() for name in self.layouts], dtype=torch.float64
        )
        self.count = int(self.sizes.sum())
        self.target, named = target, solver and Recipe({"solver": solver}).solver
        self.solves = named is not None and named.solve is not None
        self.generates = (named or refit()).generates
        self.may_float = any(not o.activations or o.dynamic for o in choices)
        self.rows = _shared_rows(self.layouts, len({option[1:] for option in choices}) > 1)

    @functools.cached_property
    def data(self) -> Calibration:
        """The batches with a language model's own text, which is written once for all trials."""
        # A solver that takes none of that text is still chosen for by it.
        multiple = self.generates or refit().generates * bool(self.given.calls)
        return blended(self.given, multiple, 0, self.tokenizer)

    @functools.cached_property
    def taken(self) -> dict[str, list[options.Option]]:
        return {
            name: [
                option if at in self._roundings.get(name, ()) else option.with_float_input
                for at, option in enumerate(runnable)
            ]
            for name, runnable in self._runnable.items()
        }

    @functools.cached_property
    def _roundings(self) -> Roundings:
        """Each kind of input is calibrated once. That leaves the most sensitive in float."""
        found: dict[str, dict[int, Activation]] = collections.defaultdict(dict)
        for inputs in dict.fromkeys(option[2:] for option in self.options if option.activations):
            wanted = {n: [o[2:] == inputs for o in own] for n, own in self._runnable.items()}
            if not (where := Weights({n: self.layouts[n] for n in wanted if any(wanted[n])})):
                continue
            format, dynamic = inputs
            assert format is not None
            rule = options.input_scales(format, self.may_float)
            fit = getattr(scales, rule)() if rule else None
            tx = quantize_activations(where, format, dynamic=dynamic, scales=fit)
            params = model_state.params(self.model)
            small = finalize(tx, *oneshot(tx, params, model=self.model, batches=self.data.blend))
            self._require_support(small)
            for name, rounding in activation_hooks(small).items():
                found[name] |= {at: rounding for at, has in enumerate(wanted[name]) if has}
        return found

    @functools.cached_property
    def _runnable(self) -> dict[str, list[options.Option]]:
        """The options of each layer, with a float input where no kernel would take a rounded one."""
        rounds = any(option.activations for option in self.options)
        products = running_times(self.data.operations).keys() - self.embeddings if rounds else set()

        def runnable(name: str, option: options.Option) -> options.Option:
            is_matrix = self.given.dense(name).ndim == 2  # no runtime has a dynamic convolution
            takes_it = name in products and (is_matrix or not option.dynamic)
            return option if takes_it else option.with_float_input

        return {name: [runnable(name, option) for option in self.options] for name in self.layouts}

    def _require_support(self, small: Tree) -> None:
        if self.target and (
            refused := support(self.target.exporter, self.model, small).column("refused")
        ):
            name, cause = next(iter(refused.items()))
            raise ValueError(f"the target {self.target.name!r} cannot run {name!r}: {cause}.")

    def fingerprint(self, *settings: Any) -> int:
        """A checksum of the model, the data and the settings. Stored searches hold it."""
        tensors = [*self.float_leaves(), *trees.tensors(list(self.given.calls)).values()]
        sums = [f"{float(x.detach().double().abs().sum()):.6g}" for x in tensors]
        facts = [sums, list(self.layouts), self.options, self.solver, settings]
        facts += [self.target.name] if self.target else []
        return zlib.crc32(repr(facts).encode())

    def float_leaves(self) -> list[Tensor]:
        return [*self.model.parameters(), *model_state.buffers(self.model).values()]

    def predicted_errors(self) -> Tensor:
        return predicted_errors(self.data, self.layouts, self.taken, self.solves, self._roundings)

    def allocate(self, errors: Tensor, costs: Tensor, budget: float) -> list[int]:
        """The choice with the least total error at a total cost within `budget`."""
        rows, blank = torch.tensor(self.rows), errors.new_zeros(max(self.rows) + 1, errors.shape[1])
        by_row = allocate(blank.index_add(0, rows, errors), blank.index_add(0, rows, costs), budget)
        return [by_row[row] for row in self.rows]

    def costs(self, kind: str | None) -> Tensor:
        """Returns `[layer, option]` in the unit of the budget: seconds, unpruned weights or bytes.

        For "work" it is the layer's share of the float model's time, plus its share of the bytes.
        """
        if kind == "work":
            sizes = self.costs(None)
            return self._times() + sizes / sum(self.given.dense(n).nbytes for n in self.layouts)
        if kind == "seconds" and self.target:
            return self._times() * self.float_seconds
        if kind == "seconds":
            return latency.layer_seconds(self.model, self.layouts, self.options, self.data.calls[0])
        if kind == "sparsity":
            sparsities = self.sizes.new_tensor([option.sparsity for option in self.options])
            return self.sizes[:, None] - self.sizes.outer(sparsities).round()
        in_file = kind == "bytes"
        rows = [
            [o.bytes(self.given.dense(n), layout) + in_file * o.header(n) for o in self.taken[n]]
            for n, layout in self.layouts.items()
        ]
        return torch.tensor(rows, dtype=torch.float64)

    def _times(self) -> Tensor:
        shapes = {name: tuple(self.given.dense(name).shape) for name in self.layouts}
        shares = work_shares(self.data.operations, self.layouts, shapes)
        rows = [[shares[n] * relative_time(o) for o in taken] for n, taken in self.taken.items()]
        return torch.tensor(rows, dtype=torch.float64)

    @functools.cached_property
    def example(self) -> Call:
        """What exports are traced and timed on. Unlike a call for calibration, it keeps its padding."""
        return call_of(self.model, self.batches[0]) if self.batches else self.data.calls[0]

    @functools.cached_property
    def float_seconds(self) -> float:
        """The time of the float model in the target."""
        return self.exported(model_state.params(self.model))[1]

    def exported(self, small: Tree) -> tuple[Forward, float]:
        """The export of `small`, which is called as the model is, and its time."""
        assert self.target is not None
        forward = self.target.load(self.model, small, self.example)
        return forward, latency.seconds_of_call(forward, self.example)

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
        if kind == "seconds" and self.target:
            return limit
        if kind == "seconds":
            whole = latency.seconds_of(
                self.model, model_state.params(self.model), self.data.calls[0]
            )
            plain = options.Option(0.0, None)
            floats = costs[:, self.options.index(plain)] if plain in self.options else costs.amax(1)
            return limit - max(0.0, whole - float(floats.sum()))
        others = sum(map(stored_bytes, self.float_leaves())) - sum(
            self.given.dense(n).nbytes for n in self.layouts
        )
        names = [name for name, _ in (*self.model.named_parameters(), *self.model.named_buffers())]
        return limit - others - sum(100 + 3 * len(name) for name in names)

    def recipe(self, choice: list[int]) -> Recipe:
        chosen = {name: self.taken[name][at] for name, at in zip(self.layouts, choice, strict=True)}
        return options.recipe_for(chosen, self.embeddings, self.solver, self.may_float)

    def compressed(self, choice: list[int]) -> Tree:
        recipe = self.recipe(choice)
        tx, params = recipe.build(self.model), model_state.params(self.model)
        result = oneshot(
            tx, params, model=self.model, batches=self.data.blend, solver=recipe.solver
        )
        return finalize(tx, *result, buffers=model_state.buffers(self.model))

    def measured(self, small: Tree, choice: list[int], kind: str | None) -> dict[str, Any]:
        masks = [getattr(small[name], "mask", None) for name in self.layouts]
        found = {
            "bytes": file_bytes(small),
            "bits": 8 * sum(stored_bytes(small[name]) for name in self.layouts) / self.count,
            "sparsity": sum(int((~mask).count_nonzero()) for mask in masks if mask is not None)
            / self.count,
        }
        if self.target or any(option.activations for option in self.options):
            rounded = activation_hooks(small).keys() & self.layouts.keys()
            found["rounded_inputs"] = len(rounded)
        if kind == "seconds" and not self.target:
            found[kind] = latency.seconds_of(self.model, small, self.data.calls[0])
        return found


def _shared_rows(layouts: Mapping[str, Layout], has_formats: bool) -> list[int]:
    """A server runs fused layers in one format, and transformers reads all stacked experts in one."""
    experts = tuple(name for name, layout in layouts.items() if layout.stack_axis)
    groups = [*fused_groups(layouts), experts] if has_formats else []
    first = {name: group[0] for group in groups for name in group}
    rows: dict[str, int] = {}
    return [rows.setdefault(first.get(name, name), len(rows)) for name in layouts]


def excess(kind: str, value: float, limit: float) -> float:
    """How far a measurement is on the wrong side of its limit."""
    return limit - value if kind == "sparsity" else value - limit

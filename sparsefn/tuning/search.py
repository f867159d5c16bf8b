"""`tune`: the search for each layer's sparsity and format."""

from __future__ import annotations

import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.core import modules, trees
from sparsefn.core.extras import optional
from sparsefn.core.finalize import finalize
from sparsefn.core.formats import Format, integer
from sparsefn.core.layers import embedding_names, weights
from sparsefn.core.progress import say
from sparsefn.core.schedules import require_count, require_within
from sparsefn.core.selectors import Selector, select_weights
from sparsefn.core.table import Table
from sparsefn.core.trees import Tree
from sparsefn.oneshot.batches import require_several
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.compress import oneshot
from sparsefn.recipes.recipe import Recipe
from sparsefn.storage.packing import stored_bytes
from sparsefn.tuning import latency, options
from sparsefn.tuning.allocating import allocate
from sparsefn.tuning.harm import harms
from sparsefn.tuning.trials import Evaluate, Record, file_bytes, score_of

_CLOSE = 1.02  # sizes nearer than this are not worth another trial
_FIRST = 5 / 8  # bytes for each weight


class Tuned(NamedTuple):
    """A model that was evaluated and met the budget, a recipe that reproduces it, and every trial."""

    small: Tree
    recipe: Recipe
    trials: Table


class BudgetError(ValueError):
    """No trial met the budget. `trials` holds them."""

    def __init__(self, problem: str, trials: Table) -> None:
        super().__init__(f"{problem}\n{trials}")
        self.trials = trials


def tune(
    model: nn.Module,
    evaluate: Evaluate,
    *,
    batches: Iterable[Any],
    max_drop: float | None = None,
    max_bytes: float | None = None,
    max_bits: float | None = None,
    min_sparsity: float | None = None,
    max_seconds: float | None = None,
    where: Selector | None = None,
    formats: Sequence[Format | None] | None = None,
    sparsities: Sequence[float] | None = None,
    solver: str | dict[str, Any] = "refit",
    aim: float = 0.5,
    trials: int = 10,
    time_limit: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Tuned:
    """The smallest model within `max_drop`, or the best within one of the other budgets.

    Args:
        evaluate: `(forward) -> score`, where higher is better and `forward` is called as the model is.
        batches: calibration data, as for `sf.oneshot`.
        max_drop: the most that the score may fall, in its own units. Beside another budget it is a check.
        max_bytes: the size of the whole file.
        max_bits, min_sparsity: means over the selected weights. Bits count scales and masks.
        max_seconds: the measured latency of `sf.export.module` on the first batch.
        where: by default every matrix, embeddings included; for `min_sparsity`, `sf.weights(model)`.
        formats, sparsities: what each layer chooses among.
        solver: as a recipe names it.
        aim: the search steers for this share of `max_drop`, as a score that it chose by flatters the result.
        trials, time_limit: the most evaluations beside the float model's, and seconds before the last starts.
        checkpoint: a file in which progress is kept, and from which the same call goes on.
    """
    began = time.monotonic()
    optional("scipy", "analysis")
    limits = {
        "bytes": max_bytes,
        "bits": max_bits,
        "sparsity": min_sparsity,
        "seconds": max_seconds,
    }
    kind, limit = _budget(max_drop, limits)
    require_count("trials", trials, least=1)
    require_within("aim", aim, 0, 1)
    where = weights(model, None if kind == "sparsity" else "*") if where is None else where
    space = _Space(
        model, list(require_several(batches)), where, _options(kind, formats, sparsities), solver
    )
    record = Record(
        None if checkpoint is None else Path(checkpoint), space.fingerprint(max_drop, limits, aim)
    )
    baseline = record.once("baseline", lambda: score_of(model, modules.params(model), evaluate))
    if not math.isfinite(baseline):
        raise ValueError(f"the float model scores {baseline}. Check evaluate.")
    harm, costs = record.once("harms", space.harms), record.once("costs", lambda: space.costs(kind))
    done: list[dict[str, Any]] = record.setdefault("trials", [])

    def meets(trial: dict[str, Any], share: float = 1.0) -> bool:
        accurate = max_drop is None or baseline - trial["score"] <= share * max_drop + 1e-9
        return accurate and (kind is None or _excess(kind, trial[kind], limit) <= 0)

    def merit(trial: dict[str, Any]) -> tuple[Any, ...]:
        return (
            (meets(trial), trial["score"])
            if kind
            else (meets(trial), meets(trial, aim), -trial["bytes"])
        )

    while len(done) < trials and not (
        done and time_limit is not None and time.monotonic() - began > time_limit
    ):
        budget = (
            space.within(kind, limit, costs, done)
            if kind
            else _bisected(costs, done, lambda t: meets(t, aim), space.count)
        )
        choice = None if budget is None else allocate(harm, costs, budget)
        if choice is None or any(choice == trial["choice"] for trial in done):
            break
        small = space.compressed(choice)
        trial = {"score": score_of(model, small, evaluate), **space.measured(small, choice, kind)}
        trial |= {
            "cost": float(costs.gather(1, torch.tensor(choice)[:, None]).sum()),
            "choice": choice,
        }
        best = meets(trial) and all(merit(trial) > merit(other) for other in done)
        done.append(trial)
        record.note(**({"small": small, "best": len(done)} if best else {}))
        say(
            f"trial {len(done)}: {trial['bytes']:,} bytes, score {trial['score']:.4g} against {baseline:.4g}"
        )

    table = _table(
        done, baseline, meets, record.get("best"), sum(map(stored_bytes, space.data_leaves()))
    )
    if "small" not in record:
        raise BudgetError(
            "no trial met the budget. Loosen it, allow more trials, or offer other formats.", table
        )
    return Tuned(record["small"], space.recipe(done[record["best"] - 1]["choice"]), table)


class _Space:
    """The layers, their options, and what a choice of one for each costs."""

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
        known = weights(model, include="*")
        self.layouts = {
            n: known.layout_of(n) for n in select_weights(where, dict(model.named_parameters()))
        }
        self.tables = embedding_names(model)
        self.sizes = torch.tensor(
            [self.data.dense(name).numel() for name in self.layouts], dtype=torch.float64
        )
        self.count = int(self.sizes.sum())
        self.solves = self.recipe([0] * len(self.layouts)).solver.solve is not None  # type: ignore[union-attr]

    def fingerprint(self, *settings: Any) -> int:
        tensors = [
            *self.model.parameters(),
            *trees.tensors([[c[0], c[1]] for c in self.data.calls]).values(),
        ]
        sums = [float(x.detach().double().abs().sum()) for x in tensors]
        return zlib.crc32(
            repr(
                [
                    [f"{s:.6g}" for s in sums],
                    list(self.layouts),
                    self.options,
                    self.solver,
                    settings,
                ]
            ).encode()
        )

    def data_leaves(self) -> list[Tensor]:
        return [*self.model.parameters(), *modules.buffers(self.model).values()]

    def harms(self) -> Tensor:
        return harms(
            self.data,
            self.layouts,
            self.options,
            set(self.layouts) - self.tables if self.solves else set(),
        )

    def costs(self, kind: str | None) -> Tensor:
        """`[layer, option]`, in seconds, in weights that stay, or in bytes."""
        if kind == "seconds":
            return latency.layer_seconds(self.model, self.layouts, self.options, self.data.calls[0])
        if kind == "sparsity":
            return (
                self.sizes[:, None]
                - (
                    self.sizes[:, None]
                    * torch.tensor([o.sparsity for o in self.options], dtype=torch.float64)
                ).round()
            )
        rows = [
            [o.bytes(self.data.dense(n), layout) for o in self.options]
            for n, layout in self.layouts.items()
        ]
        return torch.tensor(rows, dtype=torch.float64)

    def within(
        self, kind: str, limit: float, costs: Tensor, done: list[dict[str, Any]]
    ) -> float | None:
        """The total cost to allow next. Only a trial shows the exact size or time."""
        if done and _excess(kind, done[-1][kind], limit) <= 0:
            return None
        if kind in ("bits", "sparsity"):
            return self.count * (limit / 8 if kind == "bits" else 1 - limit)
        if done:
            return float(
                done[-1]["cost"] - 1.5 * (done[-1][kind] - limit) - 0.002 * limit * len(done)
            )
        if kind == "seconds":
            whole = latency.seconds_of(self.model, modules.params(self.model), self.data.calls[0])
            plain = options.Option(0.0, None)
            floats = costs[:, self.options.index(plain)] if plain in self.options else costs.amax(1)
            return limit - max(0.0, whole - float(floats.sum()))
        others = sum(map(stored_bytes, self.data_leaves())) - sum(
            self.data.dense(n).nbytes for n in self.layouts
        )
        names = [name for name, _ in (*self.model.named_parameters(), *self.model.named_buffers())]
        header = sum(100 + 3 * len(n) for n in names) + sum(450 + 8 * len(n) for n in self.layouts)
        return limit - others - header

    def recipe(self, choice: list[int]) -> Recipe:
        chosen = {name: self.options[at] for name, at in zip(self.layouts, choice, strict=True)}
        return options.recipe_for(chosen, self.tables, self.solver)

    def compressed(self, choice: list[int]) -> Tree:
        recipe = self.recipe(choice)
        tx, given = recipe.build(self.model), {"model": self.model, "batches": self.batches}
        solver = recipe.solver if recipe.data["chain"] else None
        result = oneshot(tx, modules.params(self.model), **given, solver=solver)  # type: ignore[arg-type]
        return finalize(tx, *result, buffers=modules.buffers(self.model))

    def measured(self, small: Tree, choice: list[int], kind: str | None) -> dict[str, Any]:
        masks = [getattr(small[name], "mask", None) for name in self.layouts]
        found = {
            "bytes": file_bytes(small),
            "bits": 8 * sum(stored_bytes(small[name]) for name in self.layouts) / self.count,
            "sparsity": sum(int((~mask).count_nonzero()) for mask in masks if mask is not None)
            / self.count,
        }
        return found | (
            {"seconds": latency.seconds_of(self.model, small, self.data.calls[0])}
            if kind == "seconds"
            else {}
        )


def _budget(max_drop: float | None, limits: dict[str, float | None]) -> tuple[str | None, float]:
    given = {kind: limit for kind, limit in limits.items() if limit is not None}
    if len(given) > 1 or (not given and max_drop is None):
        raise ValueError(
            "pass max_drop, or one of max_bytes, max_bits, min_sparsity and max_seconds, or both"
        )
    for kind, limit in {"max_drop": max_drop or 0, **given}.items():
        require_within(kind, limit, 0, 1 if kind == "sparsity" else math.inf)
    return next(iter(given.items()), (None, 0.0))


def _options(
    kind: str | None, formats: Sequence[Format | None] | None, sparsities: Sequence[float] | None
) -> list[options.Option]:
    usual: dict[str | None, Any] = {
        "sparsity": ([None], [step / 40 for step in range(39)]),
        "seconds": (options.FOR_SPEED, (0.0, 0.9)),
    }
    own = usual.get(kind, (options.FOR_SIZE, (0.0, 0.7, 0.85)))
    formats, sparsities = (
        own[0] if formats is None else formats,
        own[1] if sparsities is None else sparsities,
    )
    if (
        not formats
        or not sparsities
        or not all(f is None or isinstance(f, Format) for f in formats)
    ):
        raise ValueError(
            "formats is a list such as [sf.formats.integer(4), None], and sparsities one such as [0, 0.5]"
        )
    for sparsity in sparsities:
        require_within("each sparsity", sparsity, 0, 1)
    return options.options_of(
        sparsities, formats, integer(8, symmetric=False) if kind == "seconds" else None
    )


def _excess(kind: str, value: float, limit: float) -> float:
    return limit - value if kind == "sparsity" else value - limit


def _bisected(
    costs: Tensor, done: list[dict[str, Any]], passes: Callable[[Any], bool], count: int
) -> float | None:
    """The bytes to try next: between the smallest trial that passed and the largest below it that failed."""
    least, most = float(costs.amin(1).sum()), float(costs.amax(1).sum())
    passed = min((trial["cost"] for trial in done if passes(trial)), default=math.inf)
    failed = max((t["cost"] for t in done if not passes(t) and t["cost"] < passed), default=0.0)
    if not done:
        return min(max(_FIRST * count, least), most)
    if math.isinf(passed):
        return min(1.6 * failed, most)
    if not failed:
        return max(passed / 1.4, least)
    return math.sqrt(passed * failed) if passed > _CLOSE * failed else None


def _table(
    done: list[dict[str, Any]],
    baseline: float,
    meets: Callable[[Any], bool],
    best: int | None,
    whole: int,
) -> Table:
    rows = {
        str(number): {
            **{key: value for key, value in trial.items() if key not in ("cost", "choice")},
            "drop": baseline - trial["score"],
            "met": meets(trial),
        }
        for number, trial in enumerate(done, 1)
    }
    return Table(
        rows,
        "Trials",
        {"float_score": baseline, "float_bytes": whole, "chosen": best and str(best)},
    )

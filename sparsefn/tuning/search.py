"""`tune`: the search for each layer's sparsity and format."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.progress import print_line
from sparsefn.base.selectors import Selector
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.base.validation import require_count, require_within
from sparsefn.formats import Format, integer
from sparsefn.formats.packing import stored_bytes
from sparsefn.models import state as model_state
from sparsefn.models.batches import require_several
from sparsefn.models.weights import embedding_names, product_names, weights
from sparsefn.recipes.recipe import Recipe
from sparsefn.tuning import options
from sparsefn.tuning.allocating import allocate
from sparsefn.tuning.space import Space, excess
from sparsefn.tuning.trials import Evaluate, Record, Trial, score_of

_CLOSE = 1.05  # sizes nearer than this are not worth another trial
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


@torch.inference_mode(False)  # weighing the layers takes gradients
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
        where: by default `sf.weights(model)` with embeddings and heads; for `min_sparsity`, without.
        formats, sparsities: what each layer chooses among.
        solver: as a recipe names it.
        aim: under `max_drop`, the result does at most this share of the predicted harm of the mildest trial
            that failed. The trials just short of failing are the lucky ones, and fail on other data.
        trials, time_limit: the most evaluations beside the float model's, and seconds before the last starts.
        checkpoint: a file in which progress is kept, and from which the same call goes on.
    """
    began = time.monotonic()
    import_optional("scipy", "analysis")
    limits = {
        "bytes": max_bytes,
        "bits": max_bits,
        "sparsity": min_sparsity,
        "seconds": max_seconds,
    }
    kind, limit = _budget(max_drop, limits)
    require_count("trials", trials, least=1)
    require_within("aim", aim, 0.01, 1)
    if where is None:
        known = product_names(model) | embedding_names(model)
        where = weights(model, None if kind == "sparsity" else lambda name, _: name in known)
    if not isinstance(solver, str | dict):
        raise TypeError(
            'name the solver as a recipe does: "nearest", or {"refit": {"effort": "fast"}}'
        )
    space = Space(
        model, list(require_several(batches)), where, _options(kind, formats, sparsities), solver
    )
    record = Record(
        None if checkpoint is None else Path(checkpoint), space.fingerprint(max_drop, limits, aim)
    )
    baseline = record.once("baseline", lambda: score_of(model, model_state.params(model), evaluate))
    if not math.isfinite(baseline):
        raise ValueError(f"the float model scores {baseline}. Check evaluate.")
    harm, costs = record.once("harms", space.harms), record.once("costs", lambda: space.costs(kind))
    done: list[Trial] = record.setdefault("trials", [])

    def meets(trial: Trial) -> bool:
        accurate = max_drop is None or baseline - trial["score"] <= max_drop + 1e-9
        accurate = accurate and math.isfinite(trial["score"])
        return accurate and (kind is None or excess(kind, trial[kind], limit) <= 0)

    def safe_harm() -> float:
        return float(aim * min((t["harm"] for t in done if not meets(t)), default=math.inf))

    def merit(trial: Trial) -> tuple[Any, ...]:
        return (
            (trial["score"], -trial["harm"])
            if kind
            else (trial["harm"] <= safe_harm(), -trial["bytes"])
        )

    def best() -> Trial | None:
        return done[record["best"] - 1] if "best" in record else None

    def next_choice() -> list[int] | None:
        if kind:
            budget = space.within(kind, limit, costs, done)
        else:
            budget = _bisected(costs, done, meets, space.count)
        choice = None if budget is None else allocate(harm, costs, budget)
        if any(choice == trial["choice"] for trial in done):
            choice = None
        if kind or math.isinf(safe_harm()) or (choice and len(done) + 1 < trials):
            return choice
        # The edge is found, or one trial is left: step back from it.
        safe, kept = allocate(costs, harm, safe_harm()), best()
        choice = choice if choice and not kept and _total(harm, choice) < safe_harm() else safe
        if any(choice == t["choice"] and (t is kept or not meets(t)) for t in done):
            return None
        settled = kept and merit(kept)[0] and kept["cost"] <= _CLOSE * _total(costs, choice)
        return None if settled else choice

    if (kept := best()) and not meets(
        {**kept, "score": score_of(model, record["small"], evaluate)}
    ):
        raise ValueError(f"{checkpoint} is from a search with another evaluate. Delete it.")
    while len(done) < trials and (choice := next_choice()):
        if done and time_limit is not None and time.monotonic() - began > time_limit:
            break
        small, kept = space.compressed(choice), best()
        trial = {"score": score_of(model, small, evaluate), **space.measured(small, choice, kind)}
        trial |= {"cost": _total(costs, choice), "harm": _total(harm, choice), "choice": choice}
        done.append(trial)
        better = meets(trial) and (kept is None or merit(trial) > merit(kept))
        record.note(**({"small": small, "best": len(done)} if better else {}))
        scores = f"score {trial['score']:.4g} against {baseline:.4g}"
        print_line(f"trial {len(done)}: {trial['bytes']:,} bytes, {scores}")

    table = _table(
        done, baseline, meets, record.get("best"), sum(map(stored_bytes, space.data_leaves()))
    )
    if "small" not in record:
        raise BudgetError(
            "no trial met the budget. Loosen it, allow more trials, or offer other formats.", table
        )
    return Tuned(record["small"], space.recipe(done[record["best"] - 1]["choice"]), table)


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
        "sparsity": ([None], [step / 40 for step in range(40)]),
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


def _total(by_option: Tensor, choice: list[int]) -> float:
    return float(by_option.gather(1, torch.tensor(choice)[:, None]).sum())


def _bisected(
    costs: Tensor, done: list[Trial], passes: Callable[[Any], bool], count: int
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
    done: list[Trial],
    baseline: float,
    meets: Callable[[Any], bool],
    best: int | None,
    whole: int,
) -> Table:
    rows = {
        str(number): {
            **{key: value for key, value in trial.items() if key not in ("cost", "harm", "choice")},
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

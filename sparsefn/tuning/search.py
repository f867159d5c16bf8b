"""`tune`: the search for each layer's sparsity and format."""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.progress import print_line
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.base.validation import require_count, require_within
from sparsefn.formats import Format
from sparsefn.formats.packing import stored_bytes
from sparsefn.models import state as model_state
from sparsefn.models.batches import require_several
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.weights import embedding_names, product_names, recurrent_names, weights
from sparsefn.recipes.recipe import Recipe
from sparsefn.tuning import options
from sparsefn.tuning.search_space import SearchSpace, excess
from sparsefn.tuning.targets import Target, TargetName, target_named
from sparsefn.tuning.trials import Checkpoint, Evaluate, Trial, evaluated, score_of

_SIZE_TOLERANCE = 1.05  # sizes nearer than this are not worth another trial
_FIRST_BYTES_PER_WEIGHT = 5 / 8


class Tuned(NamedTuple):
    """What `sf.tune` returns.

    Attributes:
        small: the finalized tree of the chosen trial, which was evaluated and met the budget.
        recipe: a recipe that reproduces it, through `sf.oneshot` with `solver=recipe.solver`.
        trials: a row for each trial, with its score, drop, bytes, bits, sparsity and whether it `met`
            the budget. With a target it also has what it `ran_in`, and an export's `seconds`. The summary
            names the `chosen` one.
    """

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
    batches: Iterable[Any] | None = None,
    max_drop: float | None = None,
    max_bytes: float | None = None,
    max_bits: float | None = None,
    min_sparsity: float | None = None,
    max_seconds: float | None = None,
    target: TargetName | None = None,
    where: Selector | None = None,
    formats: Sequence[Format | None] | None = None,
    activations: Sequence[Format | None] | None = None,
    sparsities: Sequence[float] | None = None,
    solver: str | dict[str, Any] | None = None,
    aim: float = 0.5,
    trials: int = 10,
    time_limit: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
) -> Tuned:
    """Searches for each layer's sparsity and format, to meet a budget of accuracy, size or speed.

    It weighs the error that each option leaves after the solver by the Fisher matrix, picks one option
    per layer with an integer program, compresses by `sf.oneshot`, and evaluates the result. With
    `max_drop` alone it bisects for a small model. With another budget it finds the best model within that.

    With a `target` it chooses each layer's input format too, and `max_drop` alone asks for as much of
    the model in int8 as that allows. Each trial that passes in `sf.apply` is exported, and its score
    and its time are then the export's own. Layers that a server fuses always get one format.

    Args:
        model: the trained module. It runs in eval mode, and is not changed.
        evaluate: `(forward) -> score`, where `forward` is called as the model is. Higher is better,
            so negate a loss. A trial that scores NaN fails.
        batches: calibration data, as for `sf.oneshot`. It is read once and kept. A causal language
            model adds text of its own, once for all trials, and so needs none.
        max_drop: the most that the score may fall, in its own units. Beside another budget, it only
            rejects trials.
        max_bytes: the largest size of the file that `sf.save` writes.
        max_bits: the largest mean bits per selected weight, with scales and masks.
        min_sparsity: the least share of the selected weights to prune.
        max_seconds: the longest that the first batch may take, measured here in the `target`, or
            else in `sf.export.module`.
        target: where the model will run: "onnx" (ONNX Runtime), "openvino", "program" (ExecuTorch)
            or "module". It is exported with the first batch as its example.
        where: the weights to compress. By default they are `sf.weights(model)` and also, except under
            `min_sparsity`, embeddings and heads.
        formats: the formats that each layer chooses among, with None for float. By default they are
            integers of 2 to 8 bits, and float. For a target they are int8 and float, unless the
            budget is one of size.
        activations: the formats that each layer's input chooses among, with None for float. By
            default they are uint8 and float for a target, and else float.
        sparsities: the sparsities that each layer chooses among. By default they are 0, 0.7 and 0.85,
            and for a target only 0.
        solver: the solver as a recipe names it, such as "gptq" or `{"refit": {"effort": "fast"}}`.
            By default it is "refit", and with rounded activations that of `sf.oneshot`.
        aim: a safety margin under `max_drop`. The result's predicted error is at most this share of
            that of the mildest failed trial. With 1 it is the smallest trial that passed.
        trials: the most compressed models to evaluate.
        time_limit: the seconds after which no further trial starts.
        checkpoint: a file in which progress is kept. The same call resumes from it.
        tokenizer: for the text that a language model writes, as in `sf.oneshot`.

    Returns:
        A named tuple `(small, recipe, trials)`: the finalized tree, a recipe that reproduces it, and a
        table of all trials.

    Raises:
        ValueError: if no trial met the budget. Its `trials` attribute holds the table.

    >>> model, x = torch.nn.Linear(32, 8), torch.randn(64, 32)
    >>> evaluate = lambda forward: -float((forward(x) - model(x)).square().mean())
    >>> result = sf.tune(model, evaluate, batches=[x], max_bits=6)
    >>> result.trials["1"]["bits"] <= 6
    True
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
    if not isinstance(solver, str | dict | None):
        raise TypeError(
            'name the solver as a recipe does: "nearest", or {"refit": {"effort": "fast"}}'
        )
    runs_in = None if target is None else target_named(target)
    for_speed = target is not None or activations is not None
    candidates = _options(kind, formats, activations, sparsities, runs_in)
    solver, record = solver or (None if for_speed else "refit"), Checkpoint(checkpoint)
    if batches is None and not is_causal_language_model(model):
        raise ValueError("pass batches=. Only a causal language model can write its own data.")
    kept_batches = None if batches is None else list(require_several(batches))
    for selector in _selectors(model, where, kind):
        space = SearchSpace(model, kept_batches, selector, candidates, solver, runs_in, tokenizer)
        if record.adopts(space.fingerprint(max_drop, limits, aim)):
            break
    else:
        raise ValueError(
            f"{checkpoint} is from a search with another model, data or budget. Name another "
            "checkpoint, or delete that one."
        )
    if "best" not in record:  # with a best trial, that shows below whether `evaluate` is the same
        score = score_of(model, model_state.params(model), evaluate)
        if not math.isfinite(score):
            raise ValueError("evaluate gives the float model no finite score. Check evaluate.")
        if score != record.get("baseline"):
            record.note(baseline=score, trials=[])
    baseline = record["baseline"]
    if target:
        record.once("float_seconds", lambda: space.float_seconds)
    errors = record.once("harms", space.predicted_errors)
    costs = record.once("costs", lambda: space.costs(kind or ("work" if for_speed else None)))
    done: list[Trial] = record.setdefault("trials", [])

    def is_accurate(score: float) -> bool:
        return math.isfinite(score) and (max_drop is None or baseline - score <= max_drop + 1e-9)

    def meets(trial: Trial) -> bool:
        is_within = kind is None or excess(kind, trial[kind], limit) <= 0
        return is_within and is_accurate(trial["score"])

    def scored(small: Tree) -> Trial:
        """An export is slow to make, so a trial that fails without one gets none."""
        if target is None:
            return {"score": score_of(model, small, evaluate)}
        screens = max_drop is not None and kind != "seconds"
        if screens and not is_accurate(score := score_of(model, small, evaluate)):
            return {"score": score, "ran_in": "sf.apply"}
        forward, seconds = space.exported(small)
        return {"score": evaluated(forward, evaluate), "ran_in": target, "seconds": seconds}

    def error_allowed() -> float:
        return float(aim * min((t["harm"] for t in done if not meets(t)), default=math.inf))

    def merit(trial: Trial) -> tuple[Any, ...]:
        if kind:
            return trial["score"], -trial["harm"]
        return trial["harm"] <= error_allowed(), -trial["cost" if for_speed else "bytes"]

    def best() -> Trial | None:
        return done[record["best"] - 1] if "best" in record else None

    def next_choice() -> list[int] | None:
        if kind or not for_speed:
            budget = (
                space.next_cost_limit(kind, limit, costs, done)
                if kind
                else _next_bisection(costs, done, meets, space.count)
            )
            choice = None if budget is None else space.allocate(errors, costs, budget)
        elif not done:
            choice = space.allocate(errors, costs, 0.0)
        else:
            allowed = _next_error(done, meets, baseline, max_drop or 0.0)
            choice = None if allowed is None else space.allocate(costs, errors, allowed)
        if any(choice == trial["choice"] for trial in done):
            choice = None
        if kind or math.isinf(error_allowed()) or (choice and len(done) + 1 < trials):
            return choice
        # The edge is found, or one trial is left: step back from it.
        safe, kept = space.allocate(costs, errors, error_allowed()), best()
        choice = (
            choice if choice and not kept and _total(errors, choice) < error_allowed() else safe
        )
        if any(choice == t["choice"] and (t is kept or not meets(t)) for t in done):
            return None
        settled = (
            kept and merit(kept)[0] and kept["cost"] <= _SIZE_TOLERANCE * _total(costs, choice)
        )
        return None if settled else choice

    if best() and not is_accurate(scored(record["small"])["score"]):
        raise ValueError(f"{checkpoint} is from a search with another evaluate. Delete it.")
    while len(done) < trials and (choice := next_choice()):
        if done and time_limit is not None and time.monotonic() - began > time_limit:
            break
        small, kept = space.compressed(choice), best()
        trial = {**scored(small), **space.measured(small, choice, kind)}
        trial |= {"cost": _total(costs, choice), "harm": _total(errors, choice), "choice": choice}
        done.append(trial)
        better = meets(trial) and (kept is None or merit(trial) > merit(kept))
        record.note(**({"small": small, "best": len(done)} if better else {}))
        scores = f"score {trial['score']:.4g} against {baseline:.4g}"
        timing = f", {1000 * trial['seconds']:.3g} ms" if "seconds" in trial else ""
        print_line(f"trial {len(done)}: {trial['bytes']:,} bytes{timing}, {scores}")

    _require_higher_is_better(done, baseline, max_drop)
    table = _table(
        done, baseline, meets, record.get("best"), sum(map(stored_bytes, space.float_leaves()))
    )
    if target:
        table.summary["float_seconds"] = record["float_seconds"]
    if "small" not in record:
        raise BudgetError(
            "no trial met the budget. Loosen it, allow more trials, or offer other formats.", table
        )
    return Tuned(record["small"], space.recipe(done[record["best"] - 1]["choice"]), table)


def _selectors(model: nn.Module, where: Selector | None, kind: str | None) -> Iterator[Selector]:
    """The weights to search over, and then those that a search of an earlier release had."""
    if where is None:
        known = product_names(model) | embedding_names(model)
        where = weights(model, None if kind == "sparsity" else lambda name, _: name in known)
    yield where
    names = select_weights(where, dict(model.named_parameters())).keys()
    if earlier := names - recurrent_names(model):
        yield lambda name, _: name in earlier


def _require_higher_is_better(done: list[Trial], baseline: float, max_drop: float | None) -> None:
    """Refuses a score that rises steadily and far with compression, as a loss does."""
    scores = [baseline, *(trial["score"] for trial in sorted(done, key=lambda t: t["harm"]))]
    is_rising = len(scores) > 3 and all(a < b for a, b in itertools.pairwise(scores))
    if is_rising and scores[-1] - baseline > max(max_drop or 0, abs(baseline) / 4):
        raise ValueError(
            f"the score rose with each stronger compression, from {baseline:.4g} to {scores[-1]:.4g}, "
            "so evaluate seems to return a loss. Higher must be better: return its negative."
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
    kind: str | None,
    formats: Sequence[Format | None] | None,
    activations: Sequence[Format | None] | None,
    sparsities: Sequence[float] | None,
    target: Target | None,
) -> list[options.Option]:
    usual: dict[str | None, Any] = {
        "sparsity": ([None], [step / 40 for step in range(40)]),
        "seconds": (options.FOR_SPEED, (0.0, 0.9)),
    }
    own = usual.get(kind, (options.FOR_SIZE, (0.0, 0.7, 0.85)))
    if (target or activations is not None) and kind != "sparsity":
        own = options.FOR_SIZE if kind in ("bytes", "bits") else options.FOR_TARGET, (0.0,)
    if activations is None:
        activations = (
            [options.UINT8, None] if target else [options.UINT8 if kind == "seconds" else None]
        )
    if not (
        isinstance(activations, Sequence)
        and activations
        and all(isinstance(f, Format | None) for f in activations)
    ):
        raise ValueError("activations is a list such as [sf.formats.integer(16), None]")
    formats = own[0] if formats is None else formats
    sparsities = own[1] if sparsities is None else sparsities
    if not (formats and sparsities and all(isinstance(f, Format | None) for f in formats)):
        raise ValueError(
            "formats is a list such as [sf.formats.integer(4), None], and sparsities one such as [0, 0.5]"
        )
    for sparsity in sparsities:
        require_within("each sparsity", sparsity, 0, 1)
    return options.options_of(sparsities, formats, activations, target.dynamic if target else None)


def _total(by_option: Tensor, choice: list[int]) -> float:
    return float(by_option.gather(1, torch.tensor(choice)[:, None]).sum())


def _next_bisection(
    costs: Tensor, done: list[Trial], passes: Callable[[Any], bool], count: int
) -> float | None:
    """Returns the bytes to try next, between the smallest pass and the largest failure below it."""
    least, most = float(costs.amin(1).sum()), float(costs.amax(1).sum())
    passed = min((trial["cost"] for trial in done if passes(trial)), default=math.inf)
    failed = max((t["cost"] for t in done if not passes(t) and t["cost"] < passed), default=0.0)
    if not done:
        return min(max(_FIRST_BYTES_PER_WEIGHT * count, least), most)
    if math.isinf(passed):
        return min(1.6 * failed, most)
    if not failed:
        return max(passed / 1.4, least)
    return math.sqrt(passed * failed) if passed > _SIZE_TOLERANCE * failed else None


def _next_error(
    done: list[Trial], passes: Callable[[Any], bool], baseline: float, max_drop: float
) -> float | None:
    """Returns the predicted error to allow next. A few layers have most of it, so cost is no guide."""
    if not (failures := [trial for trial in done if not passes(trial)]):
        return None
    failed = min(failures, key=lambda trial: trial["harm"])
    passed = [trial for trial in done if passes(trial) and trial["harm"] < failed["harm"]]
    if not passed:
        share = 0.7 * max_drop / (baseline - failed["score"])
        return float(failed["harm"] * min(max(share, 1 / 16), 1 / 2))
    best = max(passed, key=lambda trial: trial["harm"])
    if best["cost"] <= _SIZE_TOLERANCE * failed["cost"]:
        return None
    return math.sqrt(max(best["harm"], failed["harm"] / 256) * failed["harm"])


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

"""Scoring a trial, and the checkpoint from which a search resumes."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsefn.base.outputs import PathLike, check_file, holds_data
from sparsefn.base.trees import Tree
from sparsefn.models import runner
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.runner import apply
from sparsefn.storage.files import SAVED_TREE, load, save

Evaluate = Callable[[Callable[..., Any]], float]
Trial = dict[str, Any]
"""Its "choice", predicted "cost" and error (under "harm"), and its measured "score" and sizes."""


class Checkpoint(dict[str, Any]):
    """What a search has found so far. With a path, it is written there at each change.

    The keys are stored: "fingerprint", "baseline", "float_seconds", "costs", "harms" (the predicted
    errors), "trials", "best" (a trial's number, from 1) and "small" (its tree).
    """

    def __init__(self, path: PathLike | None) -> None:
        super().__init__()
        self.path = None if path is None else Path(path)
        if self.path is None:
            return
        if holds_data(self.path):
            stored = load(self.path) if SAVED_TREE.recognises(self.path) else None
            if not isinstance(stored, dict) or not {"fingerprint", "baseline"} <= stored.keys():
                raise ValueError(f"{path} exists and is not a search. Name another checkpoint.")
            self.update(stored)
        check_file(self.path, SAVED_TREE)

    def adopts(self, fingerprint: int) -> bool:
        """Whether it is of the search with this fingerprint. An empty one becomes so."""
        return bool(self.setdefault("fingerprint", fingerprint) == fingerprint)

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self:
            self.note(**{key: compute()})
        return self[key]

    def note(self, **found: Any) -> None:
        self.update(found)
        if self.path is not None:
            save(self.path, dict(self))


def score_of(model: nn.Module, small: Tree, evaluate: Evaluate) -> float:
    """Returns what `evaluate` gives for the model on `small`."""

    def forward(params: Tree, /, *args: Any, **kwargs: Any) -> Any:
        # Each call takes its own turn on the model, so `evaluate` may make them from other threads.
        return run_in_eval_mode(model, lambda: runner.call(model, params, {}, *args, **kwargs)[0])

    return evaluated(apply(forward, small), evaluate)


def evaluated(forward: Callable[..., Any], evaluate: Evaluate) -> float:
    """Returns `evaluate(forward)`. NaN counts as minus infinity."""
    calls = itertools.count()

    def counted(*args: Any, **kwargs: Any) -> Any:
        next(calls)
        return forward(*args, **kwargs)

    with torch.no_grad(), torch.random.fork_rng([]):
        score = evaluate(counted)
    try:
        score = -math.inf if math.isnan(score) else float(score)
    except (TypeError, ValueError):
        raise TypeError(
            f"evaluate(forward) must return one number, not {type(score).__name__}"
        ) from None
    if not next(calls):
        raise ValueError(
            "evaluate never called its argument. Run that in place of the model, on data that can "
            "be read more than once: a generator is empty the second time."
        )
    return score


def file_bytes(small: Tree) -> int:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "model"), small)
        return Path(folder, "model").stat().st_size

"""Compressing by one choice, measuring the result, and keeping the record from which a search resumes."""

from __future__ import annotations

import itertools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsefn.base.trees import Tree
from sparsefn.models import runner
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.runner import apply
from sparsefn.storage.files import load, save

Evaluate = Callable[[Callable[..., Any]], float]
Trial = dict[str, Any]


class Record(dict[str, Any]):
    """What a search has found so far. With a path, it is written there at each change."""

    def __init__(self, path: Path | None, fingerprint: int) -> None:
        super().__init__(
            load(path) if path is not None and path.exists() else {"fingerprint": fingerprint}
        )
        self.path = path
        if self.get("fingerprint") != fingerprint:
            raise ValueError(
                f"{path} is from a search with another model, data or budget. Name another checkpoint, "
                "or delete that one."
            )

    def once(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self:
            self.note(**{key: compute()})
        return self[key]

    def note(self, **found: Any) -> None:
        self.update(found)
        if self.path is not None:
            save(self.path, dict(self))


def score_of(model: nn.Module, small: Tree, evaluate: Evaluate) -> float:
    calls = itertools.count()

    def forward(params: Tree, /, *args: Any, **kwargs: Any) -> Any:
        next(calls)
        # Each call takes its own turn on the model, so `evaluate` may make them from other threads.
        return run_in_eval_mode(model, lambda: runner.call(model, params, {}, *args, **kwargs)[0])

    with torch.no_grad(), torch.random.fork_rng([]):
        score = evaluate(apply(forward, small))
    try:
        score = -math.inf if math.isnan(score) else float(score)
    except (TypeError, ValueError):
        raise TypeError(
            f"evaluate(forward) must return one number, not {type(score).__name__}"
        ) from None
    if not next(calls):
        raise ValueError("evaluate never called its argument. Run that, in place of the model.")
    return score


def file_bytes(small: Tree) -> int:
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder, "model"), small)
        return Path(folder, "model").stat().st_size

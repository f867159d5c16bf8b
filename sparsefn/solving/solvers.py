"""Solvers: how `sf.oneshot` chooses masks, weights and scales from calibration data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from sparsefn.base.validation import require_within
from sparsefn.solving import refit as refitting
from sparsefn.solving import rescaling
from sparsefn.solving.gptq import solve_gptq
from sparsefn.solving.problem import Goal, Solution, Statistics
from sparsefn.solving.sparsegpt import solve_sparsegpt
from sparsefn.solving.wanda import solve_wanda

__all__ = ["Solver", "awq", "gptq", "nearest", "refit", "smoothquant", "sparsegpt", "wanda"]

_EFFORTS = {
    "fast": refitting.Effort(choosing=4, fitting=2, polishing=0),
    "default": refitting.Effort(choosing=16, fitting=4, polishing=2),
    "thorough": refitting.Effort(choosing=32, fitting=6, polishing=3),
}


@dataclass(frozen=True)
class Solver:
    """Pure functions of one layer. `sparsefn.solving.problem` describes their arguments.

    Attributes:
        solve: `(weight, statistics, goal) -> solution`. None leaves it all to the links.
        needs: what the chain must do for this solver to make sense.
        chooses_masks: if not, it is given the masks that the pruners choose by themselves.
        follows_dense: run the dense model alongside, for the statistics' `drift`.
        evens_rows: let no row of the input count for much more than a typical one.
        balance: `(weights, statistics, goals) -> factors`, for the layers that share an input.
            Beforehand, each input is divided by its factor and its weights are multiplied by it.
        generates: have a language model write this many times the batches' tokens, as more data.
    """

    name: str
    solve: Callable[[Tensor, Statistics, Goal], Solution] | None = None
    needs: tuple[Literal["prune", "quantize", "quantize_activations"], ...] = ()
    chooses_masks: bool = False
    follows_dense: bool = False
    evens_rows: bool = False
    balance: Callable[[list[Tensor], Statistics, list[Goal]], Tensor] | None = None
    generates: int = 0


def refit(effort: Literal["fast", "default", "thorough"] = "default") -> Solver:
    """Fit each layer to give the dense model's output from the compressed model's input.

    "fast" does not run the dense model. "thorough" iterates longer, on text that the model writes too.
    """
    if effort not in _EFFORTS:
        raise ValueError(f"effort must be 'fast', 'default' or 'thorough', not {effort!r}")
    return Solver(
        f"refit {effort}",
        functools.partial(refitting.refit, _EFFORTS[effort]),
        chooses_masks=True,
        follows_dense=effort != "fast",
        evens_rows=True,
        generates=4 * (effort == "thorough"),
    )


def nearest() -> Solver:
    """Prune by the pruners' own scores and round to the nearest level, as with no data."""
    return Solver("nearest")


def wanda() -> Solver:
    """Prune by `|w|` times its input's norm, within each output, and move nothing (Sun et al., 2024)."""
    return Solver("wanda", solve_wanda, ("prune",), chooses_masks=True)


def sparsegpt(damping: float = 0.01) -> Solver:
    """Prune, and round if asked, one input at a time (Frantar and Alistarh, 2023)."""
    require_within("damping", damping, 1e-6)
    return Solver(
        "sparsegpt", functools.partial(solve_sparsegpt, damping), ("prune",), chooses_masks=True
    )


def gptq(damping: float = 0.01, *, by_activity: bool = True) -> Solver:
    """Round one input at a time, by default the most active first (Frantar et al., 2023)."""
    require_within("damping", damping, 1e-6)
    return Solver("gptq", functools.partial(solve_gptq, damping, by_activity), ("quantize",))


def smoothquant(strength: float = 0.5, *, then: Solver | None = None) -> Solver:
    """Move the outliers of inputs into the weights (Xiao et al., 2023), and `then` solve or round."""
    require_within("strength", strength, 0, 1)
    return _balanced(
        "smoothquant",
        functools.partial(rescaling.smoothquant, strength),
        "quantize_activations",
        then,
    )


def awq(*, then: Solver | None = None) -> Solver:
    """Enlarge the weights of active inputs (Lin et al., 2024), and `then` solve or round."""
    return _balanced("awq", rescaling.awq, "quantize", then)


def _balanced(
    name: str,
    factors: Callable[..., Tensor],
    needs: Literal["quantize", "quantize_activations"],
    then: Solver | None,
) -> Solver:
    then = nearest() if then is None else then
    if not isinstance(then, Solver) or then.balance:
        raise TypeError(
            f"then= is a solver such as sf.solvers.gptq() that rescales nothing, not {then!r}"
        )
    return replace(then, name=f"{name}, {then.name}", needs=(needs, *then.needs), balance=factors)

"""Listing the built-in choices of each kind, from the `__all__` of the module that defines them."""

from __future__ import annotations

import fnmatch
import inspect

from sparsefn import formats
from sparsefn.base import schedules
from sparsefn.base.validation import format_names
from sparsefn.optim import rules
from sparsefn.pruning import budgets, patterns, ramps, scores
from sparsefn.quantization import scales
from sparsefn.solving import solvers
from sparsefn.training import losses

_KINDS = {
    "optimizers": rules,
    "schedules": schedules,
    "losses": losses,
    "scores": scores,
    "patterns": patterns,
    "budgets": budgets,
    "ramps": ramps,
    "formats": formats,
    "scales": scales,
    "solvers": solvers,
}


def available(kind: str, *filters: str) -> list[str]:
    """Lists the built-in choices of one kind.

    Args:
        kind: one of "optimizers", "schedules", "losses", "scores", "patterns", "budgets", "ramps",
            "formats", "scales" and "solvers".
        *filters: globs. A name is listed if it matches any of them, or if none is given.

    Returns:
        The sorted names. Optimizers are attributes of `sf`, and the others of `sf.<kind>`.

    >>> sf.available("optimizers", "adam*")
    ['adam', 'adamw']
    """
    if kind not in _KINDS:
        raise ValueError(
            f"there is no kind {kind!r}. Choose among {format_names(_KINDS, len(_KINDS))}."
        )
    names = (
        name for name in _KINDS[kind].__all__ if inspect.isfunction(getattr(_KINDS[kind], name))
    )
    return sorted(
        n for n in names if any(fnmatch.fnmatchcase(n, glob) for glob in filters or ["*"])
    )

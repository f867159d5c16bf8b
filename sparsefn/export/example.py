"""Checking an export on one example."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sparsefn.base.trees import Leaves
from sparsefn.export.verify import Run, blamed
from sparsefn.models.batches import Call
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import copy_call

_MARGIN = 0.88


def outputs_on(call: Call) -> Run:
    """Each version gets a copy of the arguments, which it may change in place."""

    def run(version: Callable[..., Any]) -> Leaves:
        args, kwargs = copy_call(call)
        return output_tensors(version(*args, **kwargs))

    return run


def blamed_with_margin(
    parts: Sequence[str], excess: Callable[[frozenset[str]], float]
) -> frozenset[str] | None:
    """`blamed`, given the `Reference.excess` of the export in which some parts are exact.

    A search that ends right at the bound on the example would end beyond it on other data.
    """
    excess = functools.cache(excess)
    if excess(frozenset()) <= 1:
        return frozenset()
    limit = min(1, max(_MARGIN, excess(frozenset(parts)) + 0.02))
    return blamed(parts, lambda some: excess(some) <= limit)

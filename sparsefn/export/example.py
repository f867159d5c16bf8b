"""Running the versions of a model that an export compares on one example."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sparsefn.base.trees import Leaves
from sparsefn.export.verify import Run
from sparsefn.models.batches import Call
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import copy_call


def outputs_on(call: Call) -> Run:
    """Each version gets a copy of the arguments, which it may change in place."""

    def run(version: Callable[..., Any]) -> Leaves:
        args, kwargs = copy_call(call)
        return output_tensors(version(*args, **kwargs))

    return run

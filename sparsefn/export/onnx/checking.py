"""Running the variants of an export, and comparing them with the model."""

from __future__ import annotations

import collections
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Leaves
from sparsefn.export.example import joined, varied
from sparsefn.export.onnx import graphs, runtimes
from sparsefn.export.onnx.graphs import Model
from sparsefn.export.onnx.lowering import Traced, lower
from sparsefn.export.onnx.plan import Choices
from sparsefn.export.onnx.runtimes import RuntimeFailure, Session
from sparsefn.export.onnx.signature import Signature
from sparsefn.export.onnx.writing import Draft
from sparsefn.export.verify import Reference, Run, called
from sparsefn.formats.compressed import dense
from sparsefn.models.runner import Runner

_COPIES = 4  # of the weights in floats: the model, what `sf.apply` decodes, and two in the runtime
_OTHER_SIZE = 2.0  # times the allowed error. A trace that is wrong at a size is much further off


class Checker:
    """Compares variants of `traced` with `model` on `examples`, which are inputs of `signature`."""

    def __init__(
        self,
        model: nn.Module,
        traced: Traced,
        signature: Signature,
        examples: Sequence[Leaves],
        draft: Draft,
    ) -> None:
        self.model, self.traced, self.signature = model, traced, signature
        self.examples, self.draft = examples, draft
        self.names = [value.name for value in traced.model.graph.outputs]
        self.varied: Sequence[Leaves] = ()
        self.last: tuple[Choices, Session] | None = None

    def vary_example(self) -> None:
        """Adds inputs like the example to the check, if that is all that there is."""
        if len(self.examples) == 1:
            run = functools.partial(called, Runner.of(self.model, self.traced.leaves))
            with torch.no_grad():
                self.varied = varied(self.examples[0], lambda one: self.run_on([one])(run))

    def run_on(self, examples: Sequence[Leaves]) -> Run:
        """Runs a version of the torch model."""

        def outputs(run: Callable[..., Any], inputs: Leaves) -> Any:
            return self.signature.call(run, *(x.clone() for x in inputs.values())).values()

        return lambda run: self._pooled(examples, functools.partial(outputs, run))

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference.of(self.model, self.traced.leaves, self.run_on(self.examples))

    def load(self, choices: Choices) -> Session:
        if self.last is None or self.last[0] is not choices:
            self.last = None  # frees the earlier session first
            path = self.draft.save(lower(self.traced, choices).model)
            self.last = choices, runtimes.load(choices.runtime, path)
        return self.last[1]

    def outputs(self, session: Session) -> Leaves:
        return self._pooled(self.examples, session.run)

    def excess(self, choices: Choices) -> float:
        try:
            return self.reference.excess(self.outputs(self.load(choices)))
        except RuntimeFailure:  # perhaps only with a fast kernel
            return math.inf

    def agrees(self, in_float: Choices, inputs: Leaves) -> bool | None:
        """Whether the graph is right on `inputs`. None if the model itself refuses them."""
        run, leaves = self.run_on([inputs]), self.traced.leaves
        try:
            reference = Reference.of(self.model, leaves, run)
        except Exception:  # whatever the model's own code raises for a size that it cannot take
            return None
        try:
            found = self._pooled([inputs], self.load(in_float).run)
        except RuntimeFailure:
            return False
        if reference.excess(found) <= _OTHER_SIZE:
            return True
        # On few outputs, `sf.apply` may be close to the float model by chance.
        unrounded = Reference.of(self.model, dense(leaves), run).applied
        return Reference(unrounded, unrounded).excess(found) <= 1

    def _pooled(self, examples: Sequence[Leaves], run: Callable[[Leaves], Any]) -> Leaves:
        """The outputs of all examples of one shape as one tensor, so that chance counts for less."""
        groups: dict[Any, list[Any]] = collections.defaultdict(list)
        for inputs in examples:
            groups[tuple(x.shape for x in inputs.values())].append(list(run(inputs)))
        pooled = {}
        for at, results in enumerate(groups.values()):
            for name, *parts in zip(self.names, *results, strict=True):
                if len({part.shape[1:] for part in parts}) > 1:
                    parts = [part.flatten() for part in parts]
                pooled[f"{name} (shape {at + 1})" if at else name] = torch.cat(
                    torch.atleast_1d(parts)
                )
        others = self.varied if examples is self.examples else ()
        return pooled | joined([dict(zip(self.names, run(x), strict=True)) for x in others])


def fits_in_memory(leaves: dict[str, Any]) -> bool:
    """Whether this machine can run the model, `sf.apply` and the export side by side."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # on Windows
        return True
    return _COPIES * 4 * sum(math.prod(leaf.shape) for leaf in leaves.values()) <= memory


def require_valid(draft: Draft) -> None:
    checker = import_optional("onnx.checker", "onnx")
    try:
        checker.check_model(draft.path)
    except checker.ValidationError as error:
        raise RuntimeFailure(" ".join(str(error).split())[:400]) from error


def require_same_tensors(draft: Draft, model: Model) -> None:
    """Reads the file back one tensor at a time, and raises unless it holds those of `model`."""
    stored = graphs.onnx_ir().load(draft.path, "protobuf").graph.initializers
    for name, value in model.graph.initializers.items():
        found = stored[name].const_value if name in stored else None
        if found is None or not np.array_equal(found.numpy(), value.const_value.numpy(), True):
            raise OSError(f"the tensor {name!r} was not written as it is")
        getattr(found, "release", lambda: None)()

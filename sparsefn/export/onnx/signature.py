"""A model's arguments and results, as the flat, named tensors of an ONNX graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.trees import Leaves
from sparsefn.models.batches import batch_arguments
from sparsefn.models.huggingface import without_cache
from sparsefn.models.outputs import output_tensors


class Signature(NamedTuple):
    """Example inputs, the names of their free axes, and `call(run, *inputs) -> outputs by name`."""

    inputs: Leaves
    axes: dict[str, dict[int, str]]
    call: Callable[..., Leaves]


def forward_signature(model: Any, example: Any) -> Signature:
    """The inputs are the tensors of `example`, named for the arguments of `forward`."""
    args, kwargs = batch_arguments(example)
    parameters = inspect.signature(model.forward).parameters
    positional = [p.name for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    keys = [positional[at] if at < len(positional) else f"input_{at}" for at in range(len(args))]
    given = {**dict(zip(keys, args, strict=True)), **kwargs}
    inputs = {n: leaf for n, leaf in trees.named(given).items() if isinstance(leaf, Tensor)}

    def call(run: Callable[..., Any], *tensors: Tensor) -> Leaves:
        filled = without_cache(model, trees.replace(given, dict(zip(inputs, tensors, strict=True))))
        leading = [filled.pop(key) for key in keys]
        out = output_tensors(run(*leading, **filled))
        return {
            n if n[:1].isalpha() and n not in inputs else f"output{n and '_'}{n}": x
            for n, x in out.items()
        }

    def free_axes(leaf: Tensor) -> dict[int, str]:
        image = leaf.ndim > 3 and leaf.is_floating_point()
        return dict(
            zip(range(1 if image else leaf.ndim), ("batch", "sequence", "length"), strict=False)
        )

    return Signature(inputs, {name: free_axes(leaf) for name, leaf in inputs.items()}, call)

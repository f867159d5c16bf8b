"""A model's arguments and results, as the flat, named tensors of an ONNX graph."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import format_names
from sparsefn.models.batches import batch_arguments
from sparsefn.models.huggingface import without_cache
from sparsefn.models.outputs import output_tensors

Axes = Mapping[str, Mapping[int, str]]
"""For each input, the name of each of its free axes."""
IMAGE_AXES = ("depth", "height", "width")


class Signature(NamedTuple):
    """The inputs and outputs of one graph.

    Attributes:
        inputs: an example of each.
        call: `call(run, *inputs)` gives the outputs by name, where `run` is called as the model is.
        demanded: it is an error if one of the `axes` cannot stay free.
        others: inputs of other sizes, if their axes depend on each other.
    """

    inputs: Leaves
    axes: Axes
    call: Callable[..., Leaves]
    demanded: bool = False
    others: Sequence[Leaves] = ()

    def with_inputs_named(self, names: Sequence[str] | None) -> Signature:
        if names is None:
            return self
        new = renamed(list(self.inputs), names, "input_names")

        def rename(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return dict(zip(new, by_name.values(), strict=True))

        others = [rename(inputs) for inputs in self.others]
        return self._replace(inputs=rename(self.inputs), axes=rename(self.axes), others=others)

    def with_axes(self, axes: Axes | None) -> Signature:
        """With exactly these axes free."""
        if axes is None:
            return self
        if unknown := [name for name in axes if name not in self.inputs]:
            raise ValueError(
                f"axes has {format_names(unknown)}, but the inputs are {format_names(self.inputs)}."
            )
        chosen = {}
        for name, x in self.inputs.items():
            given = axes.get(name, {})
            if not isinstance(given, Mapping) or any(
                a not in range(-x.ndim, x.ndim) for a in given
            ):
                raise ValueError(
                    f"axes[{name!r}] must name some of its {x.ndim} axes, as {{0: 'batch'}} does, "
                    f"not {given!r}."
                )
            chosen[name] = {axis % x.ndim: str(label) for axis, label in given.items()}
        return self._replace(axes=chosen, demanded=True, others=())


def renamed(own: list[str], names: Sequence[str] | None, argument: str) -> list[str]:
    """`own`, with the first of them replaced by `names`."""
    given = [names] if isinstance(names, str) else list(names or ())
    new = given + own[len(given) :]
    if len(given) > len(own) or len(set(new)) < len(new) or not all(new):
        raise ValueError(
            f"{argument} must have different names for at most {format_names(own)}, not {names!r}."
        )
    return new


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

    return Signature(inputs, {name: _free_axes(name, leaf) for name, leaf in inputs.items()}, call)


def _free_axes(name: str, leaf: Tensor) -> dict[int, str]:
    if leaf.ndim in (4, 5) and leaf.is_floating_point():
        return {0: "batch", **dict(enumerate(IMAGE_AXES[5 - leaf.ndim :], 2))}
    if name == "pixel_mask" and leaf.ndim == 3:
        return {0: "batch", 1: "height", 2: "width"}
    return dict(zip(range(leaf.ndim), ("batch", "sequence", "length"), strict=False))

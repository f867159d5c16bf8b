"""Running a model on leaves that are not its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from sparsefn.base.trees import Leaves, Tree, child_name, tensors
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import dense
from sparsefn.models.sites import activation_hooks
from sparsefn.models.tap import Tap

T = TypeVar("T")


def apply(fn: Callable[..., T], tree: Tree) -> Callable[..., T]:
    """`fn(params, *args)` bound to a finalized tree, with its activations quantized as shipped."""
    params = dense(tree)
    weights = tensors(params)
    hooks = activation_hooks(tree)

    def run(*args: Any, **kwargs: Any) -> T:
        return Tap(weights, hooks).run(fn, params, *args, **kwargs)

    return run


def call(
    model: nn.Module, params: Tree, buffers: Leaves, /, *args: Any, **kwargs: Any
) -> tuple[Any, Leaves]:
    """Run `model` on `params` and `buffers`. Returns its output and the buffers it would leave.

    >>> model = torch.nn.BatchNorm1d(2)
    >>> out, buffers = sf.call(model, sf.params(model), sf.buffers(model), torch.randn(8, 2))
    >>> int(buffers["num_batches_tracked"]), int(model.num_batches_tracked)
    (1, 0)
    """
    given = {**tensors(params), **{name: leaf.clone() for name, leaf in buffers.items()}}
    own: Leaves = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    if unknown := [name for name in given if name not in own]:
        raise ValueError(f"the model has no {format_names(unknown)}. Pass only its own leaves.")
    # torch's own tying corrupts a module that is registered twice, so each slot is named once.
    name_of = {own[name]: name for name in given}
    slots = {
        child_name(path, attribute): name_of[leaf]
        for path, module in model.named_modules()
        for attribute, leaf in (*module._parameters.items(), *module._buffers.items())
        if leaf is not None and leaf in name_of
    }
    swapped = {slot: given[name] for slot, name in slots.items()}
    out = torch.func.functional_call(model, swapped, args, kwargs, tie_weights=False)
    after = {name: swapped[slot] for slot, name in slots.items()}  # a layer may assign a new buffer
    return out, {name: after.get(name, given[name]).detach() for name in buffers}

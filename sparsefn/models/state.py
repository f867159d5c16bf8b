"""Between modules and trees: taking tensors out, running on them, and putting them back."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base.frozen import marked_like
from sparsefn.base.sharding import gather_full, shard_like
from sparsefn.base.trees import Leaves, Tree, named
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.formats.compressed import Compressed, dense

M = TypeVar("M", bound=nn.Module)


def params(model: nn.Module) -> Leaves:
    """Copies of the model's parameters by name. A tied weight appears once."""
    own: Leaves = dict(model.named_parameters())
    return marked_like({name: leaf.detach().clone() for name, leaf in own.items()}, own)


def buffers(model: nn.Module) -> Leaves:
    """Copies of the buffers that belong in a checkpoint, such as BatchNorm's statistics."""
    stored = set(_slots(model).values())
    return {name: leaf.detach().clone() for name, leaf in model.named_buffers() if leaf in stored}


def load_into(model: nn.Module, tree: Tree) -> None:
    """Copy ordinary or compressed leaves into `model`, in place.

    Every parameter and stored buffer must be there, a tied one under any of its names. Nothing is
    written unless everything fits. A module cannot hold activation quantization: `sf.apply` runs it.
    """
    given, slots = named(tree), _slots(model)
    filled = _filling(model, given, slots)
    if empty := [name for name, slot in slots.items() if slot.is_meta]:
        raise ValueError(
            f"{format_names(empty)} have no memory. Call model.to_empty(device=...) first."
        )
    with torch.no_grad():
        for slot, name in filled.items():
            slot.copy_(shard_like(gather_full(dense(given[name])), slot))


def by_own_name(model: nn.Module, tree: Tree) -> dict[str, Any]:
    """The leaves of `tree`, checked against `model`, under the first name that it has for each.

    Buffers that the tree lacks are the model's.
    """
    given, slots = named(tree), _slots(model)
    taken = {slots[name] for name in given if name in slots}
    given |= {n: b for n, b in model.named_buffers() if n in slots and b not in taken}
    filled = _filling(model, given, slots)
    own = (*model.named_parameters(), *model.named_buffers())
    return {name: given[filled[slot]] for name, slot in own if slot in filled}


def copy_with(model: M, leaves: Leaves) -> M:
    """A copy of `model` that holds `leaves` themselves, of any shapes, in place of its own."""
    swapped: dict[int, Any] = {
        id(slot): nn.Parameter(leaves[name], slot.requires_grad)
        for name, slot in model.named_parameters()
        if name in leaves
    }
    swapped |= {id(slot): leaves[name] for name, slot in model.named_buffers() if name in leaves}
    return copy.deepcopy(model, swapped)


def _slots(model: nn.Module) -> Leaves:
    return {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}


def _filling(model: nn.Module, given: dict[str, Any], slots: Leaves) -> dict[Tensor, str]:
    """For each of the model's tensors, the name of the leaf that fills it."""
    filled: dict[Tensor, str] = {}
    for name, leaf in given.items():
        if not isinstance(leaf, Tensor | Compressed):
            raise ValueError(f"{name!r} is a {type(leaf).__name__}. Pass only the model's tensors.")
        twin = filled.setdefault(slots[name], name) if name in slots else name
        if twin != name and not torch.equal(dense(leaf), dense(given[twin])):
            raise ValueError(
                f"{name!r} and {twin!r} are tied in the model but differ in the tree. "
                "Pass only the one that you want."
            )
    needed = {name: slot for name, slot in slots.items() if name in given or slot not in filled}
    missing = [name for name in needed if name not in given]
    if missing and not any(isinstance(slots[name], nn.Parameter) for name in missing):
        raise ValueError(
            f"the tree lacks the buffers {format_names(missing)}. Pass the trained ones when you "
            "finalize: sf.finalize(tx, params, state, buffers=buffers), which start as "
            "sf.buffers(model)."
        )
    if problem := describe_mismatch(given, needed):
        raise ValueError(
            f"the tree does not fit this {type(model).__name__}: it {problem}. "
            "Load it into the kind of model that it came from."
        )
    return filled


class OwnHook:
    """A hook for one module. A copy of the module gets one that does nothing."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args)

    def __reduce__(self) -> Any:
        return OwnHook, (_nothing,)


def _nothing(*_: Any) -> None:
    pass

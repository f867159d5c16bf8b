"""A branch on a tensor that works eagerly, under `vmap` and inside one compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves, Tree, replace, tensors
from sparsefn.torch_compat.tracing import is_traced

# vmap forbids bool(tensor). This operator reduces over the batch axis too, so its result allows it.
torch.library.define("sparsefn::any_member", "(Tensor flags) -> Tensor")
torch.library.impl("sparsefn::any_member", "default", lambda flags: flags.any())


@torch.library.register_vmap("sparsefn::any_member")  # type: ignore[untyped-decorator]
def _any_member(info: Any, in_dims: Any, flags: Tensor) -> tuple[Tensor, None]:
    return torch.ops.sparsefn.any_member(flags), None


def _copies(leaves: list[Tensor]) -> list[Tensor]:
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]


# A custom operator, because inductor's CPU code copies bool tensors 300 times slower than `clone`.
torch.library.define("sparsefn::copies", "(Tensor[] leaves) -> Tensor[]")
torch.library.impl("sparsefn::copies", "default", _copies)
torch.library.register_fake("sparsefn::copies", _copies)
torch.library.register_vmap(
    "sparsefn::copies", lambda info, dims, leaves: (_copies(leaves), dims[0])
)


def any_member(flag: Tensor) -> bool:
    """`bool(flag)`, or under `vmap` whether any element of the batch is True. Not for compiled code."""
    return bool(torch.ops.sparsefn.any_member(flag) if is_traced() or flag.ndim else flag)


def compute_if(due: Tensor, compute: Callable[[], Tree], otherwise: Tree) -> Tree:
    """`compute()` if `due`, else `otherwise`. Under `vmap` it computes if any element is due."""
    if torch.compiler.is_compiling():
        old = tensors(otherwise)

        def computed() -> tuple[Tensor, ...]:
            fresh = tensors(compute())
            return _branch_outputs([fresh[name] for name in old])

        leaves = torch.cond(due, computed, lambda: _branch_outputs(list(old.values())))
        return replace(otherwise, dict(zip(old, leaves, strict=True)))
    return where_tree(due, compute(), otherwise) if any_member(due) else otherwise


def where_tree(flag: Tensor, first: Tree, second: Tree) -> Tree:
    """`first` if `flag`, else `second`: two trees of one structure, both already computed."""
    if not torch.compiler.is_compiling() and not (any_member(flag) and any_member(~flag)):
        return first if any_member(flag) else second
    new, old = tensors(first), tensors(second)
    differing = [name for name in old if new[name] is not old[name]]
    # Masks go through torch.cond, because inductor's `where` is slow on bool tensors.
    masks = [n for n in differing if old[n].dtype == torch.bool and old[n].ndim]
    chosen: Leaves = {}
    if masks and torch.compiler.is_compiling():
        chosen = compute_if(flag, lambda: {n: new[n] for n in masks}, {n: old[n] for n in masks})
    return replace(
        second,
        {n: chosen[n] if n in chosen else torch.where(flag, new[n], old[n]) for n in differing},
    )


def _branch_outputs(leaves: list[Tensor]) -> tuple[Tensor, ...]:
    """Contiguous copies. A branch of `torch.cond` may not return its input, and strides must match."""
    masks = [leaf for leaf in leaves if leaf.dtype == torch.bool]
    copies = iter(torch.ops.sparsefn.copies(masks) if masks else ())
    return tuple(
        next(copies) if leaf.dtype == torch.bool else _copies([leaf])[0] for leaf in leaves
    )

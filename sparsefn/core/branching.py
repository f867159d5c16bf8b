"""A branch on a tensor that works eagerly, under `vmap` and inside one compiled graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.core.trees import Leaves

# Under vmap, whether any member of the batch holds True: one answer for all of them.
torch.library.define("sparsefn::any_member", "(Tensor flags) -> Tensor")
torch.library.impl("sparsefn::any_member", "default", lambda flags: flags.any())


@torch.library.register_vmap("sparsefn::any_member")  # type: ignore[untyped-decorator]
def _any_member(info: Any, in_dims: Any, flags: Tensor) -> tuple[Tensor, None]:
    return torch.ops.sparsefn.any_member(flags), None


def _copies(leaves: list[Tensor]) -> list[Tensor]:
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]


# An operator of its own, because the compiler's CPU code copies bools 300 times slower than this.
torch.library.define("sparsefn::copies", "(Tensor[] leaves) -> Tensor[]")
torch.library.impl("sparsefn::copies", "default", _copies)
torch.library.register_fake("sparsefn::copies", _copies)
torch.library.register_vmap(
    "sparsefn::copies", lambda info, dims, leaves: (_copies(leaves), dims[0])
)


def anywhere(flag: Tensor) -> bool:
    """`bool(flag)`, or under `vmap` whether it holds for any member. Not for compiled code."""
    return bool(torch.ops.sparsefn.any_member(flag))


def when(due: Tensor, compute: Callable[[], Leaves], otherwise: Leaves) -> Leaves:
    """`compute()` if `due`, else `otherwise`. It computes only when some member needs it."""
    if torch.compiler.is_compiling():

        def computed() -> tuple[Tensor, ...]:
            fresh = compute()
            return tuple(fresh[name].contiguous() for name in otherwise)

        def kept() -> tuple[Tensor, ...]:  # a branch may not return its own input
            return tuple(torch.ops.sparsefn.copies(list(otherwise.values())))

        return dict(zip(otherwise, torch.cond(due, computed, kept), strict=True))
    if not anywhere(due):
        return otherwise
    fresh = compute()
    if not anywhere(~due):
        return {name: fresh[name] for name in otherwise}
    return {name: torch.where(due, fresh[name], leaf) for name, leaf in otherwise.items()}

"""Telling whose memory a tensor uses, and writing to many tensors in one call."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

CAN_SWAP_STORAGES = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def storage_id(value: Any) -> int | None:
    """A number that tensors share just if they share a storage. None for anything without one."""
    if not isinstance(value, Tensor) or not torch._C._has_storage(value):
        return None
    return int(value.untyped_storage()._cdata)


def base_address(leaf: Tensor) -> int:
    """The address of the tensor that `leaf` is a view of, or its own. It is quicker than `storage_id`."""
    return (leaf if leaf._base is None else leaf._base).data_ptr()


def view_of(leaf: Tensor) -> tuple[Tensor, int]:
    """The tensor that `leaf` is a view of, or itself, and where in that it starts."""
    with torch._C.DisableTorchFunction():
        base = leaf if leaf._base is None else leaf._base
        return base, int(leaf.storage_offset() - base.storage_offset())


def versions(tensors: list[Tensor]) -> list[int]:
    """Numbers that each write changes. A tensor that was made in inference mode has none."""
    return [tensor._version for tensor in tensors]


def is_view(leaf: Tensor) -> bool:
    return leaf._base is not None


def swap_storages(first: Any, second: Any) -> None:
    """Gives each storage the other's memory, under all the tensors that have it."""
    first._swap_data_ptr_(second)


def is_unused(storage: torch.UntypedStorage) -> bool:
    """Whether no tensor has this storage."""
    return bool(torch._C._storage_Use_Count(storage._cdata) == 1)


def multiply_each_(leaves: list[Tensor], factors: list[Tensor]) -> None:
    torch._foreach_mul_(leaves, factors)


def divide_each_(leaves: list[Tensor], divisor: Tensor) -> None:
    torch._foreach_div_(leaves, divisor)

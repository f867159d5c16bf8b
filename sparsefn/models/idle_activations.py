"""Moving the activations that a paused call is not using out of memory, into temporary files.

A model's code holds on to much that it needs late or never again, such as a block's input. With all
calibration batches paused at once, that is half of their memory. A moved tensor is mapped from its
file, so whatever reads or writes it later finds it as it was.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor

from sparsefn.models.layer_call import PRODUCTS, WEIGHT_VIEWS
from sparsefn.torch_compat import memory

SMALLEST_MOVED = 2**18  # bytes that are worth a file
_LEAST_IN_ALL = 2**24  # bytes, of one activation over all calls


class IdleActivations:
    """Follows the operations of one call, which is one of `calls` that are paused together."""

    def __init__(self, calls: int) -> None:
        self._smallest = max(SMALLEST_MOVED, _LEAST_IN_ALL // calls)
        self._made: list[weakref.ref[Tensor]] = []
        # Storages: those used since the last pause, and those not used since they were moved.
        self._used: set[int | None] = set()
        self._moved: set[int | None] = set()

    def note(self, operation: str, label: str | None, operands: list[Tensor], out: Any) -> None:
        """Takes what a tap traces."""
        # Only what has come through a layer, in memory of its own, is sure to be no weight.
        is_activation = operation == "embedding" or (label and operation not in WEIGHT_VIEWS)
        is_large = is_activation and _is_plain(out) and out.nbytes >= self._smallest
        if not (is_large or self._made) or not isinstance(out, Tensor):
            return
        storages = set(map(memory.storage_id, operands))
        self._moved -= storages
        if operation not in PRODUCTS:  # what a layer has read is seldom needed again
            self._used |= storages
        if is_large and memory.storage_id(out) not in storages and not memory.is_view(out):
            self._made.append(weakref.ref(out))
            self._used.add(memory.storage_id(out))

    def move(self, waiting: Tensor) -> None:
        """Moves those that nothing has used since the last pause. `waiting` is used next."""
        alive = {memory.storage_id(x): x for made in self._made if (x := made()) is not None}
        idle = alive.keys() - self._used - {memory.storage_id(waiting)}
        for storage in idle - self._moved:
            move_to_file(alive[storage].untyped_storage())
        self._made, self._used, self._moved = list(map(weakref.ref, alive.values())), set(), idle


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and value.layout == torch.strided


def move_to_file(storage: torch.UntypedStorage) -> None:
    """With no room on the disk, or where an open file cannot be deleted, it stays in memory."""
    if os.name != "posix" or not memory.CAN_SWAP_STORAGES:
        return
    size = storage.nbytes()
    with (
        contextlib.suppress(OSError, RuntimeError),
        tempfile.NamedTemporaryFile(prefix="sparsefn-") as file,
    ):
        file.write((ctypes.c_char * size).from_address(storage.data_ptr()))
        file.flush()
        memory.swap_storages(storage, torch.UntypedStorage.from_file(file.name, True, size))

"""Noticing any edit of a block, quickly enough to look before each call."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from sparsefn.torch_compat.memory import versions
from sparsefn.torch_compat.modules import TENSOR_TABLES, affects_forward


class Snapshot:
    """The attributes, hooks, children and tensors of a block, as they are now.

    Attributes:
        constants: every tensor that the block holds.
    """

    def __init__(self, block: nn.Module) -> None:
        self.live = [vars(module) for module in block.modules()]
        self.attributes = [
            {key: _copied(x) if affects_forward(key) else x for key, x in attributes.items()}
            for attributes in self.live
        ]
        tables = self.live + [own[key] for own in self.live for key in TENSOR_TABLES]
        self.constants = [x for table in tables for x in table.values() if isinstance(x, Tensor)]
        self.versioned = [x for x in self.constants if not x.is_inference()]
        self.stamps = self._stamps()

    def is_current(self) -> bool:
        try:
            return self.live == self.attributes and self._stamps() == self.stamps
        except (RuntimeError, ValueError):  # an array was replaced, and has no truth value
            return False

    def _stamps(self) -> tuple[list[int], list[int]]:
        return list(map(Tensor.data_ptr, self.constants)), versions(self.versioned)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(value)  # which compares several times faster than an OrderedDict
    return value.copy() if isinstance(value, list | set) else value

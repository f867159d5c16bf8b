"""Following a division by the mean over channels, as in ConvNeXt V2's response norm.

Without its zero channels the mean is larger by a known factor. If the quotient is next multiplied by a
parameter, and used in no other way, that gain can make up for it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.shrinking.slices import Labels, Slices

CAUSE = "mean works across them"
_EPSILON = 1e-5  # up to this, a number that is added to the mean only guards the division


class _Dependence(NamedTuple):
    """A tensor is proportional to the mean over these channels, or to its inverse."""

    labels: Labels
    inverse: bool
    cause: str


class ChannelMeans:
    """The tensors that depend on a number of channels through a mean."""

    def __init__(self, slices: Slices) -> None:
        self.slices = slices
        self.tensors: Any = WeakIdKeyDictionary()

    def add(self, mean: Tensor, labels: Labels) -> None:
        self.tensors[mean] = _Dependence(labels, False, CAUSE)

    def pin_if_used(self, values: Tensor, labels: Labels, cause: str) -> None:
        """For a result that depends on the channels in another way, and that code often drops."""
        self.tensors[values] = _Dependence(labels, False, cause)

    def pin(self, values: Tensor) -> None:
        if values in self.tensors:
            self.slices.pin(self.tensors[values].labels, self.tensors[values].cause)

    def follow(
        self, operation: str, args: Any, operands: list[Tensor], out: Any, leaves: list[str | None]
    ) -> None:
        """Takes in one operation. `leaves` has the name of each operand that is a parameter."""
        dependent = [x for x in operands if x in self.tensors]
        if len(dependent) == 1 and self._passes(operation, args, dependent[0], out, leaves):
            return
        for values in dependent:
            self.pin(values)

    def _passes(
        self, operation: str, args: Any, values: Tensor, out: Any, leaves: list[str | None]
    ) -> bool:
        labels, inverse, cause = dependence = self.tensors[values]
        if cause != CAUSE:
            return False
        if operation == "add" and not inverse and len(leaves) == 1 and 0 <= args[1] <= _EPSILON:
            self.tensors[out] = dependence
        elif operation == "div" and not inverse and args[1] is values:
            self.tensors[out] = dependence._replace(inverse=True)
        elif inverse and (operation == "mul" or (operation == "addcmul" and args[0] is not values)):
            factors = zip(args[-2:], leaves[-2:], strict=False)
            gains = [n for x, n in factors if n and len(leaves) > 1 and x.numel() == labels.size]
            if gains:
                self.slices.gains.add(gains[0])
            elif operation == "mul":
                self.tensors[out] = dependence
            return bool(gains) or operation == "mul"
        else:
            return False
        return True

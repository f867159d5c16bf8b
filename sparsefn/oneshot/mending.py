"""While layers lose whole channels or blocks: moving the constant part of that loss into biases."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.masks import intersect_masks
from sparsefn.base.trees import Leaves
from sparsefn.models.runner import Load
from sparsefn.pruning.channels import Coupled


@dataclass(frozen=True)
class Mending:
    """What solving does beside the weights.

    Attributes:
        narrowed: the layers that lose whole units, or read from a layer that does.
        biases: by layer, the bias that may move.
        masks: those of the biases.
        running: for some leaves, flags that are False where removed units are still computed.
        shifts: what has been added to each bias so far.
    """

    narrowed: Collection[str]
    biases: Mapping[str, str]
    masks: Leaves
    running: Leaves
    shifts: Leaves = field(default_factory=dict)

    def note(self, layer: str, shift: Tensor) -> None:
        """From now on the layer's bias is larger by `shift`, except where it is pruned."""
        mask = self.masks.get(bias := self.biases[layer])
        self.shifts[bias] = shift if mask is None else shift * mask.to(shift.device)

    def loading(self, pruned: Load, dense: Load) -> Load:
        """`pruned` with the shifts. Removed units are still computed, so that readers see what they lose."""

        def load(name: str) -> Tensor:
            leaf = self.shifted(name, pruned(name))
            if name not in self.running:
                return leaf
            return leaf.where(self.running[name].to(leaf.device), dense(name).to(leaf.device))

        return load

    def shifted(self, name: str, leaf: Tensor) -> Tensor:
        if name not in self.shifts:
            return leaf
        return downcast(upcast(leaf) + self.shifts[name].to(leaf.device), leaf.dtype)


def still_running(groups: Iterable[Coupled], masks: Leaves) -> Leaves:
    """`Mending.running`. A unit that a norm spans is not among them, as it would change the others."""
    flags: Leaves = {}
    for group in groups:
        if not group.normed:
            makers = tuple(cut for cut in group.cuts if cut.role != "reads")
            flags = intersect_masks(
                flags, Coupled(group.number, makers).spread(group.kept_in(masks))
            )
    return flags

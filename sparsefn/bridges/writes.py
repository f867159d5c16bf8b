"""Noticing, at little cost, that weights have been written to."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves
from sparsefn.torch_compat.autograd import version_of

_SAMPLE = 16  # values of each leaf


class WriteDetector:
    """Remembers some leaves as they are now. Moving or casting them does not count as a write."""

    def __init__(self, leaves: Leaves) -> None:
        self._versions = _versions(leaves)
        self._samples = [_sample(leaf).clone() for leaf in leaves.values()]

    def found(self, leaves: Leaves) -> bool:
        # A write through `.data` leaves the version as it was, so some values are compared too.
        return _versions(leaves) != self._versions or not all(
            torch.equal(now := _sample(leaf), was.to(now))
            for leaf, was in zip(leaves.values(), self._samples, strict=True)
        )


def _versions(leaves: Leaves) -> list[int]:
    return list(map(version_of, leaves.values()))


def _sample(leaf: Tensor) -> Tensor:
    # An odd stride, so that the values are not all of one column.
    return leaf.detach().flatten()[:: leaf.numel() // _SAMPLE | 1]

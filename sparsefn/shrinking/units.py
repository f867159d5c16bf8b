"""Which slices of which tensors must go together, as sets that merge."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from sparsefn.pruning.channels import Role

Labels = NDArray[np.int64]
"""The slice that each value of an activation depends on. It broadcasts against the activation."""
FIXED = 0
"""The label of what no slice accounts for."""


class Slices:
    """A number for each index along each axis of a leaf that carries channels."""

    def __init__(self) -> None:
        self.axes: dict[tuple[str, int], tuple[Labels, Role]] = {}
        self.causes: list[tuple[Labels, str]] = []  # slices that must stay, and why
        self.fixed_leaves: dict[str, str] = {}
        self.normed: list[Labels] = []
        self.reshaped: list[Labels] = []  # they met sizes that the code may have written down
        self._parent = np.arange(1)
        self._count = 1

    def of(self, leaf: str, axis: int, size: int, role: Role) -> Labels:
        if (leaf, axis) not in self.axes:
            self.axes[leaf, axis] = np.arange(self._count, self._count + size), role
            self._count += size
            if self._count > len(self._parent):
                self._parent = np.concatenate(
                    [self._parent, np.arange(len(self._parent), 2 * self._count)]
                )
        return self.axes[leaf, axis][0]

    def roots(self, labels: Labels) -> Labels:
        found = self._parent[labels]
        while not np.array_equal(above := self._parent[found], found):
            found = above
        self._parent[labels] = found
        return found

    def tie(self, first: Labels, second: Labels) -> None:
        """Join each pair of the two, which broadcast."""
        first, second = (side.ravel() for side in np.broadcast_arrays(first, second))
        while (apart := (first := self.roots(first)) != (second := self.roots(second))).any():
            first, second = first[apart], second[apart]
            np.minimum.at(self._parent, np.maximum(first, second), np.minimum(first, second))

    def tie_along(self, labels: Labels, axes: tuple[int, ...]) -> Labels:
        """Join what differs only along `axes`, and return labels that do not vary there."""
        first = labels[tuple(slice(0, 1) if a in axes else slice(None) for a in range(labels.ndim))]
        self.tie(first, labels)
        return first

    def fix(self, labels: Labels, cause: str) -> None:
        self.causes.append((labels.ravel(), cause))

    def compact(self, labels: Labels) -> Labels:
        """`labels` with length 1 on each axis where they do not vary."""
        labels = self.roots(labels)
        for axis in varying(labels):
            if (labels == (first := labels.take([0], axis))).all():
                labels = first
        return labels


def varying(labels: Labels) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(labels.shape) if size > 1)

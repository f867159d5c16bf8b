"""A union-find over the slices of tensors, whose sets can only be removed together."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from sparsefn.pruning.channels import Role

Labels = NDArray[np.int64]
"""The slice that each value of an activation depends on. It broadcasts against the activation."""
PINNED = 0
"""The label of values that come from no removable slice."""


class Slices:
    """Gives a label to each index along each axis of a leaf that carries channels.

    Attributes:
        axes: the labels and the role of each `(leaf, axis)`.
        causes: the labels that are pinned, each with the reason.
        pinned_leaves: the leaves that must stay whole, each with the reason.
        normed: the labels over which a norm takes statistics.
        streams: the labels of embeddings and learned tokens, and those around torch's attention.
        heads: the labels of attention heads.
        sliced: the labels that are pinned unless they are heads, each with the reason.
        averaged: the labels over which a mean is taken.
        gains: the leaves that make up for such a mean when it has fewer terms.
        reshaped: the labels that met a size which the model's code may have hard-coded.
    """

    def __init__(self) -> None:
        self.axes: dict[tuple[str, int], tuple[Labels, Role]] = {}
        self.causes: list[tuple[Labels, str]] = []
        self.pinned_leaves: dict[str, str] = {}
        self.normed: list[Labels] = []
        self.streams: list[Labels] = []
        self.heads: list[Labels] = []
        self.sliced: list[tuple[Labels, str]] = []
        self.averaged: list[Labels] = []
        self.gains: set[str] = set()
        self.reshaped: list[Labels] = []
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
        """Returns the representative of the set that each label is in."""
        found = self._parent[labels]
        while not np.array_equal(above := self._parent[found], found):
            found = above
        self._parent[labels] = found
        return found

    def couple(self, first: Labels, second: Labels) -> None:
        """Merges the sets of each pair of labels. The two arrays broadcast."""
        first, second = (side.ravel() for side in np.broadcast_arrays(first, second))
        while (apart := (first := self.roots(first)) != (second := self.roots(second))).any():
            first, second = first[apart], second[apart]
            np.minimum.at(self._parent, np.maximum(first, second), np.minimum(first, second))

    def couple_along(self, labels: Labels, axes: tuple[int, ...]) -> Labels:
        """Join what differs only along `axes`, and return labels that do not vary there."""
        first = labels[tuple(slice(0, 1) if a in axes else slice(None) for a in range(labels.ndim))]
        self.couple(first, labels)
        return first

    def pin(self, labels: Labels, cause: str) -> None:
        self.causes.append((labels.ravel(), cause))

    def compact(self, labels: Labels) -> Labels:
        """`labels` with length 1 on each axis where they do not vary."""
        labels = self.roots(labels)
        for axis in varying(labels):
            if (labels == (first := labels.take([0], axis))).all():
                labels = first
        return labels


def on_axis(labels: Labels, axis: int, ndim: int) -> Labels:
    return labels.reshape([-1 if at == axis % ndim else 1 for at in range(ndim)])


def varying(labels: Labels) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(labels.shape) if size > 1)

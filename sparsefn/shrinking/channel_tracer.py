"""Following channels through one run of a model.

Each activation carries labels: for each value, the slice of a weight that it comes from. An operation
moves labels, ties them together, or fixes them. The operations are ATen's, as `torch.export` records
them, and one with no rule is taken apart into those that have one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.base.trees import Leaves
from sparsefn.models.tap import tensors_in
from sparsefn.pruning.channels import Role
from sparsefn.shrinking.units import FIXED, Labels, Slices, varying
from sparsefn.torch_compat.dispatch import DispatchMode, argument_defaults, is_mutating
from sparsefn.torch_compat.memory import storage_id


class Tagged(NamedTuple):
    """An activation's labels. It is `clean` if a channel is zero once all of its slices are."""

    labels: Labels
    clean: bool = True


Rule = Callable[..., "Tagged | list[Tagged] | None"]
"""`(tracer, func, out, **arguments)`. It raises `CannotFollow` if it cannot follow this call."""


class CannotFollow(Exception):
    """A rule cannot say where this call's channels go, so they must all stay."""


class ChannelTracer(DispatchMode):
    """While it is active, labels every activation and collects the ties between `slices`."""

    def __init__(
        self, params: Leaves, buffers: Leaves, rule_for: Callable[[Any], Rule | None]
    ) -> None:
        super().__init__()
        self.slices, self.rule_for, self.buffers = Slices(), rule_for, buffers
        self.tags: Any = WeakIdKeyDictionary()
        self.spread: list[Labels] = []  # labels that varied along several axes
        self.operation = ""
        self._leaves = {
            storage_id(x): (n, x) for n, x in {**buffers, **params}.items() if x.numel()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = kwargs or {}, self.rule_for(func)
        if rule is None:
            with self:
                if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        operands, out = tensors_in([*args, *kwargs.values()]), func(*args, **kwargs)
        results = tensors_in([out])
        if not results or not any(x in self.tags or self.leaf(x) for x in operands):
            return out
        written = operands[0] if is_mutating(func) else None
        if written is None and func.is_view and self.leaf(results[0]):
            return out  # a view of a leaf says by its strides which part it is
        self.operation = func.overloadpacket.__name__
        try:
            if rule is None or (written is not None and self._is_part(written)):
                raise CannotFollow
            tags = rule(self, func, out, **_named(func, args, kwargs))
        except CannotFollow:
            tags = None
            for operand in operands:
                self.fix(operand)
        for result, tag in zip(results, tags if isinstance(tags, list) else [tags], strict=False):
            self._tag(result, tag)
        return out

    def leaf(self, values: Tensor) -> tuple[str, Tensor] | None:
        """The parameter or buffer that `values` is a view of."""
        return self._leaves.get(storage_id(values))

    def tag(self, values: Any) -> Tagged | None:
        return self.tags.get(values) if isinstance(values, Tensor) else None

    def fix(self, values: Tensor, cause: str | None = None) -> None:
        cause = cause or f"they go through {self.operation}, which cannot be followed"
        if (tag := self.tag(values)) is not None:
            self.slices.fix(tag.labels, cause)
        elif leaf := self.leaf(values):
            self.slices.fixed_leaves.setdefault(leaf[0], cause)

    def axis(self, values: Tensor, axis: int, role: Role) -> Labels:
        """The slices along one axis of a leaf, or of a view of one."""
        if (found := self.leaf(values)) is None:
            raise CannotFollow
        (name, leaf), size = found, values.shape[axis]
        role = "buffer" if name in self.buffers else role
        offset = values.storage_offset() - leaf.storage_offset()
        if values.shape == leaf.shape and values.stride() == leaf.stride():
            return self.slices.of(name, axis % leaf.ndim, size, role)
        for own, (length, stride) in enumerate(zip(leaf.shape, leaf.stride(), strict=True)):
            if (
                length > 1
                and stride == values.stride(axis)
                and (at := offset // stride % length) + size <= length
            ):
                whole = self.slices.of(name, own, length, role)
                self.slices.reshaped.append(whole)
                return whole[at : at + size]
        raise CannotFollow

    def along(self, values: Tensor, axis: int) -> Labels:
        """The labels of an activation whose channels a layer takes to lie along `axis`."""
        tag, axis = self.tag(values), axis % values.ndim
        if tag is None or (tag.labels.shape[axis] == 1 < values.shape[axis]):
            self.fix(values, "a layer works along another axis of theirs")
            return np.full(values.shape[axis], FIXED)
        others = tuple(other for other in varying(tag.labels) if other != axis)
        return self.slices.tie_along(tag.labels, others).ravel()

    def _is_part(self, written: Tensor) -> bool:
        """Writing into a view changes a tensor whose labels would not follow."""
        memory = storage_id(written)
        others = [x for x in self.tags if x is not written and storage_id(x) == memory]
        if others or written.numel() * written.itemsize < written.untyped_storage().nbytes():
            for other in others:
                self.fix(other)
            return True
        return False

    def _tag(self, result: Tensor, tag: Tagged | None) -> None:
        if tag is None:
            self.tags.pop(result, None)
            return
        if len(varying(tag.labels)) > 1:
            tag = tag._replace(labels=self.slices.compact(tag.labels))
            self.spread.append(tag.labels)
        self.tags[result] = tag


def _named(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = _defaults(func)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def _defaults(func: Any) -> dict[str, Any]:
    """The arguments of an operator. The first is always called `x`."""
    arguments = argument_defaults(func).items()
    return {name if at else "x": default for at, (name, default) in enumerate(arguments)}

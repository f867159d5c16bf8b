"""Following channels through one run of a model.

Each activation carries labels: for each value, the slice of a weight that it comes from. An operation
moves labels, couples them so that they can only be removed together, or pins them so that they stay.
The operations are ATen's, and one with no rule is decomposed into those that have one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.base.trees import Leaves
from sparsefn.models.tap import tensors_in
from sparsefn.pruning.channels import Role
from sparsefn.shrinking.channel_means import ChannelMeans
from sparsefn.shrinking.slices import PINNED, Labels, Slices, varying
from sparsefn.torch_compat.dispatch import DispatchMode, argument_defaults, is_mutating
from sparsefn.torch_compat.memory import storage_id


class ChannelMap(NamedTuple):
    """Where the channels of one activation come from.

    Attributes:
        labels: for each value, the slice of a weight that produces it.
        keeps_zeros: whether a channel is zero once all of its slices are.
    """

    labels: Labels
    keeps_zeros: bool = True


Rule = Callable[..., "ChannelMap | list[ChannelMap] | None"]
"""`(tracer, out, **arguments)`. It raises `CannotFollow` if it cannot follow this call."""


class CannotFollow(Exception):
    """A rule cannot say where this call's channels go, so they must all stay."""


class ChannelTracer(DispatchMode):
    """While it is active, labels every activation and collects which `slices` are coupled."""

    def __init__(
        self, params: Leaves, buffers: Leaves, rule_for: Callable[[Any], Rule | None]
    ) -> None:
        super().__init__()
        self.slices, self.rule_for, self.buffers = Slices(), rule_for, buffers
        self.maps: Any = WeakIdKeyDictionary()
        self.means = ChannelMeans(self.slices)
        self.multi_axis: list[Labels] = []  # labels that varied along several axes
        self.func: Any = None  # the operator that is being followed, and its name
        self.operation = ""
        self._depth = 0  # how many modules that are followed as a whole are running
        self._leaves = {
            storage_id(x): (n, x) for n, x in {**buffers, **params}.items() if x.numel()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, rule = kwargs or {}, self.rule_for(func)
        if self._depth:
            return func(*args, **kwargs)
        if rule is None:
            with self:
                if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return out
        operands, out = tensors_in([*args, *kwargs.values()]), func(*args, **kwargs)
        results = tensors_in([out])
        if len(self.means.tensors):
            names = [(self.leaf(x) or [None])[0] for x in operands]
            params = [None if name in self.buffers else name for name in names]
            self.means.follow(func.overloadpacket.__name__, args, operands, out, params)
        if not results or not any(x in self.maps or self.leaf(x) for x in operands):
            return out
        written = operands[0] if is_mutating(func) else None
        if written is None and func.is_view and self.leaf(results[0]):
            return out  # a view of a leaf says by its strides which part it is
        self.func, self.operation = func, func.overloadpacket.__name__
        if rule and written is not None and self._writes_into_view(written):
            rule = None
        self._follow(rule and functools.partial(rule, **_named(func, args, kwargs)), out, operands)
        return out

    @contextlib.contextmanager
    def following(self, rules: Mapping[nn.Module, Rule]) -> Iterator[None]:
        """Inside, each of these modules is followed by its rule, and its operations are not."""

        def enter(*_: Any) -> None:
            self._depth += 1

        def leave(module: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
            if self._depth == 1:
                given, self.operation = tensors_in([*args, *kwargs.values()]), type(module).__name__
                for values in given:
                    self.means.pin(values)
                operands = [*given, *module.parameters()]
                self._follow(lambda *first: rules[module](*first, *args, **kwargs), out, operands)
            self._depth -= 1

        self._depth = 0
        with contextlib.ExitStack() as hooks:
            for module in rules:  # inside any hooks of the user's, which are followed as usual
                hooks.enter_context(module.register_forward_pre_hook(enter))
                hooks.enter_context(
                    module.register_forward_hook(leave, prepend=True, with_kwargs=True)
                )
            yield

    def _follow(self, rule: Rule | None, out: Any, operands: list[Tensor]) -> None:
        try:
            if rule is None:
                raise CannotFollow
            maps = rule(self, out)
        except CannotFollow:
            maps = None
            for operand in operands:
                self.pin(operand)
        each: Sequence[ChannelMap | None] = maps if isinstance(maps, list) else [maps]
        for result, traced in zip(tensors_in([out]), each, strict=False):
            self._set_map(result, traced)

    def leaf(self, values: Tensor) -> tuple[str, Tensor] | None:
        """The parameter or buffer that `values` is a view of."""
        return self._leaves.get(storage_id(values))

    def map_of(self, values: Any) -> ChannelMap | None:
        return self.maps.get(values) if isinstance(values, Tensor) else None

    def pin(self, values: Tensor, cause: str | None = None) -> None:
        """Records that the channels of an activation, or all of a leaf, cannot be removed."""
        cause = cause or f"they go through {self.operation}, which cannot be followed"
        self.means.pin(values)
        if (traced := self.map_of(values)) is not None:
            self.slices.pin(traced.labels, cause)
        elif leaf := self.leaf(values):
            self.slices.pinned_leaves.setdefault(leaf[0], cause)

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
        traced, axis = self.map_of(values), axis % values.ndim
        if traced is None or (traced.labels.shape[axis] == 1 < values.shape[axis]):
            self.pin(values, "a layer works along another axis of theirs")
            return np.full(values.shape[axis], PINNED)
        others = tuple(other for other in varying(traced.labels) if other != axis)
        return self.slices.couple_along(traced.labels, others).ravel()

    def _writes_into_view(self, written: Tensor) -> bool:
        """Whether an in-place write changes other tensors too. It pins their channels."""
        memory = storage_id(written)
        others = [x for x in self.maps if x is not written and storage_id(x) == memory]
        if others or written.numel() * written.itemsize < written.untyped_storage().nbytes():
            for other in others:
                self.pin(other)
            return True
        return False

    def _set_map(self, result: Tensor, traced: ChannelMap | None) -> None:
        if traced is None:
            self.maps.pop(result, None)
            return
        if len(varying(traced.labels)) > 1:
            traced = traced._replace(labels=self.slices.compact(traced.labels))
            self.multi_axis.append(traced.labels)
        self.maps[result] = traced


def _named(func: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    defaults = _defaults(func)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@functools.cache
def _defaults(func: Any) -> dict[str, Any]:
    """The arguments of an operator. The first is always called `x`."""
    arguments = argument_defaults(func).items()
    return {name if at else "x": default for at, (name, default) in enumerate(arguments)}

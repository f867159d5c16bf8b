"""What each kind of operation does to the labels of channels."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefn.models.tap import tensors_in
from sparsefn.shrinking.channel_tracer import CannotFollow, ChannelTracer, Rule, Tagged
from sparsefn.shrinking.units import FIXED, Labels, varying

aten = torch.ops.aten


@functools.cache
def rule_for(func: Any) -> Rule | None:
    name = func.overloadpacket.__name__
    for names, rule in _RULES.items():
        if name in names.split() or (name[-1] == "_" and name[:-1] in names.split()):
            return rule
    pure = getattr(aten, name.removesuffix("_"), None)
    tags = (
        [tag for overload in pure.overloads() for tag in getattr(pure, overload).tags]
        if pure
        else []
    )
    return (
        _pointwise
        if torch.Tag.pointwise in tags and func.namespace == "aten" and name not in ("max", "min")
        else None
    )


def _on_axis(labels: Labels, axis: int, ndim: int) -> Labels:
    return labels.reshape([-1 if at == axis % ndim else 1 for at in range(ndim)])


def _widened(labels: Labels, out: Tensor) -> Labels:
    return labels.reshape((1,) * (out.ndim - labels.ndim) + labels.shape)


def _whole(tag: Tagged | None) -> Tagged:
    if tag is None:
        raise CannotFollow
    return tag


def _layer(
    f: ChannelTracer, x: Tensor, weight: Tensor, bias: Any, reads: int, out: Tensor
) -> Tagged:
    """A matrix, whose axis `reads` meets the last of `x`."""
    if weight.ndim != 2:
        raise CannotFollow
    inputs, outputs = f.axis(weight, reads, "reads"), f.axis(weight, 1 - reads, "writes")
    if bias is not None:
        f.slices.tie(outputs, f.axis(bias, -1, "follows"))
    f.slices.tie(inputs, f.along(x, -1))
    return Tagged(_on_axis(outputs, -1, out.ndim))


def _linear(
    f: ChannelTracer, func: Any, out: Tensor, x: Tensor, weight: Tensor, bias: Any
) -> Tagged:
    return _layer(f, x, weight, bias, 1, out)


def _addmm(
    f: ChannelTracer, func: Any, out: Tensor, x: Tensor, mat1: Tensor, mat2: Tensor, **_: Any
) -> Tagged:
    return _layer(f, mat1, mat2, x, 0, out)


def _matmul(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, **others: Tensor) -> Tagged | None:
    (other,) = others.values()
    if f.leaf(other):
        return _layer(f, x, other, None, 0, out)
    if f.leaf(x) or min(x.ndim, other.ndim) < 3:
        raise CannotFollow
    return _by_head(f, out, [x, other])


def _attention(
    f: ChannelTracer,
    func: Any,
    out: Tensor,
    x: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    **_: Any,
) -> Tagged | None:
    return _by_head(f, out, [x, key, value, *([] if attn_mask is None else [attn_mask])])


def _by_head(f: ChannelTracer, out: Tensor, operands: list[Tensor]) -> Tagged | None:
    """Products of activations: only whole matrices of the batch, which are heads, can go."""
    heads: list[tuple[Tensor, Labels | None]] = []
    for operand in operands:
        if f.leaf(operand):
            raise CannotFollow
        if (tag := f.tag(operand)) is None:
            heads.append((operand, None))
            continue
        labels = f.slices.tie_along(tag.labels, (operand.ndim - 2, operand.ndim - 1))
        if out.ndim == operand.ndim == 4 and 1 < labels.shape[1] < out.shape[1]:
            labels = labels.repeat(out.shape[1] // labels.shape[1], 1)  # shared keys
        heads.append((operand, _widened(labels, out)))
    return Tagged(_joined(f, heads), False)


def _convolution(
    f: ChannelTracer,
    func: Any,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    transposed: bool,
    groups: int,
    **_: Any,
) -> Tagged:
    given = f.along(x, 1)
    first = f.axis(weight, 0, "reads" if transposed else "writes")
    if groups > 1 and groups == x.shape[1] and (not transposed or weight.shape[1] == 1):
        outputs = first  # depthwise: each output goes with its input
        f.slices.tie(outputs.reshape(groups, -1), given[:, None])
    else:  # every group loses the same positions
        second = np.tile(f.axis(weight, 1, "writes" if transposed else "reads"), groups)
        inputs, outputs = (first, second) if transposed else (second, first)
        f.slices.tie(inputs, given)
        f.slices.tie_along(first.reshape(groups, -1), (0,))
    if bias is not None:
        f.slices.tie(outputs, f.axis(bias, 0, "follows"))
    return Tagged(_on_axis(outputs, 1, out.ndim))


def _by_channel(f: ChannelTracer, axis: int, x: Tensor, *vectors: Any) -> Labels:
    labels = f.along(x, axis)
    for vector in vectors:
        if vector is not None:
            f.slices.tie(labels, f.axis(vector, 0, "follows"))
    return _on_axis(labels, axis, x.ndim)


def _batch_norm(
    f: ChannelTracer,
    func: Any,
    out: Any,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    **_: Any,
) -> Tagged:
    return Tagged(_by_channel(f, 1, x, weight, bias, running_mean, running_var), weight is not None)


def _group_norm(
    f: ChannelTracer,
    func: Any,
    out: Any,
    x: Tensor,
    num_groups: int,
    weight: Any,
    bias: Any,
    **_: Any,
) -> Tagged:
    labels = _by_channel(f, 1, x, weight, bias)
    f.slices.tie_along(labels.reshape(num_groups, -1), (1,))
    f.slices.reshaped.append(labels)
    return Tagged(labels, weight is not None)


def _layer_norm(
    f: ChannelTracer,
    func: Any,
    out: Any,
    x: Tensor,
    normalized_shape: Any,
    weight: Any,
    bias: Any = None,
    **_: Any,
) -> Tagged:
    tag = _whole(f.tag(x))
    if not any(size > 1 for size in tag.labels.shape[-len(normalized_shape) :]):
        for vector in tensors_in([weight, bias]):
            f.fix(vector)
        return Tagged(tag.labels, False)
    if len(normalized_shape) > 1 or not tag.clean or len(varying(tag.labels)) > 1:
        raise CannotFollow
    labels = _by_channel(f, -1, x, weight, bias)
    f.slices.normed.append(labels)
    f.slices.reshaped.append(labels)
    return Tagged(labels, weight is not None)


def _prelu(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, weight: Tensor) -> Tagged:
    tag = _whole(f.tag(x))
    return tag if weight.numel() == 1 else Tagged(_by_channel(f, 1, x, weight), tag.clean)


def _same(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, **_: Any) -> Tagged | None:
    if f.leaf(x) and out is not x:
        return _pointwise(f, aten.clone.default, out, x=x)
    return f.tag(x)


def _nothing(f: ChannelTracer, func: Any, out: Any, **_: Any) -> None:
    """It reads only a dtype or a device."""


def _pointwise(f: ChannelTracer, func: Any, out: Any, **arguments: Any) -> Tagged | None:
    operands = tensors_in(list(arguments.values()))
    if not isinstance(out, Tensor):
        raise CannotFollow

    tags = {
        id(x): Tagged(_widened(t.labels, out), t.clean)
        for x in operands
        if (t := f.tag(x)) is not None
    }
    axes = {axis - out.ndim for tag in tags.values() for axis in varying(tag.labels)}
    for leaf in (x for x in operands if f.leaf(x)):
        long = [axis - leaf.ndim for axis, size in enumerate(leaf.shape) if size > 1]
        shared = [axis for axis in long if axis in axes] if tags else long
        if len(shared) == 1:
            labels = _on_axis(f.axis(leaf, shared[0], "follows"), shared[0], out.ndim)
            tags[id(leaf)] = Tagged(labels, f.leaf(leaf)[0] not in f.buffers)  # type: ignore[index]
        else:
            f.fix(leaf)
    if not tags:
        return None
    labels = _joined(f, [(x, tags[id(x)].labels if id(x) in tags else None) for x in operands])

    def probe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        zero = id(value) in tags and tags[id(value)].clean
        return torch.full((1,), 0.0 if zero else 1.37).to(value.dtype)

    first, rest = probe(arguments["x"]), {k: probe(v) for k, v in arguments.items() if k != "x"}
    return Tagged(labels, not func(first, **rest).any())


def _joined(f: ChannelTracer, operands: list[tuple[Tensor, Labels | None]]) -> Labels:
    """The labels of operands that line up. Beside one with none, an axis can only go whole."""
    labels = max((own for _, own in operands if own is not None), key=lambda own: len(varying(own)))
    outermost = set(varying(labels)[:1])
    others = []
    for operand, own in operands:
        if own is not None and outermost <= set(varying(own)):
            f.slices.tie(labels, own)
            continue
        if own is not None:
            f.slices.fix(own, "all the channels or heads of another layer share them")
        others.append(operand)
    for other in others:
        start = labels.ndim - other.ndim
        long = tuple(start + axis for axis, size in enumerate(other.shape) if size > 1)
        labels = _collapsed(f, labels, long, "they meet an activation that cannot lose them")
    return labels


def _collapsed(
    f: ChannelTracer, labels: Labels, axes: tuple[int, ...], cause: str | None = None
) -> Labels:
    """Labels for an operation that needs every index along `axes`."""
    axes = tuple(axis % labels.ndim for axis in axes if labels.ndim)
    if set(varying(labels)) <= set(axes) and varying(labels):
        f.slices.fix(labels, cause or f"{f.operation} works across them")
        return np.full([1] * labels.ndim, FIXED)
    return f.slices.tie_along(labels, axes)


def _across(f: ChannelTracer, func: Any, out: Any, x: Tensor, dim: Any = None, **_: Any) -> Tagged:
    """Reductions, softmax, and picking by index along an axis."""
    tag, result = _whole(f.tag(x)), tensors_in([out])[0]
    axes = (
        tuple(range(x.ndim))
        if dim in (None, [])
        else (dim,)
        if isinstance(dim, int)
        else tuple(dim)
    )
    if f.operation == "slice" and result.shape == x.shape:
        return tag
    labels = _collapsed(f, tag.labels, axes)
    labels = labels if result.ndim == x.ndim else labels.squeeze(axes)
    return Tagged(labels, tag.clean and "softmax" not in f.operation)


def _spatial(f: ChannelTracer, func: Any, out: Any, x: Tensor, **_: Any) -> Tagged:
    tag, axes = _whole(f.tag(x)), int(f.operation.partition("d_")[0].removesuffix("d")[-1])
    return Tagged(_collapsed(f, tag.labels, tuple(range(-axes, 0))), tag.clean)


def _padded(
    f: ChannelTracer, func: Any, out: Tensor, x: Tensor, value: Any = None, **_: Any
) -> Tagged:
    tag, grown = _whole(f.tag(x)), tuple(a for a in range(x.ndim) if out.shape[a] != x.shape[a])
    return Tagged(_collapsed(f, tag.labels, grown), tag.clean and not value)


def _moved(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, **arguments: Any) -> Tagged:
    tag = _whole(f.tag(x))
    return Tagged(func(torch.from_numpy(tag.labels.copy()), **arguments).numpy(), tag.clean)


def _expanded(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, **_: Any) -> Tagged | None:
    tag = _whole(f.tag(x))
    f.slices.reshaped.append(tag.labels)
    return Tagged(_widened(tag.labels, out), tag.clean)


def _reshaped(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, **_: Any) -> Tagged:
    tag = _whole(f.tag(x))
    if x.dtype != out.dtype or not x.numel():
        raise CannotFollow
    if f.operation not in ("flatten", "squeeze", "unsqueeze"):
        f.slices.reshaped.append(tag.labels)
    # Axes that keep their size, at either end, need not be spelled out.
    labels, old, new = tag.labels, list(x.shape), list(out.shape)
    common = min(x.ndim, out.ndim)
    for side in (range(common), range(-1, -1 - common, -1)):
        for at in itertools.takewhile(lambda at: x.shape[at] == out.shape[at], side):
            old[at] = new[at] = labels.shape[at]
    return Tagged(f.slices.compact(np.broadcast_to(labels, old).reshape(new)), tag.clean)


def _pieces(
    f: ChannelTracer, func: Any, out: list[Tensor], x: Tensor, dim: int, **_: Any
) -> list[Tagged]:
    tag = _whole(f.tag(x))
    if tag.labels.shape[dim] == 1 or f.operation == "unbind":
        return [_across(f, func, out, x, dim)] * len(out)
    if len({piece.shape for piece in out}) > 1:
        raise CannotFollow
    first, *others = np.split(tag.labels, len(out), dim)
    for other in others:  # equal pieces must stay equal
        f.slices.tie(first, other)
    if f.operation != "chunk":
        f.slices.reshaped.append(first)
    return [Tagged(first, tag.clean)] * len(out)


def _concatenated(
    f: ChannelTracer, func: Any, out: Tensor, x: list[Tensor], dim: int
) -> Tagged | None:
    parts, dim = [part for part in x if part.numel()], dim % out.ndim
    tags = [f.tag(part) for part in parts]
    known = [tag for tag in tags if tag is not None]
    if not known or any(map(f.leaf, parts)):
        raise CannotFollow
    clean = all(tag.clean for tag in known)
    if any(axis != dim for tag in known for axis in varying(tag.labels)):
        flat = [None if tag is None else f.slices.tie_along(tag.labels, (dim,)) for tag in tags]
        return Tagged(_joined(f, list(zip(parts, flat, strict=True))), clean)
    rows = [
        np.broadcast_to(FIXED if tag is None else tag.labels.ravel(), part.shape[dim])
        for part, tag in zip(parts, tags, strict=True)
    ]
    return Tagged(_on_axis(np.concatenate(rows), dim, out.ndim), clean)


def _embedding(f: ChannelTracer, func: Any, out: Tensor, x: Tensor, **_: Any) -> Tagged:
    f.fix(x, "they are an embedding's")
    return Tagged(_on_axis(f.axis(x, 1, "follows"), -1, out.ndim)) if f.leaf(x) else _whole(None)


_WINDOWS = (
    "max_pool{}d max_pool{}d_with_indices avg_pool{}d adaptive_avg_pool{}d "
    "adaptive_max_pool{}d upsample_nearest{}d"
)
_RULES: dict[str, Rule] = {
    "linear": _linear,
    "addmm": _addmm,
    "matmul mm bmm": _matmul,
    "scaled_dot_product_attention": _attention,
    "convolution": _convolution,
    "batch_norm instance_norm": _batch_norm,
    "group_norm": _group_norm,
    "layer_norm rms_norm": _layer_norm,
    "prelu": _prelu,
    "embedding": _embedding,
    "to _to_copy type_as contiguous clone detach alias dropout feature_dropout": _same,
    "new_zeros new_ones new_empty new_full": _nothing,
    "hardswish hardsigmoid hardtanh relu6 leaky_relu elu mish softplus masked_fill": _pointwise,
    "mean sum amax amin softmax log_softmax _softmax select slice": _across,
    " ".join(_WINDOWS.replace("{}", n) for n in "123")
    + " upsample_bilinear2d upsample_bicubic2d upsample_linear1d upsample_trilinear3d": _spatial,
    "pad": _padded,
    "permute transpose t": _moved,
    "expand": _expanded,
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze": _reshaped,
    "chunk split split_with_sizes unbind": _pieces,
    "cat": _concatenated,
}

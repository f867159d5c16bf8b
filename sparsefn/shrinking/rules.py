"""How each kind of ATen operation moves, couples or pins the labels of channels."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsefn.models.tap import tensors_in
from sparsefn.shrinking import recurrent_rules
from sparsefn.shrinking.channel_tracer import CannotFollow, ChannelMap, ChannelTracer, Rule
from sparsefn.shrinking.slices import PINNED, Labels, on_axis, varying

aten = torch.ops.aten


@functools.cache
def rule_for(func: Any) -> Rule | None:
    """Returns the rule for an ATen operator, or None if it has none."""
    name = func.overloadpacket.__name__
    for names, rule in _RULES.items():
        if name in names.split() or (name[-1] == "_" and name[:-1] in names.split()):
            return rule
    pure = getattr(aten, name.removesuffix("_"), None)
    if pure is None or func.namespace != "aten" or name in ("max", "min"):
        return None
    tags = [tag for overload in pure.overloads() for tag in getattr(pure, overload).tags]
    return _pointwise if torch.Tag.pointwise in tags else None


def _with_rank_of(labels: Labels, out: Tensor) -> Labels:
    return labels.reshape((1,) * (out.ndim - labels.ndim) + labels.shape)


def _required(traced: ChannelMap | None) -> ChannelMap:
    if traced is None:
        raise CannotFollow
    return traced


def _layer(
    tracer: ChannelTracer, x: Tensor, weight: Tensor, bias: Any, reads: int, out: Tensor
) -> ChannelMap:
    """A linear layer. `reads` is the axis of `weight` that multiplies the last axis of `x`."""
    if weight.ndim != 2:
        raise CannotFollow
    inputs, outputs = tracer.axis(weight, reads, "reads"), tracer.axis(weight, 1 - reads, "writes")
    if bias is not None and tracer.leaf(bias):
        tracer.slices.couple(outputs, tracer.axis(bias, -1, "follows"))
    elif bias is not None:  # as BEiT's, which is joined from parts. The layer can still lose inputs
        tracer.pin(bias)
        tracer.slices.pin(outputs, "their bias is computed")
    tracer.slices.couple(inputs, tracer.along(x, -1))
    return ChannelMap(on_axis(outputs, -1, out.ndim))


def _linear(tracer: ChannelTracer, out: Tensor, x: Tensor, weight: Tensor, bias: Any) -> ChannelMap:
    return _layer(tracer, x, weight, bias, 1, out)


def _addmm(
    tracer: ChannelTracer, out: Tensor, x: Tensor, mat1: Tensor, mat2: Tensor, **_: Any
) -> ChannelMap:
    return _layer(tracer, mat1, mat2, x, 0, out)


def _matmul(tracer: ChannelTracer, out: Tensor, x: Tensor, **others: Tensor) -> ChannelMap | None:
    (other,) = others.values()
    if tracer.leaf(other):
        return _layer(tracer, x, other, None, 0, out)
    if tracer.leaf(x) or min(x.ndim, other.ndim) < 3:
        raise CannotFollow
    return _by_head(tracer, out, [x, other])


def _attention(
    tracer: ChannelTracer,
    out: Tensor,
    x: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    **_: Any,
) -> ChannelMap | None:
    return _by_head(tracer, out, [x, key, value, *([] if attn_mask is None else [attn_mask])])


def _by_head(tracer: ChannelTracer, out: Tensor, operands: list[Tensor]) -> ChannelMap | None:
    """A batched product of activations, from which only whole heads can be removed."""
    heads: list[tuple[Tensor, Labels | None]] = []
    for operand in operands:
        if tracer.leaf(operand):
            raise CannotFollow
        if (traced := tracer.map_of(operand)) is None:
            heads.append((operand, None))
            continue
        labels = tracer.slices.couple_along(traced.labels, (operand.ndim - 2, operand.ndim - 1))
        if out.ndim == operand.ndim == 4 and 1 < labels.shape[1] < out.shape[1]:
            labels = labels.repeat(out.shape[1] // labels.shape[1], 1)  # shared keys
        heads.append((operand, _with_rank_of(labels, out)))
    labels = _broadcast_together(tracer, heads)
    tracer.slices.heads.append(labels)
    return ChannelMap(labels, False)


def _convolution(
    tracer: ChannelTracer,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Any,
    transposed: bool,
    groups: int,
    **_: Any,
) -> ChannelMap:
    given = tracer.along(x, 1)
    first = tracer.axis(weight, 0, "reads" if transposed else "writes")
    if groups > 1 and groups == x.shape[1] and (not transposed or weight.shape[1] == 1):
        outputs = first  # depthwise: each output goes with its input
        tracer.slices.couple(outputs.reshape(groups, -1), given[:, None])
    else:  # every group loses the same positions
        second = np.tile(tracer.axis(weight, 1, "writes" if transposed else "reads"), groups)
        inputs, outputs = (first, second) if transposed else (second, first)
        tracer.slices.couple(inputs, given)
        tracer.slices.couple_along(first.reshape(groups, -1), (0,))
    if bias is not None:
        tracer.slices.couple(outputs, tracer.axis(bias, 0, "follows"))
    return ChannelMap(on_axis(outputs, 1, out.ndim))


def _by_channel(tracer: ChannelTracer, axis: int, x: Tensor, *vectors: Any) -> Labels:
    labels = tracer.along(x, axis)
    for vector in vectors:
        if vector is not None:
            tracer.slices.couple(labels, tracer.axis(vector, 0, "follows"))
    return on_axis(labels, axis, x.ndim)


def _batch_norm(
    tracer: ChannelTracer,
    out: Any,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    **_: Any,
) -> ChannelMap:
    return ChannelMap(
        _by_channel(tracer, 1, x, weight, bias, running_mean, running_var), weight is not None
    )


def _group_norm(
    tracer: ChannelTracer,
    out: Any,
    x: Tensor,
    num_groups: int,
    weight: Any,
    bias: Any,
    **_: Any,
) -> ChannelMap:
    labels = _by_channel(tracer, 1, x, weight, bias)
    tracer.slices.couple_along(labels.reshape(num_groups, -1), (1,))
    tracer.slices.reshaped.append(labels)
    return ChannelMap(labels, weight is not None)


def _layer_norm(
    tracer: ChannelTracer,
    out: Any,
    x: Tensor,
    normalized_shape: Any,
    weight: Any,
    bias: Any = None,
    **_: Any,
) -> ChannelMap:
    return normalized(tracer, x, tuple(range(-len(normalized_shape), 0)), weight, bias)


def normalized(
    tracer: ChannelTracer, x: Tensor, axes: tuple[int, ...], weight: Any, bias: Any
) -> ChannelMap:
    """A LayerNorm or an RMSNorm, which takes its statistics over `axes`."""
    traced = _required(tracer.map_of(x))
    if set(varying(traced.labels)) - {axis % x.ndim for axis in axes} or not varying(traced.labels):
        for vector in tensors_in([weight, bias]):  # as within each head, which then stays whole
            tracer.pin(vector)
        own = tuple(axis % x.ndim for axis in axes)
        return ChannelMap(tracer.slices.couple_along(traced.labels, own), False)
    if len(axes) > 1 or not traced.keeps_zeros:
        raise CannotFollow
    labels = _by_channel(tracer, axes[0], x, weight, bias)
    tracer.slices.normed.append(labels)
    tracer.slices.reshaped.append(labels)
    return ChannelMap(labels, weight is not None)


def _prelu(tracer: ChannelTracer, out: Tensor, x: Tensor, weight: Tensor) -> ChannelMap:
    traced = _required(tracer.map_of(x))
    return (
        traced
        if weight.numel() == 1
        else ChannelMap(_by_channel(tracer, 1, x, weight), traced.keeps_zeros)
    )


def _identity(tracer: ChannelTracer, out: Tensor, x: Tensor, **_: Any) -> ChannelMap | None:
    if tracer.leaf(x) and out is not x:
        tracer.func = aten.clone.default
        return _pointwise(tracer, out, x=x)
    return tracer.map_of(x)


def _metadata_only(tracer: ChannelTracer, out: Any, **_: Any) -> None:
    """The operation reads only the dtype or the device of its operand."""


def _pointwise(tracer: ChannelTracer, out: Any, **arguments: Any) -> ChannelMap | None:
    operands = tensors_in(list(arguments.values()))
    if not isinstance(out, Tensor):
        raise CannotFollow

    maps = {
        id(x): ChannelMap(_with_rank_of(t.labels, out), t.keeps_zeros)
        for x in operands
        if (t := tracer.map_of(x)) is not None
    }
    axes = {axis - out.ndim for traced in maps.values() for axis in varying(traced.labels)}
    for leaf in (x for x in operands if tracer.leaf(x)):
        long = [axis - leaf.ndim for axis, size in enumerate(leaf.shape) if size > 1]
        shared = [axis for axis in long if axis in axes] if maps else long
        if len(shared) == 1:
            labels = on_axis(tracer.axis(leaf, shared[0], "follows"), shared[0], out.ndim)
            maps[id(leaf)] = ChannelMap(labels, tracer.leaf(leaf)[0] not in tracer.buffers)  # type: ignore[index]
        else:
            tracer.pin(leaf)
    if not maps:
        return None
    labels = _broadcast_together(
        tracer, [(x, maps[id(x)].labels if id(x) in maps else None) for x in operands]
    )

    def probe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        zero = id(value) in maps and maps[id(value)].keeps_zeros
        return torch.full((1,), 0.0 if zero else 1.37).to(value.dtype)

    # Zeros stay zero if the operation gives zero on them, whatever its other operands are.
    first, rest = probe(arguments["x"]), {k: probe(v) for k, v in arguments.items() if k != "x"}
    return ChannelMap(labels, not tracer.func(first, **rest).any())


def _broadcast_together(
    tracer: ChannelTracer, operands: list[tuple[Tensor, Labels | None]]
) -> Labels:
    """Couples operands elementwise. An axis shared with an unlabelled one must stay whole."""
    labels = max((own for _, own in operands if own is not None), key=lambda own: len(varying(own)))
    outermost = set(varying(labels)[:1])
    others = []
    for operand, own in operands:
        if own is not None and outermost <= set(varying(own)):
            tracer.slices.couple(labels, own)
            continue
        if own is not None:
            tracer.slices.pin(own, "all the channels or heads of another layer share them")
        others.append(operand)
    for other in others:
        start = labels.ndim - other.ndim
        long = tuple(start + axis for axis, size in enumerate(other.shape) if size > 1)
        labels = _collapsed(tracer, labels, long, "they meet an activation that cannot lose them")
    return labels


def _collapsed(
    tracer: ChannelTracer, labels: Labels, axes: tuple[int, ...], cause: str | None = None
) -> Labels:
    """Returns the labels after an operation that needs every index along `axes`."""
    axes = tuple(axis % labels.ndim for axis in axes if labels.ndim)
    if set(varying(labels)) <= set(axes) and varying(labels):
        tracer.slices.pin(labels, cause or f"{tracer.operation} works across them")
        return np.full([1] * labels.ndim, PINNED)
    return tracer.slices.couple_along(labels, axes)


def _mean(
    tracer: ChannelTracer, out: Any, x: Tensor, dim: Any = None, **_: Any
) -> ChannelMap | None:
    traced = _required(tracer.map_of(x))
    axes = tuple(axis % x.ndim for axis in dim or ())
    if not (traced.keeps_zeros and len(axes) == 1 and varying(traced.labels) == axes):
        return _reduction(tracer, out, x, dim)
    tracer.means.add(out, traced.labels)
    tracer.slices.averaged.append(traced.labels)
    return None


def _reduction(
    tracer: ChannelTracer, out: Any, x: Tensor, dim: Any = None, dims: Any = None, **others: Any
) -> ChannelMap:
    """Reductions, softmax, and picking or reordering by index along an axis."""
    for index in tensors_in(list(others.values())):
        tracer.pin(index)
    dim = dims or dim
    traced, result = _required(tracer.map_of(x)), tensors_in([out])[0]
    axes = (dim,) if isinstance(dim, int) else tuple(dim or range(x.ndim))
    labels = _collapsed(tracer, traced.labels, axes)
    labels = labels if result.ndim == x.ndim else labels.squeeze(axes)
    return ChannelMap(labels, traced.keeps_zeros and "softmax" not in tracer.operation)


def _selected(
    tracer: ChannelTracer, out: Tensor, x: Tensor, dim: int, index: int
) -> ChannelMap | None:
    traced = _required(tracer.map_of(x))
    if varying(traced.labels) != (dim % x.ndim,) or index not in (0, -1):
        return _reduction(tracer, out, x, dim)
    tracer.means.pin_if_used(out, traced.labels, "select works across them")  # BART wants its shape
    return None


def _sliced(
    tracer: ChannelTracer, out: Tensor, x: Tensor, dim: int, start: Any, end: Any, step: int
) -> ChannelMap:
    traced = _required(tracer.map_of(x))
    if out.shape == x.shape:
        return traced
    if varying(traced.labels) != (dim % x.ndim,):
        return _reduction(tracer, out, x, dim)
    # Code that takes packed queries, keys and values apart counts heads. Any other has fixed indices.
    tracer.slices.sliced.append((traced.labels, "slice works across them"))
    tracer.slices.reshaped.append(traced.labels)
    part = traced.labels.take(np.arange(x.shape[dim])[start:end:step], dim)
    return ChannelMap(part, traced.keeps_zeros) if part.size else _reduction(tracer, out, x, dim)


def _spatial(tracer: ChannelTracer, out: Any, x: Tensor, **_: Any) -> ChannelMap:
    traced, axes = (
        _required(tracer.map_of(x)),
        int(tracer.operation.partition("d_")[0].removesuffix("d")[-1]),
    )
    return ChannelMap(_collapsed(tracer, traced.labels, tuple(range(-axes, 0))), traced.keeps_zeros)


def _padded(
    tracer: ChannelTracer, out: Tensor, x: Tensor, value: Any = None, **_: Any
) -> ChannelMap:
    traced, grown = (
        _required(tracer.map_of(x)),
        tuple(a for a in range(x.ndim) if out.shape[a] != x.shape[a]),
    )
    return ChannelMap(_collapsed(tracer, traced.labels, grown), traced.keeps_zeros and not value)


def _pixel_shuffled(tracer: ChannelTracer, out: Tensor, x: Tensor, **_: Any) -> ChannelMap:
    """The channels that make up the pixels of one channel go together."""
    traced, labels = _required(tracer.map_of(x)), tracer.along(x, -3)
    if out.shape[-3] < len(labels):
        labels = tracer.slices.couple_along(labels.reshape(out.shape[-3], -1), (1,))
    labels = labels.repeat(out.shape[-3] // len(labels))
    return ChannelMap(on_axis(labels, -3, out.ndim), traced.keeps_zeros)


def _glu(tracer: ChannelTracer, out: Tensor, x: Tensor, dim: int) -> ChannelMap:
    traced = _required(tracer.map_of(x))
    if traced.labels.shape[dim] == 1:
        return traced
    values, gates = np.split(traced.labels, 2, dim)
    tracer.slices.couple(values, gates)
    return ChannelMap(values, traced.keeps_zeros)


def _permuted(tracer: ChannelTracer, out: Tensor, x: Tensor, **arguments: Any) -> ChannelMap:
    traced = _required(tracer.map_of(x))
    return ChannelMap(
        tracer.func(torch.from_numpy(traced.labels.copy()), **arguments).numpy(), traced.keeps_zeros
    )


def _expanded(tracer: ChannelTracer, out: Tensor, x: Tensor, **_: Any) -> ChannelMap | None:
    traced = _required(tracer.map_of(x))
    tracer.slices.reshaped.append(traced.labels)
    return ChannelMap(_with_rank_of(traced.labels, out), traced.keeps_zeros)


def _reshaped(tracer: ChannelTracer, out: Tensor, x: Tensor, **_: Any) -> ChannelMap:
    traced = _required(tracer.map_of(x))
    if x.dtype != out.dtype or not x.numel():
        raise CannotFollow
    if tracer.operation not in ("flatten", "squeeze", "unsqueeze"):
        tracer.slices.reshaped.append(traced.labels)
    # Axes that keep their size, at either end, need not be spelled out.
    labels, old, new = traced.labels, list(x.shape), list(out.shape)
    common = min(x.ndim, out.ndim)
    for side in (range(common), range(-1, -1 - common, -1)):
        for at in itertools.takewhile(lambda at: x.shape[at] == out.shape[at], side):
            old[at] = new[at] = labels.shape[at]
    return ChannelMap(
        tracer.slices.compact(np.broadcast_to(labels, old).reshape(new)), traced.keeps_zeros
    )


def _split(
    tracer: ChannelTracer, out: list[Tensor], x: Tensor, dim: int, **_: Any
) -> list[ChannelMap]:
    traced = _required(tracer.map_of(x))
    if traced.labels.shape[dim] == 1 or tracer.operation == "unbind":
        return [_reduction(tracer, out, x, dim)] * len(out)
    if len({piece.shape for piece in out}) > 1:
        ends = itertools.accumulate(piece.shape[dim] for piece in out)
        return [
            _sliced(tracer, piece, x, dim, end - piece.shape[dim], end, 1)
            for piece, end in zip(out, ends, strict=True)
        ]
    first, *others = np.split(traced.labels, len(out), dim)
    for other in others:  # equal pieces must stay equal
        tracer.slices.couple(first, other)
    if tracer.operation != "chunk":
        tracer.slices.reshaped.append(first)
    return [ChannelMap(first, traced.keeps_zeros)] * len(out)


def _concatenated(
    tracer: ChannelTracer, out: Tensor, x: list[Tensor], dim: int
) -> ChannelMap | None:
    parts, dim = [part for part in x if part.numel()], dim % out.ndim
    maps = [tracer.map_of(part) for part in parts]
    known = [traced for traced in maps if traced is not None]
    if not known:
        raise CannotFollow
    for at, part in enumerate(parts):
        if tracer.leaf(part):
            maps[at] = token = _learned_token(tracer, part, known[0], dim)
            known.append(token)
    keeps_zeros = all(traced.keeps_zeros for traced in known)
    if any(axis != dim for traced in known for axis in varying(traced.labels)):
        flat = [
            None if traced is None else tracer.slices.couple_along(traced.labels, (dim,))
            for traced in maps
        ]
        return ChannelMap(
            _broadcast_together(tracer, list(zip(parts, flat, strict=True))), keeps_zeros
        )
    rows = [
        np.broadcast_to(PINNED if traced is None else traced.labels.ravel(), part.shape[dim])
        for part, traced in zip(parts, maps, strict=True)
    ]
    return ChannelMap(on_axis(np.concatenate(rows), dim, out.ndim), keeps_zeros)


def _learned_token(
    tracer: ChannelTracer, token: Tensor, beside: ChannelMap, dim: int
) -> ChannelMap:
    """A parameter that joins a sequence, as a class token does."""
    axes, leaf = varying(beside.labels), tracer.leaf(token)
    if len(axes) != 1 or dim in axes or leaf is None or leaf[0] in tracer.buffers:
        raise CannotFollow
    labels = tracer.axis(token, axes[0], "follows")
    tracer.slices.streams.append(labels)
    return ChannelMap(on_axis(labels, axes[0], token.ndim))


def _stacked(tracer: ChannelTracer, out: Tensor, x: list[Tensor], dim: int) -> ChannelMap:
    maps = [tracer.map_of(part) for part in x]
    if not any(maps) or any(map(tracer.leaf, x)):
        raise CannotFollow
    parts = [(part, t.labels if t else None) for part, t in zip(x, maps, strict=True)]
    labels = np.expand_dims(_broadcast_together(tracer, parts), dim)
    return ChannelMap(labels, all(traced and traced.keeps_zeros for traced in maps))


def _embedding(tracer: ChannelTracer, out: Tensor, x: Tensor, **_: Any) -> ChannelMap:
    labels = tracer.axis(x, 1, "writes")
    tracer.slices.streams.append(labels)
    return ChannelMap(on_axis(labels, -1, out.ndim))


def _indexed(tracer: ChannelTracer, out: Tensor, x: Tensor, indices: list[Any]) -> ChannelMap:
    """Picking tokens or samples, by indices that leave the later axes whole."""
    if tracer.leaf(x) and x.ndim == 2 and len(indices) == 1 and indices[0].dtype != torch.bool:
        return _embedding(tracer, out, x)
    traced = _required(tracer.map_of(x))
    used = sum(i.ndim if i is not None and i.dtype == torch.bool else 1 for i in indices)
    if any(axis < used for axis in varying(traced.labels)) or any(map(tracer.map_of, indices)):
        raise CannotFollow
    labels = traced.labels.reshape(traced.labels.shape[used:])
    return ChannelMap(_with_rank_of(labels, out), traced.keeps_zeros)


def _repeated(tracer: ChannelTracer, out: Tensor, x: Tensor, repeats: list[int]) -> ChannelMap:
    traced = _required(tracer.map_of(x))
    labels = _with_rank_of(traced.labels, out)
    times = [count if size > 1 else 1 for count, size in zip(repeats, labels.shape, strict=True)]
    return ChannelMap(np.tile(labels, times), traced.keeps_zeros)


def _scattered(
    tracer: ChannelTracer, out: Tensor, x: Tensor, mask: Tensor, source: Tensor
) -> ChannelMap:
    """Whole tokens take the places of others, as a picture's do in a text."""
    traced, given = _required(tracer.map_of(x)), _required(tracer.map_of(source))
    by_token = mask.shape[-1] == 1 or mask.stride(-1) == 0
    if not by_token or tracer.map_of(mask) or source.shape[-1] != x.shape[-1]:
        raise CannotFollow
    tracer.slices.couple(labels := tracer.along(x, -1), tracer.along(source, -1))
    return ChannelMap(on_axis(labels, -1, out.ndim), traced.keeps_zeros and given.keeps_zeros)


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
    "to _to_copy type_as contiguous clone detach alias dropout feature_dropout": _identity,
    "new_zeros new_ones new_empty new_full": _metadata_only,
    "hardswish hardsigmoid hardtanh relu6 leaky_relu elu mish softplus masked_fill": _pointwise,
    "mean": _mean,
    "sum amax amin norm linalg_vector_norm softmax log_softmax _softmax": _reduction,
    "index_select roll flip": _reduction,
    "select": _selected,
    "slice": _sliced,
    "pixel_shuffle pixel_unshuffle": _pixel_shuffled,
    "glu": _glu,
    "lstm gru rnn_tanh rnn_relu": recurrent_rules.recurrence,
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell": recurrent_rules.recurrence,
    "_pack_padded_sequence _pad_packed_sequence": recurrent_rules.repacked,
    " ".join(_WINDOWS.replace("{}", n) for n in "123")
    + " upsample_bilinear2d upsample_bicubic2d upsample_linear1d upsample_trilinear3d": _spatial,
    "pad": _padded,
    "permute transpose t": _permuted,
    "expand": _expanded,
    "index": _indexed,
    "repeat": _repeated,
    "masked_scatter": _scattered,
    "view reshape _unsafe_view flatten unflatten squeeze unsqueeze": _reshaped,
    "chunk split split_with_sizes unbind": _split,
    "cat": _concatenated,
    "stack": _stacked,
}

"""What each layer and activation becomes in ONNX, decided from one run of the model."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn import formats
from sparsefn.export.integers import Integers, integers, is_static_integer
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.models.graph import Operation, fused_chains
from sparsefn.models.sites import activation_hooks, split_site

NBITS_BLOCKS = (16, 32, 64, 128, 256)
_BYTE = formats.integer(8, symmetric=False)


class Layer(NamedTuple):
    """A layer on an integer operator: "QDQ" or "MatMulNBits". A `bias` replaces the model's."""

    kind: str
    weight: Integers
    bias: Tensor | None = None
    input_scale: Tensor | float = 1.0


class Rounded(NamedTuple):
    activation: Activation
    after_relu: bool = False


class Plan(NamedTuple):
    """All leaves, the layers with an operator, the activations by site, and the folded BatchNorms."""

    leaves: dict[str, Tensor | Compressed]
    layers: dict[str, Layer]
    sites: dict[str, Rounded]
    folded: list[str]


def operator_for(leaf: Compressed) -> str:
    """Where this is "float", the file holds the codes and the runtime decodes them as it loads."""
    weight = integers(leaf)
    if weight is None or leaf.layout.lookup or (leaf.layout.transposed and len(leaf.shape) > 2):
        return "float"
    if weight.group is None and is_static_integer(leaf.activations.get("input")):
        return "QDQ"
    return "MatMulNBits" if len(leaf.shape) == 2 and weight.block_among(NBITS_BLOCKS) else "float"


def refusal(leaf: Compressed) -> str | None:
    for place, activation in leaf.activations.items():
        format = activation.format
        if format is None:
            continue
        fixed_point = activation.dynamic is not None and not format.has_free_scale
        if not format.integer_bits or format.group or fixed_point:
            return (
                f"its {place} is {format.name}, which ONNX Runtime cannot round to. "
                "Use activations=sf.formats.integer(8, symmetric=False)"
            )
    return None


def planned(
    model: nn.Module, leaves: dict[str, Any], operations: list[Operation], exact: bool
) -> Plan:
    hooks = activation_hooks(leaves)
    plan = Plan(leaves, {}, {}, [])
    calls = collections.defaultdict(list)
    for operation in operations:
        calls[operation.site].append(operation)
    spans: dict[str, Tensor] = {}
    for site, chain in fused_chains(operations).items():
        name = chain[0].weight
        if chain[0].kind != "output" or not isinstance(leaf := leaves[name], Compressed):
            continue
        weight, kind = integers(leaf), operator_for(leaf)
        if weight is None or kind == "float" or not all(_is_plain(op, leaf) for op in calls[site]):
            continue
        plan.layers[name] = Layer(kind, weight)
        bias = chain[0].operands[2:] if chain[0].name == "linear" and len(calls[site]) == 1 else []
        if kind == "QDQ" and bias and isinstance(bias[0], str) and not exact:
            step = leaf.activations["input"].grid["scale"]
            plan.layers[name] = Layer(kind, weight, _floats(leaves[bias[0]]), step)
        if weight.codes.ndim > 2 and len(calls[site]) == 1:
            span = _fold(plan, model, chain, hooks, calls)
            if span is not None and not exact:
                spans[chain[-1].site or ""] = span
    hooks |= dict(_for_int8_kernels(spans, calls, hooks))
    for site, activation in _ahead(hooks, calls, leaves).items():
        makers = _makers(site, calls, leaves)
        plan.sites[site] = Rounded(activation, bool(makers) and all(map(_is_relu, makers)))
    return plan


def _is_plain(call: Operation, leaf: Compressed) -> bool:
    """Whether the layer multiplies by the whole leaf, the way round that its layout says."""
    if call.name == "addmm":
        return call.operands[2:] == [call.weight] and leaf.layout.transposed
    whole = call.operands[1:2] == [call.weight] and not leaf.layout.transposed
    return whole and call.name in ("linear", "conv1d", "conv2d", "conv3d")


def _fold(
    plan: Plan, model: nn.Module, chain: list[Operation], hooks: Any, calls: Any
) -> Tensor | None:
    """Move a convolution's BatchNorm into its scales. Returns the range of the chain's result."""
    name = chain[0].weight
    leaf: Any = plan.leaves[name]
    weight, span = plan.layers[name].weight, leaf.output_range
    given = chain[0].operands[2:]
    if given and not isinstance(given[0], str):
        return None
    bias = _floats(plan.leaves[str(given[0])]) if given else torch.zeros(len(weight.codes))
    if len(chain) > 1 and chain[1].kind == "batch_norm":
        affine = [x for x in chain[1].operands if isinstance(x, str)]
        path = affine[0].rpartition(".")[0] if affine else ""
        if len(affine) != 2 or f"{path}.running_var" not in plan.leaves or chain[0].site in hooks:
            return None
        keys = (*affine, f"{path}.running_mean", f"{path}.running_var")
        gain, shift, mean, variance = (_floats(plan.leaves[key]) for key in keys)
        gain = gain * (variance + model.get_submodule(path).eps).rsqrt()  # type: ignore[operator]
        weight = weight._replace(scale=weight.scale * gain[:, None])
        bias = (bias - mean) * gain + shift
        span = None if span is None else (span - mean) * gain + shift
        plan.folded.append(chain[1].site or "")
    step = leaf.activations["input"].grid["scale"]
    plan.layers[name] = Layer("QDQ", _with_room_for(bias / step, weight), bias, step)
    if span is None:
        return None
    low = span.new_zeros(()) if chain[-1].kind == "relu" else span.amin()
    return torch.stack([low, span.amax()])


def _with_room_for(bias: Tensor, weight: Integers) -> Integers:
    """The bias must fit 32 bits of the product's scale. Where it would not, the weights are nothing
    beside it, as under a BatchNorm with no gain."""
    least = (bias.abs()[:, None] / 2**29).clamp(min=1e-20)
    if (centred := weight.centred()) is None or (weight.scale.abs() >= least).all():
        return weight
    scale = torch.where(weight.scale.abs() < least, least, weight.scale)
    codes = centred * (weight.scale / scale).view(-1, *[1] * (centred.ndim - 1))
    return weight._replace(codes=codes.round().to(torch.int8), scale=scale, zero=None)


def _for_int8_kernels(
    spans: dict[str, Tensor], calls: Any, hooks: dict[str, Activation]
) -> Iterator[tuple[str, Activation]]:
    """Roundings that let convolutions and residual adds give int8, where the chain left floats."""
    spans = dict(spans)
    for site, (add, *again) in calls.items():
        sides = [
            spans.get(x.site or "") if isinstance(x, Operation) else None for x in add.operands
        ]
        if (
            site
            and add.kind == "add"
            and not again
            and (known := [x for x in sides if x is not None])
        ):
            result = add.fused()[-1]
            if reader := _reader(result, hooks):
                spans[result.site] = _span_of(reader)
            elif len(known) == 2:  # no sum of the two is clipped
                spans[result.site] = (known[0] + known[1]).clamp(
                    min=0 if _is_relu(result) else -math.inf
                )
    for site, span in spans.items():
        result = calls[site][0]
        reader = _reader(result, hooks)
        if site not in hooks and (reader is None or len(result.users) > 1):
            is_sum = result.kind == "add" or any(
                getattr(x, "kind", "") == "add" for x in result.operands
            )
            yield (
                site,
                reader if reader and is_sum else Activation(format=_BYTE, grid=_BYTE.cover(*span)),
            )


def _span_of(activation: Activation) -> Tensor:
    assert activation.format is not None
    return activation.format.decode(
        torch.tensor(activation.format.limits), activation.grid, torch.float32
    )


def _reader(result: Operation, hooks: dict[str, Activation]) -> Activation | None:
    """The 8-bit rounding of the layers that read `result`, if they agree on one."""
    found = [hooks.get(user.weight) for user in result.users if user and user.kind == "output"]
    first = found[0] if found else None
    if first is None or first.format is None or first.format.bits != 8:
        return None
    return first if all(_same(first, other) for other in found) else None


def _same(first: Activation, second: Activation | None) -> bool:
    return (
        second is not None
        and is_static_integer(second)
        and second.mask is second.threshold is None
        and first.format == second.format
        and all(torch.equal(part, second.grid[key]) for key, part in first.grid.items())
    )


def _ahead(hooks: dict[str, Activation], calls: Any, leaves: Any) -> dict[str, Activation]:
    """`hooks` without those that would round again what is already on their grid."""
    return {
        site: activation
        for site, activation in hooks.items()
        if not (
            (makers := _makers(site, calls, leaves))
            and all(
                m and m.site != site and _same(activation, hooks.get(m.site or "")) for m in makers
            )
            and _same(activation, activation)
        )
    }


def _makers(site: str, calls: Any, leaves: Any) -> list[Operation | None]:
    """The operation that gave the activation at `site`, for each time that it ran."""
    if split_site(site, leaves)[1] == "input":
        found = [call.operands[call.name == "addmm"] for call in calls.get(f"{site}:output", ())]
    elif site.endswith((".left", ".right")):
        found = [c.operands[site.endswith("right")] for c in calls.get(site.rpartition(".")[0], ())]
    else:
        found = calls.get(site, [])
    return [maker if isinstance(maker, Operation) else None for maker in found]


def _is_relu(maker: Operation | None) -> bool:
    return maker is not None and maker.name in ("relu", "relu_", "relu6")


def _floats(leaf: Tensor | Compressed) -> Tensor:
    return leaf.dense() if isinstance(leaf, Compressed) else leaf


def in_float32(leaf: Tensor | Compressed) -> Tensor | Compressed:
    """On the CPU. ONNX Runtime has few kernels there for other floats."""
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", torch.float32 if leaf.is_floating_point() else leaf.dtype)
    moved = leaf.moved("cpu")
    values = moved.values if moved.format else moved.values.float()
    grid = {key: part.float() for key, part in moved.grid.items()}
    return dataclasses.replace(moved, values=values, dtype=torch.float32, grid=grid)

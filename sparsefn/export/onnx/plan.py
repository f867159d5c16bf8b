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
from sparsefn.export.integers import IntegerWeight, integer_weight, is_static_integer
from sparsefn.export.substitution import OUTPUTS_FIRST
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models.batch_norm import fold_module, following_norm
from sparsefn.models.graph import Operation, fused_chains
from sparsefn.models.layer_call import factor_positions
from sparsefn.models.sites import activation_hooks, split_site

NBITS_BLOCKS = (16, 32, 64, 128, 256)
_BYTE = formats.integer(8, symmetric=False)
Calls = dict[str | None, list[Operation]]
"""For each site, the operation of each time that it ran."""


class IntegerLayer(NamedTuple):
    """A layer on an integer operator: "QDQ" or "MatMulNBits". A `bias` replaces the model's."""

    kind: str
    weight: IntegerWeight
    bias: Tensor | None = None
    input_scale: Tensor | float = 1.0


class ActivationSite(NamedTuple):
    """What is done to an activation, and whether it always comes straight from a ReLU."""

    activation: Activation
    after_relu: bool = False


class GraphPlan(NamedTuple):
    """All leaves, the layers with an operator, the activations by site, and the folded BatchNorms."""

    leaves: dict[str, Tensor | Compressed]
    layers: dict[str, IntegerLayer]
    sites: dict[str, ActivationSite]
    folded: list[str]


def operator_for(leaf: Compressed) -> str:
    """Returns "QDQ", "MatMulNBits" or "float". With "float" the file holds codes that are decoded on load."""
    weight = integer_weight(leaf)
    if weight is None or leaf.layout.lookup or (leaf.layout.transposed and len(leaf.shape) > 2):
        return "float"
    if weight.group is None and is_static_integer(leaf.activations.get("input")):
        return "QDQ"
    return "MatMulNBits" if len(leaf.shape) == 2 and weight.best_block(NBITS_BLOCKS) else "float"


def unsupported_reason(leaf: Compressed) -> str | None:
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


@torch.no_grad()
def plan_graph(
    model: nn.Module, leaves: dict[str, Any], operations: list[Operation], exact: bool
) -> GraphPlan:
    """Plans the graph from the `operations` of one run. `model` must hold the decoded `leaves`."""
    hooks = activation_hooks(leaves)
    plan = GraphPlan(leaves, {}, {}, [])
    calls: Calls = collections.defaultdict(list)
    for operation in operations:
        calls[operation.site].append(operation)
    spans: dict[str, Tensor] = {}
    for site, chain in fused_chains(operations).items():
        name = chain[0].weight
        if chain[0].kind != "output" or not isinstance(leaf := leaves[name], Compressed):
            continue
        weight, kind = integer_weight(leaf), operator_for(leaf)
        if (
            weight is None
            or kind == "float"
            or not all(_uses_whole_weight(op, leaf) for op in calls[site])
        ):
            continue
        plan.layers[name] = IntegerLayer(kind, weight)
        is_linear = chain[0].name == "linear" and len(calls[site]) == 1
        bias = _bias_operands(chain[0]) if is_linear else []
        if kind == "QDQ" and bias and isinstance(bias[0], str) and not exact:
            step = leaf.activations["input"].grid["scale"]
            plan.layers[name] = IntegerLayer(kind, weight, dense(leaves[bias[0]]), step)
        if weight.codes.ndim > 2 and len(calls[site]) == 1:
            span = _fold_batch_norm(plan, model, chain, hooks)
            if span is not None and not exact:
                spans[chain[-1].site or ""] = span
    hooks |= dict(_extra_quantizers(spans, calls, hooks))
    for site, activation in _without_repeats(hooks, calls, leaves).items():
        producers = _producers(site, calls, leaves)
        plan.sites[site] = ActivationSite(
            activation, bool(producers) and all(map(_is_relu, producers))
        )
    return plan


def _uses_whole_weight(call: Operation, leaf: Compressed) -> bool:
    """Whether the layer multiplies by the whole leaf, the way round that its layout says."""
    fits = call.name == "addmm" if leaf.layout.transposed else call.name in OUTPUTS_FIRST
    return fits and _factors(call)[1] == call.weight


def _factors(call: Operation) -> list[Operation | str | None]:
    """What gave a layer its input and its weight."""
    return [call.operands[at] for at in factor_positions(call.name)]


def _bias_operands(call: Operation) -> list[Operation | str | None]:
    return [x for at, x in enumerate(call.operands) if at not in factor_positions(call.name)]


def _fold_batch_norm(
    plan: GraphPlan, model: nn.Module, chain: list[Operation], hooks: dict[str, Activation]
) -> Tensor | None:
    """Moves a convolution's BatchNorm into its scales. Returns the range of the chain's result."""
    name = chain[0].weight
    leaf: Any = plan.leaves[name]
    weight, span = plan.layers[name].weight, leaf.output_range
    given = _bias_operands(chain[0])
    if given and not isinstance(given[0], str):
        return None
    bias = dense(plan.leaves[str(given[0])]) if given else torch.zeros(len(weight.codes))
    if len(chain) > 1 and chain[1].kind == "batch_norm":
        if (path := following_norm(model, chain)) is None or chain[0].site in hooks:
            return None
        norm = fold_module(model.get_submodule(path))
        weight, bias = weight._replace(scale=weight.scale * norm.scale[:, None]), norm.apply(bias)
        span = None if span is None else norm.apply(span)
        plan.folded.append(chain[1].site or "")
    step = leaf.activations["input"].grid["scale"]
    plan.layers[name] = IntegerLayer("QDQ", _fit_bias_in_int32(bias / step, weight), bias, step)
    if span is None:
        return None
    low = span.new_zeros(()) if chain[-1].kind == "relu" else span.amin()
    return torch.stack([low, span.amax()])


def _fit_bias_in_int32(bias: Tensor, weight: IntegerWeight) -> IntegerWeight:
    """Raises the scales of outputs whose bias, in units of that scale, would overflow int32.

    Their weights are negligible beside the bias, as under a BatchNorm whose gain is zero.
    """
    least = (bias.abs()[:, None] / 2**29).clamp(min=1e-20)
    if (centred := weight.centred()) is None or (weight.scale.abs() >= least).all():
        return weight
    scale = torch.where(weight.scale.abs() < least, least, weight.scale)
    codes = centred * (weight.scale / scale).view(-1, *[1] * (centred.ndim - 1))
    return weight._replace(codes=codes.round().to(torch.int8), scale=scale, zero=None)


def _extra_quantizers(
    spans: dict[str, Tensor], calls: Calls, hooks: dict[str, Activation]
) -> Iterator[tuple[str, Activation]]:
    """Adds quantizers where the chain left floats, so that convolutions and adds can give int8."""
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
            if reader := _consumer_quantizer(result, hooks):
                spans[result.site or ""] = _range_of(reader)
            elif len(known) == 2:  # no sum of the two is clipped
                spans[result.site or ""] = (known[0] + known[1]).clamp(
                    min=0 if _is_relu(result) else -math.inf
                )
    for site, span in spans.items():
        result = calls[site][0]
        reader = _consumer_quantizer(result, hooks)
        if site not in hooks and (reader is None or len(result.users) > 1):
            is_sum = result.kind == "add" or any(
                getattr(x, "kind", "") == "add" for x in result.operands
            )
            yield (
                site,
                reader if reader and is_sum else Activation(format=_BYTE, grid=_BYTE.cover(*span)),
            )


def _range_of(activation: Activation) -> Tensor:
    assert activation.format is not None
    return activation.format.decode(
        torch.tensor(activation.format.limits), activation.grid, torch.float32
    )


def _consumer_quantizer(result: Operation, hooks: dict[str, Activation]) -> Activation | None:
    """The 8-bit input quantizer of the layers that read `result`, if they all have the same."""
    found = [hooks.get(user.weight) for user in result.users if user and user.kind == "output"]
    first = found[0] if found else None
    if first is None or first.format is None or first.format.bits != 8:
        return None
    return first if all(_same_quantizer(first, other) for other in found) else None


def _same_quantizer(first: Activation, second: Activation | None) -> bool:
    """Whether both only round, to the same static integers."""
    return (
        second is not None
        and is_static_integer(first)
        and is_static_integer(second)
        and first.mask is first.threshold is second.mask is second.threshold is None
        and first.format == second.format
        and all(torch.equal(part, second.grid[key]) for key, part in first.grid.items())
    )


def _without_repeats(
    hooks: dict[str, Activation], calls: Calls, leaves: Any
) -> dict[str, Activation]:
    """`hooks` without those that would round again what is already on their grid."""
    return {
        site: activation
        for site, activation in hooks.items()
        if not (
            (producers := _producers(site, calls, leaves))
            and all(
                m and m.site != site and _same_quantizer(activation, hooks.get(m.site or ""))
                for m in producers
            )
        )
    }


def _producers(site: str, calls: Calls, leaves: Any) -> list[Operation | None]:
    """The operation that gave the activation at `site`, for each time that it ran."""
    if split_site(site, leaves)[1] == "input":
        found = [_factors(call)[0] for call in calls.get(f"{site}:output", ())]
    elif site.endswith((".left", ".right")):
        found = [c.operands[site.endswith("right")] for c in calls.get(site.rpartition(".")[0], ())]
    else:
        found = [*calls.get(site, [])]
    return [producer if isinstance(producer, Operation) else None for producer in found]


def _is_relu(producer: Operation | None) -> bool:
    return producer is not None and producer.name in ("relu", "relu_", "relu6")


def to_cpu_float32(leaf: Tensor | Compressed) -> Tensor | Compressed:
    """Moves and casts a leaf. ONNX Runtime has few CPU kernels for other floats."""
    if isinstance(leaf, Tensor):
        return leaf.detach().to("cpu", torch.float32 if leaf.is_floating_point() else leaf.dtype)
    moved = leaf.moved("cpu")
    values = moved.values if moved.format else moved.values.float()
    grid = {key: part.float() for key, part in moved.grid.items()}
    return dataclasses.replace(moved, values=values, dtype=torch.float32, grid=grid)

"""How channels go through the modules that are followed as a whole, and not by their operations.

A norm's operations do not show that its gain can make up for fewer channels. Those of a mixture
depend on which experts got tokens, and those of torch's attention on sizes that shrinking frees.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from sparsefn.models import huggingface
from sparsefn.shrinking import rules
from sparsefn.shrinking.channel_tracer import CannotFollow, ChannelMap, ChannelTracer, Rule
from sparsefn.shrinking.narrow_attention import is_torch_attention, projections
from sparsefn.shrinking.norms import Norm, norm_of
from sparsefn.shrinking.slices import on_axis


def module_rules(model: nn.Module) -> dict[nn.Module, Rule]:
    """The rule of each such module. It takes the tracer, the result, and the call's arguments."""
    found: dict[nn.Module, Rule] = {}
    for module in model.modules():
        if is_torch_attention(module):
            found[module] = functools.partial(_attention, module)
        elif huggingface.is_experts(module) and _stacks(module):
            found[module] = functools.partial(_experts, module)
        elif norm := norm_of(module):
            found[module] = functools.partial(_norm, module, norm)
    return found


def _norm(
    module: Any, norm: Norm, tracer: ChannelTracer, out: Any, *args: Any, **kwargs: Any
) -> ChannelMap:
    x, *others = (given for given in (*args, *kwargs.values()) if given is not None)
    if others or not isinstance(out, Tensor):  # such as a gate
        raise CannotFollow
    vectors = module.weight, getattr(module, "bias", None)
    traced = rules.normalized(tracer, x, (norm.axis,), *vectors)
    return traced._replace(keeps_zeros=traced.keeps_zeros and not (norm.centred and norm.offset))


def _attention(
    module: Any,
    tracer: ChannelTracer,
    out: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *others: Any,
    **options: Any,
) -> ChannelMap:
    slices, heads = tracer.slices, module.num_heads
    for mask in (*others, *options.values()):
        if isinstance(mask, Tensor):
            tracer.pin(mask, "they make the mask of an attention")
    inner = []
    for weight, x in zip(projections(module), (query, key, value), strict=True):
        inner.append(tracer.axis(weight, 0, "writes"))
        slices.couple(tracer.axis(weight, 1, "reads"), tracer.along(x, -1))
    inner.append(tracer.axis(module.out_proj.weight, 1, "reads"))
    biases = module.in_proj_bias, module.bias_k, module.bias_v
    inner += [tracer.axis(bias, -1, "follows") for bias in biases if bias is not None]
    first = inner[0].reshape(-1, heads, module.head_dim)[:1, :, :1]
    for labels in inner:
        slices.couple(first, labels.reshape(-1, heads, module.head_dim))
    slices.heads.append(first)
    slices.reshaped.append(first)
    if out[1] is not None:
        tracer.means.pin_if_used(out[1], first, "the model uses the weights of their attention")
    outputs = tracer.axis(module.out_proj.weight, 0, "writes")
    if module.out_proj.bias is not None:
        slices.couple(outputs, tracer.axis(module.out_proj.bias, 0, "follows"))
    slices.streams += [outputs, *(tracer.axis(w, 1, "reads") for w in projections(module))]
    return ChannelMap(on_axis(outputs, -1, out[0].ndim))


def _stacks(experts: nn.Module) -> list[str]:
    """The names of the first and the second layer of the experts, if those are all that they have."""
    params = dict(experts.named_parameters())
    names = ["gate_up_proj" if "gate_up_proj" in params else "up_proj", "down_proj"]
    fits = {name.removesuffix("_bias") for name in params} == set(names)
    return names if fits and all(params[name].ndim == 3 for name in names) else []


def _experts(
    module: Any, tracer: ChannelTracer, out: Tensor, *args: Any, **kwargs: Any
) -> ChannelMap:
    """Every expert loses the same positions, because they share one tensor."""
    x, *routing = (*args, *kwargs.values())
    for given in routing:
        if isinstance(given, Tensor):
            tracer.pin(given, "they choose experts")
    sides = []
    for name in _stacks(module):
        weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
        layout = huggingface.experts_layout(module, weight)
        reads = 1 if layout and layout.transposed else 2
        sides += [tracer.axis(weight, reads, "reads"), tracer.axis(weight, 3 - reads, "writes")]
        if bias is not None:
            tracer.slices.couple(sides[-1], tracer.axis(bias, 1, "follows"))
    inputs, gates_and_values, hidden, outputs = sides
    tracer.slices.couple(inputs, tracer.along(x, -1))
    if getattr(module, "is_concatenated", True):
        tracer.slices.couple(hidden, gates_and_values.reshape(-1, len(hidden)))
    else:
        tracer.slices.couple(hidden[:, None], gates_and_values.reshape(len(hidden), -1))
    tracer.slices.couple(inputs, outputs)  # their code has one size for both
    tracer.slices.reshaped += [hidden, outputs]
    return ChannelMap(on_axis(outputs, -1, out.ndim))

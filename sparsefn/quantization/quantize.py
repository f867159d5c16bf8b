"""`quantize` and `quantize_activations`: their options, checked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.validation import require_count
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform, chain
from sparsefn.formats.format import Format
from sparsefn.models.site_selection import At, select_sites
from sparsefn.quantization import ranges
from sparsefn.quantization.activations import ActivationQuantizer
from sparsefn.quantization.scales import Scales, require_scales
from sparsefn.quantization.timing import Timing
from sparsefn.quantization.weights import WeightQuantizer

Formats: TypeAlias = "Format | Mapping[Selector, Format | None]"
Dynamic: TypeAlias = Literal["tensor", "token"] | None


def quantize(
    where: Selector,
    format: Formats,
    *,
    activations: Formats | None = None,
    dynamic: Dynamic = None,
    scales: Scales | None = None,
    start: int = 0,
    freeze: int | None = None,
) -> Transform:
    """Rounds weights in the forward pass, for quantization-aware training or for `sf.oneshot`.

    This is fake quantization: the parameters stay floats, and their gradients pass the rounding by
    the straight-through estimator (Bengio et al., 2013, arXiv:1308.3432). Zeros stay zero.

    Args:
        where: the leaves to quantize, usually `sf.weights(model)`.
        format: such as `sf.formats.integer(8)`, or a mapping from selector to format or to None.
        activations: a format for each selected layer's input, or such a mapping. It chains
            `sf.quantize_activations`, with the options below.
        dynamic: work out the scale of an input at each call, for the whole "tensor" or for each
            "token". By default inputs have static scales.
        scales: one of `sf.scales`. By default weights take min-max, or least squares if they are
            ternary, and inputs take the default of `sf.quantize_activations`.
        start: the applied updates before rounding begins.
        freeze: the applied updates after which scales no longer change.

    Returns:
        A transform, to chain after the optimizer and any pruners.

    >>> tx, params = sf.quantize("w", sf.formats.integer(3)), {"w": torch.tensor([[3.0, 1.2, -0.8]])}
    >>> tx.view(params, tx.init(params))
    {'w': tensor([[ 3.,  1., -1.]])}
    """
    quantizer = WeightQuantizer(
        where, format, scales, _checked_timing(format, scales, start, freeze)
    )
    weights = quantizer_link("quantize", quantizer, view=quantizer.view, problem=quantizer.problem)
    if activations is None:
        if dynamic:
            raise ValueError("dynamic= is about activations: give them a format with activations=")
        return weights
    if isinstance(format, Mapping) and not isinstance(activations, Mapping):
        # A layer that is left in float keeps a float input.
        activations = {selector: chosen and activations for selector, chosen in format.items()}
    static = None if dynamic else scales
    inputs = quantize_activations(
        where, activations, dynamic=dynamic, scales=static, start=start, freeze=freeze
    )
    return chain(weights, inputs)


def quantize_activations(
    where: Selector,
    format: Formats,
    *,
    at: At = "inputs",
    dynamic: Dynamic = None,
    scales: Scales | None = None,
    start: int = 0,
    freeze: int | None = None,
) -> Transform:
    """Rounds activations of the selected layers, each with one static scale unless `dynamic`.

    Gradients pass straight through the rounding, except where a static range clipped the value.

    Args:
        where: the weights whose layers to act on, usually `sf.weights(model)`.
        format: such as `sf.formats.integer(8)`, or a mapping from selector to format or to None.
        at: one or more of "inputs", "outputs", "adds", "attention" and "relus". All but the first
            need `tx.init(params, model=model, example=batch)`.
        dynamic: work out a scale at each call, for the whole "tensor" or for each "token". A format
            with groups is always dynamic.
        scales: one of `sf.scales`. By default, calibration tries several ranges and keeps the one
            that changes the model's output least, and training follows each step's range but not a
            lone spike. See docs/activations.md#how-ranges-are-chosen.
        start: the applied updates before rounding begins. Ranges are observed from the first.
        freeze: the applied updates after which scales no longer change.

    Returns:
        A transform.

    >>> model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
    >>> tx = sf.quantize_activations(sf.weights(model), sf.formats.integer(8))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    >>> small["weight"].activations["input"].format
    Format(int8)
    """
    timing = _checked_timing(format, scales, start, freeze)
    if dynamic not in (None, "tensor", "token"):
        raise ValueError(f"dynamic must be 'tensor', 'token' or None, not {dynamic!r}")
    if dynamic and scales:
        raise ValueError("a dynamic scale covers each call's own extremes: leave scales= out")
    if freeze == 0 and not dynamic:
        raise ValueError(
            "freeze=0 would fix the scales of activations before any is seen. Raise it."
        )
    sites = select_sites(where, at, format, fused=True)
    quantizer = ActivationQuantizer(sites, dynamic, scales, timing)
    hooks = {"probes": quantizer.probes, "merge": ranges.union, "observe": quantizer.observe}
    return quantizer_link("quantize_activations", quantizer, **hooks)


def _checked_timing(
    format: Formats, scales: Scales | None, start: int, freeze: int | None
) -> Timing:
    for given in setting_values(format):
        if not isinstance(given, Format) and (given is not None or format is None):
            raise TypeError(f"a format is a value such as sf.formats.integer(8), not {given!r}")
    require_scales(scales)
    require_count("start", start)
    require_count("freeze", start if freeze is None else freeze, least=start)
    return Timing(start, freeze, scales is not None and scales.learned)


def quantizer_link(
    name: str, quantizer: WeightQuantizer | ActivationQuantizer, **hooks: Any
) -> Transform:
    given = None
    if isinstance(quantizer, ActivationQuantizer) and "inputs" in quantizer.selection.at:
        given = quantizer.selection.setting
    return Transform(
        quantizer.init,
        quantizer.update,
        name=name,
        stage="quantize",
        traits=Traits(
            passes_updates=True,
            straight_through=not quantizer.timing.learns,
            activation_formats=tuple(filter(None, setting_values(given))),
        ),
        check=quantizer.check,
        claims=quantizer.claims,
        oneshot=quantizer.oneshot,
        metrics=quantizer.timing.metrics,
        learn=quantizer.timing.learn if quantizer.timing.learns else None,
        **{"finalize": quantizer.finalize, **hooks},
    )

"""How far one model's output is from another's, for any kind of model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sparsefn.models.batches import Call
from sparsefn.models.outputs import main_output
from sparsefn.models.runner import Runner
from sparsefn.training import losses

SAME = 1e-4
"""A divergence that rounding alone may give."""

_MOST_AXES = 3  # with more, as in segmentation, the classes are not on the last one


def compared_output(out: Any) -> tuple[Tensor, bool]:
    """The tensor to compare, and whether it is known to hold logits along its last axis."""
    if (found := main_output(out)) is None:
        raise ValueError(
            f"the model's output, a {type(out).__name__}, has no floating-point tensor by which to "
            "measure a change. Wrap the model in a module that returns its logits or features."
        )
    is_named = isinstance(out, Mapping) and out.get("logits") is found
    return found, is_named and 1 < found.ndim <= _MOST_AXES and found.shape[-1] > 1


def divergence(out: Any, wanted: Any) -> float:
    """The mean KL divergence between logits, or else the squared error relative to `wanted`."""
    (ours, _), (theirs, are_logits) = compared_output(out), compared_output(wanted)
    loss: Any = functools.partial(losses.distillation, temperature=1.0)
    value = (loss if are_logits else losses.layer_distillation)(ours, theirs)
    return float(value.nan_to_num(float("inf")))


def mean_divergences(
    runners: Sequence[Runner], reference: Runner, calls: Sequence[Call]
) -> list[float]:
    """Each runner's `divergence` from `reference`, over all the samples of `calls`."""
    totals, samples = [0.0] * len(runners), 0
    for call in calls:
        wanted = reference.run(call)
        count = compared_output(wanted)[0].shape[:-1].numel()
        found = (divergence(runner.run(call), wanted) for runner in runners)
        totals = [total + count * one for total, one in zip(totals, found, strict=True)]
        samples += count
    return [total / samples for total in totals]

"""BatchNorm folded into the layer before it, so that what is quantized is what a runtime multiplies."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.sharding import require_unsharded
from sparsefn.base.trees import Leaves, State, child_name
from sparsefn.base.validation import describe_mismatch, require_count
from sparsefn.core.finalize import viewed_leaves
from sparsefn.core.link import Probe, counter
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.formats.compressed import Compressed
from sparsefn.models import state as model_state
from sparsefn.models.batch_norm import (
    FoldedNorm,
    fold_statistics,
    following_norm,
    require_statistics,
)
from sparsefn.models.graph import fused_chains, trace_operations
from sparsefn.models.weights import all_weights
from sparsefn.torch_compat.tracing import is_traced

_OUTPUT = (1, None, None)
_LEAST_GAIN = 1e-6  # a gain of zero would erase the weights, and its own gradient with them


class _Pair(NamedTuple):
    """A layer and its BatchNorm."""

    site: str
    layout: Layout
    bias: str | None
    norm: str
    eps: float
    momentum: float

    def leaf(self, attribute: str) -> str:
        return child_name(self.norm, attribute)


def fold_batch_norm(
    model: nn.Module, example: Any, *, freeze: int | None = None, buffers: Leaves | None = None
) -> Transform:
    """Folds each BatchNorm into the weights of the layer before it, as a runtime would.

    Later links then quantize the weight that is really multiplied. For each output channel:

        scale = gamma / sqrt(running_var + eps)
        weight' = scale * weight
        shift = beta - scale * running_mean

    The link takes over those layers' running statistics, and `sf.finalize` ships each BatchNorm as its
    shift alone. In training mode they still normalise by the batch (Krishnamoorthi, 2018,
    arXiv:1806.08342). `sf.analysis.fusions` lists the layers that a BatchNorm follows.

    Args:
        model: the module, which is run once to find the pairs.
        example: one batch for that run.
        freeze: the applied updates after which the statistics stand still, and serve in training too.
        buffers: the statistics to start from. By default they are the module's at `tx.init`, which
            raises if its parameters were trained apart from the module, or else the `buffers` of a
            calibrating `sf.oneshot`.

    Returns:
        A transform, to chain before `sf.quantize`.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2)).eval()
    >>> tx = sf.fold_batch_norm(model, torch.randn(1, 1, 4, 4))
    >>> sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))["1.weight"]
    tensor([1., 1.])
    """
    require_count("freeze", 0 if freeze is None else freeze)
    pairs = dict(_pairs(model, example))
    if not pairs:
        raise ValueError(
            f"{type(model).__name__} has no BatchNorm to fold: one with a weight, a bias and running "
            "statistics, which alone reads a layer's output. Leave fold_batch_norm out."
        )

    def init(params: Leaves, step: int) -> State:
        require_unsharded(params, "fold_batch_norm")
        if missing := [name for name in pairs if name not in params]:
            raise ValueError(
                f"the parameters lack {missing[0]!r}. Take them from the folded model."
            )
        if not is_traced():
            fix = "Pass the trained ones to sf.fold_batch_norm as buffers="
            require_statistics(model, {**params, **(buffers or {})}, fix)
        first = {**model_state.buffers(model), **(buffers or {})}
        layers = {}
        for name, pair in pairs.items():
            mean, variance = (
                upcast(first[pair.leaf(key)]).to(params[name].device, copy=True)
                for key in ("running_mean", "running_var")
            )
            pending = mean.new_zeros(3, len(mean))  # a count, a sum and a sum of squares
            layers[name] = {"mean": mean, "variance": variance, "pending": pending}
        return {"step": counter(step), "layers": layers}

    def view(params: Leaves, state: State) -> Leaves:
        viewed = {}
        for name, pair in pairs.items():
            weight, shift, running = params[name], params[pair.leaf("bias")], state["layers"][name]
            factor, folded_shift = _folded(pair, params, running)
            blocks = factor.view(pair.layout.block_grid(weight.shape, _OUTPUT))
            folded = pair.layout.untile(pair.layout.tile(weight, _OUTPUT) * blocks, weight.shape)
            viewed[name] = folded.to(weight.dtype)
            if pair.bias:
                viewed[pair.bias] = (params[pair.bias] * factor).to(weight.dtype)
            viewed[pair.leaf("weight")] = torch.ones_like(shift)
            viewed[pair.leaf("bias")] = folded_shift.to(shift.dtype)
        return viewed

    def frozen(state: State) -> Tensor | None:
        return None if freeze is None else state["step"] >= freeze

    def probes(params: Leaves, state: State, raw: Leaves) -> dict[str, Probe]:
        return {
            f"{pair.site}.instead": functools.partial(
                _normalised, pair, params, raw, state["layers"][name], frozen(state)
            )
            for name, pair in pairs.items()
        }

    def observe(state: State, seen: Leaves) -> State:
        layers = dict(state["layers"])
        for name, pair in pairs.items():
            if (sums := seen.get(f"{pair.site}.instead")) is not None:
                layers[name] = {**layers[name], "pending": layers[name]["pending"] + sums}
        return {**state, "layers": layers}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        layers = {n: _tracked(pairs[n], old, frozen(state)) for n, old in state["layers"].items()}
        return updates, {"step": state["step"] + 1, "layers": layers}

    def finalize(leaves: dict[str, Compressed], state: State, partial: bool) -> dict[str, Any]:
        shipped = viewed_leaves(view, leaves, state)
        for pair in pairs.values():
            mean, variance = _identity(pair, shipped[pair.leaf("bias")].values)
            shipped[pair.leaf("running_mean")] = Compressed(mean, mean.dtype)
            shipped[pair.leaf("running_var")] = Compressed(variance, mean.dtype)
        return shipped

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(state, dict.fromkeys(["step", "layers"])) or describe_mismatch(
            {name: running["mean"] for name, running in state["layers"].items()},
            {name: params.get(pair.leaf("bias")) for name, pair in pairs.items()},
        )

    return Transform(
        init,
        update,
        name="fold_batch_norm",
        stage="fold",
        traits=Traits(passes_updates=True, rescales=True),
        check=check,
        claims=lambda state: dict.fromkeys(pairs, "folded"),
        view=view,
        probes=probes,
        observe=observe,
        finalize=finalize,
    )


def _pairs(model: nn.Module, example: Any) -> Iterator[tuple[str, _Pair]]:
    # In training a second reader may appear, such as an auxiliary head.
    operations = trace_operations(model, example, training=model.training)
    layouts = all_weights(model)
    for chain in fused_chains(operations).values():
        layer, path = chain[0], following_norm(model, chain)
        if path is None or layer.weight not in layouts or layer.weight not in layer.leaves:
            continue
        leaves = {*layer.leaves, *chain[1].leaves}
        users = {op.site for op in operations if leaves.intersection(op.leaves)}
        if users != {layer.site, chain[1].site}:
            continue
        bias = next((name for name in layer.leaves if name != layer.weight), None)
        norm: Any = model.get_submodule(path)
        momentum = 0.1 if norm.momentum is None else norm.momentum
        site = str(chain[1].site)
        yield layer.weight, _Pair(site, layouts[layer.weight], bias, path, norm.eps, momentum)


def _folded(pair: _Pair, params: Leaves, running: Leaves) -> FoldedNorm:
    gain = upcast(params[pair.leaf("weight")])
    gain = gain + torch.where(gain.abs() < _LEAST_GAIN, _LEAST_GAIN - gain.detach(), 0.0)
    bias = params[pair.leaf("bias")]
    return fold_statistics(running["mean"], running["variance"], pair.eps, gain, bias)


def _identity(pair: _Pair, like: Tensor) -> tuple[Tensor, Tensor]:
    """The statistics under which a BatchNorm only adds its bias."""
    return torch.zeros_like(like), torch.full_like(like, 1 - pair.eps)


def _normalised(
    pair: _Pair,
    view: Leaves,
    raw: Leaves,
    running: Leaves,
    frozen: Tensor | None,
    values: Tensor,
    training: bool,
) -> tuple[Tensor, Tensor | None]:
    """What stands in for the BatchNorm, on the output of the folded layer."""
    ones, shift = view[pair.leaf("weight")], view[pair.leaf("bias")]
    shifted = F.batch_norm(values, *_identity(pair, shift.detach()), ones, shift, eps=pair.eps)
    if not training:
        return shifted, None
    factor = _folded(pair, raw, running).scale.view(-1, *[1] * (values.ndim - 2))
    unfolded = (values / factor).to(values.dtype)
    gain, bias = raw[pair.leaf("weight")], raw[pair.leaf("bias")]
    by_batch = F.batch_norm(unfolded, None, None, gain, bias, training=True, eps=pair.eps)
    # Sums about the running mean join over micro-batches, and lose no digits.
    away = upcast(unfolded.detach()) - running["mean"].view(factor.shape)
    axes = (0, *range(2, values.ndim))
    count = torch.ones_like(running["mean"]) * (values.numel() // values.shape[1])
    sums = torch.stack([count, away.sum(axes), away.square().sum(axes)])
    sums = sums.where(sums.isfinite().all(), 0.0)
    return by_batch if frozen is None else torch.where(frozen, shifted, by_batch), sums


def _tracked(pair: _Pair, running: Leaves, frozen: Tensor | None) -> Leaves:
    """The running statistics after an update, which takes in the pending sums."""
    mean, old_variance = running["mean"], running["variance"]
    count, total, squares = running["pending"].unbind()
    drift = total / count.clamp(min=1)
    variance = (squares - total * drift).clamp(min=0) / (count - 1).clamp(min=1)
    moves = count > 1 if frozen is None else (count > 1) & ~frozen
    return {
        "mean": torch.where(moves, mean + pair.momentum * drift, mean),
        "variance": torch.where(moves, old_variance.lerp(variance, pair.momentum), old_variance),
        "pending": torch.zeros_like(running["pending"]),
    }

"""BatchNorm: whether its running statistics fit a tree, where it follows a layer, and folding it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.dtypes import upcast
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import child_name
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models.isolation import own_tensors
from sparsefn.models.parametrized import parametrized_weights, real_weight
from sparsefn.torch_compat.parametrizations import Parametrization

if TYPE_CHECKING:
    from sparsefn.models.graph import Operation

_PASS_BUFFERS = "Pass the trained ones as buffers=, to sf.oneshot and to sf.finalize"
_NOISE = 0.03  # a drift that rounding explains, even if no two weights have come out equal
_EDGES = 0.6  # between pruned and kept neighbours, over what chance gives. Pairs have 0.5
_ROWS = 64  # of each matrix, to judge its values by


class FoldedNorm(NamedTuple):
    """A BatchNorm in eval mode, as `x * scale + shift` for each channel."""

    scale: Tensor
    shift: Tensor

    def apply(self, values: Tensor | None) -> Tensor:
        """The norm of a layer's bias, which may be None, or of any values with channels last."""
        return self.shift if values is None else values * self.scale + self.shift


def fold_statistics(
    mean: Tensor, variance: Tensor, eps: float, weight: Tensor | None, bias: Tensor | None
) -> FoldedNorm:
    """Returns `scale = weight / sqrt(variance + eps)` and `shift = bias - mean * scale`."""
    scale = (upcast(variance) + eps).rsqrt()
    scale = scale if weight is None else weight * scale
    return FoldedNorm(scale, -mean * scale if bias is None else bias - mean * scale)


def fold_module(norm: Any) -> FoldedNorm:
    """`fold_statistics` on a BatchNorm module's own tensors."""
    return fold_statistics(norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)


def is_plain_batch_norm(module: Any) -> bool:
    """Whether this is torch's own BatchNorm with running statistics. A subclass may do more."""
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
    return type(module) in kinds and module.running_mean is not None


def following_norm(model: nn.Module, chain: list[Operation]) -> str | None:
    """The path of the BatchNorm in a layer's fused chain, if it has a weight, a bias and statistics."""
    if len(chain) < 2 or chain[1].kind != "batch_norm" or len(chain[1].leaves) != 2:
        return None
    path = chain[1].leaves[0].rpartition(".")[0]
    return None if getattr(model.get_submodule(path), "running_mean", None) is None else path


def require_statistics(
    model: nn.Module, leaves: Mapping[str, Any], fix: str = _PASS_BUFFERS
) -> None:
    """Raises if `leaves` were trained apart from `model` and lack running statistics.

    The module's statistics would then belong to other weights. Compressing in one shot does not count
    as training.
    """
    own = own_tensors(model)
    given = {own[name]: leaf for name, leaf in leaves.items() if name in own}
    lacking = {
        child_name(path, key): norm
        for path, norm in _tracking_norms(model)
        for key, buffer in norm.named_buffers(recurse=False)
        if buffer.is_floating_point() and buffer not in given
    }
    if not lacking or (trained := _trained_leaf(model, given, set(lacking.values()))) is None:
        return
    name = next(name for name, leaf in own.items() if leaf is trained)
    raise ValueError(
        f"{name!r} is not the module's own, so these weights were trained apart from it, but they "
        f"come without the running statistics {format_names(lacking)}. {fix}. If the module's "
        "statistics are the right ones, pass buffers=sf.buffers(model)."
    )


def _tracking_norms(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The norms whose statistics training moves. A frozen BatchNorm has no momentum."""
    for path, module in model.named_modules():
        has_statistics = any(
            key.startswith("running_") for key, _ in module.named_buffers(recurse=False)
        )
        if has_statistics and getattr(module, "momentum", 0) != 0:
            yield path, module


def _trained_leaf(
    model: nn.Module, given: Mapping[Tensor, Any], norms: set[nn.Module]
) -> Tensor | None:
    """A parameter whose given value was trained apart from the module, if there is one."""
    parametrized: dict[Tensor, Parametrization] = {
        model.get_parameter(name): found for name, found in parametrized_weights(model).items()
    }
    # `sf.params` and one shot rewrite the `g` of a weight norm.
    rewritten = {x.layer.get_parameter(n) for x in parametrized.values() for n in x.sources[:-1]}
    affine: list[Tensor] = []  # of the norms that lack statistics
    biases: list[Tensor] = []
    gains: list[Tensor] = []  # other vectors, such as a LayerNorm's
    matrices: list[Tensor] = []
    for module in model.modules():
        params = list(module.parameters(recurse=False))
        is_layer = any(leaf.ndim > 1 for leaf in params)
        for leaf in params:
            if leaf in rewritten or leaf not in given or given[leaf].shape != leaf.shape:
                continue
            if leaf.is_meta:  # the module was built for its code, and its statistics are blank
                return leaf
            kind = matrices if leaf.ndim > 1 else biases if is_layer else gains
            (affine if module in norms else kind).append(leaf)

    def moved(group: list[Tensor]) -> list[Tensor]:
        return [x for x in group if not _is_made_from(given[x], x, parametrized.get(x))]

    if any(getattr(leaf, "trained", False) for leaf in given.values()):
        return next(iter(moved(affine) or moved(matrices) or moved(biases + gains)), None)

    # Nothing says how these leaves were made. A solver changes matrices. Rescaling, as by
    # SmoothQuant, also changes gains and a few biases. Nothing but training changes the rest.
    if found := moved(affine):
        return found[0]
    if any(_has_structure(given[matrix], matrix) for matrix in matrices):
        return None  # the solver then moves biases too, and refits layers that are not pruned
    is_folded = any(norm not in norms for _, norm in _tracking_norms(model))  # which moves biases
    allowed = len(biases) if is_folded else len(biases) / 2 if moved(gains) else 0
    if len(found := moved(biases)) > allowed:
        return found[0]
    rescales = bool(affine or biases or gains or parametrized)  # else matrices are the only witness
    if not (drifts := {leaf: _drift(given[leaf], leaf, rescales) for leaf in moved(matrices)}):
        return None
    coarseness = {leaf: _coarseness(given[leaf]) for leaf in matrices}
    for matrix, drift in drifts.items():
        if isinstance(given[matrix], Tensor) and not coarseness[matrix] and drift > _NOISE:
            return matrix  # it is not compressed, so no solver has touched it
    # A solver makes up for the coarsest layer in all the later ones. The bound is empirical, and
    # errs on the side of accepting.
    worst = max(coarseness.values())
    is_trained = sum(drifts.values()) / len(drifts) > _NOISE + (worst + worst**2) / 2
    return max(drifts, key=drifts.__getitem__) if is_trained else None


@torch.no_grad()
def _is_made_from(leaf: Tensor | Compressed, own: Tensor, found: Parametrization | None) -> bool:
    """Whether `own`, cast and put under the zeros and the grid of `leaf`, gives that leaf."""
    if leaf is own or not own.numel():
        return True
    values = gather_full(dense(leaf))
    is_quantized = isinstance(leaf, Compressed) and leaf.format is not None
    kept = getattr(leaf, "mask", None) if is_quantized else values != 0

    def masked(weight: Tensor) -> Tensor:
        weight = gather_full(weight).to(values.device)
        return weight if kept is None else weight.where(kept, 0)

    def gives(weight: Tensor) -> bool:
        if isinstance(leaf, Compressed) and leaf.format is not None:
            floats = replace(leaf, values=weight.to(leaf.dtype))
            weight = floats.encoded(leaf.format, leaf.layout, leaf.grid).dense()
        if found is not None:  # computing the weight rounds it
            return values.allclose(weight.to(values), 8 * torch.finfo(values.dtype).eps, 0)
        return values.to(weight.dtype).equal(weight) or any(
            weight.to(dtype).to(values.dtype).equal(values)
            for dtype in (values.dtype, torch.float16, torch.bfloat16)
        )

    weights = [own]
    if found is not None:
        pruned = {found.sources[-1]: masked(own).to(own.device)}
        weights += [real_weight(found, {}), real_weight(found, pruned).nan_to_num()]
    return any(gives(masked(weight)) for weight in weights if weight.shape == own.shape)


def _has_structure(leaf: Tensor | Compressed, own: Tensor) -> bool:
    """Whether weights were pruned in units: then neighbours along an axis mostly go together."""
    kept = getattr(leaf, "mask", None)
    kept = gather_full(dense(leaf).detach() != 0 if kept is None else kept)
    gone = ~kept & (gather_full(own.detach()) != 0).to(kept.device)
    share = int(gone.count_nonzero()) / gone.numel()
    edges = (gone.diff(dim=axis) for axis in (0, 1) if gone.shape[axis] > 1)
    by_chance = 2 * share * (1 - share)
    return any(int(one.count_nonzero()) < _EDGES * by_chance * one.numel() for one in edges)


def _first_rows(leaf: Tensor | Compressed) -> Tensor:
    values = leaf.dense() if isinstance(leaf, Compressed) else gather_full(leaf.detach())
    return values[:_ROWS].flatten(1).cpu().double()


def _coarseness(leaf: Tensor | Compressed) -> float:
    """The share of weights that repeat one of their 32 neighbours.

    That is about 0.1 at 8 bits, 0.6 at 4 bits, and the sparsity if it is pruned. A layer whose
    activations are compressed counts as coarse.
    """
    least = 0.6 if getattr(leaf, "activations", None) else 0.0
    rows = _first_rows(leaf)[:, :32].sort().values
    return max(least, float((rows.diff() == 0).double().mean().nan_to_num()))


def _drift(leaf: Tensor | Compressed, own: Tensor, rescales: bool) -> float:
    """The share of `leaf`, by norm, that is not `own` masked. Rows and columns may be rescaled."""
    values = _first_rows(leaf)
    fitted = _first_rows(own) * (values != 0)
    for axis in (1, 0) * 3 if rescales else ():
        scales = (values * fitted).sum(axis, True) / fitted.square().sum(axis, True)
        fitted = fitted * scales.nan_to_num()
    return float(((values - fitted).norm() / values.norm()).nan_to_num())

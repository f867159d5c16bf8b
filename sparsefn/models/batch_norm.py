"""BatchNorm: whether its running statistics fit a tree, where it follows a layer, and folding it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.dtypes import upcast
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import child_name
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed
from sparsefn.models.isolation import own_tensors
from sparsefn.torch_compat.parametrizations import parametrizations_of

if TYPE_CHECKING:
    from sparsefn.models.graph import Operation

_PASS_BUFFERS = "Pass the trained ones as buffers=, to sf.oneshot and to sf.finalize"
# How far, relative to its size, a matrix must have moved to count as trained.
_MOVED_IF_DENSE, _MOVED_IF_COMPRESSED = 0.1, 0.35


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
    """A parameter whose given value shows that it was trained, if there is one.

    One shot changes matrices and sets other entries to zero. Rescaling, as by SmoothQuant, also
    changes the gains of LayerNorms and a few biases. Nothing but training changes the rest.
    """
    affine: list[Tensor] = []  # of the norms that lack statistics
    biases: list[Tensor] = []
    gains: list[Tensor] = []  # other vectors, such as a LayerNorm's
    matrices: list[Tensor] = []
    # `sf.params` and one shot rewrite the tensors of a parametrization.
    computed = {
        module.get_parameter(name)
        for module in model.modules()
        for found in parametrizations_of(module)
        for name in found.sources
    }
    for module in model.modules():
        params = list(module.parameters(recurse=False))
        is_layer = any(leaf.ndim > 1 for leaf in params)
        for leaf in params:
            if (
                leaf in computed
                or leaf not in given
                or given[leaf].shape != leaf.shape
                or not leaf.numel()
            ):
                continue
            if leaf.is_meta:  # the module was built for its code, and its statistics are blank
                return leaf
            kind = matrices if leaf.ndim > 1 else biases if is_layer else gains
            (affine if module in norms else kind).append(leaf)

    def moved(group: list[Tensor], least: float = 0.0) -> list[Tensor]:
        return [leaf for leaf in group if _distance(given[leaf], leaf) > least]

    if found := moved(affine):
        return found[0]
    if any(norm not in norms for _, norm in _tracking_norms(model)):
        return None  # the other norms were folded, which changes weights and biases
    rescaled = bool(moved(gains))
    if len(found := moved(biases)) > (len(biases) / 2 if rescaled else 0):
        return found[0]
    if not affine and not biases:
        found = moved(matrices, _MOVED_IF_COMPRESSED)
    else:
        untouched = [leaf for leaf in matrices if not rescaled and _is_dense_float(given[leaf])]
        found = moved(untouched, _MOVED_IF_DENSE)
    return found[0] if found else None


@torch.no_grad()
def _distance(leaf: Tensor | Compressed, own: Tensor) -> float:
    """The relative difference where `leaf` is not zero. It is 0 if only a cast lies between them."""
    if leaf is own:
        return 0.0
    values = gather_full(leaf.dense() if isinstance(leaf, Compressed) else leaf)
    wanted = gather_full(own).to(values.device)
    wanted = wanted.where(values != 0, 0)
    for dtype in (values.dtype, torch.float16, torch.bfloat16):
        if torch.equal(wanted.to(dtype).to(values.dtype), values):
            return 0.0
    if torch.equal(values.to(wanted.dtype), wanted):  # the module was cast after they were taken
        return 0.0
    return float((upcast(values) - wanted).norm() / upcast(wanted).norm())


def _is_dense_float(leaf: Tensor | Compressed) -> bool:
    """Whether a matrix shows no sign of pruning or of rounding to a few levels."""
    if isinstance(leaf, Compressed):
        return False
    values = gather_full(leaf.detach())
    return bool(values.all()) and len(values.flatten()[:64].unique()) > 16

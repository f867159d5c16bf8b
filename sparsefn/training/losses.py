"""Terms for a loss function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base import random, trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.norms import global_norm
from sparsefn.base.schedules import Number
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import describe_mismatch, require_within
from sparsefn.core.phases import scalar_loss
from sparsefn.models.layer_outputs import layer_outputs

__all__ = ["distillation", "entropy_mcmc", "layer_distillation", "layer_outputs", "sharpness_aware"]


def distillation(
    student: Tensor, teacher: Tensor, temperature: Number = 2.0, *, mask: Tensor | None = None
) -> Tensor:
    """`T^2 * KL(teacher || student)` between logits on the last axis (Hinton et al., 2015).

    It is the mean over the other axes, where `mask` is True. The teacher gets no gradient.
    """
    require_within("temperature", temperature, 1e-12)
    _paired({"logits": student}, {"logits": teacher})
    if student.shape[-1] < 2:
        raise ValueError(
            "one logit has no distribution. For a binary head, pad it with a zero logit."
        )
    if mask is not None:  # what is masked out may hold anything, and must not reach a gradient
        counted = _leading(mask, student).unsqueeze(-1)
        student, teacher = torch.where(counted, student, 0.0), torch.where(counted, teacher, 0.0)
    ours, theirs = (F.log_softmax(upcast(x) / temperature, -1) for x in (student, teacher.detach()))
    # A class that the teacher rules out, with a logit of -inf, adds nothing.
    gaps = torch.where(theirs.isneginf(), 0.0, theirs - ours)
    return temperature**2 * _mean((theirs.exp() * gaps).sum(-1), mask)


def layer_distillation(
    student: Tree, teacher: Tree, *, normalize: bool = True, mask: Tensor | None = None
) -> Tensor:
    """The mean over layers of the squared error between two trees of outputs.

    With `normalize`, each is divided by the teacher's mean square, so that all layers count alike
    (Kurtic et al., 2023). `mask` covers the leading axes, and is True where a position counts.
    """
    terms = []
    for ours, theirs in _paired(student, teacher).values():
        theirs = upcast(theirs.detach())
        error = _mean(_squared(ours - theirs), mask)
        terms.append(error / (_mean(_squared(theirs), mask) + 1e-12) if normalize else error)
    return torch.stack(terms).mean()


def entropy_mcmc(
    params: Tree,
    guide: Tree,
    *,
    examples: int,
    learning_rate: Number,
    step: int | Tensor,
    eta: Number = 8e-3,
    temperature: Number = 1e-4,
    seed: int | Tensor = 0,
) -> Tensor:
    """Entropy-MCMC's coupling of two trees, less its noise (Li and Zhang, 2024).

    `|params - guide|^2 / (2 * eta * examples) - c * (params . e1 + guide . e2)`, with
    `c = sqrt(2 * temperature / (learning_rate * examples))` and new normal noise at each `step`.
    Pass the step as a tensor, such as `state["sgd"]["step"]`, to stay within one graph.
    """
    # A rate of zero, as when a warm-up begins, moves nothing however large the noise.
    spread = (2 * temperature / ((learning_rate + 1e-20) * examples)) ** 0.5
    terms = []
    for name, (first, second) in _paired(params, guide).items():
        kicks = sum(
            (x * random.normal(x, seed, step, side, name)).sum()
            for side, x in enumerate((first, second))
        )
        terms.append(
            _squared(upcast(first) - second).sum() / (2 * eta * examples) - spread * kicks.real
        )
    return torch.stack(terms).sum()


def sharpness_aware(
    loss_fn: Callable[..., Any], radius: Number = 0.05, *, has_aux: bool = False
) -> Callable[..., Any]:
    """`loss_fn` taken a step of `radius` uphill, as SAM does (Foret et al., 2021).

    It runs twice. `aux` comes from the first pass, so the second leaves BatchNorm's statistics
    alone. Zeros in a matrix stay zero in both, so both see the pruned model.
    """

    def sharpened(params: Tree, /, *args: Any, **kwargs: Any) -> Any:
        leaves = {n: p for n, p in trees.tensors(params).items() if trees.is_trainable(p)}
        leaves = {n: p for n, p in leaves.items() if p.requires_grad} or leaves  # not frozen ones

        out: Any = None

        def shifted(shift: Leaves) -> tuple[Tensor, Leaves]:
            nonlocal out
            out = loss_fn(
                trees.replace(params, {n: leaves[n] + s for n, s in shift.items()}), *args, **kwargs
            )
            return scalar_loss(out, has_aux), trees.tensors(out[1] if has_aux else None)

        slopes, aux = torch.func.grad(shifted, has_aux=True)(
            {n: torch.zeros_like(p) for n, p in leaves.items()}
        )
        first = trees.replace(out[1], aux) if has_aux else None
        slopes = {n: slope.detach() * _may_move(leaves[n]) for n, slope in slopes.items()}
        size = radius / global_norm(slopes).clamp(min=1e-12)
        loss, _ = shifted({name: slope * size for name, slope in slopes.items()})
        return (loss, first) if has_aux else loss

    return sharpened


def _may_move(leaf: Tensor) -> Tensor | bool:
    return leaf != 0 if leaf.ndim > 1 else True


def _paired(first: Tree, second: Tree) -> dict[str, tuple[Tensor, Tensor]]:
    ours, theirs = trees.tensors(first), trees.tensors(second)
    if problem := describe_mismatch(ours, theirs) if ours else "holds no tensors":
        raise ValueError(
            f"the first tree does not match the second: it {problem}. Pair like with like."
        )
    return {name: (leaf, theirs[name]) for name, leaf in ours.items()}


def _squared(values: Tensor) -> Tensor:
    return values.abs().square() if values.is_complex() else values.square()


def _leading(mask: Tensor, values: Tensor) -> Tensor:
    """`mask` as bools, with an axis of 1 for each further axis of `values` but the last."""
    if values.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"a mask of shape {tuple(mask.shape)} must lead the shape {tuple(values.shape)}"
        )
    return (mask != 0).reshape(*mask.shape, *[1] * (values.ndim - mask.ndim - 1))


def _mean(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return values.mean()
    counted = _leading(mask, values).reshape(mask.shape)
    rows = values.reshape(*mask.shape, -1).mean(-1)
    return torch.where(counted, rows, 0.0).sum() / counted.sum().clamp(min=1)

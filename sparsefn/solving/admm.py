"""Choosing a mask, and the best values of the kept weights, under a Hessian with a unit diagonal."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.masks import apply_mask
from sparsefn.base.matmul import multiply, multiply_roughly

# They rise, so that the mask moves freely at first and then settles.
_PENALTIES = (0.1, 0.22, 0.46, 1.0)
_RAMP = 0.3  # the share of the iterations over which the sparsity rises


def choose_mask(
    target: Tensor, hessian: Tensor, select: Callable[[Tensor, float], Tensor], iterations: int
) -> tuple[Tensor, Tensor]:
    """A mask, and values near the best for it, by ADMM (Boza, 2024; Meng et al., 2024).

    `select(values, share)` gives the mask at that share of the sparsity, which rises along the way.
    """
    identity = torch.eye(hessian.shape[1], dtype=hessian.dtype, device=hessian.device)
    sparse, dual, penalty = target, torch.zeros_like(target), None
    for done in range(iterations):
        wanted = _PENALTIES[done * len(_PENALTIES) // iterations]
        if wanted != penalty:
            dual *= (penalty or wanted) / wanted
            penalty = wanted
            factor = torch.linalg.cholesky(hessian + penalty * identity)
            pull = penalty * torch.cholesky_inverse(factor)
        away = (sparse - dual).sub_(target)  # zero at first, which needs no product
        free = (multiply_roughly(away, pull) if done else away).add_(target)
        free += dual
        progress = min(1, (done + 1) / (_RAMP * iterations))
        mask = select(free, 1 - (1 - progress) ** 3)
        sparse = apply_mask(free, mask)
        dual = free.sub_(sparse)
    return mask, sparse


def fit_kept(
    target: Tensor, hessian: Tensor, kept: Tensor, start: Tensor, iterations: int
) -> Tensor:
    """The best values where `kept` is 1, by conjugate gradients on every output at once."""
    values, tiny = start * kept, torch.finfo(start.dtype).tiny
    residual = multiply(target - values, hessian).mul_(kept)
    direction, size = residual.clone(), torch.linalg.vecdot(residual, residual)[..., None]
    for _ in range(iterations):
        curvature = multiply(direction, hessian).mul_(kept)
        step = size / torch.linalg.vecdot(direction, curvature)[..., None].clamp_min_(tiny)
        values.addcmul_(step, direction)
        residual.addcmul_(step, curvature, value=-1)
        size, before = torch.linalg.vecdot(residual, residual)[..., None], size
        direction.mul_(size / before.clamp_min_(tiny)).add_(residual)
    return values

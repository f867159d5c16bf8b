"""Choosing a mask, and the best values of the kept weights, under Hessians with unit diagonals."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.base.masks import apply_mask
from sparsefn.base.matmul import multiply, multiply_roughly
from sparsefn.solving.problem import across_outputs

# They rise, so that the mask moves freely at first and then settles.
_PENALTIES = (0.1, 0.22, 0.46, 1.0)
_RAMP = 0.3  # the share of the iterations over which the sparsity rises

_Pull = Callable[[Tensor, float], Tensor]
"""How far the weights follow a pull away from the target: `penalty / (penalty + Hessian)` of it."""


def choose_mask(
    target: Tensor,
    hessian: Tensor,
    output_hessian: Tensor | None,
    select: Callable[[Tensor, float], Tensor],
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """A mask, and values near the best for it, by ADMM (Boza, 2024; Meng et al., 2024).

    `select(values, share)` gives the mask at that share of the sparsity, which rises along the way.
    """
    pull = _pull(hessian) if output_hessian is None else _two_sided_pull(hessian, output_hessian)
    sparse, dual, penalty = target, torch.zeros_like(target), _PENALTIES[0]
    for done in range(iterations):
        before, penalty = penalty, _PENALTIES[done * len(_PENALTIES) // iterations]
        if penalty != before:
            dual *= before / penalty
        away = (sparse - dual).sub_(target)  # zero at first, which needs no product
        free = (pull(away, penalty) if done else away).add_(target)
        free += dual
        progress = min(1, (done + 1) / (_RAMP * iterations))
        mask = select(free, 1 - (1 - progress) ** 3)
        sparse = apply_mask(free, mask)
        dual = free.sub_(sparse)
    return mask, sparse


def _pull(hessian: Tensor) -> _Pull:
    identity = torch.eye(hessian.shape[1], dtype=hessian.dtype, device=hessian.device)

    @functools.lru_cache(1)
    def matrix(penalty: float) -> Tensor:
        return penalty * torch.cholesky_inverse(torch.linalg.cholesky(hessian + penalty * identity))

    return lambda away, penalty: multiply_roughly(away, matrix(penalty))


def _two_sided_pull(hessian: Tensor, output_hessian: Tensor) -> _Pull:
    """The Kronecker product of the two Hessians is diagonal in their eigenvectors."""
    of_inputs, right = torch.linalg.eigh(hessian)
    of_outputs, left = torch.linalg.eigh(output_hessian)
    curvatures = of_outputs.reshape(1, -1, 1) * of_inputs[:, None]

    def pull(away: Tensor, penalty: float) -> Tensor:
        turned = across_outputs(left.mT, multiply_roughly(away, right))
        turned *= penalty / (penalty + curvatures)
        return multiply_roughly(across_outputs(left, turned), right.mT)

    return pull


def fit_kept(
    target: Tensor,
    hessian: Tensor,
    output_hessian: Tensor | None,
    kept: Tensor,
    start: Tensor,
    iterations: int,
) -> Tensor:
    """The best values where `kept` is 1, by conjugate gradients on every output at once."""
    coupled = (2,) if output_hessian is None else (1, 2)

    def curved(values: Tensor) -> Tensor:
        return across_outputs(output_hessian, multiply(values, hessian)).mul_(kept)

    def dot(first: Tensor, second: Tensor) -> Tensor:
        by_output: Tensor = torch.linalg.vecdot(first, second)
        return by_output[..., None].sum(coupled, True)

    values, tiny = start * kept, torch.finfo(start.dtype).tiny
    residual = curved(target - values)
    direction, size = residual.clone(), dot(residual, residual)
    for _ in range(iterations):
        curvature = curved(direction)
        step = size / dot(direction, curvature).clamp_min_(tiny)
        values.addcmul_(step, direction)
        residual.addcmul_(step, curvature, value=-1)
        size, before = dot(residual, residual), size
        direction.mul_(size / before.clamp_min_(tiny)).add_(residual)
    return values

"""Optimal Brain Surgeon for one leaf, on two forms of the damped Fisher matrix `F`.

Removing weight `i` and adjusting the rest costs `w_i^2 / (2 * inverse(F)_ii)`. Removing the set `Q`
is best made up for in the survivors `S` by `inverse(F_SS) F_SQ w_Q`. Weights that are already zero
cannot move, so they are left out of `F`.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.schedules import Number


def block_outer(grad: Tensor, block: int) -> Tensor:
    """`g g^T` for each `block` consecutive entries."""
    rows = _in_blocks(grad, block)
    return rows[:, :, None] * rows[:, None, :]


def block_saliency(weight: Tensor, fisher: Tensor, damping: Number) -> Tensor:
    rows = _in_blocks(weight, fisher.shape[-1])
    unit = _block_mean_square(fisher, weight)
    # With F = L L^T, the diagonal of its inverse is the column sums of inverse(L) squared.
    factor = torch.linalg.cholesky_ex(_damped(rows != 0, fisher / unit, damping)).L
    eye = torch.eye(fisher.shape[-1], dtype=fisher.dtype, device=fisher.device)
    diagonal = torch.linalg.solve_triangular(factor, eye, upper=False).square().sum(1)
    return _as_leaf(rows.square() * unit / (2 * diagonal), weight)


def block_correction(weight: Tensor, mask: Tensor, fisher: Tensor, damping: Number) -> Tensor:
    rows = _in_blocks(weight, fisher.shape[-1])
    removed = _in_blocks(torch.where(mask, 0, weight), fisher.shape[-1])
    fisher = fisher / _block_mean_square(fisher, weight)
    free = rows != removed
    pull = (fisher * removed[:, None, :]).sum(2, keepdim=True) * free[:, :, None]
    return _as_leaf(torch.linalg.solve_ex(_damped(free, fisher, damping), pull).result, weight)


def window_saliency(weight: Tensor, window: Tensor, damping: Number) -> Tensor:
    """With `F = G^T G / m + d I`, Woodbury's identity needs only an `m` by `m` solve."""
    flat, ridge = upcast(weight).flatten(), damping * _window_mean_square(window)
    free = window * (flat != 0)
    explained = (free * (_small_inverse(free, ridge) @ free)).sum(0)
    remaining = (1 - explained).clamp(min=torch.finfo(flat.dtype).eps)
    return (flat.square() * ridge / (2 * remaining)).view(weight.shape)


def window_correction(weight: Tensor, mask: Tensor, window: Tensor, damping: Number) -> Tensor:
    flat, kept = upcast(weight).flatten(), mask.flatten()
    free = window * (kept & (flat != 0))
    inverse = _small_inverse(free, damping * _window_mean_square(window))
    return (inverse @ (window @ torch.where(kept, 0, flat)) @ free).view(weight.shape)


def _small_inverse(window: Tensor, ridge: Tensor) -> Tensor:
    eye = torch.eye(len(window), dtype=torch.float64, device=window.device)
    gram = (window @ window.mT).double() + len(window) * ridge * eye
    return torch.linalg.inv_ex(gram).inverse.to(window.dtype)  # type: ignore[no-any-return]


def _damped(free: Tensor, fisher: Tensor, damping: Number) -> Tensor:
    """The damped blocks, with the rows and columns of fixed weights cut loose."""
    eye = torch.eye(fisher.shape[-1], dtype=fisher.dtype, device=fisher.device)
    flags = free.to(fisher.dtype)
    # Rounding in a block of outliers must not outweigh the damping.
    rounding = fisher.diagonal(0, 1, 2).sum(1)[:, None, None] * 8 * torch.finfo(fisher.dtype).eps
    return fisher * flags[:, :, None] * flags[:, None, :] + (damping + rounding) * eye


def _block_mean_square(fisher: Tensor, weight: Tensor) -> Tensor:
    """The leaf's mean `g^2`. With no gradient yet, any positive unit makes the score `w^2`."""
    return (fisher.diagonal(0, 1, 2).sum() / weight.numel()).clamp(min=1e-30)


def _window_mean_square(window: Tensor) -> Tensor:
    return window.square().mean().clamp(min=1e-30)


def _in_blocks(leaf: Tensor, block: int) -> Tensor:
    return F.pad(upcast(leaf).flatten(), (0, -leaf.numel() % block)).view(-1, block)


def _as_leaf(rows: Tensor, leaf: Tensor) -> Tensor:
    return rows.flatten()[: leaf.numel()].view(leaf.shape)

"""Orthogonal matrices that spread each channel over all of them."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base import random


def random_rotation(width: int, key: str) -> Tensor:
    """A randomized Hadamard matrix of any width, on the CPU, as a pure function of `key`.

    The odd factor of `width` takes a random orthogonal matrix. The vector of ones stays as it is, so
    the rotation keeps a row's mean as well as its norm, and LayerNorm commutes with it.
    """
    odd = width // (width & -width)
    matrix: Tensor = torch.linalg.qr(random.normal(_blank(odd, odd), key).double()).Q.contiguous()
    while len(matrix) < width:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]) / 2**0.5)
    signs = torch.where(random.uniform(_blank(2, width), key, "signs") < 0.5, -1, 1)
    matrix *= signs[0].outer(signs[1])
    # A Householder reflection takes the image of the ones back, and moves each entry very little.
    away = matrix.sum(0) - 1
    normal = away / away.norm() if away.norm() > 1e-6 else torch.zeros_like(away)
    return matrix.addr_(matrix @ normal, normal, alpha=-2).float()


def _blank(*shape: int) -> Tensor:
    return torch.empty(shape, device="cpu")

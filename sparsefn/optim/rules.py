"""SGD and AdamW: the arithmetic for one leaf, equal to torch.optim's."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.core.schedules import Number, Schedule, require_within
from sparsefn.core.transform import Transform
from sparsefn.optim.optimizer import optimizer

_TINY = 1e-34  # its root is a billionth of the default eps


def sgd(
    learning_rate: Number | Schedule,
    momentum: Number | Schedule = 0.0,
    *,
    nesterov: bool = False,
    weight_decay: Number | Schedule = 0.0,
) -> Transform:
    """Gradient descent: `v = momentum * v + g + weight_decay * w`, then `w -= learning_rate * v`."""
    require_within("learning_rate", learning_rate, 0)
    require_within("momentum", momentum, 0, 1)
    require_within("weight_decay", weight_decay, 0)
    if nesterov and _is_zero(momentum):
        raise ValueError("nesterov=True needs a momentum, such as momentum=0.9")

    def rule(grad: Tensor, weight: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        *velocity, size, inertia, decay = rest
        if not _is_zero(weight_decay):
            grad = torch.addcmul(grad, weight, decay)
        if velocity:
            velocity = [torch.addcmul(grad, velocity[0], inertia)]
            grad = torch.addcmul(grad, velocity[0], inertia) if nesterov else velocity[0]
        return grad * size, *velocity

    def scalars(count: Tensor, rate: Tensor, inertia: Tensor, decay: Tensor) -> tuple[Tensor, ...]:
        return -rate, inertia, decay

    moments = () if _is_zero(momentum) else ("velocity",)
    return optimizer("sgd", rule, moments, scalars, learning_rate, momentum, weight_decay)


def adamw(
    learning_rate: Number | Schedule,
    betas: tuple[Number | Schedule, Number | Schedule] = (0.9, 0.999),
    *,
    eps: Number | Schedule = 1e-8,
    weight_decay: Number | Schedule = 0.01,
) -> Transform:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), with torch's defaults.

    `w -= learning_rate * (m / (sqrt(v) + eps) + weight_decay * w)`, where `m` and `v` are
    bias-corrected running means of the gradient and of its square.
    """
    require_within("learning_rate", learning_rate, 0)
    require_within("eps", eps, 0)
    require_within("weight_decay", weight_decay, 0)
    for beta in betas:
        require_within("each of betas", beta, 0, 1 - 1e-12)
    settings = (learning_rate, *betas, eps, weight_decay)
    return optimizer("adamw", _adam, ("mean", "square"), _adam_scalars, *settings)


def _adam_scalars(
    count: Tensor, rate: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, decay: Tensor
) -> tuple[Number, ...]:
    # Both bias corrections fold into scalars, which saves two passes over each leaf.
    root = (1 - beta2**count).sqrt()
    size = -rate * root / (1 - beta1**count)
    return 1 - beta1, 1 - beta2, eps * root, size, -rate * decay, _TINY


def _adam(
    grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor, *scalars: Tensor
) -> tuple[Tensor, ...]:
    pull1, pull2, floor, size, shrink, tiny = scalars
    mean = mean.lerp(grad, pull1)
    # A trace added to the square keeps the root differentiable where no gradient ever arrived,
    # and the square out of the slow subnormal range.
    square = square.lerp(torch.addcmul(tiny, grad, grad), pull2)
    spread = square.sqrt() + floor
    return torch.addcmul(weight * shrink, mean / spread, size), mean, square


def _is_zero(value: Number | Schedule) -> bool:
    return isinstance(value, (int, float)) and value == 0

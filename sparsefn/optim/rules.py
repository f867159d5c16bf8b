"""SGD and AdamW: the arithmetic for one leaf, equal to torch.optim's."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.core.schedules import Number, Schedule, as_float64, computed_once, require_within
from sparsefn.core.transform import Transform
from sparsefn.optim.optimizer import Rule, optimizer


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

    def rule_for(count: Tensor, rate: Number, momentum: Number, decay: Number) -> Rule:
        def rule(grad: Tensor, weight: Tensor, *velocity: Tensor) -> tuple[Tensor, ...]:
            if not _is_zero(decay):
                grad = grad + weight * _like(decay, weight)
            if velocity:
                inertia = _like(momentum, weight)
                velocity = (torch.addcmul(grad, velocity[0], inertia),)
                grad = torch.addcmul(grad, velocity[0], inertia) if nesterov else velocity[0]
            return grad * _like(-rate, weight), *velocity

        return rule

    moments = () if _is_zero(momentum) else ("velocity",)
    settings = {"rate": learning_rate, "momentum": momentum, "decay": weight_decay}
    return optimizer("sgd", rule_for, moments, settings)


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

    def rule_for(
        count: Tensor, rate: Number, beta1: Number, beta2: Number, eps: Number, decay: Number
    ) -> Rule:
        # Both bias corrections fold into scalars, which saves two passes over each leaf.
        root = (1 - as_float64(beta2) ** count).sqrt()
        size = -rate * root / (1 - as_float64(beta1) ** count)
        scalars = (
            1 - beta1,
            1 - beta2,
            *computed_once(eps * root, size, as_float64(-rate * decay)),
        )

        def rule(grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, ...]:
            pull1, pull2, floor, size, shrink = (_like(scalar, weight) for scalar in scalars)
            mean = mean.lerp(grad, pull1)
            square = square.lerp(grad * grad, pull2)
            # The smallest float keeps the root differentiable where no gradient ever arrived.
            spread = (square + torch.finfo(square.dtype).tiny).sqrt_() + floor
            return torch.addcmul(weight * shrink, mean / spread, size), mean, square

        return rule

    settings = {"rate": learning_rate, "beta1": betas[0], "beta2": betas[1], "eps": eps}
    return optimizer("adamw", rule_for, ("mean", "square"), {**settings, "decay": weight_decay})


def _is_zero(value: Number | Schedule) -> bool:
    return isinstance(value, (int, float)) and value == 0


def _like(scalar: Number, leaf: Tensor) -> Tensor:
    return as_float64(scalar).to(leaf.device, leaf.dtype)

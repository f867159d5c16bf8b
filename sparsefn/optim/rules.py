"""SGD and Adam: the arithmetic for one leaf, equal to torch.optim's.

Each setting is a number, a tensor, a schedule, or a mapping from selector to one of these.
"""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.schedules import Number
from sparsefn.base.validation import require_within
from sparsefn.core.transform import Transform
from sparsefn.optim.optimizer import Setting, optimizer

__all__ = ["adam", "adamw", "sgd"]

_TINY = 1e-34  # its root is a billionth of the default eps


def sgd(
    learning_rate: Setting,
    momentum: Setting = 0.0,
    *,
    nesterov: bool = False,
    weight_decay: Setting = 0.0,
    stochastic_rounding: bool = False,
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
    settings = (learning_rate, momentum, weight_decay)
    return optimizer("sgd", rule, moments, scalars, settings, stochastic_rounding)


def adam(
    learning_rate: Setting,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    *,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    stochastic_rounding: bool = False,
) -> Transform:
    """`w -= learning_rate * m / (sqrt(v) + eps)` (Kingma and Ba, 2015).

    `m` and `v` are bias-corrected running means of `g + weight_decay * w` and of its square.
    """
    return _adam("adam", (learning_rate, *betas, eps, weight_decay), stochastic_rounding)


def adamw(
    learning_rate: Setting,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    *,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.01,
    stochastic_rounding: bool = False,
) -> Transform:
    """Adam with decoupled decay, `w -= learning_rate * weight_decay * w` (Loshchilov and Hutter, 2019)."""
    return _adam("adamw", (learning_rate, *betas, eps, weight_decay), stochastic_rounding)


def _adam(name: str, settings: tuple[Setting, ...], stochastic_rounding: bool) -> Transform:
    labels = ("learning_rate", "each of betas", "each of betas", "eps", "weight_decay")
    for label, value in zip(labels, settings, strict=True):
        require_within(label, value, 0, 1 - 1e-12 if "betas" in label else torch.inf)
    decays = not _is_zero(settings[-1])

    def scalars(
        count: Tensor, rate: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, decay: Tensor
    ) -> tuple[Number, ...]:
        # Both bias corrections fold into scalars, which saves two passes over each leaf.
        root = (1 - beta2**count).sqrt()
        size = -rate * root / (1 - beta1**count)
        return (
            1 - beta1,
            1 - beta2,
            eps * root,
            size,
            decay if name == "adam" else -rate * decay,
            _TINY,
        )

    def rule(
        grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        pull1, pull2, floor, size, decay, tiny = rest
        if decays and name == "adam":
            grad = torch.addcmul(grad, weight, decay)
        mean = mean.lerp(grad, pull1)
        # A trace added to the square keeps the root differentiable where no gradient ever arrived,
        # and the square out of the slow subnormal range.
        square = square.lerp(torch.addcmul(tiny, grad, grad), pull2)
        direction = mean / (square.sqrt() + floor)
        if decays and name == "adamw":
            return torch.addcmul(weight * decay, direction, size), mean, square
        return direction * size, mean, square

    return optimizer(name, rule, ("mean", "square"), scalars, settings, stochastic_rounding)


def _is_zero(value: Setting) -> bool:
    return isinstance(value, (int, float)) and value == 0

"""SGD, Adam and AdamW: the arithmetic for one leaf, which equals that of torch.optim."""

from __future__ import annotations

from collections.abc import Sized

import torch
from torch import Tensor

from sparsefn.base.schedules import Number
from sparsefn.base.validation import require_within
from sparsefn.core.transform import Transform
from sparsefn.optim.optimizer import Setting, optimizer

__all__ = ["adam", "adamw", "sgd"]

_TINY = 1e-34  # added to squared gradients; its square root is a billionth of the default eps


def sgd(
    learning_rate: Setting,
    momentum: Setting = 0.0,
    *,
    nesterov: bool = False,
    weight_decay: Setting = 0.0,
    stochastic_rounding: bool = False,
) -> Transform:
    """Stochastic gradient descent with optional momentum, equal to `torch.optim.SGD`.

        v = momentum * v + g + weight_decay * w
        w = w - learning_rate * v

    Each hyperparameter is a number, a tensor, a schedule, or a mapping from selector to one of these.

    Args:
        learning_rate: the step size.
        momentum: the decay rate of the velocity `v`, from 0 to 1. At 0, no velocity is stored.
        nesterov: use Nesterov momentum, which steps along `g + weight_decay * w + momentum * v`.
        weight_decay: the strength of the L2 penalty, which is added to the gradient.
        stochastic_rounding: round float16 and bfloat16 weights up or down at random, which saves the
            float32 master copy that is otherwise kept of them.

    Returns:
        An optimizer link.

    >>> tx, params = sf.sgd(0.5), {"w": torch.ones(2)}
    >>> updates, state = tx.update({"w": torch.tensor([1.0, -2.0])}, tx.init(params), params)
    >>> sf.apply_updates(params, updates)
    {'w': tensor([0.5000, 2.0000])}
    """
    require_within("learning_rate", learning_rate, 0)
    require_within("momentum", momentum, 0, 1)
    require_within("weight_decay", weight_decay, 0)
    if nesterov and _is_zero(momentum):
        raise ValueError("nesterov=True needs a momentum, such as momentum=0.9")

    def rule(grad: Tensor, weight: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        *velocity, step_size, beta, decay = rest
        if not _is_zero(weight_decay):
            grad = torch.addcmul(grad, weight, decay)
        if velocity:
            velocity = [torch.addcmul(grad, velocity[0], beta)]
            grad = torch.addcmul(grad, velocity[0], beta) if nesterov else velocity[0]
        return grad * step_size, *velocity

    def scalars(count: Tensor, rate: Tensor, beta: Tensor, decay: Tensor) -> tuple[Tensor, ...]:
        return -rate, beta, decay

    moments = () if _is_zero(momentum) else ("velocity",)
    settings = {"learning_rate": learning_rate, "momentum": momentum, "weight_decay": weight_decay}
    return optimizer("sgd", rule, moments, scalars, settings, stochastic_rounding)


def adam(
    learning_rate: Setting,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    *,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.0,
    stochastic_rounding: bool = False,
) -> Transform:
    """Adam (Kingma and Ba, 2015, arXiv:1412.6980), equal to `torch.optim.Adam`.

        w = w - learning_rate * m / (sqrt(v) + eps)

    `m` and `v` are bias-corrected running means of `g + weight_decay * w` and of its square.
    Each hyperparameter is a number, a tensor, a schedule, or a mapping from selector to one of these.

    Args:
        learning_rate: the step size.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator, to avoid a division by zero.
        weight_decay: the strength of the L2 penalty, which is added to the gradient.
        stochastic_rounding: round float16 and bfloat16 weights up or down at random, which saves the
            float32 master copy that is otherwise kept of them.

    Returns:
        An optimizer link.

    >>> tx, params = sf.adam(0.1), {"w": torch.ones(2)}
    >>> tx.update({"w": torch.tensor([5.0, -0.2])}, tx.init(params), params)[0]
    {'w': tensor([-0.1000,  0.1000])}
    """
    return _adam("adam", learning_rate, betas, eps, weight_decay, stochastic_rounding)


def adamw(
    learning_rate: Setting,
    betas: tuple[Setting, Setting] = (0.9, 0.999),
    *,
    eps: Setting = 1e-8,
    weight_decay: Setting = 0.01,
    stochastic_rounding: bool = False,
) -> Transform:
    """Adam with decoupled weight decay, equal to `torch.optim.AdamW`.

        w = w - learning_rate * (m / (sqrt(v) + eps) + weight_decay * w)

    `m` and `v` are bias-corrected running means of the gradient and of its square (Loshchilov and
    Hutter, 2019, arXiv:1711.05101).
    Each hyperparameter is a number, a tensor, a schedule, or a mapping from selector to one of these.

    Args:
        learning_rate: the step size.
        betas: the decay rates of the running means of the gradient and of its square.
        eps: added to the denominator, to avoid a division by zero.
        weight_decay: times the learning rate, the share of each weight that an update removes.
        stochastic_rounding: round float16 and bfloat16 weights up or down at random, which saves the
            float32 master copy that is otherwise kept of them.

    Returns:
        An optimizer link.

    >>> tx = sf.adamw(0.1, weight_decay={"bias": 0.0, "*": 0.5})
    >>> params = {"weight": torch.ones(1), "bias": torch.ones(1)}
    >>> tx.update(params, tx.init(params), params)[0]
    {'weight': tensor([-0.1500]), 'bias': tensor([-0.1000])}
    """
    return _adam("adamw", learning_rate, betas, eps, weight_decay, stochastic_rounding)


def _adam(
    name: str,
    learning_rate: Setting,
    betas: tuple[Setting, Setting],
    eps: Setting,
    weight_decay: Setting,
    stochastic_rounding: bool,
) -> Transform:
    if not isinstance(betas, Sized) or len(betas) != 2:
        raise ValueError(f"betas must be a pair, such as (0.9, 0.999), not {betas!r}")
    require_within("learning_rate", learning_rate, 0)
    for beta in betas:
        require_within("each of betas", beta, 0, 1 - 1e-12)
    require_within("eps", eps, 0)
    require_within("weight_decay", weight_decay, 0)
    settings = {
        "learning_rate": learning_rate,
        "betas[0]": betas[0],
        "betas[1]": betas[1],
        "eps": eps,
        "weight_decay": weight_decay,
    }
    decays = not _is_zero(weight_decay)

    def scalars(
        count: Tensor, rate: Tensor, beta1: Tensor, beta2: Tensor, eps: Tensor, decay: Tensor
    ) -> tuple[Number, ...]:
        # Both bias corrections fold into scalars, which saves two passes over each leaf.
        root = (1 - beta2**count).sqrt()
        step_size = -rate * root / (1 - beta1**count)
        return (
            1 - beta1,
            1 - beta2,
            eps * root,
            step_size,
            decay if name == "adam" else -rate * decay,
            _TINY,
        )

    def rule(
        grad: Tensor, weight: Tensor, mean: Tensor, square: Tensor, *rest: Tensor
    ) -> tuple[Tensor, ...]:
        rate1, rate2, eps, step_size, decay, tiny = rest
        if decays and name == "adam":
            grad = torch.addcmul(grad, weight, decay)
        mean = mean.lerp(grad, rate1)
        # `tiny` keeps the square root differentiable where every gradient has been zero, and keeps
        # `square` out of the subnormal range, where arithmetic is slow.
        square = square.lerp(torch.addcmul(tiny, grad, grad), rate2)
        direction = mean / (square.sqrt() + eps)
        if decays and name == "adamw":
            return torch.addcmul(weight * decay, direction, step_size), mean, square
        return direction * step_size, mean, square

    return optimizer(name, rule, ("mean", "square"), scalars, settings, stochastic_rounding)


def _is_zero(value: Setting) -> bool:
    return isinstance(value, (int, float)) and value == 0

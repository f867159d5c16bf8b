"""Terms to use in your own loss function."""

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
    """The knowledge-distillation loss between two sets of logits (Hinton et al., 2015, arXiv:1503.02531).

    It is `T^2 * KL(softmax(teacher / T) || softmax(student / T))`, averaged over positions.

    Args:
        student: logits with classes on the last axis. For `[N, C, H, W]`, pass `x.movedim(1, -1)`.
        teacher: logits of the same shape. They get no gradient.
        temperature: `T`. Higher values give more weight to unlikely classes.
        mask: True at the positions that count, such as an attention mask. Its shape is that of the
            leading axes of the logits.

    Returns:
        A scalar in at least float32.

    >>> student, teacher = torch.tensor([[0.0, 0.0]]), torch.tensor([[1.0, -1.0]])
    >>> sf.losses.distillation(student, teacher)
    tensor(0.4438)
    """
    require_within("temperature", temperature, 1e-12)
    _paired({"logits": student}, {"logits": teacher})
    if student.shape[-1] < 2:
        raise ValueError(
            "one logit has no distribution. For a binary head, pad it with a zero logit."
        )
    student, teacher = _zero_masked(student, mask), _zero_masked(teacher, mask)
    log_q, log_p = (F.log_softmax(upcast(x) / temperature, -1) for x in (student, teacher.detach()))
    # A class that the teacher rules out, with a logit of -inf, adds nothing.
    log_ratio = torch.where(log_p.isneginf(), 0.0, log_p - log_q)
    return temperature**2 * _mean((log_p.exp() * log_ratio).sum(-1), mask)


def layer_distillation(
    student: Tree, teacher: Tree, *, normalize: bool = True, mask: Tensor | None = None
) -> Tensor:
    """The mean squared error between the student's and the teacher's layer outputs.

    With `normalize` this is SquareHead (Kurtic et al., 2023, arXiv:2310.06927): the mean over layers
    of `mean((student - teacher)^2) / mean(teacher^2)`.

    Args:
        student: a tree of outputs, such as `hidden_states` or what `layer_outputs` returns.
        teacher: a tree with the same names and shapes. It gets no gradient.
        normalize: divide each layer's error by the teacher's mean square, so that layers count alike.
        mask: True at the positions that count. Its shape is that of the leading axes of every output.

    Returns:
        A scalar in at least float32.

    >>> sf.losses.layer_distillation([torch.ones(2, 3)], [torch.full((2, 3), 2.0)])
    tensor(0.2500)
    """
    terms = []
    for ours, theirs in _paired(student, teacher).values():
        ours, theirs = _zero_masked(ours, mask), _zero_masked(upcast(theirs.detach()), mask)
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
    """The coupling and noise terms of Entropy-MCMC (Li and Zhang, 2024), which samples flat minima.

    Add it to the loss, and train both trees with SGD. With `e1` and `e2` standard normal noise, it is

        |params - guide|^2 / (2 * eta * examples) - c * (params . e1 + guide . e2)
        c = sqrt(2 * temperature / (learning_rate * examples))

    Args:
        params: the model's parameters.
        guide: the guiding variable, a tree like `params` that usually starts as a copy of it.
        examples: the size of the training set.
        learning_rate: the optimizer's current learning rate.
        step: the current step, which picks the noise. A tensor, such as `state["sgd"]["step"]`, does
            not make a compiled step recompile.
        eta: the variance of the coupling. Smaller values hold the two trees closer together.
        temperature: the temperature of the posterior. At 0 there is no noise.
        seed: picks the noise, together with `step`.

    Returns:
        A scalar.

    >>> params, guide = {"w": torch.ones(2)}, {"w": torch.zeros(2)}
    >>> settings = {"examples": 10, "learning_rate": 0.1, "eta": 0.5, "temperature": 0.0}
    >>> sf.losses.entropy_mcmc(params, guide, step=0, **settings)
    tensor(0.2000)
    """
    require_within("examples", examples, 1)
    require_within("learning_rate", learning_rate, 0)
    require_within("eta", eta, 1e-30)
    require_within("temperature", temperature, 0)
    # The 1e-20 keeps the noise finite at a learning rate of zero, as when a warm-up begins.
    noise_scale = (2 * temperature / ((learning_rate + 1e-20) * examples)) ** 0.5
    terms = []
    for name, (first, second) in _paired(params, guide).items():
        noise = sum(
            (x * random.normal(x, seed, step, side, name)).sum()
            for side, x in enumerate((first, second))
        )
        terms.append(
            _squared(upcast(first) - second).sum() / (2 * eta * examples) - noise_scale * noise.real
        )
    return torch.stack(terms).sum()


def sharpness_aware(
    loss_fn: Callable[..., Any], radius: Number = 0.05, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Sharpness-aware minimization, or SAM (Foret et al., 2021, arXiv:2010.01412).

    The new loss is `loss_fn(params + radius * g / |g|)`, where the gradient `g` at `params` counts as
    a constant. Zeros in a matrix are not perturbed, so that both passes run the pruned model.

    Args:
        loss_fn: `(params, *args) -> loss`. It runs twice for each call.
        radius: the L2 norm of the perturbation.
        has_aux: `loss_fn` returns `(loss, aux)`. The `aux` of the first pass is returned, so that
            BatchNorm's statistics are updated once, and by the unperturbed model.

    Returns:
        A function that takes and returns what `loss_fn` does.

    >>> loss_fn = sf.losses.sharpness_aware(lambda params: params["w"].square().sum(), radius=0.5)
    >>> loss_fn({"w": torch.ones(1)})
    tensor(2.2500)
    """
    require_within("radius", radius, 0)

    def sam_loss(params: Tree, /, *args: Any, **kwargs: Any) -> Any:
        leaves = {n: p for n, p in trees.tensors(params).items() if trees.is_trainable(p)}
        leaves = {
            n: p for n, p in leaves.items() if p.requires_grad
        } or leaves  # skip frozen leaves

        out: Any = None

        def shifted(shift: Leaves) -> tuple[Tensor, Leaves]:
            nonlocal out
            out = loss_fn(
                trees.replace(params, {n: leaves[n] + s for n, s in shift.items()}), *args, **kwargs
            )
            return scalar_loss(out, has_aux), trees.tensors(out[1] if has_aux else None)

        grads, aux = torch.func.grad(shifted, has_aux=True)(
            {n: torch.zeros_like(p) for n, p in leaves.items()}
        )
        first = trees.replace(out[1], aux) if has_aux else None
        grads = {n: grad.detach() * _unpruned(leaves[n]) for n, grad in grads.items()}
        size = radius / global_norm(grads).clamp(min=1e-12)
        loss, _ = shifted({name: grad * size for name, grad in grads.items()})
        return (loss, first) if has_aux else loss

    return sam_loss


def _unpruned(leaf: Tensor) -> Tensor | bool:
    return leaf != 0 if leaf.ndim > 1 else True


def _paired(first: Tree, second: Tree) -> dict[str, tuple[Tensor, Tensor]]:
    """The tensors of two trees in pairs, by name. Raises if their names or shapes differ."""
    ours, theirs = trees.tensors(first), trees.tensors(second)
    if problem := describe_mismatch(ours, theirs) if ours else "holds no tensors":
        raise ValueError(
            f"the first tree does not match the second: it {problem}. Pair like with like."
        )
    return {name: (leaf, theirs[name]) for name, leaf in ours.items()}


def _squared(values: Tensor) -> Tensor:
    return values.abs().square() if values.is_complex() else values.square()


def _zero_masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """`values` with zeros where `mask` is False, so that a NaN there cannot reach a gradient."""
    if mask is None:
        return values
    if values.shape[: mask.ndim] != mask.shape:
        raise ValueError(
            f"a mask of shape {tuple(mask.shape)} must lead the shape {tuple(values.shape)}"
        )
    return torch.where(
        (mask != 0).reshape(*mask.shape, *[1] * (values.ndim - mask.ndim)), values, 0.0
    )


def _mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `values` over the positions where `mask` is True, or 0 if there are none."""
    if mask is None:
        return values.mean()
    rows = _zero_masked(values, mask).reshape(*mask.shape, -1).mean(-1)
    return rows.sum() / (mask != 0).sum().clamp(min=1)

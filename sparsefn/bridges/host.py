"""The torch.optim optimizers that drive a chain: checking them, and reading what their step is."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsefn.base.norms import global_norm
from sparsefn.base.trees import Leaves
from sparsefn.torch_compat.memory import divide_each_


def host_optimizers(given: Optimizer | Sequence[Optimizer], model: nn.Module) -> list[Optimizer]:
    """The optimizers that take the steps, out of the wrappers of accelerate and Lightning."""
    optimizers = list(map(_innermost, given if isinstance(given, list | tuple) else [given]))
    own = set(model.parameters())
    if not optimizers or any(own.isdisjoint(parameters_of(one)) for one in optimizers):
        raise ValueError(
            "the optimizer holds none of this model's parameters. Pass the pair that trains."
        )
    return list(dict.fromkeys(optimizers))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [leaf for group in optimizer.param_groups for leaf in group["params"]]


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    return [leaf.grad for leaf in parameters_of(optimizer) if leaf.grad is not None]


def for_any_shape(optimizers: list[Optimizer]) -> Optimizer:
    """The one to train learned tensors. Muon and its like take only matrices."""
    return max(reversed(optimizers), key=lambda one: any(p.ndim != 2 for p in parameters_of(one)))


def searches_along_a_line(optimizer: Optimizer) -> bool:
    """Whether it evaluates the loss itself, at weights that it tries, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    required = closure is not None and closure.default is closure.empty
    return required or isinstance(optimizer, torch.optim.LBFGS)


def is_idle(optimizer: Optimizer) -> bool:
    """Whether this step is no update.

    `GradScaler` has a fused optimizer skip one. To fill an empty state, `get_state_dict` takes one with
    gradients of zero at a rate of zero.
    """
    if getattr(optimizer, "found_inf", False):
        return True
    if optimizer.state or any(group.get("lr") for group in optimizer.param_groups):
        return False
    grads = gradients_of(optimizer)
    return bool(grads) and not global_norm(grads)


def unscale(optimizer: Any) -> None:
    """`GradScaler` leaves that to a fused optimizer, but links read the gradients first."""
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        divide_each_(gradients_of(optimizer), scale)
        optimizer.grad_scale = None


@contextlib.contextmanager
def also_training(optimizer: Optimizer, learned: Leaves) -> Iterator[None]:
    """`learned` joins the last group, and stays out of the optimizer's own checkpoints."""
    if optimizer.state and searches_along_a_line(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} has taken steps, so it cannot start to train the chain's "
            "adapters or scales too. Attach a new one."
        )
    extra = list(learned.values())

    def without(_: Optimizer, saved: dict[str, Any]) -> None:
        indices = saved["param_groups"][-1]["params"]
        for _ in extra:  # type: ignore[assignment]
            saved["state"].pop(indices.pop(), None)

    def along(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        *groups, last = saved["param_groups"]
        first = sum(len(group["params"]) for group in saved["param_groups"])
        own = {first + at: optimizer.state.get(leaf, {}) for at, leaf in enumerate(extra)}
        return {
            "state": {**saved["state"], **own},
            "param_groups": [*groups, {**last, "params": [*last["params"], *own]}],
        }

    optimizer.param_groups[-1]["params"].extend(extra)
    try:
        with (
            optimizer.register_state_dict_post_hook(without),
            optimizer.register_load_state_dict_pre_hook(along),
        ):
            yield
    finally:
        gone = set(extra)
        for group in optimizer.param_groups:
            group["params"] = [leaf for leaf in group["params"] if leaf not in gone]
        for leaf in extra:
            optimizer.state.pop(leaf, None)


def _innermost(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"attach needs a torch.optim optimizer, not {type(optimizer).__name__}")
    inner = getattr(optimizer, "optimizer", None)
    return _innermost(inner) if isinstance(inner, Optimizer) else optimizer

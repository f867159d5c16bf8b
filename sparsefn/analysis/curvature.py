"""Hessian traces, by Hutchinson's estimate (Dong et al., 2020)."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsefn.analysis.arguments import loss_calls
from sparsefn.base import random, trees
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves, Tree
from sparsefn.base.validation import require_count
from sparsefn.core.phases import scalar_loss
from sparsefn.models.tap import Tap


def hessian_traces(
    loss_fn: Callable[..., Tensor],
    params: Tree,
    where: Selector,
    batches: Iterable[Any],
    *,
    activations: bool = False,
    probes: int = 16,
    seed: int = 0,
) -> Table:
    """Estimates the trace of the loss's Hessian with respect to each weight, or each layer's input.

    Noise of variance `v` there raises the loss by about `v * trace / 2`, so layers with a large trace
    need more bits (Dong et al., 2020, arXiv:1911.03852). Hutchinson's estimate is the mean of
    `z @ H @ z` over vectors `z` of random signs.

    Args:
        loss_fn: `loss_fn(params, *batch)` returns a scalar. It must not change the model's buffers.
        params: the parameters, which are not changed.
        where: a selector of weights.
        batches: an iterable of arguments for `loss_fn`: tensors, tuples or mappings of keywords.
        activations: differentiate with respect to each layer's input, in place of its weight.
        probes: the number of random vectors for each batch. More of them lower the error.
        seed: the seed of those vectors.

    Returns:
        A table with a row for each weight: the `trace` as a mean over batches, the same `per_value`,
        and the standard `error` of the trace.

    >>> loss_fn = lambda params, x: (x * params["w"]).square().sum() / 2
    >>> sf.analysis.hessian_traces(loss_fn, {"w": torch.ones(2, 3)}, "w", [torch.tensor(2.0)])["w"]
    {'trace': 24.0, 'per_value': 4.0, 'error': 0.0}
    """
    require_count("probes", probes, least=2)
    leaves = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
    names = [
        n
        for n, layout in select_weights(where, leaves).items()
        if not (activations and layout.lookup)
    ]
    draws, sizes = [], collections.Counter[str]()
    calls = loss_calls(loss_fn, params, batches, "Probing curvature")
    for count, (args, kwargs) in enumerate(calls):

        def loss(own: Leaves, args: Any = args, kwargs: Any = kwargs) -> Tensor:
            with torch.random.fork_rng([]):
                return scalar_loss(
                    loss_fn(trees.replace(params, {**leaves, **own}), *args, **kwargs), False
                )

        shifted, origin = (
            _loss_of_input_shifts(loss, leaves, names)
            if activations
            else (loss, {n: leaves[n] for n in names})
        )
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            times_hessian = torch.func.vjp(torch.func.grad(shifted), origin)[1]
            own = torch.zeros(probes, len(names), dtype=torch.float64)
            for probe in range(probes):
                signs = {
                    k: (random.uniform(x, seed, count, probe, k) - 0.5).sign().to(x.dtype)
                    for k, x in origin.items()
                }
                for key, product in times_hessian(signs)[0].items():
                    own[probe, names.index(key.partition("#")[0])] += float(
                        (product * signs[key]).double().sum()
                    )
        draws.append(own)
        for key, leaf in origin.items():
            sizes[key.partition("#")[0]] += leaf.numel()
    found = torch.stack(draws).mean(0)
    rows = {
        name: {
            "trace": float(column.mean()),
            "per_value": float(column.mean()) * len(draws) / max(1, sizes[name]),
            "error": float(column.std()) / probes**0.5,
        }
        for name, column in zip(names, found.T, strict=True)
    }
    return Table(rows, f"Hessian traces of {'inputs' if activations else 'weights'}")


def _loss_of_input_shifts(
    loss: Callable[[Leaves], Tensor], leaves: Leaves, names: list[str]
) -> tuple[Callable[[Leaves], Tensor], Leaves]:
    """Returns the loss as a function of shifts added to the inputs of layers, and zero shifts."""
    origin: Leaves = {}

    def shifted(shifts: Leaves) -> Tensor:
        calls = collections.Counter[str]()

        def hook(name: str, values: Tensor) -> Tensor:
            key = f"{name}#{calls[name]}"
            calls[name] += 1
            return values + (
                shifts[key] if shifts else origin.setdefault(key, torch.zeros_like(values))
            )

        return Tap(leaves, {name: functools.partial(hook, name) for name in names}).run(loss, {})

    with torch.no_grad():
        shifted({})
    return shifted, origin

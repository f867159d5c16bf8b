"""Low-rank adapters that are trained through the mask and the quantizer."""

from __future__ import annotations

import torch

from sparsefn.base import random
from sparsefn.base.dtypes import compute_dtype
from sparsefn.base.layout import Layout
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import Selector, select, select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, require_count
from sparsefn.core.link import add_learned, pass_update
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform


def lora(
    where: Selector, rank: int, *, alpha: float | None = None, also_train: Selector | None = None
) -> Transform:
    """Trains low-rank adapters with the weights frozen (Hu et al., 2022, arXiv:2106.09685).

    A layer uses `weight + alpha / rank * left @ right`. That sum is masked by the chain's pruners
    and rounded by its quantizers, so `sf.finalize` merges the adapters and keeps the compression.
    The adapters live in the state, and the chain's optimizer trains them.

    Args:
        where: the weights to adapt, usually `sf.weights(model)`.
        rank: the inner size of `left @ right`.
        alpha: the change is scaled by `alpha / rank`. By default it is the rank.
        also_train: parameters to train as they are, such as a new head. All others are frozen.

    Returns:
        A transform, to chain after any pruners and before any quantizers.

    >>> state = sf.lora("w", 2).init({"w": torch.ones(8, 4)})
    >>> state["lora"]["learned"]["w:lora_left"].shape
    torch.Size([1, 8, 2])
    """
    require_count("rank", rank, least=1)
    gain = 1.0 if alpha is None else alpha / rank

    def layouts_of(params: Leaves, state: State | None) -> dict[str, Layout]:
        earlier = state and [name.rpartition(":")[0] for name in state["learned"]]
        return select_weights(where, params, earlier)

    def zero_factors(params: Leaves, state: State | None) -> Leaves:
        factors = {}
        for name, layout in layouts_of(params, state).items():
            zero = params[name].new_zeros((), dtype=compute_dtype(params[name]))
            stack, rows, columns, kernel = layout.axes(params[name].shape)
            factors[f"{name}:lora_left"] = zero.expand(stack, rows, rank)
            factors[f"{name}:lora_right"] = zero.expand(stack, rank, columns * kernel)
        return factors

    def init(params: Leaves, seed: int) -> State:
        factors = {name: blank.contiguous() for name, blank in zero_factors(params, None).items()}
        for name, layout in layouts_of(params, None).items():
            # The factor that meets the input is random, as a linear layer's weight is.
            key = f"{name}:lora_{'left' if layout.transposed else 'right'}"
            bound = factors[key].shape[1 if layout.transposed else 2] ** -0.5
            factors[key] = factors[key] + (2 * random.uniform(factors[key], seed, key) - 1) * bound
        trained = [] if also_train is None else select(also_train, params)
        return {"learned": factors, "also_train": {name: {} for name in trained}}

    def view(params: Leaves, state: State, masks: Leaves) -> Leaves:
        viewed = {}
        for name in layouts_of(params, state):
            weight, factors = params[name], state["learned"]
            with torch.autocast(weight.device.type, enabled=False):  # as when it is merged
                change = (gain * factors[f"{name}:lora_left"]) @ factors[f"{name}:lora_right"]
            change = change.view(weight.shape)
            change = apply_mask(change, masks[name]) if name in masks else change
            viewed[name] = (weight + change).to(weight.dtype)
        return viewed

    def check(params: Leaves, state: State) -> str | None:
        problem = describe_mismatch(state, dict.fromkeys(["learned", "also_train"]))
        return problem or describe_mismatch(state["learned"], zero_factors(params, state))

    return Transform(
        init,
        pass_update,
        name="lora",
        stage="adapt",
        traits=Traits(passes_updates=True),
        check=check,
        claims=lambda state: {name.rpartition(":")[0]: "adapted" for name in state["learned"]},
        view=view,
        learn=add_learned,
        frozen=lambda params, state: [name for name in params if name not in state["also_train"]],
    )

"""How the errors of each layer's outputs count in a language model's KL divergence.

This is the output factor of K-FAC (Martens and Grosse, 2015): the sum of `g^T g` over the gradients
`g` of the layer's output. Only diagonal blocks are kept, so that they take less room than the model.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.matmul import multiply_roughly
from sparsefn.base.progress import logging_every_stage, print_line, progress
from sparsefn.base.trees import Leaves
from sparsefn.models.idle_activations import move_to_file
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.language_model import head_layer
from sparsefn.models.outputs import main_output, sampled_gradient
from sparsefn.models.runner import Runner
from sparsefn.models.saved_tensors import reloading
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.gradients import gradient_hooks, quick_loader
from sparsefn.oneshot.hessians import row_weights
from sparsefn.solving.problem import Goal

_PASS = 512  # tokens
# A layer that widens its input gives heads, or channels that are all but independent.
_LARGEST_BLOCK, _LARGEST_WHERE_IT_WIDENS, _SMALLEST_BLOCK = 1024, 128, 16
_DAMPING, _DAMPING_FOR_SCARCITY = 0.2, 2.0  # the second is times a block's size over the tokens
_FLOOR = 0.01  # of a block's mean energy, added to each output's


def output_hessians(
    data: Calibration, goals: Mapping[str, Goal], share: float, normalized: bool = True
) -> Leaves:
    """Damped blocks `[blocks, size, size]` on the CPU, for each linear layer that gradients reach.

    There are none unless the model has written text. The gradients are taken on `share` times as many
    tokens as that has. Unless they are `normalized`, their sizes compare between layers.
    """
    if not (data.own and share):
        return {}
    head = getattr(head_layer(data.model), "weight", None)  # most tokens get next to no gradient
    layers = (name for name, leaf in data.model.named_parameters() if leaf is not head)
    shapes = {name: shape for name in layers if name in goals and (shape := _blocks(goals[name]))}
    if not shapes:
        return {}
    passes = _passes(data, share)
    try:
        sums = _sums(data, shapes, passes)
    except RuntimeError as error:  # such as a write in place, or an operator with no derivative
        if data.group is not None or isinstance(error, torch.OutOfMemoryError):
            raise
        with logging_every_stage():
            print_line(f"All outputs of a layer count alike, as the model has no gradient: {error}")
        return {}
    tokens, found = sum(map(torch.numel, passes)), {}
    for name, blocks in sums.items():
        blocks.copy_(data.total(blocks))
        energy = blocks.diagonal(dim1=1, dim2=2)
        if blocks.isfinite().all() and (mean := energy.mean()) > 0:
            blocks /= mean
            damping = _DAMPING + _DAMPING_FOR_SCARCITY * blocks.shape[1] / tokens
            energy.add_(_FLOOR).mul_(1 + damping)
            found[name] = blocks if normalized else blocks.mul_(mean)
    return found


def _blocks(goal: Goal) -> tuple[int, int, int] | None:
    """The shape of the blocks, or None if the layer is not worth any."""
    if len(goal.shape) != 2 or goal.layout.stack != 1 or goal.only_rounds_to_bytes:
        return None
    outputs, inputs = goal.layout.features(goal.shape)
    largest = _LARGEST_BLOCK if outputs <= 2 * inputs else _LARGEST_WHERE_IT_WIDENS
    size = max(size for size in range(1, largest + 1) if outputs % size == 0)
    return (outputs // size, size, size) if size >= _SMALLEST_BLOCK else None


def _passes(data: Calibration, share: float) -> list[Tensor]:
    """Batches of tokens, of which up to half are pieces of the user's text."""
    own, given = torch.cat(list(data.blend.own)), data.given_rows
    count, generator = max(1, round(share * len(own))), torch.Generator().manual_seed(0)
    given = given[torch.randperm(len(given), generator=generator, device="cpu")[: count // 2]]
    return list(torch.cat([given, own[: count - len(given)]]).split(max(1, _PASS // own.shape[1])))


@torch.inference_mode(False)
def _sums(
    data: Calibration, shapes: Mapping[str, tuple[int, int, int]], passes: list[Tensor]
) -> Leaves:
    """This rank's share of the sums. Those of a model that is not in memory wait in files."""
    is_streamed, sums = any(leaf.is_meta for leaf in data.model.parameters()), {}
    for name, shape in shapes.items():
        sums[name] = torch.zeros(shape, dtype=torch.float32, device="cpu")
        if is_streamed:
            move_to_file(sums[name].untyped_storage())

    def note(site: str, _: Tensor, gradient: Tensor) -> None:
        total = sums[site.removesuffix(":output")]
        blocks, size, _size = total.shape
        if gradient.shape[-1] == blocks * size:  # else the weight is used in parts
            rows = upcast(gradient).reshape(1, -1, blocks * size)
            rows = rows * row_weights(rows.norm(dim=2, keepdim=True)).sqrt()
            by_block = rows.view(-1, blocks, size).transpose(0, 1)
            total += multiply_roughly(by_block.mT, by_block).cpu()

    hooks, anchor = gradient_hooks([f"{name}:output" for name in shapes], note, data.device)
    load, saving = reloading(quick_loader(data), spills=is_streamed)

    @torch.enable_grad()
    def accumulate(seed: int, ids: Tensor) -> None:
        with saving:
            runner = Runner(data.model, load, hooks, data.device)
            logits = main_output(runner.forward(((), {"input_ids": ids})))
        if logits is not None and logits.requires_grad:
            probe = sampled_gradient(logits.detach(), seed)
            torch.autograd.grad(logits, anchor, probe, allow_unused=True)

    for seed, ids in progress(data.share(list(enumerate(passes))), "Weighing outputs"):
        run_in_eval_mode(data.model, functools.partial(accumulate, seed, ids))
    return sums

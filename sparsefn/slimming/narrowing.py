"""Removing a share of the channels or the heads of every layer, in sizes that kernels and formats take."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from sparsefn.core.finalize import finalize
from sparsefn.formats.compressed import Compressed
from sparsefn.models.huggingface import is_pretrained_model
from sparsefn.models.weights import all_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.original import Origin
from sparsefn.oneshot.run import oneshot
from sparsefn.pruning.channels import Channels
from sparsefn.pruning.prune import prune
from sparsefn.shrinking.channels import channels
from sparsefn.shrinking.configs import is_by_head
from sparsefn.shrinking.shrink import shrink
from sparsefn.shrinking.stock import is_described
from sparsefn.slimming.probes import probes
from sparsefn.slimming.removal import Removal
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver

_MULTIPLES = (256, 128, 64, 32, 16, 8)
_LEEWAY = 0.025  # of a width, by which a larger multiple may miss it


def planned_sizes(data: Calibration, removal: Removal) -> tuple[Channels, dict[str, int]]:
    """The groups that lose units, and how many each keeps."""
    args, kwargs = probes(data, (1,))[0][0]
    found, sizes = channels(data.model, args or kwargs), dict[str, int]()
    if removal.heads:
        sizes |= _sizes(data.model, found, "heads", removal.heads, None)
    if removal.width:
        own = _sizes(data.model, found, "channels", removal.width, removal.multiple or 1)
        sizes |= _described(data.model, found, own)
    groups = {name: group for name, group in found.groups.items() if name in sizes}
    return Channels(groups, found, found.skipped, found.example, found.narrowing), sizes


def _sizes(
    model: nn.Module, found: Channels, what: str, share: float, multiple: int | None
) -> dict[str, int]:
    own = {n: g.number for n, g in found.groups.items() if is_by_head(g) == (what == "heads")}
    if not own:
        causes = "; ".join(dict.fromkeys(found.skipped.values())) or "it has none"
        raise ValueError(f"no {what} of {type(model).__name__} can be removed: {causes}.")
    kept = {name: kept_units(number, share, multiple) for name, number in own.items()}
    if not (kept := {name: size for name, size in kept.items() if size < own[name]}):
        how = f"in multiples of {multiple}" if multiple else "counting those that share keys as one"
        raise ValueError(f"{share} of {max(own.values())} {what}, {how}, is none. Remove more.")
    return kept


def _described(model: nn.Module, found: Channels, sizes: dict[str, int]) -> dict[str, int]:
    """As much of `sizes` as a config can say. It may derive one width from another, or fix one."""
    numbers = {name: found.groups[name].number for name in sizes}

    def fits(option: dict[str, int]) -> bool:
        kept = {found.groups[n]: torch.arange(numbers[n]) < size for n, size in option.items()}
        return is_described(model, kept)

    if not is_pretrained_model(model) or fits(sizes):
        return sizes
    least = min(numbers, key=numbers.__getitem__)
    times = {n: x // numbers[least] for n, x in numbers.items() if x % numbers[least] == 0}
    if fits(multiples := sizes | {name: sizes[least] * x for name, x in times.items()}):
        return multiples
    alike = ({n: x for n, x in sizes.items() if numbers[n] == one} for one in {*numbers.values()})
    return {name: size for own in alike if fits(own) for name, size in own.items()} or sizes


def kept_units(number: int, share: float, multiple: int | None) -> int:
    """What stays of `number`. With a `multiple`, it is one of that, and of a larger one that is near."""
    wanted = number * (1 - share)
    if multiple is None:
        return max(1, number - int(number * share + 0.5))
    least = math.gcd(multiple, number)
    for step in (*(one for one in _MULTIPLES if one % least == 0 == number % one), least):
        size = max(step, step * math.ceil(wanted / step - 0.5))
        if size < number and abs(size - wanted) <= _LEEWAY * number:
            return size
    return max(least, min(size, number - least)) if least > 1 else size


def narrowed(
    data: Calibration, groups: Channels, sizes: dict[str, int], solver: Solver | None
) -> Calibration:
    """`data` with its model cut to these sizes, by `sf.oneshot` and `sf.shrink`."""
    model = data.model
    tx = prune(
        groups, {name: 1 - size / groups.groups[name].number for name, size in sizes.items()}
    )
    params = dict(model.named_parameters())
    solved = oneshot(tx, params, model=model, batches=data.blend, solver=solver)
    small = finalize(tx, *solved)
    narrow = shrink(model, small, groups)
    if data.original is None:
        return data.for_model(narrow)
    origins, layouts = dict(data.original.origins), all_weights(model)
    for name in origins.keys() & groups.keys() & layouts.keys():
        shapes = (one.get_parameter(name).shape for one in (model, narrow))
        before, after = (layouts[name].features(shape)[0] for shape in shapes)
        if after < before and not layouts[name].stack_axis:
            rows = Goal(name, tuple(params[name].shape), layouts[name]).matrices(_kept(small[name]))
            origins[name] = Origin(origins[name].name, rows.any(2).flatten())
    return replace(data, original=replace(data.original, origins=origins)).for_model(narrow)


def _kept(leaf: Tensor | Compressed) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf != 0
    return leaf.dense() != 0 if leaf.mask is None else leaf.mask.expand(leaf.shape)

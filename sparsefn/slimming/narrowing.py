"""Removing a share of the channels or the heads of every layer, in sizes that kernels and formats take."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import Tensor

from sparsefn.core.finalize import finalize
from sparsefn.formats.compressed import Compressed
from sparsefn.models.weights import all_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.original import Origin
from sparsefn.oneshot.run import oneshot
from sparsefn.pruning.channels import Channels, Coupled
from sparsefn.pruning.prune import prune
from sparsefn.shrinking.channels import channels
from sparsefn.shrinking.shrink import shrink
from sparsefn.slimming.probes import probes
from sparsefn.slimming.removal import Removal, count_of
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver

_MULTIPLES = (256, 128, 64, 32, 16, 8)
_LEEWAY = 0.025  # of a width, by which a larger multiple may miss it


def is_by_head(group: Coupled) -> bool:
    layers = [cut for cut in group.cuts if cut.role in ("writes", "reads")]
    return min(int((cut.units >= 0).sum()) for cut in layers) > group.number


def planned_sizes(data: Calibration, removal: Removal) -> tuple[Channels, dict[str, int]]:
    """The groups that lose units, and how many each keeps."""
    args, kwargs = probes(data, (1,))[0][0]
    found = channels(data.model, args or kwargs)
    sizes: dict[str, int] = {}
    for what, share in (("heads", removal.heads), ("channels", removal.width)):
        own = {n: g for n, g in found.groups.items() if is_by_head(g) == (what == "heads")}
        if share and not own:
            causes = "; ".join(dict.fromkeys(found.skipped.values())) or "it has none"
            raise ValueError(f"no {what} of {type(data.model).__name__} can be removed: {causes}.")
        multiple = None if what == "heads" else removal.multiple or 1
        kept = {name: kept_units(one.number, share, multiple) for name, one in own.items() if share}
        if share and all(size == own[name].number for name, size in kept.items()):
            most = max(one.number for one in own.values())
            count_of(share, most, what)
            raise ValueError(f"none of {most} {what} can go, in multiples of {multiple or 1}.")
        sizes |= {name: size for name, size in kept.items() if size < own[name].number}
    groups = {name: group for name, group in found.groups.items() if name in sizes}
    return Channels(groups, found, found.skipped, found.example), sizes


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

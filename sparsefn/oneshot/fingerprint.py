"""Checksums that tell whether a folder holds the work of the same `oneshot_checkpoint` call.

Users' folders store them, so they must stay the same from release to release. Tests pin them.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import types
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.trees import Leaves
from sparsefn.formats.activation import Activation
from sparsefn.models.batches import Call
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver

PARTS = ("checkpoint", "model", "chain", "solver", "batches")
_ADDRESS = re.compile(r" at 0x\w+")  # differs between runs
_STAMPED = ("architectures", "dtype", "transformers_version")  # what saving writes in a config
# Where today's reprs differ from those of the first release.
_FIRST_RELEASE_REPRS = (
    (r", function=None\)", ")"),
    (r"<function solve_(?=(gptq|sparsegpt|wanda)>)", "<function "),
    (r", generates=", ", balance=None, generates="),
)


class Arguments(NamedTuple):
    """Everything that decides the result of a call."""

    files: Sequence[Path]
    goals: Mapping[str, Goal]
    activations: Mapping[str, Mapping[str, Activation]]
    solver: Solver
    params: Leaves
    config: Any
    calls: Sequence[Call]


def fingerprint(call: Arguments) -> dict[str, int]:
    """A checksum for each argument that the user gives. It depends on no repr or name of ours."""
    config = call.config
    if hasattr(config, "to_diff_dict"):
        config = {key: item for key, item in config.to_diff_dict().items() if key not in _STAMPED}
    # Calibrated scales follow from the other arguments, but for digits that differ between machines.
    activations = {
        name: {place: _without_values(one) for place, one in places.items()}
        for name, places in call.activations.items()
    }
    batches = list(trees.tensors(call.calls).values())
    parts = (
        _stamps(call.files),
        [call.params, config],
        [call.goals, activations],
        # Earlier runs go on without these.
        dataclasses.replace(call.solver, equalizes=False, removes_units=False),
        batches,
    )
    return {
        name: zlib.crc32(repr(_plain(part)).encode())
        for name, part in zip(PARTS, parts, strict=True)
    }


def first_release_fingerprint(call: Arguments) -> int:
    """The one checksum, of reprs, that the first release stored for this call."""
    settings = [call.activations, call.solver, call.params, call.config]
    text = _ADDRESS.sub("", repr([_stamps(call.files), call.goals, settings]))
    for today, then in _FIRST_RELEASE_REPRS:
        text = re.sub(today, then, text)
    crc = zlib.crc32(text.encode())
    for leaf in trees.tensors(call.calls).values():
        crc = _checksum(leaf, crc)
    return crc


def _without_values(activation: Activation) -> Activation:
    grid = activation.grid and {key: part.to("meta") for key, part in activation.grid.items()}
    return dataclasses.replace(activation, grid=grid)


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _checksum(tensor: Tensor, start: int = 0) -> int:
    flat = tensor.detach().cpu().contiguous().flatten()
    return zlib.crc32(flat.view(torch.uint8).numpy().data, start)


def _plain(value: Any) -> Any:
    """`value` as nested lists of numbers and strings."""
    if isinstance(value, Tensor):
        return [list(value.shape), str(value.dtype), None if value.is_meta else _checksum(value)]
    parts = _parts(value)
    return _ADDRESS.sub("", repr(value)) if parts is None else list(map(_plain, parts))


def _parts(value: Any) -> Sequence[Any] | None:
    """What `value` consists of, or None if its repr says it."""
    match value:
        case list() | tuple():
            return value
        case Mapping():
            return sorted(value.items(), key=lambda item: str(item[0]))
        case set() | frozenset():
            return sorted(value, key=str)
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case types.FunctionType():
            return []  # the name of its solver or pattern tells which it is
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return None
    # Without the defaults, so that a new field changes nothing.
    fields = ((getattr(value, one.name), one) for one in dataclasses.fields(value))
    return [
        given if one.default is dataclasses.MISSING else (one.name, given)
        for given, one in fields
        if isinstance(given, Tensor) or given != one.default
    ]

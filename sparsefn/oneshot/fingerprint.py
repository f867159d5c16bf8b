"""Checksums that tell whether a folder holds the work of the same `oneshot_checkpoint` call.

Users' folders store them, so they must stay the same from release to release. Tests pin them.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
import textwrap
import types
import zlib
from collections.abc import Iterator, Mapping, Sequence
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
    parts = {
        "checkpoint": _stamps(call.files),
        "model": [call.params, config],
        "chain": [call.goals, call.activations],
        "solver": call.solver,
        "batches": list(trees.tensors(call.calls).values()),
    }
    return {name: zlib.crc32(repr(_plain(part)).encode()) for name, part in parts.items()}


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


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _checksum(tensor: Tensor, start: int = 0) -> int:
    flat = tensor.detach().cpu().contiguous().flatten()
    return zlib.crc32(flat.view(torch.uint8).numpy().data, start)


def _plain(value: Any, parents: tuple[int, ...] = ()) -> Any:
    """`value` as nested lists of numbers and strings."""
    if id(value) in parents:
        return None
    if isinstance(value, Tensor):
        return [list(value.shape), str(value.dtype), None if value.is_meta else _checksum(value)]
    parts = _parts(value)
    if parts is None:
        return _ADDRESS.sub("", repr(value))
    return [_plain(part, (*parents, id(value))) for part in parts]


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
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.ModuleType():
            return [value.__name__]
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case types.FunctionType() if _package(value) == "sparsefn":
            return []  # the name of its solver or pattern tells which it is
        case types.FunctionType() if _package(value) is None:
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _variables(value)]
        case type():
            return None
    if _package(type(value)) == "sparsefn" and dataclasses.is_dataclass(value):
        # Without the defaults, so that a new field changes nothing.
        fields = ((getattr(value, one.name), one) for one in dataclasses.fields(value))
        return [
            given if one.default is dataclasses.MISSING else (one.name, given)
            for given, one in fields
            if isinstance(given, Tensor) or given != one.default
        ]
    has_settings = isinstance(value, argparse.Namespace | types.SimpleNamespace)
    if hasattr(value, "__dict__") and (has_settings or _package(type(value)) is None):
        return [vars(value), type(value).__call__ if callable(value) else None]
    return [value.tolist()] if hasattr(value, "tolist") else None


def _package(definition: Any) -> str | None:
    """The library that a function or class is from, or None if it is the user's own."""
    package = str(definition.__module__).partition(".")[0]
    installed = "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))
    return package if installed or package in ("sparsefn", *sys.stdlib_module_names) else None


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """The enclosing and global variables that can change what `function` returns."""
    code, variables = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    names = {*code.co_names, *code.co_freevars}
    if code.co_name != "<lambda>":  # whose source is the whole statement around it
        with contextlib.suppress(OSError, SyntaxError):
            names = set(_names_read(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    names -= {*code.co_varnames, *code.co_cellvars}
    return {name: variables[name] for name in names if name in variables}


def _names_read(node: ast.AST) -> Iterator[str]:
    """Leaves out logs, counters and deadlines, which differ when a run goes on."""
    match node:
        case ast.If(body=[ast.Raise()], orelse=[]) | ast.Attribute(ast.Name(), "append"):
            return
        case ast.Expr(ast.Call(ast.Name("print") | ast.Attribute(attr="info" | "debug" | "log"))):
            return
        case ast.Name(name, ast.Load()):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from _names_read(child)

"""Exporting a trial to its target, and calling the result as the model is called."""

from __future__ import annotations

import functools
import inspect
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from sparsefn import export
from sparsefn.base import trees
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Tree
from sparsefn.base.validation import format_names
from sparsefn.export.integers import to_cpu_float32
from sparsefn.export.onnx import runtimes
from sparsefn.export.onnx.signature import forward_signature
from sparsefn.models.batches import Call
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import Runner
from sparsefn.quantization.quantize import Dynamic
from sparsefn.torch_compat.modules import uncompiled

Forward = Callable[..., Any]
TargetName: TypeAlias = Literal["module", "onnx", "openvino", "program"]


class Target(NamedTuple):
    """Where a tuned model will run.

    Attributes:
        exporter: the function of `sf.export` that writes for it.
        dynamic: the dynamic scales that its int8 kernels are fast with, if any.
        load: `load(model, small, example)` exports, and returns what is called as the model is.
    """

    name: str
    exporter: Literal["module", "onnx", "program"]
    dynamic: Dynamic
    load: Callable[[nn.Module, Tree, Call], Forward]


def target_named(name: str) -> Target:
    """Raises if there is no such target, or its runtime is not installed."""
    if name == "module":
        return Target(name, "module", "token", _in_torch)
    if name == "program":
        import_optional("executorch", "executorch")
        return Target(name, "program", "token", _in_executorch)
    if name not in ("onnx", "openvino"):
        raise ValueError(f"target must be 'module', 'onnx', 'openvino' or 'program', not {name!r}")
    runtime = "onnxruntime" if name == "onnx" else name
    runtimes.require_runtime(runtime)
    load = functools.partial(_in_onnx, runtime)
    return Target(name, "onnx", "tensor" if name == "onnx" else None, load)


def _in_torch(model: nn.Module, small: Tree, example: Call) -> Forward:
    return export.module(model, small, _as_batch(model, example))


def _in_onnx(runtime: Any, model: nn.Module, small: Tree, example: Call) -> Forward:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        export.onnx(model, small, _as_batch(model, example), path, runtime=runtime)
        session = runtimes.load(runtime, path, threads=torch.get_num_threads())
    names = list(forward_signature(model, _as_batch(model, example)).inputs)

    def run(call: Call) -> list[Tensor]:
        return session.run(dict(zip(names, trees.tensors(call).values(), strict=True)))

    return _called_as(model, example, run)


def _in_executorch(model: nn.Module, small: Tree, example: Call) -> Forward:
    """A program takes only the shapes of its example, so one is lowered for each that is met."""
    lowered: dict[Any, Callable[[Call], list[Tensor]]] = {}

    def run(call: Call) -> list[Tensor]:
        if (shapes := tuple(x.shape for x in trees.tensors(call).values())) not in lowered:
            lowered[shapes] = _lowered(export.program(model, small, _as_batch(model, call)))
        return lowered[shapes](call)

    return _called_as(model, example, run)


def _lowered(program: torch.export.ExportedProgram) -> Callable[[Call], list[Tensor]]:
    with warnings.catch_warnings(action="ignore"):  # ExecuTorch warns of its own internals
        exir, runtime, xnnpack = (
            import_optional(f"executorch.{name}", "executorch")
            for name in ("exir", "runtime", "backends.xnnpack.partition.xnnpack_partitioner")
        )
        edge = exir.to_edge_transform_and_lower(program, partitioner=[xnnpack.XnnpackPartitioner()])
        loaded = runtime.Runtime.get().load_program(edge.to_executorch().buffer)

    def run(call: Call) -> list[Tensor]:
        inputs = trees.named(trees.map_tensors(Tensor.contiguous, call)).values()
        outputs = loaded.load_method("forward").execute(list(inputs))
        return [x.clone() for x in outputs if isinstance(x, Tensor)]  # it reuses its memory

    return run


def _called_as(model: nn.Module, example: Call, run: Callable[[Call], list[Tensor]]) -> Forward:
    """`run` takes a call in the form of `example`, and gives the model's tensors in order."""
    sample = Runner.of(model).run(example)
    like, arguments = output_tensors(sample), _by_name(model, example)

    def forward(*args: Any, **kwargs: Any) -> Any:
        given = _by_name(model, (args, kwargs))
        if differing := _differing(given, arguments):
            raise ValueError(
                f"evaluate and batches differ in the model's argument {format_names(differing)}. An "
                "export takes the arguments of the first batch, so pass the same ones in both."
            )
        inputs = iter(trees.tensors({name: given[name] for name in arguments}).values())
        found = run(trees.map_tensors(lambda _: to_cpu_float32(next(inputs)), example))
        outputs = {n: x.to(like[n].device) for n, x in zip(like, found, strict=True)}
        return trees.map_named(lambda name, leaf: outputs.get(name, leaf), sample)

    return forward


def _by_name(model: nn.Module, call: Call) -> dict[str, Any]:
    """The arguments in the order of the call, whether they came by position or by keyword."""
    parameters = inspect.signature(uncompiled(model).forward).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{at}" for at in range(len(names), len(call[0]))]
    given = {**dict(zip(names, call[0], strict=False)), **call[1]}
    return {name: value for name, value in given.items() if value is not None}


def _differing(given: dict[str, Any], example: dict[str, Any]) -> list[str]:
    """The arguments that only one call has, or in which they differ other than by a tensor."""
    ours, theirs = (
        {n: Tensor if isinstance(x, Tensor) else x for n, x in trees.named(arguments).items()}
        for arguments in (given, example)
    )
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def _as_batch(model: nn.Module, call: Call) -> Any:
    return call[0] if not call[1] else _by_name(model, call)

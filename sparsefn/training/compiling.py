"""Compiling a function once for a whole run, and saying why when that cannot be done."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.trees import Tree
from sparsefn.training.gradients import guard_graph
from sparsefn.training.workspace import Workspace

_FLAGS = {
    "cpp.enable_floating_point_contract_flag": "fast"
}  # fused multiply-adds, as torch's own use


class CannotCompile(Exception):
    """Raised before the function has run or changed anything."""


def missing_compiler(device: torch.device) -> str | None:
    """Why nothing can be compiled here, found without tracing a model first."""
    from torch._inductor import cpp_builder, exc

    try:
        if device.type == "cpu":
            cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return "no working C++ compiler was found (set CXX to name one)"
    return None


def compiled(fn: Callable[..., Any], workspace: Workspace) -> Callable[..., Any]:
    """`fn` as one graph."""

    def entry(*args: Any) -> Any:
        return fn(*args)

    # Dynamo keeps its graphs, its limit on them and its guesses at varying shapes by code object
    # and name. With its own, one step's history cannot change how another is compiled.
    entry.__code__ = entry.__code__.replace(co_name=f"step_{uuid.uuid4().hex}")
    options = _options()

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        guard_graph(module.graph)
        with workspace.adopting():
            return torch._inductor.compile(module, inputs, options)

    graph = torch.compile(entry, fullgraph=True, backend=backend)
    failures = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)

    def run(*args: Any) -> Any:
        try:
            with torch._dynamo.config.patch(trace_autograd_ops=True), workspace.used():
                return graph(*args)
        except failures as error:
            raise CannotCompile(str(error).strip().partition("\n")[0]) from error

    return run


def _options() -> dict[str, Any]:
    from sparsefn.training.passes import StepPasses  # imports the compiler, which takes a second

    # Dynamo's guards already check sizes.
    return {**_FLAGS, "size_asserts": False, "post_grad_custom_post_pass": StepPasses()}


def begin(device: torch.device) -> None:
    """Say that a wait is coming, and use a second core to shorten it."""
    if sys.stderr.isatty():
        print("sparsefn: compiling the step, once (compile=False skips this)", file=sys.stderr)
    if device.type == "cpu":
        _prepare_toolchain()


@functools.cache
def _prepare_toolchain() -> None:
    """Before its first kernel, inductor probes the CPU and builds its headers, for up to 12 s.

    Building an empty kernel gets that done while dynamo is still tracing.
    """
    from torch._inductor.codecache import CppPythonBindingsCodeCache as kernels

    def build() -> None:
        # The real build will meet any fault here, and report it.
        with contextlib.suppress(Exception), torch._inductor.config.patch(_FLAGS):
            kernels.load_pybinding(["int64_t"], 'extern "C" void kernel(int64_t unused) {}')

    threading.Thread(target=build, name="sparsefn toolchain").start()


def with_free_sizes(batch: Tree) -> Tree:
    """`batch` marked so that other batch sizes and sequence lengths reuse the same graph."""

    def marked(leaf: Tensor) -> Tensor:
        leaf = leaf.detach()  # the mark is an attribute: keep it off the caller's tensor
        images = leaf.ndim > 3 and leaf.is_floating_point()
        torch._dynamo.maybe_mark_dynamic(leaf, list(range(1 if images else leaf.ndim)))
        return leaf

    return trees.map_tensors(marked, batch)

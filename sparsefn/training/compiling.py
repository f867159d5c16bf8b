"""Compiling a function once for a whole run."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.trees import Tree
from sparsefn.torch_compat import compiler
from sparsefn.training.gradients import guard_graph
from sparsefn.training.passes import step_backend
from sparsefn.training.workspace import Workspace


def compiled(fn: Callable[..., Any], workspace: Workspace) -> Callable[..., Any]:
    """`fn` as one graph. The result raises `CannotCompile` if it cannot be traced."""

    def entry(*args: Any) -> Any:
        return fn(*args)

    # Dynamo keeps its graphs, its limit on them and its guesses at varying shapes by code object
    # and name. With its own, one step's history cannot change how another is compiled.
    entry.__code__ = entry.__code__.replace(co_name=f"step_{uuid.uuid4().hex}")
    inductor = step_backend()

    def backend(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        guard_graph(module.graph)
        with workspace.adopting():
            return inductor(module, inputs)

    graph = torch.compile(entry, fullgraph=True, backend=backend)

    def run(*args: Any) -> Any:
        with compiler.tracing_autograd(), workspace.used():
            return graph(*args)

    return run


def announce(device: torch.device) -> None:
    """Says that a wait is coming, and uses a second core to shorten it."""
    if sys.stderr.isatty():
        print("sparsefn: compiling the step, once (compile=False skips this)", file=sys.stderr)
    if device.type == "cpu":
        compiler.warm_up_toolchain()


def with_dynamic_sizes(batch: Tree) -> Tree:
    """`batch` marked so that other batch sizes and sequence lengths reuse the same graph."""

    def marked(leaf: Tensor) -> Tensor:
        leaf = leaf.detach()  # the mark is an attribute: keep it off the caller's tensor
        images = leaf.ndim > 3 and leaf.is_floating_point()
        compiler.mark_dynamic(leaf, range(1 if images else leaf.ndim))
        return leaf

    return trees.map_tensors(marked, batch)

"""The parts of dynamo and inductor that the compiled step uses. Importing them takes a second."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

GraphEdit = Callable[[torch.fx.Graph], None]

# Fused multiply-adds, as torch's own kernels use.
_FLAGS = {"cpp.enable_floating_point_contract_flag": "fast"}
_NEEDED = (
    "_dynamo.config.trace_autograd_ops",
    "_dynamo.exc.FailOnRecompileLimitHit",
    "_dynamo.maybe_mark_dynamic",
    "_inductor.codecache.PyCodeCache.modules",
    "_inductor.compile",
    "_inductor.config.cpp.enable_floating_point_contract_flag",
    "_inductor.config.post_grad_custom_post_pass",
    "_inductor.cpp_builder.get_cpp_compiler",
    "_inductor.custom_graph_pass.get_hash_for_files",
)
_ALLOCATOR = "empty_strided_cpu"


class CannotCompile(Exception):
    """Raised before the function has run or changed anything."""


def missing_compiler(device: torch.device) -> str | None:
    """Why nothing can be compiled here, found without tracing a model first. None if all is well."""
    try:
        import torch._inductor.codecache
        import torch._inductor.custom_graph_pass

        operator.attrgetter(*_NEEDED)(torch)
    except (ImportError, AttributeError) as error:
        return f"torch {torch.__version__} lacks a part of the compiler that is needed ({error})"
    try:
        if device.type == "cpu":
            torch._inductor.cpp_builder.get_cpp_compiler()
    except torch._inductor.exc.InvalidCxxCompiler:
        return "no working C++ compiler was found (set CXX to name one)"
    return None


def inductor_backend(edit: GraphEdit, source: str, variant: str) -> Callable[..., Any]:
    """Inductor, with `edit` as its last pass. Its cache is keyed on the file `source` and `variant`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class LastPass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            edit(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((source,), extra=variant)

    # Dynamo's guards already check sizes.
    options = {**_FLAGS, "size_asserts": False, "post_grad_custom_post_pass": LastPass()}
    return lambda module, inputs: torch._inductor.compile(module, inputs, options)


@contextlib.contextmanager
def tracing_autograd() -> Iterator[None]:
    """Lets dynamo trace `torch.autograd.grad`, and turns its failures into `CannotCompile`."""
    errors = torch._dynamo.exc
    try:
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            yield
    except (errors.TorchDynamoException, errors.FailOnRecompileLimitHit) as error:
        raise CannotCompile(str(error).strip().partition("\n")[0]) from error


@contextlib.contextmanager
def allocating_with(allocate: Callable[..., Tensor]) -> Iterator[None]:
    """Code that inductor loads meanwhile gets its CPU buffers from `allocate(shape, strides, dtype)`."""
    loaded = torch._inductor.codecache.PyCodeCache.modules
    earlier = len(loaded)
    yield
    allocating = [module for module in loaded[earlier:] if hasattr(module, _ALLOCATOR)]
    for module in allocating:
        setattr(module, _ALLOCATOR, allocate)
    if loaded[earlier:] and not allocating:
        logging.getLogger("sparsefn").warning(
            "sparsefn: under torch %s this step cannot keep its large buffers, so it is slower",
            torch.__version__,
        )


def mark_dynamic(leaf: Tensor, axes: range) -> None:
    torch._dynamo.maybe_mark_dynamic(leaf, list(axes))


@functools.cache
def warm_up_toolchain() -> None:
    """Before its first kernel, inductor probes the CPU and builds its headers, for up to 12 s.

    Building an empty kernel on another thread gets that done while dynamo is still tracing.
    """

    def build() -> None:
        # The real build will meet any fault here, and report it.
        with contextlib.suppress(Exception), torch._inductor.config.patch(_FLAGS):
            kernels = torch._inductor.codecache.CppPythonBindingsCodeCache
            kernels.load_pybinding(["int64_t"], 'extern "C" void kernel(int64_t unused) {}')

    threading.Thread(target=build, name="sparsefn toolchain").start()

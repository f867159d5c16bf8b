"""Running an int8 convolution, its BatchNorm and ReLU, and the next layer's rounding as one kernel.

Only the `forward` of the blocks that hold them is replaced, so each layer still works on its own.
"""

from __future__ import annotations

import contextvars
import copy
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from sparsefn.export.torch.block_tracing import Snapshot, run_and_compare, trace_block
from sparsefn.export.torch.int8_convolution import Int8Convolution
from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.models.batch_norm import fold_module, is_plain_batch_norm
from sparsefn.torch_compat.tracing import constant_when_traced

_checking = contextvars.ContextVar("checking an enclosing block", default=False)


def fuse_blocks(model: nn.Module) -> list[FusedForward]:
    """Gives each block with something to fuse a `FusedForward`. Call `freeze` on each afterwards.

    Inner blocks get one too, which serves if the block around them cannot run fused.
    """
    blocks = [m for m in model.modules() if any(map(_is_convolution, list(m.modules())[1:]))]
    traced = [FusedForward(block, graph) for block in blocks if (graph := trace_block(block))]
    fused = [forward for forward in traced if forward.fusions]
    for forward in fused:
        vars(forward.block)["forward"] = forward
    return fused


class FusedForward:
    """A block's `forward`, which runs a fused graph only while that is known to be right.

    The first call with each dtype and rank runs the block's own code, and compares the trace with
    it. The block's own code also runs once the block has been edited.

    Attributes:
        fusions: for each convolution's weight, what runs in its kernel.
        trace_agrees: for each dtype and rank of input so far, the result of the comparison.
    """

    def __init__(self, block: nn.Module, graph: fx.Graph) -> None:
        self.block, self.snapshot = block, Snapshot([])
        self.traced = fx.GraphModule(block, copy.deepcopy(graph))
        self.fused = fx.GraphModule(block, graph)
        self.fusions = _fuse_graph(self.fused)
        self.trace_agrees: dict[tuple[torch.dtype, int], bool] = {}

    def freeze(self) -> None:
        """Notes the block as it is now. Any later change to it ends the fusion."""
        self.snapshot = Snapshot(self.block.modules())

    def is_active(self) -> bool:
        return all(self.trace_agrees.values()) and self.snapshot.is_current()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.block).forward.__get__(self.block))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(values := args[0]) is not Tensor:
            return self._own_forward(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            can_fuse = self._check_while_compiling(values)
        else:
            can_fuse = not _checking.get() and self.is_active()
            if can_fuse and (values.dtype, values.ndim) not in self.trace_agrees:
                return self._run_and_check(values)
        return self.fused.forward(values) if can_fuse else self._own_forward(values)

    def _run_and_check(self, values: Tensor) -> Any:
        token = _checking.set(True)
        try:
            out, agrees = run_and_compare(self._own_forward, self.traced.forward, values)
        finally:
            _checking.reset(token)
        self.trace_agrees[values.dtype, values.ndim] = agrees
        return out

    @constant_when_traced
    def _check_while_compiling(self, values: Tensor) -> bool:
        """The compiler runs this once, on real values, and keeps the answer."""
        if self.is_active() and (values.dtype, values.ndim) not in self.trace_agrees:
            try:
                self._run_and_check(values.clone())
            except RuntimeError:  # such as a `view` that needs the exported model's mode
                return False
        return self.is_active()

    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.block).forward(self.block, *args, **kwargs)


class _FusedConvolution(nn.Module):
    """If a convolution `following` takes the result, it is passed on as that layer's uint8 codes."""

    def __init__(
        self, layer: KernelLayer, norm: Any, relu: bool, following: Any, takes_codes: bool
    ) -> None:
        super().__init__()
        self.layer, self.norm, self.relu, self.takes_codes = layer, norm, relu, takes_codes
        self.out_quantizer = None if following is None else following.kernel.rounding

    def forward(self, values: Tensor) -> Tensor:
        layer: Any = self.layer
        bias, gain = layer.bias, None
        if (norm := self.norm) is not None:
            folded = fold_module(norm)
            bias, gain = folded.apply(bias), folded.scale
        out: Tensor = layer.kernel.forward(
            values.detach(), bias, gain, self.relu, self.out_quantizer, self.takes_codes
        )
        return out


def _fuse_graph(graph: fx.GraphModule) -> dict[str, list[str]]:
    """Rewrites `graph` in place. Returns what each convolution has absorbed, if anything."""
    for node in list(graph.graph.nodes):
        if type(_module_of(graph, node)) is nn.Identity and len(node.args) == 1:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    fusions = {}
    for node in list(graph.graph.nodes):
        layer: Any = _module_of(graph, node)
        if _is_convolution(layer) and len(node.args) == 1:
            fusions[layer.name] = _absorb_successors(graph, node, layer)
    _make_relus_in_place(graph)
    graph.recompile()
    return {name: absorbed for name, absorbed in fusions.items() if absorbed}


def _absorb_successors(graph: fx.GraphModule, node: fx.Node, layer: KernelLayer) -> list[str]:
    def absorb(fits: Callable[[fx.Node], Any]) -> fx.Node | None:
        if (user := _only_user(node)) is None or not fits(user):
            return None
        user.replace_all_uses_with(node)
        graph.graph.erase_node(user)
        return user

    norm = _module_of(graph, absorb(lambda user: is_plain_batch_norm(_module_of(graph, user))))
    relu = absorb(lambda user: _is_relu(graph, user)) is not None
    after = _only_user(node)
    following: Any = _module_of(graph, after)
    if (
        after
        and after.args
        and _is_convolution(following)
        and following.kernel.rounding.only_rounds_to_byte
    ):
        after.meta["takes_codes"] = True
    else:
        following = None
    node.target = f"fused_{node.name}"
    fused = _FusedConvolution(layer, norm, relu, following, "takes_codes" in node.meta)
    graph.add_module(node.target, fused)
    absorbed = {"BatchNorm": norm, "ReLU": relu, "rounding": following}
    return [name for name, part in absorbed.items() if part]


def _make_relus_in_place(graph: fx.GraphModule) -> None:
    """A ReLU may overwrite a residual sum that was added into a convolution's own result."""
    for node in graph.graph.nodes:
        after, target = _only_user(node), node.args[0] if node.target is operator.iadd else None
        owned = (
            isinstance(target, fx.Node)
            and isinstance(_module_of(graph, target), _FusedConvolution)
            and len(target.users) == 1
        )
        if owned and after and _is_relu(graph, after):
            after.op, after.target, after.args, after.kwargs = "call_method", "relu_", (node,), {}


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _module_of(graph: fx.GraphModule, node: fx.Node | None) -> nn.Module | None:
    return graph.get_submodule(str(node.target)) if node and node.op == "call_module" else None


def _is_convolution(module: nn.Module | None) -> bool:
    return isinstance(module, KernelLayer) and isinstance(module.kernel, Int8Convolution)


def _is_relu(graph: fx.GraphModule, node: fx.Node) -> bool:
    if (module := _module_of(graph, node)) is not None:
        return type(module) is nn.ReLU
    return node.target in (F.relu, torch.relu, torch.relu_, "relu", "relu_")

"""A compiler pass that sends large float32 matrix products to oneDNN on AMD processors.

torch multiplies with MKL, which runs them at half the speed that oneDNN gets from AVX-512 there.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

_LARGE = 2**17  # weights; below this, oneDNN's time to start outweighs its speed
_FEW_ROWS = 8


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    if min(*left.shape, right.shape[1]) < _FEW_ROWS:
        return left @ right if bias is None else torch.addmm(bias, left, right)
    if not (right.is_contiguous() or right.t().is_contiguous()):
        right = right.contiguous()  # oneDNN's kernel for other strides is its slow reference
    out: Tensor = torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    return out


torch.library.define("sparsefn::product", "(Tensor left, Tensor right, Tensor? bias) -> Tensor")
torch.library.impl("sparsefn::product", "cpu", _product)
torch.library.register_fake(
    "sparsefn::product", lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1])
)


def is_faster_here() -> bool:
    cpu = torch.cpu.get_capabilities()
    fast = "AMD" in str(cpu.get("cpu_name")) and cpu.get("avx512_f")
    return bool(fast and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)


class UseOneDNN(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.nodes:
            if node.target in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                *bias, left, right = node.args
                if not node.kwargs and _suits(*(arg.meta["val"] for arg in (left, right, *bias))):
                    node.target = torch.ops.sparsefn.product.default
                    node.args = (left, right, bias[0] if bias else None)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _suits(left: Tensor, right: Tensor, *bias: Tensor) -> bool:
    # Sizes that vary do not count, so the choice is the same whichever batch comes first.
    fixed = [n for n in (*left.shape, right.shape[1]) if isinstance(n, int)]
    return (
        left.is_cpu
        and left.dtype == torch.float32
        and all(b.shape == right.shape[1:] and b.is_contiguous() for b in bias)
        and math.prod(sorted(fixed)[-2:]) >= _LARGE
    )

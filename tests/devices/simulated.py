"""A stand-in for an accelerator. Its tensors compute on the CPU, and mix with the CPU's as CUDA's do."""

import contextlib
import traceback
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")  # the one other device that every build of torch has
aten = torch.ops.aten
CROSSING = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten.index_put)
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten.bincount)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    def __new__(cls, inner):
        self = cls._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=DEVICE,
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def data_ptr(self):
        return self.inner.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"Remote({self.inner})"

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin, twin.requires_grad) if hasattr(self, "_is_param") else twin


WAITS = []
"""The operations at which the host would have waited for the device."""


def _run(func, args, kwargs):
    given = [x for x in tree_leaves([args, kwargs]) if isinstance(x, torch.Tensor)]
    remote, packet = any(isinstance(x, Remote) for x in given), func.overloadpacket
    target = kwargs.get("device") or (DEVICE if remote else None)
    if target != DEVICE and not remote:
        return func(*args, **kwargs)
    local = [x for x in given if not isinstance(x, Remote)]
    writes_here = local and func._schema.is_mutable and local[0] is args[0]
    if remote and packet not in CROSSING and (writes_here or any(x.ndim for x in local)):
        raise RuntimeError(f"{func} got tensors on two devices")
    masked = packet is aten.index and any(x.dtype == torch.bool for x in given[1:])
    moves = (packet is aten._to_copy or packet is aten.copy_) and (local or target != DEVICE)
    if packet in WAITING or masked or (moves and not (local and kwargs.get("non_blocking"))):
        frames = [frame for frame in traceback.extract_stack() if "/sparsefn/" in frame.filename]
        WAITS.extend(f"{func} at {frame.filename}:{frame.lineno}" for frame in frames[-2:])
    inner = tree_map_only(Remote, lambda x: x.inner, (args, kwargs))
    out = func(*inner[0], **{**inner[1], **({"device": "cpu"} if kwargs.get("device") else {})})
    if target != DEVICE or writes_here:
        return out
    out = tree_map_only(torch.Tensor, Remote, out)
    return (
        return_and_correct_aliasing(func, args, kwargs, out) if remote and out is not None else out
    )


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """These make their tensor beneath any dispatch mode."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return func(*args, **{**kwargs, "device": None}).to(DEVICE)
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(DEVICE)
        return func(*args, **kwargs)


@contextlib.contextmanager
def simulating():

    def on_the_cpu(owner, name, at=0):
        own = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *a, **k: own(*a[:at], "cpu", *a[at + 1 :], **k)
        )

    with (
        on_the_cpu(torch.autocast, "__init__", 1),  # autocast does not know this device
        on_the_cpu(torch, "is_autocast_enabled"),
        on_the_cpu(torch, "set_autocast_enabled"),
        on_the_cpu(torch, "get_autocast_dtype"),
        on_the_cpu(torch, "set_autocast_dtype"),
        _Literals(),
        _Factories(),
    ):
        yield DEVICE
